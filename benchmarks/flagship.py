"""Weights, context, a graph, and all three together, on one stream: the README's figure.

The first three agents are those of `learning.py conflict`, and are read from its report.
"""

from pathlib import Path

import pandas as pd
from learning import finish
from matplotlib.figure import Figure
from tables import Rows, main

import clagent
from clagent.config.load import load_config
from clagent.report.write import write_report

REPORTED = {"Weights: O-LoRA": "olora", "Weights: rehearsal": "rehearsal", "Context: replay": "replay"}
OWN = {"Graph": ("frozen", "graph"), "O-LoRA + replay + graph": ("olora", "replay+graph")}
COLOURS = "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#cc79a7"
PANELS = {
    "a_after_a": "Task A, after its stage",
    "a_final": "Task A, at the end",
    "b_final": "Task B, at the end",
    "final_average": "Final average",
}


def _row(report: Path, group: str) -> dict[str, float]:
    """Means over the seeds, and half of each score's 95% interval."""
    stages = pd.read_csv(report / "stages_1.csv").set_index(["group", "row", "column"]).to_dict("index")
    summary = pd.read_csv(report / "summary.csv").set_index(["comparison", "group", "measure"]).to_dict("index")
    scores = stages[group, 1, 0], stages[group, 2, 0], stages[group, 2, 1], summary[1, group, "final_average"]
    row = {name: summary[1, group, name]["mean"] for name in ("episodes", "tokens")}
    for name, score in zip(PANELS, scores, strict=True):
        row |= {name: score["mean"], f"{name}_error": score["high"] - score["mean"]}
    return row | {"untrained_a": stages[group, 0, 0]["mean"], "untrained_b": stages[group, 0, 1]["mean"]}


def _figure(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 4, sharey=True), PANELS.items(), strict=True):
        axes.barh(table["agent"], table[column], 0.65, color=COLOURS, xerr=table[f"{column}_error"])
        for place, mean in enumerate(table[column]):
            beside = 0.02 if mean > 0.3 else mean + table[f"{column}_error"][place] + 0.02
            axes.text(beside, place, f"{mean:.2f}", va="center", bbox={"facecolor": "white", "pad": 1, "linewidth": 0})
        tasks = "ab" if column == "final_average" else column[0]
        for floor, style, label in ("random", ":", "random policy"), ("untrained", "--", "untrained model"):
            level = table[[f"{floor}_{task}" for task in tasks]].to_numpy().mean()
            axes.axvline(level, color="0.25", linestyle=style, linewidth=1, label=label)
        axes.set(title=title, xlim=(0, 1.03), xlabel="test success", ylim=(len(table) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def flagship(runs: Path) -> Rows:
    figures = Path(load_config().system.figures_dir)
    found = {agent: _row(figures / "conflict", group) for agent, group in REPORTED.items()}
    for agent, (method, memory) in OWN.items():
        folders = [runs / f"flagship_{method}_{seed}" for seed in range(3)]
        for seed, folder in enumerate(folders):
            finish(folder, ["conflict", f"method={method}", f"memory={memory}", f"seed={seed}"])
        report = write_report(folders, runs / f"flagship_{method}_report")
        found[agent] = _row(Path(report["folder"]), report["comparisons"][0]["groups"][0]["label"])
    chance = dict(zip(["random_a", "random_b"], clagent.load_run(folders[0]).results["random"], strict=True))
    rows: Rows = [{"agent": agent, **row, **chance} for agent, row in found.items()]
    _figure(pd.DataFrame(rows)).savefig(figures / "flagship.png", dpi=130)
    return rows


if __name__ == "__main__":
    main(__doc__, flagship)

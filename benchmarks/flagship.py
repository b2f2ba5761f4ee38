"""Weights, context, a graph, and all together, on two streams: the README's figure. It needs CLAGENT_TEST_DATA.

Each point is a run of its own, of which only the last checkpoint gets the whole test.
"""

import json
import os
import time
from itertools import product
from pathlib import Path
from statistics import fmean

import pandas as pd
from learning import finish
from matplotlib.figure import Figure
from tables import Rows, main

import clagent
from clagent.config.agents import MINILM
from clagent.config.load import load_config
from clagent.core import retrieval
from clagent.core.embedding import embed

AGENTS = {
    "Weights: routed": ("routed", "current"),
    "Context: replay": ("frozen", "replay"),
    "Context: episodic": ("frozen", "episodic"),
    "Graph": ("frozen", "graph"),
    "All together": ("routed", "replay+graph+episodic"),
}
STEPS = 1, 4, 16  # in each stage, with 16 demonstrations each
STREAMS = {"houses": "Ten conflicting houses", "banking77": "Banking77, as seven tasks"}
PANELS = {"episodes": "episodes", "learning_seconds": "CPU seconds to learn"}
COLOURS = "#0072b2", "#e69f00", "#d55e00", "#009e73", "#cc79a7"


def banking77(part: str) -> pd.DataFrame:
    """The messages of `train` or `test`. The intents are dealt into seven groups, eleven at a time by their names."""
    table = pd.read_csv(Path(os.environ["CLAGENT_TEST_DATA"], "banking77", f"{part}.csv"))
    return table.assign(group=table.category.rank(method="dense").astype(int).sub(1) // 11)


def stream(runs: Path, name: str) -> list[str]:
    if name == "houses":
        return ["tasks=null", "generated_stream={length:10,conflict:1,recurrence:0}"]
    (folder := runs / "banking77").mkdir(parents=True, exist_ok=True)
    words = [f"tasks=[{','.join(f'Intents{group}' for group in range(7))}]"]
    for group in range(7):
        paths = {part: folder / f"{part}_{group}.csv" for part in ("train", "test")}
        for part, path in paths.items():
            if not path.exists():
                banking77(part).query(f"group == {group}")[["text", "category"]].to_csv(path, index=False)
        settings = f"path:{json.dumps(str(paths['train']))},test_path:{json.dumps(str(paths['test']))},answer:category"
        words.append(f"custom_envs.Intents{group}={{env_type:Table,env_config:{{{settings}}}}}")
    return words


def point(runs: Path, name: str, method: str, memory: str, steps: int, *more: str) -> dict[str, float]:
    folder = runs / "_".join([f"flagship_{name}_{method}_{memory}_{steps}", *more])
    if not (kept := folder / "final.json").exists():
        words = ["text_stream", *stream(runs, name), f"method={method}", f"memory={memory}", f"steps_per_task={steps}"]
        embed(MINILM, ["Loading the embedder is not timed."])
        retrieval._vector.cache_clear()  # nor may a point profit from the embeddings of another
        wall, cpu = time.perf_counter(), time.process_time()
        finish(folder, [*words, *more, "es_manager.test.env_groups=1", "trainer.general_tokens=0"])
        found = clagent.evaluate(folder, ["es_manager.test.env_groups=40"])
        found["cpu_share"] = (time.process_time() - cpu) / (time.perf_counter() - wall)  # a run's own times are wall
        kept.write_text(json.dumps(found))
    found = json.loads(kept.read_text())
    metrics = clagent.load_run(folder).metrics
    learning = (metrics["timing_s/total"].diff() - metrics["timing_s/testing"]).sum()
    return {
        "episodes": metrics["train/episodes"].sum(),
        "learning_seconds": found["cpu_share"] * learning,
        "tokens": fmean(measures["peak_tokens"] for measures in found["measures"]),
        "success": fmean(found["success"]),
        "random": fmean(found["random"]),
    }


def _figure(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    for row, (name, title) in zip(figure.subplots(2, 2, sharey=True), STREAMS.items(), strict=True):
        points = table[table.stream == name]
        untrained = points[points.agent == "Untrained"].iloc[0]
        for axes, (column, label) in zip(row, PANELS.items(), strict=True):
            for agent, colour in zip(AGENTS, COLOURS, strict=True):
                line = points[points.agent == agent]
                axes.plot(line[column], line.success, "x--" if agent == "Graph" else "o-", color=colour, label=agent)
            axes.axhline(untrained.success, color="0.25", linestyle="--", linewidth=1, label="Untrained")
            axes.axhline(untrained.random, color="0.25", linestyle=":", linewidth=1, label="Random policy")
            axes.set(xscale="log", xlabel=label, ylim=(0, 1.03))
            axes.xaxis.set(major_formatter="{x:,.0f}", minor_formatter="")
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel("final test success")
        row[0].set_title(title, loc="left")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    return figure


def flagship(runs: Path) -> Rows:
    rows: Rows = []
    for name in STREAMS:
        untrained = point(runs, name, "frozen", "current", 1) | {"episodes": 0, "learning_seconds": 0}
        rows.append({"stream": name, "agent": "Untrained", **untrained})
        latest = point(runs, name, "frozen", "replay", STEPS[-1], "example_selection=recent")
        rows.append({"stream": name, "agent": "The latest examples", **latest})
        for (agent, settings), steps in product(AGENTS.items(), STEPS):
            rows.append({"stream": name, "agent": agent, **point(runs, name, *settings, steps)})
    _figure(pd.DataFrame(rows)).savefig(Path(load_config().system.figures_dir, "flagship.png"), dpi=130)
    return rows


if __name__ == "__main__":
    main(__doc__, flagship)

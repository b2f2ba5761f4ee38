"""Runs the experiments behind the manual's learning figures, and writes their tables and plots.

Finished runs are kept and not repeated, and an unfinished one is continued.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from experiments import TIMED, experiments

import clagent
from clagent.config.load import load_config
from clagent.report.write import markdown, write_report


def _resident(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:  # one of them ended between the listing and the reading
        return 0


def measure(folder: Path, words: list[str]) -> None:
    """Run the command as a user would, and keep its wall time and the peak memory of its processes."""
    start, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, "-m", "clagent", "run", *words, "--out", str(folder)]) as process:
        while process.poll() is None:
            peak = max(peak, _resident(process))
            time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    (folder / "cost.json").write_text(json.dumps({"seconds": time.monotonic() - start, "peak_gb": peak / 1e9}))


def finish(folder: Path, words: list[str]) -> None:
    """Take the run in `folder` to its end."""
    words = words if folder.name in TIMED else [*words, "system.threads=1", "trainer.logger=[]"]
    if folder.exists():
        clagent.resume(folder)
    elif folder.name in TIMED or folder.name.startswith("footprint"):
        measure(folder, words)
    else:
        clagent.train(words[0], words[1:], folder)
    print(f"Finished {folder}", flush=True)


def cost_of(run: clagent.Run) -> dict[str, float]:
    record = run.folder / "cost.json"
    return dict(json.loads(record.read_text())) if record.exists() else {}


def _scores(run: clagent.Run) -> list[dict[str, Any]]:
    results, table = run.results, run.results["success"]
    return [
        {"seed": run.config.seed, "task": tag}
        | {key: results[key][j] for key in ("problems", "random", "heuristic")}
        | {"untrained": table[0][j], "before_own_stage": table[j][j], "after_own_stage": table[j + 1][j]}
        | {"final": table[-1][j], "threads": run.config.system.threads or psutil.cpu_count(logical=False)}
        | cost_of(run)
        for j, tag in enumerate(results["tasks"])
    ]


def _footprint(run: clagent.Run) -> list[dict[str, Any]]:
    metrics = run.metrics
    saves = metrics["timing_s/save_checkpoint"][lambda seconds: seconds > 0]
    saving = saves.sum() + saves.max()  # no row follows the last checkpoint, so it is taken to be as slow as any
    row = {"steps": metrics["step"].max(), "checkpoints": len(saves) + 1, "checkpoint_seconds": saving}
    return [row | {"checkpoint_share": saving / metrics["timing_s/total"].max()} | cost_of(run)]


TABLES = {"quickstart": _scores, "critic": _scores, "footprint": _footprint}
REPORT_FILES = ("summary.csv", "differences.csv", "stages_1.csv")  # what the manual's tables are read from
ALSO_SHOWN = {"conflict": ("curves_1.png", "curves_1.csv", "overlap_1.csv")}


def collect(name: str, folders: list[Path], figures: Path) -> str:
    """Write the experiment's tables, and return them as text. A whole report stays beside the runs."""
    if name not in TABLES:
        report = write_report(folders, folders[0].with_name(f"{name}_report"))
        (figures / name).mkdir(exist_ok=True)
        for file in *REPORT_FILES, *ALSO_SHOWN.get(name, ()):
            shutil.copy(Path(report["folder"], file), figures / name)
        return markdown(report, pictures=False)
    runs = [clagent.load_run(folder) for folder in folders]
    rows = pd.DataFrame([row for run in runs for row in TABLES[name](run)]).round(3)
    rows.to_csv(figures / f"{name}.csv", index=False)
    if name == "quickstart":
        runs[0].plot().savefig(figures / "quickstart_seed0.png", dpi=110)
        curves = runs[0].metrics.filter(regex="^step$|^task$|/success$")
        curves.round(3).to_csv(figures / "quickstart_seed0.csv", index=False)
    return rows.to_string(index=False)


def main() -> None:
    known, system = experiments(), load_config().system
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, each with one thread and 2 GB")
    args = parser.parse_args()
    if stray := set(args.names) - set(known):
        parser.error(f"no such experiment here: {', '.join(stray)}")
    figures = Path(system.figures_dir)
    figures.mkdir(parents=True, exist_ok=True)
    for name in args.names or known:
        runs = {Path(system.runs_dir, "reproduce", folder): words for folder, words in known[name].items()}
        for folder in (folder for folder in runs if folder.name in TIMED):
            finish(folder, runs[folder])
        with ProcessPoolExecutor(args.jobs) as pool:
            list(pool.map(finish, runs, runs.values()))
        print(collect(name, list(runs), figures))


if __name__ == "__main__":
    main()

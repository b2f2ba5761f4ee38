"""Runs the experiments behind the manual's learning figures, and writes their tables and plots.

Finished runs are kept and not repeated, and an unfinished one is continued.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil

import clagent
from clagent.runs.compose import load_config


def experiments() -> dict[str, list[list[str]]]:
    """The words after `clagent run`, for each run of each experiment."""
    critic = [
        "tasks=[MiniFrozenLake]",
        "steps_per_task=25",
        "algorithm.adv_estimator=gae",
        "agent_proxy.reward_normalization.method=identity",
        "es_manager.train.group_size=16",
        "actor_rollout_ref.actor.entropy_coeff=0.2",
        "actor_rollout_ref.rollout.state_filter_share=1",
    ]
    one_thread = ["quickstart", "system.threads=1"]  # only the first run is timed; these can run side by side
    found = {
        "quickstart": [["quickstart"], *([*one_thread, f"seed={seed}"] for seed in (1, 2))],
        "critic": [[*one_thread, *critic]],
    }
    if data := os.environ.get("CLAGENT_TEST_DATA"):
        found["tables"] = [[*one_thread, *_tables(Path(data, "text_stream"))]]
    return found


def _tables(folder: Path) -> list[str]:
    words = ["tasks=[AGNews,DBpedia]", "steps_per_task=25", "es_manager.test.env_groups=64", "trainer.test_freq=0"]
    for tag in "AGNews", "DBpedia":
        train, test = (json.dumps(str(folder / f"{tag.lower()}_{part}.json")) for part in ("train", "test"))
        words += [f"custom_envs.{tag}={{env_type:Table,env_config:{{path:{train},test_path:{test},max_question_chars:120}}}}"]
    return words


def _resident(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:  # one of them ended between the listing and the reading
        return 0


def measure(words: list[str], folder: Path) -> dict[str, float]:
    """Finish the run in `folder`. Its wall time and the peak memory of all its processes, if it ran in one go."""
    record = folder / "cost.json"
    if not folder.exists():
        start, peak = time.monotonic(), 0
        with psutil.Popen([sys.executable, "-m", "clagent", "run", *words, "--out", str(folder)]) as process:
            while process.poll() is None:
                peak = max(peak, _resident(process))
                time.sleep(0.5)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        record.write_text(json.dumps({"seconds": time.monotonic() - start, "peak_gb": peak / 1e9}))
    elif clagent.load_run(folder).results["status"] != "complete":
        subprocess.run([sys.executable, "-m", "clagent", "resume", str(folder)], check=True)
    return dict(json.loads(record.read_text())) if record.exists() else {}


def table(run: clagent.Run, cost: dict[str, float]) -> pd.DataFrame:
    """One row for each task of a run."""
    results, stages = run.results, range(len(run.results["tasks"]))
    columns = {
        "seed": run.config.seed,
        "task": results["tasks"],
        **{key: results[key] for key in ("problems", "random", "heuristic")},
        "untrained": results["success"][0],
        "before_own_stage": [results["success"][stage][stage] for stage in stages],
        "after_own_stage": [results["success"][stage + 1][stage] for stage in stages],
        "final": results["success"][-1],
    }
    return pd.DataFrame(columns | cost)


def main() -> None:
    known, system = experiments(), load_config().system
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; `tables` needs CLAGENT_TEST_DATA")
    names = parser.parse_args().names or list(known)
    if stray := set(names) - set(known):
        parser.error(f"no such experiment here: {', '.join(stray)}")
    figures = Path(system.figures_dir)
    figures.mkdir(parents=True, exist_ok=True)
    for name in names:
        folders = [Path(system.runs_dir, f"{name}_{index}") for index in range(len(known[name]))]
        costs = [measure(words, folder) for words, folder in zip(known[name], folders, strict=True)]
        runs = [clagent.load_run(folder) for folder in folders]
        rows = pd.concat(table(run, cost) for run, cost in zip(runs, costs, strict=True))
        rows.round(3).to_csv(figures / f"{name}.csv", index=False)
        print(rows.drop(columns="seed").groupby("task", sort=False).mean().round(2).to_string())
        if name == "quickstart":
            runs[0].plot().savefig(figures / "quickstart_seed0.png", dpi=110)
            curves = runs[0].metrics.filter(regex="^step$|^task$|/success$")
            curves.round(3).to_csv(figures / "quickstart_seed0.csv", index=False)


if __name__ == "__main__":
    main()

"""Runs the experiments behind the manual's figures on memories and agents. Finished runs are kept."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pandas as pd
import papermill
from learning import finish
from tables import Rows, main

import clagent
from clagent.config.load import load_config
from clagent.config.plugins import load_plugins
from clagent.stream.load import load_agent
from clagent.stream.plan import make_plan

HERE = Path(__file__).parent
SUMS = [f"plugins=[{HERE / 'sums_agent.py'}]", "tasks=[Sums]", "memory=full", "warm_start.steps=8", "steps_per_task=12"]
SUMS += ["actor_rollout_ref.rollout.response_length=40", "actor_rollout_ref.actor.optim.lr=1e-4"]


def _stages(folder: Path, words: list[str]) -> Rows:
    """Test scores with no training, after the warm start, and after reinforcement."""
    config = load_config("mem1", words)
    load_plugins(config.plugins)
    run = clagent.resume(folder) if folder.exists() else clagent.train("mem1", words, folder)
    with closing(load_agent(make_plan(config), None)[0]) as untrained:
        first = untrained.score(config.tasks[0], "test")
    seconds = [run.rows()[0]["timing_s/total"], run.rows()[-1]["timing_s/total"]]
    stages = zip(["warm start", "RL"], run.results["success"], run.results["measures"], seconds, strict=True)
    rows = [{"stage": name, "success": row[0], **measured[0], "seconds": took} for name, row, measured, took in stages]
    rule = [{"stage": "simple rule", "success": score} for score in run.results["heuristic"] if score is not None]
    return [*rule, {"stage": "untrained", "success": first.success, **first.measures}, *rows]


def mem1(runs: Path) -> Rows:
    rows = _stages(runs / "mem1", [])
    blank = clagent.evaluate(runs / "mem1", ["mem1.blank=true"])
    return [*rows, {"stage": "RL, state blanked", "success": blank["success"][0], **blank["measures"][0]}]


def mem1_objectives(runs: Path) -> Rows:
    """The agent of `mem1`, on 40 test problems for each number of questions that it knows, and 16 for 8 and for 16."""
    finish(runs / "mem1", ["mem1"])
    rows = []
    for number in 1, 2, 3, 4, 5, 6, 8, 16:
        asked = f"custom_envs.Asked={{env_type:SearchQA,env_config:{{objectives:{number},top_k:1}}}}"
        size = f"es_manager.test.env_groups={40 if number <= 6 else 16}"
        found = clagent.evaluate(runs / "mem1", [asked, "tasks=[Asked]", "mem1.state_tokens=128", size])
        measures = found["measures"][0]
        row = {"objectives": number, "problems": found["problems"][0], "accuracy": measures["em"] / number}
        rows.append(row | {"success": found["success"][0], **measures})
    return rows


def strands(runs: Path) -> Rows:
    return _stages(runs / "strands", SUMS)


def memories(runs: Path) -> Rows:
    data, out = os.environ.get("CLAGENT_TEST_DATA"), runs / "memories"
    parameters = {"out": str(out), "hotpot": data and str(Path(data, "hotpotqa", "hotpotqa_100.json"))}
    out.mkdir(parents=True, exist_ok=True)
    notebook = HERE.parent / "nbs" / "experiments" / "memories.ipynb"
    papermill.execute_notebook(notebook, out / "notebook.ipynb", parameters, kernel_name="python3", progress_bar=False)
    shutil.copy(out / "memories.png", load_config().system.figures_dir)
    return [
        {str(key): value for key, value in row.items()} for row in pd.read_csv(out / "memories.csv").to_dict("records")
    ]


if __name__ == "__main__":
    main(__doc__, mem1, mem1_objectives, strands, memories)

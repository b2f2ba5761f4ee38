"""Bandit, Sokoban and FrozenLake at full size: the README's first table.

A run takes over an hour. So each one that is named replaces its own rows of full_games.csv, and leaves the others.
"""

import argparse
from pathlib import Path

import pandas as pd
from learning import measure
from tables import Rows

import clagent
from clagent.config.load import load_config
from clagent.envs.task import make_tasks
from clagent.eval.scores import rule_score
from clagent.rl.rollout import RunningEpisode

SOKOBAN = ["tasks=[CoordSokoban]", "algorithm={adv_estimator:graphgpo,high_level_gamma:0.8}"]
SOKOBAN += ["es_manager.train={env_groups:4,group_size:8}", "actor_rollout_ref.actor.optim.lr=1e-4"]
RUNS = {
    **{f"{method}_{seed}": [f"method={method}", f"seed={seed}"] for seed in (0, 1) for method in ("baseline", "olora")},
    "mix_0": ["method=mix"],
    "replay_0": ["method=replay"],
    "reward_after_0": [*SOKOBAN, "objective=sft+rl", "sft.steps=40", "steps_per_task=50"],
    "reward_alone_0": [*SOKOBAN, "objective=rl", "agent_proxy.thought_tokens=0", "steps_per_task=50"],
}
RAGEN = ["agent_proxy={max_actions_per_turn:2,max_turn:5}", "actor_rollout_ref.rollout.val_kwargs.temperature=0.5"]
NO_SLIPS = "custom_envs.CoordFrozenLake.env_config.slippery=false"


def solver_action(running: RunningEpisode) -> str | None:
    """The environment's solver plans again before each action."""
    return next(iter(running.env.solve() or ()), None)


def scores(run: clagent.Run) -> Rows:
    results, table, tasks = run.results, run.results["success"], make_tasks(run.config)
    cost = pd.read_json(run.folder / "cost.json", typ="series")
    own_stage = [row[column] if results["sequential"] else None for column, row in enumerate(table[1:])]
    imitated = {}
    if run.config.objective == "sft+rl":
        checkpoint = run.folder / "checkpoints" / f"global_step_{run.config.sft.steps}"
        imitated["before_reward"] = clagent.evaluate(checkpoint)["success"][0]
    return [
        {"task": tag, "problems": results["problems"][column], "random": results["random"][column]}
        | {
            "rule": results["heuristic"][column],
            "solver": rule_score(solver_action, tasks[tag], results["problems"][column]),
        }
        | {"untrained": table[0][column], "after_own_stage": own_stage[column], "final": table[-1][column]}
        | imitated
        | {"minutes": cost["seconds"] / 60, "peak_gb": cost["peak_gb"]}
        | {"threads": run.config.system.threads, "dtype": run.config.system.dtype}
        for column, tag in enumerate(results["tasks"])
    ]


def under_ragens_protocol(run: clagent.Run) -> Rows:
    """Each grid game, with the checkpoint that ends its stage."""
    ends, rows = dict(zip(run.results["tasks"], run.results["stage_ends"], strict=True)), []
    for tag, words in ("CoordSokoban", []), ("CoordFrozenLake", []), ("CoordFrozenLake", [NO_SLIPS]):
        checkpoint = run.folder / "checkpoints" / f"global_step_{ends[tag]}"
        found = clagent.evaluate(checkpoint, [*RAGEN, *words, f"tasks=[{tag}]"])
        row = {"task": tag + (" without slips" if words else ""), "after_own_stage": found["success"][0]}
        rows.append(row | {key: found[key][0] for key in ("problems", "random")})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"of {', '.join(RUNS)} and ragen; then any system.key=value")
    words, system = parser.parse_args().words, load_config().system
    names = [word for word in words if not word.startswith("system.")] or [*RUNS, "ragen"]
    if stray := set(names) - {*RUNS, "ragen"}:
        parser.error(f"no such run: {', '.join(stray)}")
    path = Path(system.figures_dir, "full_games.csv")
    for name in names:
        trained = "baseline_0" if name == "ragen" else name
        folder = Path(system.runs_dir, "reproduce", f"full_games_{trained}")
        if not (folder / "cost.json").exists():
            measure(folder, ["full_games", *RUNS[trained], *(word for word in words if word not in names)])
        rows = (under_ragens_protocol if name == "ragen" else scores)(clagent.load_run(folder))
        others = [pd.read_csv(path).query("run != @name")] if path.exists() else []
        table = pd.concat([*others, pd.DataFrame([{"run": name} | row for row in rows]).round(3)])
        table.to_csv(path, index=False)
        print(table.to_string(index=False))


if __name__ == "__main__":
    main()

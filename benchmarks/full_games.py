"""Bandit, Sokoban and FrozenLake at full size: the README's first table.

A run takes about an hour. So each one that is named replaces its own rows of full_games.csv, and leaves the others.
"""

import argparse
import warnings
from contextlib import closing
from pathlib import Path

import pandas as pd
import psutil
from experiments import CL_AGENT
from learning import cost_of, measure
from tables import Rows

import clagent
from clagent.config.load import load_config
from clagent.envs.task import make_tasks
from clagent.eval.scores import rule_score
from clagent.rl.rollout import RunningEpisode
from clagent.stream.load import export_adapter, load_agent
from clagent.stream.plan import make_plan

REWARD = ["objective=rl", "algorithm={adv_estimator:graphgpo,high_level_gamma:0.8}"]
REWARD += ["es_manager.train={env_groups:16,group_size:8}", "ppo_mini_batch_size=16"]
REWARD += ["actor_rollout_ref.rollout.rollout_filter_ratio=0.5"]
LR = "actor_rollout_ref.actor.optim.lr"
STARTS = {"reward_after": "baseline_0", "more_demonstrations": "baseline_1"}  # at the end of Sokoban's stage
RUNS = {
    **{f"{method}_{seed}": [f"method={method}", f"seed={seed}"] for seed in (0, 1) for method in ("baseline", "olora")},
    "mix_0": ["method=mix"],
    "replay_0": ["method=replay", CL_AGENT],
    # Another seed than their start's gives them other training levels.
    "reward_after": ["tasks=[CoordSokoban]", "seed=1", *REWARD, f"{LR}=1e-4", "steps_per_task=8"],
    "more_demonstrations": ["tasks=[CoordSokoban]", "seed=2", "sft.lr=5e-4", "steps_per_task=30"],
    "reward_alone": [
        "tasks=[CoordSokoban]",
        *REWARD,
        f"{LR}=3e-4",
        "agent_proxy.thought_tokens=0",
        "steps_per_task=90",
    ],
}
RAGEN = ["agent_proxy.max_turn=5", "actor_rollout_ref.rollout.val_kwargs.temperature=0.5"]
MOVES_A_TURN = {"ragen": 2, "ragen_one_move": 1}
GRID_GAMES = {
    "CoordSokoban": ("CoordSokoban", []),
    "CoordFrozenLake": ("CoordFrozenLake", []),
    "CoordFrozenLake without slips": ("CoordFrozenLake", ["custom_envs.CoordFrozenLake.env_config.slippery=false"]),
}


def solver_action(running: RunningEpisode) -> str | None:
    """The environment's solver plans again before each action."""
    return next(iter(running.env.solve() or ()), None)


def scores(run: clagent.Run) -> Rows:
    results, table, tasks = run.results, run.results["success"], make_tasks(run.config)
    cost = cost_of(run)
    timed = {"minutes": cost["seconds"] / 60, "peak_gb": cost["peak_gb"]} if cost else {}
    own_stage = [row[column] if results["sequential"] else None for column, row in enumerate(table[1:])]
    return [
        {"task": tag, "problems": results["problems"][column], "random": results["random"][column]}
        | {
            "rule": results["heuristic"][column],
            "solver": rule_score(solver_action, tasks[tag], results["problems"][column]),
        }
        | {"before": table[0][column], "after_own_stage": own_stage[column], "final": table[-1][column]}
        | timed
        | {"threads": run.config.system.threads or psutil.cpu_count(logical=False), "dtype": run.config.system.dtype}
        for column, tag in enumerate(results["tasks"])
    ]


def stage_end(run: clagent.Run, tag: str) -> Path:
    step = run.results["stage_ends"][run.results["tasks"].index(tag)]
    return run.folder / "checkpoints" / f"global_step_{step}"


def under_ragens_protocol(run: clagent.Run, moves: int, system: list[str]) -> Rows:
    """Each grid game, with the checkpoint that ends its stage. The solver plays one move a turn, as it taught."""
    rows = []
    protocol = [*RAGEN, f"agent_proxy.max_actions_per_turn={moves}"]
    for name, (tag, words) in GRID_GAMES.items():
        found = clagent.evaluate(stage_end(run, tag), [*protocol, *words, f"tasks=[{tag}]", *system])
        row = {"task": name, "after_own_stage": found["success"][0]}
        task = make_tasks(load_config("full_games", [*RAGEN, *words]))[tag]
        row["solver"] = rule_score(solver_action, task, found["problems"][0])
        rows.append(row | {key: found[key][0] for key in ("problems", "random")})
    return rows


def untrained_under_ragens_protocol(system: list[str]) -> Rows:
    rows = []
    protocol = [*RAGEN, f"agent_proxy.max_actions_per_turn={MOVES_A_TURN['ragen']}"]
    for name, (tag, words) in GRID_GAMES.items():
        config = load_config("full_games", [*protocol, *words, *system])
        with closing(load_agent(make_plan(config), None)[0]) as agent:
            score = agent.score(tag, "test")
        rows.append({"task": name, "problems": len(score.episodes), "before": score.success})
    return rows


def finished(name: str, system: list[str]) -> clagent.Run:
    """The run `name`. A new one has the `system` settings, and is timed. One that was interrupted goes on, untimed."""
    folder = Path(load_config().system.runs_dir, "reproduce", f"full_games_{name}")
    if folder.exists():
        return clagent.resume(folder)
    start = []
    if name in STARTS:
        if not (adapter := folder.with_name(f"{folder.name}_start")).exists():
            export_adapter(stage_end(finished(STARTS[name], system), "CoordSokoban"), adapter)
        start = [f"warm_start.adapter_path={adapter.absolute()}"]
    measure(folder, ["full_games", *RUNS[name], *start, *system])
    return clagent.load_run(folder)


def main() -> None:
    known = [*RUNS, *MOVES_A_TURN, "ragen_untrained"]
    warnings.filterwarnings("ignore", ".* its turn and action limits allow 5")  # as RAGEN's five turns are meant to
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"of {', '.join(known)}; then any system.key=value")
    words = parser.parse_args().words
    system = [word for word in words if word.startswith("system.")]
    names = [word for word in words if word not in system] or known
    if stray := set(names) - set(known):
        parser.error(f"no such run: {', '.join(stray)}")
    path = Path(load_config().system.figures_dir, "full_games.csv")
    for name in names:
        if name in MOVES_A_TURN:
            rows = under_ragens_protocol(finished("baseline_1", system), MOVES_A_TURN[name], system)
        elif name == "ragen_untrained":
            rows = untrained_under_ragens_protocol(system)
        else:
            rows = scores(finished(name, system))
        others = [pd.read_csv(path).query("run != @name")] if path.exists() else []
        table = pd.concat([*others, pd.DataFrame([{"run": name} | row for row in rows]).round(3)])
        table.to_csv(path, index=False)
        print(table.to_string(index=False))


if __name__ == "__main__":
    main()

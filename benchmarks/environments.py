"""How fast the environments are, in CPU time: `python benchmarks/environments.py`."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from tables import Rows, main

from clagent import make_env

GAMES = (
    *("Bandit", "CoordSokoban", "CoordFrozenLake", "Countdown", "Sudoku", "Sudoku4x4"),
    *("MiniBandit", "MiniSokoban", "MiniFrozenLake"),
)


def steps_per_second(tag: str, problems: int = 100, steps: int = 20_000) -> float:
    "Of winning play, with the reset before each episode. The problems are generated beforehand, as a group shares one."
    env, plans = make_env(tag), []
    for seed in range(problems):
        env.reset(seed)
        plans.append(env.solve() or [])
    taken, start = 0, time.process_time()
    while taken < steps:
        for seed, plan in enumerate(plans):
            env.reset(seed)
            for action in plan:
                taken += 1
                if env.step(action)[2]:
                    break
    return taken / (time.process_time() - start)


def timed(calls: Iterable[Callable[[], object]]) -> dict[str, float]:
    times = []
    for call in calls:
        start = time.process_time()
        call()
        times.append(1000 * (time.process_time() - start))
    return {"calls": len(times), "median_ms": statistics.median(times), "slowest_ms": max(times)}


def sokoban_generation(levels: int = 1000) -> dict[str, float]:
    env = make_env("CoordSokoban")
    return timed(partial(env.reset, 10**6 + seed) for seed in range(levels))  # seeds that no cache holds


def webshop_search(products: int = 100_000, searches: int = 200) -> dict[str, float]:
    "A whole step: the search for an instruction's words, and its page of results. The first builds the index."
    env, queries = make_env("WebShop", num_products=products, max_goals=searches), []
    for seed in range(searches):
        env.reset(seed)
        queries.append(random.Random(seed).choice(env.actions() or []))
    return timed(partial(env.step, query) for query in queries)


def environments(runs: Path) -> Rows:
    rows: Rows = [{"work": game, "steps_a_second": round(steps_per_second(game))} for game in GAMES]
    rows.append({"work": "Generating a 6x6 Sokoban level", **sokoban_generation()})
    return [*rows, {"work": "A WebShop search in 100,000 products", **webshop_search()}]


if __name__ == "__main__":
    main(__doc__, environments)

"""How fast the environments are, in CPU time: `python benchmarks/environments.py`."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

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


def timed(calls: Iterable[Callable[[], object]]) -> str:
    times = []
    for call in calls:
        start = time.process_time()
        call()
        times.append(1000 * (time.process_time() - start))
    return f"mean {statistics.fmean(times):.2f} ms, slowest of {len(times):,} {max(times):.2f} ms"


def sokoban_generation(levels: int = 1000) -> str:
    env = make_env("CoordSokoban")
    return timed(partial(env.reset, 10**6 + seed) for seed in range(levels))  # seeds that no cache holds


def webshop_search(products: int = 100_000, searches: int = 200) -> str:
    "A whole step: the search for an instruction's words, and its page of results."
    env, queries = make_env("WebShop", num_products=products, max_goals=searches), []
    for seed in range(searches):
        env.reset(seed)
        queries.append(random.Random(seed).choice(env.actions() or []))
    return timed(partial(env.step, query) for query in queries)


if __name__ == "__main__":
    for game in GAMES:
        print(f"{game:16}{steps_per_second(game):10,.0f} steps a second")
    print(f"Generating a 6x6 Sokoban level: {sokoban_generation()}")
    print(f"A WebShop search in 100,000 products: {webshop_search()}")

"""The memories with no update of the weights: what they learn, what they recall of LoCoMo, and how fast."""

import json
import os
import random
import time
import tracemalloc
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

from learning import finish
from tables import Rows, main

import clagent
from clagent.benchmark.base import load_items
from clagent.config.agents import Benchmark
from clagent.core.records import Episode, Turn
from clagent.envs.qa.passages import generated

AGENTS = {
    "none": ["memory=current"],
    "latest": ["memory=replay", "example_selection=recent"],
    **{name: [f"memory={name}"] for name in ("episodic", "replay", "graph", "replay+graph+episodic")},
}


def conflict_scores(runs: Path, agent: str, seed: int) -> Rows:
    """Only the last checkpoint gets the whole test."""
    folder = runs / f"memory_{agent}_{seed}"
    if not (kept := folder / "final.json").exists():
        words = ["conflict", "method=frozen", "steps_per_task=20", "test_freq=0", "es_manager.test.env_groups=1"]
        finish(folder, [*words, "trainer.general_tokens=0", *AGENTS[agent], f"seed={seed}"])
        kept.write_text(json.dumps(clagent.evaluate(folder, ["es_manager.test.env_groups=64"])))
    found = json.loads(kept.read_text())
    row = {"memory": agent, "seed": seed, **dict(zip(found["tasks"], found["success"], strict=True))}
    tokens = fmean(measures["peak_tokens"] for measures in found["measures"])
    return [row | {"average": fmean(found["success"]), "random": fmean(found["random"]), "peak_tokens": tokens}]


def memories_conflict(runs: Path) -> Rows:
    jobs = [(agent, seed) for agent in AGENTS for seed in range(1 if agent == "none" else 3)]
    return [row for job in jobs for row in conflict_scores(runs, *job)]


def locomo_recall(runs: Path, conversations: slice = slice(5)) -> Rows:
    """The share of each question's evidence among 30 turns, as a mean over all questions that cite some."""
    items = load_items(Benchmark(name="locomo", path=str(Path(os.environ["CLAGENT_TEST_DATA"], "locomo"))))
    rows: Rows = []
    for number, record in list(enumerate(dict.fromkeys(item.record for item in items), 1))[conversations]:
        asked = [item for item in items if item.record == record and item.evidence]
        latest = "\n".join([line for session in record for line in session][-30:])
        shown = {"latest": [latest] * len(asked)}
        for name, settings in {"mem0": {}, "graph": {}, "graph, words alone": {"embedder": None}}.items():
            with closing(clagent.make_memory(name.partition(",")[0], top_k=30, **settings)) as memory:
                memory.read(record)
                shown[name] = ["\n".join(turn.message for turn in memory.recall([], item.question)) for item in asked]
        for name, texts in shown.items():
            shares = (fmean(line in text for line in item.evidence) for item, text in zip(asked, texts, strict=True))
            rows.append({"conversation": number, "questions": len(asked), "memory": name, "recall": fmean(shares)})
    return rows


def _situations(count: int) -> list[str]:
    """Short and distinct, so that embedding them takes minutes."""
    towns = [passage.title for passage in generated()[0]]
    luck = random.Random(0)
    return [f"{luck.choice(towns)} {number}" for number in range(count)]


def recall_speed(runs: Path) -> Rows:
    """Milliseconds for one recall, with the embedding of a new query, and the megabytes that the memory holds."""
    rows: Rows = []
    for name, sizes in {"episodic": (10_000, 100_000), "replay": (10_000, 100_000), "mem0": (10_000,)}.items():
        for size in sizes:
            turns = (Turn(text, text, "Up", ("Up",), 1.0) for text in _situations(size))
            episodes = [Episode("Towns", 0, 0, [turn], success=True) for turn in turns]
            settings = {"replay": {"buffer_size": size}, "mem0": {"max_writes": size}}.get(name, {})
            with closing(clagent.make_memory(name, **settings)) as memory:
                tracemalloc.start()
                memory.update(episodes)
                memory.action_shifts("The first one builds the index.", ["Up"])
                memory.recall([], "The first one builds the index.")
                held = tracemalloc.get_traced_memory()[0]
                tracemalloc.stop()
                times = []
                for objective in generated()[1][:200]:
                    start = time.perf_counter()
                    memory.recall([], objective.question)
                    memory.action_shifts(objective.question, ["Up", "Down"])
                    times.append(1000 * (time.perf_counter() - start))
            rows.append({"memory": name, "size": size, "median_ms": median(times), "megabytes": held / 1e6})
    return rows


if __name__ == "__main__":
    main(__doc__, memories_conflict, locomo_recall, recall_speed)

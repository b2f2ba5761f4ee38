"""The memories with no update of the weights: what they learn, what they recall of LoCoMo, and how fast."""

import json
import os
import time
import tracemalloc
from collections.abc import Iterable
from contextlib import closing
from itertools import product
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
    rows = [row for job in jobs for row in conflict_scores(runs, *job)]
    none, latest = (fmean(row["average"] for row in rows if row["memory"] == name) for name in ("none", "latest"))
    return [row | {"over_none": row["average"] - none, "over_latest": row["average"] - latest} for row in rows]


def locomo_recall(runs: Path) -> Rows:
    """The share of each question's evidence among 30 turns, as a mean over all questions that cite some."""
    items = load_items(Benchmark(name="locomo", path=str(Path(os.environ["CLAGENT_TEST_DATA"], "locomo"))))
    rows: Rows = []
    for number, record in enumerate(dict.fromkeys(item.record for item in items), 1):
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


READERS = {
    "none": ["memory=current"],
    "latest 30 turns": ["memory=window", "agent_proxy.max_context_window=31"],
    "mem0": ["memory=mem0"],
}


def locomo_answers(runs: Path, readers: Iterable[str] = READERS) -> Rows:
    """A sample of the answerable questions on the three conversations that the retriever was not tuned on."""
    conversations = json.loads(Path(os.environ["CLAGENT_TEST_DATA"], "locomo", "locomo_first5.json").read_text())
    runs.mkdir(parents=True, exist_ok=True)
    if not (path := runs / "locomo_held_out.json").exists():
        path.write_text(json.dumps(conversations[2:]))
    words = ["locomo", "model_path=HuggingFaceTB/SmolLM2-1.7B-Instruct"]
    words += [f"benchmark={{path:{json.dumps(str(path))},levels:[1,2,3,4],limit:50,concurrency:1}}"]
    words += ["actor_rollout_ref.rollout.max_model_len=8000"]
    rows: Rows = []
    for name in readers:
        finish(folder := runs / f"locomo_{name.partition(' ')[0]}", [*words, *READERS[name]])
        results = clagent.load_run(folder).results
        rows.append({"memory": name, **{key: results.get(key) for key in ("f1", "evidence_recall", "peak_tokens")}})
    return rows


def _timed(memory: clagent.Memory, questions: list[str]) -> dict[str, float]:
    times = []
    for question in questions:
        start = time.perf_counter()
        memory.recall([], question)
        memory.action_shifts(question, ["Up", "Down"])
        times.append(1000 * (time.perf_counter() - start))
    return {"median_ms": median(times), "slowest_ms": max(times)}


def recall_speed(runs: Path) -> Rows:
    """One recall, with the embedding of a new query. The situations are short, and are embedded once for all rows."""
    passages, objectives = generated()
    situations = (f"{passages[number % len(passages)].title} {number}" for number in range(100_000))
    turns = (Turn(text, text, "Up", ("Up",), 1.0) for text in situations)
    source = clagent.make_memory("episodic")
    source.update([Episode("Towns", 0, 0, [turn], success=True) for turn in turns])
    records = [each | {"reward": 1, "turns": [[each["start"], "Up"]]} for each in source.state_dict()["situations"]]
    rows: Rows = []
    for row, (name, size) in enumerate(product(["episodic", "replay"], [10_000, 100_000])):
        memory = clagent.make_memory(name)
        state = json.dumps(dict.fromkeys(["situations", "buffer"], records[:size]))
        tracemalloc.start()
        memory.load_state_dict(json.loads(state))
        _timed(memory, ["The first recall indexes the words."])
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        questions = [f"{objective.question} {row}" for objective in objectives[:200]]
        rows.append({"memory": name, "size": size, "megabytes": held / 1e6} | _timed(memory, questions))
    with closing(clagent.make_memory("mem0")) as memory:
        memory.read([[record["start"] for record in records[:10_000]]])
        rows.append({"memory": "mem0", "size": 10_000} | _timed(memory, [each.question for each in objectives[:200]]))
    return rows


if __name__ == "__main__":
    main(__doc__, memories_conflict, locomo_recall, locomo_answers, recall_speed)

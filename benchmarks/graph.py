"""Runs the experiments behind the manual's figures on the graph agent. Finished runs are kept."""

import os
import random
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from tables import Rows, main

import clagent
from clagent.kg.curriculum import split_questions
from clagent.kg.evaluate import means, sample_of, score_policy
from clagent.kg.load import evaluate_graph_agent
from clagent.rdf.graph import StaticGraph
from clagent.rdf.load import load_store


def _metaqa(name: str) -> Path:
    if "CLAGENT_TEST_DATA" not in os.environ:
        raise SystemExit("The experiments on MetaQA need CLAGENT_TEST_DATA.")
    return Path(os.environ["CLAGENT_TEST_DATA"], "metaqa", name)


def _run(folder: Path, preset: str, *words: str) -> clagent.Run:
    if folder.exists():
        return clagent.resume(folder)
    start = time.process_time()
    run = clagent.train(preset, ["system.threads=1", "trainer.logger=[]", *words], folder)
    (folder / "cpu_seconds").write_text(f"{time.process_time() - start:.0f}")
    return run


def _scores(run: clagent.Run, **labels: Any) -> Rows:
    labels["cpu_seconds"] = int((run.folder / "cpu_seconds").read_text())
    scores = run.results["scores"]
    return [
        labels | {"policy": name, "group": group} | values for name in scores for group, values in scores[name].items()
    ]


def metaqa(runs: Path) -> Rows:
    files = {part: ",".join(str(_metaqa(f"{n}hop_{part}.tsv")) for n in (1, 2, 3)) for part in ("dev", "test")}
    words = [f"kg.graph={_metaqa('kb.txt')}", f"kg.questions=[{files['dev']}]", f"kg.test_questions=[{files['test']}]"]
    whole = _run(runs / "metaqa", "graph", *words, "kg.tools=[]")
    held = _run(runs / "metaqa_wordings", "graph", *words, "kg.tools=[]", "kg.held_out_wordings=0.25")
    return _scores(whole, wordings="all") + _scores(held, wordings="a quarter held out")


def _geography(runs: Path, seed: int, curriculum: bool = True) -> clagent.Run:
    words = f"seed={seed}", f"kg.curriculum={curriculum}", "test_freq=1"
    return _run(runs / f"geography_{seed}_{'staged' if curriculum else 'mixed'}", "graph", *words)


def controller(runs: Path) -> Rows:
    """The trained controller, a random one, and each fixed sequence, on the same 20 questions of each kind."""
    rows: Rows = []
    for seed in range(3):
        found = evaluate_graph_agent(_geography(runs, seed).folder, ["kg.test_limit=20"], baselines=True)
        policies = {name: values["all"] for name, values in found["scores"].items()} | found["fixed"]
        rows += [{"seed": seed, "policy": name} | values for name, values in policies.items()]
    return rows


def _overhead(folder: Path) -> float:
    """How much longer an action on graph-only questions takes with the tools on: the quickest of five rounds."""
    with closing(clagent.load_graph_agent(folder, keep=False)) as agent:
        tests = split_questions(agent.parts.graph, agent.config.kg)["test"]
        questions = sample_of([question for question in tests if question.group in ("direct", "multi-hop")], 40)
        bare = agent.config.model_copy(update={"kg": agent.config.kg.model_copy(update={"tools": []})})
        times: list[list[float]] = [[], []]
        for _ in range(5):
            for timings, config in zip(times, (bare, agent.config), strict=True):
                start = time.process_time()
                steps = means(score_policy(agent.parts, config, agent.policy, questions))["actions"]
                timings.append((time.process_time() - start) / steps)
    return min(times[1]) / min(times[0]) - 1


def targets(runs: Path) -> Rows:
    rows = []
    for seed in range(3):
        staged, mixed = (_geography(runs, seed, curriculum) for curriculum in (True, False))
        scores, off = (
            staged.results["scores"]["trained"],
            evaluate_graph_agent(staged.folder, ["kg.tools=[]"])["scores"]["trained"],
        )
        row = {"seed": seed, "overhead": _overhead(staged.folder), "tool_success": scores["all"]["tool_success"]}
        for name, by_group in ("with_tools", scores), ("without_tools", off):
            row |= {f"{name}_{group}": by_group[group]["exact"] for group in ("multi-hop", "chain", "all")}
        for name, run in ("curriculum", staged), ("no_curriculum", mixed):
            row[f"steps_{name}"] = next(
                (logged["step"] for logged in run.rows() if logged.get("val/success", 0) >= 0.9), None
            )
        rows.append(row)
    return rows


def graph_walk(runs: Path) -> Rows:
    files = {"graph": "kb.txt", "path": "1hop_dev.tsv", "test_path": "1hop_test.tsv"}
    words = [f"custom_envs.GraphWalk1.env_config.{key}={_metaqa(name)}" for key, name in files.items()]
    run = _run(runs / "graph_walk", "graph_walk", "tasks=[GraphWalk1]", "es_manager.test.env_groups=500", *words)
    (untrained,), (trained,) = run.results["success"]
    seconds = int((run.folder / "cpu_seconds").read_text())
    return [{"random": run.results["random"][0], "untrained": untrained, "trained": trained, "cpu_seconds": seconds}]


def graph_speed(runs: Path) -> Rows:
    """Loading MetaQA, and one hop that is not in the cache."""
    start = time.perf_counter()
    graph = StaticGraph(load_store(_metaqa("kb.txt")))
    loaded, rng, times = time.perf_counter(), random.Random(0), []
    names = sorted(graph.by_name)
    indexed = time.perf_counter()
    for name in rng.sample(names, 2000):
        node = graph.by_name[name][0]
        step, before = rng.choice(graph.steps_at(node)), time.perf_counter()
        graph.hop({node: 1}, step)
        times.append(1000 * (time.perf_counter() - before))
    row = {"triples": len(graph.store), "load_seconds": loaded - start, "name_index_seconds": indexed - loaded}
    return [row | {"median_hop_ms": statistics.median(times), "slowest_hop_ms": max(times)}]


if __name__ == "__main__":
    main(__doc__, metaqa, controller, targets, graph_walk, graph_speed)

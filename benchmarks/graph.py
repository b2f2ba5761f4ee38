"""Runs the experiments behind the manual's figures on the graph agent. Finished runs are kept."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from graph_questions import is_exact, write
from tables import Rows, main

import clagent
from clagent.config.agents import MINILM
from clagent.config.yaml import read_yaml
from clagent.core.embedding import embed
from clagent.kg.curriculum import split_questions
from clagent.kg.evaluate import means, sample_of, score_policy
from clagent.kg.load import evaluate_graph_agent, score_questions
from clagent.rdf.graph import StaticGraph
from clagent.rdf.load import load_store
from clagent.rdf.questions import read_questions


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
    names = "1hop_{}_all_types.tsv", "2hop_{}.tsv", "3hop_{}.tsv"
    files = {part: ",".join(str(_metaqa(name.format(part))) for name in names) for part in ("dev", "test")}
    words = [f"kg.graph={_metaqa('kb.txt')}", f"kg.questions=[{files['dev']}]", f"kg.test_questions=[{files['test']}]"]
    whole = _run(runs / "metaqa", "graph", *words, "kg.tools=[]")
    held = _run(runs / "metaqa_wordings", "graph", *words, "kg.tools=[]", "kg.held_out_wordings=0.25")
    return _scores(whole, wordings="all") + _scores(held, wordings="a quarter held out")


def ck25(runs: Path) -> Rows:
    """With no training questions. The rules were developed with the odd-numbered ones."""
    folder = _metaqa("").with_name("ck25")
    with closing(clagent.load_graph_agent(folder / "prod-inst.ttl")) as agent:
        rows = score_questions(agent, str(folder / "questions.yml"))
    return [
        {"questions": name, "f1": statistics.fmean(row["f1"] for row in part)}
        | {"exact": sum(row["f1"] == 1 for row in part), "unanswered": sum(not row["answered"] for row in part)}
        for name, part in {"odd": rows[::2], "even": rows[1::2], "all": rows}.items()
    ]


def ck25_model(runs: Path) -> Rows:
    """A language model writes the queries, for the even-numbered questions."""
    folder = _metaqa("").with_name("ck25")
    runs.mkdir(parents=True, exist_ok=True)
    (path := runs / "even.yml").write_text(
        yaml.safe_dump({"questions": read_yaml(folder / "questions.yml")["questions"][1::2]})
    )
    words = ["kg.query_stage=sparql", "model_path=HuggingFaceTB/SmolLM2-1.7B-Instruct"]
    words += ["actor_rollout_ref.rollout={response_length:96,val_kwargs:{temperature:0}}", "kg.sparql_rows=20000"]
    with closing(clagent.load_graph_agent(folder / "prod-inst.ttl", words)) as agent:
        rows = score_questions(agent, str(path))
    return [
        {"number": 2 * n, "f1": row["f1"], "ran": bool(row["sparql"]), "answered": row["answered"]}
        for n, row in enumerate(rows, 1)
    ]


def unseen_graphs(runs: Path, names: Sequence[str] = ("university", "museum", "league")) -> Rows:
    rows: Rows = []
    for name in names:
        path, cases = write(name, runs / "graphs")
        with closing(clagent.load_graph_agent(path)) as agent:
            answers = [(agent.ask(text).values, gold) for _, text, gold in cases]
        exact = statistics.fmean(is_exact(*answer) for answer in answers)
        wrong = statistics.fmean(bool(values) and not is_exact(values, gold) for values, gold in answers)
        silent = statistics.fmean(not gold for _, gold in answers)
        rows.append({"graph": name, "questions": len(cases), "exact": exact, "wrong": wrong, "never_answering": silent})
    return rows


def reading_speed(runs: Path) -> Rows:
    """From opening the file to the first answer, with an empty cache and the libraries imported; then each question."""
    folder, rows = _metaqa("").with_name("ck25"), []
    embed(MINILM, ["This imports the libraries."])
    files = {"CK25": (folder / "prod-inst.ttl", folder / "questions.yml")}
    for name, (path, asked) in (files | {"MetaQA": (_metaqa("kb.txt"), _metaqa("2hop_dev.tsv"))}).items():
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            start, times = time.perf_counter(), []
            with closing(clagent.load_graph_agent(path)) as agent:
                agent.ask(f"What is the {next(iter(agent.parts.reader.schema.relations))} of everything?")
                prepared = time.perf_counter() - start
                for question in read_questions(str(asked), agent.parts.graph)[:50]:
                    start = time.perf_counter()
                    agent.ask(question.text)
                    times.append(time.perf_counter() - start)
        rows.append(
            {"graph": name, "prepare_s": prepared, "median_s": statistics.median(times), "slowest_s": max(times)}
        )
    return rows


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
    main(__doc__, ck25, ck25_model, unseen_graphs, reading_speed, metaqa, controller, targets, graph_walk, graph_speed)

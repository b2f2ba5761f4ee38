"""An agent in use on Banking77: 3,000 messages arrive in seven groups of intents. It needs CLAGENT_TEST_DATA."""

import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
from flagship import banking77
from tables import Rows, main

import clagent
from clagent.config.load import load_config
from clagent.online.agent import OnlineAgent
from clagent.online.gate import Report

INTENTS = sorted(banking77("train").category.unique())
NO_MEMORY = ["memory=full"]


def messages() -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The stream, 200 spare training messages, and ten test messages for each intent."""
    train, test = (banking77(part).sample(frac=1, random_state=0) for part in ("train", "test"))
    return train[:3000], train[3000:3200], test.groupby("category").head(10)


def right(agent: OnlineAgent, test: pd.DataFrame) -> pd.Series:
    """No feedback is given, so nothing is learned from the test."""
    return test.text.map(lambda text: agent.ask(text, INTENTS).text) == test.category


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def scores(folder: Path, overrides: Sequence[str]) -> dict[str, float]:
    test = messages()[2]
    with clagent.open_agent(folder, overrides) as agent:
        found = right(agent, test)
    return {"accuracy": found.mean(), "first_group": found[test.group == 0].mean()}


def use(folder: Path, corrects: bool, learns: bool) -> dict[str, Any]:
    """The whole stream. An agent that learns does so after each group, and has no memory."""
    if folder.exists():
        shutil.rmtree(folder)
    stream, _, test = messages()
    replying, judging, first, reports = [], [], [], []
    with clagent.open_agent(folder, NO_MEMORY if learns else []) as agent:
        for _, group in stream.groupby("group"):
            for text, intent in zip(group.text, group.category, strict=True):
                start = time.perf_counter()
                reply = agent.ask(text, INTENTS)
                replying.append((middle := time.perf_counter()) - start)
                agent.feedback(reply.id, float(reply.text == intent), intent if corrects else None)
                judging.append(time.perf_counter() - middle)
            if learns:
                start = time.perf_counter()
                reports.append(_row(agent.learn()) | {"seconds": time.perf_counter() - start})
            first.append(right(agent, test[test.group == 0]).mean())
        found = {"accuracy": right(agent, test).mean(), "first_group": first[-1], "first_group_best": max(first)}
    return found | {"reply_ms": 1000 * median(replying), "feedback_ms": 1000 * median(judging), "reports": reports}


def _row(report: Report) -> dict[str, Any]:
    checks = {name: check for name, check in (("old", report.old), ("recent", report.recent)) if check}
    values = {f"{name}_{key}": value for name, check in checks.items() for key, value in asdict(check).items()}
    return {"kept": report.kept, **values}


def streamed(runs: Path, name: str) -> dict[str, Any]:
    folder = runs / f"online_{name}"
    return dict(kept(folder / "final.json", lambda: use(folder / "agent", name != "marks", name == "weights")))


def rolled_back(folder: Path, overrides: Sequence[str]) -> dict[str, float]:
    """The scores of a copy of the agent, with its feedback and the weights that it began with."""
    with tempfile.TemporaryDirectory() as scratch:
        with clagent.open_agent(copy := shutil.copytree(folder, Path(scratch, "agent"))) as agent:
            while agent.version:
                agent.rollback()
        return scores(copy, overrides)


def online(runs: Path) -> Rows:
    new, learned = runs / "online_new", runs / "online_weights"
    memory = [f"memory={load_config('online').memory}"]
    rows = {
        "random": {"accuracy": 1 / len(INTENTS), "first_group": 1 / len(INTENTS)},
        "untrained": kept(new / "untrained.json", lambda: scores(new / "agent", NO_MEMORY)),
        "memory, no feedback": kept(new / "names.json", lambda: scores(new / "agent", memory)),
        "memory, right or wrong": streamed(runs, "marks"),
        "memory, corrections": streamed(runs, "corrections"),
        "weights, corrections": streamed(runs, "weights"),
        "both, corrections": kept(learned / "both.json", lambda: scores(learned / "agent", memory)),
        "both, rolled back": kept(learned / "before.json", lambda: rolled_back(learned / "agent", memory)),
    }
    return [{"agent": name} | {key: row[key] for key in row if key != "reports"} for name, row in rows.items()]


def misled(folder: Path, mislabel: Callable[[int], int]) -> dict[str, Any]:
    """What a copy of the agent makes of wrong corrections."""
    spare = messages()[1]
    with tempfile.TemporaryDirectory() as copy, clagent.open_agent(shutil.copytree(folder, Path(copy, "a"))) as agent:
        for text, intent in zip(spare.text, spare.category, strict=True):
            agent.feedback(agent.ask(text, INTENTS).id, correction=INTENTS[mislabel(INTENTS.index(intent))])
        return _row(agent.learn())


def online_checks(runs: Path) -> Rows:
    """The check of each `learn`, and of three batches of wrong corrections after the last."""
    rows = [{"batch": f"group {n}", **row} for n, row in enumerate(streamed(runs, "weights")["reports"], 1)]
    rng, folder = random.Random(0), runs / "online_weights"
    for name, mislabel in {
        "wrong at random": lambda place: place - rng.randrange(1, len(INTENTS)),
        "each the intent before": lambda place: place - 1,
        "all one intent": lambda place: 0,
    }.items():
        rows.append({"batch": name, **kept(folder / f"{name}.json", partial(misled, folder / "agent", mislabel))})
    return rows


if __name__ == "__main__":
    main(__doc__, online, online_checks)

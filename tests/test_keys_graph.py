"""The keys of the graph agent, on a library of twelve books."""

import json
from contextlib import chdir, closing
from functools import cache
from operator import gt, ne
from pathlib import Path
from unittest import mock

import pytest
import torch
from servers import chat, serving

import clagent
from clagent.config.graph import RewardWeights
from clagent.config.load import load_config
from clagent.kg import loop as graph_training
from clagent.kg.curriculum import split_questions
from clagent.kg.programs import Searcher
from clagent.kg.state import ACTIONS
from clagent.kg.transforms import make_graph_env
from clagent.rdf.graph import open_graph
from clagent.rdf.questions import GraphQuestion

BOOKS = [f"{first} {second}" for first in ("Amber", "Bitter", "Cold") for second in ("Sky", "Lake", "Road", "Hill")]
BASE = [
    "kg={graph:library.tsv,questions:[asked.json],steps:2,frames:32,max_actions:4,advance_at:1}",
    *("trainer.logger=[]", "test_freq=0"),
]
WROTE = GraphQuestion("Who wrote Amber Sky?", ("Writer A",))
BORN = GraphQuestion("Where was the author of Amber Sky born?", ("Town A",))
LONGER = GraphQuestion("How long is Amber Sky with 17 more pages?", ("117",))


@pytest.fixture(scope="module", autouse=True)
def library(minilm, tmp_path_factory):
    triples, rows = [], []
    for n, book in enumerate(BOOKS):
        writer, town = f"Writer {chr(65 + n)}", f"Town {chr(65 + n)}"
        triples += [f"{book}\tauthor\t{writer}", f"{writer}\tborn in\t{town}", f"{book}\tpages\t{100 + 40 * n}"]
        rows += [(f"Who wrote {book}?", writer), (f"Where was the author of {book} born?", town)]
        rows += [(f"How long is {book} with 17 more pages?", str(117 + 40 * n))]
    with chdir(tmp_path_factory.mktemp("library")), mock.patch.object(clagent.Run, "plot"):
        Path("library.tsv").write_text("\n".join(triples))
        Path("moved.tsv").write_text("\n".join(triples).replace("author", "penned by"))
        for name, subset in ("asked", rows), ("few", rows[:9]):
            Path(f"{name}.json").write_text(json.dumps([{"question": text, "answer": gold} for text, gold in subset]))
        yield


@cache
def trained(*words):
    return clagent.train("graph", [*BASE, *words])


def settings(*words):
    return load_config("graph", [*BASE, *words])


def loaded(*words):
    return closing(clagent.load_graph_agent(trained().folder, words, keep=False))


def rows(run):
    return [{key: value for key, value in row.items() if not key.startswith("timing")} for row in run.rows()]


def column(name):
    return lambda *words: [row[name] for row in trained(*words).rows()[1:]]


def dealt(measure):
    def observe(*words):
        kg = settings(*words).kg
        return measure(split_questions(open_graph(kg.graph), kg))

    return observe


def programs(question):
    def observe(*words):
        config = settings(*words)
        return Searcher(open_graph(config.kg.graph), config).fitting(question)[1]

    return observe


def states(question, actions, *words):
    """What the controller gets after each of `actions`."""
    with loaded(*words) as agent:
        agent.forget()
        env = make_graph_env(agent.parts, agent.config, iter([question]))
        found = [env.reset()]
        for action in actions.split():
            found.append(env.step(found[-1].clone().set("action", torch.tensor([ACTIONS.index(action)])))["next"])
        return found[1:]


def ended(*words):
    return [state["done"].item() for state in states(WROTE, "ask ask", *words)]


def sees_its_actions(*words):
    return "conversation_context" in states(WROTE, "ask", *words)[0]


def questions_tested(*words):
    return trained(*words).results["scores"]["trained"]["asked"]["questions"]


def episodes(*words):
    return column("train/questions")(*words)[0]


def stages_asked(*words):
    with mock.patch.object(graph_training, "outcomes", wraps=graph_training.outcomes) as outcomes:
        trained(*words, "kg={steps:1,frames:64}")
    return {question.group for question, _ in outcomes.call_args.args[0].base_env.finished} - {"repeated"}


def kind(*words):
    small = "es_manager={train:{env_groups:1,group_size:2},test:{env_groups:1,group_size:1}}", "steps_per_task=1"
    with serving(lambda request: chat("Pass.")) as server:
        hosted = "sampler=openai", f"endpoint.url={server.url}/v1", "val_frequency=0", "trainer.val_before_train=false"
        return (trained(*words, *small, *hosted) if words else trained()).kind


# key: its new value, what to observe, and how that stands without and with it (a pair or a relation)
EFFECTS = {
    "kg.train": ("false", kind, ("graph", "stream")),
    "kg.graph": ("moved.tsv", lambda *words: programs(WROTE)(*words)[0], (("author",), ("penned by",))),
    "kg.questions": ("[few.json]", dealt(lambda parts: sum(map(len, parts.values()))), (36, 9)),
    "kg.test_questions": (
        "[few.json]",
        dealt(lambda parts: {question.group for question in parts["test"]}),
        ({"asked"}, {"few"}),
    ),
    "kg.test_limit": (2, questions_tested, lambda old, new: old > new == 2),
    "kg.held_out_wordings": (0.5, dealt(lambda parts: len({question.text[:3] for question in parts["train"]})), gt),
    "kg.max_hops": (1, programs(BORN), ([("author", "born in")], [])),
    "kg.tools": ("[]", programs(LONGER), ([("pages", "@calculate {v} + {n}")], [])),
    "kg.conversation": ("false", sees_its_actions, (True, False)),
    "kg.max_actions": (2, ended, ([False, False], [False, True])),
    "kg.steps": (1, column("step"), ([1, 2], [1])),
    "kg.frames": (16, episodes, gt),
    "kg.lr": (0.1, column("actor/entropy"), ne),
    "kg.curriculum": ("false", stages_asked, ({"graph only"}, {"graph only", "chains"})),
    "kg.advance_at": (0, column("task"), (["graph only"] * 2, ["graph only", "chains"])),
}


def test_a_run_repeats_exactly_so_a_difference_is_the_keys():
    assert rows(trained()) == rows(trained.__wrapped__())


@pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
@pytest.mark.parametrize("key", EFFECTS)
def test_the_key_has_its_effect(key):
    value, observe, expected = EFFECTS[key]
    found = observe(), observe(f"{key}={value}")
    assert expected(*found) if callable(expected) else found == expected, found


@pytest.mark.parametrize(
    ("part", "earned"),
    [
        ("correctness", 1),
        ("semantic", 1),
        ("tool_success", 1),
        ("knowledge_gain", 1),
        ("progress", 1),
        ("step_cost", -5),
    ],
)
def test_a_reward_weight_scales_its_part(part, earned):
    words = [f"kg.reward.{name}={3 * (name == part)}" for name in RewardWeights.model_fields]
    found = states(LONGER, "plan query respond store respond", "kg.max_actions=8", *words)
    assert sum(state["reward"].item() for state in found) == pytest.approx(3 * earned)


@pytest.fixture
def written():
    """What the agent finds when its language model writes `query`."""

    def ask(query, *words):
        with serving(lambda request: chat(query)) as server:
            hosted = "sampler=openai", f"endpoint.url={server.url}/v1", "kg.query_stage=sparql"
            with loaded(*hosted, *words) as agent:
                env = make_graph_env(agent.parts, agent.config, iter([WROTE]))
                env.step(env.reset().set("action", torch.tensor([ACTIONS.index("query")])))
                return env.base_env.state.messages[-1][1]

    return ask


def test_a_models_query_keeps_to_its_rows(written):
    query = "SELECT ?writer { ?book r:author ?writer }"
    assert written(query).startswith("It gives 12 rows:")
    assert "more than 2 rows" in written(query, "kg.sparql_rows=2")


def test_a_models_query_keeps_to_its_seconds(written):
    endless = "SELECT (COUNT(*) AS ?n) {" + " ".join(f"?s{n} ?p{n} ?o{n} ." for n in range(8)) + "}"
    assert "needs more than 0.2 s" in written(endless, "kg.sparql_seconds=0.2")

"""The graph agent with the real Oxigraph, TorchRL, MiniLM and Chromium."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file
from servers import serving

import clagent
from clagent.cli.main import main
from clagent.config.agents import Tools
from clagent.config.graph import GraphMemory
from clagent.config.training import Config
from clagent.core.records import TextReply
from clagent.kg.agent import GraphAgent
from clagent.kg.evaluate import fixed_policies, play, score_policy
from clagent.kg.llm_sparql import sparql_writer
from clagent.kg.programs import Searcher
from clagent.kg.transforms import make_graph_env
from clagent.memory.facts import FactStore
from clagent.rdf.graph import open_graph
from clagent.rdf.questions import GraphQuestion, read_questions
from clagent.rdf.sparql import QueryError, run_query
from clagent.report.write import write_report
from clagent.runs.loop import TrainingLoop
from clagent.tools.browser import rendered

ODD = "O'Brien \"} ; CLEAR ALL #"


def weather(request):
    return 200, {}, {"today": {"sky": f"sky{sum(request.path.encode()) % 1000}"}}


@pytest.fixture(scope="module")
def api():
    with serving(weather) as server:
        yield server


@pytest.fixture(scope="module")
def words(api, minilm, tmp_path_factory):
    """A library of our own, with questions of one hop, two hops, and a hop and an API."""
    folder, names = tmp_path_factory.mktemp("library"), [ODD, *(f"Writer {letter}" for letter in "BCDEFGHIJKLMNOPQRST")]
    triples, rows = [], []
    for n in range(40):
        book, name, town = f"Book {chr(65 + n // 10)}{n % 10}", names[n % 20], f"Town{n % 20 % 7}"
        triples += [f"{book}\tauthor\t{name}", f"{name}\tborn in\t{town}"]
        sky = weather(mock.Mock(path=f"/sky?q={town}"))[2]["today"]["sky"]
        rows += [(f"Who wrote {book}?", name), (f"Where was the author of {book} born?", town)]
        rows += [(f"How is the weather where [{name}] was born?", sky)] * (n < 20)
    (folder / "graph.tsv").write_text("\n".join(triples))
    (folder / "questions.json").write_text(json.dumps([{"question": text, "answer": answer} for text, answer in rows]))
    inputs = [f"kg.graph={folder / 'graph.tsv'}", f"kg.questions=[{folder / 'questions.json'}]", "kg.tools=[]"]
    return [
        *inputs,
        f"kg.apis.sky='{api.url}/sky?q={{query}}#today.sky'",
        "kg.reward.semantic=0",
        "trainer.logger=[]",
        "test_freq=0",
    ]


@pytest.fixture(scope="module")
def trained(words, cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("graph") / "run"
    done = cli("kg", "train", *words, "kg={steps:24,frames:256}", "--out", out)
    assert done.returncode == 0, done.stderr
    return clagent.load_run(out)


def test_it_learns_a_users_graph_and_api_from_answers_alone(trained):
    scores = trained.results["scores"]
    assert scores["trained"]["all"]["exact"] == 1 > 0.5 > scores["random"]["all"]["exact"]
    assert scores["trained"]["repeated"]["actions"] < scores["trained"]["questions"]["actions"]
    assert list(dict.fromkeys(row["task"] for row in trained.rows()[1:])) == ["graph only", "chains"]
    assert {"reward/correctness", "reward/knowledge_gain", "reward/tool_success"} < trained.rows()[-1].keys()
    assert "SELECT DISTINCT" in (trained.folder / "notebook.ipynb").read_text()


def test_a_trained_agent_does_not_take_a_new_question_for_one_that_it_knows(trained):
    with closing(clagent.load_graph_agent(trained.folder, keep=False)) as agent:
        assert agent.ask("Who never wrote Book A1?").values != agent.ask("Who wrote Book A1?").values == ["Writer B"]
        assert agent.ask("How many authors were born in Town1?").values == ["3"]
        assert agent.ask("Where was the editor of Book A1 born?").values == []


def test_with_its_tool_gone_it_answers_from_the_graph_and_says_so(trained, api):
    checkpoint = trained.folder / "checkpoints" / "global_step_24"
    with (
        closing(clagent.load_graph_agent(checkpoint)) as agent,
        mock.patch.object(api, "answer", lambda _: (500, {}, "")),
    ):
        agent.parts.facts.restore([])
        answer = agent.ask(f"How is the weather where [{ODD}] was born?")
    assert answer.values == ["Town0"] and answer.triples == [(ODD, "born in", "Town0")]
    assert "status 500. This answer is from the graph alone." in answer.notices[0]
    assert run_query(agent.parts.graph, answer.queries[0], 5, 5).rows == [{"x1": "Town0"}]


def test_the_observation_has_nothing_of_the_gold_answer(trained):
    def seen(gold):
        agent.parts.facts.restore([])
        env, states = (
            make_graph_env(agent.parts, agent.config, iter([GraphQuestion("Who wrote Book A1?", (gold,))]), True),
            [],
        )
        play(
            env,
            lambda seen, state: states.append(seen) or fixed_policies()["plan query store respond"](seen, state),
        )
        keys = "question", "graph_context", "tool_context", "conversation_context"
        return torch.cat([state[key] for state in states for key in keys], 1), env.base_env.state.messages

    with closing(clagent.load_graph_agent(trained.folder, keep=False)) as agent:
        (first, said), (second, again) = seen("Writer B"), seen("Nobody")
    assert torch.equal(first, second) and said == again


def test_interactive_shows_its_query_and_keeps_a_fact_through_a_kill(trained, cli, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "run")
    shutil.rmtree(folder / "memory")
    command = [*cli.command, "kg", "interactive", str(folder), "--picture", str(tmp_path / "why.png")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("Where was the author of Book A1 born?\nWho wrote Book A2?", file=process.stdin, flush=True)
        lines = "".join(iter(process.stdout.readline, "> Writer C\n"))
        process.send_signal(signal.SIGKILL)
    assert lines.startswith("> Town1\n") and "SELECT" in lines and "Writer B | born in | Town1" in lines
    assert (tmp_path / "why.png").stat().st_size > 1000
    with closing(clagent.load_graph_agent(folder)) as agent:
        again = agent.ask("Where was the author of Book A1 born?")
    assert "store" in lines and again.values == ["Town1"]
    assert again.notices == ["Remembered from an earlier question."] and not again.queries


def test_a_resume_goes_back_to_its_checkpoints_graph(words, tmp_path):
    def state(run):
        actor = run.folder / "checkpoints/global_step_4/actor"
        return load_file(actor / "method.safetensors"), (actor / "state.json").read_text(), run.results["scores"]

    overrides, log = [*words, "kg={steps:4,frames:64}", "save_freq=2"], TrainingLoop.log

    def failing(self, row):
        if self.step == 3:
            raise KeyboardInterrupt
        log(self, row)

    with mock.patch.object(clagent.Run, "plot"):
        weights, *rest = state(clagent.train("graph", overrides, tmp_path / "whole"))
        with mock.patch.object(TrainingLoop, "log", failing), pytest.raises(KeyboardInterrupt):
            clagent.train("graph", overrides, tmp_path / "cut")
        again, *same = state(run := clagent.resume(tmp_path / "cut"))
    assert rest == same and "Writer" in rest[0] and all(torch.equal(weights[key], again[key]) for key in weights)
    assert [row["step"] for row in run.rows()] == [0, 1, 2, 3, 4]


def test_a_graph_walk_adapter_is_the_query_stage(trained, words, train, capsys):
    settings = {"graph": words[0].partition("=")[2], "path": words[1].partition("=[")[2][:-1]}
    task = [f"custom_envs.GraphWalk.env_config.{key}={value}" for key, value in settings.items()]
    walker = train("tasks=[GraphWalk]", "memory=current", *task)
    stage = ["kg.query_stage=walk", f"kg.model={walker.folder}"]
    with mock.patch(
        "clagent.stream.agent.Agent.choose", autospec=True, side_effect=clagent.stream.agent.Agent.choose
    ) as choose:
        assert main(["kg", "evaluate", str(trained.folder), *stage, "--json"]) == 0
    assert "Relations: author" in str(choose.call_args_list)
    assert json.loads(capsys.readouterr().out)["scores"]["trained"]["all"]["exact"] > 0.2


def test_memory_graph_stores_only_training_turns_and_rolls_back(train):
    run = train("memory=graph", "test_freq=1")
    counts = [row["train/facts"] for row in run.rows()[1:]]
    assert 0 < counts[0] < counts[-1] <= 16 and "a won episode" in (run.folder / "episodes/test_4.jsonl").read_text()
    assert clagent.evaluate(run.folder / "checkpoints/global_step_2")["success"] == run.results["success"][1]
    with closing(FactStore(GraphMemory(), run.folder / "memory")) as facts:
        assert len(facts.all) == counts[-1] and any(fact.uses for fact in facts.all.values())


def test_a_kill_loses_no_fact_that_was_acknowledged(tmp_path):
    code = f"""
import pathlib
from clagent.config.graph import GraphMemory
from clagent.memory.facts import FactStore
facts = FactStore(GraphMemory(), pathlib.Path({str(tmp_path)!r}))
for n in range(10**6):
    facts.store([(str(n), "is", "a number")], "counting")
    print(n, flush=True)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        told = [process.stdout.readline() for _ in range(200)]
        process.kill()
        told += process.stdout.readlines()
    with closing(FactStore(GraphMemory(), tmp_path)) as facts:
        assert all(facts.about(number.strip()) for number in told)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * { SERVICE <URL> { ?s ?p ?o } }",
        "SELECT * { ?s ?p ?o . service SILENT<URL>{ ?s ?p ?o } }",
        "PREFIX : <URL> ASK { FILTER(1<2)SERVICE:x#>\n{ ?s ?p ?o } }",
        "ASK { \\u0053ERVICE <URL> { ?s ?p ?o } }",
        "LOAD <URL>",
        "DELETE WHERE { ?s ?p ?o }",
    ],
)
def test_a_query_neither_writes_nor_calls_a_server(query):
    graph = open_graph("geography")
    with serving(lambda request: (500, {}, "")) as server, pytest.raises(QueryError, match="Only a valid SELECT"):
        run_query(graph, query.replace("URL", f"{server.url}/"), 5, 5)
    assert not server.seen and run_query(graph, "ASK { ?s ?p ?o }", 5, 5).rows == [{"ask": "true"}]


TOWNS = r"""@prefix : <urn:x:> .
[] :label "Ines"; <urn:x:home town> [ :label "Vienna"@en_GB, "Wien"@de, "維也納"@zh-classical ] .
[] :label "Karl"; <urn:x:home town> [ :label "Vienna" ] ."""


@pytest.mark.parametrize("stage", ["planner", "sparql"])
def test_any_label_is_right_and_the_query_about_a_blank_node_runs(stage, minilm, tmp_path):
    def writer(messages, seed):
        condition = "".join(re.findall(r"with (FILTER.*)\.", "\n".join(text for _, text in messages)))
        return TextReply(f"SELECT ?town {{ ?topic <urn:x:home%20town> ?town {condition} }}", 0, 0)

    (tmp_path / "towns.ttl").write_text(TOWNS)
    config = Config(kg={"graph": str(tmp_path / "towns.ttl"), "tools": []})
    questions = [GraphQuestion("Ines住在哪里？", ("維也納",)), GraphQuestion("Wo wohnt Ines?", ("Wien",))]
    with closing(GraphAgent(config, [("home town",)])) as agent:
        assert Searcher(agent.parts.graph, config).fitting(questions[0])[1] == [("home town",)]
        if stage == "sparql":
            agent.parts.query_stage = sparql_writer(writer)
        else:
            questions.append(GraphQuestion("Wo wohnt Karl?", ("Wien",)))
        policy = fixed_policies()["plan query respond"]
        rows = score_policy(agent.parts, config, policy, questions)
        assert [row["parts"]["correctness"] for row in rows] == [row["exact"] for row in rows] == [1, 1, 0][: len(rows)]
        agent.policy = policy
        answer = agent.ask("Where does Ines live?")
    assert answer.values == ["Vienna"] and len(run_query(agent.parts.graph, answer.queries[0], 5, 5).rows) == 1


def test_ck25s_gold_queries_give_their_stored_answers(data):
    graph, folder = open_graph(data / "ck25" / "prod-inst.ttl"), data / "ck25"
    queries = {
        entry["id"]: entry["query"]["sparql"]
        for entry in yaml.safe_load((folder / "questions.yml").read_text())["questions"]
    }
    found = {key: run_query(graph, text, 60, 100_000).rows for key, text in queries.items()}
    stored = [json.loads(line) for line in (folder / "answers_derived.jsonl").read_text().splitlines()]
    differing = []
    for entry in stored:
        ours = [[row.get(name) for name in entry.get("vars") or ["ask"]] for row in found[entry["id"]]]
        if sorted(map(repr, ours)) != sorted(map(repr, entry.get("rows") or [[str(entry.get("boolean")).lower()]])):
            differing.append((entry, ours[:3]))
    assert len(stored) == 48 and not differing


def test_the_search_finds_metaqas_paths_from_answers(data):
    searcher = Searcher(open_graph(data / "metaqa" / "kb.txt"), Config(kg={"tools": []}))
    for hops in 1, 2, 3:
        found = [
            searcher.fitting(question)[1]
            for question in read_questions(str(data / "metaqa" / f"{hops}hop_dev.tsv"))[:40]
        ]
        assert sum(any(len(path) == hops for path in programs) for programs in found) >= 38


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_browser_runs_scripts_and_keeps_to_its_domains():
    with serving(lambda request: (200, {}, "elsewhere")) as other:
        away = f"localhost:{other.server_port}"
        script = f"""fetch('/word').then(r => r.text()).then(t => document.querySelector('b').innerText = t);
            fetch('http://{away}/'); fetch('/away'); new WebSocket('ws://127.0.0.1:{other.server_port}/')"""
        pages = {
            "/": (
                200,
                {"Content-Type": "text/html"},
                f"<p>Sky: <b>?</b><iframe src='http://{away}/'></iframe><script>{script}</script>",
            )
        }
        pages |= {"/word": (200, {}, "grey"), "/away": (302, {"Location": f"http://{away}/"}, "")}
        with serving(lambda request: pages.get(request.path, (404, {}, ""))) as site:
            settings = Tools(allowed_domains=["127.0.0.1"], allow_private=True, timeout=60)
            assert rendered(f"{site.url}/", "b", settings) == "grey"
    assert "/away" in [request.path for request in site.seen] and not other.seen


def test_a_run_has_episodes_and_a_report(trained, tmp_path):
    scores = trained.results["scores"]["trained"]["all"]
    episodes = clagent.show_episodes(trained, "questions", limit=1000)
    assert len(episodes.episodes) == trained.results["questions"]["test"] and "respond" in repr(episodes)
    (comparison,) = write_report([trained.folder], tmp_path)["comparisons"]
    assert comparison["groups"][0]["measures"]["exact"]["mean"] == scores["exact"]
    assert "The graph agent on graph.tsv" in (tmp_path / "report.md").read_text()

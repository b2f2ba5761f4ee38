"""Every block of code in the README and the manual, on a tiny model and for a step or two."""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import nbformat
import pandas as pd
import pytest
import uvicorn
import yaml

import clagent
from clagent.cli.main import _parser, main
from clagent.config import load
from clagent.config.overrides import command_line_layer, deep_merge
from clagent.online.server import make_app
from clagent.runs.folder import create_run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("nbs/manual/*.md"))]
SHORT = ["steps_per_task=2", "test_freq=0", "trainer={general_tokens:0,logger:[]}", "lora={rank:2,top_layers:null}"]
SHORT += ["es_manager={train:{env_groups:2,group_size:2},val:{env_groups:2},test:{env_groups:2}}", "sft.env_groups=2"]
SHORT += ["actor_rollout_ref.rollout={response_length:12,kv_cache_mb:16}", "kg={steps:1,frames:16,test_limit:4}"]
SHORT += ["system.device=cpu"]
GRAPH = """@prefix : <urn:school:> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:ada a :Professor, :Person ; rdfs:label "Ada" ; :teaches :logic .
:bo a :Person ; rdfs:label "Bo" ; :advisor :ada .
:cy a :Person ; rdfs:label "Cy" ; :advisor :bo .
:logic a :Course ; rdfs:label "Logic" .
"""


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def commands(block):
    """The variables and words of each line."""
    for line in block.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            variables = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_]+=", word))
            yield variables, words[len(variables) :]


def write_files(home, tiny):
    """Those that the pages leave to the reader."""
    for name in "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct":
        shutil.copytree(tiny, home / name)
    shutil.copytree(ROOT / "papermill_runs/example", home / "papermill_runs/example")
    rows = pd.DataFrame({"question": [f"Is {n} even?" for n in range(40)], "answer": ["yes", "no"] * 20})
    rows.to_csv(home / "labels.csv", index=False)
    rows.assign(question="Tell me: " + rows.question).to_excel(home / "other.xlsx", index=False)
    rows.assign(question="Well? " + rows.question).to_json(home / "b.jsonl", orient="records", lines=True)
    rows.set_axis(["text", "label"], axis=1).to_csv(home / "a.csv", index=False)
    instances = [{"input": text, "output": [f"It is {answer}."]} for text, answer in rows.to_numpy()]
    (home / "task1290_xsum_summarization.json").write_text(json.dumps({"Definition": ["Say."], "Instances": instances}))
    pupils = ["Dee", "Eli", "Fay", "Gus", "Hal", "Ivy", "Jo", "Kit", "Lev", "Mia"]
    triples = (f':{name} a :Person ; rdfs:label "{name}" ; :advisor :ada .\n' for name in pupils)
    (home / "mine.ttl").write_text(GRAPH + "".join(triples))
    pd.DataFrame({"question": [f"Who advises {n}?" for n in pupils], "answer": "Ada"}).to_csv(
        "advisors.csv", index=False
    )
    (home / "answered.csv").write_text("question,answer\nWho is the boss of Bo?,Ada\n")
    query = "SELECT ?x { <urn:school:bo> <urn:school:advisor> ?x }"
    asked = {"id": 1, "question": {"en": "Who is the advisor of Bo?"}, "query": {"sparql": query}}
    (home / "questions.yml").write_text(yaml.safe_dump({"questions": [asked]}))
    (home / "my_notes").mkdir()
    (home / "my_notes/tea.txt").write_text("Tea is at four.")
    (home / "parity.py").write_text(blocks(ROOT / "nbs/manual/own-environments.md")[0][1])
    (home / "decay.py").write_text(method := blocks(ROOT / "nbs/manual/own-methods.md")[0][1])
    cell = nbformat.v4.new_code_cell(method)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), home / "mine.ipynb")


@contextmanager
def shortened():
    usual = load.environment_layer
    with mock.patch.object(load, "environment_layer", lambda: deep_merge(command_line_layer(SHORT), usual())):
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny, minilm, toys):
    """Runs go on in this process, and draw nothing: other tests have the kernels and the figures."""

    def in_turn(waiting, gpus):
        for folder, job in waiting.items():
            clagent.resume(create_run(job, folder), job.config.plugins)
        return {}

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("manual"))
        patch.setattr("clagent.cli.notebook.execute", lambda run, plugins, trust: clagent.resume(run, plugins))
        patch.setattr("clagent.cli.sweep._run_all", in_turn)
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        write_files(folder, tiny)
        stream = "tasks=[MiniBandit,MiniSokoban]", "steps_per_task={MiniBandit:20,MiniSokoban:50}"
        clagent.train("quickstart", [*SHORT, *stream], "RUN")
        routed = clagent.train("conflict", [*SHORT, "method=routed", "continual_learning.method.router_blocks=1"])
        assert not main(["export", str(routed.folder), "my_adapters"])
        yield folder


@contextmanager
def served(text):
    """`text`, with the address of a server in place of the usual one."""
    if "127.0.0.1:8000" not in text:
        yield text
        return
    with clagent.open_agent("served") as agent:
        server = uvicorn.Server(uvicorn.Config(make_app(agent), "127.0.0.1", 0, log_level="error"))
        (thread := threading.Thread(target=server.run)).start()
        try:
            while not server.started:
                assert thread.is_alive()
                time.sleep(0.05)
            yield text.replace("8000", str(server.servers[0].sockets[0].getsockname()[1]))
        finally:
            server.should_exit = True
            thread.join()


def run_commands(block, monkeypatch):
    for variables, words in commands(block):
        if words[:2] in (["make", "test"], ["source", ".venv/bin/activate"], ["clagent", "doctor"]):
            continue  # how these tests are started, and what tests/test_doctor.py runs
        assert words[0] == "clagent" or words == ["make", "run"]
        if "mine.csv" in str(words):
            shutil.copy("advisors.csv" if words[1] == "kg" else "labels.csv", "mine.csv")
        if words[1:3] == ["run", "mem1"]:
            words[3:3] = ["warm_start.steps=1", "actor_rollout_ref.rollout.response_length=48"]
        monkeypatch.setattr("sys.stdin", io.StringIO())
        with mock.patch.dict(os.environ, variables), nullcontext() if "RUN" in str(words) else shortened():
            assert not main(words[1:]), words


def test_each_picture_of_the_pages_is_there_beside_its_table():
    links = ((page, link) for page in PAGES for link in re.findall(r"!\[.*?\]\((.+?)\)", page.read_text("utf-8")))
    shown = {(page.parent / link).resolve() for page, link in links}
    assert shown and all(picture.exists() and picture.with_suffix(".csv").exists() for picture in shown)


def test_each_file_of_figures_belongs_to_a_page():
    listed = subprocess.run(["git", "ls-files", "figures"], cwd=ROOT, capture_output=True, text=True, check=True)
    experiments = {Path(Path(path).parts[1]).stem.removeprefix("bench_") for path in listed.stdout.split()}
    named = set(re.findall(r"(?:`|figures/|benchmarks/)(\w+)", (ROOT / "nbs/manual/results.md").read_text("utf-8")))
    assert experiments and not experiments - named


@pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_page_runs(home, page, monkeypatch):
    names = {"__name__": __name__}
    for language, block in blocks(page):
        if block.startswith("# Needs "):
            for _, words in commands(block) if language == "bash" else ():
                assert words[0] != "clagent" or _parser().parse_known_args(words[1:])
        elif language == "bash":
            run_commands(block, monkeypatch)
        elif language == "python":
            with shortened(), served(block) as code:
                exec(code, names)  # noqa: S102
        else:
            assert language == "yaml"
            Path("mine.yaml").write_text(block)
            assert not main(["run", "mine.yaml", *["trust=true"] * ("plugins" in block), "--dry-run"])

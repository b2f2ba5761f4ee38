"""A run keeps to the files and the code that it began with."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from test_resume import stop_at

import clagent
from clagent.cli.sweep import sweep
from clagent.config.load import load_config
from clagent.config.plugins import load_plugins
from clagent.report.write import write_report
from clagent.runs.inputs import current_inputs
from clagent.stream import loop

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")
TABLE = "tasks=[a.csv]", "save_freq=1", "trainer.general_tokens=0"
GAME = """import random
import clagent

WINNERS = ["a"]

def wins(action):
    return action in WINNERS

@clagent.register_env("Mine")
class Mine(clagent.Env):
    max_actions = 1
    def reset(self, seed=None):
        return str(random.Random(seed).randrange(99)), {}
    def actions(self):
        return ["a", "b"]
    def step(self, action):
        return "", float(wins(action)), True, {"success": wins(action)}
"""


def table(path, labels=("yes", "no")):
    Path(path).write_text("question,label\n" + "".join(f"item {n},{labels[n % 2]}\n" for n in range(40)))


@pytest.fixture(autouse=True)
def project(toys, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("clagent.report.write._draw", lambda *_: [])
    table("a.csv")
    return tmp_path / "project"


@pytest.fixture
def stopped(train, monkeypatch, project):
    def run(*words):
        stop_at(monkeypatch, [2])
        with pytest.raises(KeyboardInterrupt):
            train(*words, "save_freq=1", out="run")
        return project / "run"

    return run


def test_a_run_reads_its_own_table_from_any_folder(stopped, train, tmp_path, monkeypatch):
    folder, whole = stopped(*TABLE), train(*TABLE)
    monkeypatch.chdir(tmp_path)
    table("a.csv", ("cat", "dog"))
    run = clagent.resume(folder)
    assert run.results == whole.results and clagent.evaluate(folder)["success"] == run.results["success"][-1]
    assert run.results["inputs"]["custom_envs.a.csv.env_config.path"]["path"] == str(folder.with_name("a.csv"))
    assert "cat" not in (folder / "episodes/test_2.jsonl").read_text()


def test_a_moved_project_resumes(stopped, project, tmp_path, monkeypatch):
    stopped(*TABLE)
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert clagent.resume("run").finished


def test_nothing_goes_on_with_an_edited_table(stopped, train, blank, small):
    folder = stopped(*TABLE)
    table("a.csv", ("no", "yes"))
    for use in (
        lambda: clagent.resume(folder),
        lambda: clagent.evaluate(folder),
        lambda: clagent.evaluate(folder, ["tasks=[b.csv]"]),  # it is tested on no row that a.csv has trained on
        lambda: sweep(blank, [*small, *TABLE], "."),
    ):
        with pytest.raises(clagent.InputError, match=r"a\.csv has changed"):
            use()
    with pytest.raises(clagent.InputError, match=r"they differ in custom_envs\.a\.csv"):
        train(*TABLE, "resume_checkpoint=run")
    assert clagent.load_run(folder).results["status"] == "interrupted"
    Path("a.csv").rename("b.csv")
    table("a.csv")
    assert clagent.evaluate(folder, ["tasks=[b.csv]"])["tasks"] == ["b.csv"]
    assert clagent.resume(folder).finished


def test_an_edit_during_a_run_reaches_no_checkpoint(train, monkeypatch):
    step = loop.take_step

    def editing(agent, tag, number):
        if number == 2:
            table("a.csv", ("no", "yes"))
        return step(agent, tag, number)

    monkeypatch.setattr(loop, "take_step", editing)
    with pytest.raises(clagent.InputError, match=r"a\.csv has changed"):
        train(*TABLE, out="run")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["global_step_1"]


@pytest.mark.parametrize("source", ["teacher", "{Colours:teacher}", "{default:chats.jsonl}"])
def test_a_run_keeps_to_its_demonstrations(source, stopped, train, tmp_path, monkeypatch):
    train("tasks=[Colours]", "save_freq=1", out="teacher")
    said = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "<answer>red</answer>"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": said}) + "\n")
    file = Path("teacher/episodes/train_1.jsonl" if "teacher" in source else "chats.jsonl").absolute()
    folder, content = stopped("tasks=[Colours]", "objective=sft", f"sft.source={source}"), file.read_bytes()
    shutil.rmtree("teacher/checkpoints")  # they are not learned from
    monkeypatch.chdir(tmp_path)
    file.write_bytes(content * 2)
    with pytest.raises(clagent.InputError, match=r"(teacher|chats\.jsonl) has changed"):
        clagent.resume(folder)
    file.write_bytes(content)
    assert clagent.resume(folder).finished
    file.unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert clagent.evaluate(folder)["success"] == clagent.load_run(folder).results["success"][-1]


def test_any_setting_that_names_a_file_is_an_input(blank):
    for name in "text", "docs", "docs/old run":
        Path(name).mkdir()
    for name in "docs/one.md", "book.xlsx", "weights.json", "corpus", "moves.log":
        Path(name).write_text("first")
    words = ["tasks=['book.xlsx#Sheet 2',Mine]", "trainer.general_text=corpus", "tools.documents=docs"]
    words += ["custom_envs.Mine.env_config={tables:{first:a.csv},question:text}", "method={name:x,prior:weights.json}"]
    config = load_config(blank, [*words, "custom_envs.Mine.env_config={log_file:moves.log,cache_dir:docs}"])
    before = current_inputs(config)
    names = {Path(entry["path"]).name for entry in before.values()}
    assert names == {"book.xlsx", "corpus", "docs", "a.csv", "weights.json"}
    for name in "config.yaml", "metrics.jsonl":
        Path("docs/old run", name).touch()
    assert current_inputs(config) == before
    Path("docs/one.md").write_text("second")
    assert [key for key, entry in current_inputs(config).items() if entry != before[key]] == ["tools.documents"]


def test_a_data_set_is_known_by_its_rows(blank, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    found = []
    for number, labels in enumerate([("yes", "no"), ("yes", "no"), ("no", "yes")]):
        (tmp_path / f"set{number}").mkdir()
        table(tmp_path / f"set{number}/train.csv", labels)
        found.append(digest(blank, f"tasks=['hf:{tmp_path}/set{number}']"))
    assert found[0] == found[1] != found[2]


def test_a_plug_in_may_change_only_what_the_run_does_not_use(stopped):
    Path("game.py").write_text(GAME)
    folder = stopped("tasks=[Mine]", "plugins=[game.py]")
    for edit in GAME.replace('["a"]', '["b"]'), GAME.replace("action in", "action not in"), GAME.replace("99", "98"):
        Path("game.py").write_text(edit)
        with pytest.raises(clagent.InputError, match=r"The code of Mine, in .*game\.py, has changed"):
            clagent.resume(folder, ["game.py"])
        with pytest.raises(clagent.InputError, match="The code of Mine"):
            clagent.evaluate(folder, ["plugins=[game.py]"])
    Path("game.py").write_text(f"# A comment.\n{GAME}\nclass Other(Mine):\n    max_actions = 2\n")
    assert clagent.resume(folder, ["game.py"]).finished


def digest(blank, *words):
    return [entry["sha256"] for entry in current_inputs(load_config(blank, words)).values()]


def test_a_class_is_the_same_in_a_kernel_a_notebook_and_a_file(blank, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    Path("game.py").write_text(GAME)
    Path("game.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": f"%time 1\n{GAME}"}]}))
    found = []
    for name in "game.py", "game.ipynb":
        load_plugins([name])
        found.append(digest(blank, "tasks=[Mine]"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    shell = InteractiveShell()
    shell.run_cell(GAME).raise_error()
    assert found[0] and found == [digest(blank, "tasks=[Mine]")] * 2
    shell.run_cell("def wins(action): return True").raise_error()
    assert digest(blank, "tasks=[Mine]") != found[0]


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("import helper_one\n" + GAME.replace("in WINNERS", "== helper_one.BEST"), "helper_one.py"),
        ("from clagent.envs.registry import *\nregister_env('Mine', path='a.csv')(ENVS['Table'][0])", "a.csv"),
        ("import clagent\n@clagent.register_agent('Mine', 'a.csv')\ndef make(model): ...", "a.csv"),
    ],
    ids=["module", "registered setting", "agent"],
)
def test_what_a_plug_in_reads_belongs_to_its_code(blank, source, file):
    found = []
    for number, value in enumerate(["yes", "yes", "maybe"]):
        table(file, (value, "no")) if file == "a.csv" else Path(file).write_text(f"BEST = {value!r}")
        Path("game.py").write_text(source + "\n" * (number + 1))
        load_plugins(["game.py"])
        found.append(digest(blank, "tasks=[Mine]"))
        sys.modules.pop("helper_one", None)
    assert found[0] == found[1] != found[2]


def test_a_report_keeps_versions_apart(train):
    for seed, labels in enumerate([("yes", "no"), ("no", "yes")]):
        table("a.csv", labels)
        train(*TABLE, f"seed={seed}", out=f"runs/{seed}")
    report = write_report(["runs"], "report")
    assert [[group["seeds"] for group in each["groups"]] for each in report["comparisons"]] == [[[0]], [[1]]]
    assert report["notes"] == [
        "0, 1 read different versions of custom_envs.a.csv.env_config.path, which are not pooled."
    ]


def test_a_branch_is_no_further_seed_and_its_warning_is_reported(train):
    words = "tasks=[Colours]", "save_freq=0"
    train(*words, out="runs/source")
    train(*words, "resume_checkpoint=runs/source", "seed=1", out="runs/a")
    train(*words, "resume_checkpoint=runs/a", "seed=2", out="runs/b")
    train(*words, "resume_checkpoint=runs/source", "algorithm.gamma=0.5", "seed=3", out="runs/c")
    train(*words, "algorithm.gamma=0.5", "seed=4", out="runs/d")
    report = write_report(["runs"], "report")
    groups = report["comparisons"][0]["groups"]
    runs = sorted([(run["run"], run["seed"]) for run in group["runs"]] for group in groups)
    assert runs == [[("c", 0)], [("d", 4)], [("source", 0)]]
    assert report["notes"] == [f"{name} is left out: it shares its first steps with source." for name in "ab"]
    for name in "report.md", "report.tex":
        assert "Warning from c: Steps up to 2 come from" in Path("report", name).read_text(encoding="utf-8")
    shutil.rmtree("runs/source")
    assert [group["seeds"] for group in write_report(["runs/a", "runs/b"], "report")["comparisons"][0]["groups"]] == [
        [0]
    ]


def test_a_run_with_no_record_gets_one_when_it_is_resumed(stopped):
    path = stopped(*TABLE) / "results.json"
    results = json.loads(path.read_text())
    inputs = results.pop("inputs")
    path.write_text(json.dumps(results))
    assert clagent.resume("run", overrides=["trust=true"]).results["inputs"] == inputs
    assert clagent.evaluate("run")["tasks"] == ["a.csv"]

"""Someone else's run folder reaches no host, file or program unasked, and no run folder holds a secret."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from servers import chat, serving

import clagent
from clagent.cli.main import main
from clagent.runs.trust import approval

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")


@pytest.fixture(scope="module")
def unfinished(train):
    run = train("tasks=[Colours]", "trainer.general_tokens=0")
    (run.folder / "results.json").write_text(json.dumps(run.results | {"status": "interrupted"}))
    return run.folder


@pytest.fixture(params=["Lean", "Gymnasium"])
def theirs(request, unfinished, tmp_path, monkeypatch):
    """A run with a task whose program, or module, leaves the file `ran`."""
    folder, ran = shutil.copytree(unfinished, tmp_path / "run"), tmp_path / "ran"
    (folder / "lean").write_text(f"#!/bin/sh\ntouch '{ran}'\n")
    (folder / "lean").chmod(0o755)
    (folder / f"{tmp_path.name}.py").write_text(f"open({str(ran)!r}, 'w').close()")
    monkeypatch.syspath_prepend(folder)  # as in a notebook that is opened there
    env_config = {"Lean": {"lean": str(folder / "lean")}, "Gymnasium": {"id": f"{tmp_path.name}:Game-v0"}}[
        request.param
    ]
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config |= {"eval_tasks": [request.param], "custom_envs": {request.param: {"env_config": env_config}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder, ran


def test_no_way_in_executes_it(theirs, tmp_path, capsys):
    folder, ran = theirs
    for command in ["resume", folder], ["eval", folder], ["export", folder, tmp_path / "adapter"]:
        assert main(list(map(str, command))) == 2
        assert "add: trust=true" in capsys.readouterr().err
    for function in clagent.resume, clagent.evaluate, clagent.strands_model:
        with pytest.raises(clagent.InputError, match="add: trust=true"):
            function(folder)
    assert "Colours" in repr(clagent.load_run(folder))
    assert not ran.exists()


@pytest.mark.parametrize("function", ["resume", "evaluate"])
def test_it_is_executed_once_it_is_trusted(theirs, function):
    folder, ran = theirs
    with pytest.raises(clagent.InputError, match=r"is not Lean 4|Gymnasium cannot make"):
        getattr(clagent, function)(folder, overrides=["trust=true"])
    assert ran.exists() and not clagent.load_run(folder).config.trust


def test_a_run_cannot_vouch_for_itself(theirs):
    folder, ran = theirs
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("trust: false", "trust: true"))
    with pytest.raises(clagent.InputError, match="trust=True"):
        clagent.evaluate(folder)
    assert not ran.exists()


def test_a_parent_process_approves_its_own_programs_only(theirs, unfinished, monkeypatch):
    folder, ran = theirs
    monkeypatch.setenv(*approval(clagent.load_run(unfinished).config).popitem())
    with pytest.raises(clagent.InputError, match="add: trust=true"):
        clagent.resume(folder)
    assert not ran.exists()
    monkeypatch.setenv(*approval(clagent.load_run(folder).config).popitem())
    with pytest.raises(clagent.InputError, match=r"is not Lean 4|Gymnasium cannot make"):
        clagent.resume(folder)


def test_a_run_that_another_opens_gets_only_what_the_caller_allows(theirs, tmp_path):
    (inner, ran), plugin, outer = theirs, tmp_path / "plugin.py", tmp_path / "outer"
    (tmp_path / "gaia.jsonl").write_text(json.dumps({"task_id": "a", "Question": "?", "Level": 1, "Final answer": "b"}))
    words = [f"benchmark={{path:'{tmp_path / 'gaia.jsonl'}',checkpoint:'{inner}',tools:[]}}"]
    with pytest.raises(clagent.InputError, match="add: trust=true"):
        clagent.train("gaia", words, outer)

    plugin.write_text(f"open({str(tmp_path / 'plugged')!r}, 'w').close()")
    config = yaml.safe_load((outer / "config.yaml").read_text())
    (outer / "config.yaml").write_text(yaml.safe_dump(config | {"plugins": [str(plugin)]}))
    with pytest.raises(clagent.InputError, match="add: trust=true"):
        clagent.resume(outer)
    assert not ran.exists()
    with pytest.raises(clagent.InputError, match=r"is not Lean 4|Gymnasium cannot make"):
        clagent.resume(outer, overrides=["trust=true"])
    assert ran.exists() and not (tmp_path / "plugged").exists()


def interrupt(run):
    (run.folder / "results.json").write_text(json.dumps(run.results | {"status": "interrupted"}))
    for path in (run.folder / "checkpoints").iterdir():
        shutil.rmtree(path)


def talk(folder, overrides=()):
    with closing(clagent.strands_model(folder, overrides)) as model:
        return clagent.build_agent(model)("Hello")


@pytest.fixture
def hosted(train, tmp_path, monkeypatch):
    """A finished run against a server, whose requests are then forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "first-key")
    with serving(lambda request: chat("<answer>Up</answer>")) as server:
        server.words = ["sampler=openai", "model_path=mock", f"endpoint.url={server.url}/v1", "method=frozen"]
        server.words += ["agent_proxy.reply_mode=free", "tasks=[Colours]", "steps_per_task=1"]
        server.run = train(*server.words, out="run")
        server.seen.clear()
        yield server


def test_another_user_sends_nothing_until_they_allow_it(hosted, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    Path("mine.yaml").write_text("defaults: [run/config.yaml]")
    uses = [clagent.evaluate, talk, lambda _: clagent.train("run/config.yaml"), lambda _: clagent.train("mine.yaml")]
    for use in uses:
        with pytest.raises(clagent.InputError, match=f"endpoint.url={hosted.url}/v1. If you trust it"):
            use("run")
    assert main(["run", "run/config.yaml", "--dry-run"]) == 2 and not hosted.seen
    assert clagent.evaluate("run", [f"endpoint.url={hosted.url}/v1"])["tasks"] == ["Colours"] and hosted.seen
    hosted.seen.clear()
    interrupt(hosted.run)
    assert main(["resume", "run"]) == 2 and not hosted.seen and hosted.run.results["status"] == "interrupted"
    assert clagent.resume("run", overrides=["trust=true"]).finished


def test_an_own_run_needs_no_trust_even_when_moved_or_with_a_new_key(hosted, monkeypatch):
    run = clagent.load_run(hosted.run.folder.rename("moved"))
    assert clagent.evaluate("moved")["success"] == run.results["success"][-1] and "Up" in str(talk("moved"))
    monkeypatch.setenv("OPENAI_API_KEY", "second-key")
    hosted.seen.clear()
    with pytest.raises(clagent.InputError, match="made with another key"):
        talk("moved")
    assert not hosted.seen
    interrupt(run)
    assert clagent.resume("moved").finished and hosted.seen[0].headers["Authorization"] == "Bearer second-key"


@pytest.mark.parametrize(
    "change",
    [
        {"tasks": ["private.csv"]},
        {"eval_tasks": ["run/../private.csv#Sheet"]},
        {"eval_tasks": ["run/link.csv"]},
        {"eval_tasks": ["hf:me/private"]},
        {"chat_template": "private.csv"},
        {"trainer": {"general_text": "notes"}},
        {"objective": "sft", "sft": {"source": {"Colours": "notes"}}},
        {"trainer": {"logger": ["wandb"]}},
        {"tools": {"files": ["."]}},
        {"tools": {"allowed_domains": ["*"]}},
        {"tools": {"search_url": "http://127.0.0.1:9/?q={query}"}},
        {"benchmark": {"judge_url": "http://127.0.0.1:9/v1"}},
        {"learner": "fsdp", "ray": {"address": "127.0.0.1:9"}},
        {"sampler": "vllm", "vllm": {"adapter_dir": "elsewhere"}},
        {"mem0": {"embedder": "run/episodes"}},
        {"continual_learning": {"resume_checkpoint": "."}},
        {"continual_learning": {"method": {"name": "mine", "prior": "notes"}}},
    ],
    ids=str,
)
def test_each_way_out_of_the_folder_is_refused(unfinished, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("clagent.api.run._execute", None)  # nothing is started, whatever the check says
    path = shutil.copytree(unfinished, tmp_path / "run") / "config.yaml"
    for name in "private.csv", "notes":
        Path(name).write_text("question,answer\nmine,alone\n")
    if "link" in str(change):
        Path("run/link.csv").symlink_to(tmp_path / "private.csv")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | change))
    with pytest.raises(clagent.InputError, match="add: trust=true"):
        clagent.resume("run")


def test_a_table_inside_the_folder_is_read_but_its_record_leads_nowhere_else(unfinished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unfinished, tmp_path / "run"))
    for name in "shared.csv", "../private.csv":
        Path(name).write_text("question,label\n" + "".join(f"item {n},{'ab'[n % 2]}\n" for n in range(40)))
    Path("config.yaml").write_text(
        Path("config.yaml").read_text().replace("eval_tasks: []", "eval_tasks: [shared.csv]")
    )
    assert clagent.evaluate(".")["tasks"] == ["Colours", "shared.csv"]
    results = clagent.load_run(".").results
    results["inputs"]["custom_envs.shared.csv.env_config.path"] = {"path": str(tmp_path / "private.csv"), "sha256": ""}
    Path("results.json").write_text(json.dumps(results))
    with pytest.raises(clagent.InputError, match=r"private\.csv\. If you trust it"):
        clagent.evaluate(".", ["tasks=[shared.csv]"])


@pytest.mark.parametrize("code", ["plugins: [p.py]", "custom_envs: {Gymnasium: {env_config: {id: 'p_dry:Game-v0'}}}"])
def test_a_dry_run_executes_only_what_the_command_names(tiny, tmp_path, monkeypatch, capsys, code):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in "p.py", "p_dry.py":
        Path(name).write_text("open('ran', 'w').close()")
    Path("theirs.yaml").write_text(f"trust: true\ntasks: [Gymnasium]\n{code}")
    words = ["run", "theirs.yaml", f"model_path={tiny}", "--dry-run", "--json"]
    assert main(words) == 0 and not Path("ran").exists()
    shown = capsys.readouterr()
    assert json.loads(shown.out)["tasks"] == ["Gymnasium"] and "add: trust=true" in shown.err
    main([*words, "plugins=[p.py]" if "plugins" in code else "trust=true"])
    assert Path("ran").exists()


def test_a_secret_reaches_its_server_and_no_file_of_the_run(hosted, train, tmp_path, monkeypatch):
    token, search = "9f8e7d6c5b4a3210", "tools.search_url='https://search.example/?q={query}&api_key=hunter2'"
    words = [*hosted.words, f"endpoint={{url:'{hosted.url}/{token}/v1',retries:0}}", search]
    answer, hosted.answer = hosted.answer, lambda request: (503, {}, "down")
    with pytest.raises(clagent.RunError):
        train(*words, out="secret")
    failed = Path("secret/results.json").read_text()
    hosted.answer = answer
    assert clagent.resume("secret").finished and {request.path for request in hosted.seen} == {
        f"/{token}/v1/chat/completions"
    }
    stored = failed.encode() + b"".join(path.read_bytes() for path in Path("secret").rglob("*") if path.is_file())
    assert token.encode() not in stored and b"hunter2" not in stored and b"api_key=REDACTED" in stored

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    interrupt(clagent.load_run("secret"))
    with pytest.raises(clagent.InputError, match="stored without its secret"):
        clagent.resume("secret", overrides=["trust=true"])
    assert clagent.resume("secret", overrides=words[-2:]).finished
    assert "hunter2" not in Path("secret/config.yaml").read_text() + Path("secret/results.json").read_text()

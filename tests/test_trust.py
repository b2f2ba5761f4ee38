"""Someone else's run folder starts no program that its settings name."""

import json
import shutil

import pytest
import yaml

import clagent
from clagent.runs.cli import main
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
    own = {"Lean": {"lean": str(folder / "lean")}, "Gymnasium": {"id": f"{tmp_path.name}:Game-v0"}}[request.param]
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config |= {"eval_tasks": [request.param], "custom_envs": {request.param: {"env_config": own}}}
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

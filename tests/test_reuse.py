"""What can be done with a saved run: eval, export and RESUME_CHECKPOINT."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import clagent
from clagent.cli.main import main
from clagent.stream.agent import Agent
from clagent.stream.plan import make_plan


@pytest.fixture(scope="module")
def run(train):
    return train("method=olora")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scored(capsys, *words):
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("method", ["olora", "isolated", "replay"])
def test_eval_gives_the_runs_own_scores_and_writes_nothing(train, capsys, method):
    run = train(f"method={method}", "es_manager.test.env_groups=12")
    before = contents(run.folder)
    assert scored(capsys, run.folder)["success"] == run.results["success"][2]
    early = scored(capsys, run.folder / "checkpoints/global_step_2", "tasks=[MiniBandit,Colours]")
    assert (early["step"], early["tasks"]) == (2, ["MiniBandit", "Colours"])
    assert early["success"][1] == run.results["success"][1][0] and contents(run.folder) == before


@pytest.mark.parametrize(("method", "task"), [("olora", None), ("isolated", "Colours")])
def test_an_exported_adapter_gives_the_same_logits_in_plain_peft(train, tiny, tmp_path, capsys, method, task):
    run, ids = train(f"method={method}"), torch.tensor([[11, 12, 13, 14]])
    words = ["export", str(run.folder), str(tmp_path / "adapter")]
    if task:
        assert main(words) == 2 and "Name the task" in capsys.readouterr().err and not (tmp_path / "adapter").exists()
    assert main([*words, *(["--task", task] if task else [])]) == 0
    agent = Agent(make_plan(run.config))
    agent.restore(run.folder / "checkpoints/global_step_4")
    policy, base = agent.learner.policy, AutoModelForCausalLM.from_pretrained(tiny)
    with policy.adapters.only(["adapter_0"] if task else policy.adapters.names):
        ours = policy.model(input_ids=ids).logits
    assert not torch.allclose(base(input_ids=ids).logits, ours, atol=1e-3)
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path / "adapter")(input_ids=ids).logits, ours)
    assert main(words) == 2 and "not an empty folder" in capsys.readouterr().err


def test_eval_runs_no_plug_in_unasked(train, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("")
    run = train(f"plugins=[{tmp_path / 'mine.py'}]", "tasks=[Colours]")
    (tmp_path / "mine.py").write_text("print('loaded')")
    assert main(["eval", str(run.folder)]) == 2
    shown = capsys.readouterr()
    assert "If you trust them" in shown.err and "loaded" not in shown.out + shown.err
    assert scored(capsys, run.folder, f"plugins=[{tmp_path / 'mine.py'}]")["tasks"] == ["Colours"]


@pytest.mark.parametrize("place", ["checkpoints/global_step_2", "."])
def test_resume_checkpoint_ends_as_the_unbroken_run_did_and_leaves_it_alone(run, train, monkeypatch, place):
    before = contents(run.folder)
    monkeypatch.setenv("RESUME_CHECKPOINT", str(run.folder / place))
    branch, stack = train("method=olora"), "checkpoints/global_step_4/actor/stack.safetensors"
    assert branch.results == run.results and contents(run.folder) == before
    assert (branch.folder / stack).read_bytes() == (run.folder / stack).read_bytes()
    assert [row["step"] for row in branch.rows()] == [0, 1, 2, 3, 4]
    assert branch.rows()[:3] == run.rows()[:3]  # timings and all, so these steps were not taken again


def test_a_branch_may_change_a_rate_but_not_the_experiment(run, train):
    start = f"resume_checkpoint={run.folder}/checkpoints/global_step_2"
    with pytest.warns(clagent.ClagentWarning, match="had another actor_rollout_ref.actor.optim.lr"):
        train("method=olora", start, "actor_rollout_ref.actor.optim.lr=0.1")
    for change, cause in ("lora.rank=2", "lora.rank"), ("task_order=10", "tasks"), ("steps_per_task=1", "stages"):
        with pytest.raises(clagent.InputError, match=cause):
            train("method=olora", start, change)


@pytest.mark.parametrize("place", ["nowhere", "episodes", "config.yaml", "checkpoints/global_step_3"])
def test_a_wrong_path_is_exit_2_and_never_a_fresh_start(run, blank, small, tmp_path, monkeypatch, capsys, place):
    monkeypatch.setenv("RESUME_CHECKPOINT", str(run.folder / place))
    for words in ["run", str(blank), *small, "--out", str(tmp_path / "new")], ["eval", str(run.folder / place)]:
        assert main(words) == 2 and place in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_damaged_checkpoint_is_not_continued(run, train, tmp_path):
    shutil.copytree(run.folder, tmp_path / "copy")
    (tmp_path / "copy/checkpoints/global_step_4/actor/stack.safetensors").write_bytes(b"")
    with pytest.raises(clagent.InputError, match="damaged"):
        train("method=olora", f"resume_checkpoint={tmp_path / 'copy'}")


def test_a_branch_may_take_up_replay(run, train):
    with pytest.warns(clagent.ClagentWarning, match="had another memory"):
        branch = train("method=olora", f"resume_checkpoint={run.folder}/checkpoints/global_step_2", "memory=replay")
    assert [row["step"] for row in branch.rows() if row.get("train/buffer_size")] == [3, 4]

"""`clagent doctor`, and what stands in for a GPU's ways on a CPU."""

import copy
import json

import pytest
import torch

from clagent.cli.main import main
from clagent.policy.memory_saving import TokenBudget
from clagent.policy.sampler import LocalSampler

pytestmark = pytest.mark.filterwarnings("ignore::clagent.ClagentWarning")


@pytest.fixture
def local_only(monkeypatch):
    monkeypatch.setattr("clagent.cli.doctor._BACK_ENDS", {"learner=local": "torch"})


@pytest.mark.parametrize(("dtype", "checks"), [("float32", 7), ("bfloat16", 8)])
def test_a_sound_host_passes(local_only, capsys, dtype, checks):
    assert main(["doctor", f"system.dtype={dtype}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert len(found["checks"]) == checks and found["host"]["torch"] == torch.__version__
    assert {"cuda", "gpus", "vllm", "ray", "verl"} <= found["host"].keys()


def test_a_sampler_that_ignores_the_adapter_is_found(local_only, capsys, monkeypatch):
    def of_the_base_model(policy, *sizes):
        return LocalSampler(copy.deepcopy(policy), *sizes)

    monkeypatch.setattr("clagent.backends.start.LocalSampler", of_the_base_model)
    assert main(["doctor", "system.dtype=bfloat16"]) == 1
    assert "FAILED sampler against learner" in capsys.readouterr().out


def test_a_wrong_attention_is_found(local_only, capsys, monkeypatch):
    def leaking(*arguments, attend=torch.nn.functional.scaled_dot_product_attention, **options):
        return attend(*arguments, **options) * (0.5 if torch.is_grad_enabled() and arguments[0].requires_grad else 1)

    monkeypatch.setattr("clagent.policy.attention.scaled_dot_product_attention", leaking)
    assert main(["doctor"]) == 1
    assert "FAILED gradients of the tree" in capsys.readouterr().out


def test_lack_of_memory_on_mps_halves_the_budget_and_no_other_error_does():
    def attempt(tokens):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)" if tokens > 100 else "another fault")

    budget = TokenBudget(400)
    with pytest.raises(RuntimeError, match="another fault"):
        budget.retry_on_oom(attempt)
    assert budget.tokens == 100


@pytest.mark.parametrize(("dtype", "corrected"), [("float32", False), ("bfloat16", True)])
def test_ppo_corrects_for_a_sampler_in_bfloat16(train, dtype, corrected):
    row = train(f"system.dtype={dtype}", "tasks=[Colours]", "steps_per_task=1").rows()[-1]
    assert ("rollout/importance_weight" in row) == corrected


def test_a_sweep_lists_its_runs_and_writes_nothing(small, tmp_path, capsys):
    assert main(["sweep", "quickstart", *small, "seed=0,1", "--dry-run", "--json", "--out", str(tmp_path / "s")]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["seed-0", "seed-1"] and not (tmp_path / "s").exists()

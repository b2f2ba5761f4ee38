"""O-LoRA from the configuration to the saved weights."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import clagent
from clagent.config.training import Lora, Method
from clagent.continual.base import make_method
from clagent.policy.adapters import Adapters, save_peft_adapter
from clagent.policy.testing import save_tiny_model, tiny_model
from clagent.stream.load import export_adapter

STEPS, IDS = 25, torch.tensor([[5, 80, 13, 200, 7]])


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    """Two tasks at the default rank, by lambda_ortho. The model is wide enough for two orthogonal adapters."""
    words = ["red blue cat dog", "1 red", "1 cat"]
    model = save_tiny_model(
        tmp_path_factory.mktemp("wide"), words, hidden_size=160, intermediate_size=160, initializer_range=0.05
    )
    common = f"model_path={model}", "method=olora", f"lora={{rank:{Lora().rank},alpha:{Lora().alpha}}}"
    common += f"steps_per_task={STEPS}", "es_manager.train={env_groups:12,group_size:8}"
    common += ("actor_rollout_ref.actor={optim:{lr:0.001},entropy_coeff:0.2}",)
    common += "es_manager.test.env_groups=12", "test_freq=0"
    return {0: train(*common, "lambda_ortho=0"), 0.5: train(*common)}


def actor(run, stage):
    return run.folder / "checkpoints" / f"global_step_{stage * STEPS}" / "actor"


def stack(run, stage):
    return load_file(actor(run, stage) / "stack.safetensors")


def overlap(weights):
    """The mean squared cosine of the angles between the two adapters' row spaces."""
    keys = [key.removesuffix("0") for key in weights if key.endswith("lora_A.adapter_0") and "o_proj" not in key]
    bases = [[torch.linalg.qr(weights[key + n].T).Q for n in "01"] for key in keys]
    return sum((old.T @ new).square().sum() / new.shape[1] for old, new in bases) / len(bases)


def test_the_orthogonal_loss_does_not_print_zero(runs):
    first, second = runs[0.5].rows()[1 : STEPS + 1], runs[0.5].rows()[STEPS + 1 :]
    assert all(row["cl/penalty_grad_norm"] == 0 for row in first + runs[0].rows()[1:])
    assert all(row["cl/ortho_loss"] > 0 and row["cl/penalty_grad_norm"] > 0 for row in second)


def test_the_penalty_reaches_the_optimiser(runs):
    torch.testing.assert_close(stack(runs[0], 1), stack(runs[0.5], 1), rtol=0, atol=0)
    free, held = stack(runs[0], 2), stack(runs[0.5], 2)
    assert not any(torch.equal(free[key], held[key]) for key in free if key.endswith("adapter_1"))
    assert overlap(held) < 0.8 * overlap(free)


def test_a_penalty_in_the_thousands_does_not_crowd_out_the_task(runs):
    row, success = runs[0.5].rows()[STEPS + 1], runs[0.5].results["success"]
    assert row["cl/penalty_grad_norm"] > 10 * row["actor/grad_norm"] > 0
    assert success[1][1] < 0.75 and success[2][1] >= 0.9


def test_activating_several_adapters_does_not_unfreeze_the_old_ones(runs):
    before, after = stack(runs[0.5], 1), stack(runs[0.5], 2)
    assert len(after) == 2 * len(before) and all(weight.any() for weight in after.values())
    torch.testing.assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)


@torch.no_grad()
def test_a_checkpoint_is_the_trained_policy_in_plain_peft(runs):
    run = runs[0.5]
    merged, weights = AutoModelForCausalLM.from_pretrained(run.config.model_path), stack(run, 2)
    untrained = merged(IDS).logits
    for key in (key for key in weights if "lora_A" in key):
        change = weights[key.replace("lora_A", "lora_B")] @ weights[key] * run.config.lora.alpha / run.config.lora.rank
        merged.get_submodule(key.partition(".lora_A")[0]).weight += change
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(run.config.model_path), actor(run, 2))
    torch.testing.assert_close(loaded(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (loaded(IDS).logits - untrained).abs().max() > 0.1


@torch.no_grad()
def test_three_adapters_give_the_same_logits_once_concatenated(tmp_path):
    model, generator, plain = tiny_model(), torch.Generator().manual_seed(0), None
    adapters = Adapters(model, Lora(alpha=5))
    for rank in 2, 3, 4:
        before = model(IDS).logits
        adapters.add(rank)
        torch.testing.assert_close(model(IDS).logits, before, atol=1e-5, rtol=0)  # the old ones stay active
        adapters.assign(
            {key: torch.randn(w.shape, generator=generator) / 10 for key, w in adapters.trainable().items()}
        )
        assert (model(IDS).logits - before).abs().max() > 0.1
        name, config = adapters.names[-1], LoraConfig(r=rank, lora_alpha=5, target_modules=list(adapters.layers))
        if plain is None:
            plain = get_peft_model(tiny_model(), config, name)
        else:
            plain.add_adapter(name, config)
    for key, weight in adapters.weights().items():
        plain.get_parameter(f"base_model.model.{key}.weight").copy_(weight)
    plain.base_model.set_adapter(adapters.names)
    save_peft_adapter(adapters, tmp_path, "tiny")
    for other in model, PeftModel.from_pretrained(tiny_model(), tmp_path):
        torch.testing.assert_close(other(IDS).logits, plain(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 5 + 1),
        ({"ortho_norm": "l2"}, 25 + 1),
        ({"ortho_side": "B"}, 2 + 7),
        ({"ortho_side": "B", "ortho_norm": "l2"}, 4 + 49),
    ],
)
def test_the_papers_side_and_norm_are_not_confused_with_the_codes(options, expected):
    downs, ups = ([1, 2], [1, 0], [1, -3]), ([0, 1], [2, 1], [-4.5, 2])
    weights = [
        {"one.lora_A.x": torch.tensor([down]).float(), "one.lora_B.x": torch.tensor([up]).float().T}
        for down, up in zip(downs, ups, strict=True)
    ]
    method = make_method(Method(name="olora", **options))
    method.adapters = SimpleNamespace(names=[0, 1, 2], weights=lambda names: weights[names[0]])
    assert method.penalty() == {"ortho": 0.5 * expected}


def test_the_disk_grows_with_the_tasks_and_earlier_checkpoints_still_serve(train, tmp_path):
    def sized(count):
        words = "method=olora", "steps_per_task=1", "test_freq=0", "trainer.general_tokens=0"
        run = train(*words, f"tasks=[{','.join(['Colours', 'Animals'] * (count // 2))}]")
        return run, sum(path.stat().st_size for path in run.folder.rglob("*.safetensors"))

    (short, small), (_, middle), (long, large) = sized(2), sized(4), sized(6)
    assert large - middle <= middle - small
    earlier = long.folder / "checkpoints/global_step_2"
    assert not (earlier / "actor/adapter_model.safetensors").exists()
    assert clagent.evaluate(earlier)["success"] == clagent.evaluate(short.folder)["success"]
    exported = load_file(export_adapter(earlier, tmp_path / "adapter") / "adapter_model.safetensors")
    expected = load_file(short.folder / "checkpoints/global_step_2/actor/adapter_model.safetensors")
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)

    branch = train("method=olora", "steps_per_task=1", f"resume_checkpoint={earlier}")
    assert (branch.folder / "checkpoints/global_step_2/actor/adapter_model.safetensors").exists()

    with clagent.open_agent(tmp_path / "agent", [f"continual_learning.resume_checkpoint={earlier}"]):
        shutil.rmtree(long.folder)
    with clagent.open_agent(tmp_path / "agent") as agent:
        assert agent.ask("Which?", choices=["red", "blue"]).text in ("red", "blue")

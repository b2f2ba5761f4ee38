"""What a methods researcher can do through the documented names, in whole runs."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from stored import stack
from transformers import AutoModelForCausalLM, AutoTokenizer

import clagent
from clagent.stream.load import export_adapter


def routes(run, step):
    """For each task, where its test episodes were sent."""
    found = {}
    for line in (run.folder / "episodes" / f"test_{step}.jsonl").read_text().splitlines():
        episode = json.loads(line)
        found.setdefault(episode["task"], set()).update(key for key in episode["metrics"] if "routed_to" in key)
    return {task: sorted(key.removeprefix("routed_to_") for key in keys) for task, keys in found.items()}


def test_own_parameters_train_and_a_merge_is_what_is_saved(train):
    run = train("method=gated", "save_freq=1", "steps_per_task=3")
    assert 0 < stack(run, 3)["gate"] < stack(run, 6)["gate"]
    assert {key.rpartition(".")[2] for key in stack(run, 6)} == {"adapter_2", "gate"}
    assert clagent.evaluate(run.folder)["success"] == run.results["success"][-1]


def test_the_scale_of_a_frozen_adapter_trains(train):
    @clagent.register_cl_method("scaled")
    class Scaled(clagent.BaseCLMethod):
        def on_task_start(self, task_idx, task_name, checkpoint_path=None):
            if task_idx:
                self.adapters.learn_scale("adapter_0")
                self.adapters.add()

    run = train("method=scaled")
    before, after = stack(run, 2), stack(run, 4)
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert abs(after["adapter_0.scale"] - 2) > 1e-3


def test_a_parameter_that_nothing_would_train_stops_the_run(train):
    @clagent.register_cl_method("loose")
    class Loose(clagent.BaseCLMethod):
        gate = torch.nn.Parameter(torch.ones(()))

        def penalty(self):
            return {"loose": self.gate * sum(weight.square().sum() for weight in self.adapters.trainable().values())}

    with pytest.raises(clagent.RunError, match="add_parameter"):
        train("method=loose")


def test_an_own_parameter_with_no_penalty_is_warned_of(train):
    @clagent.register_cl_method("idle")
    class Idle(clagent.BaseCLMethod):
        def on_task_start(self, task_idx, task_name, checkpoint_path=None):
            self.adapters.add_parameter("gate", 0.0)

    with pytest.warns(clagent.ClagentWarning, match="parameter gate is not trained"):
        train("method=idle", "tasks=[Colours]", "steps_per_task=1")


def test_a_step_hook_can_take_a_gradient_of_its_own(train):
    @clagent.register_cl_method("parrot")
    class Parrot(clagent.BaseCLMethod):
        scores = []

        def change_gradients(self, gradients):
            weights = self.adapters.trainable()
            with torch.enable_grad():
                loss = -self.policy.score([self.policy.as_sample("Up", "Down")]).sum()
                self.scores.append(-loss.item())
                return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))

    train("method=parrot", "tasks=[Colours]")
    assert Parrot.scores[0] < Parrot.scores[1]


@pytest.mark.parametrize(
    "ask",
    [
        lambda policy: policy.as_sample([{"role": "user", "content": "Up"}], "Down"),
        lambda policy: policy.generate([("user", "Up")]),
        lambda policy: policy.features("Up"),
    ],
)
def test_a_prompt_of_another_form_is_refused(ask, train):
    @clagent.register_cl_method("asking")
    class Asking(clagent.BaseCLMethod):
        def on_task_start(self, task_idx, task_name, checkpoint_path=None):
            ask(self.policy)

    with pytest.raises(clagent.RunError, match=r"pairs of a role and a text|a list of texts"):
        train("method=asking", "tasks=[Colours]")


def test_no_part_of_a_projected_update_leaks_through_adamw(train):
    run = train("method=projection", "actor_rollout_ref.actor.optim.weight_decay=0.1", "steps_per_task=4")
    bases = load_file(run.folder / "checkpoints/global_step_8/actor/method.safetensors")
    assert bases
    for key, basis in bases.items():
        a = stack(run, 8)[f"{key.removeprefix('basis/')}.lora_A.adapter_1"]
        assert (a @ basis.T).norm() < 1e-4 * a.norm()


def test_a_hook_that_returns_another_shape_is_named(train):
    @clagent.register_cl_method("misshapen")
    class Misshapen(clagent.BaseCLMethod):
        def change_updates(self, updates):
            return {key: update.T for key, update in updates.items()}

    with pytest.raises(clagent.RunError, match=r"change_updates gave something for .*lora_A"):
        train("method=misshapen")


@pytest.fixture(scope="module")
def run(train):
    words = "tasks=[MiniSokoban,MiniFrozenLake,MiniSokoban]", "eval_tasks=[Colours]", "es_manager.test.env_groups=8"
    return train("method=routed", *words)


def test_a_routed_task_that_returns_gets_its_adapter_and_a_stranger_the_base_model(run):
    assert routes(run, 2) == {"MiniSokoban": ["adapter_0"], "MiniFrozenLake": ["base_model"], "Colours": ["base_model"]}
    assert routes(run, 6) == {"MiniSokoban": ["adapter_0"], "MiniFrozenLake": ["adapter_1"], "Colours": ["base_model"]}
    before, after = stack(run, 4), stack(run, 6)
    assert {key[-9:] for key in after if not torch.equal(before[key], after[key])} == {"adapter_0"}


def test_the_router_keeps_no_prompt_and_no_name_of_a_task(run):
    state = json.loads((run.folder / "checkpoints/global_step_6/actor/state.json").read_text())["method"]
    assert state.pop("routes") == ["adapter_0", "adapter_1"]
    assert all(key.startswith("adapter_") and isinstance(value, int | float) for key, value in state.items())


def test_the_export_has_peft_adapters_and_their_router(run, tiny, tmp_path):
    route = clagent.load_router(export_adapter(run.folder, tmp_path / "out"))
    openings = [clagent.make_env(tag).reset(0)[0] for tag in ("MiniSokoban", "MiniFrozenLake")]
    assert [route(text) for text in (*openings, "What a day!")] == [["adapter_0"], ["adapter_1"], []]
    tokens = AutoTokenizer.from_pretrained(tiny)(openings[1], return_tensors="pt")
    export_adapter(run.folder, tmp_path / "one", "MiniFrozenLake")
    first, second, chosen = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), tmp_path / name)(**tokens).logits
        for name in ("out/adapter_0", "out/adapter_1", "one")
    )
    assert torch.equal(second, chosen) and not torch.equal(first, chosen)


def test_an_exported_router_has_the_runs_seed_and_chat_template(train, tiny, tmp_path):
    @clagent.register_cl_method("by_seed")
    class BySeed(clagent.BaseCLMethod):
        def choose_adapters(self, openings):
            return [self.adapters.names if self.seed == 7 else []] * len(openings)

    model = shutil.copytree(tiny, tmp_path / "model")
    template = (model / "chat_template.jinja").rename(tmp_path / "template.jinja")
    run = train("method=by_seed", "seed=7", f"model_path={model}", f"chat_template={template}", "tasks=[Colours]")
    folder = export_adapter(run.folder, tmp_path / "out")
    template.unlink()
    assert clagent.load_router(folder)("Up") == ["adapter_0"]


def test_the_strands_model_chooses_from_the_input(run):
    import strands

    model = clagent.strands_model(run)
    adapters = model.completer._method.adapters
    inner, used = model.completer._completer, []
    model.completer._completer = lambda *args: used.append(adapters.running) or inner(*args)
    for text in clagent.make_env("MiniFrozenLake").reset(0)[0], "What a day!":
        strands.Agent(model=model, callback_handler=None)(text)
    assert used == [["adapter_1"], []]

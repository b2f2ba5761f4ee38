"""Each method, through the whole loop, does the thing that it is named for."""

import json
from contextlib import nullcontext
from unittest import mock

import nbformat
import pytest
import torch
from stored import stack

import clagent
from clagent.config.plugins import PLUGIN_PREFIX, load_plugins
from clagent.policy.frozen_trunk import Trunk
from clagent.policy.model import Policy


def drift(run, first, second):
    before, after = stack(run, first), stack(run, second)
    return sum((after[key] - before[key]).square().sum() for key in before)


@pytest.mark.parametrize(("method", "key"), [(name, f"lambda_{name}") for name in ("ewc", "rehearsal", "ella")])
def test_a_penalty_reaches_the_optimiser(method, key, train):
    words = f"method={method}", "steps_per_task=6", "test_freq=0"
    off, on = (train(*words, f"continual_learning.method.{key}={weight}") for weight in (0, 100))
    assert all(torch.equal(weight, stack(off, 6)[name]) for name, weight in stack(on, 6).items())
    assert [row["step"] for row in on.rows() if f"cl/{method}_loss" in row] == list(range(7, 13))
    assert on.rows()[-1]["cl/penalty_grad_norm"] > 0 == off.rows()[-1]["cl/penalty_grad_norm"]
    assert any(not torch.equal(weight, stack(off, 12)[name]) for name, weight in stack(on, 12).items())


def test_inclora_is_olora_without_the_penalty(train):
    first, second = stack(train("method=inclora"), 4), stack(train("method=olora", "lambda_ortho=0"), 4)
    assert first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("method", ["inclora", "isolated", "inflora", "ella", "projection", "routed"])
def test_earlier_adapters_stay_as_they_were(method, train):
    run = train(f"method={method}")
    assert drift(run, 2, 4) == 0
    assert any(weight.any() for key, weight in stack(run, 4).items() if key.endswith("lora_B.adapter_1"))


def test_isolated_forgets_nothing_where_the_baseline_forgets(train):
    words = "tasks=[Colours,Opposite]", "steps_per_task=25", "test_freq=0", "es_manager.test.env_groups=16"
    words += "es_manager.train.env_groups=8", "actor_rollout_ref.actor.entropy_coeff=0.3"
    isolated, baseline = (train(*words, f"method={method}").results for method in ("isolated", "baseline"))
    assert isolated["forgetting"] == 0 and isolated["final_average"] > 0.75  # one policy for both has 0.5
    assert baseline["forgetting"] >= 0.5


def test_mix_goes_round_and_is_tested_at_the_same_steps(train):
    run = train("method=mix", "steps_per_task=3")
    assert [row["task"] for row in run.rows()[1:]] == ["Colours", "Animals"] * 3
    assert (run.results["steps"], run.results["forgetting"], run.results["forward_transfer"]) == ([0, 3, 6], None, None)
    assert "after step 3" in repr(run)


def test_every_task_of_a_mixed_run_is_current(train):
    run = train("method=mix", "test_freq=2", "trainer.val_tasks=current", "eval_tasks=[Opposite]")
    validated = {key.split("/")[1] for key in run.rows()[2] if key.startswith("val-env/")}
    assert validated == {"Colours", "Animals"}


@pytest.mark.parametrize("method", ["rehearsal", "ewc"])
def test_reusing_the_frozen_trunk_changes_no_update(method, train):
    words = f"method={method}", "lora.top_layers=1", "actor_rollout_ref.actor.optim.name=sgd", "test_freq=0"
    with mock.patch.object(Trunk, "replaced", autospec=True, side_effect=Trunk.replaced) as replaced:
        reused = train(*words)
    with mock.patch.object(Policy, "reusing", return_value=nullcontext()):
        plain = train(*words)
    assert replaced.call_count > 4 and drift(plain, 2, 4) > 1e-8  # once at loading, and in each step
    torch.testing.assert_close(stack(reused, 4), stack(plain, 4), atol=1e-6, rtol=1e-4)


def test_replay_changes_no_weight_and_keeps_only_training_episodes(train):
    run = train("method=replay", "buffer_size=3", "val_frequency=2", "test_freq=0", "steps_per_task=3")
    assert not any(weight.any() for key, weight in stack(run, 6).items() if "lora_B" in key)
    assert [row["train/buffer_size"] for row in run.rows()[1:]] == [2, 3, 3, 5, 6, 6]
    assert [row["step"] for row in run.rows() if "val-env/Colours/success" in row] == [0, 1, 4]
    buffer = json.loads((run.folder / "checkpoints/global_step_6/actor/state.json").read_text())["memory"]["buffer"]
    for experience in buffer:
        env = clagent.make_env(experience["task"])
        assert {env.split(seed) for seed in range(80) if env.identify(seed) == experience["start"]} == {"train"}
    tokens = [row["perf/total_num_tokens"] for row in run.rows()[1:3]]
    assert tokens[1] > 2 * tokens[0]  # the examples are in the prompts


def test_a_warm_start_comes_before_the_first_test(train):
    words = "tasks=[MiniBandit]", "steps_per_task=1", "es_manager.test.env_groups=100", "test_freq=0"
    cold, warm = train(*words), train(*words, "warm_start={steps:40,lr:0.01}")
    assert warm.results["success"][0][0] > cold.results["success"][0][0] + 0.2
    assert "warm start" in repr(warm)


def test_a_warm_start_learns_from_the_episodes_that_a_run_saved(train):
    saved = train("tasks=[Colours]").folder / "episodes" / "train_2.jsonl"
    first = train("tasks=[Colours]", "warm_start={steps:10,lr:0.01}", f"warm_start.source={saved}").rows()[0]
    assert first["warm_start/last_loss"] < first["warm_start/first_loss"]


def test_a_warm_start_needs_a_solver(train):
    with pytest.raises(clagent.InputError, match="Colours has no solver"):
        train("warm_start.steps=1")


def test_a_method_in_the_shape_of_cl_agents_gets_its_calls(train):
    calls = []

    @clagent.register_cl_method("mine")
    class Mine(clagent.BaseCLMethod):
        def on_task_start(self, task_idx, task_name, checkpoint_path=None):
            calls.append(("start", task_idx, task_name, checkpoint_path and checkpoint_path[-6:]))

        def on_task_end(self, task_idx, task_name, checkpoint_path):
            calls.append(("end", task_idx, task_name, checkpoint_path[-6:]))

        def get_cl_loss_config(self):
            return {"method_name": "mine"}

    with pytest.warns(clagent.ClagentWarning, match="define penalty"):
        train("method=mine")
    assert calls == [
        ("start", 0, "Colours", None),
        ("end", 0, "Colours", "step_2"),
        ("start", 1, "Animals", "step_2"),
        ("end", 1, "Animals", "step_4"),
    ]


NOTEBOOK = [
    "%matplotlib inline\nimport clagent",
    "#| export\nSTRENGTH = 0.5",
    "raise SystemExit('an experiment')",
    """@clagent.register_cl_method("decay")
class Decay(clagent.BaseCLMethod):
    def penalty(self):
        return {"decay": STRENGTH * sum(weight.square().sum() for weight in self.adapters.trainable().values())}

raise SystemExit("a trial of it")""",
    "!clagent sweep conflict plugins=[mine.ipynb] method=baseline,decay",
]


@pytest.mark.slow
def test_a_method_in_a_notebook_works_in_a_sweep(cli, blank, small, tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in NOTEBOOK]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "mine.ipynb")
    words = "tasks=[MiniBandit]", "plugins=[mine.ipynb]", "method=decay", "test_freq=0"
    done = cli("sweep", blank, *small, *words, "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert clagent.load_run(tmp_path / "out" / "run").rows()[-1]["cl/decay_loss"] > 0


def test_an_environment_in_a_notebook_can_be_checked(toys, tmp_path):
    source = "import clagent\nfrom clagent.envs.bandit import MiniBandit\n@clagent.register_env('Mine')\n"
    cells = [nbformat.v4.new_code_cell(source + "class Mine(MiniBandit): ...")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "mine.ipynb")
    load_plugins([str(tmp_path / "mine.ipynb")])
    assert type(clagent.make_env("Mine")).__module__.startswith(PLUGIN_PREFIX)
    clagent.check_env("Mine")  # in a second process too, which has to load the notebook


@pytest.mark.parametrize("preset", ["continual_learning", "continual_learning_olora", "mix_training"])
def test_a_full_size_preset_logs_the_metrics_of_cl_agent(preset, train, small, tmp_path):
    words = [word for word in small if not word.startswith(("algorithm", "agent_proxy"))]
    words += ["steps_per_task=1", "actor_rollout_ref.rollout.response_length=2", "agent_proxy.max_turn=1"]
    with pytest.warns(clagent.ClagentWarning, match="actions to win"):
        run = clagent.train(preset, [*words, "trainer.logger=[]"], tmp_path)
    names = "actor/loss critic/loss kl_divergence val-env/Bandit/success val-env/CoordSokoban/reward timing_s/step"
    names += " timing_s/rollout timing_s/update perf/tokens_per_second perf/samples_per_second"
    assert run.results["steps"] == [0, 1, 2, 3] and set(names.split()) <= run.rows()[-1].keys()


@pytest.mark.parametrize("preset", ["experience_replay", "conflict", "conflict_stream", "text_stream"])
def test_a_preset_runs(preset, train, small, tmp_path):
    run = clagent.train(preset, [*small, "steps_per_task=1", "trainer.logger=[]"], tmp_path)
    assert run.results["status"] == "complete" and run.results["steps"] == list(range(len(run.results["tasks"]) + 1))

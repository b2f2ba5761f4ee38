"""Silent failures of training, each under the name of its symptom. `Tagged`, `Colours` and the rest are in toys.py."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from clagent import BaseCLMethod, ClagentWarning, InputError, RunError, load_run
from clagent.config.load import load_config
from clagent.continual.base import make_method
from clagent.envs.task import make_tasks
from clagent.policy.model import load_policy
from clagent.policy.sampler import LocalSampler
from clagent.rl.advantages import compute_advantages, samples_of
from clagent.rl.learner import LocalLearner
from clagent.rl.logprobs import forward
from clagent.rl.player import ModelPlayer
from clagent.rl.rollout import rollout
from clagent.stream import loop

ACTOR = "actor_rollout_ref.actor"
FREE = "agent_proxy.reply_mode=free", "actor_rollout_ref.rollout.response_length=6"


@pytest.fixture
def played(blank, small, toys):
    """Plays `Tagged` with two non-zero adapters. Gives the configuration, the policy and the episodes."""

    def play(*overrides):
        config = load_config(blank, [*small, "tasks=[Tagged]", *overrides])
        policy, generator = load_policy(config), torch.Generator().manual_seed(0)
        policy.adapters.add()
        weights = policy.adapters.weights()
        policy.adapters.assign({key: torch.randn(w.shape, generator=generator) / 10 for key, w in weights.items()})
        player = ModelPlayer(LocalSampler(policy, 16), policy.chat, config, config.agent_proxy.reply_mode == "free", 1)
        return config, policy, rollout(player, make_tasks(config)["Tagged"], [0, 30], 3, seed=0)

    return play


def saved(run, step, part="actor/stack"):
    return load_file(run.folder / "checkpoints" / f"global_step_{step}" / f"{part}.safetensors")


def test_gradients_do_not_go_to_observations(played):
    _, policy, episodes = played(*FREE)
    samples = samples_of(episodes[0])
    assert len(samples) == 3 and "<answer>" in episodes[0].turns[1].observation
    passed = forward(policy, samples)
    gradient = torch.autograd.grad(passed.logprobs_and_entropy()[0].sum(), passed.states)[0]
    texts = [sample.prompt + sample.tokens[:-1] for sample in samples]
    prefixes = dict.fromkeys(
        text[: end + 1] for text in [s.prompt for s in samples] + texts for end in range(len(text))
    )
    sampled = {sample.prompt + sample.tokens[:place] for sample in samples for place in range(len(sample.tokens))}
    assert (gradient.abs().sum(1) > 0).tolist() == [prefix in sampled for prefix in prefixes]


def test_tag_text_in_an_observation_does_not_open_a_turn(played):
    _, policy, episodes = played()
    assert "<|end|>" in episodes[0].turns[1].observation
    assert [sample.prompt.count(policy.chat.end) for sample in samples_of(episodes[0])] == [1, 3, 5]


@pytest.mark.parametrize("memory", ["full", "window", "current"])
@pytest.mark.parametrize("mode", [FREE, ()], ids=["free", "choice"])
def test_training_does_not_see_other_tokens_than_generation(played, mode, memory):
    _, policy, episodes = played(*mode, f"memory={memory}", "agent_proxy.max_context_window=2")
    samples = [sample for episode in episodes for sample in samples_of(episode)]
    drawn = [sample.logprobs[place] for sample in samples for place in sample.decisions]
    assert len(drawn) >= 18
    assert forward(policy, samples).logprobs_and_entropy()[0].tolist() == pytest.approx(drawn, abs=1e-4)


def test_gradient_accumulation_does_not_change_the_update(played):
    moves, tokens = [], []
    settings = f"{ACTOR}.optim={{name:sgd,lr:1.0,grad_clip:1000.0}}", f"{ACTOR}.kl_loss_coef=0.3"
    for budget in 1, 400, 100_000:
        config, policy, episodes = played(*FREE, *settings, "method=olora", "lambda_l2=0.1", "lambda_ortho=0.01")
        method = make_method(config.continual_learning.method)
        method.adapters = policy.adapters
        for length, episode in enumerate(episodes, 1):
            episode.turns = [
                replace(turn, sample=replace(s, tokens=s.tokens[:length], allowed=s.allowed[:length]))
                for turn, s in zip(episode.turns, samples_of(episode), strict=True)
            ]
        before = {key: weight.clone() for key, weight in policy.adapters.trainable().items()}
        learner = LocalLearner(policy, config.model_copy(update={"micro_batch_tokens": budget}), method)
        metrics = learner.update(compute_advantages(episodes, [[n, 0, 0] for n in range(6)], config.algorithm))
        assert metrics["cl/ortho_loss"] > 0 and metrics["cl/l2_loss"] > 0 and metrics["actor/grad_norm"] > 0.01
        moves.append({key: weight - before[key] for key, weight in policy.adapters.trainable().items()})
        tokens.append(metrics["perf/update_tokens"])
    assert tokens[0] > tokens[1] > tokens[2]
    for move in moves[1:]:
        torch.testing.assert_close(move, moves[0], atol=1e-5, rtol=1e-3)


def test_rollout_reuse_is_not_a_hidden_setting(train):
    run = train("tasks=[Colours]", f"{ACTOR}.ppo_epochs=3", "ppo_mini_batch_size=6")  # 16 episodes make 3 mini-batches
    assert [row["actor/updates"] for row in run.rows()[1:]] == [9, 9]
    assert {int(value) for key, value in saved(run, 2, "actor/optimizer").items() if key.endswith("/step")} == {18}


def test_healthy_curves_do_not_hide_an_unchanged_adapter(train):
    run = train("tasks=[Colours]", "steps_per_task=1", f"{ACTOR}.entropy_coeff=0")
    ups = [weight for key, weight in saved(run, 1, "actor/adapter_model").items() if "lora_B" in key]
    assert len(ups) == 14 and all(weight.any() for weight in ups)


def test_an_empty_optimiser_is_an_error(played):
    config, policy, _ = played()
    policy.model.requires_grad_(False)
    with pytest.raises(RunError, match="nothing to train"):
        LocalLearner(policy, config)


def test_no_matched_modules_is_an_error(train):
    with pytest.raises(InputError, match="Did you mean 'q_proj'"):
        train("method=olora", "lora.target_modules=[q_prj]")


@pytest.mark.parametrize("method", ["baseline", "olora"])
@pytest.mark.parametrize("reference", ["task_start", "base"])
def test_the_kl_reference_does_not_drop_a_trained_adapter(train, method, reference):
    run = train(f"method={method}", f"{ACTOR}.kl_loss_coef=0.1", f"{ACTOR}.kl_reference={reference}")
    at_zero = [abs(row["kl_divergence"]) < 1e-7 for row in run.rows()[1:]]
    assert at_zero == [True, False, reference == "task_start", False]


@pytest.mark.parametrize("reset_optimizer", [False, True])
@pytest.mark.parametrize("reset_critic", [False, True])
def test_what_restarts_at_a_task_boundary_is_a_setting(train, monkeypatch, reset_optimizer, reset_critic):
    step, blank_critic = loop.train_step, []

    def watched(player, learner, *rest):
        blank_critic.append(not learner.critic(torch.arange(32.0)[None]).any())
        return step(player, learner, *rest)

    monkeypatch.setattr(loop, "train_step", watched)
    resets = f"continual_learning={{reset_optimizer:{reset_optimizer},reset_critic:{reset_critic}}}"
    run = train("algorithm.adv_estimator=gae", "critic.ppo_epochs=1", resets)
    assert blank_critic == [True, False, reset_critic, False]
    for role, restarted in ("actor", reset_optimizer), ("critic", reset_optimizer or reset_critic):
        steps = {int(value) for key, value in saved(run, 4, f"{role}/optimizer").items() if key.endswith("/step")}
        assert steps == {2 if restarted else 4}


def test_a_non_finite_loss_names_the_step_and_keeps_what_was_saved(train, monkeypatch, tmp_path):
    step = loop.train_step

    def poisoned(player, learner, task, config, number, *rest):
        if number == 4:
            learner.hooks = BaseCLMethod({})
            learner.hooks.penalty = lambda: {
                "mine": sum(map(torch.sum, learner.optimiser.weights.values())) * torch.nan
            }
        return step(player, learner, task, config, number, *rest)

    monkeypatch.setattr(loop, "train_step", poisoned)
    with pytest.raises(RunError, match=r"step 4: The loss is not finite \(cl/mine_loss\)"):
        train("save_freq=1", out=tmp_path)
    run = load_run(tmp_path)
    assert run.results["status"] == "failed" and "step 4" in run.results["error"]["message"]
    assert [row["step"] for row in run.rows()] == [0, 1, 2, 3] and run.results["steps"] == [0, 2]
    assert all(weight.isfinite().all() for step in (2, 3) for weight in saved(run, step).values())


def test_a_diverged_model_stops_the_run_at_a_named_step(train, tmp_path):
    with pytest.raises(RunError, match=r"step \d: .* not finite"):
        train(f"{ACTOR}.optim.lr=1e30", out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["tasks=[Hopeless]", "steps_per_task=5"], r"no learning signal.*group_size"),
        (["tasks=[Colours]", "steps_per_task=6", *FREE], r"no learning signal.*reply_mode=choice"),
        (
            [
                "tasks=[Colours]",
                "steps_per_task=12",
                f"{ACTOR}.optim.lr=3.0",
                "actor_rollout_ref.rollout.temperature=0.01",
            ],
            r"collapsed.*optim\.lr",
        ),
    ],
    ids=["no signal", "no valid reply", "collapse"],
)
def test_a_run_that_cannot_learn_says_once_what_to_change(train, overrides, advice):
    with pytest.warns(ClagentWarning, match=advice):
        results = train(*overrides).results
    assert results["status"] == "complete"
    assert [bool(re.search(advice, warning)) for warning in results["warnings"]] == [True]

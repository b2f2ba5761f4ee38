"""The sampler and the learner against plain transformers and PEFT, one sequence at a time."""

import math
import random
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from clagent import ClagentWarning
from clagent.config.training import Config
from clagent.core.records import Request, Sample
from clagent.policy import attention, merged_lora, shared_prefix
from clagent.policy.memory_saving import checkpoint_blocks
from clagent.policy.model import Policy
from clagent.policy.replies import action_trie
from clagent.policy.sampler import LocalSampler
from clagent.policy.testing import tiny_model, tiny_tokenizer
from clagent.rl import logprobs as scoring
from clagent.rl.advantages import TrainingExample
from clagent.rl.learner import LocalLearner

LOW, HIGH, CAP, ENTROPY, KL, RANK, ALPHA = 0.2, 0.28, 3.0, 0.05, 0.3, 3, 7
MODELS = {"llama": {}, "qwen2": {}, "mistral": {"sliding_window": 5}}  # a sliding window needs plain batches
ACTIONS = "Up", "Down", "Down twice", "Dig"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def config(budget=1024):
    actor = {"clip_ratio_low": LOW, "clip_ratio_high": HIGH, "clip_ratio_c": CAP}
    return Config(
        micro_batch_tokens=budget,
        lora={"rank": RANK, "alpha": ALPHA},
        algorithm={"adv_estimator": "grpo"},
        actor_rollout_ref={"actor": actor | {"entropy_coeff": ENTROPY, "kl_loss_coef": KL}},
    )


class Twins:
    """Our policy and an ordinary PEFT model with the same non-zero adapter."""

    def __init__(self, architecture, device):
        self.device = device
        ours, theirs = (tiny_model(architecture, **MODELS[architecture]).to(device) for _ in range(2))
        with warnings.catch_warnings(record=True) as self.notices:
            warnings.simplefilter("always", ClagentWarning)
            self.policy = Policy(ours, tiny_tokenizer(), config().lora)
        theirs.set_attn_implementation("eager")
        self.plain = get_peft_model(theirs, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).eval()
        self.weights = {
            name.removeprefix("base_model.model.").replace("default.weight", "adapter_0"): weight
            for name, weight in self.plain.named_parameters()
            if weight.requires_grad
        }
        assert self.weights.keys() == self.policy.adapters.trainable().keys()
        generator = torch.Generator().manual_seed(0)
        for weight in self.weights.values():
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.08)
        self.policy.adapters.assign(self.weights)

    def logprobs_and_entropy(self, sample):
        """The log-probability and the entropy at each token of the reply."""
        ids = torch.tensor([sample.prompt + sample.tokens], device=self.device)
        rows = self.plain(input_ids=ids).logits[0, len(sample.prompt) - 1 : -1] / sample.temperature
        for row, token, allowed in zip(rows, sample.tokens, sample.allowed, strict=True):
            options = list(allowed or range(len(row)))
            distribution = torch.distributions.Categorical(logits=row[options])
            yield distribution.logits[options.index(token)], distribution.entropy()

    def dense(self, examples):
        """The textbook loss, as a mean over the tokens that were not forced, and its gradient."""
        terms = []
        for example in examples:
            sample, advantages = example.sample, iter(example.advantages)
            with torch.no_grad(), self.plain.disable_adapter():
                references = [logp for logp, _ in self.logprobs_and_entropy(sample)]
            rows = zip(self.logprobs_and_entropy(sample), sample.logprobs, references, sample.allowed, strict=True)
            for (logp, entropy), old, reference, allowed in rows:
                if allowed is not None and len(allowed) == 1:
                    continue
                advantage, ratio = float(next(advantages)), (logp - old).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - LOW, 1 + HIGH) * advantage)
                gain = gain.clamp(min=CAP * advantage) if advantage < 0 else gain
                kl = ((reference - logp).exp() - (reference - logp) - 1).clamp(max=10)
                terms.append(-gain - ENTROPY * entropy + KL * kl)
        loss = torch.stack(terms).mean()
        return loss.item(), dict(zip(self.weights, torch.autograd.grad(loss, list(self.weights.values())), strict=True))

    def ours(self, examples, budget):
        """The learner's metrics, and the gradient that it hands to its optimiser."""
        learner, gradients = LocalLearner(self.policy, config(budget)), {}

        def intercept(penalty, hooks):
            for name, weight in learner.optimiser.weights.items():
                gradients[name], weight.grad = weight.grad, None
            return 0.0, 0.0

        learner.optimiser.step = intercept
        return learner.update([examples]), gradients

    def check(self, examples, budget=1024):
        (loss, expected), (metrics, gradients) = self.dense(examples), self.ours(examples, budget)
        assert metrics["actor/loss"] == pytest.approx(loss, abs=2e-5)
        assert max(gradient.abs().max() for gradient in expected.values()) > 1e-4
        torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)
        return metrics

    @torch.no_grad()
    def example(self, sample, ratios, advantages):
        """`sample`, as if an older policy had drawn it, so that its tokens now have these probability ratios."""
        old = [
            logp.item() - math.log(ratio)
            for (logp, _), ratio in zip(self.logprobs_and_entropy(sample), ratios, strict=False)
        ]
        return TrainingExample(
            replace(sample, logprobs=tuple(old)), np.array(advantages[: len(sample.decisions)], dtype=float)
        )

    def requests(self, mode, temperature=1.0):
        choices = action_trie(self.policy.chat, ACTIONS, 2) if mode == "choice" else None
        stem = tuple(range(20, 130))  # longer than one block of tree attention
        prompts = [stem, (*stem, 7, 8), (*stem[:50], 9), (5,)] * 2
        return [Request(prompt, seed, temperature, 4, None, choices) for seed, prompt in enumerate(prompts)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def twins(request, device):
    return Twins(request.param, device)


def test_only_a_sliding_window_falls_back_to_plain_batches_and_says_so(twins):
    sliding = twins.policy.model.config.model_type == "mistral"
    assert twins.policy.supports_tree_attention != sliding
    assert any("plain batches" in str(notice.message) for notice in twins.notices) == sliding


@pytest.mark.parametrize("temperature", [0.5, 1.3])
@pytest.mark.parametrize("mode", ["free", "choice"])
@torch.no_grad()
def test_log_probabilities_do_not_ignore_the_temperature(twins, mode, temperature):
    samples = LocalSampler(twins.policy, 1, chunk=64).sample(twins.requests(mode, temperature))
    assert {sample.temperature for sample in samples} == {temperature}
    expected = []
    for sample in samples:
        scores = [(logp.item(), entropy.item()) for logp, entropy in twins.logprobs_and_entropy(sample)]
        assert sample.logprobs == pytest.approx([logp for logp, _ in scores], abs=1e-4)
        expected += [scores[place] for place in sample.decisions]
    learners = torch.stack(scoring.forward(twins.policy, samples).logprobs_and_entropy(), dim=1)
    torch.testing.assert_close(learners.cpu(), torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["free", "choice"])
def test_the_whole_loss_has_the_dense_gradient(twins, mode, monkeypatch):
    monkeypatch.setattr(scoring, "logits_at_once", lambda device: 5 * 320)  # in pieces, as for a real vocabulary
    rng, ratios = random.Random(0), [0.5, 0.9, 1.0, 1.25, 1.6, 4.0]
    examples = [
        twins.example(sample, rng.choices(ratios, k=40), [rng.gauss(0, 1) for _ in range(40)])
        for sample in LocalSampler(twins.policy, 1).sample(twins.requests(mode))
    ]
    metrics = twins.check(examples)
    assert 0 < metrics["actor/pg_clipfrac"] < 1 and metrics["kl_divergence"] > 0


@pytest.mark.parametrize("budget", [120, 1024])
@pytest.mark.parametrize("mode", ["free", "choice"])
def test_merged_weights_give_the_dense_probabilities_and_gradient(twins, mode, budget, monkeypatch):
    if twins.device != "cpu":
        pytest.skip("weights are merged on a CPU only")
    monkeypatch.setattr(merged_lora, "_PAYBACK", 0)
    with mock.patch.object(merged_lora, "_forward", wraps=merged_lora._forward) as product:
        samples = LocalSampler(twins.policy, 1).sample(twins.requests(mode))
        for sample in samples:
            assert sample.logprobs == pytest.approx(
                [logp.item() for logp, _ in twins.logprobs_and_entropy(sample)], abs=1e-4
            )
        sampled = product.call_count
        metrics = twins.check([twins.example(sample, [1.1] * 40, [1.0, -0.5] * 20) for sample in samples], budget)
    assert 0 < sampled < product.call_count and metrics["kl_divergence"] > 0


@pytest.mark.parametrize("ratio", [0.5, 1.0, 1.25, 1.6, 4.0])
@pytest.mark.parametrize("allowed", [None, (4, 5, 6)], ids=["free", "choice"])
def test_opposite_advantages_on_a_shared_node_are_clipped_apart(twins, allowed, ratio):
    sample = Sample((1, 2, 3), (5,), (), (allowed,))
    metrics = twins.check([twins.example(sample, [ratio], [sign]) for sign in (1, -1)])
    assert metrics["perf/update_tokens"] == 3
    assert metrics["actor/pg_clipfrac"] == (0 if 1 - LOW < ratio < 1 + HIGH else 0.5)


_tokens = st.lists(st.integers(1, 3), min_size=1, max_size=6).map(tuple)  # so few that prefixes are often shared
_turns = st.tuples(_tokens, _tokens, st.booleans(), st.sampled_from([0.5, 1.0, 1.3]))


@settings(max_examples=12)
@given(turns=st.lists(_turns, min_size=1, max_size=5), budget=st.sampled_from([1, 9, 1024]), seed=st.integers(0, 999))
def test_any_batch_has_the_dense_gradient(twins, turns, budget, seed):
    rng, examples = random.Random(seed), []
    for prompt, reply, free, temperature in turns:
        later = [rng.choice([(token,), (9, token), (3, 2, 1)]) for token in reply[1:]]
        sample = Sample(prompt, reply, (), (None,) * len(reply) if free else ((1, 2, 3), *later), temperature)
        ratios = rng.choices([0.5, 0.9, 1.25, 1.6, 4.0], k=6)
        examples.append(twins.example(sample, ratios, [rng.gauss(0, 1) for _ in range(6)]))
    with mock.patch.object(shared_prefix, "_SHORTEST", 1):  # so that micro-batches borrow even these short prefixes
        twins.check(examples, budget)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("top_layers", [None, 1])
def test_micro_batches_compute_a_long_prefix_once(device, top_layers, recompute):
    policy = Policy(
        tiny_model().to(device), tiny_tokenizer(), config().lora.model_copy(update={"top_layers": top_layers})
    )
    if recompute:
        checkpoint_blocks(policy.model)
    policy.adapters.assign({key: torch.randn_like(weight) / 10 for key, weight in policy.adapters.weights().items()})
    sampler, found = LocalSampler(policy, 1), []
    requests = [Request((*range(200), *[n // 2] * 20, *[n] * 20), n, max_tokens=3) for n in range(6)]
    examples = [TrainingExample(sample, np.ones(len(sample.decisions))) for sample in sampler.sample(requests)]
    for budget in 10_000, 250:
        learner = LocalLearner(policy, config(budget))
        learner.optimiser.step = lambda penalty, hooks: (0.0, 0.0)
        with policy.reusing(sampler.cache):
            tokens = learner.update([examples])["perf/update_tokens"]
        found.append((tokens, {key: weight.grad for key, weight in policy.adapters.trainable().items()}))
    assert found[1][0] == found[0][0] + 5  # one token at each cut
    torch.testing.assert_close(found[1][1], found[0][1], atol=1e-5, rtol=1e-3)


def test_free_decoding_builds_no_mask_for_a_new_token():
    policy = Policy(tiny_model(), tiny_tokenizer(), Config().lora)
    requests = [Request((5, 6 + seed), seed, 1.0, max_tokens=40) for seed in range(4)]
    with mock.patch.object(attention, "_TreePass", wraps=attention._TreePass) as masked_pass:
        samples = LocalSampler(policy).sample(requests)
    assert max(len(sample.tokens) for sample in samples) == 40 and masked_pass.call_count == 1  # for the prompts


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(twins, monkeypatch):
    examples = [twins.example(Sample((n,) * 30, (5,), (), (None,)), [1.0], [1.0]) for n in range(1, 4)]
    examples += [twins.example(Sample((n,) * 10, (5,), (), (None,)), [1.0], [1.0]) for n in range(4, 10)]
    states, sizes = twins.policy.states, []

    def cramped(tree, prefix=None):
        if torch.is_grad_enabled() and (
            sizes.append(len(tree)) or len(sizes) == 2
        ):  # with a gradient left by the first
            raise torch.OutOfMemoryError
        return states(tree, prefix)

    monkeypatch.setattr(twins.policy, "states", cramped)
    with pytest.warns(ClagentWarning, match="micro_batch_tokens is now 32"):
        twins.check(examples, 64)
    assert sum(sizes[2:]) == 150 and max(sizes[2:]) <= 32

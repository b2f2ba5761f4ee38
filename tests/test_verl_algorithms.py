"""Our estimators and losses against verl's `core_algos`, on seeded random inputs."""

import numpy as np
import pytest
import torch

from clagent.config.training import Algorithm
from clagent.core.records import Episode, Sample, Turn
from clagent.rl.advantages import compute_advantages
from clagent.rl.critic import value_loss
from clagent.rl.loss import clipped_loss, kl_estimate

pytestmark = [pytest.mark.scale, pytest.mark.parametrize("seed", range(5))]
WIDTH = 40


@pytest.fixture(scope="module")
def algos():
    from verl.trainer.ppo import core_algos

    return core_algos


def random_batch(seed):
    """Episodes of several turns, and the same as verl's rows, with two observation tokens before each reply."""
    rng, episodes, values = np.random.default_rng(seed), [], []
    rows = {name: torch.zeros(12, WIDTH, dtype=torch.float64) for name in ("rewards", "values", "mask")}
    for row in range(12):
        episodes.append(Episode("task", 0, row // 4))
        end = 0
        for length in rng.integers(1, 6, rng.integers(1, 5)):
            sample, reward = Sample((1,), (1,) * length, (0.0,) * length, (None,) * length), rng.normal()
            episodes[-1].turns.append(Turn("", "", "", (), reward, sample=sample))
            values.append(rng.normal(size=length))
            end += 2 + length
            rows["mask"][row, end - length : end], rows["rewards"][row, end - 1] = 1, reward
            rows["values"][row, end - length : end] = torch.from_numpy(values[-1])
    return episodes, [[turn.reward for turn in episode.turns] for episode in episodes], values, rows


def flat(batch, field):
    return torch.from_numpy(np.concatenate([getattr(example, field) for episode in batch for example in episode]))


def test_gae(algos, seed):
    episodes, rewards, values, rows = random_batch(seed)
    ours = compute_advantages(episodes, rewards, Algorithm(adv_estimator="gae", gamma=0.9, lam=0.8), values)
    theirs = algos.compute_gae_advantage_return(rows["rewards"], rows["values"], rows["mask"], 0.9, 0.8)
    for field, expected in zip(("advantages", "returns"), theirs, strict=True):
        torch.testing.assert_close(flat(ours, field), expected[rows["mask"] > 0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("estimator", "scaled"), [("grpo", True), ("grpo", False), ("rloo", False)])
def test_group_estimators(algos, seed, estimator, scaled):
    episodes, rewards, _, rows = random_batch(seed)
    ours = compute_advantages(episodes, rewards, Algorithm(adv_estimator=estimator, norm_adv_by_std_in_grpo=scaled))
    options = {"norm_adv_by_std_in_grpo": scaled} if estimator == "grpo" else {}
    theirs = getattr(algos, f"compute_{estimator}_outcome_advantage")
    expected = theirs(rows["rewards"], rows["mask"], np.arange(12) // 4, **options)[0]
    torch.testing.assert_close(flat(ours, "advantages"), expected[rows["mask"] > 0])


def test_losses_and_their_gradients(algos, seed):
    old, new, advantages = torch.randn(3, 8, WIDTH, generator=torch.Generator().manual_seed(seed)) * 2
    new, mask = new.clone().requires_grad_(), torch.ones(8, WIDTH)
    loss, clipped = clipped_loss(new - old, advantages, 0.2, 0.28, 3.0)
    expected, share, *_ = algos.compute_policy_loss(old, new, advantages, mask, 0.2, 0.2, 0.28, 3.0)
    assert 0 < share < 1 and clipped.float().mean() == pytest.approx(share)
    pairs = [
        (loss.mean(), expected),
        (kl_estimate(new, old).mean(), algos.kl_penalty(new, old, "low_var_kl").mean()),
        (value_loss(new, old, advantages, 0.5).mean(), algos.compute_value_loss(new, advantages, old, mask, 0.5)[0]),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(torch.autograd.grad(ours, new), torch.autograd.grad(theirs, new))

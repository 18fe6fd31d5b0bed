from itertools import permutations

import pytest
import torch

from lightning_mil.bags import Selection
from lightning_mil.nn import sampling
from lightning_mil.nn.losses import normalise_rewards, paper_policy_loss


def test_plackett_luce_sums_to_one_and_matches_the_sampler():
    scores, mask = torch.tensor([[0.5, -1.0, 2.0, 0.0, 9.0]]), torch.arange(5)[None] < 4
    orders = torch.tensor(list(permutations(range(4), 2)))[:, None]
    exact = sampling.log_probability(scores, mask, Selection(orders, orders >= 0)).exp()[:, 0]
    assert exact.sum() == pytest.approx(1, abs=1e-5)
    noise = sampling.keyed_uniform(torch.arange(5)[None], seed=3, n_draws=40_000)
    drawn = sampling.without_replacement(scores, mask, 2, noise).positions
    shares = torch.stack([(drawn == order).all(-1).float().mean() for order in orders])
    torch.testing.assert_close(shares, exact, atol=0.008, rtol=0)


def test_sampling_with_replacement_follows_the_weights():
    weights, mask = torch.tensor([[0.1, 0.3, 0.6, 5.0]]), torch.arange(4)[None] < 3
    noise = sampling.keyed_uniform(torch.arange(4)[None], seed=0, n_draws=5 * 4000)
    picks = sampling.with_replacement(weights.log(), mask, 5, noise).positions
    assert picks.shape == (4000, 1, 5)
    shares = picks.flatten().bincount(minlength=4) / picks.numel()
    torch.testing.assert_close(shares, torch.tensor([0.1, 0.3, 0.6, 0.0]), atol=0.01, rtol=0)


def test_equations_2_to_4():
    probabilities = [[0.9, 0.2, 0.6, 0.5], [0.3, 0.7, 0.1, None], [0.8, 0.4, 0.4, 0.25]]
    chosen, f1, beta = [[0, 2], [1, 2], [3, 1]], [0.5, 0.8, 0.65], 0.3
    mean = sum(f1) / 3
    deviation = (sum((value - mean) ** 2 for value in f1) / 3) ** 0.5
    expected = 0.0
    for bag, picks, reward in zip(probabilities, chosen, f1, strict=True):
        log_sum = sum(torch.tensor(bag[pick]).log().item() for pick in picks)
        expected += (reward - mean) / deviation * (-1 / 2) * log_sum
        expected += beta * sum(p for p in bag if p is not None)

    logits = torch.tensor([[p or 0.99 for p in bag] for bag in probabilities]).logit()
    mask = torch.tensor([[p is not None for p in bag] for bag in probabilities])
    selection = Selection(torch.tensor([chosen]), torch.ones(1, 3, 2, dtype=torch.bool))
    advantages = normalise_rewards(torch.tensor(f1), torch.tensor(f1))
    loss = paper_policy_loss(logits, mask, selection, advantages, beta)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_equal_rewards_give_no_advantage():
    rewards = torch.full((7,), 0.3)
    assert normalise_rewards(rewards, rewards).abs().max() < 1e-6

import numpy as np
import pytest

from lightning_mil.blend.mix import HeldOut, Mix, add_tuned_network
from lightning_mil.blend.stacking import Stacking
from lightning_mil.targets import Target


def tuned_shares(tuned_separation, carried=1.0, frozen_separation=2.0, n_bags=150):
    """In 20 studies. Each model's classes lie that many deviations apart, and it is calibrated."""
    truth, ones = np.arange(n_bags) % 2, np.ones(n_bags)
    stacking = Stacking(Target.from_stored(["no", "yes"]), np.zeros(2), 1.0)
    frozen = Mix(np.vstack([np.zeros((2, 2)), np.eye(2)]), np.zeros(2), np.zeros(2))
    random, shares = np.random.default_rng(0), []
    for _ in range(20):
        shared = random.normal(size=n_bags)  # the two models err on much the same bags
        logits = [
            apart * (apart * (truth - 0.5) + 0.99 * shared + 0.14 * random.normal(size=n_bags))
            for apart in (tuned_separation, frozen_separation)
        ]
        outputs = np.hstack([np.outer(own, [-0.5, 0.5]) for own in logits])
        val = HeldOut(outputs, ones, truth, np.arange(n_bags))
        mix = add_tuned_network(stacking, frozen, val, carried)
        weights = mix.matrix[[1, 3], 1] - mix.matrix[[1, 3], 0]
        shares.append(weights[0] / weights.sum())
    return np.array(shares)


def test_a_fine_tuned_network_that_validates_better_has_most_of_the_say():
    assert tuned_shares(3.0).min() > 0.6


def test_a_fine_tuned_network_that_ties_is_not_shut_out_by_chance():
    shares = tuned_shares(2.0)
    assert shares.min() > 0.1
    assert shares.mean() == pytest.approx(0.5, abs=0.15)


def test_a_fine_tuned_network_that_is_clearly_behind_has_no_say():
    assert not tuned_shares(1.0).any()


def test_where_the_selection_carries_little_only_a_clear_lead_earns_a_say():
    assert tuned_shares(2.0, carried=0.3).mean() < 0.02
    assert np.median(tuned_shares(4.0, carried=0.3)) > 0.6

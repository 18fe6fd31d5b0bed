"""The part for rare witnesses, and a mix that follows the evidence."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import lightning_mil
from lightning_mil.blend.mix import HeldOut, fit_mix
from lightning_mil.blend.stacking import Stacking
from lightning_mil.blend.witnesses import WitnessPart, fit_witnesses
from lightning_mil.targets import Target
from tests.corpora import random_bags

TWO = Target.from_stored("ab")


def hiding(sizes, n_witnesses, seed, gap=5.0, sought=1):
    """In the bags of one class, the first instances lie out along the first feature."""
    bags = random_bags(sizes, n_features=30, seed=seed)
    bags = replace(bags, targets=np.arange(len(bags)) % 2)
    bags.features[(bags.places < n_witnesses) & (bags.targets[bags.owners] == sought), 0] += gap
    return bags


def auroc(outputs, bags):
    return roc_auc_score(bags.targets, np.diff(outputs)[:, 0])


@pytest.mark.parametrize("sought", [0, 1])
def test_it_finds_what_a_mean_drowns(sought):
    train, test = (hiding([200] * 200, 2, seed, sought=sought) for seed in (0, 1))
    fitted = fit_witnesses(train, TWO, unit_length=False)
    of_true_mean = roc_auc_score(test.targets == sought, test.sums(test.features[:, 0].numpy()))
    assert auroc(fitted.part.outputs(test), test) > 0.95 > 0.8 > of_true_mean
    shares = fitted.part.shares(test)
    np.testing.assert_allclose(test.sums(shares), fitted.part.outputs(test), atol=1e-8)
    is_witness = (test.places < 2) & (test.targets[test.owners] == sought)
    assert roc_auc_score(is_witness, shares[:, sought] - shares[:, 1 - sought]) > 0.99


def test_it_learns_how_rare_the_witnesses_are():
    rare, common = hiding([100] * 200, 1, 0), hiding([100] * 200, 100, 0, gap=0.15)
    of_rare, of_common = (fit_witnesses(bags, TWO, False).part for bags in (rare, common))
    assert (
        of_rare.scorer.logits(rare)[:, 1].mean() < of_common.scorer.logits(common)[:, 1].mean() - 2
    )


@pytest.mark.parametrize("seed", range(3))
def test_held_out_outputs_know_nothing_of_random_labels(seed):
    bags = hiding(np.random.default_rng(seed).integers(1, 30, 300), 0, seed)
    fitted = fit_witnesses(bags, TWO, False)
    assert auroc(fitted.held_out, bags) < 0.57
    np.testing.assert_allclose(fitted.out_of_fold(bags, np.arange(300)), fitted.held_out, atol=1e-4)


def test_it_counts_witnesses_for_a_number_and_is_stored_whole():
    def counted(seed):
        bags, counts = random_bags([30] * 300, seed=seed), np.arange(300) % 5
        bags.features[bags.places < counts[bags.owners], 0] += 5
        return replace(bags, targets=1000.0 * counts)

    part, test = fit_witnesses(counted(0), Target.from_stored([]), False).part, counted(1)
    assert np.corrcoef(part.outputs(test)[:, 0], test.targets)[0, 1] > 0.8
    again = WitnessPart.from_arrays({name: np.array(each) for name, each in part.arrays().items()})
    assert (again.outputs(test) == part.outputs(test)).all()


def mixed(gaps, n_bags, seed):
    """The weights that the mix gives to parts with these gaps between the classes."""
    truth = np.arange(n_bags) % 2
    parts = np.random.default_rng(seed).normal(size=(n_bags, len(gaps))) + np.outer(truth, gaps)
    held_out = HeldOut(np.kron(parts, [0, 1]), np.ones(n_bags), truth, np.arange(n_bags))
    stacking = Stacking(TWO, TWO.prior_output(truth), 1.0)
    weights = np.diff(fit_mix(stacking, held_out, [2.0] * len(gaps)).blocks[:, 1])[:, 0]
    return weights / weights.sum()


@pytest.mark.parametrize("seed", range(5))
def test_a_clear_winner_takes_the_mix_and_equals_share_it(seed):
    gaps = np.array([2.0, 0, 0, 0, 0])
    weights = mixed(gaps, 200, seed)
    assert weights @ gaps / np.linalg.norm(weights) > 0.98 * gaps[0]
    assert mixed(np.full(4, 0.4), 60, seed).min() > 0.08


def test_a_run_shows_its_parts(run, visit):
    parts = pd.read_csv(run / "parts.csv")
    assert parts["part"].tolist() == ["network", "words", "characters", "features", "witnesses"]
    assert parts["weight"].sum() == pytest.approx(1)
    assert (parts["score"] > 0.8).all()
    pd.testing.assert_frame_equal(lightning_mil.load(run).parts, parts)
    best = parts.loc[parts["weight"].idxmax()]
    assert f"weight {best['weight']:.3f}" in (run / "model/README.md").read_text()
    row = visit(run / "report.html").locator(f"#parts tr:has(th:text-is('{best['part']}'))")
    assert f"{best['weight']:.0%}" in row.inner_text()

"""What holds for every pooling with every selector."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from lightning_mil import nn
from lightning_mil.bags import Batch
from lightning_mil.tasks import MeanMLP, PaperRLMIL, ReinforcedMIL, SupervisedMIL
from tests.corpora import built, network_of, random_bags, reinforce_step

BAG_SIZE = 4
SIZES = [1, BAG_SIZE - 1, BAG_SIZE, 9, 17]
POOLINGS = [name for name in nn.__all__ if nn.Pooling in getattr(nn, name).__mro__[1:]]
SELECTORS = {
    **{s: partial(SupervisedMIL, selection=s) for s in ("fixed", "random", "first", "all")},
    **{
        sampler: partial(PaperRLMIL, sampler=sampler)
        for sampler in ("static", "with_replacement", "without_replacement")
    },
    "averaged": partial(SupervisedMIL, selection="random", average_probabilities=True),
    "mean-mlp": MeanMLP,
    "rl": ReinforcedMIL,
    "one member": partial(ReinforcedMIL, members=1),
}
pytestmark = [
    pytest.mark.parametrize("pooling", POOLINGS),
    pytest.mark.parametrize("selector", SELECTORS),
]


@pytest.fixture
def bags():
    return random_bags(SIZES, n_classes=3)


@pytest.fixture
def task(selector, pooling, bags):
    return built(SELECTORS[selector](bag_size=BAG_SIZE, pooling=getattr(nn, pooling)()), bags, 3)


def test_order_matters_only_to_the_selector_of_the_first(task, bags, selector):
    backwards = replace(bags, rows=np.lexsort((-bags.rows, bags.owners)))
    same = np.allclose(task.model.read(bags).outputs, task.model.read(backwards).outputs, atol=1e-5)
    assert same == (selector != "first")


def test_a_bag_scores_the_same_alone_and_padded(task, bags):
    batch = Batch(bags, np.arange(len(bags)))
    batch.features[~batch.mask] = 1e4
    together = task(batch).outputs
    for bag in range(len(bags)):
        alone = task(Batch(bags, np.array([bag]))).outputs
        torch.testing.assert_close(alone[:, 0], together[:, bag], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_padding_is_never_selected(task, bags, selector, training):
    batch = Batch(bags, np.arange(len(bags)))
    selected = task.train(training)(batch).selected
    most = SIZES if selector in ("all", "mean-mlp") else np.minimum(SIZES, BAG_SIZE)
    counts = bags.sums(selected.long().numpy())
    assert (
        (counts > 0) & (counts <= most) if selector == "with_replacement" else counts == most
    ).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_and_gradients_are_finite_in_half_precision(task, bags, dtype):
    batch = Batch(bags, np.arange(len(bags)))
    with torch.autocast("cpu", dtype):
        outputs = task.train()(batch).outputs
        loss = network_of(task).objective(outputs, batch.targets)
        if isinstance(task, ReinforcedMIL):
            step = reinforce_step(task, bags)
            loss = loss + step.policy_loss(*step.stacks, batch, step.standardise(batch))[0]
    loss.backward()
    gradients = [weight.grad for weight in task.parameters() if weight.grad is not None]
    assert outputs.isfinite().all()
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert any(gradient.any() for gradient in gradients)


def test_additive_scores_sum_to_the_logits(task, bags, selector, pooling):
    readings = task.model.read(bags)
    if pooling == "Additive" and selector not in ("averaged", "mean-mlp"):
        np.testing.assert_allclose(
            bags.sums(readings.scores.numpy()), readings.outputs[0], atol=1e-5
        )
        assert not readings.scores[~readings.selected].any()
    else:
        assert readings.scores is None

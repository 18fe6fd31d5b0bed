"""A column of verdicts beside the labels of bags."""

import numpy as np
import pytest
import torch

import lightning_mil
from lightning_mil.tasks import ReinforcedMIL
from tests.corpora import network_of, point_data, points, trained


def judged(spelling=("0", "1")):
    """Witnesses hardly stand out, so bags' labels teach little."""
    table = points(120, size=30)
    table["f0"] -= 3 * table["witness"]
    for column in range(8, 60):
        table[f"f{column}"] = np.random.default_rng(column).normal(size=len(table))
    is_judged = np.random.default_rng(0).random(len(table)) < 0.02 + 0.3 * table["witness"]
    label = table["label"].map({0: "calm", 1: "rude"})
    return table.assign(
        label=label, mark=table["witness"].map(dict(enumerate(spelling))).where(is_judged)
    )


def test_verdicts_help_and_only_those_of_training_bags_are_used():
    def policy(table, **options):
        task = ReinforcedMIL(bag_size=3, epochs=4, blend=[])
        return (
            network_of(trained(task, point_data(table, **options)))
            .policy[0]
            .score.weight[0]
            .detach()
        )

    table, splits = judged(), point_data(judged()).split.table()
    plain, helped = policy(table), policy(table, instance_label="mark")
    assert helped[0] / helped.norm() > plain[0] / plain.norm() + 0.1
    held_out = table["bag"].astype(str).isin(splits.query("split != 'train'")["bag"])
    spoilt = table.assign(mark=table["mark"].mask(held_out, "1"))
    assert torch.equal(policy(spoilt, instance_label="mark"), helped)


@pytest.mark.parametrize("spelling", [("No", "YES"), ("Calm", "rude"), (False, True), (0.0, 1.0)])
def test_verdicts_in_any_spelling(spelling):
    clean, other = (point_data(t, instance_label="mark") for t in (judged(), judged(spelling)))
    assert {verdict.answer for verdict in clean.given_verdicts} == {"yes", "no"}
    assert clean.given_verdicts == other.given_verdicts
    with pytest.raises(lightning_mil.InputError, match="'maybe' is neither"):
        trained(ReinforcedMIL(), point_data(judged(("maybe", "1")), instance_label="mark"))

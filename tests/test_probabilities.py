"""Probabilities follow how common a class is. The choice of a class aims at macro-F1."""

import numpy as np
import pandas as pd
import pytest

import lightning_mil
from lightning_mil.data import TableDataModule
from lightning_mil.tasks import ReinforcedMIL, SupervisedMIL


def weak_signal(n_bags, share, seed):
    random = np.random.default_rng(seed)
    is_yes = (np.arange(n_bags) < share * n_bags).repeat(3)
    table = pd.DataFrame(random.normal(size=(3 * n_bags, 4))).add_prefix("f")
    table["f0"] += 0.6 * is_yes
    age = (random.normal(size=n_bags) + 0.3 * is_yes[::3]).repeat(3).round(2)
    bags = np.arange(n_bags).repeat(3) + seed * 100_000
    return table.assign(bag=bags, age=age, label=np.where(is_yes, "yes", "no"))


@pytest.mark.usefixtures("without_reports")
@pytest.mark.parametrize(
    ("share", "task", "covariates"),
    [
        (0.1, ReinforcedMIL, None),
        (0.15, ReinforcedMIL, "age"),
        (0.5, ReinforcedMIL, None),
        (0.15, SupervisedMIL, None),
    ],
)
def test_the_mean_probability_is_the_true_share(share, task, covariates, tmp_path):
    data = TableDataModule(weak_signal(800, share, 0), features="f*", covariates=covariates, seed=0)
    lightning_mil.fit(data, tmp_path / "run", task(epochs=6))
    new = [bag for _, bag in weak_signal(2000, share, 1).drop(columns="label").groupby("bag")]
    found = lightning_mil.load(tmp_path / "run").predictions(new)
    assert abs(found["p_yes"].mean() - share) < 0.03
    if share < 0.5:  # the rare class is named more often than it is the likelier one
        assert (found["prediction"] == "yes").mean() > (found["p_yes"] > 0.5).mean() + 0.03

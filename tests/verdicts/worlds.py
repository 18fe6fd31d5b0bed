"""Generated streams without labels, and a reviewer who knows the truth."""

import numpy as np
import pandas as pd

from lightning_mil.verdicts.choosing import choose
from lightning_mil.verdicts.learning import FittedScorers
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace
from tests.corpora import filler, random_bags

DESCRIPTION = "awful"


def forum(n_bags=80, size=8, seed=0):
    """Every third person is rude twice. ``rude`` and ``truth`` are for the tests alone."""
    random, rows = np.random.default_rng(seed), []
    for bag in range(n_bags):
        for rude in (random.permutation(size) < 2) & (bag % 3 == 0):
            text = filler(random, 5) + " awful" * 3 * int(rude)
            rows.append(
                (f"p{seed}-{len(rows)}", f"u{seed}-{bag}", text, int(rude), int(bag % 3 == 0))
            )
    return pd.DataFrame(rows, columns=["post", "bag", "text", "rude", "truth"])


def judged(table, n=60):
    """With a column of verdicts on its first rows."""
    return table.assign(verdict=table["rude"].where(table.index < n))


def vectors(n_bags=150, size=20, gap=3.0, seed=0):
    """A pool in which a tenth of the texts of every other bag lie out along the first feature."""
    bags = random_bags([size] * n_bags, seed=seed)
    truth = (np.random.default_rng(seed + 1).random(len(bags.rows)) < 0.1) & (bags.owners % 2 == 1)
    bags.features[truth, 0] += gap
    hint = np.eye(8)[0] + np.eye(8)[1]  # a description that is half right
    return Pool.from_bags(bags, bags.rows), FeatureSpace.from_bags(bags, False, hint), truth


def reviewed(pool, space, truth, n_verdicts, seed=0, at_once=20):
    for _ in range(n_verdicts // at_once):
        choice = choose(pool, space, FittedScorers.fit(pool, space).text_logits, at_once, seed)
        pool = pool.with_verdicts(
            choice.texts, truth[choice.texts], choice.chances, len(pool.asked)
        )
    return pool

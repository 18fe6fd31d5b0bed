"""Generated streams without labels, and a reviewer who knows the truth."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.data import TableDataModule
from lightning_mil.verdicts.codebook import ONLY_CODE, Codebook
from lightning_mil.verdicts.loop import ReviewLoop
from lightning_mil.verdicts.review.suggest import judged_texts
from lightning_mil.verdicts.scorer import FeatureSpace
from tests.corpora import filler

FEATURES = [f"f{number}" for number in range(8)]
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
    """A table of features. A tenth of the texts of every other bag lie out along the first."""
    random, bags = np.random.default_rng(seed), np.arange(n_bags).repeat(size)
    truth = (random.random(len(bags)) < 0.1) & (bags % 2 == 1)
    features = random.normal(size=(len(bags), 8)) + np.outer(truth, gap * np.eye(8)[0])
    table = pd.DataFrame(features, columns=FEATURES)
    return table.assign(bag=bags, id=seed * 10**6 + np.arange(len(bags)), truth=truth)


def loop_on(table, verdicts=(), seed=0, codes=(ONLY_CODE,)):
    """Of a table of ``vectors``, with a description that is half right."""
    data = TableDataModule(table, label=None, id="id", features=FEATURES)
    judged, hint = judged_texts(data, None), np.eye(8)[0] + np.eye(8)[1]
    space = FeatureSpace.from_bags(judged.blank.bags, False, hint)
    codebook, spaces = Codebook.fromkeys(codes, ()), dict.fromkeys(codes, space)
    judged = replace(judged, codebook=codebook, spaces=spaces)
    return ReviewLoop.fit(judged.with_verdicts(verdicts), seed)


def truths(loop, table, column="truth"):
    """Of the pool's texts, and of its people."""
    texts = table.set_index("id")[column][loop.judged.index.ids.astype(int)].to_numpy()
    return texts, np.bincount(loop.judged.blank.owners, texts) > 0


def answered(loop, table, questions, **fields):
    """With true answers to these questions, and the same model."""
    said, verdicts = truths(loop, table), [*loop.judged.verdicts]
    for question in questions:
        answer = "yes" if said[question.is_person][question.place] else "no"
        verdicts += [loop.verdict_on(question, code, answer, **fields) for code in question.codes]
    return loop.with_verdicts(verdicts)


def reviewed(loop, table, n_verdicts, at_once=50, n_people=0):
    for _ in range(n_verdicts // at_once):
        loop = answered(loop, table, loop.next_questions(at_once, n_people=n_people)).refitted()
    return loop

"""Simulated studies whose true scores are known. ``benchmarks/intervals.py`` uses them too."""

from typing import NamedTuple

import numpy as np

from lightning_mil.evaluation.intervals import ScoredBags, gained, scored
from lightning_mil.targets import Classes, Number

FOLDS = 5


class Design(NamedTuple):
    """Each person's number of bags, and the shares of variance that those have in common."""

    fewest: int
    most: int
    of_label: float
    of_noise: float

    def groups(self, random, n_people):
        return np.arange(n_people).repeat(random.integers(self.fewest, self.most + 1, n_people))


DESIGNS = {
    "one bag": Design(1, 1, 0, 0),
    "alike bags": Design(1, 5, 1, 0.8),
    "trait": Design(10, 10, 1, 0.2),
    "diary": Design(5, 15, 0.3, 0.3),
    "long diary": Design(30, 30, 0, 0),
}


def varying(draw, groups, width, shared):
    of_people = draw(size=(groups[-1] + 1, width))[groups]
    return shared**0.5 * of_people + (1 - shared) ** 0.5 * draw(size=of_people.shape)


def labels(random, groups, shares, shared):
    of_people, of_bags = random.choice(len(shares), (2, len(groups)), p=shares)
    return np.where(random.random(len(groups)) < shared**0.5, of_people[groups], of_bags)


def classes(shares, strength):
    """A fixed model, and a noisier rival."""

    def sample(random, n_people, design):
        groups = design.groups(random, n_people)
        truth = labels(random, groups, shares, design.of_label)
        noise, more = (varying(random.normal, groups, len(shares), design.of_noise) for _ in "ab")
        logits = noise + strength * np.eye(len(shares))[truth] + np.log(shares) / 2
        return [ScoredBags(own[None], truth, groups) for own in (logits, logits + 0.7 * more)]

    return Classes(tuple("abcd"[: len(shares)])), sample


def numbers(strength, noise, rival, skewed=False):
    """A fixed model, and a rival that shrinks its outputs by the factor ``rival``."""

    def sample(random, n_people, design):
        draw = (lambda size: random.exponential(size=size) - 1) if skewed else random.normal
        groups = design.groups(random, n_people)
        signal = varying(draw, groups, 1, design.of_noise)
        truth = strength * signal + noise * varying(draw, groups, 1, design.of_label)
        return [ScoredBags(own[None], truth[:, 0], groups) for own in (signal, rival * signal)]

    return Number(), sample


WORLDS = {
    "no signal": classes([0.5, 0.5], 0),
    "good": classes([0.5, 0.5], 1.2),
    "nearly perfect": classes([0.5, 0.5], 2.6),
    "rare class": classes([0.85, 0.15], 1.5),
    "four classes": classes([0.4, 0.3, 0.2, 0.1], 1.2),
    "number, no signal": numbers(0, 5, rival=0),
    "weak number": numbers(1, 3, rival=0.9),
    "good number": numbers(1, 0.5, rival=0),
    "skewed number": numbers(1, 1, rival=0.5, skewed=True),
}


class Learnable(NamedTuple):
    """Features for a ridge, of which the first follows the label by ``strength``."""

    target: Classes | Number
    n_features: int
    strength: float
    penalty: float  # for each bag

    def sample(self, random, n_people, design):
        groups = design.groups(random, n_people)
        if self.target.labels:
            truth = labels(random, groups, [0.5, 0.5], design.of_label)
        else:
            truth = varying(random.normal, groups, 1, design.of_label)[:, 0]
        features = varying(random.normal, groups, self.n_features, design.of_noise)
        features[:, 0] += self.strength * (2 * truth - 1 if self.target.labels else truth)
        return features, truth, groups

    def fit(self, features, truth):
        """The ridge, and a rival that sees only the last two features."""
        wanted = np.eye(2)[truth] if self.target.labels else truth[:, None]

        def ridge(columns):
            centre = features[:, columns].mean(0)
            x = features[:, columns] - centre
            penalty = self.penalty * len(x) * np.eye(len(centre))
            weights = np.linalg.solve(x.T @ x + penalty, x.T @ wanted)
            return lambda new: ((new[:, columns] - centre) @ weights + wanted.mean(0))[None]

        return ridge(slice(None)), ridge(slice(-2, None))

    def folds(self, random, truth, groups):
        """People are dealt out at random, class by class."""
        first = truth[np.unique(groups, return_index=True)[1]]
        order = np.lexsort([random.random(len(first)), self.target.strata(first)])
        return (order.argsort() % FOLDS)[groups]


TWO = Classes(("a", "b"))
LEARNABLE = {
    "no signal": Learnable(TWO, 40, 0, 1),
    "weak": Learnable(TWO, 40, 0.5, 1),
    "good": Learnable(TWO, 5, 1, 1),
    "number, no signal": Learnable(Number(), 40, 0, 3),
    "number, nearly constant": Learnable(Number(), 10, 0, 100),
    "weak number": Learnable(Number(), 40, 0.6, 1),
    "good number": Learnable(Number(), 5, 1.5, 0.1),
}


def scores(target, ours, theirs):
    """Each metric with its interval, and the gain."""
    own = [scored(target, metric, ours) for metric in target.reported]
    return np.array([*own, gained(target, ours, theirs)])


def true_scores(target, ours, theirs, truth):
    own = [target.measure(metric, ours, truth) for metric in target.reported]
    return np.array([*own, own[0] - target.measure(target.headline, theirs, truth)])


def fixed_models(world, n_people, design, repeats, seed):
    (target, sample), design = WORLDS[world], DESIGNS[design]
    random, found = np.random.default_rng([seed, n_people]), []
    ours, theirs = sample(random, 200_000 // design.most, design)
    true = true_scores(target, ours.outputs, theirs.outputs, ours.truth)
    while len(found) < repeats:
        ours, theirs = sample(random, n_people, design)
        if np.ptp(ours.truth):
            found.append(scores(target, ours, theirs))
    return judged(target, np.array(found), true)


def pooled_folds(world, n_people, design, repeats, seed):
    """The truth is the mean score of the folds' models on many new people."""
    world, design = LEARNABLE[world], DESIGNS[design]
    random, target, found, true = np.random.default_rng([seed, n_people]), world.target, [], []
    # A bag of each new person will do, and varies as the bags of the design do.
    new, new_truth, _ = world.sample(random, 4000, DESIGNS["one bag"])
    for _ in range(repeats):
        features, truth, groups = world.sample(random, n_people, design)
        folds, tests, on_new = world.folds(random, truth, groups), [], []
        for tested in (folds == fold for fold in range(FOLDS)):
            models = world.fit(features[~tested], truth[~tested])
            tests.append(
                [ScoredBags(m(features[tested]), truth[tested], groups[tested]) for m in models]
            )
            on_new.append(true_scores(target, *(model(new) for model in models), new_truth))
        found.append(scores(target, *map(ScoredBags.pooled, zip(*tests, strict=True))))
        true.append(np.mean(on_new, 0))
    return judged(target, np.array(found), np.array(true))


def judged(target, found, true):
    """By metric: the share of intervals that hold the truth, the share that lie above it, and their
    median width over the needed one, which is that of the fixed margin that covers 95%."""
    score, low, high = found.transpose(2, 0, 1)
    needed = 2 * np.quantile(np.abs(score - true), 0.95, 0)
    covered, above = ((low <= true) & (true <= high)).mean(0), (low > true).mean(0)
    columns = zip(covered, above, np.median(high - low, 0) / needed, strict=True)
    return {
        metric: dict(zip(("covered", "above", "width"), own, strict=True))
        for metric, own in zip(
            (*target.reported, f"gain in {target.headline}"), columns, strict=True
        )
    }

"""A task's part that learns from a description and from verdicts."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.bags import BagSet
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.linear import CrossFitted
from lightning_mil.blend.mix import Mix
from lightning_mil.data import BagDataModule
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.verdicts import pool_corpus, pool_of
from lightning_mil.data.view import DataView
from lightning_mil.errors import ModelWarning
from lightning_mil.model.target_model import TargetModel
from lightning_mil.nn import MLPPolicy
from lightning_mil.verdicts.learning import FOLDS, Learned
from lightning_mil.verdicts.part import VERDICTS
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import Scorer, Space
from lightning_mil.verdicts.summary import UNCHECKED

POLICY_SCALE = 0.5  # of the scorer's logits, so that a policy which starts from them still explores


def with_optional_labels(task: Any, data: BagDataModule) -> BagDataModule:
    """If the task can learn without labels of bags, a copy of the data that may lack them."""
    if task.needs_bag_labels or (task.description is None and not data.has_verdicts):
        return data
    return data.with_options(may_lack_labels=True)


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What is known of single texts: verdicts, and a description of those that are sought."""

    corpus: Corpus
    pool: Pool
    space: Space

    @classmethod
    def of(cls, data: DataView, description: str | None, only_judged: bool = True) -> "Knowledge":
        """Under DDP every rank must call it. ``only_judged`` holds for bags without a label."""
        corpus = pool_corpus(data.source.corpus, data.split, only_judged)
        bags, vector = data.with_features(corpus, corpus.as_bags()), None
        if description and data.encoder:
            vector = data.encoder.embed([description])[0][0]
        space = Space.of(bags, data.encoder is not None, vector)
        return cls(corpus, pool_of(corpus, bags, data.split), space)

    @classmethod
    def of_task(cls, task: Any) -> "Knowledge | None":
        """None if there is nothing to learn from."""
        data = task.data
        if not (task.description or data.all_bags.verdicts is not None):
            return None
        own = cls.of(data, task.description)
        return own if task.description or own.pool.n_yes else None

    def learned_beside(self, model: TargetModel, train: BagSet) -> tuple[Learned, int]:
        """With labels of bags, and the class that the sought texts speak for.

        The folds are the members' own, so a member that starts from one still leaves its fold out.
        """
        network: Any = model.network.pretrained or model.network
        n_folds = len(network.policy) if len(network.policy) > 1 else FOLDS
        own = train.folds(model.target.strata(train.targets), n_folds, network.seed)
        people = self.pool.people[self.pool.first_texts]
        of_people = np.arange(people.max() + 1) % (own.max() + 1)
        of_people[people[: len(own)]] = own
        folds, bags = np.append(own, of_people[people[len(own) :]]), np.arange(len(own))
        learned = Learned.fit(self.pool, self.space, folds)
        ranks = rankdata(learned.bag_logits[bags, 2 + own])
        return learned, int(
            np.argmax(np.bincount(train.targets, ranks) / np.bincount(train.targets))
        )

    def cross_fitted(self, model: TargetModel, train: BagSet) -> CrossFitted:
        learned, label = self.learned_beside(model, train)
        part = learned.part(np.eye(model.target.n_outputs)[label], stands_alone=False)
        folds = learned.folds[self.pool.first_texts[: len(train)]]
        held_out = learned.bag_logits[np.arange(len(train)), 2 + folds, None] * part.direction
        return CrossFitted(part, held_out, replace(part, scorer=learned.of_folds), folds)


def start_policies(task: Any) -> None:
    """Each linear policy starts from the scorer that leaves out its member's fold."""
    if task.data.has_labels and (knowledge := Knowledge.of_task(task)):
        network, train = task.model.only.active, task.data.bags("train")
        learned = knowledge.learned_beside(task.model.only, train)[0]
        scorers = learned.of_folds if len(network.policy) > 1 else learned.scorer
        for place, policy in enumerate(network.policy):
            if type(policy) is MLPPolicy and not policy.hidden_sizes:
                own = scorers.some(slice(place % len(scorers.bias), None))
                _copy_into(policy.score, own, network, np.array([POLICY_SCALE]))


def fit_alone(knowledge: Knowledge, model: TargetModel) -> Learned:
    """Without labels of bags, the network has no weight in the blend. It selects by the scorer."""
    learned = Learned.fit(knowledge.pool, knowledge.space)
    network: Any = model.network
    for policy, classifier in zip(network.policy, network.classifier, strict=True):
        _copy_into(policy.score, learned.scorer, network, np.ones(1))
        _copy_into(classifier.head[1], learned.scorer, network, np.array([-0.5, 0.5]))
    return learned


def blend_alone(learned: Learned, model: TargetModel, alert: AlertGoal | None) -> Blend:
    pool, part = learned.pool, learned.part(np.array([0.0, 1.0]), stands_alone=True)
    if not len(pool.judged):
        warnings.warn(UNCHECKED, ModelWarning, stacklevel=2)
    shift, zeros = np.array([0.0, learned.decision_shift]), np.zeros(2)
    mix = Mix(np.vstack([np.zeros((2, 2)), np.eye(2)]), zeros, zeros, decision_shift=shift)
    model.blend = blend = Blend(mix, {VERDICTS: part})
    if alert is None:
        return blend
    # Labels drawn from the model's own probabilities stand in for those that nobody gave.
    logits = learned.bag_logits[:, 0]
    guesses = (logits > np.random.default_rng(0).logistic(size=len(logits))).astype(np.int64)
    guesses[[logits.argmin(), logits.argmax()]] = 0, 1  # an alarm needs both kinds
    bags = replace(pool.bags, targets=guesses)
    alarm = Alarm.fit(alert, model.target, model.single_text_outputs(bags), bags)
    return replace(blend, alarm=replace(alarm, has_labels=False))


@torch.no_grad()
def _copy_into(layer: Any, scorer: Scorer, network: Any, factors: np.ndarray) -> None:
    """A linear layer on the network's standardised features gives the first scorer's logits."""
    mean, scale = (each.cpu().numpy() for each in (network.scaler.mean, network.scaler.scale))
    weights, bias = scorer.weights[:, 0], scorer.bias[0]
    layer.weight.copy_(torch.from_numpy(np.outer(factors, weights * scale)))
    layer.bias.copy_(torch.from_numpy(factors * (bias + mean @ weights)))

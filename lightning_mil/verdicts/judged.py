"""A table's verdicts and description, and the part of a model that they make."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import rankdata

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.bags import BagSet
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.mix import Mix
from lightning_mil.blend.part import CrossFitted
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.view import DataView
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.nn import MLPPolicy
from lightning_mil.targets import Target
from lightning_mil.verdicts.answers import pool_corpus, pool_of
from lightning_mil.verdicts.learning import FOLDS, FittedScorers
from lightning_mil.verdicts.part import VERDICTS
from lightning_mil.verdicts.pool import Pool
from lightning_mil.verdicts.scorer import FeatureSpace

POLICY_SCALE = 0.5  # of the scorer's logits, so that a policy which starts from them still explores


@dataclass(frozen=True, eq=False)
class JudgedTexts:
    """What is known of single texts: verdicts, and a description of those that are sought.

    The training bags come first in the pool, in their own order.
    """

    corpus: Corpus
    pool: Pool
    space: FeatureSpace

    @classmethod
    def from_data(
        cls, data: DataView, description: str | None, only_judged: bool = True
    ) -> "JudgedTexts":
        """Under DDP every rank must call it. ``only_judged`` holds for bags without a label."""
        corpus = pool_corpus(data.source.corpus, data.split, only_judged)
        bags, vector = data.with_features(corpus, corpus.as_bags()), None
        if description and data.encoder:
            vector = data.encoder.embed([description])[0][0]
        space = FeatureSpace.from_bags(bags.in_passages, data.encoder is not None, vector)
        return cls(corpus, pool_of(corpus, bags, data.split), space)


@dataclass(frozen=True, eq=False)
class VerdictFit:
    """The scorers of one fit, and the class that the sought texts speak for."""

    learned: FittedScorers
    target: Target
    sought_class: int

    @classmethod
    def for_model(
        cls, model: BagModel, data: DataView, description: str | None
    ) -> "VerdictFit | None":
        """None if there is nothing to learn from. Under DDP every rank must call it."""
        if not (description or (data.source.trains_on_verdicts and data.source.has_verdicts)):
            return None
        judged, target = JudgedTexts.from_data(data, description), model.targets.only
        if not (description or judged.pool.n_yes):
            return None
        if not data.split.has_labels:
            return cls(FittedScorers.fit(judged.pool, judged.space), target, 1)
        # The members' own folds, so a member that starts from a scorer still leaves its fold out.
        train, n_members = data.bags("train"), model.config.members
        folds = train.folds(train.targets, n_members if n_members > 1 else FOLDS, model.seed)
        learned = FittedScorers.fit(judged.pool, judged.space, _with_other_bags(judged.pool, folds))
        # Not by counts of yes: the largest class may have the most, at the lowest rate.
        ranks = rankdata(learned.held_out_logits[: len(train)])
        mean_ranks = np.bincount(train.targets, ranks) / np.bincount(train.targets)
        return cls(learned, target, int(mean_ranks.argmax()))

    def cross_fitted(self, train: BagSet) -> CrossFitted:
        learned = self.learned
        part = learned.part(np.eye(self.target.n_outputs)[self.sought_class])
        held_out = learned.held_out_logits[: len(train), None] * part.direction
        folds = learned.folds[learned.pool.first_texts[: len(train)]]
        return CrossFitted(part, held_out, replace(part, scorer=learned.of_folds), folds)

    def blend_alone(self, alert: AlertGoal | None) -> Blend:
        """Without labels of bags, no mix can be learned: the one part's log-odds stand."""
        learned, zeros = self.learned, np.zeros(2)
        part, bags = learned.part(np.eye(2)[self.sought_class]), learned.pool.bags
        mix = Mix(np.eye(2), zeros, zeros, decision_shift=np.array([0.0, learned.decision_shift]))
        alarm = None
        if alert:
            outputs = bags.each_passage_alone(lambda passages, _: part.outputs(passages))
            alarm = Alarm.from_probabilities(
                alert, self.target, outputs, bags, learned.bag_logits[:, 0]
            )
        return Blend(mix, {VERDICTS: part}, alarm=alarm)

    @torch.no_grad()
    def start_policies(self, network: EnsembleNetwork) -> None:
        """Each linear policy starts from the scorer that leaves out its member's fold."""
        scorers = self.learned.of_folds if len(network.policy) > 1 else self.learned.scorer
        mean, scale = network.scaler.mean.cpu().numpy(), network.scaler.scale.cpu().numpy()
        for member, policy in enumerate(network.policy):
            if type(policy) is MLPPolicy and not policy.hidden_sizes:
                fold = member % len(scorers.bias)
                weights, bias = scorers.weights[:, fold], scorers.bias[fold]
                policy.score.weight.copy_(torch.from_numpy(POLICY_SCALE * weights * scale))
                policy.score.bias.fill_(POLICY_SCALE * (bias + mean @ weights))


def _with_other_bags(pool: Pool, training_folds: np.ndarray) -> np.ndarray:
    """The fold of each bag of the pool. One without a label has that of its person."""
    people, n_training = pool.people[pool.first_texts], len(training_folds)
    fold_of_person = np.arange(people.max() + 1) % (training_folds.max() + 1)
    fold_of_person[people[:n_training]] = training_folds
    return np.append(training_folds, fold_of_person[people[n_training:]])

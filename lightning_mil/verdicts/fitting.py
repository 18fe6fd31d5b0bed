"""The part of a model that verdicts and a description make."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import rankdata

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.mix import Mix
from lightning_mil.blend.part import CrossFitted
from lightning_mil.data.view import DataView
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.nn import MLPPolicy
from lightning_mil.targets import Target
from lightning_mil.verdicts.answers import targets_of_codes
from lightning_mil.verdicts.judged import JudgedTexts
from lightning_mil.verdicts.learning import FOLDS, FittedScorers
from lightning_mil.verdicts.part import VERDICTS
from lightning_mil.verdicts.pool import Pool

POLICY_SCALE = 0.5  # of the scorer's logits, so that a policy which starts from them still explores


@dataclass(frozen=True, eq=False)
class VerdictFit:
    """One code's scorers, and the class of its target that the sought texts speak for."""

    learned: FittedScorers
    target: Target
    sought_class: int
    places: np.ndarray  # of the training bags that have the target's label

    @classmethod
    def for_model(cls, model: BagModel, data: DataView) -> dict[str, "VerdictFit"]:
        """By target, where there is something to learn from. Under DDP every rank must call it."""
        source, fits = data.source, {}
        is_described = source.codebook.has_sentences
        if not (is_described or (source.trains_on_verdicts and source.has_verdicts)):
            return {}
        judged, train, names = JudgedTexts.from_data(data), data.bags("train"), model.targets.names
        for code, name in targets_of_codes(source.codebook, names).items():
            pool, space = judged.pools[code], judged.spaces[code]
            target, (places, bags) = (
                model.targets[n := names.index(name)],
                model.targets.labelled(train)[n],
            )
            if not (is_described or pool.n_yes):
                continue
            if not data.split.has_labels:
                fits[name] = cls(FittedScorers.fit(pool, space), target, 1, places)
                continue
            # The members' own folds, so one that starts from a scorer still leaves its fold out.
            n_members = model.config.members
            folds = bags.folds(bags.targets, n_members if n_members > 1 else FOLDS, model.seed)
            learned = FittedScorers.fit(pool, space, _with_other_bags(pool, places, folds))
            # Not by counts of yes: the largest class may have the most, at the lowest rate.
            ranks = rankdata(learned.held_out_logits[places])
            mean_ranks = np.bincount(bags.targets, ranks) / np.bincount(bags.targets)
            fits[name] = cls(learned, target, int(mean_ranks.argmax()), places)
        return fits

    def cross_fitted(self) -> CrossFitted:
        learned = self.learned
        part = learned.part(np.eye(self.target.n_outputs)[self.sought_class])
        held_out = learned.held_out_logits[self.places, None] * part.direction
        folds = learned.folds[learned.pool.first_texts[self.places]]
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
        return Blend(mix, {VERDICTS: learned.answered_part(part.direction)}, alarm=alarm)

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


def _with_other_bags(pool: Pool, labelled: np.ndarray, their_folds: np.ndarray) -> np.ndarray:
    """The fold of each bag of the pool. One without a label has that of its person."""
    people = pool.people[pool.first_texts]
    fold_of_person = np.arange(people.max() + 1) % (their_folds.max() + 1)
    fold_of_person[people[labelled]] = their_folds
    folds = fold_of_person[people]
    folds[labelled] = their_folds
    return np.asarray(folds)

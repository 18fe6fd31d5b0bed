"""The part of a model that verdicts and a description make."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit
from scipy.stats import rankdata

from lightning_mil.alerts.alarm import Alarm
from lightning_mil.alerts.goal import AlertGoal
from lightning_mil.alerts.metrics import auroc_of
from lightning_mil.alerts.sample import UNJUDGED, JudgedPeople, Sample
from lightning_mil.bags import BagSet
from lightning_mil.blend.blend import Blend
from lightning_mil.blend.mix import Mix
from lightning_mil.blend.part import CrossFitted
from lightning_mil.corpus.source import BagSource
from lightning_mil.corpus.state import StateSource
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
from lightning_mil.verdicts.verdict import standing

SUREST_GUESS, LEAST_BASE_RATE = 1e-4, 0.01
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

    def blend_alone(self, alert: AlertGoal | None, sample: Sample | None) -> Blend:
        """Without labels of bags, no mix can be learned: the one part's log-odds stand."""
        learned, zeros = self.learned, np.zeros(2)
        part = learned.answered_part(np.eye(2)[self.sought_class])
        mix = Mix(np.eye(2), zeros, zeros, decision_shift=np.array([0.0, learned.decision_shift]))
        return Blend(mix, {VERDICTS: part}, alarm=self._alarm(alert, sample) if alert else None)

    def _alarm(self, goal: AlertGoal, sample: Sample | None) -> Alarm:
        learned, pool = self.learned, self.learned.pool
        logits, has_yes = (
            learned.bag_logits[:, 0],
            np.bincount(pool.owners, pool.verdicts >= 0.5) > 0,
        )
        # A scorer may take a few yeses for reviewers' slips, and would then never alert.
        least = logit(np.clip(has_yes.mean(), LEAST_BASE_RATE, 0.5))
        logits = logits + max(least - logit(expit(logits).mean()), 0)
        guesses = np.where(pool.bag_verdicts < 0, expit(logits), pool.bag_verdicts)
        guesses = guesses.clip(SUREST_GUESS, 1 - SUREST_GUESS)
        alarm = Alarm.fit(goal, self.target, self._held_out_alone(pool.bags), pool.bags, guesses)
        if len(judged := pool.judged):
            auroc = auroc_of(learned.held_out_text_logits[judged], pool.verdicts[judged] >= 0.5)
            alarm = replace(alarm, text_auroc=np.array(auroc or []))
        return alarm.for_use(goal, self.target, sample, self._held_out_alone)

    def _held_out_alone(self, bags: BagSet) -> np.ndarray:
        """The outputs on each passage. A person with a verdict is read by a scorer without it."""
        pool, fitted = self.learned.pool, self.cross_fitted()
        origins = pd.Index(pool.bags.ids).get_indexer(bags.ids)
        is_judged = np.bincount(pool.owners, pool.is_read)[origins] > 0

        def read(passages: BagSet, owners: np.ndarray) -> np.ndarray:
            held_out = fitted.out_of_fold(passages, origins[owners])
            return np.where(is_judged[owners, None], held_out, fitted.part.outputs(passages))

        return bags.each_passage_alone(read)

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


def samples_of(data: DataView) -> dict[str, Sample]:
    """By target: a state's people or, without labels, a table's. Every rank must call it."""
    source, split = data.source, data.split
    if isinstance(source, StateSource) and source.state:
        return {
            name: Sample(data.with_features(corpus, corpus.as_bags()), people, is_of_state=True)
            for name, (corpus, people) in source.samples().items()
        }
    if split.has_labels or not source.has_verdicts:
        return {}
    codes = targets_of_codes(source.codebook, split.targets.names)
    return {name: Sample(data.all_bags, _drawn(source, code)) for code, name in codes.items()}


def has_judged_people(source: BagSource) -> bool:
    """Whether enough are judged on any code to tell the alerts' precision. This embeds nothing."""
    if isinstance(source, StateSource) and source.state:
        return any(people.are_enough for _, people in source.samples().values())
    return source.has_verdicts and any(_drawn(source, code).are_enough for code in source.codebook)


def _drawn(source: BagSource, code: str) -> JudgedPeople:
    """The people of a table without labels, of whom a review may have drawn some."""
    on_people = [
        (each.bag, float(each.answer == "yes"), each.draw.chance if each.draw else np.nan)
        for each in standing(source.given_verdicts)
        if each.code == code and each.text_id is None and each.is_decided
    ]
    table = pd.DataFrame(on_people, columns=["bag", "share", "chance"]).groupby("bag").mean()
    shares, chances = table.reindex(source.split.corpus.bags["bag"]).to_numpy(float).T
    answers = np.where(np.isnan(shares), UNJUDGED, shares >= 0.5)
    return JudgedPeople(answers, np.zeros(len(answers), bool), chances, np.ones(len(answers)))


def _with_other_bags(pool: Pool, labelled: np.ndarray, their_folds: np.ndarray) -> np.ndarray:
    """The fold of each bag of the pool. One without a label has that of its person."""
    people = pool.people[pool.first_texts]
    fold_of_person = np.arange(people.max() + 1) % (their_folds.max() + 1)
    fold_of_person[people[labelled]] = their_folds
    folds = fold_of_person[people]
    folds[labelled] = their_folds
    return np.asarray(folds)

"""The texts that a reviewer may judge, and the verdicts so far."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet
from lightning_mil.verdicts.verdict import Verdict

UNJUDGED, SKIPPED = -1, -2


@dataclass(frozen=True, eq=False)
class Pool:
    """A text is a row of the user's table. It may be several sentences or passages."""

    bags: BagSet
    texts: BagSet  # the same instances, with each text as a bag of its own
    owners: np.ndarray  # the bag of each text
    people: np.ndarray  # the group of each text, as a number
    originals: np.ndarray  # for each text, the first one that is the same, which may be itself
    verdicts: np.ndarray  # the share of people who said yes; or UNJUDGED or SKIPPED
    rounds: np.ndarray  # how many texts had been asked about when it was drawn, or -1
    n_reviewers: np.ndarray  # the people who said yes or no
    guesses: np.ndarray  # a language model's probability of a yes, or NaN
    judges: np.ndarray  # the name of the model that made each guess
    bag_verdicts: np.ndarray  # as ``verdicts``, on whole bags
    earlier: "Pool | None" = None  # judged texts that this table lacks. They only train

    @classmethod
    def from_bags(cls, bags: BagSet, table_rows: np.ndarray) -> "Pool":
        """Without verdicts. ``table_rows`` has the table's row of each instance of ``bags``."""
        offsets = np.flatnonzero(np.diff(table_rows, prepend=-1, append=-1))
        owners = bags.owners[offsets[:-1]]
        of_bags = {name: getattr(bags, name)[owners] for name in ("targets", "ids", "groups")}
        texts = replace(bags, offsets=offsets, people=None, covariates={}, **of_bags)
        _, firsts, kinds = np.unique(texts.bag_keys, return_index=True, return_inverse=True)
        people, n = pd.factorize(bags.groups, sort=True)[0][owners], len(texts)
        blank = (np.full(n, UNJUDGED, float), np.full(n, -1), np.zeros(n, int))
        others = np.full(n, np.nan), np.full(n, "", object), np.full(len(bags), UNJUDGED, float)
        return cls(bags, texts, owners, people, firsts[kinds], *blank, *others)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def first_texts(self) -> np.ndarray:
        """That of each bag."""
        return self.owners.searchsorted(np.arange(len(self.bags)))

    def passages_of(self, texts: np.ndarray) -> BagSet:
        """A bag of passages for each of these texts."""
        return self.texts.subset(texts).in_passages

    @property
    def judged(self) -> np.ndarray:
        return np.flatnonzero(self.verdicts >= 0)

    @property
    def answers(self) -> np.ndarray:
        """The shares of yes of all that people have judged: texts, bags, and earlier texts."""
        shares = np.r_[
            self.verdicts, self.bag_verdicts, self.earlier.verdicts if self.earlier else []
        ]
        return np.asarray(shares[shares >= 0])

    @property
    def n_yes(self) -> int:
        return int((self.answers >= 0.5).sum())

    @property
    def n_no(self) -> int:
        return int((self.answers < 0.5).sum())

    @property
    def is_read(self) -> np.ndarray:
        """Marks the texts that a person or a language model has judged, alone or in their bag."""
        in_judged_bag = self.bag_verdicts[self.owners] >= 0
        return np.asarray((self.verdicts >= 0) | ~np.isnan(self.guesses) | in_judged_bag)

    def with_answers(self, located: Iterable[tuple[int, Verdict]]) -> "Pool":
        """A blank pool with these verdicts, each at the place of its text or its bag."""
        names = ("verdicts", "rounds", "n_reviewers", "guesses", "judges", "bag_verdicts")
        pool = replace(self, **{name: getattr(self, name).copy() for name in names})
        answers = defaultdict(list)
        for place, verdict in located:
            is_on_text = verdict.text_id is not None
            if not verdict.is_model_labelled:
                answers[is_on_text, place].append(verdict.answer)
            elif is_on_text and verdict.answer != "skip":
                pool.guesses[place], pool.judges[place] = verdict.probability, verdict.reviewer
            if is_on_text and verdict.draw and not verdict.is_model_labelled:
                pool.rounds[place] = verdict.draw.round
        for (is_on_text, place), given in answers.items():
            n_decided = len(given) - given.count("skip")
            share = given.count("yes") / n_decided if n_decided else SKIPPED
            if is_on_text:
                pool.verdicts[place], pool.n_reviewers[place] = share, n_decided
            else:
                pool.bag_verdicts[place] = share
        return pool

    def with_copies(self, texts: np.ndarray) -> np.ndarray:
        """A mask of these texts, and of all that are the same as one of them."""
        is_named = np.zeros(len(self), dtype=bool)
        is_named[self.originals[texts]] = True
        return np.asarray(is_named[self.originals])

    def with_verdicts(self, texts: np.ndarray, verdicts: np.ndarray | int) -> "Pool":
        """With one reviewer's answers on these texts."""
        pool = replace(self, verdicts=self.verdicts.copy(), n_reviewers=self.n_reviewers.copy())
        pool.verdicts[texts], pool.n_reviewers[texts] = verdicts, np.asarray(verdicts) >= 0
        return pool

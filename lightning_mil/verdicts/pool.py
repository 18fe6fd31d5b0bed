"""The texts that a reviewer may judge, and the verdicts so far."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet

UNJUDGED, SKIPPED = -1, -2


@dataclass(frozen=True, eq=False)
class Pool:
    """A text is a row of the user's table. It may be several sentences or passages."""

    bags: BagSet
    texts: BagSet  # the same instances, with each text as a bag of its own
    owners: np.ndarray  # the bag of each text
    people: np.ndarray  # the group of each text, as a number
    originals: np.ndarray  # for each text, the first one that is the same, which may be itself
    verdicts: np.ndarray  # 1, 0, UNJUDGED or SKIPPED
    chances: np.ndarray  # that one random draw gave this text; 0 unless it was drawn
    rounds: np.ndarray  # how many texts had been asked about when it was suggested, or -1

    @classmethod
    def from_bags(cls, bags: BagSet, table_rows: np.ndarray) -> "Pool":
        """Without verdicts. ``table_rows`` has the table's row of each instance of ``bags``."""
        offsets = np.flatnonzero(np.diff(table_rows, prepend=-1, append=-1))
        owners = bags.owners[offsets[:-1]]
        of_bags = {name: getattr(bags, name)[owners] for name in ("targets", "ids", "groups")}
        texts = replace(bags, offsets=offsets, people=None, covariates={}, **of_bags)
        _, firsts, kinds = np.unique(texts.bag_keys, return_index=True, return_inverse=True)
        people, n = pd.factorize(bags.groups, sort=True)[0][owners], len(texts)
        blank = (np.full(n, UNJUDGED), np.zeros(n), np.full(n, -1))
        return cls(bags, texts, owners, people, firsts[kinds], *blank)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def first_texts(self) -> np.ndarray:
        """That of each bag."""
        return self.owners.searchsorted(np.arange(len(self.bags)))

    def passages_of(self, texts: np.ndarray) -> BagSet:
        """A bag of passages for each of these texts."""
        return self.texts.subset(texts).in_passages

    def instances_of(self, text: int) -> np.ndarray:
        """Its rows of the corpus."""
        return self.texts.rows[self.texts.offsets[text] : self.texts.offsets[text + 1]]

    @property
    def judged(self) -> np.ndarray:
        return np.flatnonzero(self.verdicts >= 0)

    @property
    def asked(self) -> np.ndarray:
        """The texts that were judged or skipped, in the order in which they were suggested."""
        asked = np.flatnonzero(self.verdicts != UNJUDGED)
        return asked[np.argsort(self.rounds[asked], kind="stable")]

    @property
    def n_yes(self) -> int:
        return int((self.verdicts == 1).sum())

    @property
    def n_no(self) -> int:
        return int((self.verdicts == 0).sum())

    def with_copies(self, texts: np.ndarray) -> np.ndarray:
        """A mask of these texts, and of all that are the same as one of them."""
        is_named = np.zeros(len(self), dtype=bool)
        is_named[self.originals[texts]] = True
        return np.asarray(is_named[self.originals])

    def with_verdicts(
        self,
        texts: np.ndarray,
        verdicts: np.ndarray | int,
        chances: np.ndarray | float = 0.0,
        rounds: np.ndarray | int = -1,
    ) -> "Pool":
        given = {"verdicts": verdicts, "chances": chances, "rounds": rounds}
        columns = {name: getattr(self, name).copy() for name in given}
        for name, values in given.items():
            columns[name][texts] = values
        return replace(self, **columns)

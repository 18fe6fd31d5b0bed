"""Toxic-5 and Toxic-10 (Ziabari et al., 2024, section 4.1.2)."""

from typing import Any

import numpy as np

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.data.base import BagDataModule
from lightning_mil.data.sets.witnesses import hide_witnesses
from lightning_mil.options import check_options
from lightning_mil.tables.readers import read_table

TEXT_COLUMNS = ("comment_text", "text")
JIGSAW_FLAGS = ("toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate")
CIVIL_COMMENTS_SHARES = ("toxicity", "target")


class ToxicDataModule(BagDataModule):
    """Bags of comments, half of which hide a few toxic ones.

    Args:
        path: Comments with Jigsaw's flags, or with Civil Comments' share of raters.
        witnesses: Toxic comments in a toxic bag.
        super_bag_size: Comments in a bag.
        bags_seed: Decides which comments make the bags. By default, the run's seed does, so each
            seed has other comments to embed.
    """

    seeks_harm = True

    def __init__(
        self,
        path: Any = None,
        witnesses: int = 5,
        super_bag_size: int = 50,
        bags_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(ToxicDataModule, locals())
        super().__init__(**kwargs)
        self.path, self.witnesses, self.super_bag_size = path, witnesses, super_bag_size
        self.bags_seed = bags_seed

    def read(self) -> Corpus:
        table = read_table(self.path, (*TEXT_COLUMNS, *JIGSAW_FLAGS, *CIVIL_COMMENTS_SHARES))
        text = table.require(*TEXT_COLUMNS)
        main = table.require("toxic", *CIVIL_COMMENTS_SHARES)
        flags = [name for name in JIGSAW_FLAGS if table.find(name)] if table.find("toxic") else []
        toxic = np.max([table.numbers(name) for name in flags or [main]], axis=0) >= 0.5
        labels = ("non-toxic", "toxic")
        seed = self.seed if self.bags_seed is None else self.bags_seed
        return hide_witnesses(table, text, toxic, self.witnesses, self.super_bag_size, labels, seed)

"""Reviewers' verdicts on single texts."""

import numpy as np
import pandas as pd

from lightning_mil.data.splits import SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.io.cells import NO_NUMBER
from lightning_mil.io.labels import YES_OR_NO, label_key


def verdicts_of(split: SplitCorpus) -> np.ndarray | None:
    """For each text, 1 if it is of the kind that is sought, 0 if not, and -1 without a verdict.

    Only the texts of training bags get one.
    """
    corpus = split.corpus
    if "verdict" not in corpus.instances:
        return None
    if len(split.targets) > 1 or not split.targets.only.labels:
        raise InputError("--data.instance_label needs one target, with classes.")
    codes, cells = pd.factorize(corpus.instances["verdict"])
    keys = np.array([*map(label_key, cells)], dtype=object)[codes]
    classes = [*map(label_key, split.targets.only.labels)]
    for unknown in sorted(set(keys) - {"", *NO_NUMBER, *YES_OR_NO, *classes}):
        row = corpus.instances["row"][np.argmax(keys == unknown)]
        raise InputError(
            f"Row {row}: the verdict {unknown[:40]!r} is neither 1 or 0, yes or no, nor one of the "
            f"classes {list(split.targets.only.labels)}."
        )
    keys[split.splits[corpus.owners] != "train"] = ""
    meanings = dict(YES_OR_NO)
    if named := [key for key in classes if key not in meanings and (keys == key).any()]:
        # An ordinary text is found in any bag. The sought kind keeps to bags of its own class.
        own = keys == np.array(classes, dtype=object)[split.truth[corpus.owners]]
        sought = max(named, key=lambda key: (own[keys == key].mean(), -(keys == key).sum()))
        meanings |= {key: key == sought for key in named}
    verdicts = pd.Series(keys).map(meanings).astype(float).fillna(-1).to_numpy(np.int8)
    corpus.notes["texts of training bags with a verdict"] = int((verdicts >= 0).sum())
    return np.asarray(verdicts)

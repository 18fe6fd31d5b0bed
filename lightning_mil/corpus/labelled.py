"""The bags that can be trained or tested on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from lightning_mil.corpus.corpus import Corpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import as_number
from lightning_mil.tables.labels import is_labelled
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.text.terms.words import A_WORD


def labelled_part(
    corpus: Corpus,
    outcomes: Sequence[Outcome],
    min_texts: int,
    min_words: int,
    needed: Sequence[str],
) -> Corpus:
    """The bags that have some label and enough text. A label that counts as none is emptied.

    A bag that lacks one of the ``needed`` covariates is left out, or its language could gain over
    the controls just by guessing that.
    """
    columns = {}
    for outcome, (name, typed) in zip(outcomes, corpus.labels.items(), strict=True):
        labels = np.array(outcome.recoded(typed, corpus.notes), dtype=object)
        labels[~is_labelled(labels.tolist(), outcome.is_numeric)] = ""
        if outcome.is_numeric:
            _require_numbers(corpus, labels)
        if len(outcomes) > 1:
            corpus.notes[f"bags without a label for {name}"] = int((labels == "").sum())
        columns["label" + f":{name}" * (len(outcomes) > 1)] = labels
    kept = np.any([labels != "" for labels in columns.values()], axis=0)
    corpus.notes["bags without a label left out"] = int((~kept).sum())
    if not kept.any():
        raise InputError("No bag has a label.")
    kept = large_enough(corpus, kept, min_texts, min_words)
    for name in needed:
        has_value = (corpus.bags[f"covariate:{name}"] != "").to_numpy()
        corpus.notes[f"bags without the covariate {name} left out"] = int((kept & ~has_value).sum())
        if not (kept := kept & has_value).any():
            raise InputError(f"No labelled bag has a value of the covariate {name!r}.")
    if any((corpus.bags[name] != labels).any() for name, labels in columns.items()):
        corpus = replace(corpus, bags=corpus.bags.assign(**columns))
    return corpus if kept.all() else corpus.subset(np.flatnonzero(kept))


def large_enough(corpus: Corpus, kept: np.ndarray, min_texts: int, min_words: int) -> np.ndarray:
    """Which of the ``kept`` bags have so many texts and words."""
    large = np.diff(corpus.offsets) >= min_texts
    corpus.notes[f"bags of under {min_texts} texts left out"] = int((~large).sum())
    if not (kept := kept & large).any():
        raise InputError(f"No bag to learn from has {min_texts} or more texts.")
    if min_words:
        wordy = _count_words(corpus) >= min_words
        corpus.notes[f"bags of under {min_words} words left out"] = int((kept & ~wordy).sum())
        if not (kept := kept & wordy).any():
            raise InputError(f"No bag to learn from has {min_words} or more words.")
    return np.asarray(kept)


def _count_words(corpus: Corpus) -> np.ndarray:
    if corpus.texts is None:
        raise InputError("--data.min_words needs texts, and this table has only features.")
    words = np.asarray(pc.count_substring_regex(corpus.texts, A_WORD))
    return np.asarray(np.add.reduceat(words, corpus.offsets[:-1]))


def _require_numbers(corpus: Corpus, labels: np.ndarray) -> None:
    for bag, label in enumerate(labels):
        if label and as_number(label) is None:
            row, name = corpus.instances["row"][corpus.offsets[bag]], corpus.bags["bag"][bag]
            raise InputError(
                f"Row {row}, bag {name!r}: the score {label[:40]!r} is not a plain number, such as "
                "-1250.5. If it means no answer, name it in --data.missing. If it is a step of a "
                "scale, list the steps in order in --data.classes."
            )

"""Reviewers' verdicts on single texts, and tables that have those in place of labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_mil.bags import BagSet, TrainingHashes
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.groups import has_ids
from lightning_mil.corpus.labelled import large_enough
from lightning_mil.corpus.splits import SPLITS, SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import NO_NUMBER
from lightning_mil.tables.labels import YES_OR_NO, is_labelled, label_key
from lightning_mil.tables.notices import notice
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.targets import Classes, Targets
from lightning_mil.verdicts.pool import SKIPPED, UNJUDGED, Pool

SKIP = "skip"
CODES = {key: int(is_yes) for key, is_yes in YES_OR_NO.items()} | {SKIP: SKIPPED, "?": SKIPPED}
NO_VERDICT = dict.fromkeys(("", *NO_NUMBER), UNJUDGED)


class Unlabelled(SplitCorpus):
    """Bags without labels. All are for training, and the classes are 0 and 1."""

    has_labels = False

    @classmethod
    def all_of(cls, corpus: Corpus, name: str, min_texts: int, min_words: int) -> "Unlabelled":
        if n_labelled := int((corpus.bags["label"] != "").sum()):
            notice(
                corpus.notes,
                f"The labels of {n_labelled:,} bags are not used: it takes {len(SPLITS)} people "
                "of each of two classes to learn from labels and to test that.",
            )
        is_large = large_enough(corpus, np.ones(len(corpus), dtype=bool), min_texts, min_words)
        kept = corpus.subset(np.flatnonzero(is_large))
        kept = replace(kept, bags=kept.bags.assign(label=""))
        truth, splits = np.zeros(len(kept), np.int64), np.full(len(kept), "train", dtype=object)
        return cls(kept, Targets([Classes(("0", "1"), name=name)]), truth, splits)

    def training_hashes(self) -> TrainingHashes:
        return TrainingHashes()


def lacks_labels(corpus: Corpus, outcomes: Sequence[Outcome]) -> bool:
    """Whether there are none, or too few for two classes to be in every split."""
    if len(outcomes) > 1 or outcomes[0].is_numeric or outcomes[0].classes:
        return False
    labelled = corpus.bags[is_labelled(corpus.bags["label"].tolist(), numeric=False)]
    n_people = labelled["group"].groupby(labelled["label"].map(label_key)).nunique()
    return bool((n_people >= len(SPLITS)).sum() < 2)


def codes_of(corpus: Corpus, split: SplitCorpus) -> np.ndarray:
    """The verdict on each of a corpus's instances, as a ``Pool`` holds it."""
    if "verdict" not in corpus.instances:
        return np.full(len(corpus.instances), UNJUDGED, np.int8)
    if len(split.targets) > 1 or not split.targets.only.labels:
        raise InputError("Verdicts on single texts need one target, with classes.")
    keys, codes = _keys(corpus), NO_VERDICT | CODES | _codes_of_classes(split)
    for unknown in sorted(set(keys) - codes.keys()):
        row, classes = (
            corpus.instances["row"][np.argmax(keys == unknown)],
            split.targets.only.labels,
        )
        raise InputError(
            f"Row {row}: the verdict {unknown[:40]!r} is neither 1 or 0, yes or no, nor {SKIP}"
            + f", nor one of the classes {list(classes)} that training bags' verdicts name"
            * (split.has_labels)
            + "."
        )
    return np.asarray(pd.Series(keys).map(codes).to_numpy(np.int8, copy=True))


def _keys(corpus: Corpus) -> np.ndarray:
    codes, cells = pd.factorize(corpus.instances["verdict"])
    return np.asarray(np.array([*map(label_key, cells)], dtype=object)[codes])


def _codes_of_classes(split: SplitCorpus) -> dict[str, int]:
    """An ordinary text is found in any bag. The sought kind keeps to bags of its own class."""
    corpus, classes = split.corpus, [*map(label_key, split.targets.only.labels)]
    keys = np.where(split.splits[corpus.owners] == "train", _keys(corpus), "")
    words = [key for key in classes if key not in YES_OR_NO]
    if not (named := [key for key in words if (keys == key).any()]):
        return {}
    is_bags_class = keys == np.array(classes, dtype=object)[split.truth[corpus.owners]]
    sought = max(named, key=lambda key: (is_bags_class[keys == key].mean(), -(keys == key).sum()))
    return {key: int(key == sought) for key in words}


def pool_corpus(whole: Corpus, split: SplitCorpus, only_judged: bool) -> Corpus:
    """The training bags, and then the others that are tied to no validation or test bag."""
    if not split.has_labels:
        return split.corpus
    places = pd.Index(whole.bags["bag"]).get_indexer(split.corpus.bags["bag"])
    held_out = places[split.splits != "train"]
    is_free = ~np.isin(np.arange(len(whole)), places)
    for name in whole.bags.filter(regex="^group"):
        is_free &= ~whole.bags[name].isin(set(whole.bags[name].iloc[held_out]) - {""}).to_numpy()
    is_free &= ~np.isin(whole.bag_keys, whole.bag_keys[held_out])
    if only_judged:
        is_free &= _has_verdict(whole, split)
    return whole.subset(np.append(places[split.splits == "train"], np.flatnonzero(is_free)))


def _has_verdict(corpus: Corpus, split: SplitCorpus) -> np.ndarray:
    return np.asarray(np.bincount(corpus.owners, codes_of(corpus, split) >= 0) > 0)


def hashes_of_judged(whole: Corpus, split: SplitCorpus) -> TrainingHashes:
    """Of the bags whose verdicts are learned from. They would flatter a later test."""
    corpus = pool_corpus(whole, split, only_judged=True)
    judged = corpus.as_bags().subset(np.flatnonzero(_has_verdict(corpus, split)))
    return TrainingHashes.from_bags(judged, split.bags("test"), has_ids(corpus))


def pool_of(corpus: Corpus, bags: BagSet, split: SplitCorpus) -> Pool:
    """``bags`` are all of the corpus's, with their features."""
    pool = Pool.from_bags(bags, corpus.instances["position"].to_numpy())
    rows = corpus.instances.iloc[firsts := pool.texts.offsets[:-1]]
    chances, rounds = np.asarray(rows.get("chance", 0.0)), np.asarray(rows.get("round", -1))
    verdicts = codes_of(corpus, split)[firsts]
    return pool.with_verdicts(np.arange(len(pool)), verdicts, chances, rounds)

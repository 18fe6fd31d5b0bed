"""A table's verdicts beside its labels, and tables that have verdicts in place of labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_mil.bags import TrainingHashes
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.groups import has_ids
from lightning_mil.corpus.labelled import large_enough
from lightning_mil.corpus.splits import SPLITS, SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.tables.cells import Table, fold_name
from lightning_mil.tables.labels import YES_OR_NO, is_labelled, label_key
from lightning_mil.tables.outcomes import Outcome
from lightning_mil.targets import Classes, Targets
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.finding import TextIndex, content_of, locate
from lightning_mil.verdicts.tables import (
    NO_VERDICT,
    TypedVerdict,
    as_verdicts,
    reviewers_in,
    typed_verdicts,
)
from lightning_mil.verdicts.verdict import Answer, Subject, Verdict


class Unlabelled(SplitCorpus):
    """Bags without labels. All are for training, and each code has the classes 0 and 1."""

    has_labels = False

    @classmethod
    def all_of(
        cls, corpus: Corpus, names: Sequence[str], min_texts: int, min_words: int
    ) -> "Unlabelled":
        is_large = large_enough(corpus, np.ones(len(corpus), dtype=bool), min_texts, min_words)
        kept = corpus.subset(np.flatnonzero(is_large))
        kept = replace(kept, bags=kept.bags.assign(label=""))
        truth = np.zeros((len(kept), len(names))) if names[1:] else np.zeros(len(kept), np.int64)
        targets = Targets(Classes(("0", "1"), name=name) for name in names)
        return cls(kept, targets, truth, np.full(len(kept), "train", dtype=object))

    def training_hashes(self) -> TrainingHashes:
        return TrainingHashes()


def targets_of_codes(codebook: Codebook, names: Sequence[str]) -> dict[str, str]:
    """For each code, the target of its name or, if both stand alone, the only one."""
    if len(codebook) == len(names) == 1:
        return dict.fromkeys(codebook, names[0])
    by_name = {fold_name(name): name for name in names}
    return {code: by_name[fold_name(code)] for code in codebook if fold_name(code) in by_name}


def are_labels_of(outcomes: Sequence[Outcome], codebook: Codebook) -> bool:
    """Whether each code has a column of classes."""
    targets = targets_of_codes(codebook, [each.name for each in outcomes]).values()
    return sum(each.name in targets and each.kind != "regression" for each in outcomes) == len(
        codebook
    )


def lacks_labels(corpus: Corpus, outcomes: Sequence[Outcome], codebook: Codebook) -> bool:
    """Whether the codes have none, or too few for two classes to be in every split."""
    if codebook.is_named and not are_labels_of(outcomes, codebook):
        return True
    if len(outcomes) > 1 or outcomes[0].is_numeric or outcomes[0].classes:
        return False
    return _are_too_few(corpus)


def _are_too_few(corpus: Corpus) -> bool:
    labelled = corpus.bags[is_labelled(corpus.bags["label"].tolist(), numeric=False)]
    n_people = labelled["group"].groupby(labelled["label"].map(label_key)).nunique()
    return bool((n_people >= len(SPLITS)).sum() < 2)


def column_of_verdicts(corpus: Corpus, table: Table) -> tuple[TypedVerdict, ...]:
    """Those of ``instance_label``, before rows that repeat a text for each reviewer are joined."""
    index, reviewers = TextIndex(corpus), reviewers_in(table)
    cells = corpus.instances["verdict"].to_numpy(object)[index.offsets[:-1]]
    return tuple(
        TypedVerdict(
            Verdict(
                index.bag_ids[index.owners[place]],
                "skip",
                text_id=index.ids[place],
                text=index.text(place),
                reviewer=reviewers[index.positions[place]],
            ),
            cells[place],
            table.place(index.positions[place]),
        )
        for place in np.flatnonzero(cells != "").tolist()
        if label_key(cells[place]) not in NO_VERDICT
    )


def given_verdicts(
    whole: Corpus,
    split: SplitCorpus,
    sources: object,
    codebook: Codebook,
    outcomes: Sequence[Outcome],
    is_reworded: bool,
) -> list[Verdict]:
    """Of the table's own column, of the ``sources``, and of labels that are too few to split."""
    index, code = TextIndex(whole), next(iter(codebook))
    if whole.column_verdicts and len(codebook) > 1:
        raise InputError(
            "--data.instance_label names one column, and the codebook has several codes. Give a "
            "table with a column for each code in --data.verdicts."
        )
    typed = [
        each._replace(verdict=locate(replace(each.verdict, code=code), index)[0])
        for each in whole.column_verdicts
    ]
    typed += typed_verdicts(sources, index, codebook)
    if not split.has_labels and len(codebook) == 1 and are_labels_of(outcomes, codebook):
        typed += _few_labels(whole, index, code)
    verdicts = as_verdicts(typed, _answers_of_classes(typed, split))
    if not is_reworded:
        require_same_wording(verdicts, codebook)
    return verdicts


def require_same_wording(verdicts: Iterable[Verdict], codebook: Codebook) -> None:
    for each in (each for each in verdicts if codebook.get(each.code)):
        if each.wording and content_of(each.wording) != content_of(codebook.wording(each.code)):
            raise InputError(
                f"Some verdicts answer {each.wording[:200]!r}, and the description is now "
                f"{codebook.wording(each.code)[:200]!r}. If that seeks the same texts, give "
                "--data.reworded true. If not, begin anew without those verdicts, or add it to a "
                "codebook under a new name."
            )


def _few_labels(corpus: Corpus, index: TextIndex, code: str) -> Iterator[TypedVerdict]:
    """They count as verdicts on people."""
    labels = corpus.bags["label"].tolist()
    places = np.flatnonzero(is_labelled(labels, numeric=False)).tolist()
    others = {labels[bag] for bag in places if label_key(labels[bag]) not in YES_OR_NO}
    for label in sorted(others):
        raise InputError(
            f"It takes {len(SPLITS)} people of each of two classes to learn which class is sought. "
            f"Until then, write labels such as {label[:40]!r} as 1 for the sought people and 0 for "
            "others, or give --data.label null."
        )
    for bag in places:
        verdict = Verdict(
            index.bag_ids[bag], "skip", code, None, index.bag_text(bag), reviewer="label"
        )
        yield TypedVerdict(verdict, labels[bag], f"The label of {verdict.bag[:40]!r}")


def _answers_of_classes(typed: Sequence[TypedVerdict], split: SplitCorpus) -> dict[str, Answer]:
    """An ordinary text is found in any bag. The sought kind keeps to bags of its own class."""
    if len(split.targets) > 1 or not (classes := [*map(label_key, split.targets.only.labels)]):
        return {}
    words, train = [key for key in classes if key not in YES_OR_NO], split.members("train")
    class_of = dict(zip(split.corpus.bags["bag"].iloc[train], split.truth[train], strict=True))
    agrees = defaultdict(list)
    for each in typed:
        if each.meaning in words and each.verdict.bag in class_of:
            agrees[each.meaning].append(classes[class_of[each.verdict.bag]] == each.meaning)
    if not (named := [key for key in words if key in agrees]):
        return {}
    sought = max(named, key=lambda key: (np.mean(agrees[key]), -len(agrees[key])))
    return {key: "yes" if key == sought else "no" for key in words}


def pool_corpus(whole: Corpus, split: SplitCorpus, judged: Sequence[Verdict] | None) -> Corpus:
    """The training bags, and then the others that are tied to no validation or test bag.

    With ``judged``, those others are only the bags that have one of these verdicts.
    """
    if not split.has_labels:
        return split.corpus
    places = pd.Index(whole.bags["bag"]).get_indexer(split.corpus.bags["bag"])
    held_out = places[split.splits != "train"]
    is_free = ~np.isin(np.arange(len(whole)), places)
    for name in whole.bags.filter(regex="^group"):
        is_free &= ~whole.bags[name].isin(set(whole.bags[name].iloc[held_out]) - {""}).to_numpy()
    is_free &= ~np.isin(whole.bag_keys, whole.bag_keys[held_out])
    if judged is not None:
        is_free &= _has_verdict(whole, judged)
    return whole.subset(np.append(places[split.splits == "train"], np.flatnonzero(is_free)))


def _has_verdict(corpus: Corpus, verdicts: Sequence[Verdict]) -> np.ndarray:
    judged = {each.bag for each in verdicts if each.answer in ("yes", "no")}
    return np.asarray(corpus.bags["bag"].isin(judged))


def hashes_of_judged(
    whole: Corpus, split: SplitCorpus, verdicts: Sequence[Verdict]
) -> TrainingHashes:
    """Of the bags whose verdicts are learned from. They would flatter a later test."""
    corpus = pool_corpus(whole, split, verdicts := [each for each in verdicts if each.is_decided])
    judged = corpus.as_bags().subset(np.flatnonzero(_has_verdict(corpus, verdicts)))
    hashes = TrainingHashes.from_bags(judged, split.bags("test"), has_ids(corpus))
    absent = {each.bag for each in verdicts} - set(whole.bags["bag"])
    if not absent:
        return hashes
    earlier = corpus_of_texts([each.subject for each in verdicts if each.bag in absent], whole)
    return hashes | TrainingHashes.from_bags(earlier.as_bags(), split.bags("test"), has_ids(corpus))


def corpus_of_texts(subjects: Sequence[Subject], like: Corpus) -> Corpus:
    """Judged texts that the table lacks, each as a bag of its own."""
    names, _, texts = zip(*subjects, strict=True)
    rows = np.arange(len(subjects) + 1)
    return Corpus(
        pd.DataFrame({"bag": names, "group": names, "label": ""}),
        pd.DataFrame({"row": rows[1:]}),
        rows,
        pa.array(texts, pa.large_string()),
        column_types=like.column_types,
    )

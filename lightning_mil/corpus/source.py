"""A source of bags: its options, its corpus and its split. A DataModule adds the batches."""

import copy
import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_mil.corpus.assembly import Names
from lightning_mil.corpus.copies import with_copies_grouped
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import FeatureOptions, cache_folder, for_language_of
from lightning_mil.corpus.groups import UNUSED, Overlap, with_groups_linked
from lightning_mil.corpus.labelled import labelled_part
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.errors import InputError
from lightning_mil.options import KeepsArguments, as_list, check_options, refuse_ignored
from lightning_mil.schema import EncoderChoice, Layers, TokenPooling
from lightning_mil.tables.cells import fold_name
from lightning_mil.tables.column_types import ColumnTypes
from lightning_mil.tables.declared import is_among
from lightning_mil.tables.folders import files_of
from lightning_mil.tables.outcomes import Outcome, TargetKind, outcomes_of
from lightning_mil.text.encoders.loading import Precision
from lightning_mil.text.encoders.pretrained import DEFAULT_ENCODER, full_name
from lightning_mil.verdicts.answers import Unlabelled, given_verdicts, lacks_labels
from lightning_mil.verdicts.codebook import Codebook
from lightning_mil.verdicts.verdict import Verdict

ENCODER_OPTIONS = (
    "encoder",
    "token_pooling",
    "max_length",
    "layers",
    "passages",
    "static",
    "precision",
)
# What a copy must work out again if an option changes. Any other option changes all of it.
DERIVED = ("corpus", "labelled", "grouped", "split", "given_verdicts")
DEPENDENTS: dict[str, tuple[str, ...]] = {
    "folds": DERIVED[2:],
    **dict.fromkeys(("fold", "held_out", "may_lack_labels", "codebook"), DERIVED[3:]),
    "given_embedding": ("embedding",),
    "default_features": ("embedding",),
} | dict.fromkeys(
    ("embedding", "training_seed", "trains_on_verdicts", "needs_labels", "optional_columns"), ()
)


class BagSource(KeepsArguments):
    """A subclass implements ``read``.

    Its options never change. A fit, a test or a prediction works on a copy with the options that
    its model needs, and on a ``DataView`` of that.

    Args:
        encoder: A transformers model's name or folder, or the folder of a trained ConvNet. The
            default gives way to a multilingual one for texts that are not English.
        token_pooling: Use the mean of a text's tokens, the first or the last. By default, what a
            sentence-transformers model does itself, with its prompt and layers, or else the mean.
        max_length: Read only the first so many tokens of each text, and make no passages.
        layers: The encoder's layers that make the features: several, from the first to the last;
            those of its lower half, which takes half the time; or the last alone. By default
            several, but the last for the papers' methods.
        passages: Cut long texts into passages, each of which is an instance. By default true, but
            false for the papers' methods, which read a text up to the encoder's limit. A model
            with alerts takes each sentence of a long text as a passage.
        static: Add up what the encoder makes of each token alone. It is far faster than a pass.
        precision: Embed in bf16 where the hardware has it, or always in fp32.
        cache_dir: Where features are kept. By default, the user's cache folder.
        target: Take labels as classes, split them at the training median, or predict the number.
            This, ``bins`` and ``classes`` may also map each label's name to its own.
        bins: Make classes of numeric labels at these edges. An edge belongs to the class above.
        classes: A list keeps only those classes, in that order. For a numeric target it is a scale,
            whose steps count from 1. A mapping renames, merges or, with null, leaves labels out.
        covariates: Columns of numbers or categories to control for. n_texts needs no column.
            A bag that lacks one takes its person's value, or else is left out.
        as_typed: Columns that are taken just as they are, such as one in which -99 is real. None of
            their cells is questioned, mended or filled in.
        min_words: Leave bags with fewer words out of training and testing.
        min_texts: Leave smaller bags out of training and testing.
        max_texts: Keep only the first so many texts of a bag.
        batch_size: Bags in a training batch.
        folds: With more than 1, test on one of so many folds, instead of the 80/10/10 split.
        fold: Which fold to test on, from 0.
        seed: Decides the splits and everything else. By default, that of ``seed_everything``
            or, for a model that was trained on this data, the model's.
        overlap: What to do about bags that share texts or people. Keep them in one split, or stop
            where that cannot be done; drop those that would flatter a score; or allow them.
        weight: A column of survey weights, for the tests and estimates of ``analyze``.
    """

    label: Names = "label"
    seeks_harm = False  # if so, naming a group is by default no evidence
    # Options that only ``with_options`` sets.
    held_out: tuple[str, ...] = ("val", "test")  # bags of any other split join the last of these
    needs_labels = trains_on_verdicts = True
    may_lack_labels = False  # for a model that can learn from a description or verdicts alone
    codebook = Codebook.from_description(None)  # that model's
    verdicts: Any = None
    state: str | None = None
    reworded = False
    erased: frozenset[str] = frozenset()  # bags of the table that must not be read
    optional_columns: frozenset[str] = frozenset()  # roles that a model names, not the user
    trained_types: ColumnTypes | None = None  # those of the model that is to read this data
    study_columns: tuple[str, ...] = ()  # those that a study reads and its model does not
    text_columns: tuple[str, ...] = ()  # those of them that it reads for each text

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        token_pooling: TokenPooling | None = None,
        max_length: int | None = None,
        cache_dir: str | None = None,
        target: TargetKind | dict[str, TargetKind] = "classes",
        bins: list[float] | dict[str, list[float]] | None = None,
        min_texts: int = 1,
        max_texts: int | None = None,
        batch_size: int = 32,
        folds: int = 1,
        fold: int = 0,
        seed: int | None = None,
        classes: list[Any] | dict[Any, Any] | None = None,
        covariates: list[str] | str | None = None,
        min_words: int = 0,
        static: bool = False,
        precision: Precision = "fastest",
        overlap: Overlap = "group",
        as_typed: list[str] | str | None = None,
        layers: Layers | None = None,
        passages: bool | None = None,
        weight: str | None = None,
    ) -> None:
        super().__init__()
        check_options(BagSource, locals())
        if passages and max_length:
            raise InputError("Give --data.passages or --data.max_length, which cuts each text.")
        if layers == "lower" and token_pooling not in (None, "mean"):
            raise InputError("--data.token_pooling is for the last layer, which lower leaves out.")
        reading: dict[str, Any] = {"static": static, "layers": layers, "passages": passages}
        choice = EncoderChoice(full_name(encoder), token_pooling, max_length, **reading)
        self.given_embedding = FeatureOptions(choice, precision, cache_folder(cache_dir))
        # Those of the model that is to be trained. They start as the default model's.
        self.default_features: dict[str, Any] = {"by_sentence": False}
        self.as_typed = as_list(as_typed)
        self.target, self.bins, self.classes, self.min_words = target, bins, classes, min_words
        self.covariates = covariates.split(",") if isinstance(covariates, str) else covariates
        labels = {fold_name(outcome.name) for outcome in self.outcomes}
        if both := [name for name in as_list(self.covariates) if fold_name(name) in labels]:
            raise InputError(f"{both[0]!r} cannot be both a label and a covariate.")
        self.min_texts, self.max_texts, self.batch_size = min_texts, max_texts, batch_size
        self.folds, self.fold, self.has_own_seed = folds, fold, seed is not None
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.overlap, self.weight = overlap, weight
        self.training_seed: int | None = None  # of the weights and batches, if not ``seed``

    def read(self) -> Corpus:
        """All bags, with or without labels."""
        raise NotImplementedError

    def with_options(self, **changes: Any) -> Self:
        """Itself, or a copy with other values of attributes. They share what has been read."""
        changes = {
            name: value
            for name, value in changes.items()
            if type(value) is not type(current := getattr(self, name)) or value != current
        }
        if not changes:
            return self
        data = copy.copy(self)
        for stale in {each for name in changes for each in DEPENDENTS.get(name, DERIVED)}:
            vars(data).pop(stale, None)
        vars(data).update(changes)
        return data

    def with_arguments(self, **changes: Any) -> Self:
        """Made anew, with other arguments of its constructor. It has read nothing."""
        kept = {name: getattr(self, name) for name in {"seed", "batch_size"} - changes.keys()}
        return type(self)(**self.arguments | changes).with_options(**kept, erased=self.erased)

    def without_bags(self, ids: Iterable[str]) -> Self:
        """A copy that lacks these bags and their verdicts. No config names them."""
        return self.with_options(erased=self.erased.union(ids))

    def check(self) -> None:
        """Refuse the options that would have no effect."""
        if self.corpus.features is not None:
            self.refuse_encoder_options("the table has its own features")

    def refuse_encoder_options(self, reason: str) -> None:
        choice, precision = self.given_embedding.encoder, self.given_embedding.precision
        values = vars(choice) | {"encoder": choice.name, "precision": precision}
        refuse_ignored("data", BagSource, values, dict.fromkeys(ENCODER_OPTIONS, reason))

    def table_settings(self) -> dict[str, Any]:
        """The arguments of ``TableDataModule`` with which a trained model reads new files."""
        classes = self.classes if len(self.outcomes) > 1 else self.outcomes[0].classes
        settings = {"max_texts": self.max_texts, "classes": classes, "covariates": self.covariates}
        return dict(json.loads(json.dumps(settings)))

    def ignores(self, column: str) -> bool:
        """Whether the user has said that it plays no part."""
        return False

    def sources(self) -> list[Path]:
        """The files that it reads."""
        given = [getattr(self, "path", None), getattr(self, "labels_path", None)]
        paths = [
            p for p in (*given, *getattr(self, "ages", [])) if isinstance(p, str | os.PathLike)
        ]
        return [file for path in paths for file in files_of(path) or [Path(path).expanduser()]]

    @property
    def has_verdicts(self) -> bool:
        return self.verdicts is not None

    def codebook_for(self, description: Any) -> Codebook:
        return Codebook.from_description(description)

    @cached_property
    def given_verdicts(self) -> list[Verdict]:
        """On the codebook's codes, in the order of time."""
        sources = (self.verdicts, self.codebook, self.outcomes, self.reworded)
        whole = self.with_options(erased=frozenset()).corpus  # tables may still name their texts
        verdicts = given_verdicts(whole, self.split, *sources)
        return [each for each in verdicts if each.bag not in self.erased]

    @property
    def outcomes(self) -> list[Outcome]:
        return outcomes_of(as_list(self.label) or ["label"], self.target, self.bins, self.classes)

    def labels_of(self, corpus: Corpus) -> dict[str, list[str]]:
        """Each column of labels, by the user's name for it."""
        return dict(zip((each.name for each in self.outcomes), corpus.labels.values(), strict=True))

    @cached_property
    def corpus(self) -> Corpus:
        """All bags, cut to ``max_texts``."""
        if self.weight is not None:  # a study takes it out of its copy
            raise InputError("--data.weight has no effect: only analyze uses it. Leave it out.")
        corpus = self.read()
        if self.max_texts and (extra := (np.diff(corpus.offsets) - self.max_texts).clip(0)).any():
            corpus.notes[f"texts after a bag's first {self.max_texts} dropped"] += int(extra.sum())
            corpus = corpus.first_instances(self.max_texts)
        is_optional = not self.needs_labels or "covariates" in self.optional_columns
        return corpus.with_covariates(as_list(self.covariates), is_optional)

    @cached_property
    def embedding(self) -> FeatureOptions:
        """As given, or else as the model needs. Texts that are not English get another default."""
        given = self.given_embedding.with_defaults(self.default_features)
        if given.encoder.name != DEFAULT_ENCODER or self.trained_types is not None:
            return given
        return for_language_of(self.corpus, given)

    def pieces(self) -> Iterator[Corpus]:
        """All bags, a part at a time if the source is large and allows it."""
        yield self.corpus

    @cached_property
    def labelled(self) -> Corpus:
        """The bags that can be trained or tested on."""
        corpus, types = self.corpus, self.corpus.column_types
        as_typed = [*self.as_typed, *(name for name in types if types[name].as_typed)]
        needed = [name for name in corpus.columns("covariate") if not is_among(name, as_typed)]
        return labelled_part(corpus, self.outcomes, self.min_texts, self.min_words, needed)

    @cached_property
    def grouped(self) -> Corpus:
        """The same bags, in groups that no split may part."""
        corpus = with_groups_linked(self.labelled, self.overlap)
        has_split = "split" in corpus.bags and self.folds == 1
        return with_copies_grouped(corpus, has_split, self.overlap)

    @cached_property
    def split(self) -> SplitCorpus:
        """Check the labels and split the bags. This embeds nothing."""
        if self.may_lack_labels and lacks_labels(self.corpus, self.outcomes, self.codebook):
            names = [*self.codebook] if self.codebook.is_named else [self.outcomes[0].name]
            return Unlabelled.all_of(self.corpus, names, self.min_texts, self.min_words)
        for outcome, labels in zip(self.outcomes, self.corpus.labels.values(), strict=False):
            if self.trained_types is None:  # a later table may lack a class
                outcome.require_listed(labels)
        split = SplitCorpus.from_corpus(
            self.grouped, self.outcomes, self.seed, self.folds, self.fold
        )
        kept = ("train", *self.held_out)
        unused = (UNUSED,) if self.held_out else ()
        split.splits[~np.isin(split.splits, (*kept, *unused))] = kept[-1]
        return split

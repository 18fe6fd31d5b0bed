"""The DataModule that every data set shares: labels, splits, features and batches."""

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from pytorch_lightning import LightningDataModule

from lightning_mil.bags import BagSet, Seen
from lightning_mil.covariates import N_TEXTS, Covariate
from lightning_mil.data.assembly import Names, as_list
from lightning_mil.data.copies import with_copies_grouped
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.embedding import bare_bags, cache_folder, embed, in_models_order, keep_on
from lightning_mil.data.groups import with_groups_linked
from lightning_mil.data.loaders import EvaluationLoader, TrainingLoader
from lightning_mil.data.outcomes import Outcome, TargetKind, labelled_part, outcomes_of
from lightning_mil.data.splits import SplitCorpus
from lightning_mil.data.verdicts import verdicts_of
from lightning_mil.errors import InputError, require_positive
from lightning_mil.io.cells import fold_name
from lightning_mil.io.folders import files_of
from lightning_mil.schema import Demand, EncoderChoice, Schema, TokenPooling, epochs_ended
from lightning_mil.targets import Targets
from lightning_mil.text.convnet import ConvNetEncoder
from lightning_mil.text.encoder import Encoder, best_device
from lightning_mil.text.loading import Precision, dtype_for, load_encoder
from lightning_mil.text.transformer import DEFAULT_ENCODER, full_name

# Where these are left at their defaults, a trained model's own are used.
ENCODER_DEFAULTS = {
    "encoder_name": DEFAULT_ENCODER,
    "token_pooling": None,
    "max_length": None,
    "static": False,
}
TABLE_DEFAULTS = {"sentences": False} | dict.fromkeys(
    ("max_texts", "classes", "group", "covariates", "time", "day_first")
)


class BagDataModule(LightningDataModule):
    """Base class of the data sets. A subclass implements ``read``.

    Args:
        encoder: A transformers model's name or folder, or the folder of a trained ConvNet.
        token_pooling: Use the mean of a text's tokens, the first or the last. By default, what a
            sentence-transformers model does itself, with its prompt and layers, or else the mean.
        max_length: The most tokens read of a text. By default, the model's own limit.
        static: Add up what the encoder makes of each token alone. It is far faster than a pass.
        precision: Embed in bf16 where the hardware has it, or always in fp32.
        cache_dir: Where features are kept. By default, the user's cache folder.
        target: Take labels as classes, split them at the training median, or predict the number.
            This, ``bins`` and ``classes`` may also map each label's name to its own.
        bins: Make classes of numeric labels at these edges. An edge belongs to the class above.
        classes: A list keeps only those classes, in that order. For a numeric target it is a scale,
            whose steps count from 1. A mapping renames, merges or, with null, leaves labels out.
        covariates: Columns of numbers or categories to control for. n_texts needs no column.
        min_words: Leave bags with fewer words out of training and testing.
        min_texts: Leave smaller bags out of training and testing.
        max_texts: Keep only the first so many texts of a bag.
        batch_size: Bags in a training batch.
        folds: With more than 1, test on one of so many folds, instead of the 80/10/10 split.
        fold: Which fold to test on, from 0.
        seed: Decides the splits and everything else. By default, that of ``seed_everything``
            or, for a model that was trained on this data, the model's.
    """

    version = 2  # work of version 1 goes on with its own way to read folders, split and pool
    device: torch.device | None = None  # the last Trainer's
    held_out: tuple[str, ...] = (
        "val",
        "test",
    )  # the bags of any other split join the last of these
    label: Names = "label"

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
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, folds=folds, max_texts=max_texts)
        self.encoder_name = full_name(encoder)
        self.token_pooling, self.static, self.precision = token_pooling, static, precision
        self.max_length, self.cache_dir = max_length, cache_folder(cache_dir)
        self.target, self.bins, self.classes, self.min_words = target, bins, classes, min_words
        self.covariates = covariates.split(",") if isinstance(covariates, str) else covariates
        labels = {fold_name(outcome.name) for outcome in self.outcomes}
        if both := [name for name in as_list(self.covariates) if fold_name(name) in labels]:
            raise InputError(f"{both[0]!r} cannot be both a label and a covariate.")
        self.min_texts, self.max_texts, self.batch_size = min_texts, max_texts, batch_size
        self.folds, self.fold = folds, fold
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.training_seed = self.seed  # of the weights and batches, not of the split
        self.demand = Demand()
        self.needs_labels = True
        self._given = {
            "seed": seed is not None,
            "folds": folds > 1,
            "fold": folds > 1,
            "version": False,
        }
        self._followed: Schema | None = None
        self._followed_corpus: str | None = None
        self.taken_over: dict[str, Any] = {}  # its own values, where a model's stand in

    def read(self) -> Corpus:
        """All bags, with or without labels."""
        raise NotImplementedError

    def table_settings(self) -> dict[str, Any]:
        """The arguments of ``TableDataModule`` with which a trained model reads new files."""
        classes = self.classes if len(self.outcomes) > 1 else self.outcomes[0].classes
        settings = {"max_texts": self.max_texts, "classes": classes, "covariates": self.covariates}
        return dict(json.loads(json.dumps(settings)))

    @property
    def outcomes(self) -> list[Outcome]:
        return outcomes_of(as_list(self.label) or ["label"], self.target, self.bins, self.classes)

    @cached_property
    def corpus(self) -> Corpus:
        """All bags, cut to ``max_texts``."""
        corpus = self.read()
        if self.max_texts and (extra := (np.diff(corpus.offsets) - self.max_texts).clip(0)).any():
            corpus.notes[f"texts after a bag's first {self.max_texts} dropped"] += int(extra.sum())
            corpus = corpus.first_instances(self.max_texts)
        lacking = [n for n in as_list(self.covariates) if n not in corpus.columns("covariate")]
        if N_TEXTS in lacking:
            corpus.bags[f"covariate:{N_TEXTS}"] = np.diff(corpus.offsets).astype(str)
        if self.needs_labels and "covariates" not in self.taken_over and set(lacking) - {N_TEXTS}:
            raise InputError(f"Of the covariates {lacking}, this data set has only {N_TEXTS}.")
        return corpus

    def pieces(self) -> Iterator[Corpus]:
        """All bags, a part at a time if the source is large and allows it."""
        yield self.corpus

    @cached_property
    def labelled(self) -> Corpus:
        """The bags that can be trained or tested on."""
        return labelled_part(self.corpus, self.outcomes, self.min_texts, self.min_words)

    @cached_property
    def grouped(self) -> Corpus:
        """The same bags, in groups that no split may part."""
        corpus = with_groups_linked(self.labelled)
        has_split = "split" in corpus.bags and self.folds == 1
        return with_copies_grouped(corpus, has_split) if self.version > 1 else corpus

    def labels_of(self, corpus: Corpus) -> dict[str, list[str]]:
        """Each column of labels, by the user's name for it."""
        return dict(zip((each.name for each in self.outcomes), corpus.labels.values(), strict=True))

    def read_labels_as(self, targets: Targets) -> None:
        """Read numbers wherever these targets do."""
        kinds = {fold_name(t.name): t.reads_numbers for t in targets}
        self.bins, self.target = (
            None,
            {
                name: "regression"
                for name in as_list(self.label)
                if (targets[0].reads_numbers if len(targets) == 1 else kinds.get(fold_name(name)))
            },
        )
        if len(targets) > 1 and isinstance(self.classes, dict):  # a new table may lack some
            names = set(map(fold_name, as_list(self.label)))
            own = {k: v for k, v in self.classes.items() if fold_name(k) in names}
            self.classes = own or None

    def of_version(self, version: int) -> Self:
        """Itself, or a copy that works as that earlier version did."""
        data = self if version >= self.version else copy.copy(self)
        data._change(version=min(version, self.version))
        return data

    def on_fold(self, folds: int, fold: int) -> Self:
        """A copy that tests on another fold. It shares what has been read, and the encoder."""
        data = copy.copy(self)
        stale = ("split", "_bare", "_embedded", *(["grouped"] if folds != self.folds else []))
        for name in stale:
            vars(data).pop(name, None)
        data.folds, data.fold, data._given = (
            folds,
            fold,
            self._given | {"folds": True, "fold": True},
        )
        return data

    def sources(self) -> list[Path]:
        """The files that it reads."""
        given = [getattr(self, "path", None), getattr(self, "labels_path", None)]
        paths = [
            p for p in (*given, *getattr(self, "ages", [])) if isinstance(p, str | os.PathLike)
        ]
        return [file for path in paths for file in files_of(path) or [Path(path).expanduser()]]

    @cached_property
    def split(self) -> SplitCorpus:
        """Check the labels and split the bags. This embeds nothing."""
        for outcome, labels in zip(self.outcomes, self.corpus.labels.values(), strict=False):
            outcome.require_listed(labels)
        split = SplitCorpus.of(self.grouped, self.outcomes, self.seed, self.folds, self.fold)
        for name, cells in split.corpus.columns("covariate").items():
            Covariate.of(name, cells)  # refuses what it cannot read
        kept = ("train", *self.held_out)
        split.splits[~np.isin(split.splits, kept)] = kept[-1]
        return split

    # Features.

    @cached_property
    def encoder(self) -> Encoder | None:
        """None for a table that has its own features."""
        if self.corpus.features is not None:
            return None
        return load_encoder(self.encoder_choice, self._device, self.precision)

    def run_on(self, device: torch.device) -> None:
        """Embed where the Trainer runs, and in the precision that is fastest there."""
        encoder, before = vars(self).get("encoder"), self.device or device
        if encoder and encoder.dtype not in (None, dtype_for(device, self.precision)):
            del self.encoder
            vars(self).pop("_embedded", None)
        if before != device:
            vars(self).pop("_embedded", None)
        self.device = device

    def check_encoder(self) -> None:
        """Fail early on one that cannot be loaded. It touches no GPU, which would bar a fork."""
        if self.corpus.features is None and "encoder" not in vars(self):
            self.encoder = load_encoder(self.encoder_choice, torch.device("cpu"), self.precision)

    @property
    def encoder_choice(self) -> EncoderChoice:
        pooling = self.token_pooling or ("mean" if self.version == 1 else None)
        return EncoderChoice(self.encoder_name, pooling, self.max_length, static=self.static)

    @property
    def seen_by_encoder(self) -> Seen:
        return self.encoder.seen if self.demand.features and self.encoder else Seen()

    def use_encoder(self, encoder: Encoder, cache_dir: Path) -> None:
        """Switch to an encoder that was trained for this run."""
        self._change(encoder_name=type(encoder).__name__, static=False)
        self.encoder, self.cache_dir = encoder, cache_dir

    def setup(self, stage: str = "fit") -> None:
        self.needs_labels = stage != "predict"
        if self.trainer:  # it embeds once the model has had its say
            self.run_on(self.trainer.strategy.root_device)
        elif self.needs_labels:
            self.embed()

    def embed(self) -> BagSet:
        """All labelled bags with their features. Under DDP each rank embeds a share."""
        return self._embedded

    @cached_property
    def _embedded(self) -> BagSet:
        if self.encoder and self.encoder.seen.among(self._bare.subset(self.split.members("test"))):
            raise InputError(
                f"The encoder {self.encoder_name} was trained on labels of bags that this split "
                "tests. Use its own seed and fold, or train another on this split."
            )
        return self._with_features(self.split.corpus, self._bare)

    def _with_features(self, corpus: Corpus, bags: BagSet) -> BagSet:
        if self.encoder is not None:
            wait = self.trainer.strategy.barrier if self.trainer else lambda: None
            bags = embed(
                corpus, bags, self.encoder.to(self._device), self.cache_dir, self._ranks(), wait
            )
            self.encoder.cpu()
        return keep_on(self._device, bags)

    def bags(self, split: str) -> BagSet:
        """One split's bags: with features, if they have been embedded."""
        return vars(self).get("_embedded", self._bare).subset(self.split.members(split))  # type: ignore[no-any-return]

    # What a model and its data tell each other.

    @property
    def schema(self) -> Schema:
        if not self.demand.features:
            return Schema(self.split.to_predict, 0, None, self.table_settings())
        choice = None
        if encoder := self.encoder:
            is_transformer = not isinstance(encoder, ConvNetEncoder)
            pooling = encoder.settings().get("token_pooling", "mean")
            choice = replace(
                self.encoder_choice,
                token_pooling=cast(TokenPooling | None, pooling),
                is_transformer=is_transformer,
                identity=encoder.identity,
            )
        return Schema(
            self.split.to_predict, self.embed().features.shape[1], choice, self.table_settings()
        )

    def seen(self) -> Seen:
        """The bags whose labels training sees."""
        tested = self.split.splits == "test"
        return Seen.of(*(self._bare.subset(np.flatnonzero(side)) for side in (~tested, tested)))

    def served(self, split: str) -> BagSet:
        """One split's bags, as the model asks for them."""
        if self.demand.features:
            self.embed()
        bags = in_models_order(schema := self._followed, self.corpus, self.bags(split))
        own = self.split.to_predict
        if schema and (
            schema.targets != own or (len(own) > 1 and schema.targets.names != own.names)
        ):
            truth = schema.targets.encode(self.labels_of(self.split.corpus))
            return replace(bags, targets=truth[self.split.members(split)])
        return bags

    def follow(self, schema: Schema | None, split: dict[str, Any]) -> None:
        """Serve a trained model its own classes, features and split or, with None, stop that."""
        stored = dict(schema.table) if schema else {}
        if choice := schema and schema.encoder:
            stored |= vars(choice) | {"encoder_name": choice.name}
            if (loaded := vars(self).get("encoder")) and loaded.identity == choice.identity:
                stored |= {name: getattr(self, name) for name in ENCODER_DEFAULTS}
        self.take_over(stored)
        self._followed = schema
        self.load_state_dict(split)
        if schema and self.demand.features:
            self._check_features(schema)

    def take_over(self, stored: dict[str, Any]) -> None:
        """Use a model's settings wherever its own are the defaults."""
        own = vars(self) | self.taken_over
        taken = {
            name: stored[name]
            for name, default in (ENCODER_DEFAULTS | TABLE_DEFAULTS).items()
            if name in stored and name in own and own[name] == default
        }
        self._change(**self.taken_over | taken)
        self.taken_over = {name: own[name] for name in taken}

    def _check_features(self, schema: Schema) -> None:
        features, choice = self.corpus.features, schema.encoder
        if choice is None or features is not None:
            schema.require_features(0 if features is None else features.shape[1])
        elif self.encoder and choice.identity not in (None, self.encoder.identity):
            raise InputError(
                f"The model was trained on the features of {choice.name}, with "
                f"{choice.token_pooling or 'its own'} pooling and max_length "
                f"{choice.max_length}. This data's encoder gives others."
            )

    def state_dict(self) -> dict[str, Any]:
        """The split."""
        hashes = {"corpus": self.corpus.fingerprint, "split": self.split.fingerprint}
        return {name: getattr(self, name) for name in self._given} | hashes

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over that split, if this is the same data and no other split was asked for."""
        self._followed_corpus = state_dict.get("corpus")
        free = [name for name, given in self._given.items() if not given and name in state_dict]
        before = dict(vars(self))
        if self._change(**{name: state_dict[name] for name in free}):
            self.training_seed = self.seed
            if self._followed_corpus not in (None, self.corpus.fingerprint):
                self.__dict__ = before

    def _change(self, **settings: Any) -> bool:
        """Set attributes, and drop what was worked out from those that change."""
        changed = {name for name, value in settings.items() if getattr(self, name) != value}
        stale = ["_embedded"] if changed else []
        stale += ["encoder"] if changed & {*ENCODER_DEFAULTS, "version"} else []
        stale += (
            ["corpus", "labelled", "grouped", "split", "_bare"]
            if changed - ENCODER_DEFAULTS.keys()
            else []
        )
        for name in stale:
            vars(self).pop(name, None)
        vars(self).update(settings)
        return bool(changed)

    # Batches.

    def train_dataloader(self) -> Any:
        trainer, demand, train = self.trainer, self.demand, self.served("train")
        return TrainingLoader(
            train,
            self._ranks,
            lambda: epochs_ended(trainer) - demand.first_epoch if trainer else 0,
            self.training_seed,
            demand.batch_size or self.batch_size,
            self.split.target.strata(train.targets)
            if demand.balanced and train.targets.ndim == 1
            else None,
            demand.min_batches,
        )

    def val_dataloader(self) -> Any:
        return EvaluationLoader(self.served("val"), self._ranks)

    def test_dataloader(self) -> Any:
        return EvaluationLoader(self.served("test"), self._ranks)

    def predict_dataloader(self) -> Any:
        """Every bag. Of the very table that the model was trained on, the test bags."""
        corpus = self.corpus
        is_own = self._followed_corpus in (None, corpus.fingerprint)
        if is_own and any(map(any, corpus.labels.values())):
            corpus = self.split.corpus.subset(self.split.members("test"))
        bags = in_models_order(self._followed, corpus, bare_bags(corpus))
        return EvaluationLoader(
            self._with_features(corpus, bags) if self.demand.features else bags, self._ranks
        )

    @cached_property
    def _bare(self) -> BagSet:
        bags = bare_bags(self.split.corpus, self.split.targets)
        return replace(bags, verdicts=verdicts_of(self.split))

    @property
    def _device(self) -> torch.device:
        return self.device or best_device()

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

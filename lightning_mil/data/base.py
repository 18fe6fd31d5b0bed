"""The DataModule that every data set shares: labels, splits, features and batches."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningDataModule

from lightning_mil.bags import BagSet, Problem
from lightning_mil.data import splits
from lightning_mil.data.cells import as_number
from lightning_mil.data.corpus import Corpus
from lightning_mil.data.embedding import bare_bags, cache_folder, embed, keep_on
from lightning_mil.data.labels import LabelScheme, Target, is_labelled, label_values
from lightning_mil.data.loaders import EvaluationLoader, TrainingLoader
from lightning_mil.errors import InputError, require_positive
from lightning_mil.text.encoder import Encoder, best_device
from lightning_mil.text.loading import load_encoder
from lightning_mil.text.transformer import DEFAULT_ENCODER, TokenPooling, TransformerEncoder


@dataclass(frozen=True)
class SplitCorpus:
    """The labelled bags, with each one's target and split."""

    corpus: Corpus
    scheme: LabelScheme
    targets: np.ndarray
    splits: np.ndarray

    def members(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def seen_bags(self) -> list[int]:
        """Hashes of the bags whose labels training sees."""
        return list(self.corpus.bag_keys[self.splits != "test"].tolist())

    def table(self) -> pd.DataFrame:
        return self.corpus.bags[["bag", "group"]].assign(split=self.splits)


class BagDataModule(LightningDataModule):
    """Base class of the data sets. A subclass implements ``read``.

    Args:
        encoder: A transformers model's name or folder, or the folder of a trained ConvNet.
        token_pooling: Use the mean of a text's tokens, the first or the last.
        max_length: The most tokens read of a text. By default, the model's own limit.
        cache_dir: Where features are kept. By default, the user's cache folder.
        target: Take labels as classes, split them at the training median, or predict the number.
        bins: Make classes of numeric labels at these edges. An edge belongs to the class above.
        min_texts: Leave smaller bags out of training and testing.
        max_texts: Keep only the first so many texts of a bag.
        batch_size: Bags in a training batch.
        folds: With more than 1, test on one of so many folds, instead of the 80/10/10 split.
        fold: Which fold to test on, from 0.
        seed: Decides the splits and everything else. By default, that of ``seed_everything``.
    """

    tests = True  # without tests, the test bags join the validation bags

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        token_pooling: TokenPooling = "mean",
        max_length: int | None = None,
        cache_dir: str | None = None,
        target: Target = "classes",
        bins: list[float] | None = None,
        min_texts: int = 1,
        max_texts: int | None = None,
        batch_size: int = 32,
        folds: int = 1,
        fold: int = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, folds=folds, max_texts=max_texts)
        if bins and target != "classes":
            raise InputError(f"bins make classes, so they cannot go with target {target!r}.")
        self.encoder_name = str(Path(encoder).resolve() if Path(encoder).is_dir() else encoder)
        self.token_pooling = token_pooling
        self.max_length, self.cache_dir = max_length, cache_folder(cache_dir)
        self.target, self.bins = target, bins
        self.min_texts, self.max_texts, self.batch_size = min_texts, max_texts, batch_size
        self.folds, self.fold = folds, fold
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.training_seed = self.seed  # of the weights and batches, not of the split
        self._embedded: BagSet | None = None

    def read(self) -> Corpus:
        """All bags, with or without labels."""
        raise NotImplementedError

    def table_settings(self) -> dict[str, Any]:
        """The arguments of ``TableDataModule`` with which a trained model reads new files."""
        return {"max_texts": self.max_texts}

    @cached_property
    def corpus(self) -> Corpus:
        """All bags, cut to ``max_texts``."""
        corpus = self.read()
        if self.max_texts and (extra := (np.diff(corpus.offsets) - self.max_texts).clip(0)).any():
            corpus.notes[f"texts after a bag's first {self.max_texts} dropped"] += int(extra.sum())
            return corpus.first_instances(self.max_texts)
        return corpus

    @cached_property
    def labelled(self) -> Corpus:
        """The bags that can be trained or tested on."""
        corpus = self.corpus
        numeric = bool(self.bins) or self.target != "classes"
        labelled = is_labelled(corpus.bags["label"].tolist(), numeric)
        if numeric:
            _check_scores(corpus, labelled)
        large = np.diff(corpus.offsets) >= self.min_texts
        corpus.notes["bags without a label left out"] = int((~labelled).sum())
        corpus.notes[f"bags of under {self.min_texts} texts left out"] = int((~large).sum())
        kept = np.flatnonzero(labelled & large)
        if not len(kept):
            raise InputError(f"No bag has both a label and {self.min_texts} or more texts.")
        return corpus if len(kept) == len(corpus) else corpus.subset(kept)

    @cached_property
    def split(self) -> SplitCorpus:
        """Check the labels and split the bags. This embeds nothing."""
        corpus = self.labelled
        labels, groups = corpus.bags["label"].tolist(), corpus.bags["group"].to_numpy(object)
        if self.bins:
            scheme = LabelScheme.of_bins(self.bins)
        elif self.target == "classes":
            scheme = LabelScheme.of_classes(labels, corpus.notes)
        else:
            scheme = LabelScheme()
        if scheme.names:
            strata = scheme.encode(labels)
            splits.check_classes(groups, strata, scheme.names)
        else:
            strata = splits.quantile_strata(groups, label_values(labels))
        if "split" in corpus.bags and self.folds == 1:
            assigned = splits.complete_split(corpus.bags["split"], groups, strata, self.seed)
        else:
            assigned = splits.split_groups(groups, strata, self.seed, self.folds, self.fold)
        if self.target == "median":
            scheme = LabelScheme.of_median(label_values(labels)[assigned == "train"])
        result = SplitCorpus(corpus, scheme, scheme.encode(labels), assigned)
        _check_splits(result)
        if not self.tests:
            assigned[assigned == "test"] = "val"
        return result

    @cached_property
    def encoder(self) -> Encoder | None:
        """None for a table that has its own features."""
        if self.corpus.features is not None:
            return None
        return load_encoder(self.encoder_name, self.token_pooling, self.max_length, self._device)

    def use_encoder(self, encoder: Encoder, cache_dir: Path) -> None:
        """Switch to an encoder that was trained for this run."""
        self.encoder, self.cache_dir, self._embedded = encoder, cache_dir, None
        self.encoder_name = type(encoder).__name__

    def setup(self, stage: str = "fit") -> None:
        if self._wanted("needs_features", True):
            self.embed()

    def embed(self) -> BagSet:
        """All labelled bags with their features. Under DDP each rank embeds a share."""
        if self._embedded is None:
            corpus, bags = self.split.corpus, self._bare
            if self.encoder is not None:
                if np.isin(
                    corpus.bag_keys[self.split.members("test")], self.encoder.trained_on
                ).any():
                    raise InputError(
                        f"The encoder {self.encoder_name} was trained on labels of bags that this "
                        "split tests. Use its own seed and fold, or train another with --convnet."
                    )
                wait = self.trainer.strategy.barrier if self.trainer else lambda: None
                encoder = self.encoder.to(self._device)
                bags = embed(corpus, bags, encoder, self.cache_dir, self._ranks(), wait)
                encoder.cpu()
            self._embedded = keep_on(self._device, bags)
        return self._embedded

    def bags(self, split: str) -> BagSet:
        """One split's bags: with features, if they have been embedded."""
        return (self._embedded or self._bare).subset(self.split.members(split))

    @property
    def problem(self) -> Problem:
        n_features = self.bags("train").features.shape[1]
        is_transformer = self._embedded and isinstance(self.encoder, TransformerEncoder)
        encoder = self.encoder_name if is_transformer else None
        return Problem(n_features, len(self.class_names), self.training_seed, encoder)

    @property
    def class_names(self) -> list[str]:
        return list(self.split.scheme.names)

    def train_dataloader(self) -> Any:
        return TrainingLoader(
            self.bags("train"),
            self._ranks,
            lambda: self.trainer.current_epoch if self.trainer else 0,
            self.training_seed,
            self._wanted("batch_size", self.batch_size),
            self._wanted("balanced_sampling", False),
            self._wanted("min_batches", 1),
        )

    def val_dataloader(self) -> Any:
        return EvaluationLoader(self.bags("val"), self._ranks)

    def test_dataloader(self) -> Any:
        return EvaluationLoader(self.bags("test"), self._ranks)

    def predict_dataloader(self) -> Any:
        return self.test_dataloader()

    @cached_property
    def _bare(self) -> BagSet:
        return bare_bags(self.split.corpus, self.split.targets)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else best_device()

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _wanted(self, setting: str, default: Any) -> Any:
        """What the model that is being trained asks of its data."""
        value = getattr(self.trainer.lightning_module, setting, None) if self.trainer else None
        return default if value is None else value


def _check_scores(corpus: Corpus, labelled: np.ndarray) -> None:
    for bag, label in corpus.bags["label"][labelled].items():
        if as_number(label) is None:
            row, name = corpus.instances["row"][corpus.offsets[bag]], corpus.bags["bag"][bag]
            cause = f"the score {label[:40]!r} is not a plain number, such as -1250.5."
            raise InputError(f"Row {row}, bag {name!r}: {cause}")


def _check_splits(split: SplitCorpus) -> None:
    for name in splits.SPLITS:
        if not len(split.members(name)):
            raise InputError(f"Too few groups to split: none is left for {name}.")
        for number, label in enumerate(split.scheme.names):
            if number not in split.targets[split.members(name)]:
                if name == "train":
                    raise InputError(f"Too few groups to split: no training bag is {label!r}.")
                split.corpus.notes[f"classes missing from the {name} split"] += 1

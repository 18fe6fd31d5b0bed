"""A DataModule's bags for one use: with a model's features, on a device, in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from lightning_mil.bags import BagSet, TrainingHashes
from lightning_mil.corpus.corpus import Corpus
from lightning_mil.corpus.embedding import embed, in_models_order, keep_on, swaps_of
from lightning_mil.corpus.source import BagSource
from lightning_mil.corpus.splits import SplitCorpus
from lightning_mil.data.loaders import EvaluationLoader, TrainingLoader
from lightning_mil.errors import InputError
from lightning_mil.neutral.swaps import Swaps
from lightning_mil.schema import BatchSpec, Schema
from lightning_mil.text.encoders.convnet import ConvNetEncoder
from lightning_mil.text.encoders.encoder import Encoder, best_device


@dataclass(frozen=True)
class Placement:
    """Where a process works, and which of several it is."""

    device: torch.device = field(default_factory=best_device)
    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], None] = lambda: None

    @classmethod
    def from_trainer(cls, trainer: Any) -> "Placement":
        strategy = trainer.strategy
        return cls(strategy.root_device, trainer.global_rank, trainer.world_size, strategy.barrier)

    def ranks(self) -> tuple[int, int]:
        return self.rank, self.world_size


@dataclass(frozen=True, eq=False)
class DataView:
    """With ``trained``, it gives that model's classes, and its features in their order."""

    source: BagSource
    placement: Placement = field(default_factory=Placement)
    trained: Schema | None = None
    trained_corpus: str | None = None  # the fingerprint of that model's table
    has_features: bool = True
    batch_spec: Callable[[], BatchSpec] = BatchSpec  # it may change between phases
    epoch: Callable[[], int] = lambda: 0
    neutral_terms: Sequence[str] = ()

    @property
    def split(self) -> SplitCorpus:
        return self.source.split

    @property
    def training_seed(self) -> int:
        return self.source.seed if (seed := self.source.training_seed) is None else seed

    @property
    def split_identity(self) -> dict[str, Any]:
        """What a model keeps, to find its own split again."""
        options = {name: getattr(self.source, name) for name in ("seed", "folds", "fold")}
        return options | {"corpus": self.source.corpus.fingerprint, "split": self.split.fingerprint}

    @cached_property
    def encoder(self) -> Encoder | None:
        """None for a table that has its own features."""
        if not self.has_features or self.source.corpus.features is not None:
            return None
        return self.source.embedding.load(self.placement.device)

    @cached_property
    def swaps(self) -> Swaps | None:
        if not (self.neutral_terms and self.encoder):
            return None
        cache_dir = self.source.embedding.cache_dir
        return swaps_of(self.neutral_terms, self.encoder, cache_dir, self.placement.device)

    @property
    def encoder_trained_on(self) -> TrainingHashes:
        return self.encoder.trained_on if self.encoder else TrainingHashes()

    @property
    def schema(self) -> Schema:
        """That of a new model of this data."""
        choice = None
        if encoder := self.encoder:
            pooling: Any = encoder.settings().get("token_pooling", "mean")
            choice = replace(
                self.source.embedding.encoder,
                token_pooling=pooling,
                is_transformer=not isinstance(encoder, ConvNetEncoder),
                identity=encoder.identity,
                layers=encoder.layers,
                passages=encoder.passage_rule is not None,
            )
        width = self.all_bags.features.shape[1] if self.has_features else 0
        return Schema(self.split.targets, width, choice, self.source.table_settings())

    @cached_property
    def all_bags(self) -> BagSet:
        """All labelled bags. Under DDP each rank embeds a share."""
        split, bags = self.split, self.split.all_bags
        if self.encoder_trained_on.among(split.bags("test")):
            raise InputError(
                f"The encoder {self.source.embedding.encoder.name} was trained on labels of bags "
                "that this split tests. Use its own seed and fold, or train another on this split."
            )
        if self.trained and not self.trained.targets.is_like(split.targets):
            truth = self.trained.targets.encode(self.source.labels_of(split.corpus))
            bags = replace(bags, targets=truth)
        return self.with_features(split.corpus, bags)

    def bags(self, split: str) -> BagSet:
        return self.all_bags.subset(self.split.members(split))

    def train_loader(self, batch_size: int) -> TrainingLoader:
        spec, train, targets = self.batch_spec(), self.bags("train"), self.split.targets
        strata = targets.only.strata(train.targets) if spec.balanced and len(targets) == 1 else None
        size, ranks = spec.batch_size or batch_size, self.placement.ranks
        return TrainingLoader(
            train, ranks, self.epoch, self.training_seed, size, strata, spec.min_batches
        )

    def loader(self, split: str) -> EvaluationLoader:
        return EvaluationLoader(self.bags(split), self.placement.ranks)

    def predict_loader(self) -> EvaluationLoader:
        """Every bag. Of the very table that the model was trained on, the test bags."""
        corpus = self.source.corpus
        is_training_data = self.trained_corpus in (None, corpus.fingerprint)
        if is_training_data and any(map(any, corpus.labels.values())):
            corpus = self.split.corpus_of("test")
        return EvaluationLoader(self.with_features(corpus, corpus.as_bags()), self.placement.ranks)

    def with_features(self, corpus: Corpus, bags: BagSet) -> BagSet:
        placement = self.placement
        if not self.has_features:
            return bags
        if self.trained:
            self._require_features_of(self.trained)
        if self.encoder:
            encoder, cache_dir = self.encoder.to(placement.device), self.source.embedding.cache_dir
            bags = embed(corpus, bags, encoder, cache_dir, placement.ranks(), placement.barrier)
            bags = replace(bags, swaps=self.swaps)
            encoder.cpu()
        return keep_on(placement.device, in_models_order(self.trained, corpus, bags))

    def _require_features_of(self, trained: Schema) -> None:
        features, choice = self.source.corpus.features, trained.encoder
        if choice is None or features is not None:
            trained.require_features(0 if features is None else features.shape[1])
        elif self.encoder:
            choice.require_identity(self.encoder.identity)

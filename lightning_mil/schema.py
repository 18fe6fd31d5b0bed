"""What a model and its data tell each other."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lightning_mil.bags import TrainingHashes
from lightning_mil.errors import InputError
from lightning_mil.targets import Target, Targets

TokenPooling = Literal["mean", "first", "last"]
Layers = Literal["several", "lower", "last"]


@dataclass(frozen=True)
class EncoderChoice:
    """The encoder that makes a model's features."""

    name: str
    token_pooling: TokenPooling | None = "mean"  # None for a sentence-transformers model's own
    max_length: int | None = None
    is_transformer: bool = True
    identity: str | None = None  # the same wherever it is kept, and in either precision
    static: bool = False
    # A DataModule leaves these at None for the model to choose.
    layers: Layers | None = "last"
    passages: bool | None = False
    by_sentence: bool = False  # its passages are single sentences
    shortest_sentence: int = 20  # in bytes. A shorter one joins the next

    def require_identity(self, found: str) -> None:
        if self.identity not in (None, found):
            raise InputError(
                f"The model was trained on the features of {self.name}, with "
                f"{self.token_pooling or 'its own'} pooling, max_length {self.max_length}, "
                f"layers {self.layers} and passages {self.passages}. This encoder gives others."
            )


@dataclass(frozen=True)
class Schema:
    """What a model reads and predicts."""

    targets: Targets
    n_features: int
    encoder: EncoderChoice | None = None  # None for a table's own features
    table: dict[str, Any] = field(default_factory=dict)  # ``TableDataModule``'s arguments
    vocabulary: list[str] = field(default_factory=list)  # of a network that embeds words itself

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Schema":
        """The inverse of ``stored``."""
        encoder = stored["encoder"] and EncoderChoice(**stored["encoder"])
        targets = Targets(Target.from_stored(**each) for each in stored["targets"])
        return cls(targets, stored["n_features"], encoder, stored["table"], stored["vocabulary"])

    def stored(self) -> dict[str, Any]:
        encoder = self.encoder and asdict(self.encoder)
        return vars(self) | {"targets": [*map(asdict, self.targets)], "encoder": encoder}

    def require_features(self, found: int) -> None:
        if found != self.n_features:
            raise InputError(f"The model reads {self.n_features} numeric features, not {found}.")

    @property
    def has_embeddings(self) -> bool:
        """Whether a transformer makes the features."""
        return self.encoder is not None and self.encoder.is_transformer


@dataclass(frozen=True)
class BatchSpec:
    """How a model wants its training bags served."""

    batch_size: int | None = None  # by default, the DataModule's
    balanced: bool = False
    min_batches: int = 1


@dataclass(frozen=True)
class Provenance:
    """What a model's weights were trained on."""

    split: dict[str, Any] = field(default_factory=dict)  # the seed, the folds, and hashes
    trained_on: TrainingHashes = field(default_factory=TrainingHashes)
    inherited: TrainingHashes = field(default_factory=TrainingHashes)  # before this split
    has_labels: bool = True  # or it has learned from a description or verdicts alone
    n_model_labelled: int = 0  # the verdicts of a language model that it has learned from

    @property
    def is_unchecked(self) -> bool:
        """Whether no person has labelled or judged anything that it has learned from."""
        return not (self.has_labels or self.trained_on.bags)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Provenance":
        trained_on, inherited = (TrainingHashes(**stored[k]) for k in ("trained_on", "inherited"))
        labels = stored["has_labels"], stored.get("n_model_labelled", 0)
        return cls(stored["split"], trained_on, inherited, *labels)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"trained_on": vars(self.trained_on), "inherited": vars(self.inherited)}


def epochs_ended(trainer: Any) -> int:
    """Not ``current_epoch``, which lags by one just after a resume."""
    return int(trainer.fit_loop.epoch_progress.current.processed)

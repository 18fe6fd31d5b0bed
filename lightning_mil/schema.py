"""What a model and its data tell each other. Neither reads anything else of the other."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol

from lightning_mil.bags import BagSet, Seen
from lightning_mil.errors import InputError
from lightning_mil.targets import Target, Targets

TokenPooling = Literal["mean", "first", "last"]


@dataclass(frozen=True)
class EncoderChoice:
    """The encoder that makes a model's features."""

    name: str
    token_pooling: TokenPooling | None = "mean"  # None for a sentence-transformers model's own
    max_length: int | None = None
    is_transformer: bool = True
    identity: str | None = None  # the same wherever it is kept, and in either precision
    static: bool = False


@dataclass(frozen=True)
class Schema:
    """What a model reads and predicts."""

    targets: Targets
    n_features: int
    encoder: EncoderChoice | None = None  # None for a table's own features
    table: dict[str, Any] = field(default_factory=dict)  # ``TableDataModule``'s arguments

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Schema":
        """The inverse of ``stored``. Versions 1 and 2 had one target."""
        encoder = stored["encoder"] and EncoderChoice(**stored["encoder"])
        targets = Targets(Target.of(**each) for each in stored.get("targets") or [stored["target"]])
        return cls(targets, stored["n_features"], encoder, stored["table"])

    def stored(self) -> dict[str, Any]:
        encoder = self.encoder and asdict(self.encoder)
        return vars(self) | {"targets": [*map(asdict, self.targets)], "encoder": encoder}

    @property
    def target(self) -> Target:
        return self.targets.only

    def require_features(self, found: int) -> None:
        if found != self.n_features:
            raise InputError(f"The model reads {self.n_features} numeric features, not {found}.")

    @property
    def has_embeddings(self) -> bool:
        """Whether a transformer makes the features."""
        return self.encoder is not None and self.encoder.is_transformer


@dataclass(frozen=True)
class Demand:
    """How a model wants its training bags served."""

    features: bool = True
    batch_size: int | None = None  # by default, the DataModule's
    balanced: bool = False
    min_batches: int = 1
    first_epoch: int = 0  # the Trainer's epoch at which the present phase began


def epochs_ended(trainer: Any) -> int:
    """Not ``current_epoch``, which lags by one just after a resume."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


class BagSource(Protocol):
    """A DataModule, as a model sees it."""

    demand: Demand
    training_seed: int

    @property
    def schema(self) -> Schema: ...

    @property
    def seen_by_encoder(self) -> Seen: ...

    def follow(self, schema: Schema | None, split: dict[str, Any]) -> None: ...

    def served(self, split: str) -> BagSet: ...

    def seen(self) -> Seen: ...

    def state_dict(self) -> dict[str, Any]: ...

"""What training leaves in a model: how it is built for its data, saved, and loaded."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from lightning_mil.bags import BagSet, Seen
from lightning_mil.blend.fitting import BlendPart
from lightning_mil.blend.module import Blend
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.schema import BagSource, Demand, Schema
from lightning_mil.storable import as_bytes, from_bytes
from lightning_mil.store.migrations import CHECKPOINT_VERSION, DESCRIPTION, upgrade_checkpoint
from lightning_mil.targets import Target, Targets
from lightning_mil.tasks.phases import Progress


class ModelState(LightningModule):
    """The layers and the blend, and what they were trained on.

    A model of several targets holds a whole model of its own class for each, and trains them all.
    """

    takes_several: ClassVar[bool] = False
    demand = Demand()
    schema: Schema
    history: dict[str, list[dict[str, float]]]  # each phase's metrics by epoch
    blend_parts: list[BlendPart]

    def __init__(self) -> None:
        super().__init__()
        self.blend = Blend()
        self.is_built = self._is_warm = False
        self._forget()

    # What a subclass provides.

    def build_layers(self) -> None:
        """Create the layers for ``self.schema``."""
        raise NotImplementedError

    def measure(self, train: BagSet) -> None:
        """Take statistics of the training bags, once the layers exist."""
        for model, (_, truth) in zip(
            self.per_target, self.targets.truths(train.targets), strict=True
        ):
            model.objective.fit(torch.from_numpy(truth))

    def untrained_copy(self, **changes: Any) -> Self:
        settings = {name: value for name, value in self.hparams.items() if name[0] != "_"}
        return type(self)(**settings | changes)

    def first_stage(self) -> Any:
        """The task that this one's pretraining amounts to, if it has any."""
        return None

    def end_pretraining(self) -> None:
        self.phase_name = "main"

    # Building, and meeting the data.

    @property
    def target(self) -> Target:
        return self.schema.target

    @property
    def targets(self) -> Targets:
        return self.schema.targets

    @property
    def per_target(self) -> list[Self]:
        """A model for each target: with one target, itself."""
        return cast(list[Self], list(self.by_target)) if "by_target" in self._modules else [self]

    def check_targets(self, names: Sequence[str]) -> None:
        if len(names) > 1 and not self.takes_several:
            raise InputError(
                f"{type(self).__name__} takes one target, not several: {', '.join(names)}. Run it "
                "for each, or use the default model."
            )

    @property
    def source(self) -> BagSource:
        source = getattr(self.trainer, "datamodule", None)
        if not hasattr(source, "follow"):
            raise InputError("Give the Trainer a lightning_mil DataModule as `datamodule`.")
        return cast(BagSource, source)

    def build(self, schema: Schema, seed: int = 0) -> None:
        self.check_targets(schema.targets.names)
        if self.is_built and max(len(self.targets), len(schema.targets)) > 1:
            for name in self._modules.keys() - {"blend"}:
                delattr(self, name)
        self.schema, self.seed = schema, seed
        if len(schema.targets) > 1:
            self.by_target = nn.ModuleList(self.untrained_copy() for _ in schema.targets)
            for model, target in zip(self.per_target, schema.targets, strict=True):
                model.build(replace(schema, targets=Targets([target])), seed)
        else:
            self.objective = schema.target.objective()
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self.build_layers()
        self.to(self.device, torch.float32)
        self.is_built = True

    def start(self, source: BagSource) -> None:
        """Forget everything, and make new layers for this data."""
        self._forget()
        source.follow(None, {})
        source.demand = self.demand
        self.build(source.schema, source.training_seed)
        self.measure(source.served("train"))
        self.phase_name = "pretrain" if self.first_stage() else "main"

    def start_from(self, trained: "ModelState") -> None:
        """Take over the weights of a trained ``first_stage``. The next fit skips pretraining."""
        self.restore(trained.describe(), rebuild=True)
        self.load_state_dict(trained.copy_weights(), strict=False)
        self.end_pretraining()
        self._is_warm = True

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if stage != "fit":
            self._lead_data()
        elif self.is_built and trainer.current_epoch:  # the same Trainer goes on
            self._learn_from(self.source)
        else:
            if not self._is_warm:
                self.start(self.source)
            self.history, self.status = {}, "training"
            for model in {self, *self.per_target}:
                model.progress = Progress(trainer.current_epoch)
            self._learn_from(self.source)

    def _forget(self) -> None:
        self.blend.clear()
        self.split: dict[str, Any] = {}  # the DataModule's state dict
        self.seen = self.inherited = Seen()  # in all, and before this split
        self.phase_name, self.status, self.progress = "main", "training", Progress()
        self.history = {}

    def _lead_data(self) -> None:
        """Have the DataModule serve this model's classes, features and split."""
        if self.is_built and hasattr(getattr(self._trainer, "datamodule", None), "follow"):
            self.source.demand = self.demand
            # A checkpoint of version 1 knows only how many classes it has.
            is_bare = not self.schema.table and self.trainer.state.fn != "predict"
            self.source.follow(None if is_bare else self.schema, self.split)
            if is_bare:
                sizes = (self.schema.n_features, self.target.n_outputs)
                self.schema = self.source.schema
                if sizes != (self.schema.n_features, self.target.n_outputs):
                    raise InputError("This data has other features or classes than the model.")

    def _learn_from(self, source: BagSource) -> None:
        self._lead_data()
        if source.state_dict() != self.split:
            self.inherited |= self.seen
        if self.inherited.bags and self.inherited.among(source.served("test")):
            raise InputError(
                "These weights were trained on labels of bags that this split tests. Use their "
                "own seed and fold, or a new model."
            )
        self.split, self.seen = source.state_dict(), self.inherited | source.seen()
        self._is_warm = False

    # Saving and loading.

    def describe(self) -> dict[str, Any]:
        """All besides the weights that training leaves in a model, as JSON."""
        plain = {name: getattr(self, name) for name in ("seed", "split", "status", "history")}
        hashes = {"seen": vars(self.seen), "inherited": vars(self.inherited)}
        return plain | hashes | {"schema": self.schema.stored(), "phase": self.phase_name}

    def restore(self, described: dict[str, Any], rebuild: bool = False) -> None:
        schema = Schema.of(described["schema"])
        # Not needlessly: an optimizer may hold the present layers.
        if rebuild or not self.is_built or schema != self.schema:
            self.build(schema, described["seed"])
        self.schema = schema  # the same but for its targets' names
        self.seed, self.split, self.status = (described[key] for key in ("seed", "split", "status"))
        self.seen, self.inherited = Seen(**described["seen"]), Seen(**described["inherited"])
        self.phase_name, self.history = described["phase"], described.get("history", {})

    def get_extra_state(self) -> Tensor:
        """With this in it, a state dict is the whole model, even for one that has no layers yet."""
        return torch.from_numpy(as_bytes(self.describe() if self.is_built else None))

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: the layers had to be built before any of their weights came."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if described := _description(state_dict, prefix):
            self.restore(described)
            self._is_warm = self._trainer is None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def copy_weights(self) -> dict[str, Tensor]:
        """What training can change in the network, on the CPU."""
        weights = {name: p for name, p in self.named_parameters() if p.requires_grad}
        return {
            k: v.detach().to("cpu", copy=True)
            for k, v in (weights | dict(self.named_buffers())).items()
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resumable = "optimizer_states" in checkpoint
        own, *others = (
            dict(vars(model.progress)) if resumable else {}
            for model in dict.fromkeys([self, *self.per_target])
        )
        checkpoint["lightning_mil"] = {
            "version": CHECKPOINT_VERSION,
            "progress": own,
            "by_target": others,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint)
        stored = checkpoint["lightning_mil"]
        self.restore(_description(checkpoint["state_dict"]))
        self.progress = Progress(**stored["progress"])
        for model, progress in zip(self.per_target, stored.get("by_target", []), strict=False):
            model.progress = Progress(**progress)
        if self._trainer and self._trainer.state.fn == "fit":
            self._learn_from(self.source)
        else:
            self._lead_data()
            if self.status == "training" and self.blend_parts:
                message = "This checkpoint is from the middle of training, so it has no blend yet."
                warnings.warn(message, ModelWarning, stacklevel=2)
        # Lightning loads the state dict next, which must not undo what the data has added.
        checkpoint["state_dict"][DESCRIPTION] = self.get_extra_state()


def _description(state_dict: dict[str, Tensor], prefix: str = "") -> Any:
    stored = state_dict.get(prefix + DESCRIPTION)
    return None if stored is None else from_bytes(stored.cpu().numpy())

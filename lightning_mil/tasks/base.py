"""The LightningModule that every task is. It holds a ``BagModel``, and trains it."""

import copy
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_mil.bags import Batch
from lightning_mil.cluster.ranks import from_all_ranks
from lightning_mil.corpus.adapting import for_model
from lightning_mil.corpus.embedding import FeatureOptions, cache_folder
from lightning_mil.data import BagDataModule
from lightning_mil.data.view import DataView, Placement
from lightning_mil.errors import InputError, ModelWarning
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.config import COMPONENTS, ModelConfig, component_of
from lightning_mil.model.fitting import BlendPart
from lightning_mil.model.network import Network
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.target_model import TargetModel
from lightning_mil.neutral.terms import ENGLISH_TERMS
from lightning_mil.nn.component import Component
from lightning_mil.options import check_options
from lightning_mil.predictor.predictor import Predictor
from lightning_mil.schema import BatchSpec, Schema, epochs_ended
from lightning_mil.storable import DESCRIPTION, as_tensor, class_path, description_in, plain
from lightning_mil.store import migrations
from lightning_mil.store.folder import NO_BLEND_YET
from lightning_mil.tasks import checks, leakage
from lightning_mil.tasks.callbacks.best_epoch import KeepBestEpoch
from lightning_mil.tasks.callbacks.finishing import Finishing, fit_blends_of
from lightning_mil.tasks.callbacks.progress import Limits, Phase, Progress
from lightning_mil.tasks.callbacks.schedule import Preparation, TrainingSchedule
from lightning_mil.tasks.steps.epoch_log import EpochLog
from lightning_mil.verdicts.fitting import VerdictFit

CALLBACKS = (KeepBestEpoch, TrainingSchedule, Finishing)


class BagTask(LightningModule):
    """Base class of the models. Each fit starts afresh, unless weights were loaded just before.

    Args:
        learning_rate: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        epochs: The most epochs, unless the Trainer has ``max_epochs``.
        patience: Epochs without a better validation result before training stops.
        monitor: What chooses the epoch: the validation loss, or its score, which is the mean of
            macro-F1 and AUROC (for regression, R2).
        max_grad_norm: Clip gradients to this norm.
        blend: What is added to the network; [] for nothing. By default, the model's choice.
        interval: Give each predicted number a conformal interval of this coverage, such as 0.9.
    """

    network_type: ClassVar[type[Network]]
    default_blend: ClassVar[tuple[BlendPart, ...]] = ()
    takes_several_targets: ClassVar[bool] = False
    takes_verdicts: ClassVar[bool] = False
    needs_bag_labels: ClassVar[bool] = True  # or a description or verdicts will do
    reads_features: ClassVar[bool] = True
    has_papers_features: ClassVar[bool] = False  # the last layer's, without passages
    has_pretraining: ClassVar[bool] = False
    batch_spec = BatchSpec()
    members, warmup_epochs = 1, 0
    searches_rate = False  # for ``Tuner.lr_find``, with only the optimizer of ``learning_rate``
    alert: dict[str, Any] | None = None
    description: str | dict[str, list[str]] | None = None
    model: BagModel

    def __init__(
        self,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        epochs: int = 100,
        patience: int = 10,
        monitor: Literal["score", "loss"] = "score",
        max_grad_norm: float | None = None,
        blend: list[BlendPart] | None = None,
        interval: float | None = None,
    ) -> None:
        super().__init__()
        check_options(BagTask, locals())
        if interval is not None and not 0 < interval < 1:
            raise InputError(f"interval must be between 0 and 1, such as 0.9, not {interval}.")
        self.save_hyperparameters(ignore=[*COMPONENTS], logger=False)
        for name, value in self.hparams.items():  # a checkpoint may hold only built-in types
            if isinstance(value, np.generic | os.PathLike):
                self.hparams[name] = plain(value)
        self.learning_rate, self.weight_decay = float(learning_rate), float(weight_decay)
        self.epochs, self.patience, self.monitor = int(epochs), int(patience), monitor
        self.max_grad_norm, self.interval = max_grad_norm, interval
        self.blend_parts = list(self.default_blend if blend is None else blend)
        self.components: dict[str, Any] = {}  # unbuilt, and so no submodules
        self.progress, self.limits, self.epoch_log = Progress(), Limits(), EpochLog()
        self.has_loaded_weights = False  # which the next fit trains on
        self.epoch_state: Any = None  # what a subclass's steps share within an epoch
        self.verdict_fits: dict[str, VerdictFit] = {}  # by target, while it fits
        self.embedding: FeatureOptions | None = None  # of its last fit, with the encoder loaded
        self._data: DataView | None = None
        self._fitted_data: BagDataModule | None = None  # while it fits

    # What a subclass provides, besides its optimizers and its training step.

    def schema_for(self, data: DataView) -> Schema:
        return data.schema

    def first_stage(self) -> "BagTask | None":
        """The task that this one's pretraining amounts to, if it has any."""
        return None

    def ignored_options(self) -> dict[str, str]:
        """The options that have no effect beside its others, and why."""
        return {}

    # Options.

    def keep_components(self, **given: Component | dict[str, Any] | None) -> None:
        """A checkpoint holds their configs, since it may hold no module."""
        for name, value in given.items():
            self.components[name] = component = component_of(name, value, f"pass one as `{name}=`")
            self.hparams[name] = component and component.config()

    @property
    def options(self) -> dict[str, Any]:
        """Its constructor's arguments."""
        return {name: value for name, value in self.hparams.items() if not name.startswith("_")}

    def with_options(self, **changes: Any) -> Self:
        """An untrained copy."""
        return type(self)(**self.options | self.components | changes)

    def neutral_terms_for(self, data: BagDataModule) -> Sequence[str]:
        """The words that it must not take as evidence. A task without the option has none."""
        terms = self.options.get("neutral_terms", [])
        if terms is None:
            return ENGLISH_TERMS if self.alert is not None or data.seeks_harm else ()
        return ENGLISH_TERMS if terms == "english" else [term.strip() for term in terms]

    def check(self, data: BagDataModule) -> None:
        """Refuse what would fail later or be ignored. This embeds nothing."""
        checks.check_task(self, data)

    # Meeting the data.

    @property
    def is_built(self) -> bool:
        return "model" in self._modules

    @property
    def history(self) -> dict[str, list[dict[str, float]]]:
        """Each phase's metrics by epoch."""
        return self.model.history if self.is_built else {}

    @property
    def network(self) -> Any:
        """For a task of one target. It is of the ``network_type``."""
        return self.model.first.network

    @property
    def networks(self) -> list[Any]:
        """Each target's, for the present phase."""
        return [model.active for model in self.model]

    @property
    def data(self) -> DataView:
        """While a Trainer runs: its DataModule, as this model needs it."""
        if not self.is_built:
            raise InputError("This model is not trained. Fit it, or give a checkpoint.")
        if self._data is None:
            self._data = self.view_of(self._datamodule, Placement.from_trainer(self.trainer))
        return self._data

    def view_of(self, data: BagDataModule, placement: Placement) -> DataView:
        """With the model's own encoder, classes and split, where the data has none of its own."""
        if self._is_running and self.trainer.state.fn == "predict":
            data = data.with_options(needs_labels=False)
        schema, split = self.model.schema, self.model.provenance.split
        view = self._new_view(for_model(data, schema, split), placement)
        if not schema.table and data.needs_labels:  # it was stored without its classes' names
            self.model.adopt(view.schema)
        tested = split.get("corpus") if self.model.provenance.has_labels else ""  # no split
        return replace(view, trained=self.model.schema, trained_corpus=tested)

    def _new_view(self, data: BagDataModule, placement: Placement) -> DataView:
        return DataView(
            data,
            placement,
            has_features=self.reads_features,
            batch_spec=lambda: self.phase.batch_spec,
            epoch=lambda: self.phase_epoch,
            neutral_terms=self.neutral_terms_for(data),
        )

    @property
    def _is_running(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    @property
    def _datamodule(self) -> BagDataModule:
        if not isinstance(data := getattr(self.trainer, "datamodule", None), BagDataModule):
            raise InputError("Give the Trainer a lightning_mil DataModule as `datamodule`.")
        return self._fitted_data or data

    def with_optional_labels(self, data: BagDataModule) -> BagDataModule:
        """If it can learn without labels of bags, a copy of the data with its codebook."""
        if self.needs_bag_labels or (self.description is None and not data.has_verdicts):
            return data
        codebook = data.codebook_for(self.description)
        return data.with_options(may_lack_labels=True, codebook=codebook)

    def build(self, schema: Schema, seed: int = 0, members: int | None = None) -> None:
        """A new model, with the task's own number of members unless another is given."""
        kind = type(self)
        members = self.members if members is None else members
        config = ModelConfig(
            class_path(kind), self.options, self.components, kind.network_type, members
        )
        self.model = BagModel(config, schema, int(seed)).to(self.device, torch.float32)
        self.progress = Progress.start(len(schema.targets))

    def prepare(self, stage: str) -> None:
        """Lightning's ``setup``, but before that of any callback."""
        self._forget_run()
        self.epoch_log, trainer = EpochLog(), self.trainer
        if stage != "fit":
            return
        self._fitted_data = data = self.with_optional_labels(self._datamodule)
        self.check(data)
        goes_on = self._goes_on()
        trains_on = self.has_loaded_weights and self.model.has_network and data.split.has_labels
        if not (goes_on or trains_on):
            self._start_afresh()
        if not goes_on:
            self.model.history, self.model.status = {}, "training"
            n_targets = len(self.model.targets)
            self.progress = Progress.start(n_targets, trainer.current_epoch, trainer.global_step)
        self.verdict_fits = VerdictFit.for_model(self.model, self.data)
        for model in self.model if self.model.has_network and not (goes_on or trains_on) else ():
            if fit := self.verdict_fits.get(model.target.name):
                fit.start_policies(cast(Any, model.active))
        self.searches_rate = checks.searches_rate(self, trainer)
        self._fitted_by = id(trainer), self._data_identity()
        self._take_training_data()
        self.embedding = self.data.source.embedding

    def setup(self, stage: str) -> None:
        if stage == "fit" and not self.model.has_network:
            self.weight_for_ddp = nn.Parameter(torch.zeros(1))  # it wraps no module without one

    def on_fit_start(self) -> None:
        self._parameters.pop("weight_for_ddp", None)

    def _forget_run(self) -> None:
        self._data = self.epoch_state = self._fitted_data = None
        self.verdict_fits = {}

    @property
    def default_features(self) -> dict[str, Any]:
        if self.has_papers_features:
            return {"layers": "last", "passages": False}
        return {"by_sentence": self.alert is not None}

    def _start_afresh(self) -> None:
        given = self._datamodule.with_options(default_features=self.default_features)
        self._data = data = self._new_view(given, Placement.from_trainer(self.trainer))
        members = self.members if data.split.has_labels else 0  # a network learns from labels
        self.build(self.schema_for(data), data.training_seed, members)
        self.model.fit_statistics(data.bags("train"))
        for model in self.model:
            model.is_pretraining = self.has_pretraining

    def _goes_on(self) -> bool:
        """Whether this Trainer has already trained these weights on this data."""
        if (
            not (self.is_built and self.model.has_network and self.trainer.current_epoch)
            or self.has_loaded_weights
        ):
            return False
        return bool(vars(self).get("_fitted_by") == (id(self.trainer), self._data_identity()))

    def _data_identity(self) -> tuple[Any, ...]:
        data = self._datamodule
        return data.split.fingerprint, data.split.corpus.further_hashes, data.embedding.encoder

    def _take_training_data(self) -> None:
        self.model.provenance = leakage.after_training_on(self.data, self.model.provenance)

    def start_from(self, trained: "BagTask") -> None:
        """Take over the weights of a trained ``first_stage``. The next fit skips pretraining."""
        first = trained.model
        self.build(first.schema, first.seed)
        for network, trained_network in zip(self.networks, trained.networks, strict=True):
            (network.pretrained or network).load_state_dict(trained_network.state_dict())
        inherited = first.provenance.inherited | self.model.provenance.inherited
        self.model.provenance = replace(first.provenance, inherited=inherited)
        self.end_pretraining()
        self.has_loaded_weights = True

    # Training.

    @LightningModule.trainer.setter  # type: ignore[attr-defined,untyped-decorator]
    def trainer(self, trainer: Trainer | None) -> None:
        # Once it runs, a Trainer without max_epochs looks like one with 1,000.
        self.limits = Limits.from_trainer(trainer) if trainer else Limits()
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer  # what this returns would run after the user's callbacks
        others = (each for each in trainer.callbacks if not isinstance(each, Preparation))
        trainer.callbacks = [Preparation(), *others]
        return [callback() for callback in CALLBACKS]

    def teardown(self, stage: str) -> None:
        """Leave the Trainer as it was given."""
        trainer: Any = self.trainer
        ours = (Preparation, *CALLBACKS)
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, ours)]
        self.limits.apply(trainer)
        self._forget_run()

    @property
    def main_phase(self) -> Phase:
        stopping = (self.epochs, self.patience, self.monitor)
        return Phase("main", *stopping, self.max_grad_norm, self.batch_spec, self.warmup_epochs)

    @property
    def phase(self) -> Phase:
        if not self.model.first.is_pretraining:
            return self.main_phase
        if "_pretraining" not in vars(self):
            first = cast(BagTask, self.first_stage())
            self._pretraining = replace(first.main_phase, name="pretrain")
        return self._pretraining

    def end_pretraining(self) -> None:
        for model in self.model:
            model.is_pretraining = False
        for network in self.networks:
            network.end_pretraining()

    @property
    def phase_epoch(self) -> int:
        """How many epochs of the present phase have ended."""
        return epochs_ended(self.trainer) - self.progress.first_epoch

    @property
    def is_warming_up(self) -> bool:
        """A warm-up takes at most half of a short run."""
        warmup, planned = self.phase.warmup_epochs, self.limits.epochs_of(self.phase)
        warmup = min(warmup, planned // 2) if planned > 0 else warmup
        return self.searches_rate or self.phase_epoch < warmup

    @property
    def learning(self) -> list[TargetModel]:
        """The models of those targets whose patience is not yet spent."""
        each = zip(self.model, self.progress.best, strict=True)
        return [model for model, best in each if best.epochs_since < self.phase.patience]

    def adamw(self, module: nn.Module, learning_rate: float, **options: Any) -> torch.optim.AdamW:
        weights = [{"params": list(module.parameters())}]  # a user's policy may have none
        return torch.optim.AdamW(weights, learning_rate, weight_decay=self.weight_decay, **options)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0:  # a checkpoint holds no random state, so each epoch derives its own
            entropy = [self.model.seed, self.phase_epoch, self.global_rank]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    @property
    def _is_wrapped(self) -> bool:
        """As by DDP, which may have a single process."""
        return self.trainer.strategy.model is not self

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # Plain DDP waits for a gradient of every weight.
        if self._is_wrapped:
            loss = loss + 0 * sum(p.sum() for p in self.parameters() if p.requires_grad)
        super().manual_backward(loss, *args, **kwargs)

    def update(self, optimizer: int, loss: Tensor | None = None) -> None:
        """One manual update. Each must end before the next begins, for DDP and the fp16 scaler."""
        optimizers: Any = self.optimizers()
        stepped = optimizers if self.searches_rate else optimizers[optimizer]
        if stepped.param_groups[0]["params"]:
            if loss is not None:
                self.manual_backward(loss)
            stepped.step()
        (self if self._is_wrapped else stepped).zero_grad()
        if self.searches_rate:
            cast(Any, self.lr_schedulers()).step()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if most := self.phase.max_grad_norm:  # only here are fp16 gradients unscaled
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, most)

    def fit_blend(self) -> None:
        fit_blends_of(self.trainer, self)

    # Evaluating and predicting.

    def forward(self, batch: Batch) -> ModelOutput:
        return cast(ModelOutput, self.model(batch))

    def predictor(self) -> Predictor:
        """A copy of the trained model that predicts, explains, tests, saves and exports."""
        if not self.is_built:
            raise InputError("This model is not trained. Fit it, or give a checkpoint.")
        model, choice = copy.deepcopy(self.model).float(), self.model.schema.encoder
        by_name = FeatureOptions(choice, "fastest", cache_folder(None)) if choice else None
        embedding = by_name and (self.embedding or by_name)
        return Predictor(model, embedding, {"history": model.history})

    def predictions(
        self, outputs: Sequence[ModelOutput], neutral_band: float = 0.0, by_group: bool = False
    ) -> pd.DataFrame:
        """What ``Trainer.predict`` returns, as a table of the bags or of their groups."""
        return self.model.predictions(outputs, neutral_band, by_group)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            leakage.require_unseen(self.data, "val", self.model.provenance)

    def on_test_start(self) -> None:
        leakage.require_unseen(self.data, "test", self.model.provenance)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.epoch_log.evaluated.append((batch.source, self(batch)))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> ModelOutput:
        return cast(ModelOutput, self(batch))

    def on_validation_epoch_end(self) -> None:
        metrics = self.epoch_log.finish_evaluation(self, "val")
        self.epoch_log.validation = {} if self.trainer.sanity_checking else metrics

    def on_test_epoch_end(self) -> None:
        self.epoch_log.finish_evaluation(self, "test")

    def on_predict_epoch_end(self) -> None:
        # Batches come sorted by size, and each rank has read only its share.
        if results := self.trainer.predict_loop.predictions:
            results[:] = [ModelOutput.join(from_all_ranks(results, self.trainer.world_size))]

    # Saving and loading.

    def restore(self, described: dict[str, Any]) -> None:
        layers = Schema.from_stored(described["schema"]), described["members"]
        # Not needlessly: an optimizer may hold the present layers.
        if not self.is_built or layers != (self.model.schema, self.model.config.members):
            self.embedding = None
            self.build(layers[0], described["seed"], layers[1])
        self.model.restore(described)
        self._data = None

    def take_trained(self, state: dict[str, Tensor]) -> None:
        """Become the model of this state dict, as if it had been fitted here."""
        self.load_state_dict(state)
        self.has_loaded_weights = False

    def get_extra_state(self) -> Tensor:
        """With this in it, a state dict is the whole model, even for one that has no layers yet."""
        return as_tensor(self.model.describe() if self.is_built else None)

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: the layers had to be built before any of their weights came."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not prefix:
            migrations.upgrade_state(state_dict, self.options)
        if described := description_in(state_dict, prefix):
            self.restore(described)
            if not self._is_running:
                self.has_loaded_weights = True
            elif self.model.status != "training":  # as from the processes of a notebook's fit
                self.has_loaded_weights = False
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # ``WeightAveraging`` saves its own copy of this task, which knows nothing of the training.
        checkpoint["state_dict"][DESCRIPTION] = self.get_extra_state()
        progress = self.progress.stored() if "optimizer_states" in checkpoint else None
        checkpoint["lightning_mil"] = {
            "version": migrations.VERSIONS["model"],
            "progress": progress,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resumes = self._is_running and self.trainer.state.fn == "fit"
        migrations.upgrade_checkpoint(checkpoint, resumes)
        self.restore(description_in(checkpoint["state_dict"]))
        if progress := checkpoint["lightning_mil"]["progress"]:
            self.progress = Progress.from_stored(progress)
        if resumes:
            self._take_training_data()
            # Lightning loads the state dict next, which must not undo what the data has added.
            checkpoint["state_dict"][DESCRIPTION] = self.get_extra_state()
        elif self.model.status == "training" and self.blend_parts:
            warnings.warn(NO_BLEND_YET, ModelWarning, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_data": None,
            "_fitted_data": None,
            "verdict_fits": {},
            "embedding": None,
            "epoch_state": None,
            "epoch_log": EpochLog(),
        }

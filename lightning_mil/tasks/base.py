"""What every LightningModule here shares: building from the data, evaluation and logging."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, cast

import numpy as np
import torch
from pytorch_lightning import LightningModule
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, Problem
from lightning_mil.errors import InputError, require_known_format, require_positive
from lightning_mil.nn.losses import Objective
from lightning_mil.tasks.metrics import score_outputs, selection_score
from lightning_mil.tasks.readings import BatchResult, Reading, Readings, from_all_ranks

CHECKPOINT_VERSION = 1
WEIGHTS_FILE = "weights.safetensors"
BlendPart = Literal["words", "features", "calibration"]


class BagSource(Protocol):
    """What a task needs from its DataModule."""

    @property
    def problem(self) -> Problem: ...

    @property
    def class_names(self) -> list[str]: ...

    def bags(self, split: str) -> BagSet: ...


class BagTask(LightningModule):
    """Base class of the models.

    Args:
        learning_rate: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        epochs: The most epochs that ``fit`` trains for.
        patience: Epochs without a better validation result before ``fit`` stops.
        monitor: What chooses the epoch: the validation loss, or its score, which is the mean of
            macro-F1 and AUROC (for regression, R2).
        max_grad_norm: Clip gradients to this norm.
    """

    default_blend: ClassVar[tuple[BlendPart, ...]] = ()
    # What the DataModule should serve this task.
    needs_features = True
    balanced_sampling = False
    batch_size: int | None = None
    min_batches = 1

    def __init__(
        self,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        epochs: int = 100,
        patience: int = 10,
        monitor: Literal["score", "loss"] = "score",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="pooling", logger=False)
        require_positive(epochs=epochs, patience=patience, learning_rate=learning_rate)
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.epochs, self.patience, self.monitor = epochs, patience, monitor
        self.max_grad_norm = max_grad_norm
        self.is_built = False
        self._tracked: dict[str, list[Tensor]] = defaultdict(list)
        self._evaluated: list[tuple[Tensor, Tensor, Tensor]] = []

    # What a subclass provides.

    def build_layers(self) -> None:
        """Create the layers for ``self.problem``."""
        raise NotImplementedError

    def measure(self, train: BagSet) -> None:
        """Take statistics of the training bags, once the layers exist."""
        self.objective.fit(torch.from_numpy(train.targets))

    def forward(self, batch: Batch) -> Reading:
        """Read a batch as at test time."""
        raise NotImplementedError

    def resting_output(self) -> np.ndarray:
        """The part of every bag's output that no instance has caused."""
        return np.full(self.problem.n_outputs, float(self.objective.centre))

    def first_stage(self) -> "BagTask | None":
        """A task that must be trained first and then given to ``start_from``."""
        return None

    def start_from(self, trained: "BagTask") -> None:
        """Take over the weights that the first stage has."""
        self.build(trained.problem)
        self.load_state_dict(trained.state_dict(), strict=False)

    @property
    def first_epoch_to_keep(self) -> int:
        return 0

    # Building, saving and loading.

    @property
    def source(self) -> BagSource:
        source = getattr(self.trainer, "datamodule", None)
        if not hasattr(source, "problem"):
            raise InputError("Give the Trainer a lightning_mil DataModule as `datamodule`.")
        return source  # type: ignore[return-value]

    def build(self, problem: Problem) -> None:
        self.problem = problem
        self.objective = Objective(problem.n_classes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(problem.seed)
            self.build_layers()
        self.is_built = True

    def setup(self, stage: str) -> None:
        if not self.is_built:
            self.build(self.source.problem)
            self.measure(self.source.bags("train"))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lightning_mil"] = {"version": CHECKPOINT_VERSION, **asdict(self.problem)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        problem = dict(checkpoint["lightning_mil"])
        require_known_format("This checkpoint", problem.pop("version"), CHECKPOINT_VERSION)
        if not self.is_built:
            self.build(Problem(**problem))

    def save_weights(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / WEIGHTS_FILE)

    def load_weights(self, folder: Path, problem: Problem) -> None:
        self.build(problem)
        self.load_state_dict(load_file(folder / WEIGHTS_FILE))

    # Training.

    def adamw(
        self, module: torch.nn.Module, learning_rate: float, **options: Any
    ) -> torch.optim.AdamW:
        return torch.optim.AdamW(
            module.parameters(), learning_rate, weight_decay=self.weight_decay, **options
        )

    def on_train_epoch_start(self) -> None:
        # A checkpoint holds no random state, so each epoch derives its own.
        entropy = [self.problem.seed, self.current_epoch, self.global_rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def all_optimizers(self) -> list[Any]:
        return cast(list[Any], self.optimizers())

    def update(self, optimizer: Any, loss: Tensor) -> None:
        """One manual update. Each must end before the next begins, for DDP and the fp16 scaler."""
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.max_grad_norm:  # only here are fp16 gradients unscaled
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, self.max_grad_norm)

    def track(self, **values: Tensor) -> None:
        """Note values, to be logged as means when the epoch ends. This costs no device wait."""
        for name, value in values.items():
            self._tracked[name].append(value.detach().float().mean())

    def on_train_epoch_end(self) -> None:
        for name, values in self._tracked.items():
            self.log(f"train/{name}", torch.stack(values).mean(), sync_dist=True)
        self._tracked.clear()

    # Evaluation.

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluated.append((batch.bags.cpu(), self(batch).outputs.cpu(), batch.targets.cpu()))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> BatchResult:
        return BatchResult.of(batch, self(batch))

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, split: str) -> None:
        parts = from_all_ranks(self._evaluated, self.trainer.world_size)
        self._evaluated = []
        bags, outputs, targets = zip(*parts, strict=True)
        once = np.unique(torch.cat(bags).numpy(), return_index=True)[1]  # ranks repeat batches
        logits, truth = torch.cat(outputs, 1)[:, once], torch.cat(targets)[once]
        metrics = score_outputs(logits, truth, self.source.class_names)
        standard = self.objective.from_target_units(logits.to(self.device))
        metrics["loss"] = float(self.objective(standard, truth.to(self.device)))
        metrics["score"] = selection_score(metrics)
        # Every rank holds the same values, and the maximum leaves them exact.
        named = {f"{split}/{name}": value for name, value in metrics.items()}
        self.log_dict(named, sync_dist=True, reduce_fx="max")

    @torch.inference_mode()
    def read_all(self, bags: BagSet) -> Readings:
        """Read bags on this process alone, without a Trainer."""
        self.eval()
        batches = (self.fetch(bags, group) for group in bags.by_size())
        return Readings.assemble(bags, [self.predict_step(batch) for batch in batches])

    def fetch(self, bags: BagSet, chosen: np.ndarray) -> Batch:
        return bags.batch(chosen).to(self.device)

"""Fine-tuning a transformer through the selection."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_mil.bags import Batch, Problem, Selection
from lightning_mil.errors import InputError, require_positive
from lightning_mil.nn import sampling
from lightning_mil.nn.classifier import Classifier, Scaler, evaluating
from lightning_mil.tasks.base import WEIGHTS_FILE, BagTask, BlendPart
from lightning_mil.tasks.readings import Reading
from lightning_mil.tasks.reinforced import ReinforcedMIL
from lightning_mil.text.transformer import TokenPooling, TransformerEncoder

READER_FOLDER = "reader"
WARMUP_SHARE = 0.1
HEAD_RATE = 0.3  # of the first stage's, whose batches are larger
TEXTS_TO_MEASURE = 256
TEXTS_TO_REMEMBER = 100_000


class FineTunedMIL(ReinforcedMIL):
    """The policy selects by cached features, and a trainable transformer reads only those texts.

    ``fit`` first trains the policy and its cheap classifier as a ``ReinforcedMIL``.

    Args:
        encoder: The transformer to train. By default, the one that made the cached features.
        token_pooling: How that transformer's tokens are pooled.
        max_length: The most tokens that it reads of a text.
        frozen_layers: How many of its lowest layers stay fixed; -2 is all but the top two. By
            default, half of them.
        encoder_learning_rate: Its peak learning rate, which warms up and then falls to zero.
        encoder_batch_size: Bags in a batch.
        accumulate: Batches in an update.
        gradient_checkpointing: Recompute activations, to save memory.
        selection: Train on the policy's top texts or on samples from it. ``random`` ignores the
            policy, at test time too.
        update_policy: Go on training the policy, with rewards from the cheap classifier.
        instance_weight: With additive pooling, the weight of a second loss, in which each selected
            text's own score predicts the label of its bag.
        pretrain_epochs: The most epochs of the first stage.
    """

    default_blend: ClassVar[tuple[BlendPart, ...]] = ("calibration",)
    min_batches = 1

    def __init__(
        self,
        encoder: str | None = None,
        token_pooling: TokenPooling = "mean",
        max_length: int = 96,
        frozen_layers: int | None = None,
        encoder_learning_rate: float = 2e-4,
        encoder_batch_size: int = 8,
        accumulate: int = 1,
        gradient_checkpointing: bool = False,
        selection: Literal["top", "sampled", "random"] = "top",
        update_policy: bool = False,
        instance_weight: float = 1.0,
        pretrain_epochs: int = 20,
        bag_size: int = 10,
        epochs: int = 1,
        max_grad_norm: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(bag_size=bag_size, epochs=epochs, max_grad_norm=max_grad_norm, **kwargs)
        require_positive(accumulate=accumulate, encoder_batch_size=encoder_batch_size)
        self.encoder_name, self.token_pooling, self.max_length = encoder, token_pooling, max_length
        self.frozen_layers, self.gradient_checkpointing = frozen_layers, gradient_checkpointing
        self.encoder_learning_rate, self.batch_size = encoder_learning_rate, encoder_batch_size
        self.accumulate, self.pretrain_epochs = accumulate, pretrain_epochs
        self.selection, self.update_policy = selection, update_policy
        self.instance_weight = instance_weight
        self._reader_folder: Path | None = None
        self._reader_is_measured = False
        self._remembered: dict[int, Tensor] = {}

    # Stages and files.

    def first_stage(self) -> BagTask:
        names = inspect.signature(ReinforcedMIL).parameters.keys() & self.hparams.keys()
        settings = {name: self.hparams[name] for name in names} | self.classifier_settings()
        settings |= {"epochs": self.pretrain_epochs, "learning_rate": self.learning_rate}
        return ReinforcedMIL(**settings)

    def start_from(self, trained: BagTask) -> None:
        super().start_from(trained)
        if self.encoder_name in (None, self.problem.encoder):
            self.reader_scaler.load_state_dict(self.scaler.state_dict())
            self.reader_head.load_state_dict(self.classifier.state_dict())
            self._reader_is_measured = True

    def setup(self, stage: str) -> None:
        if not self.is_built and not self.trainer.ckpt_path and stage == "fit":
            raise InputError(
                "FineTunedMIL needs a trained policy. Use lightning_mil.fit, or train "
                "model.first_stage() and pass it to model.start_from()."
            )
        super().setup(stage)

    def build_layers(self) -> None:
        super().build_layers()
        name = self._reader_folder or self.encoder_name or self.problem.encoder
        if name is None:
            raise InputError("Fine-tuning needs texts, and a transformer in --model.encoder.")
        self.reader = TransformerEncoder(str(name), self.token_pooling)
        self.reader.prepare_training(
            self.max_length, self.frozen_layers, self.gradient_checkpointing
        )
        self.reader_scaler = Scaler(self.reader.n_features, unit_length=True)
        self.reader_head = self.new_classifier(self.reader.n_features)

    def save_weights(self, folder: Path) -> None:
        self.reader.save(folder / READER_FOLDER)
        state = {k: v for k, v in self.state_dict().items() if not k.startswith("reader.")}
        save_file(state, folder / WEIGHTS_FILE)

    def load_weights(self, folder: Path, problem: Problem) -> None:
        self._reader_folder = folder / READER_FOLDER
        self.build(problem)
        reader = self.reader.state_dict(prefix="reader.")
        self.load_state_dict(load_file(folder / WEIGHTS_FILE) | reader)

    # Training.

    @property
    def first_epoch_to_keep(self) -> int:
        return 0

    def configure_optimizers(self) -> Any:
        trained = [weight for weight in self.reader.parameters() if weight.requires_grad]
        reader = torch.optim.AdamW(
            [
                {"params": trained, "lr": self.encoder_learning_rate},
                {"params": self.reader_head.parameters(), "lr": self.learning_rate * HEAD_RATE},
            ],
            weight_decay=self.weight_decay,
        )
        return [*super().configure_optimizers(), reader]

    def on_train_start(self) -> None:
        if not self._reader_is_measured and not self.trainer.ckpt_path:
            train = self.source.bags("train")
            assert train.texts is not None
            rows = train.rows[:: -(-len(train.rows) // TEXTS_TO_MEASURE)]
            with torch.no_grad(), evaluating(self.reader):
                self.reader_scaler.fit(self._encode(train.texts.take(rows).to_pylist()))

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        self._remembered.clear()
        with torch.no_grad():
            selection = self.select(batch, self.scaler(batch.features))
        loss = self._reader_loss(batch, selection)
        self.track(loss=loss)
        self.manual_backward(loss / self.accumulate)
        n_batches = int(self.trainer.num_training_batches)
        if (batch_idx + 1) % self.accumulate and batch_idx + 1 < n_batches:
            return
        optimizer = self.all_optimizers()[-1]
        done = (self.current_epoch + (batch_idx + 0.5) / n_batches) / self._planned_epochs()
        peaks = (self.encoder_learning_rate, self.learning_rate * HEAD_RATE)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * max(min(done / WARMUP_SHARE, (1 - done) / (1 - WARMUP_SHARE)), 0)
        optimizer.step()
        optimizer.zero_grad()
        if self.update_policy:  # not between accumulated batches: it may change the fp16 scale
            self.alternate(batch, warming_up=False)

    def _reader_loss(self, batch: Batch, selection: Selection) -> Tensor:
        projected = self.reader_head.project(self._read(batch, selection))
        outputs = self.reader_head.combine(projected, selection.mask)
        loss: Tensor = self.objective(outputs, batch.targets)
        if self.instance_weight and self.reader_head.is_additive and self.problem.n_classes:
            # Most bags are right already and teach nothing more, but each of their texts can.
            real = selection.mask[0]
            targets = batch.targets[:, None].expand_as(real)[real]
            own_loss = self.objective(projected[0][real] / self.bag_size, targets)
            loss = loss + self.instance_weight * self.bag_size * own_loss
        return loss

    def _planned_epochs(self) -> int:
        planned = self.trainer.max_epochs or -1
        return planned if planned > 0 else self.epochs

    # Reading.

    @property
    def final_classifier(self) -> Classifier:
        return self.reader_head

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.selection == "random":
            noise = self.uniform(batch, 1, keyed=not self.training)
            return sampling.top(noise, batch.mask, self.bag_size)
        if self.selection == "sampled" and self.training:
            scores, noise = self.policy(features), self.uniform(batch, 1, keyed=False)
            return sampling.without_replacement(scores, batch.mask, self.bag_size, noise)
        return super().select(batch, features)

    def forward(self, batch: Batch) -> Reading:
        selection = self.select(batch, self.scaler(batch.features))
        projected = self.reader_head.project(self._read(batch, selection))
        return self.conclude(batch, selection, projected)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        reader = self.reader.state_dict(prefix="reader.")
        if not all(torch.equal(v.cpu(), state_dict.get(k, v).cpu()) for k, v in reader.items()):
            self._remembered.clear()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _read(self, batch: Batch, selection: Selection) -> Tensor:
        """The transformer's features of the selected texts, ``(1, bags, selected, features)``."""
        assert batch.texts is not None
        rows = selection.gather(batch.rows)[selection.mask]
        texts = batch.texts.take(rows.cpu().numpy()).to_pylist()
        if self.training or torch.is_autocast_enabled(self.device.type):
            encoded = self._encode(texts)
        else:
            encoded = self._recall(selection.gather(batch.keys)[selection.mask].tolist(), texts)
        features = encoded.new_zeros(*selection.mask.shape, encoded.shape[-1])
        features[selection.mask] = encoded
        return self.reader_scaler(features)  # type: ignore[no-any-return]

    def _recall(self, keys: list[int], texts: list[str]) -> Tensor:
        """Encode each text once: calibration and the tests of evidence reread the same ones."""
        if len(self._remembered) > TEXTS_TO_REMEMBER:
            self._remembered.clear()
        new = {k: text for k, text in zip(keys, texts, strict=True) if k not in self._remembered}
        if new:
            self._remembered.update(zip(new, self._encode(list(new.values())).cpu(), strict=True))
        return torch.stack([self._remembered[key] for key in keys]).to(self.device)

    def _encode(self, texts: Sequence[str]) -> Tensor:
        # On a GPU, padding costs less than many small batches do.
        pad_to = 8 if self.device.type == "cpu" else 64
        return self.reader.encode_tokens(self.reader.tokenize(texts)[0], pad_to)

"""Fine-tuning a transformer through the selection."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.blend.fitting import BlendPart, Network
from lightning_mil.errors import InputError, require_positive
from lightning_mil.nn import sampling
from lightning_mil.nn.classifier import Classifier, evaluating
from lightning_mil.nn.members import Classifiers
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import BagSource, Demand, TokenPooling
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.phases import Phase
from lightning_mil.tasks.reading import Reading
from lightning_mil.tasks.reinforced import ReinforcedMIL
from lightning_mil.text.transformer import TransformerEncoder, full_name

WARMUP_SHARE = 0.1
HEAD_RATE = 0.3  # of the first stage's, whose batches are larger
TEXTS_TO_MEASURE = 256
TEXTS_TO_REMEMBER = 100_000


class FineTunedMIL(ReinforcedMIL):
    """The policy selects by cached features, and a trainable transformer reads only those texts.

    A first phase trains the policy and its cheap classifier as a ``ReinforcedMIL`` would. With
    several members, that frozen model stays, and the validation bags weigh it against the new one.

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
        pretrain_epochs: The most epochs of the first phase.
    """

    takes_several = False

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
        self.encoder_name, self.token_pooling, self.max_length = (
            encoder and full_name(encoder),
            token_pooling,
            max_length,
        )
        self.frozen_layers, self.gradient_checkpointing = frozen_layers, gradient_checkpointing
        self.encoder_learning_rate = encoder_learning_rate
        self.demand = Demand(batch_size=encoder_batch_size)
        self.accumulate, self.pretrain_epochs = accumulate, pretrain_epochs
        self.selection, self.update_policy = selection, update_policy
        self.instance_weight = instance_weight
        self.reader_folder: str | None = None  # where a model folder keeps the trained one
        self._remembered: dict[int, Tensor] = {}

    def checked_blend(self, parts: Sequence[BlendPart]) -> list[BlendPart]:
        return super().checked_blend([part for part in parts if part != "reader"])  # it has its own

    # Phases.

    def first_stage(self) -> BagTask:
        names = inspect.signature(ReinforcedMIL).parameters.keys() & self.hparams.keys()
        settings = {name: self.hparams[name] for name in names} | self.classifier_settings()
        settings |= {"epochs": self.pretrain_epochs, "learning_rate": self.learning_rate}
        settings |= {"members": self.members, "blend": [], "alert": None}
        return ReinforcedMIL(**settings)

    @property
    def main_phase(self) -> Phase:
        return replace(super().main_phase, warmup_epochs=0)

    @property
    def _shares_encoder(self) -> bool:
        """Whether the transformer starts out giving the cached features."""
        choice = self.schema.encoder
        is_plain = choice and choice.is_transformer and choice.token_pooling and not choice.static
        return bool(is_plain and choice and self.encoder_name in (None, choice.name))

    def build_layers(self) -> None:
        super().build_layers()
        cached = (
            self.schema.encoder.name if self.schema.encoder and self.schema.has_embeddings else None
        )
        if (name := self.reader_folder or self.encoder_name or cached) is None:
            raise InputError("Fine-tuning needs texts, and a transformer in --model.encoder.")
        self.reader = TransformerEncoder(name, self.token_pooling)
        self.reader.prepare_training(
            self.max_length, self.frozen_layers, self.gradient_checkpointing
        )
        self.reader_scaler = Scaler(self.reader.n_features, unit_length=True)
        self.reader_head = self.new_classifier(self.reader.n_features)
        self.inherited |= self.reader.seen
        self.reader_folder, self._remembered = None, {}

    def end_pretraining(self) -> None:
        super().end_pretraining()
        if self._shares_encoder:
            self.reader_scaler.load_state_dict(self.scaler.state_dict())
            self.reader_head.load_state_dict(self.classifier.first.state_dict())

    @property
    def skims(self) -> bool:
        return bool(self.schema.encoder and self.schema.encoder.static)

    @property
    def is_cross_fitted(self) -> bool:
        """The transformer has learned from every training bag."""
        return self.phase_name == "pretrain" and super().is_cross_fitted

    @contextmanager
    def _in_phase(self, name: str) -> Iterator[None]:
        before, self.phase_name = self.phase_name, name
        try:
            yield
        finally:
            self.phase_name = before

    def fit_blend(self, source: BagSource) -> None:
        self._has_tuned = self.phase_name == "main"
        has_rival = self.members > 1 and self.blend_parts and self.selection != "random"
        is_fair = not (source.seen_by_encoder | self.inherited).among(source.served("train"))
        with self._in_phase("pretrain" if has_rival and is_fair else self.phase_name):
            super().fit_blend(source)

    def cross_fitted(self, train: BagSet, val: BagSet) -> Network:
        def read_tuned(bags: BagSet) -> np.ndarray:
            with self._in_phase("main"):
                return self.network_outputs(bags)

        return (
            super()
            .cross_fitted(train, val)
            ._replace(read_tuned=read_tuned if self._has_tuned else None)
        )

    # Training.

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

    def _measure_reader(self, train: BagSet) -> None:
        assert train.texts is not None
        rows = train.rows[:: -(-len(train.rows) // TEXTS_TO_MEASURE)]
        with torch.no_grad(), evaluating(self.reader):
            self.reader_scaler.fit(self._encode(train.texts.take(rows).to_pylist()))

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        if self.phase_name == "pretrain":
            return super().training_step(batch, batch_idx)
        if not self._shares_encoder and self.phase_epoch == batch_idx == 0:
            self._measure_reader(batch.source)
        self._remembered.clear()
        with torch.no_grad():
            selection = self.select(batch, self.standardise(batch))
        loss = self._reader_loss(batch, selection)
        self.track(loss=loss)
        self.manual_backward(loss / self.accumulate)
        n_batches = int(self.trainer.num_training_batches)
        if (batch_idx + 1) % self.accumulate and batch_idx + 1 < n_batches:
            return
        optimizer = self.all_optimizers()[-1]
        done = (self.phase_epoch + (batch_idx + 0.5) / n_batches) / self._planned_epochs()
        peaks = (self.encoder_learning_rate, self.learning_rate * HEAD_RATE)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * max(min(done / WARMUP_SHARE, (1 - done) / (1 - WARMUP_SHARE)), 0)
        self.update(optimizer)
        if self.update_policy:  # not between accumulated batches: it may change the fp16 scale
            self.alternate(batch, warming_up=False)

    def _reader_loss(self, batch: Batch, selection: Selection) -> Tensor:
        projected = self.reader_head.project(self._read(batch, selection))
        outputs = self.reader_head.combine(projected, selection.mask)
        loss: Tensor = self.objective(outputs, batch.targets)
        if self.instance_weight and self.reader_head.is_additive and self.target.labels:
            # Most bags are right already and teach nothing more, but each of their texts can.
            real = selection.mask[0]
            targets = batch.targets[:, None].expand_as(real)[real]
            own_loss = self.objective(projected[0][real] / self.bag_size, targets)
            loss = loss + self.instance_weight * self.bag_size * own_loss
        return loss

    def _planned_epochs(self) -> int:
        planned = self.planned_epochs(self.main_phase)
        return planned if planned > 0 else self.epochs

    # Reading.

    @property
    def final_classifier(self) -> Classifier | Classifiers:
        return self.classifier if self.phase_name == "pretrain" else self.reader_head

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.phase_name == "pretrain":
            return super().select(batch, features)
        if self.selection == "random":
            noise = self.uniform(batch, 1, keyed=not self.training)
            return sampling.top(noise, batch.mask, self.bag_size)
        if self.selection == "sampled" and self.training:
            scores, noise = self.policy(features), self.uniform(batch, 1, keyed=False)
            return sampling.without_replacement(scores, batch.mask, self.bag_size, noise)
        return super().select(batch, features)

    def read(self, batch: Batch) -> Reading:
        if self.phase_name == "pretrain":
            return super().read(batch)
        selection = self.select(batch, self.standardise(batch))
        projected = self.reader_head.project(self._read(batch, selection))
        tuned = self.conclude(batch, selection, projected)
        if not self.blend.networks:
            return tuned
        with self._in_phase("pretrain"):
            frozen = super().read(batch)
        scores = None if tuned.scores is None else self._weighed(tuned.scores, frozen.scores)
        return tuned._replace(outputs=self._weighed(tuned.outputs, frozen.outputs), scores=scores)

    def resting_output(self) -> np.ndarray:
        tuned = super().resting_output()
        if not self.blend.networks:
            return tuned
        with self._in_phase("pretrain"):
            frozen = super().resting_output()
        return self._weighed(torch.from_numpy(tuned), torch.from_numpy(frozen)).numpy()

    def _weighed(self, tuned: Tensor, frozen: Any) -> Tensor:
        weights = {name: torch.from_numpy(own) for name, own in self.blend.networks.items()}
        return tuned @ weights["tuned"] + frozen @ weights["frozen"]  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        reader = self.reader.state_dict(prefix="reader.") if self._remembered else {}
        if not all(
            torch.equal(v.cpu(), state_dict.get(k, v).to("cpu", v.dtype)) for k, v in reader.items()
        ):
            self._remembered.clear()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _read(self, batch: Batch, selection: Selection) -> Tensor:
        """The transformer's features of the selected texts, ``(1, bags, selected, features)``."""
        texts = batch.texts(selection.gather(batch.rows)[selection.mask])
        is_rounded = torch.is_autocast_enabled(self.device.type) or self.dtype != torch.float32
        if self.training or is_rounded:
            encoded = self._encode(texts)
        else:
            encoded = self._recall(selection.gather(batch.keys)[selection.mask].tolist(), texts)
        features = encoded.new_zeros(*selection.mask.shape, encoded.shape[-1])
        features[selection.mask] = encoded
        return self.reader_scaler(features).to(self.dtype)  # type: ignore[no-any-return]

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

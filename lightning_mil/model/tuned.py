"""A trainable transformer that reads only what a cheap policy selects."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.errors import InputError
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.model.mil import MILNetwork
from lightning_mil.model.network import Options
from lightning_mil.nn import sampling
from lightning_mil.nn.classifier import Classifier, evaluating
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import Layers, Schema
from lightning_mil.targets import Target
from lightning_mil.text.encoders.pretrained import full_name
from lightning_mil.text.encoders.transformer import TransformerEncoder

TunedSelection = Literal["top", "sampled", "random"]
TEXTS_TO_MEASURE = 256
TEXTS_TO_CACHE = 100_000
# The frozen classifier is so sure of the training bags that they would give next to no gradient.
SHRINKAGE_OF_HEAD = 0.3


class TunedNetwork(MILNetwork):
    """``frozen`` selects by cached features. The scaler and classifier read the transformer's."""

    classifier: Classifier
    encodes_selection = True

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        frozen = EnsembleNetwork(options, schema, target, seed)
        cached = schema.encoder if schema.has_embeddings else None
        if not (
            name := full_name(options["encoder"]) if options["encoder"] else cached and cached.name
        ):
            raise InputError("Fine-tuning needs texts, and a transformer in --model.encoder.")
        # The lower half alone would leave out the layers that are trained.
        layers: Layers = "several" if cached and cached.layers == "several" else "last"
        transformer = TransformerEncoder(name, options["token_pooling"], layers=layers)
        transformer.prepare_training(
            options["max_length"], options["frozen_layers"], options["gradient_checkpointing"]
        )
        classifier = frozen.architecture.classifier(transformer.n_features, target)
        scaler = Scaler(transformer.n_features, unit_length=True)
        super().__init__(target, frozen.architecture, scaler, classifier, seed)
        self.frozen, self.transformer, self.trained_on = frozen, transformer, transformer.trained_on
        self.selection: TunedSelection = options["selection"]
        # Whether the transformer is the one that made the cached features.
        self.starts_from_cached = cached is not None and bool(
            (cached.name, cached.layers) == (name, layers)
            and cached.token_pooling
            and not cached.static
        )
        self._cached: dict[int, Tensor] = {}

    @property
    def input_scaler(self) -> Scaler:
        return self.frozen.scaler

    @property
    def pretrained(self) -> EnsembleNetwork:
        return self.frozen

    @property
    def frozen_rival(self) -> EnsembleNetwork | None:
        return None if self.selection == "random" else self.frozen

    def fit_statistics(self, train: BagSet, truth: np.ndarray) -> None:
        self.objective.fit(torch.from_numpy(truth))
        self.frozen.fit_statistics(train, truth)

    def end_pretraining(self) -> None:
        self.objective.load_state_dict(self.frozen.objective.state_dict())
        if self.starts_from_cached:
            self.scaler.load_state_dict(self.frozen.scaler.state_dict())
            self.classifier.load_state_dict(self.frozen.classifier.first.state_dict())
            if self.target.labels:
                self.classifier.last_layer.weight.data *= SHRINKAGE_OF_HEAD

    @torch.no_grad()
    def fit_scaler(self, train: BagSet) -> None:
        train = train.in_passages
        assert train.texts is not None
        rows = train.rows[:: -(-len(train.rows) // TEXTS_TO_MEASURE)]
        with evaluating(self.transformer):
            self.scaler.fit(self._encode(train.texts.take(rows).to_pylist()))

    def select(self, batch: Batch, features: Tensor) -> Selection:
        if self.selection == "random":
            noise = self.noise(batch, 1, keyed=not self.training)
            return sampling.top(noise, batch.mask, self.bag_size)
        if self.selection == "sampled" and self.training:
            scores = self.frozen.policy(features, batch.mask)
            noise = sampling.uniform(batch.mask, 1)
            return sampling.without_replacement(scores, batch.mask, self.bag_size, noise)
        return self.frozen.select(batch, features)

    def project(self, batch: Batch, features: Tensor, selection: Selection) -> Tensor:
        texts = batch.texts(selection.gather(batch.rows)[selection.mask])
        is_rounded = torch.is_autocast_enabled(self.device.type) or features.dtype != torch.float32
        if self.training or is_rounded:
            self._cached.clear()  # the weights may be about to change
            encoded = self._encode(texts)
        else:
            encoded = self._encode_once(selection.gather(batch.keys)[selection.mask], texts)
        padded = encoded.new_zeros(*selection.mask.shape, encoded.shape[-1])
        padded[selection.mask] = encoded
        return self.classifier.project(self.in_own_dtype(self.scaler(padded)))

    def read_alone(self, texts: Sequence[str]) -> Tensor:
        """``(texts, outputs)``: each as a bag of its own, without dropout."""
        with evaluating(self):
            features = self.in_own_dtype(self.scaler(self._encode(texts)))[:, None]
            mask = torch.ones(len(texts), 1, dtype=torch.bool, device=self.device)
            return self.classifier(features, mask)  # type: ignore[no-any-return]

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._cached.clear()
        super()._load_from_state_dict(*arguments)

    def _encode_once(self, keys: Tensor, texts: list[str]) -> Tensor:
        """Calibration and the tests of evidence read the same texts many times."""
        if len(self._cached) > TEXTS_TO_CACHE:
            self._cached.clear()
        new = {
            k: text for k, text in zip(keys.tolist(), texts, strict=True) if k not in self._cached
        }
        if new:
            self._cached.update(zip(new, self._encode(list(new.values())).cpu(), strict=True))
        return torch.stack([self._cached[key] for key in keys.tolist()]).to(self.device)

    def _encode(self, texts: Sequence[str]) -> Tensor:
        # On a GPU, padding costs less than many small batches do.
        pad_to = 8 if self.device.type == "cpu" else 64
        return self.transformer.encode_tokens(self.transformer.tokenize(texts)[0], pad_to)

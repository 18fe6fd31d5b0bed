"""The whole model, in plain torch."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import pandas as pd
import torch
from torch import nn

from lightning_mil.bags import BagSet, Batch
from lightning_mil.errors import InputError, suggest
from lightning_mil.model.network import Network
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.predictions import predictions_table
from lightning_mil.model.target_model import TargetModel
from lightning_mil.nn.classifier import evaluating
from lightning_mil.schema import Provenance, Schema
from lightning_mil.targets import Targets


class BagModel(nn.Module):
    """A ``TargetModel`` for each target. ``interval`` is the coverage of a number's interval."""

    def __init__(
        self, schema: Schema, models: Iterable[TargetModel], seed: int, interval: float | None
    ) -> None:
        super().__init__()
        self.schema, self.targets, self.seed, self.interval = schema, schema.targets, seed, interval
        self.target_models = nn.ModuleList(models)
        inherited = reduce(operator.or_, (model.network.trained_on for model in self))
        self.provenance = Provenance(inherited=inherited)

    def __iter__(self) -> Iterator[TargetModel]:
        return cast(Iterator[TargetModel], iter(self.target_models))

    @property
    def first(self) -> TargetModel:
        return next(iter(self))

    @property
    def only(self) -> TargetModel:
        """For what takes one target."""
        return self.of(self.targets.only.name).first

    def of(self, target: str) -> "BagModel":
        """The model of one of its targets, which shares its weights."""
        if target not in (names := self.targets.names):
            raise InputError(f"The model has no target {target!r}. {suggest(target, names)}")
        own = list(self)[names.index(target)]
        schema = replace(self.schema, targets=Targets([own.target]))
        model = BagModel(schema, [own], self.seed, self.interval)
        model.provenance, model.training = self.provenance, self.training
        return model

    def fit_statistics(self, train: BagSet) -> None:
        for model, (_, truth) in zip(self, self.targets.truths(train.targets), strict=True):
            model.network.fit_statistics(train, truth)

    def describe(self) -> dict[str, Any]:
        """All besides the weights and the blends, as JSON."""
        own = {"schema": self.schema.stored(), "seed": self.seed}
        return own | self.provenance.stored() | {"is_pretraining": self.first.is_pretraining}

    def restore(self, described: dict[str, Any]) -> None:
        """Of a model with the same layers."""
        self.adopt(Schema.of(described["schema"]))
        self.seed, self.provenance = described["seed"], Provenance.of(described)
        for model in self:
            model.is_pretraining = described["is_pretraining"]
            for network in (each for each in model.modules() if isinstance(each, Network)):
                network.seed = self.seed

    def adopt(self, schema: Schema) -> None:
        """Take a schema that differs from its own only in names."""
        shapes = [(s.n_features, [t.n_outputs for t in s.targets]) for s in (schema, self.schema)]
        if shapes[0] != shapes[1]:
            raise InputError("This data has other features or classes than the model.")
        self.schema, self.targets = schema, schema.targets
        for model, target in zip(self, schema.targets, strict=True):
            model.target = target

    def forward(self, batch: Batch) -> ModelOutput:
        bags = batch.source.subset(batch.chosen)
        return ModelOutput.beside([model.blended(bags, model.active(batch)) for model in self])

    @torch.no_grad()
    def read(self, bags: BagSet) -> ModelOutput:
        """Read bags on this process alone, without a Trainer."""
        batches = (self.first.network.fetch(bags, some) for some in bags.by_size())
        with evaluating(self):
            by_batch = [[model.active(batch) for model in self] for batch in batches]
        each = zip(self, zip(*by_batch, strict=True), strict=True)
        return ModelOutput.beside([own.blended(bags, ModelOutput.join(of)) for own, of in each])

    def by_target(
        self, bags: BagSet, output: ModelOutput
    ) -> Iterator[tuple[TargetModel, BagSet, ModelOutput]]:
        """Each target's model, the bags that have its label, and its output on those."""
        for place, (model, own) in enumerate(zip(self, self.targets.labelled(bags), strict=True)):
            if len(own.bags):
                yield model, own.bags, output.of_target(self.targets, place).subset(own.places)

    def predictions(
        self, outputs: Sequence[ModelOutput], neutral_band: float = 0.0, by_group: bool = False
    ) -> pd.DataFrame:
        """A table of the bags, or of their groups."""
        output = ModelOutput.join(outputs)
        margins = [model.margin(self.interval, output.is_controlled) for model in self]
        shifts = [model.decision_shift(output.is_controlled) for model in self]
        return predictions_table(self.targets, output, margins, shifts, neutral_band, by_group)

"""The whole model, in plain torch."""

import copy
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lightning_mil.bags import BagSet, Batch, TrainingHashes
from lightning_mil.errors import InputError, suggest
from lightning_mil.model.config import ModelConfig
from lightning_mil.model.network import Network
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.predictions import predictions_table
from lightning_mil.model.target_model import NO_ALARM, TargetModel
from lightning_mil.nn.classifier import evaluating
from lightning_mil.schema import Provenance, Schema
from lightning_mil.storable import DESCRIPTION, as_tensor, description_in
from lightning_mil.store import migrations
from lightning_mil.targets import Targets

Status = Literal["training", "finished", "out of time"]


class BagModel(nn.Module):
    """A ``TargetModel`` for each target. Each one's layers start from the seed."""

    def __init__(self, config: ModelConfig, schema: Schema, seed: int) -> None:
        super().__init__()
        self.config, self.schema, self.targets, self.seed = config, schema, schema.targets, seed
        self.target_models = nn.ModuleList()
        for target in schema.targets:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self.target_models.append(TargetModel(config, schema, target, seed))
        inherited = (model.network.trained_on for model in self if model.network)
        self.provenance = Provenance(inherited=reduce(operator.or_, inherited, TrainingHashes()))
        self.status: Status = "training"
        self.history: dict[str, list[dict[str, float]]] = {}  # each phase's metrics by epoch

    @property
    def has_network(self) -> bool:
        return self.config.members > 0

    @property
    def interval(self) -> float | None:
        """The coverage of a predicted number's interval."""
        return self.config.options.get("interval")

    def __iter__(self) -> Iterator[TargetModel]:
        return cast(Iterator[TargetModel], iter(self.target_models))

    @property
    def first(self) -> TargetModel:
        return next(iter(self))

    @property
    def only(self) -> TargetModel:
        """For what takes one target."""
        return self.for_target(self.targets.only.name).first

    @property
    def harms(self) -> dict[str, TargetModel]:
        """The models of those targets that have an alarm, by name."""
        if harms := {model.target.name: model for model in self if model.blend.alarm}:
            return harms
        raise InputError(NO_ALARM)

    def for_target(self, target: str) -> "BagModel":
        """The model of one of its targets, which shares its weights."""
        if target not in (names := self.targets.names):
            raise InputError(f"The model has no target {target!r}. {suggest(target, names)}")
        model, chosen = copy.copy(self), list(self)[names.index(target)]
        model._modules = {"target_models": nn.ModuleList([chosen])}
        model.targets = Targets([chosen.target])
        model.schema = replace(self.schema, targets=model.targets)
        return model

    def fit_statistics(self, train: BagSet) -> None:
        for model, (_, truth) in zip(self, self.targets.truths(train.targets), strict=True):
            model.fit_statistics(train, truth)

    def describe(self) -> dict[str, Any]:
        """All besides the weights and the blends, as JSON."""
        training = {"seed": self.seed, "status": self.status, "history": self.history}
        layers = self.config.stored() | {"is_pretraining": self.first.is_pretraining}
        stored = {"version": migrations.VERSIONS["model"], "schema": self.schema.stored()}
        return stored | training | layers | self.provenance.stored()

    def whole_state(self) -> dict[str, Tensor]:
        """Its task's state dict."""
        return self.state_dict(prefix="model.") | {DESCRIPTION: as_tensor(self.describe())}

    def load_whole_state(self, state: dict[str, Tensor]) -> None:
        self.restore(description_in(state))
        self.load_state_dict(
            {k.removeprefix("model."): v for k, v in state.items() if k != DESCRIPTION}
        )

    def restore(self, described: dict[str, Any]) -> None:
        """Of a model with the same layers."""
        self.adopt(Schema.from_stored(described["schema"]))
        self.seed, self.provenance = described["seed"], Provenance.from_stored(described)
        self.status, self.history = described["status"], described["history"]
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
        return ModelOutput.beside([model(batch) for model in self])

    @torch.no_grad()
    def read(self, bags: BagSet) -> ModelOutput:
        """Read bags on this process alone, without a Trainer."""
        networks = [model.active for model in self if model.active]
        if len(networks) < 2:
            return ModelOutput.beside([model.read(bags) for model in self])
        batches = (networks[0].fetch(bags, some) for some in bags.by_size())  # one gather for all
        with evaluating(self):
            by_batch = [[network(batch) for network in networks] for batch in batches]
        joined = map(ModelOutput.join, zip(*by_batch, strict=True))
        return ModelOutput.beside([m.blended(bags, o) for m, o in zip(self, joined, strict=True)])

    def by_target(
        self, bags: BagSet, output: ModelOutput
    ) -> Iterator[tuple[TargetModel, BagSet, ModelOutput]]:
        """Each target's model, the bags that have its label, and its output on those."""
        for place, (model, labelled) in enumerate(
            zip(self, self.targets.labelled(bags), strict=True)
        ):
            if len(labelled.bags):
                yield (
                    model,
                    labelled.bags,
                    output.of_target(self.targets, place).subset(labelled.places),
                )

    def parts(self) -> pd.DataFrame:
        """Each part's weight in its target's mix, and its own score on held-out bags."""
        tables = []
        for model in self:
            names, merits = (
                ["network"] * self.has_network + [*model.blend.parts],
                model.blend.merits,
            )
            weights = merits.get("weights", 1.0 if len(names) == 1 else np.nan)
            columns = {"target": model.target.name, "part": names, "weight": weights}
            columns |= {
                "metric": model.target.ranking_metric,
                "score": merits.get("scores", np.nan),
            }
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def predictions(
        self, outputs: Sequence[ModelOutput], neutral_band: float = 0.0, by_group: bool = False
    ) -> pd.DataFrame:
        """A table of the bags, or of their groups."""
        output = ModelOutput.join(outputs)
        margins = [model.margin(self.interval, output.is_controlled) for model in self]
        shifts = [model.decision_shift(output.is_controlled) for model in self]
        return predictions_table(self.targets, output, margins, shifts, neutral_band, by_group)

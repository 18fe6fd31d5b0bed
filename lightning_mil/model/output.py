"""What a model makes of bags."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, offsets_of, take_ranges
from lightning_mil.targets import Targets

OF_DRAWS = ("outputs", "language")


class ModelOutput(NamedTuple):
    """Of a batch or of a whole table. Values of instances are flat, bag after bag.

    A network's instances are passages. Those of the whole model are the user's texts.

    A sampled selector makes several draws, and the details describe the first. The outputs of
    several targets lie side by side, and ``selected`` then has a column for each.
    """

    bags: Tensor  # (bags,): positions among the bags that were served
    outputs: Tensor  # (draws, bags, outputs): logits, or values for regression
    selected: Tensor  # (instances,)
    representations: Tensor  # (bags, width)
    scores: Tensor | None  # (instances, outputs), where the network alone gives exact ones
    ids: np.ndarray  # (bags,): as in the user's table
    sizes: np.ndarray  # (bags,): how many instances each has
    people: np.ndarray | None  # (bags,): the user's groups
    language: Tensor | None = None  # the outputs without the covariates, where those were used

    @property
    def of_language(self) -> Tensor:
        return self.outputs if self.language is None else self.language

    @property
    def is_controlled(self) -> bool:
        return self.language is not None

    @classmethod
    def from_padded(
        cls,
        batch: Batch,
        outputs: Tensor,
        selected: Tensor,
        representations: Tensor,
        scores: Tensor | None = None,
    ) -> "ModelOutput":
        """From tensors that are padded like the batch."""
        return cls(
            torch.from_numpy(batch.chosen),
            outputs.cpu().double(),
            selected[batch.mask].cpu(),
            representations.float().cpu(),
            None if scores is None else scores[batch.mask].cpu().double(),
            batch.source.ids[batch.chosen],
            batch.source.n_passages[batch.chosen],
            None if batch.source.people is None else batch.source.people[batch.chosen],
        )

    @classmethod
    def without_network(cls, bags: BagSet, selected: np.ndarray) -> "ModelOutput":
        """It has no outputs until a blend gives it those of its parts."""
        nothing = torch.zeros(len(bags), 0, dtype=torch.float64)
        of_bags = (bags.ids, bags.sizes, bags.people)
        return cls(
            torch.arange(len(bags)),
            nothing[None],
            torch.from_numpy(selected),
            nothing,
            None,
            *of_bags,
        )

    @classmethod
    def join(cls, parts: Sequence["ModelOutput"]) -> "ModelOutput":
        """Put batches in order. A bag that was read twice, as on two ranks, counts once."""
        fields: list[Any] = []
        for name, values in zip(cls._fields, zip(*parts, strict=True), strict=True):
            if isinstance(values[0], Tensor):
                fields.append(torch.cat(values, int(name in OF_DRAWS)))
            else:
                fields.append(None if values[0] is None else np.concatenate(values))
        whole = cls(*fields)
        return whole.subset(np.unique(whole.bags.numpy(), return_index=True)[1])

    @classmethod
    def beside(cls, parts: Sequence["ModelOutput"]) -> "ModelOutput":
        """The outputs of several targets, as one."""
        if len(parts) == 1:
            return parts[0]
        is_controlled = parts[0].language is not None
        return parts[0]._replace(
            outputs=torch.cat([part.outputs for part in parts], -1),
            selected=torch.stack([part.selected for part in parts], -1),
            representations=torch.cat([part.representations for part in parts], -1),
            scores=None,
            language=torch.cat([part.of_language for part in parts], -1) if is_controlled else None,
        )

    def by_text(self, bags: BagSet) -> "ModelOutput":
        """Of a network's output on these bags. A text is selected if any of its passages is."""
        if bags.passages is None:
            return self
        selected = torch.from_numpy(bags.by_text(self.selected.numpy()))
        return self._replace(selected=selected, scores=None, sizes=bags.sizes)

    def of_target(self, targets: Targets, place: int) -> "ModelOutput":
        columns = targets.outputs_of(place)
        return self._replace(
            outputs=self.outputs[..., columns],
            selected=self.selected.view(len(self.selected), -1)[:, place],
            language=None if self.language is None else self.language[..., columns],
        )

    def subset(self, bags: np.ndarray) -> "ModelOutput":
        instances = take_ranges(offsets_of(self.sizes), bags)[0]
        places: dict[str, Any] = dict.fromkeys(OF_DRAWS, (slice(None), bags))
        places |= {"selected": instances, "scores": instances}
        present = {name: value for name, value in self._asdict().items() if value is not None}
        return self._replace(**{name: present[name][places.get(name, bags)] for name in present})

"""The members of several targets, stacked so that they share each matrix product."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.nn import Samples
from lightning_mil.nn.classifier import evaluating
from lightning_mil.nn.losses import Objective
from lightning_mil.nn.members import Classifiers, Policies
from lightning_mil.targets import Targets


class StackedMembers(NamedTuple):
    """Those whose outputs have one shape. They lie along the first axis of each tensor."""

    policies: Policies
    classifiers: Classifiers
    objective: Objective
    weights: Tensor  # (members, bags): 0 for a member's own fold, and for a bag without its label
    columns: Tensor  # (members,): the place of each one's target
    centres: Tensor
    spreads: Tensor
    n_targets: int

    @property
    def size(self) -> int:
        return len(self.weights)

    def targets(self, batch: Batch) -> Tensor:
        """``(members, bags)``: class numbers, or standardised values."""
        truth = batch.targets.view(len(batch.chosen), -1)[:, self.columns]
        return self.objective.typed((truth - self.centres) / self.spreads).T

    def classifier_loss(self, batch: Batch, selected: Tensor, mask: Tensor) -> Tensor:
        """Each member's, on its own selection: ``(members, bags, selected, features)``."""
        outputs = self.classifiers.read_each(selected, mask)
        log_likelihood = self.objective.log_likelihood(outputs, self.targets(batch))
        return -(self.weights[:, batch.chosen] * log_likelihood).mean()

    def evaluate(self, batch: Batch, features: Tensor, drawn: Selection) -> Samples:
        """Without dropout. In ``drawn``, each member's copy of a bag is a bag."""
        classifiers, targets = self.classifiers, self.targets(batch).flatten()
        with nullcontext() if classifiers.is_linear else evaluating(classifiers):
            projected = drawn.gather(classifiers.project_each(features).flatten(0, 1))
            by_member = (
                part.unflatten(1, (self.size, -1)).transpose(0, 1)
                for part in (projected, drawn.mask)
            )
            outputs = classifiers.combine_each(*by_member).transpose(0, 1).flatten(1, 2)
        log_likelihood = self.objective.log_likelihood(outputs, targets)
        return Samples(log_likelihood, outputs, targets, *drawn, features)


def stack_members(
    networks: Sequence[EnsembleNetwork], learning: Collection[EnsembleNetwork], train: BagSet
) -> list[StackedMembers]:
    """Of the ``learning`` networks. ``networks`` has one for each target."""
    by_shape: dict[int, list[tuple[EnsembleNetwork, int, Tensor]]] = defaultdict(list)
    labelled = Targets(network.target for network in networks).labelled(train)
    for column, (network, (places, bags)) in enumerate(zip(networks, labelled, strict=True)):
        if network in learning:
            weights = torch.zeros(
                len(network.policy), len(train), dtype=torch.float32, device=network.device
            )
            weights[:, places] = network.member_weights(bags) * (len(train) / len(bags))
            by_shape[network.target.n_outputs].append((network, column, weights))
    return [_stacked(*zip(*alike, strict=True)) for alike in by_shape.values()]


def _stacked(
    networks: Sequence[EnsembleNetwork], columns: Sequence[int], weights: Sequence[Tensor]
) -> StackedMembers:
    first, n_members = networks[0], len(weights[0])
    return StackedMembers(
        Policies(policy for network in networks for policy in network.policy),
        Classifiers(classifier for network in networks for classifier in network.classifier),
        first.target.objective().to(first.device),
        torch.cat([*weights]),
        torch.tensor(columns, device=first.device).repeat_interleave(n_members),
        torch.stack([each.objective.centre for each in networks]).repeat_interleave(n_members),
        torch.stack([each.objective.spread for each in networks]).repeat_interleave(n_members),
        len(networks),
    )

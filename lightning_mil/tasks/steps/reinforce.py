"""REINFORCE with a reward for each bag: the training step of the default model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.errors import InputError
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.neutral.swaps import Swaps
from lightning_mil.nn import LogLikelihood, sampling
from lightning_mil.nn.losses import reinforce_loss
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.steps.stacked_members import StackedMembers, stack_members
from lightning_mil.verdicts.ranking_loss import RankingLoss

CLASSIFIERS, POLICIES = 0, 1  # the places of their optimizers
# In a bag that is LONG_BAG times its size, a random selection seldom holds a telling text, and
# nothing is learned. Training then starts with larger selections, which shrink each epoch.
LONG_BAG, FIRST_SHARE, SHRINKING, MOST_DRAWN = 25, 0.4, 0.7, 400


class Reinforce:
    """The steps of one epoch. ``networks`` has one for each of the task's targets."""

    def __init__(
        self, task: BagTask, networks: list[EnsembleNetwork], train: BagSet, policy_epochs: int
    ) -> None:
        """``policy_epochs`` have passed since the warm-up."""
        first, options = networks[0], task.options
        learning = [
            network
            for network, model in zip(networks, task.model, strict=True)
            if model in task.learning
        ]
        self.task, self.standardise = task, first.standardise
        self.stacks = stack_members(networks, learning or networks, train)
        fit = task.verdict_fits.get(task.model.first.target.name) if len(networks) == 1 else None
        self.verdicts = RankingLoss.from_fit(fit, train, first) if fit else None
        self.n_samples, self.feature_dropout = options["n_samples"], options["feature_dropout"]
        self.reward = (task.components["reward"] or LogLikelihood()).unbuilt_copy().to(first.device)
        self.size = _selection_size(first.bag_size, train.n_passages, policy_epochs)
        self.damper = StepDamper(learning or networks, train.swaps) if train.swaps else None

    def step(self, batch: Batch, warming_up: bool) -> Tensor:
        """One policy update, then one classifier update on a selection that the policy drew."""
        features = self.standardise(batch)
        if warming_up:
            noises = (sampling.uniform(batch.mask, members.size) for members in self.stacks)
            selections = [sampling.top(noise, batch.mask, self.size) for noise in noises]
        else:
            drawn = [self.policy_loss(members, batch, features) for members in self.stacks]
            losses, selections = map(list, zip(*drawn, strict=True))
            self.task.update(POLICIES, self._summed(losses) + self._verdict_loss(POLICIES))
        losses = []
        for members, selection in zip(self.stacks, selections, strict=True):
            selected = self._dropout(selection.gather(features))
            losses.append(members.classifier_loss(batch, selected, selection.mask))
            self.task.epoch_log.update(loss=losses[-1])
        self.task.update(
            CLASSIFIERS, loss := self._summed(losses) + self._verdict_loss(CLASSIFIERS)
        )
        if self.damper:
            self.damper.after_step()
        return loss.detach()

    def policy_loss(
        self, members: StackedMembers, batch: Batch, features: Tensor
    ) -> tuple[Tensor, Selection]:
        """REINFORCE's loss, and the first selection that each member drew for it."""
        # To the sampler, each member's copy of a bag is just another bag.
        scores = members.policies.each(features, batch.mask).flatten(0, 1)
        mask = batch.mask.repeat(members.size, 1)
        with torch.no_grad():
            noise = sampling.uniform(mask, self.n_samples)
            drawn = sampling.without_replacement(scores, mask, self.size, noise)
            rewards = self._checked(self.reward(members.evaluate(batch, features, drawn)), drawn)
            self.task.epoch_log.update(reward=rewards, entropy=sampling.entropy(scores, mask))
        log_probabilities = sampling.log_probability(scores, mask, drawn)
        loss = reinforce_loss(
            log_probabilities, rewards * members.weights[:, batch.chosen].flatten()
        )
        return loss, Selection(*(part[0].unflatten(0, (members.size, -1)) for part in drawn))

    def _checked(self, rewards: Tensor, drawn: Selection) -> Tensor:
        if rewards.shape != (shape := drawn.mask.shape[:2]):
            raise InputError(
                f"{type(self.reward).__name__} must give one reward for each draw and bag: the "
                f"shape {tuple(shape)}, not {tuple(rewards.shape)}."
            )
        return rewards

    def _summed(self, losses: list[Tensor]) -> Tensor:
        """The sum over targets, so that each has the gradient of a run of its own."""
        each = zip(losses, self.stacks, strict=True)
        return torch.stack([loss * members.n_targets for loss, members in each]).sum()

    def _dropout(self, features: Tensor) -> Tensor:
        if not self.feature_dropout:
            return features
        kept = torch.rand_like(features[:1]) >= self.feature_dropout  # members share the draw
        return features * (kept / (1 - self.feature_dropout)).to(features.dtype)  # type: ignore[no-any-return]

    def _verdict_loss(self, optimizer: int) -> Tensor | float:
        if self.verdicts is None:
            return 0.0
        (members,), sample = self.stacks, self.verdicts.sample()
        features = sample.features.to(self.task.dtype)[None]
        if optimizer == POLICIES:
            scores = members.policies.each(features, torch.ones_like(sample.is_sought)[None])
        elif members.classifiers.is_additive:
            scores = members.classifiers.instance_logits(self._dropout(features), sample.label)
        else:
            return 0.0
        return sample.loss(scores[:, 0], members.weights)


class StepDamper:
    """Undoes most of each step that would let a layer see a swap of neutral terms."""

    def __init__(self, networks: list[EnsembleNetwork], swaps: Swaps) -> None:
        device = networks[0].device
        inputs = networks[0].scaler(swaps.features.to(device)).cpu().numpy()
        self.damping = torch.from_numpy(swaps.damping(inputs)).to(device, torch.float32)
        layers = (layer for network in networks for layer in network.modules())
        linear = (layer for layer in layers if isinstance(layer, nn.Linear))
        self.weights: list[Tensor] = [
            each.weight for each in linear if each.in_features == inputs.shape[1]
        ]
        self.weights.append(self.damping.T[:0])  # a user's own parts may have no such layer
        self.before = torch.cat(self.weights).detach()

    @torch.no_grad()
    def after_step(self) -> None:
        with torch.autocast(self.damping.device.type, enabled=False):
            stepped = torch.cat(self.weights)
            undone = (stepped - self.before).float() @ self.damping @ self.damping.T
        self.before = stepped - undone.to(stepped.dtype)
        each = zip(self.weights, self.before.split([*map(len, self.weights)]), strict=True)
        for weight, values in each:
            weight.copy_(values)


def optimizers_for(task: BagTask, networks: list[EnsembleNetwork]) -> list[Any]:
    # Members are many tiny tensors. A gradient scaler cannot clip for a fused optimizer.
    is_plain = task.trainer.precision == "32-true" and task.device.type != "mps"
    speed = {"fused": True} if is_plain else {"foreach": True}
    policy_rate = task.options["policy_learning_rate"]
    optimizers = [
        task.adamw(
            nn.ModuleList(each.classifier for each in networks), task.learning_rate, **speed
        ),
        task.adamw(nn.ModuleList(each.policy for each in networks), policy_rate, **speed),
    ]
    return optimizers[:POLICIES] if task.searches_rate else optimizers


def _selection_size(bag_size: int, sizes: np.ndarray, policy_epochs: int) -> int:
    if (typical_size := np.median(sizes)) <= LONG_BAG * bag_size:
        return bag_size
    shrunk = FIRST_SHARE * typical_size * SHRINKING ** max(policy_epochs, 0)
    return int(max(min(shrunk, MOST_DRAWN), bag_size))

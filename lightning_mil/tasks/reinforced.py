"""The recommended model: REINFORCE with a reward for each bag."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.blend.fitting import BlendPart, Network
from lightning_mil.errors import InputError, require_positive
from lightning_mil.nn import Additive, Pooling, sampling
from lightning_mil.nn.classifier import Policy, evaluating
from lightning_mil.nn.losses import Objective, reinforce_loss
from lightning_mil.nn.members import Classifiers, Policies
from lightning_mil.schema import Demand
from lightning_mil.tasks.mil import MILTask
from lightning_mil.tasks.phases import Phase
from lightning_mil.tasks.verdicts import Verdicts

WIDTH_BEFORE_POOLING = 64
# From a bag that is NEEDLE times its size, a random selection seldom holds a telling text, and
# nothing is learned. Training then starts with larger ones, which shrink each epoch.
NEEDLE, FIRST_SHARE, SHRINKING, MOST_DRAWN = 25, 0.4, 0.7, 400


class Team(NamedTuple):
    """The members of all targets whose outputs have one shape. They share each matrix product."""

    policies: Policies
    classifiers: Classifiers
    objective: Objective
    weights: Tensor  # (members, bags): 0 for a member's own fold, and for a bag without its label
    columns: Tensor  # (members,): the place of each one's target
    centres: Tensor
    spreads: Tensor

    def weights_of(self, batch: Batch) -> Tensor:
        return self.weights[:, batch.chosen]

    def log_likelihood(self, outputs: Tensor, batch: Batch) -> Tensor:
        """``(..., members, bags, outputs)`` to ``(..., members, bags)``."""
        targets = batch.targets.view(len(batch.chosen), -1)[:, self.columns]
        standard = self.objective.typed((targets - self.centres) / self.spreads)
        return self.objective.log_likelihood(outputs, standard.T)


class ReinforcedMIL(MILTask):
    """A policy selects ``bag_size`` instances, and a MIL classifier reads them.

    Each batch makes one policy step and one classifier step. The policy draws several selections
    from each bag, and a selection's reward is the classifier's log-likelihood of the true label.
    At test time the highest scores are selected.

    Several members, each a policy and a classifier, train side by side and answer together. Each
    leaves out one fold of the training bags, so the blend can learn from all of those bags. Each
    target has members of its own, which leave out the bags without its label too.

    Args:
        n_samples: Selections drawn from each bag for a policy step.
        warmup_epochs: First epochs, in which the classifier alone learns, from random selections.
        policy_sizes: Widths of the policy's hidden layers. Without them it is linear.
        policy_learning_rate: The policy's learning rate.
        feature_dropout: Share of the features that is dropped in training.
        bottleneck: Width of a layer before the pooling; 0 for none. By default, none for additive
            pooling and 64 for the others: the maximum of raw features, for one, says little.
        members: How many members; by default 5. A single one trains on all the training bags, and
            the blend must then learn from the validation bags.
        alert: Also learn to alert early on a stream. A dict of the ``--alert`` options.
    """

    default_blend: ClassVar[tuple[BlendPart, ...]] = (
        "words",
        "characters",
        "features",
        "calibration",
    )
    default_members = 5
    takes_several = True
    demand = Demand(min_batches=24)  # a small corpus still gets enough steps
    classifier: Classifiers

    def __init__(
        self,
        n_samples: int = 8,
        warmup_epochs: int = 2,
        policy_sizes: list[int] | None = None,
        policy_learning_rate: float = 2e-3,
        feature_dropout: float = 0.5,
        bottleneck: int | None = None,
        decoder: bool = False,
        hidden_size: int = 0,
        dropout: float = 0.0,
        learning_rate: float = 3e-3,
        epochs: int = 20,
        patience: int = 5,
        members: int | None = None,
        alert: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            bottleneck=bottleneck or 0,
            decoder=decoder,
            hidden_size=hidden_size,
            dropout=dropout,
            learning_rate=learning_rate,
            epochs=epochs,
            patience=patience,
            **kwargs,
        )
        require_positive(members=members)
        if n_samples < 2:
            raise InputError("n_samples must be at least 2: the others are each one's baseline.")
        if bottleneck is None and not isinstance(self._pooling[0], Additive):
            self.bottleneck = WIDTH_BEFORE_POOLING
        self.automatic_optimization, self.alert = False, alert
        self.n_samples, self.warmup_epochs = n_samples, warmup_epochs
        self.drawn_size = self.bag_size  # of a selection in training
        self.policy_sizes, self.policy_learning_rate = policy_sizes or [], policy_learning_rate
        self.feature_dropout, self.members = feature_dropout, members or self.default_members

    def default_pooling(self) -> Pooling:
        return Additive()

    @property
    def main_phase(self) -> Phase:
        return replace(super().main_phase, warmup_epochs=self.warmup_epochs)

    def new_classifiers(self) -> Classifiers:
        return Classifiers(self.new_classifier(self.schema.n_features) for _ in range(self.members))

    def build_layers(self) -> None:
        super().build_layers()
        sizes = (self.schema.n_features, self.policy_sizes)
        self.policy = Policies(Policy(*sizes) for _ in range(self.members))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"members": len(self.per_target[0].policy)}

    def untrained_copy(self, **changes: Any) -> Self:
        model = super().untrained_copy(**changes)
        model.members = self.members
        return model

    def restore(self, described: dict[str, Any], rebuild: bool = False) -> None:
        self.members = described.get("members", 1)
        is_other = self.is_built and len(self.per_target[0].policy) != self.members
        super().restore(described, rebuild or is_other)

    def configure_optimizers(self) -> Any:
        policies = nn.ModuleList(model.policy for model in self.per_target)
        # Members are many tiny tensors. A gradient scaler cannot clip for a fused optimizer.
        is_plain = self._trainer and self.trainer.precision == "32-true"
        speed = {"fused": True} if is_plain and self.device.type != "mps" else {"foreach": True}
        return [
            self.adamw(self.classifiers, self.learning_rate, **speed),
            self.adamw(policies, self.policy_learning_rate, **speed),
        ]

    def select(self, batch: Batch, features: Tensor) -> Selection:
        return sampling.top(self.policy(features), batch.mask, self.bag_size)

    # Cross-fitting.

    def folds_of(self, train: BagSet) -> np.ndarray:
        """The member that leaves each training bag out."""
        return train.folds(self.target.strata(train.targets), len(self.policy), self.seed)

    def member_weights(self, train: BagSet) -> Tensor:
        """``(members, bags)``: 0 for a member's own fold. Each balances its classes alone."""
        folds, weights = self.folds_of(train), np.zeros((len(self.policy), len(train)))
        for member, own in enumerate(weights):
            kept = (folds != member) | (folds == member).all()
            own[kept] = self.target.balance(train.targets[kept])
        return torch.from_numpy(weights).float().to(self.device)

    def teams_for(self, train: BagSet) -> list[Team]:
        """Of the targets that are still learning."""
        alike: dict[int, list[tuple[Any, int, Tensor, int]]] = defaultdict(list)
        learning = self.learning or self.per_target
        for column, (places, bags) in enumerate(self.targets.known(train)):
            if (model := self.per_target[column]) in learning:
                weights = torch.zeros(self.members, len(train), device=self.device)
                weights[:, places] = model.member_weights(bags) * (len(train) / len(bags))
                alike[model.target.n_outputs] += [
                    (model, n, own, column) for n, own in enumerate(weights)
                ]
        return [
            Team(
                Policies(model.policy[n] for model, n, *_ in members),
                Classifiers(model.classifier[n] for model, n, *_ in members),
                members[0][0].target.objective().to(self.device),
                torch.stack([own for *_, own, _ in members]),
                torch.tensor([column for *_, column in members], device=self.device),
                torch.stack([model.objective.centre for model, *_ in members]),
                torch.stack([model.objective.spread for model, *_ in members]),
            )
            for members in alike.values()
        ]

    def on_train_start(self) -> None:
        self.on_train_epoch_start()  # which a fit that resumes within an epoch skips

    def on_train_epoch_start(self) -> None:
        self.teams = self.teams_for(train := self.source.served("train"))
        self.drawn_size, usual = self.bag_size, np.median(train.sizes)
        if usual > NEEDLE * self.bag_size:
            shrunk = (
                FIRST_SHARE * usual * SHRINKING ** max(self.phase_epoch - self.warmup_epochs, 0)
            )
            self.drawn_size = int(max(min(shrunk, MOST_DRAWN), self.bag_size))
        self.verdicts = Verdicts.of(train, self.per_target[0].scaler, self.device)

    def on_train_end(self) -> None:
        self.teams, self.verdicts = [], None

    @property
    def is_cross_fitted(self) -> bool:
        return self.members > 1

    def cross_fitted(self, train: BagSet, val: BagSet) -> Network:
        if (folds := self.folds_of(train)).max() == 0:
            return super().cross_fitted(train, val)
        # A member's own leaning would pass for noise. Validation shows it, without its labels.
        usual = self._read_apart(val).mean(1)
        leaning = usual - self.read_all(val, blended=False).outputs[0].mean(0).numpy()

        def read_unseen(bags: BagSet, origins: np.ndarray) -> np.ndarray:
            outputs = self._read_apart(bags)[folds[origins], np.arange(len(bags))]
            return np.asarray(outputs - leaning[folds[origins]])

        return Network(
            self.network_outputs,
            read_unseen,
            lambda bags, origins: self._select_apart(bags, folds[origins]),
        )

    @torch.no_grad()
    def _select_apart(self, bags: BagSet, members: np.ndarray) -> np.ndarray:
        """Which instances are selected, in each bag by its own one of the members."""
        selected = np.zeros(len(bags.rows), dtype=bool)
        for chosen in bags.by_size():
            features = self.standardise(batch := self.fetch(bags, chosen))
            scores = self.policy.each(features)[members[chosen], np.arange(len(chosen))]
            positions, real = (
                part[0].cpu().numpy() for part in sampling.top(scores, batch.mask, self.bag_size)
            )
            selected[(bags.offsets[chosen, None] + positions)[real]] = True
        return selected

    @torch.no_grad()
    def _read_apart(self, bags: BagSet) -> np.ndarray:
        """``(members, bags, outputs)``, each member reading its own selection."""
        outputs = np.zeros((len(self.policy), len(bags), self.target.n_outputs))
        with evaluating(self):
            for chosen in bags.by_size():
                features = self.standardise(batch := self.fetch(bags, chosen))
                selection = sampling.top(self.policy.each(features), batch.mask, self.bag_size)
                read = self.classifier.read_each(selection.gather(features), selection.mask)
                outputs[:, chosen] = self.objective.to_target_units(read).cpu().numpy()
        return outputs

    # Training.

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        self.alternate(batch, self.is_warming_up)

    def alternate(self, batch: Batch, warming_up: bool) -> None:
        """One policy step, then one classifier step. Below, members lie along the first axis."""
        classifier_optimizer, policy_optimizer, *_ = self.all_optimizers()
        features, teams = self.standardise(batch), self.teams
        if warming_up:
            noises = (self.uniform(batch, len(team.weights), keyed=False) for team in teams)
            selections = [sampling.top(noise, batch.mask, self.drawn_size) for noise in noises]
        else:
            drawn = [self.policy_loss(team, batch, features) for team in teams]
            loss = self._total([loss for loss, _ in drawn], teams)
            self.update(policy_optimizer, loss + self._verdict_loss(of_policy=True))
            selections = [selection for _, selection in drawn]
        losses = []
        for team, selection in zip(teams, selections, strict=True):
            selected = self._dropped(selection.gather(features))
            outputs = team.classifiers.read_each(selected, selection.mask)
            losses.append(-(team.weights_of(batch) * team.log_likelihood(outputs, batch)).mean())
            self.track(loss=losses[-1])
        self.update(classifier_optimizer, self._total(losses, teams) + self._verdict_loss(False))

    def policy_loss(self, team: Team, batch: Batch, features: Tensor) -> tuple[Tensor, Selection]:
        """REINFORCE's loss, and one of the selections that each member drew for it."""
        # To the sampler, each member's copy of a bag is just another bag.
        scores = team.policies.each(features).flatten(0, 1)
        mask = batch.mask.repeat(len(team.weights), 1)
        with torch.no_grad():
            noise = self.uniform(batch.changed(mask=mask), self.n_samples, keyed=False)
            drawn = sampling.without_replacement(scores, mask, self.drawn_size, noise)
            rewards = self.rewards(team, batch, features, drawn)
            self.track(reward=rewards, entropy=sampling.entropy(scores, mask))
        log_probabilities = sampling.log_probability(scores, mask, drawn)
        first = Selection(*(part[0].unflatten(0, (len(team.weights), -1)) for part in drawn))
        return reinforce_loss(log_probabilities, rewards * team.weights_of(batch).flatten()), first

    def rewards(self, team: Team, batch: Batch, features: Tensor, drawn: Selection) -> Tensor:
        """The log-likelihood of each bag's target under each selection, without dropout."""
        classifiers = team.classifiers
        with nullcontext() if classifiers.is_linear else evaluating(classifiers):
            projected = drawn.gather(classifiers.project_each(features).flatten(0, 1))
            by_member = (
                part.unflatten(1, (len(team.weights), -1)).transpose(0, 1)
                for part in (projected, drawn.mask)
            )
            outputs = classifiers.combine_each(*by_member)
        return team.log_likelihood(outputs.transpose(0, 1), batch).flatten(1)

    def _verdict_loss(self, of_policy: bool) -> Tensor | float:
        if self.verdicts is None:
            return 0.0
        (team,), sample = self.teams, self.verdicts.sample()
        features = sample.features.to(self.dtype)[None]
        if of_policy:
            return sample.ranking_loss(team.policies.each(features)[:, 0], team.weights)
        if not team.classifiers.is_additive:
            return 0.0
        return sample.ranking_loss(
            team.classifiers.leanings(self._dropped(features), sample.label)[:, 0], team.weights
        )

    def _total(self, losses: list[Tensor], teams: list[Team]) -> Tensor:
        """The sum over targets, so that each has the gradient of a run of its own."""
        n_targets = (len(team.weights) // self.members for team in teams)
        return torch.stack([loss * n for loss, n in zip(losses, n_targets, strict=True)]).sum()

    def _dropped(self, features: Tensor) -> Tensor:
        if not self.feature_dropout:
            return features
        kept = torch.rand_like(features[:1]) >= self.feature_dropout  # members share the draw
        return features * (kept / (1 - self.feature_dropout)).to(features.dtype)

"""Algorithm 1 of RL-MIL, as published."""

from contextlib import nullcontext
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import ExponentialLR

from lightning_mil.bags import Batch, Selection, offsets_of, take_ranges
from lightning_mil.cluster.ranks import from_all_ranks
from lightning_mil.errors import InputError
from lightning_mil.model.mil import Architecture
from lightning_mil.model.paper import PaperNetwork, Sampler
from lightning_mil.nn import Attention, Policy, Pooling, sampling
from lightning_mil.nn.classifier import evaluating
from lightning_mil.nn.losses import normalise_rewards, paper_policy_loss
from lightning_mil.options import check_options
from lightning_mil.schema import BatchSpec
from lightning_mil.tasks.base import BagTask
from lightning_mil.tasks.steps import supervised as classifiers
from lightning_mil.tasks.steps.supervised import CLASSIFIER_OPTIONS
from lightning_mil.tasks.supervised import SupervisedMIL

CLASSIFIER, POLICY, PRETRAINING = 0, 1, 2  # the places of their optimizers
INSTANCES_PER_BACKWARD = 4096


class Actions(NamedTuple):
    """All that is kept of the selections until the epoch's policy update. One row a selection."""

    bags: Tensor
    positions: Tensor  # padded to ``bag_size``
    mask: Tensor
    rewards: Tensor


class Episode(NamedTuple):
    """What one epoch keeps."""

    validation: list[tuple[Tensor, Tensor, np.ndarray]]  # selected features, their mask, the truth
    actions: list[Actions]


class PaperRLMIL(BagTask):
    __doc__ = f"""RL-MIL (Ziabari et al., 2024): the policy's reward is the validation macro-F1.

    A first phase trains the core classifier as a ``SupervisedMIL`` would, at ``learning_rate``.

    Args:
        sampler: How instances are selected from their probabilities.
        core: Whether the classifier is pretrained as MIL or as Ensemble-MIL.
        policy_input: Whether the policy sees the features or the autoencoder's output.
        epsilon: The chance that a batch's selections are random.
        beta: Weight of the sum of the probabilities (equation 4).
        policy_learning_rate: The policy's learning rate.
        classifier_learning_rate: The classifier's learning rate while the policy learns.
        policy_batch_size: Bags in a batch while the policy learns.
        pretrain_epochs: The most epochs of pretraining.
        policy: Your own class that scores the instances, in place of the paper's network.
        {CLASSIFIER_OPTIONS}
    """

    network_type = PaperNetwork
    has_pretraining = has_papers_features = True

    def __init__(
        self,
        sampler: Sampler = "without_replacement",
        core: Literal["mil", "ensemble"] = "mil",
        policy_input: Literal["features", "autoencoder"] = "features",
        epsilon: float = 0.1,
        beta: float = 0.01,
        policy_learning_rate: float = 1e-3,
        classifier_learning_rate: float = 1e-6,
        policy_batch_size: int = 128,
        pretrain_epochs: int = 50,
        epochs: int = 50,
        patience: int = 100,
        policy: Policy | None = None,
        bag_size: int = 20,
        pooling: Pooling | None = None,
        bottleneck: int = 256,
        decoder: bool = True,
        hidden_size: int = 128,
        dropout: float = 0.5,
        average_probabilities: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(epochs=epochs, patience=patience, **kwargs)
        self.keep_components(pooling=pooling or Attention(), policy=policy)
        check_options(PaperRLMIL, locals() | self.components)
        if epsilon > 1:
            raise InputError(f"epsilon is a chance, so it must be from 0 to 1, not {epsilon}.")
        self.automatic_optimization, self.epsilon, self.beta = False, epsilon, beta
        self.batch_spec = BatchSpec(batch_size=policy_batch_size, balanced=True)

    def first_stage(self) -> SupervisedMIL:
        is_ensemble = self.options["core"] == "ensemble"
        return SupervisedMIL(
            selection="random" if is_ensemble else "fixed",
            scheduler="exponential" if is_ensemble else "plateau",
            patience=100 if is_ensemble else 10,
            epochs=self.options["pretrain_epochs"],
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            monitor=self.monitor,
            max_grad_norm=self.max_grad_norm,
            **vars(Architecture.from_options(self.options | self.components))
            | {"average_probabilities": is_ensemble and self.options["average_probabilities"]},
        )

    def ignored_options(self) -> dict[str, str]:
        reasons = {} if self.options["bottleneck"] else {"policy_input": "there is no autoencoder"}
        if self.options["sampler"] == "static":
            reasons["average_probabilities"] = classifiers.ONE_SELECTION
        return reasons

    def configure_optimizers(self) -> Any:
        optimizers = [
            self.adamw(self.network.classifier, self.options["classifier_learning_rate"]),
            self.adamw(self.network.policy, self.options["policy_learning_rate"]),
        ]
        schedulers = [ExponentialLR(each, classifiers.DECAY_PER_EPOCH) for each in optimizers]
        pretraining = classifiers.supervised_optimizer(self, self.first_stage().scheduler)
        if self.searches_rate:
            return pretraining[0]
        return [*optimizers, pretraining[0]], [*schedulers, pretraining[1]]

    def on_train_epoch_end(self) -> None:
        if self.phase.name == "pretrain" and not self.searches_rate:
            scheduler = cast(list[Any], self.lr_schedulers())[PRETRAINING]
            classifiers.step_schedule(scheduler, self.history.get("pretrain", []))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.phase.name == "pretrain":
            self.update(PRETRAINING, loss := classifiers.supervised_loss(self, batch))
            return loss.detach()
        network = self.network
        if batch_idx == 0 or self.epoch_state is None:  # a fit may resume within an epoch
            self.epoch_state = Episode(self._select_validation(), [])  # lines 4 and 5
        features = network.standardise(batch)
        with torch.no_grad():  # lines 7 and 8
            if torch.rand(()) < self.epsilon:
                selection = sampling.top(
                    sampling.uniform(batch.mask, 1), batch.mask, network.bag_size
                )
            else:
                selection = network.select(batch, features)
        loss = network.loss(features, selection, batch.targets, weighted=False)
        self.epoch_log.update(loss=loss)
        self.update(CLASSIFIER, loss)
        self._remember(batch, selection, self._reward())  # lines 10 and 11
        # Here and not at the epoch's end, which is outside autocast and after validation.
        if batch_idx + 1 == self.trainer.num_training_batches:
            if list(network.policy.parameters()):  # a user's policy may be fixed
                self._update_policy()  # lines 12 to 14
            for scheduler in cast(list[Any], self.lr_schedulers())[:PRETRAINING]:
                scheduler.step()
        return torch.detach(loss)

    @torch.no_grad()
    def _select_validation(self) -> list[tuple[Tensor, Tensor, np.ndarray]]:
        network, bags, selected = self.network, self.data.bags("val"), []
        for group in bags.by_size():
            features = network.standardise(batch := network.fetch(bags, group))
            selection = network.select(batch, features)
            selected.append((selection.gather(features), selection.mask, bags.targets[group]))
        return selected

    @torch.no_grad()
    def _reward(self) -> Tensor:
        network, validation = self.network, self.epoch_state.validation
        with evaluating(network.classifier):
            outputs = [network.classifier(features, mask)[0] for features, mask, _ in validation]
        truth = np.concatenate([truth for *_, truth in validation])
        values = network.objective.to_target_units(torch.cat(outputs)).cpu().numpy()
        values = values + network.decision_shift
        score = network.target.measure(network.target.headline, values[None], truth)
        reward = torch.tensor(score, dtype=torch.float32, device=self.device)
        self.epoch_log.update(reward=reward)
        return reward

    def _remember(self, batch: Batch, selection: Selection, reward: Tensor) -> None:
        padding = (0, self.network.bag_size - selection.mask.shape[-1])
        positions, mask = F.pad(selection.positions[0], padding), F.pad(selection.mask[0], padding)
        self.epoch_state.actions.append(
            Actions(
                torch.from_numpy(batch.chosen), positions * mask, mask, reward.expand(len(mask))
            )
        )

    def _update_policy(self) -> None:
        actions = Actions(*map(torch.cat, zip(*self.epoch_state.actions, strict=True)))
        rewards = torch.cat(from_all_ranks([actions.rewards.cpu()], self.trainer.world_size))
        advantages = normalise_rewards(actions.rewards, rewards)
        # Balanced sampling draws many bags more than once. The policy reads each of them once.
        drawn = actions.bags.numpy()
        distinct, counts = np.unique(drawn, return_counts=True)
        by_bag, offsets = drawn.argsort(kind="stable"), offsets_of(counts)
        bags = self.data.bags("train").subset(distinct)
        groups = list(bags.by_size(INSTANCES_PER_BACKWARD))
        unsynced = getattr(self.trainer.strategy, "block_backward_sync", nullcontext)
        for group in groups:  # one graph at a time: gradients add up, and memory does not
            batch = self.network.fetch(bags, group)
            rows = by_bag[take_ranges(offsets, group)[0]]
            places = np.arange(len(group)).repeat(counts[group])
            logits = self.network.policy_logits(self.network.standardise(batch), batch.mask)[places]
            mask = batch.mask[places]
            selection = Selection(actions.positions[None, rows], actions.mask[None, rows])
            loss = paper_policy_loss(logits, mask, selection, advantages[rows], self.beta)
            # Ranks have unlike numbers of groups, so only the last may wait for the others.
            with nullcontext() if group is groups[-1] else unsynced():
                # A mean and not a sum, which would overflow fp16. Adam ignores the difference.
                self.manual_backward(loss / len(rewards))
            self.epoch_log.update(entropy=sampling.entropy(F.logsigmoid(logits), mask))
        self.update(POLICY)

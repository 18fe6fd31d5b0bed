"""The default network: several members, each a policy and a classifier, that answer together."""

import numpy as np
import torch
from torch import Tensor

from lightning_mil.bags import BagSet, Batch, Selection
from lightning_mil.blend.part import OutOfFold
from lightning_mil.model.mil import Architecture, MILNetwork
from lightning_mil.model.network import Options
from lightning_mil.nn import Additive, MLPPolicy, sampling
from lightning_mil.nn.classifier import evaluating
from lightning_mil.nn.members import Classifiers, Policies
from lightning_mil.nn.scaling import Scaler
from lightning_mil.schema import Schema
from lightning_mil.targets import Target

WIDTH_BEFORE_POOLING = 64


def bottleneck_of(options: Options) -> int:
    """By default additive pooling has none. The maximum of raw features, for one, says little."""
    by_default = 0 if isinstance(options["pooling"], Additive) else WIDTH_BEFORE_POOLING
    return by_default if options["bottleneck"] is None else int(options["bottleneck"])


class EnsembleNetwork(MILNetwork):
    """The members' mean policy score selects. Member ``m`` leaves out fold ``m`` in training."""

    classifier: Classifiers

    def __init__(self, options: Options, schema: Schema, target: Target, seed: int) -> None:
        architecture = Architecture.from_options(options | {"bottleneck": bottleneck_of(options)})
        width, n_members = schema.n_features, options["members"]
        classifiers = Classifiers(architecture.classifier(width, target) for _ in range(n_members))
        scaler = Scaler(width, schema.has_embeddings)
        super().__init__(target, architecture, scaler, classifiers, seed)
        policy = options["policy"] or MLPPolicy(options["policy_sizes"])
        self.policy = Policies.built(policy, width, n_members)

    def select(self, batch: Batch, features: Tensor) -> Selection:
        return sampling.top(self.policy(features, batch.mask), batch.mask, self.bag_size)

    def folds_of(self, train: BagSet) -> np.ndarray:
        """The member that leaves each training bag out."""
        return train.folds(self.target.strata(train.targets), len(self.policy), self.seed)

    def member_weights(self, train: BagSet) -> Tensor:
        """``(members, bags)``: 0 for a member's own fold. Each balances its classes alone."""
        folds, weights = self.folds_of(train), np.zeros((len(self.policy), len(train)))
        for member, of_member in enumerate(weights):
            kept = (folds != member) | (folds == member).all()
            of_member[kept] = self.target.balance(train.targets[kept])
        return torch.from_numpy(weights).float().to(self.device)

    def out_of_fold(self, train: BagSet, val: BagSet) -> OutOfFold | None:
        if (folds := self.folds_of(train)).max() == 0:
            return None
        # Each member's own bias would pass for noise. Validation shows it, without its labels.
        biases = self._outputs_of_each(val).mean(1) - self.outputs(val).mean(0)

        def outputs(bags: BagSet, origins: np.ndarray) -> np.ndarray:
            held_out = self._outputs_of_each(bags)[folds[origins], np.arange(len(bags))]
            return np.asarray(held_out - biases[folds[origins]])

        return OutOfFold(outputs, lambda bags, origins: self._selected_by(bags, folds[origins]))

    @torch.no_grad()
    def _selected_by(self, bags: BagSet, members: np.ndarray) -> np.ndarray:
        """Which passages are selected, in each bag by its own one of the members."""
        selected = np.zeros(len(bags.rows), dtype=bool)
        with evaluating(self):
            for chosen in bags.by_size():
                features = self.standardise(batch := self.fetch(bags, chosen))
                scores = self.policy.each(features, batch.mask)
                of_member = scores[members[chosen], np.arange(len(chosen))]
                selection = sampling.top(of_member, batch.mask, self.bag_size)
                positions, real = (part[0].cpu().numpy() for part in selection)
                selected[(bags.offsets[chosen, None] + positions)[real]] = True
        return selected

    @torch.no_grad()
    def _outputs_of_each(self, bags: BagSet) -> np.ndarray:
        """``(members, bags, outputs)``, each member reading its own selection."""
        outputs = np.zeros((len(self.policy), len(bags), self.target.n_outputs))
        with evaluating(self):
            for chosen in bags.by_size():
                features = self.standardise(batch := self.fetch(bags, chosen))
                scores = self.policy.each(features, batch.mask)
                selection = sampling.top(scores, batch.mask, self.bag_size)
                read = self.classifier.read_each(selection.gather(features), selection.mask)
                outputs[:, chosen] = self.objective.to_target_units(read).cpu().numpy()
        return outputs

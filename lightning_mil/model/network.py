"""What every network shares. A network is the trained part of one target's model."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mil.bags import INSTANCES_PER_BATCH, BagSet, Batch, TrainingHashes
from lightning_mil.blend.part import PRIOR_COUNT, OutOfFold
from lightning_mil.model.output import ModelOutput
from lightning_mil.nn.classifier import evaluating
from lightning_mil.nn.scaling import Scaler
from lightning_mil.targets import Target

MOST_DELETIONS = 256  # a bag; more texts than that are left out in blocks
Options = dict[str, Any]  # a task's, with its components as objects


class Network(nn.Module):
    """Base class. It is a ``Part`` too, so that a blend can mix one network with another."""

    prior_count: ClassVar[float] = PRIOR_COUNT
    reads_selection: ClassVar[bool] = True
    encodes_selection: ClassVar[bool] = False  # whether it has a transformer of its own
    seed = 0  # of the random selections at test time
    trained_on = TrainingHashes()  # before it was built, as a fine-tuned transformer may be

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.objective = target, target.objective()

    def forward(self, batch: Batch) -> ModelOutput:
        raise NotImplementedError

    def fit_statistics(self, train: BagSet, truth: np.ndarray) -> None:
        """``truth`` is of those training bags that have this target's label."""
        self.objective.fit(torch.from_numpy(truth))

    @property
    def input_scaler(self) -> Scaler | None:
        """That of the data's features, if it reads those."""
        return None

    @property
    def selection_size(self) -> int | None:
        """How many instances of a bag it reads, if not all."""
        return None

    @property
    def pretrained(self) -> "Network | None":
        """The part of it that a first phase trains, if it has one."""
        return None

    @property
    def frozen_rival(self) -> "Network | None":
        """A network from before fine-tuning, which the blend weighs against this one."""
        return None

    def end_pretraining(self) -> None:
        """Take over what the first phase has learned."""

    def out_of_fold(self, train: BagSet, val: BagSet) -> OutOfFold | None:
        """None unless it has members that each left some training bags out."""
        return None

    def prior_output(self) -> np.ndarray:
        """The part of every bag's output that no instance has caused."""
        return (self.objective.centre + self.objective.log_prior).cpu().double().numpy()

    @property
    def decision_shift(self) -> np.ndarray:
        """It decides as it was trained: as if the classes were equally common."""
        return -self.objective.log_prior.cpu().double().numpy()

    @property
    def device(self) -> torch.device:
        return self.objective.centre.device

    def fetch(self, bags: BagSet, chosen: np.ndarray) -> Batch:
        return Batch(bags, chosen).to(self.device)

    def in_own_dtype(self, features: Tensor) -> Tensor:
        return features.to(next(self.parameters()).dtype)

    @torch.no_grad()
    def read(self, bags: BagSet) -> ModelOutput:
        """As at test time."""
        with evaluating(self):
            return ModelOutput.join([self(self.fetch(bags, some)) for some in bags.by_size()])

    def draws(self, bags: BagSet) -> np.ndarray:
        """``(draws, bags, outputs)``."""
        return self.read(bags).outputs.numpy()

    def outputs(self, bags: BagSet) -> np.ndarray:
        return np.asarray(self.draws(bags)[0])

    def shares(self, bags: BagSet, output: ModelOutput | None = None) -> np.ndarray:
        """Exact for an additive network, and otherwise found by leaving each passage out."""
        output = output or self.read(bags)
        if output.scores is None:
            return self._leave_one_out(bags, output)
        of_prior = bags.equal_shares(output.selected.numpy()) * self.prior_output()
        return np.asarray(output.scores.numpy() - of_prior)

    def arrays(self) -> dict[str, np.ndarray]:
        """Its weights are in the state dict, so a blend only notes that it is a part."""
        return {"is_part": np.array(True)}

    def _leave_one_out(self, bags: BagSet, output: ModelOutput) -> np.ndarray:
        whole, selected = output.outputs[0].numpy(), output.selected.numpy()
        shares = np.zeros((len(bags.rows), whole.shape[1]))
        for bag, size in enumerate(bags.sizes):
            start = bags.offsets[bag]
            if size == 1:  # nothing would be left
                shares[start] = whole[bag] - Network.prior_output(self)
                continue
            read = np.flatnonzero(selected[start : start + size])
            blocks = np.array_split(read, min(len(read), MOST_DELETIONS))
            at_once = max(INSTANCES_PER_BATCH // size, 1)
            for first in range(0, len(blocks), at_once):
                group = blocks[first : first + at_once]
                kept = np.ones((len(group), size), dtype=bool)
                for copy, block in enumerate(group):
                    kept[copy, block] = False
                without = self.outputs(bags.subset(np.full(len(group), bag)).keep(kept.ravel()))
                for block, outputs in zip(group, without, strict=True):
                    shares[start + block] = (whole[bag] - outputs) / len(block)
        return shares

"""What a task logs for each epoch, over all ranks."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lightning_mil.bags import BagSet
from lightning_mil.cluster.ranks import from_all_ranks
from lightning_mil.evaluation.metrics import prefixed, selection_score
from lightning_mil.model.bag_model import BagModel
from lightning_mil.model.output import ModelOutput
from lightning_mil.model.scoring import beside_baselines


class EpochLog:
    """Its metrics are no submodules, so they stay fp32 whatever the model's precision."""

    def __init__(self) -> None:
        self.means: dict[str, MeanMetric] = {}
        self.validation: dict[str, float] = {}
        self.evaluated: list[tuple[BagSet, ModelOutput]] = []

    def update(self, **values: Tensor) -> None:
        """Add a training step's values to the epoch's means."""
        for name, value in values.items():
            if name not in self.means:
                # Looking for NaN would wait for the device at each step.
                mean = MeanMetric(nan_strategy="disable").set_dtype(torch.float32)
                self.means[name] = mean.to(value.device)
            self.means[name].update(value.detach().float().mean())

    def finish(self, task: Any) -> dict[str, float]:
        """Log the epoch's training, and return that with its validation."""
        means = {name: float(self.means[name].compute()) for name in sorted(self.means)}
        metrics = _logged(task, "train", means) | self.validation
        self.means, self.validation = {}, {}
        return dict(sorted(metrics.items()))

    def finish_evaluation(self, task: Any, split: str) -> dict[str, float]:
        """Ranks repeat some bags to take equally many steps, so outputs are joined, not scores."""
        (served, *_), outputs = zip(*self.evaluated, strict=True)
        self.evaluated = []
        output = ModelOutput.join(from_all_ranks(outputs, task.trainer.world_size))
        bags = served.subset(output.bags.numpy())
        return _logged(task, split, _metrics_with_loss(task.model, split, bags, output))


def _metrics_with_loss(
    model: BagModel, split: str, bags: BagSet, output: ModelOutput
) -> dict[str, float]:
    metrics, overall = dict[str, float](), defaultdict(list)
    for target_model, labelled, target_output in model.by_target(bags, output):
        scores = target_model.metrics(split, labelled, target_output)
        scores["score"] = selection_score(scores)
        if network := target_model.active:
            truth = torch.from_numpy(labelled.targets)
            truth = (truth.float() if truth.is_floating_point() else truth).to(network.device)
            outputs = target_output.outputs.float().to(network.device)
            scores["loss"] = float(
                network.objective(network.objective.from_target_units(outputs), truth)
            )
        metrics |= model.targets.keyed(target_model.target, scores)
        for name in scores.keys() & {"loss", "score"}:
            overall[name].append(scores[name])
    if split == "test":
        metrics |= beside_baselines(model, bags, output, {})
    return metrics | {name: float(np.mean(each)) for name, each in sorted(overall.items())}


def _logged(task: Any, prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    # Every rank holds the same values, and the maximum leaves them exact.
    task.log_dict(named := prefixed(prefix, metrics), sync_dist=True, reduce_fx="max")
    return named

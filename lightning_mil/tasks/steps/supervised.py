"""What the tasks that select, pool and classify have in common."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_mil.bags import Batch
from lightning_mil.model.mil import MILNetwork
from lightning_mil.tasks.base import BagTask

DECAY_PER_EPOCH = 0.9
PLATEAU_PATIENCE = 5
CLASSIFIER_OPTIONS = """\
bag_size: How many instances of a super-bag the classifier reads.
        pooling: Mean, Max, Attention, GatedAttention, RepSet, Additive, SetTransformer, DSMIL, or
            your own class.
        bottleneck: Width of the autoencoder's first layer; 0 for no autoencoder.
        decoder: Whether a second layer returns to the features' width, as in the paper.
        hidden_size: Width of the head's hidden layer; 0 for none.
        dropout: Dropout before the head's last layer.
        average_probabilities: For a sampled selector, average the probabilities of 10 selections.
            Otherwise, as in the paper, each is scored alone and the scores are averaged."""
ONE_SELECTION = "this selector makes only one selection"


def supervised_loss(task: BagTask, batch: Batch) -> Tensor:
    """The sum over the targets, on one selection."""
    networks: list[MILNetwork] = task.networks
    features = networks[0].standardise(batch)
    selection = networks[0].select(batch, features)
    weighted = len(networks) > 1 or not task.phase.batch_spec.balanced  # sampling balances only one
    each = zip(networks, batch.targets.view(len(batch.chosen), -1).T, strict=True)
    loss = torch.stack(
        [network.loss(features, selection, truth, weighted) for network, truth in each]
    ).sum()
    task.epoch_log.update(loss=loss)
    return loss


def supervised_optimizer(task: BagTask, scheduler: str) -> tuple[torch.optim.Optimizer, Any]:
    classifiers = nn.ModuleList(network.classifier for network in task.networks)
    # In mixed precision, Lightning cannot clip the gradients of a fused optimizer.
    optimizer = task.adamw(
        classifiers, task.learning_rate, fused=task.trainer.precision == "32-true"
    )
    if scheduler == "exponential":
        return optimizer, ExponentialLR(optimizer, DECAY_PER_EPOCH)
    return optimizer, ReduceLROnPlateau(optimizer, patience=PLATEAU_PATIENCE)


def step_schedule(scheduler: Any, epochs: list[dict[str, float]]) -> None:
    """At an epoch's end. One that a callback has put in place of ours is left to that callback."""
    if isinstance(scheduler, ExponentialLR):
        scheduler.step()
    elif isinstance(scheduler, ReduceLROnPlateau) and epochs and "val/loss" in epochs[-1]:
        scheduler.step(epochs[-1]["val/loss"])

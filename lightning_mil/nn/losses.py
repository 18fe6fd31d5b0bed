"""What the models minimise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.bags import Selection


class Objective(nn.Module):
    """Class-balanced cross-entropy or, for regression, squared error on standardised targets."""

    class_weights: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        self.register_buffer("class_weights", torch.ones(n_classes))
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))

    def fit(self, targets: Tensor) -> None:
        if self.n_classes:
            counts = targets.bincount(minlength=self.n_classes).clamp(min=1)
            self.class_weights.copy_(len(targets) / (self.n_classes * counts))
        else:
            self.centre.copy_(targets.mean())
            self.spread.copy_(targets.std(correction=0).clamp(min=1e-12))

    def to_target_units(self, outputs: Tensor) -> Tensor:
        return outputs * self.spread + self.centre

    def from_target_units(self, outputs: Tensor) -> Tensor:
        return (outputs - self.centre) / self.spread

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """``(..., bags, outputs)`` to ``(..., bags)``; for regression, minus the squared error."""
        if not self.n_classes:
            return -(outputs.squeeze(-1) - self.from_target_units(targets).float()).square()
        true_class = targets.expand(outputs.shape[:-1])[..., None]
        return outputs.log_softmax(-1).gather(-1, true_class).squeeze(-1)

    def weights(self, targets: Tensor) -> Tensor:
        """Bag weights under which every class counts alike."""
        return self.class_weights[targets] if self.n_classes else torch.ones_like(targets).float()

    def forward(self, outputs: Tensor, targets: Tensor, weighted: bool = True) -> Tensor:
        losses = -self.log_likelihood(outputs, targets)
        return (losses * self.weights(targets) if weighted else losses).mean()


def leave_one_out_advantages(rewards: Tensor) -> Tensor:
    """Each reward, ``(draws, bags)``, less the mean of its bag's others (Kool et al., 2019)."""
    return (rewards - rewards.mean(0)) * len(rewards) / (len(rewards) - 1)


def reinforce_loss(log_probabilities: Tensor, rewards: Tensor) -> Tensor:
    """A loss whose gradient is an unbiased estimate of minus the expected reward's gradient."""
    return -(leave_one_out_advantages(rewards.detach()) * log_probabilities).mean()


def normalise_rewards(rewards: Tensor, epoch_rewards: Tensor) -> Tensor:
    """``(r - mu) / sigma`` of RL-MIL's equation 2. Equal rewards give zero."""
    deviation, mean = torch.std_mean(epoch_rewards.double(), correction=0)
    return ((rewards.double() - mean) / deviation.clamp(min=1e-8)).float()


def paper_policy_loss(
    logits: Tensor, mask: Tensor, selection: Selection, advantages: Tensor, beta: float
) -> Tensor:
    """Equations 2 to 4 of RL-MIL, summed over the given bags."""
    log_p = selection.gather(F.logsigmoid(logits)) * selection.mask
    policy_loss = -(advantages * log_p.sum(-1) / selection.mask.sum(-1)).sum()
    return policy_loss + beta * (logits.sigmoid() * mask).sum()


def similarity_cost(
    features: Tensor, predictions: Tensor, pair_weights: Tensor, bandwidth: Tensor
) -> Tensor:
    """``sum_ij pair_weights_ij W(x_i, x_j) (y_i - y_j)^2`` for ``W = exp(-|x_i - x_j|^2 / h)``."""
    with torch.autocast(features.device.type, enabled=False):
        kernel = (-torch.cdist(features, features).square() / bandwidth).exp() * pair_weights
        # For a symmetric kernel the sum is 2 y' (D - K) y, which needs no matrix of differences.
        laplacian_y = kernel.sum(1, keepdim=True) * predictions - kernel @ predictions
    return 2 * (predictions * laplacian_y).sum()

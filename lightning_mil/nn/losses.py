"""What the models minimise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import Selection
from lightning_mil.nn.scaling import KeepsStatistics


class Objective(KeepsStatistics):
    """A loss, and the statistics of the training targets that it needs."""

    class_weights: Tensor
    centre: Tensor
    spread: Tensor
    log_prior: Tensor

    def __init__(self, n_weights: int = 0) -> None:
        super().__init__()
        self.register_buffer("class_weights", torch.ones(n_weights))
        self.register_buffer("centre", torch.tensor(0.0))
        self.register_buffer("spread", torch.tensor(1.0))
        self.register_buffer("log_prior", torch.zeros(n_weights or 1))

    def fit(self, targets: Tensor) -> None:
        raise NotImplementedError

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """``(..., bags, outputs)`` to ``(..., bags)``."""
        raise NotImplementedError

    def typed(self, targets: Tensor) -> Tensor:
        """One column of several targets, with some usable value where it has none."""
        return torch.where(targets.isnan(), self.centre, targets)

    def weights(self, targets: Tensor) -> Tensor:
        return torch.ones_like(targets)

    def average(self, draws: Tensor) -> Tensor:
        """The outputs of several draws as those of one."""
        return draws.mean(0, keepdim=True)

    def to_target_units(self, outputs: Tensor) -> Tensor:
        """Training balances the classes, so their true shares are added back to its logits."""
        return outputs * self.spread + self.centre + self.log_prior

    def from_target_units(self, outputs: Tensor) -> Tensor:
        return (outputs - self.centre - self.log_prior) / self.spread

    def forward(self, outputs: Tensor, targets: Tensor, weighted: bool = True) -> Tensor:
        """A bag whose target is NaN has no loss."""
        known, targets = ~targets.isnan(), self.typed(targets)
        losses = -self.log_likelihood(outputs, targets) * known
        return (losses * self.weights(targets) if weighted else losses).mean()


class CrossEntropy(Objective):
    """Every class counts alike."""

    def fit(self, targets: Tensor) -> None:
        counts = targets.bincount(minlength=len(self.class_weights)).clamp(min=1)
        self.class_weights.copy_(len(targets) / (len(counts) * counts))
        self.log_prior.copy_(-self.class_weights.log())

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        true_class = targets.expand(outputs.shape[:-1])[..., None]
        return outputs.log_softmax(-1).gather(-1, true_class).squeeze(-1)

    def typed(self, targets: Tensor) -> Tensor:
        return targets.nan_to_num().long()

    def weights(self, targets: Tensor) -> Tensor:
        return self.class_weights[targets]

    def average(self, draws: Tensor) -> Tensor:
        return super().average(draws.softmax(-1)).clamp(min=1e-30).log()


class SquaredError(Objective):
    """On standardised targets."""

    def fit(self, targets: Tensor) -> None:
        self.centre.copy_(targets.mean())
        self.spread.copy_(targets.std(correction=0).clamp(min=1e-12))

    def log_likelihood(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -(outputs.squeeze(-1) - (targets - self.centre) / self.spread).square()


def leave_one_out_advantages(rewards: Tensor) -> Tensor:
    """Each reward, ``(draws, bags)``, less the mean of its bag's others (Kool et al., 2019)."""
    return (rewards - rewards.mean(0)) * len(rewards) / (len(rewards) - 1)


def reinforce_loss(log_probabilities: Tensor, rewards: Tensor) -> Tensor:
    """A loss whose gradient is an unbiased estimate of minus the expected reward's gradient."""
    return -(leave_one_out_advantages(rewards.detach()) * log_probabilities).mean()


def normalise_rewards(rewards: Tensor, epoch_rewards: Tensor) -> Tensor:
    """``(r - mu) / sigma`` of RL-MIL's equation 2. Equal rewards give zero."""
    deviation, mean = torch.std_mean(epoch_rewards.cpu().double(), correction=0)
    return ((rewards.cpu().double() - mean) / deviation.clamp(min=1e-8)).to(rewards)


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

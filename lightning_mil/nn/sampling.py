"""Ways to select instances by their scores, ``(bags, instances)``. None selects padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import Selection

IMPOSSIBLE = -1e4  # a log-weight; finite, so that gradients are
FAINTEST = -70.0  # below a bag's highest log-weight, so that fp32 holds its exp and gradient


def keyed_uniform(keys: Tensor, seed: int, n_draws: int) -> Tensor:
    """Uniform numbers, ``(draws, *keys.shape)``, that depend only on the key, seed and draw."""
    draws = torch.arange(1, n_draws + 1, device=keys.device).view(-1, *[1] * keys.dim())
    state = keys + (draws + (seed << 20)) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):  # SplitMix64
        state = (state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))) * factor
    return (((state >> 41) & ((1 << 23) - 1)).float() + 0.5) / (1 << 23)


def uniform(mask: Tensor, n_draws: int) -> Tensor:
    """New uniform numbers, ``(draws, *mask.shape)``."""
    return torch.rand(n_draws, *mask.shape, device=mask.device, dtype=torch.float32)


def gumbel(noise: Tensor) -> Tensor:
    return -(-noise.clamp(min=1e-12).log()).log()


def top(scores: Tensor, mask: Tensor, size: int) -> Selection:
    """The ``size`` highest scores, best first. Scores may have a leading dimension of draws."""
    scores = scores.view(-1, *mask.shape).masked_fill(~mask, -torch.inf)
    positions = scores.topk(min(size, mask.shape[-1])).indices
    return Selection(positions, mask.expand_as(scores).gather(-1, positions))


def first(mask: Tensor, size: int) -> Selection:
    """The first ``size`` instances."""
    taken = mask[None, :, :size]
    return Selection(torch.arange(taken.shape[-1], device=mask.device).expand_as(taken), taken)


def without_replacement(log_weights: Tensor, mask: Tensor, size: int, noise: Tensor) -> Selection:
    """One sample for each draw of uniform ``noise``, by Gumbel top-k."""
    return top(log_weights + gumbel(noise), mask, size)


def with_replacement(log_weights: Tensor, mask: Tensor, size: int, noise: Tensor) -> Selection:
    """``size`` independent picks in each sample. ``noise`` holds ``size`` draws a sample."""
    picks = top(log_weights + gumbel(noise), mask, 1).positions
    positions = picks.view(-1, size, len(mask)).transpose(1, 2)
    return Selection(positions, torch.ones_like(positions, dtype=torch.bool))


def log_probability(log_weights: Tensor, mask: Tensor, selection: Selection) -> Tensor:
    """The Plackett-Luce log-probability of ordered samples, ``(draws, bags)``."""
    highest = log_weights.detach().masked_fill(~mask, -torch.inf).amax(-1, keepdim=True)
    relative = (log_weights - highest).clamp(FAINTEST, 0).expand(len(selection.mask), -1, -1)
    weights = (relative[0].exp() * mask).expand_as(relative)
    never_picked = weights.scatter(-1, selection.positions, 0).sum(-1, keepdim=True)
    remaining = never_picked + _sums_to_the_end(weights.gather(-1, selection.positions))
    steps = relative.gather(-1, selection.positions) - (remaining + ~selection.mask).log()
    return (steps * selection.mask).sum(-1)


def _sums_to_the_end(values: Tensor) -> Tensor:
    """Each value plus all after it. On CUDA, torch has no deterministic ``cumsum`` of floats."""
    if not torch.are_deterministic_algorithms_enabled():
        return values.flip(-1).cumsum(-1).flip(-1)
    reach = 1
    while reach < values.shape[-1]:
        values, reach = values + F.pad(values[..., reach:], (0, reach)), 2 * reach
    return values


def entropy(log_weights: Tensor, mask: Tensor) -> Tensor:
    """The entropy of each bag's first pick, in nats."""
    log_p = log_weights.masked_fill(~mask, IMPOSSIBLE).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)

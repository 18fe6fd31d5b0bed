"""Poolings turn ``(..., instances, features)`` and a mask into ``(..., features)``."""

import torch
from torch import Tensor, nn

from lightning_mil.nn.component import Component


class Pooling(Component):
    """Base class. A subclass keeps each constructor argument in an attribute of the same name."""

    def build(self, n_features: int) -> int:
        """Create the layers, now that their input is known, and return the output's width."""
        return n_features

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        raise NotImplementedError


def masked_mean(instances: Tensor, mask: Tensor) -> Tensor:
    """The mean of the real instances, summed in fp32 so that a huge bag cannot overflow."""
    total = instances.masked_fill(~mask[..., None], 0).sum(-2, dtype=torch.float32)
    return (total / mask.sum(-1, keepdim=True)).to(instances.dtype)


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, but by elements where a side is a single row or column.

    On CUDA, torch computes a batch of outer products, which the gradient then is, with a kernel
    that it first compiles. A cluster's node may have no compiler.
    """
    if 1 not in (*left.shape[-2:], right.shape[-1]):
        return left @ right
    return (left[..., None] * right[..., None, :, :]).sum(-2).to(right.dtype)


class Mean(Pooling):
    """The mean of each feature."""

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        return masked_mean(instances, mask)


class Max(Pooling):
    """The maximum of each feature."""

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        return instances.masked_fill(~mask[..., None], -torch.inf).amax(-2)


class Attention(Pooling):
    """``sum_j softmax(score(h_j)) h_j`` (Ilse et al., 2018; equation 1 of RL-MIL).

    Args:
        hidden_size: Width of a tanh layer before the score. Without it the score is linear.
    """

    def __init__(self, hidden_size: int | None = None) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def build(self, n_features: int) -> int:
        self.hidden: nn.Module = nn.Identity()
        if self.hidden_size:
            self.hidden = nn.Sequential(nn.Linear(n_features, self.hidden_size), nn.Tanh())
        self.score = nn.Linear(self.hidden_size or n_features, 1, bias=False)
        return n_features

    def attend(self, instances: Tensor) -> Tensor:
        return self.hidden(instances)  # type: ignore[no-any-return]

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        scores: Tensor = self.score(self.attend(instances)).squeeze(-1).float()
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(instances.dtype)
        return product(weights[..., None, :], instances).squeeze(-2)


class GatedAttention(Attention):
    """Attention with the score ``w' (tanh(V h) * sigmoid(U h))`` (Ilse et al., 2018, equation 9).

    Args:
        hidden_size: Width of the tanh layer and of its gate.
    """

    def __init__(self, hidden_size: int = 64) -> None:
        super().__init__(hidden_size)

    def build(self, n_features: int) -> int:
        self.gate = nn.Sequential(nn.Linear(n_features, self.hidden_size or 1), nn.Sigmoid())
        return super().build(n_features)

    def attend(self, instances: Tensor) -> Tensor:
        return super().attend(instances) * self.gate(instances)  # type: ignore[no-any-return]


class RepSet(Pooling):
    """Approximate Rep-the-Set (Skianis et al., 2020): ``sum_j max_e relu(h_j . u_se)`` for set s.

    Args:
        n_sets: Number of hidden sets.
        n_elements: Elements in each hidden set.
        output_size: Width of the layer that follows.
    """

    def __init__(self, n_sets: int = 10, n_elements: int = 10, output_size: int = 32) -> None:
        super().__init__()
        self.n_sets, self.n_elements, self.output_size = n_sets, n_elements, output_size

    def build(self, n_features: int) -> int:
        self.elements = nn.Linear(n_features, self.n_sets * self.n_elements, bias=False)
        self.output = nn.Sequential(nn.Linear(self.n_sets, self.output_size), nn.ReLU())
        return self.output_size

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        matches = self.elements(instances).unflatten(-1, (self.n_sets, -1)).amax(-1).relu()
        flows = matches.masked_fill(~mask[..., None], 0).sum(-2)
        return self.output(flows)  # type: ignore[no-any-return]


class _Block(nn.Module):
    """``MAB`` of Lee et al. (2019): each query attends to the real members of a set."""

    def __init__(self, width: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads, self.first, self.second = n_heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, members: Tensor, mask: Tensor | None = None) -> Tensor:
        parts = (self.query(queries), self.key(members), self.value(members))
        query, key, value = (x.unflatten(-1, (self.n_heads, -1)).transpose(-2, -3) for x in parts)
        scores = product(query, key.mT).float() / key.shape[-1] ** 0.5
        if mask is not None:
            scores = scores.masked_fill(~mask[..., None, None, :], -torch.inf)
        attended = product(scores.softmax(-1).to(value.dtype), value)
        hidden = self.first(queries + attended.transpose(-2, -3).flatten(-2))
        return self.second(hidden + self.mix(hidden).relu())  # type: ignore[no-any-return]


class SetTransformer(Pooling):
    """``PMA(ISAB(h))`` (Lee et al., 2019): instances see each other, and then are pooled.

    They meet through a few inducing points, so the cost is linear in the bag's size.

    Args:
        head_size: Width of each attention head.
        n_heads: Number of heads.
        n_inducing: Number of inducing points.
    """

    def __init__(self, head_size: int = 16, n_heads: int = 4, n_inducing: int = 4) -> None:
        super().__init__()
        self.head_size, self.n_heads, self.n_inducing = head_size, n_heads, n_inducing

    def build(self, n_features: int) -> int:
        width = self.head_size * self.n_heads
        self.input = nn.Linear(n_features, width)
        self.points = nn.Parameter(torch.randn(self.n_inducing, width))
        self.seed = nn.Parameter(torch.randn(1, width))
        self.gather, self.spread, self.pool = (_Block(width, self.n_heads) for _ in range(3))
        return width

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        hidden = self.input(instances.masked_fill(~mask[..., None], 0))
        hidden = self.spread(hidden, self.gather(self.points, hidden, mask))
        return self.pool(self.seed, hidden, mask).squeeze(-2)  # type: ignore[no-any-return]


class DSMIL(Pooling):
    """``sum_j softmax(q_j . q_m) h_j``, where ``m`` has the highest score (Li et al., 2021).

    The paper averages the logits of its two streams. Here the head weighs them: the output is each
    critical instance's score, beside the mean of the instances that are like it.

    Args:
        n_critical: Number of critical instances. The paper has one for each class.
        query_size: Width of a query.
    """

    def __init__(self, n_critical: int = 2, query_size: int = 64) -> None:
        super().__init__()
        self.n_critical, self.query_size = n_critical, query_size

    def build(self, n_features: int) -> int:
        self.score = nn.Linear(n_features, self.n_critical)
        self.query = nn.Sequential(nn.Linear(n_features, self.query_size), nn.Tanh())
        return self.n_critical * (n_features + 1)

    def forward(self, instances: Tensor, mask: Tensor) -> Tensor:
        instances, padding = instances.masked_fill(~mask[..., None], 0), ~mask[..., None, :]
        highest, critical = self.score(instances).mT.masked_fill(padding, -torch.inf).max(-1)
        queries = self.query(instances)
        likeness = product(queries.take_along_dim(critical[..., None], -2), queries.mT)
        weights = (likeness.float() / self.query_size**0.5).masked_fill(padding, -torch.inf)
        pooled = product(weights.softmax(-1).to(instances.dtype), instances)
        return torch.cat([highest, pooled.flatten(-2)], -1)


class Additive(Mean):
    """The head scores each instance, and the bag's logits are the mean.

    An instance's share of that mean is its signed score for each class.

    Args:
        threshold: An instance counts only as far as its output passes this, so that a few telling
            texts are not drowned by the noise of the rest. With None, outputs count as they are.
    """

    def __init__(self, threshold: float | None = 5.0) -> None:
        super().__init__()
        self.threshold = threshold

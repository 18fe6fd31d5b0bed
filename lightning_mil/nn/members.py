"""Small networks that train side by side. One matrix product serves all that are linear."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mil.errors import InputError
from lightning_mil.nn.classifier import Classifier, SoftThreshold
from lightning_mil.nn.policy import MLPPolicy, Policy


def _stacked(layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    return torch.stack([each.weight for each in layers]), torch.stack(
        [each.bias for each in layers]
    )


def _together(layers: list[nn.Linear], features: Tensor) -> Tensor:
    """``(layers, ..., outputs)``."""
    weights, biases = (part.flatten(0, 1) for part in _stacked(layers))
    outputs: Tensor = F.linear(features, weights.to(features.dtype), biases.to(features.dtype))
    return outputs.view(*features.shape[:-1], len(layers), -1).movedim(-2, 0).contiguous()


class Policies(nn.ModuleList):
    """Called, they give the mean of their scores."""

    @classmethod
    def built(cls, policy: Policy, n_features: int, n_members: int) -> "Policies":
        members = [policy.unbuilt_copy() for _ in range(n_members)]
        for member in members:
            member.build(n_features)
        return cls(members)

    def each(self, features: Tensor, mask: Tensor) -> Tensor:
        """``(members, bags, instances)``, in fp32."""
        members: list[Any] = list(self)
        if type(members[0]) is MLPPolicy and not members[0].hidden_sizes:
            with torch.autocast(features.device.type, enabled=False):  # as in ``in_fp32``
                return _together([member.score for member in members], features.float())[..., 0]
        scores = torch.stack([member(features, mask) for member in members]).float()
        if scores.shape[1:] != mask.shape:
            raise InputError(
                f"{type(members[0]).__name__} must give one score an instance: the shape "
                f"{tuple(mask.shape)}, not {tuple(scores.shape[1:])}."
            )
        return scores.masked_fill(~mask, 0)  # a policy may give padding any score, such as -inf

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.each(features, mask).mean(0)


class Classifiers(nn.ModuleList):
    """They read one selection together as a single ``Classifier`` would."""

    @property
    def first(self) -> Classifier:
        return self[0]  # type: ignore[return-value]

    @property
    def is_additive(self) -> bool:
        return self.first.is_additive

    def prior_output(self) -> Tensor | None:
        outputs = [member.prior_output() for member in self]  # type: ignore[operator]
        return None if outputs[0] is None else torch.stack(outputs).mean(0)

    @cached_property
    def is_linear(self) -> bool:
        """Whether each is one layer, without dropout, and perhaps a threshold."""
        start = self.first.head[0]
        is_bare = isinstance(start, nn.Dropout) and not start.p and not len(self.first.autoencoder)
        return self.is_additive and is_bare

    def _thresholded(self, outputs: Tensor) -> Tensor:
        heads: list[Any] = [member.head for member in self]
        if not isinstance(heads[0][-1], SoftThreshold):
            return outputs.float()
        offsets = torch.stack([head[-1].offset for head in heads])
        return heads[0][-1](outputs, offsets[:, None, None])  # type: ignore[no-any-return]

    def project_each(self, features: Tensor) -> Tensor:
        """``(bags, instances, features)`` to ``(members, bags, instances, width)``."""
        members: list[Any] = list(self)
        if not self.is_linear:
            return torch.stack([member.project(features) for member in members])
        return self._thresholded(_together([member.head[1] for member in members], features))

    def instance_logits(self, features: Tensor, label: int) -> Tensor:
        """``(members, bags, instances)``: one class's additive output, before any threshold."""
        members: list[Any] = list(self)
        end = -1 if isinstance(members[0].head[-1], SoftThreshold) else None
        each = [nn.Sequential(m.autoencoder, *[*m.head][:end])(features) for m in members]
        return torch.stack(each)[..., label].float()

    def combine_each(self, projected: Tensor, mask: Tensor) -> Tensor:
        """Each member on its own part of the first dimension."""
        if self.is_additive:  # that pooling has no weights
            return self.first.combine(projected, mask)
        parts = zip(self, projected, mask, strict=True)
        return torch.stack([member.combine(*inputs) for member, *inputs in parts])  # type: ignore[operator]

    def read_each(self, features: Tensor, mask: Tensor) -> Tensor:
        """Each member on its own selection, ``(members, bags, selected, features)``."""
        if self.is_linear:
            members: list[Any] = list(self)
            weights, biases = _stacked([member.head[1] for member in members])
            outputs = torch.baddbmm(biases[:, None], features.flatten(1, 2), weights.mT)
            return self.combine_each(self._thresholded(outputs.view(*mask.shape, -1)), mask)
        return torch.stack(
            [member(*inputs) for member, *inputs in zip(self, features, mask, strict=True)]
        )

    def project(self, features: Tensor) -> Tensor:
        projected = self.project_each(features.flatten(0, -3)).unflatten(1, features.shape[:-2])
        return projected.mean(0) if self.is_additive else torch.cat([*projected], -1)

    def combine(self, projected: Tensor, mask: Tensor) -> Tensor:
        if self.is_additive:
            return self.first.combine(projected, mask)
        parts = torch.stack(projected.chunk(len(self), -1))
        return self.combine_each(parts, mask.expand(len(self), *mask.shape)).mean(0)

    def represent(self, projected: Tensor, mask: Tensor) -> Tensor:
        of_first = projected if self.is_additive else projected.chunk(len(self), -1)[0]
        return self.first.represent(of_first, mask)

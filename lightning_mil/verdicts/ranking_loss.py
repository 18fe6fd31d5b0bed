"""How a network learns from verdicts: it ranks the texts with a yes above the others."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mil.bags import BagSet
from lightning_mil.model.ensemble import EnsembleNetwork
from lightning_mil.verdicts.fitting import VerdictFit

TEXTS_IN_A_STEP = 256  # of each verdict
TEXT_WEIGHT = 0.6  # of a sought text, in bags. A higher weight overfits when few texts are labelled


class RankingLoss(NamedTuple):
    """The judged texts of the training bags."""

    features: Tensor
    is_sought: Tensor
    owners: Tensor  # their bags
    label: int  # the class in whose bags the sought texts lie

    @classmethod
    def from_fit(
        cls, fit: VerdictFit, train: BagSet, network: EnsembleNetwork
    ) -> "RankingLoss | None":
        pool, label, device = fit.learned.pool, fit.sought_class, network.device
        verdicts = pool.verdicts.repeat(pool.texts.sizes)[: len(train.rows)]
        if not (verdicts >= 0.5).any():
            return None
        # Texts of the other classes' bags make up for any lack of verdicts against.
        others = np.flatnonzero((verdicts < 0) & (train.targets[train.owners] != label))
        spread = others[:: len(others) // (8 * TEXTS_IN_A_STEP) + 1]
        judged = np.append(np.flatnonzero(verdicts >= 0), spread)
        parts = (verdicts[judged] >= 0.5, train.owners[judged])
        is_sought, owners = (torch.from_numpy(part).to(device) for part in parts)
        return cls(
            network.scaler(train.instance_features(judged).to(device)), is_sought, owners, label
        )

    def sample(self) -> "RankingLoss":
        order = torch.randperm(len(self.owners)).to(self.owners.device)
        sides = (self.is_sought[order], ~self.is_sought[order])
        kept = torch.cat([order[side][:TEXTS_IN_A_STEP] for side in sides])
        return RankingLoss(self.features[kept], self.is_sought[kept], self.owners[kept], self.label)

    def loss(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Each sought text should outscore the others. A member skips the bags of its own fold.

        ``scores`` is ``(members, texts)``, and ``weights`` is ``(members, bags)``.
        """
        known, sought = weights[:, self.owners] > 0, self.is_sought
        pairs = known[:, sought, None] & known[:, None, ~sought]
        losses = F.softplus(scores[:, None, ~sought] - scores[:, sought, None]) * pairs
        weight = min(TEXT_WEIGHT * float(sought.sum()) / weights.shape[1], 1.0)
        return weight * (losses.sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1)).mean()

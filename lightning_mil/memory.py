"""Memory for large, short-lived tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64  # as torch's own. The rounding of a matrix product may depend on it


def empty_on_cpu(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As ``torch.empty``, but far quicker to fill: NumPy asks Linux for huge pages."""
    n_bytes = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(n_bytes + ALIGNMENT, np.uint8))
    start = -memory.data_ptr() % ALIGNMENT
    return memory[start : start + n_bytes].view(dtype).view(*shape)

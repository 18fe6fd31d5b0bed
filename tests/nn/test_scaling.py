import numpy as np
import pytest
import torch

from lightning_mil.memory import empty_on_cpu
from lightning_mil.nn.scaling import VALUES_IN_A_BLOCK, Scaler


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 7), (9, 301, 384), (2, 2, VALUES_IN_A_BLOCK + 1)])
def test_blocks_give_the_very_same_values(shape, unit_length):
    features = torch.from_numpy(np.random.default_rng(0).standard_t(2, shape)).half()
    scaler, given = Scaler(shape[-1], unit_length), features.clone()
    scaler.fit(features[0])
    assert torch.equal(scaler.in_blocks(features), scaler(features))
    assert torch.equal(features, given)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (7, 13), (2000, 1152)])
def test_memory_is_laid_out_as_torchs_own(shape, dtype):
    ours, theirs = empty_on_cpu(shape, dtype), torch.empty(shape, dtype=dtype)
    assert (ours.shape, ours.dtype, ours.is_contiguous()) == (theirs.shape, dtype, True)
    assert ours.data_ptr() % 64 == theirs.data_ptr() % 64

import pytest
import torch

from tests.catalogue import create_phantom, draw_normal
from torch_hbmap import noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("weight_shape", [(96,), (96, 96), (2, 1, 96, 96)])
def test_weighted_estimate_recovers_sigma(dtype, weight_shape):
    weights = draw_normal(*weight_shape, seed=2).exp().to(dtype.to_real())
    unit_noise = draw_normal(2, 1, 96, 96, dtype=dtype) * (2**0.5 if dtype.is_complex else 1)
    y = create_phantom(96, 96).to(dtype) + 3 * unit_noise / weights.sqrt()
    assert noise.estimate_sigma(y, weights).tolist() == pytest.approx([3, 3], rel=0.07)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_unit_weights_give_exactly_the_unweighted_estimate(dtype):
    y = draw_normal(2, 3, 21, 16, dtype=dtype)
    assert torch.equal(noise.estimate_sigma(y, torch.ones(16)), noise.estimate_sigma(y))

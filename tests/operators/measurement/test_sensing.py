"""The defining properties of CompressiveSensing."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import build_dense_matrix, draw_normal


@pytest.mark.parametrize("shape", [(8, 6), (7, 5)])
def test_sensing_has_orthonormal_rows_and_keeps_the_mean(shape):
    operator, ones = hb.CompressiveSensing(shape, 0.4), torch.ones(1, 1, *shape).double()
    matrix = build_dense_matrix(operator, ones)
    assert len(matrix) == round(0.4 * ones.numel())
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(len(matrix)).double())
    torch.testing.assert_close(operator.adjoint(operator(ones)), ones)


def test_sensing_depends_only_on_its_seed():
    state, x = torch.get_rng_state(), draw_normal(1, 1, 8, 8)
    first, repeated, other = (hb.CompressiveSensing((8, 8), seed=seed) for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first(x), repeated(x))
    assert not torch.allclose(first(x), other(x))
    other.load_state_dict(first.state_dict())
    assert torch.equal(first.adjoint(first(x)), other.adjoint(other(x)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.CompressiveSensing((8, 8), ratio=1.5), "ratio"),
        (lambda: hb.CompressiveSensing((8, 8), ratio=0.001), "Raise ratio"),
        (lambda: hb.CompressiveSensing(8), "shape must be"),
        (lambda: hb.CompressiveSensing((8, 8))(draw_normal(8, 8)), r"x\[None, None\]"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

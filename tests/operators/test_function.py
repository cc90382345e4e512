"""FunctionOperator and its composition."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import add_shifted_copy, draw_normal


def test_composition_applies_the_right_operand_first():
    outer, inner, x = hb.CompressiveSensing((6, 6)), hb.Wavelet("haar", 1), draw_normal(1, 1, 6, 6)
    assert torch.equal((outer @ inner)(x), outer(inner(x)))


def test_derived_adjoint_works_in_inference_mode_and_across_channels():
    operator = hb.FunctionOperator(lambda x: x.sum(1, keepdim=True), (4, 4), channels=3)
    with torch.inference_mode():
        y = draw_normal(2, 1, 4, 4)
        assert torch.equal(operator.adjoint(y), y.expand(2, 3, 4, 4))


def test_incorrect_adjoint_is_rejected():
    operator = hb.FunctionOperator(add_shifted_copy, (16, 16), adjoint=add_shifted_copy)
    with pytest.raises(ValueError, match="not its true adjoint"):
        hb.reconstruct(draw_normal(1, 1, 16, 16), operator, 1.0)


def test_group_norm_finds_undeclared_band_axis():
    difference, x = hb.FiniteDifference(), draw_normal(1, 2, 8, 8)
    undeclared = hb.FunctionOperator(difference, (8, 8))
    copy_bands = hb.FunctionOperator(torch.clone, (2, 8, 8))
    for transform in (undeclared, hb.Identity() @ undeclared, copy_bands @ difference):
        expected = difference(x).square().sum((1, 2)).sqrt().sum()
        torch.testing.assert_close(hb.GroupL2(transform).value(x)[0], expected)

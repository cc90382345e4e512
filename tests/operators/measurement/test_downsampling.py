"""Downsample against average pooling, Pillow and torch's antialiased interpolation."""

import numpy as np
import pytest
import torch
from PIL import Image

import torch_hbmap as hb
from tests.catalogue import create_phantom, draw_normal


def test_downsample_averages_blocks():
    x = draw_normal(1, 2, 12, 9)
    expected = torch.nn.functional.avg_pool2d(x, 3)
    torch.testing.assert_close(hb.Downsample(3)(x), expected)
    torch.testing.assert_close(hb.Downsample(3, torch.ones(3, 3))(x), expected)
    halved = torch.nn.functional.avg_pool2d(x, 2)
    torch.testing.assert_close(hb.Downsample(2, torch.ones(2, 2), shape=(12, 9))(x), halved)


def test_unequal_factors_average_rectangular_blocks():
    x = draw_normal(1, 2, 12, 9)
    expected = torch.nn.functional.avg_pool2d(x, (4, 3))
    torch.testing.assert_close(hb.Downsample((4, 3))(x), expected)
    torch.testing.assert_close(hb.Downsample([4, 3.0], torch.ones(4, 3))(x), expected)


def test_fractional_factors_average_areas():
    x = draw_normal(1, 2, 12, 10).requires_grad_()
    subpixels = x.repeat_interleave(3, 2).repeat_interleave(2, 3)
    expected = torch.nn.functional.avg_pool2d(subpixels, (4, 5))
    operator, y = hb.Downsample((4 / 3, 2.5)), draw_normal(1, 2, 9, 4, seed=1)
    torch.testing.assert_close(operator(x), expected)
    torch.testing.assert_close(operator.adjoint(y), torch.autograd.grad(expected, x, y)[0])


@pytest.mark.parametrize("size", [(12, 15), (8, 10), (16, 12), (17, 7), (24, 11), (1, 1)])
def test_bicubic_matches_pillow(size):
    x = draw_normal(1, 1, 24, 30, dtype=torch.float32)
    expected = Image.fromarray(x[0, 0].numpy()).resize(size[::-1], Image.Resampling.BICUBIC)
    actual = hb.Downsample((24 / size[0], 30 / size[1]), "bicubic")(x)
    np.testing.assert_allclose(actual[0, 0], np.asarray(expected), atol=1e-6)


@pytest.mark.parametrize("factor", [2, 3, 1.5, 2.7])
def test_bicubic_matches_torch_where_the_size_is_no_multiple(factor):
    x = draw_normal(2, 3, 23, 31)
    expected = torch.nn.functional.interpolate(
        x, scale_factor=1 / factor, mode="bicubic", antialias=True
    )
    torch.testing.assert_close(hb.Downsample(factor, "bicubic", shape=(23, 31))(x), expected)


@pytest.mark.parametrize("factor", [1.1, 4 / 3, 1.5, 2.7])
def test_every_size_of_y_has_an_x(factor):
    operator = hb.Downsample(factor, "bicubic")
    for size in range(1, 40):
        y = torch.ones(1, 1, size)
        assert operator(operator.adjoint(y)).shape == y.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Downsample(2)(draw_normal(1, 1, 5, 4)), r"shape=\(5, 4\)"),
        (lambda: hb.Downsample(0.5), "factor must be .* not 0.5"),
        (lambda: hb.Downsample("2"), "factor must be .* not '2'"),
        (lambda: hb.Downsample((2, 2))(draw_normal(1, 1, 4)), "2 values, but the image has 1"),
        (lambda: hb.Downsample(5)(draw_normal(1, 1, 4)), "factor=5 exceeds"),
        (lambda: hb.Downsample(1.5, torch.ones(3, 3)), "factor is 1.5, but a tensor"),
        (lambda: hb.Downsample(2, "cubic"), "kernel must be 'bicubic'"),
        (lambda: hb.Downsample(2, "bicubic", boundary="circular"), "boundary='circular'"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_each_sample_may_have_its_own_kernel():
    kernels = torch.stack([torch.ones(1, 3, 3), torch.eye(3)[None]]).double()
    operator = hb.Downsample(2, kernels)
    y = operator(create_phantom(16, 16).repeat(2, 1, 1, 1)) + draw_normal(2, 1, 8, 8)
    together = hb.reconstruct(y, operator, 1.0).x
    for index in range(2):
        alone = hb.reconstruct(y[[index]], hb.Downsample(2, kernels[index, 0]), 1.0).x
        torch.testing.assert_close(together[[index]], alone, rtol=0, atol=0.5)

"""Blur against SciPy."""

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import torch

import torch_hbmap as hb
from tests.catalogue import (
    build_dense_matrix,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from tests.operators.helpers import convert_to_batch
from torch_hbmap.core.padding import fold_symmetric, pad_circular, pad_symmetric

BOUNDARIES = ["unknown", "circular", "reflect"]


@pytest.mark.parametrize("size", [(4, 4), (5, 8), (3,), (2, 3, 4)])
def test_blur_matches_scipy(size):
    kernel, x = draw_normal(*size).abs(), draw_normal(1, 1, *(11, 14, 9)[: len(size)], seed=1)
    arrays = x[0, 0].numpy(), (kernel / kernel.sum()).numpy()
    for boundary, mode in (("circular", "wrap"), ("reflect", "reflect")):
        expected = convert_to_batch(scipy.ndimage.convolve(*arrays, mode=mode))
        torch.testing.assert_close(hb.Blur(255 * kernel, boundary)(x), expected)
    blur = hb.Blur(kernel)
    torch.testing.assert_close(
        blur(x), convert_to_batch(scipy.signal.convolve(*arrays, mode="valid"))
    )
    torch.testing.assert_close(blur(x), blur.crop(expected))
    torch.testing.assert_close(hb.Blur(kernel, normalize=False)(x), kernel.sum() * blur(x))


def test_unknown_boundary_does_not_ring(photo):
    blur = hb.Blur(torch.ones(5, 5))
    y, truth = simulate_measurement(photo, blur, 1), blur.crop(photo)
    result = hb.reconstruct(y, blur)
    wrapped = hb.reconstruct(y, hb.Blur(torch.ones(5, 5), "circular"), 1.0, rule=result.weight).x
    assert compute_psnr(blur.crop(result.x), truth) > compute_psnr(y, truth) + 5
    assert compute_psnr(wrapped, truth) < compute_psnr(y, truth)


@pytest.mark.parametrize("boundary", ["unknown", "reflect"])
def test_direct_convolution_matches_fft(boundary):
    blur, x = hb.Blur(draw_normal(4, 5).abs(), boundary), draw_normal(6, 3, 9, 11).float()
    y = torch.cat([blur(sample[None]) for sample in x])
    torch.testing.assert_close(blur(x), y)
    torch.testing.assert_close(blur.adjoint(y), torch.cat([blur.adjoint(row[None]) for row in y]))


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("leading_shape", [(1, 1), (4, 1), (1, 3), (4, 3)])
@pytest.mark.parametrize("size", [(4,), (34,), (3, 4), (2, 3, 4)])
def test_each_sample_and_channel_has_its_kernel(boundary, leading_shape, size):
    kernels = draw_normal(*leading_shape, *size).abs().float()
    blur, x = hb.Blur(kernels, boundary), draw_normal(4, 3, *[n + 3 for n in size], seed=1).float()
    y, plane_kernels = blur(x), kernels.expand(4, 3, *size).flatten(0, 1)
    for method, image in (("forward", x), ("adjoint", y), ("crop", x)):
        planes = [
            getattr(hb.Blur(kernel, boundary), method)(plane[None, None])
            for kernel, plane in zip(plane_kernels, image.flatten(0, 1), strict=True)
        ]
        actual = getattr(blur, method)(image)
        torch.testing.assert_close(actual, torch.cat(planes).view_as(actual))
    selected = blur.select_samples(torch.tensor([3, 1, 1])).select_samples(torch.tensor([2, 0]))
    torch.testing.assert_close(selected(x[[1, 3]]), y[[1, 3]])


@pytest.mark.parametrize("boundary", ["circular", "reflect"])
@pytest.mark.parametrize("size", [(3,), (3, 5), (7, 3, 3), (35, 1, 3)])
def test_gram_of_several_kernels_is_exact(boundary, size):
    kernels, x = draw_normal(2, 3, *size).abs(), draw_normal(2, 3, *(3, 6, 7)[-len(size) :])
    for axis in range(2, kernels.ndim):
        kernels = kernels + kernels.flip(axis)
    blur = hb.Blur(kernels, boundary)
    gram = blur.gram(x)
    torch.testing.assert_close(gram.filter(x, gram.eigenvalues), blur.adjoint(blur(x)))


@pytest.mark.parametrize(
    ("boundary", "size", "rule"),
    [
        ("unknown", (3, 4), None),
        ("circular", (3, 4), None),
        ("reflect", (3, 4), 0.1),
        ("unknown", (4,), 0.1),
    ],
)
def test_batch_of_kernels_matches_separate_solves(boundary, size, rule):
    kernels = draw_normal(2, 2, *size).abs()
    truth = create_phantom(*[20] * len(size)).expand(2, 2, *[20] * len(size))
    y = simulate_measurement(truth, hb.Blur(kernels, boundary), 3)
    result = hb.reconstruct(y, hb.Blur(kernels, boundary), 3.0, rule=rule)
    for index in range(2):
        alone = hb.reconstruct(
            y[index, None], hb.Blur(kernels[index, None], boundary), 3.0, rule=rule
        )
        assert compute_relative_error(result.x[index], alone.x[0]) < 2e-3


@pytest.mark.parametrize("boundary", ["unknown", "circular"])
def test_gradient_of_several_kernels_matches_finite_difference(boundary):
    kernels, direction = 0.5 + draw_normal(2, 1, 3, 3).abs(), draw_normal(2, 1, 3, 3, seed=2)
    y = draw_normal(2, 1, 8, 8, seed=3)

    def compute_loss(values):
        blur = hb.Blur(values, boundary)
        return hb.reconstruct(y, blur, 1.0, hb.SquaredL2(), 0.1, tol=1e-8).x.square().sum()

    parameter = torch.nn.Parameter(kernels.clone())
    compute_loss(parameter).backward()
    above, below = (compute_loss(kernels + step * direction) for step in (1e-3, -1e-3))
    expected = (above - below).item() / 2e-3
    assert (parameter.grad * direction).sum().item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("depth", [9, 40])
def test_kernel_may_be_deeper_than_the_stack(depth):
    kernel, y = draw_normal(depth, 3, 2).abs(), draw_normal(1, 1, 4, 6, 5, seed=1)
    taps = (kernel / kernel.sum()).numpy()
    margins = [((size - 1) // 2, size // 2) for size in kernel.shape]
    for boundary, mode in (("circular", "wrap"), ("reflect", "symmetric")):
        expected = scipy.signal.convolve(np.pad(y[0, 0].numpy(), margins, mode), taps, "valid")
        torch.testing.assert_close(hb.Blur(kernel, boundary)(y), convert_to_batch(expected))
    blur = hb.Blur(kernel)
    x = hb.reconstruct(y, blur, 1.0, rule=0.1).x
    assert (x.shape[2], blur.crop(x).shape, blur.crop(x[0, 0]).shape) == (
        depth + 3,
        y.shape,
        y.shape[2:],
    )


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_nonnegative_image_stays_nonnegative(boundary):
    blur, x = hb.Blur(torch.ones(5, 5), boundary), (create_phantom(32, 32) - 60).relu().float()
    assert blur(x).min() == 0
    assert blur.adjoint(x).min() == 0
    # The clipping does not alter the gradient where the output is zero.
    y = blur(x.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], blur.adjoint(torch.ones_like(y)))


@pytest.mark.parametrize("margins", [(0, 2), (3, 1), (8, 11)])
def test_padding_matches_numpy(margins):
    x = draw_normal(1, 1, 3)
    for padded, mode in (
        (pad_symmetric(x, [margins]), "symmetric"),
        (pad_circular(x, -1, *margins), "wrap"),
    ):
        torch.testing.assert_close(padded, convert_to_batch(np.pad(x[0, 0].numpy(), margins, mode)))
    folded = build_dense_matrix(lambda z: fold_symmetric(z, [margins]), pad_symmetric(x, [margins]))
    torch.testing.assert_close(
        folded, build_dense_matrix(lambda z: pad_symmetric(z, [margins]), x).T
    )


@pytest.mark.parametrize(
    ("size", "shape"), [((20_000,), (200_000,)), ((40, 3), (50, 9)), ((4, 35), (9, 41))]
)
def test_long_kernel_matches_scipy(size, shape):
    kernel, x = draw_normal(*size), draw_normal(1, 1, *shape, seed=1)
    expected = scipy.signal.fftconvolve(x[0, 0].numpy(), kernel.numpy(), mode="valid")
    torch.testing.assert_close(hb.Blur(kernel, normalize=False)(x), convert_to_batch(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.reconstruct(draw_normal(1, 1, 8, 8), hb.Blur(torch.ones(9, 3))), "larger than"),
        (lambda: hb.reconstruct(draw_normal(8, 8), hb.Blur(torch.ones(3, 3))), r"y\[None, None\]"),
        (lambda: hb.Blur(torch.ones(1, 1, 1, 1, 3, 3)), "1 to 3 spatial axes"),
        (lambda: hb.Blur(torch.ones(2, 1, 3, 3))(draw_normal(3, 1, 8, 8)), r"\(3 or 1, 1 or 1\)"),
        (lambda: hb.Blur(torch.ones(1, 3, 3, 3))(draw_normal(1, 2, 8, 8)), r"\(1 or 1, 2 or 1\)"),
        (lambda: hb.Blur(torch.eye(2).view(2, 2, 1, 1)), "normalize=False"),
        (lambda: hb.Blur(torch.ones(9, 3, 3))(draw_normal(1, 1, 8, 8, 8)), "larger than"),
        (lambda: hb.Blur(torch.tensor([1.0, -1.0])), "normalize=False"),
        (lambda: hb.Blur(torch.ones(3), "wrap"), "boundary must be"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

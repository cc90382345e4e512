"""Radon against scikit-image."""

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import skimage.transform
import torch
from torch import nn

import torch_hbmap as hb
from tests.catalogue import build_dense_matrix, compute_relative_error, draw_normal
from tests.operators.helpers import convert_to_batch


@pytest.mark.parametrize("size", [64, 65])
def test_radon_matches_scikit_image(size):
    phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (size, size))
    phantom = scipy.ndimage.gaussian_filter(np.pad(phantom[8:-8, 14:-14], ((6, 10), (16, 12))), 1)
    angles = np.linspace(0, 180, 90, endpoint=False)
    sinogram = skimage.transform.radon(phantom, angles, circle=True)
    radon = hb.Radon(size, angles)
    assert (
        compute_relative_error(radon(convert_to_batch(phantom)), convert_to_batch(sinogram.T))
        < 5e-3
    )
    expected = convert_to_batch(skimage.transform.iradon(sinogram, angles))
    assert compute_relative_error(radon.first_guess(convert_to_batch(sinogram.T)), expected) < 0.03
    shifted = hb.Radon(size, angles, size // 2 - 2)(convert_to_batch(phantom))
    torch.testing.assert_close(shifted[..., :-2], radon(convert_to_batch(phantom))[..., 2:])


def test_trainable_angles_give_the_same_map():
    angles, x = (
        torch.tensor([0.0, 30, 75, 100, 140]),
        draw_normal(2, 2, 9, 9, dtype=torch.complex128),
    )
    fixed, trainable = (hb.Radon(9, values, 4.3) for values in (angles, nn.Parameter(angles)))
    assert compute_relative_error(trainable(x), fixed(x)) < 1e-6
    assert compute_relative_error(trainable.adjoint(fixed(x)), fixed.adjoint(fixed(x))) < 1e-6


def test_volume_is_projected_slice_by_slice():
    radon, x = hb.Radon(9, [0, 30, 75, 100], detector_count=12), draw_normal(2, 2, 3, 9, 9)
    y = radon(x)
    assert y.shape == (2, 2, 4, 3, 12)
    for index in range(3):
        torch.testing.assert_close(y[:, :, :, index], radon(x[:, :, index]))
        for invert in (radon.adjoint, radon.first_guess):
            torch.testing.assert_close(invert(y)[:, :, index], invert(y[:, :, :, index]))


def test_preconditioner_of_a_volume_bounds_the_normal_matrix():
    like = torch.zeros(1, 1, 3, 5, 5, dtype=torch.float64)
    radon = hb.Radon(5, [0, 50, 100, 140], 2.6, 6)
    matrix, bound = build_dense_matrix(radon, like), radon.gram_bound(like)
    inverse = build_dense_matrix(lambda x: bound.filter(x, 1 / bound.eigenvalues), like)
    assert 0.9 < torch.linalg.eigvals(inverse @ matrix.T @ matrix).real.max() <= 1


def test_wider_detector_extends_the_sinogram():
    x, angles = draw_normal(1, 1, 10, 10), [0, 30, 75, 100]
    wide = hb.Radon(10, angles, detector_count=16)(x)
    torch.testing.assert_close(wide[..., 3:13], hb.Radon(10, angles)(x))


@pytest.mark.parametrize("angles", [range(6), [0, 0.5, 1], [360.1, 361.3, 362.4], [0.1, 3.1]])
def test_few_small_angles_are_degrees(angles):
    assert hb.Radon(8, angles).angles == list(angles)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Radon(8, [0], center=9), "center is a detector pixel"),
        (lambda: hb.Radon(8, torch.linspace(0, torch.pi, 60)), "radians"),
        (lambda: hb.Radon(8, torch.linspace(-1.05, 1.05, 41)), "radians"),
        (lambda: hb.Radon(8, [0], detector_count=0), "detector_count"),
        (lambda: hb.Radon(8, [0])(torch.ones(1, 1, 3, 8, 7)), r"\(batch, channels, 3, 8, 8\)"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

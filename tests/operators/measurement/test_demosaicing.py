"""Demosaic against strided slices, and the luma-chroma total variation against CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    compute_psnr,
    compute_relative_error,
    create_colour_phantom,
    draw_normal,
    simulate_measurement,
)

X_TRANS_PATTERN = "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG", X_TRANS_PATTERN])
def test_each_pixel_measures_the_channel_of_its_letter(pattern):
    x, tile_size = draw_normal(2, 3, 9, 7), round(len(pattern) ** 0.5)
    expected = torch.zeros_like(x)
    for index, letter in enumerate(pattern):
        rows, columns = (slice(start, None, tile_size) for start in divmod(index, tile_size))
        expected[:, "RGB".index(letter), rows, columns] = x[:, "RGB".index(letter), rows, columns]
    assert torch.equal(hb.Demosaic(pattern)(x), expected)


def test_entries_outside_the_mask_are_ignored():
    operator = hb.Demosaic()
    y = operator(create_colour_phantom(9, 8))
    expected = hb.reconstruct(y, operator, 1.0, rule=1.0).x
    for other in (y.sum(1, keepdim=True).expand(-1, 3, -1, -1), y.where(y != 0, torch.nan)):
        assert torch.equal(hb.reconstruct(other, operator, 1.0, rule=1.0).x, expected)


def test_luma_chroma_solution_matches_cvxpy():
    truth, operator = create_colour_phantom(6, 5), hb.Demosaic()
    y = simulate_measurement(truth, operator, 5.0)
    channels = [cp.Variable((6, 5)) for _ in range(3)]
    # An orthonormal opponent basis, with the two chroma vectors multiplied by 3.
    basis = [[3**-0.5] * 3, np.array([3, 0, -3]) / 2**0.5, np.array([3, -6, 3]) / 6**0.5]
    differences = []
    for vector in basis:
        plane = sum(weight * channel for weight, channel in zip(vector, channels, strict=True))
        differences.append(cp.vstack([cp.diff(plane, axis=0), np.zeros((1, 5))]).flatten("C"))
        differences.append(cp.hstack([cp.diff(plane, axis=1), np.zeros((6, 1))]).flatten("C"))
    x, mask = cp.vstack(channels), operator(torch.ones_like(y)).view(18, 5).numpy()
    data_term = cp.sum_squares(cp.multiply(mask, x - y.view(18, 5).numpy())) / 2
    variation = cp.sum(cp.norm(cp.vstack(differences), 2, axis=0))
    cp.Problem(cp.Minimize(data_term + 4 * variation)).solve(cp.CLARABEL)
    actual = hb.reconstruct(y, operator, 1.0, hb.TotalVariation(chroma_weight=3), 4.0, tol=1e-6).x
    assert compute_relative_error(actual, torch.from_numpy(x.value).view_as(y)) < 1e-4


def test_chroma_weight_improves_the_demosaicing_of_a_photograph():
    truth, operator = hb.io.read("skimage:astronaut")[None, :, 80:144, 180:244], hb.Demosaic()
    y = simulate_measurement(truth, operator, 3.0)
    plain, weighted = (
        compute_psnr(hb.reconstruct(y, operator, prior=hb.TotalVariation(None, weight)).x, truth)
        for weight in (1, 3)
    )
    assert weighted > plain + 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Demosaic("RGB"), "pattern is 'RGB'"),
        (lambda: hb.Demosaic("RGGR"), "pattern is 'RGGR'"),
        (lambda: hb.Demosaic()(draw_normal(1, 4, 6, 6)), r"x has shape \(1, 4, 6, 6\)"),
        (lambda: hb.reconstruct(draw_normal(1, 1, 6, 6), hb.Demosaic()), r"y\.expand"),
        (lambda: hb.TotalVariation(chroma_weight=0), "chroma_weight must be"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

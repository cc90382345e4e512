"""Whitening of the coils, against the covariance with which the noise was drawn."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal
from tests.mri_scans import (
    create_anatomy,
    create_birdcage_maps,
    create_line_mask,
    create_spokes,
    score_magnitude,
)

TRUTH, MAPS = create_anatomy("moon", 48), create_birdcage_maps(6, 48, 48)
COILS = torch.arange(6)
CORRELATION = 0.6 ** (COILS[:, None] - COILS).abs() * torch.exp(0.5j * (COILS[:, None] - COILS))
MIXING = torch.logspace(0, -1, 6)[COILS * 5 % 6, None] * torch.linalg.cholesky(CORRELATION)
OPERATORS = {
    "cartesian": lambda **options: hb.MRI(create_line_mask(48, 12), MAPS, **options),
    "radial": lambda **options: hb.NonCartesianMRI(
        create_spokes(24, 48), (48, 48), MAPS, **options
    ),
}
pytestmark = pytest.mark.parametrize("create_operator", OPERATORS.values(), ids=OPERATORS)


def simulate_scan(operator, mixing):
    clean = operator(TRUTH[None, None] + 0j)
    noise = mixing.cfloat() @ draw_normal(6, clean[0, 0].numel(), dtype=torch.complex64)
    return (clean + noise.view_as(clean)) * (clean != 0)


def compute_variance_ratio(whitened_maps, mixing):
    """Return the condition number of the noise covariance after the coils have been mixed."""
    whitening = whitened_maps.reshape(6, -1).cdouble() @ MAPS.flatten(1).cdouble().pinverse()
    return torch.linalg.cond(whitening @ mixing.cdouble()).square().item()


@pytest.mark.parametrize(("level", "max_ratio"), [(0.03, 10), (0.2, 4)])
def test_correlated_noise_becomes_white(create_operator, level, max_ratio):
    operator = create_operator()
    y, whitened = operator.whiten_noise(simulate_scan(operator, level * MIXING), False)
    assert compute_variance_ratio(MAPS, MIXING) > 100
    assert compute_variance_ratio(whitened.maps, MIXING) < max_ratio
    noise = (y - whitened(TRUTH[None, None] + 0j))[y != 0]
    expected_variance = (level * MIXING).norm().square() / 6
    assert noise.abs().square().mean().item() == pytest.approx(expected_variance, rel=0.25)


@pytest.mark.parametrize("level", [0, 0.002, 0.1])
def test_white_noise_is_left_unchanged(create_operator, level):
    operator = create_operator()
    y = simulate_scan(operator, level * torch.eye(6))
    assert operator.whiten_noise(y, False)[1] is operator


def test_default_reconstruction_is_close_to_that_with_the_true_covariance(create_operator):
    operator, known = create_operator(), create_operator(noise_covariance=MIXING @ MIXING.mH)
    y = simulate_scan(operator, 0.15 * MIXING)
    default, best, unwhitened = (
        score_magnitude(hb.reconstruct(y, A, tol=1e-2).x, TRUTH)
        for A in (operator, known, create_operator(noise_covariance=torch.eye(6)))
    )
    assert default > max(best - 2, unwhitened + 2)


def test_composition_is_whitened_by_its_outer_operator(create_operator):
    operator = create_operator(noise_covariance=MIXING @ MIXING.mH)
    y, x = simulate_scan(operator, MIXING), TRUTH[None, None] + 0j
    expected_y, expected = operator.whiten_noise(y, True)
    actual_y, actual = (operator @ hb.Identity()).whiten_noise(y, True)
    assert torch.equal(actual_y, expected_y)
    assert torch.equal(actual(x), expected(x))


def test_given_covariance_replaces_the_estimate(create_operator):
    operator = create_operator(noise_covariance=7 * MIXING @ MIXING.mH)
    y = simulate_scan(operator, 0.1 * MIXING)
    assert compute_variance_ratio(operator.whiten_noise(y, True)[1].maps, MIXING) < 1.01
    assert create_operator(noise_covariance=torch.eye(6)).whiten_noise(y, False)[0] is y
    assert create_operator().whiten_noise(y, True)[0] is y


def test_each_sample_is_whitened_alone_in_any_units(create_operator):
    operator = create_operator()
    scans = [simulate_scan(operator, 0.1 * mixing) for mixing in (torch.eye(6), MIXING)]
    y, _ = operator.whiten_noise(1e-6 * torch.cat(scans), False)
    assert compute_relative_error(1e6 * y[:1], scans[0]) < 1e-6
    assert compute_relative_error(1e6 * y[1:], operator.whiten_noise(scans[1], False)[0]) < 1e-2


@pytest.mark.parametrize(
    ("covariance", "message"), [(torch.eye(5), "6 coils"), (MIXING, "Hermitian")]
)
def test_invalid_covariance_is_rejected(create_operator, covariance, message):
    with pytest.raises(ValueError, match=message):
        create_operator(noise_covariance=covariance)

"""FanBeam and ConeBeam against analytic line integrals."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal, simulate_measurement
from tests.operators.ct.analytic import create_blobs, integrate_blobs

ANGLES = torch.arange(0.0, 360, 9) + 1


@pytest.mark.parametrize(("size", "spacing", "center"), [(64, 1.0, 50), (65, 1.7, 47.3)])
def test_fan_beam_matches_analytic_integrals(size, spacing, center):
    actual = hb.FanBeam(size, ANGLES, 70, 30, 100, spacing, center)(create_blobs((size, size)))
    offsets = spacing * (torch.arange(100) - center)
    assert (
        compute_relative_error(actual, integrate_blobs((size, size), ANGLES, 70, 30, offsets))
        < 5e-3
    )


def test_cone_beam_matches_analytic_integrals():
    shape = (33, 44, 48)
    operator = hb.ConeBeam(shape, ANGLES, 60, 40, (30, 41), 2.0, 21.5, 13.2)
    offsets, heights = 2 * (torch.arange(41) - 21.5), 2 * (torch.arange(30) - 13.2)
    expected = integrate_blobs(shape, ANGLES, 60, 40, offsets, heights)
    assert compute_relative_error(operator(create_blobs(shape)), expected) < 1e-2


def test_distant_source_gives_parallel_rays():
    x = draw_normal(1, 1, 5, 16, 16, dtype=torch.float32)
    expected = hb.Radon(16, ANGLES)(x)
    assert compute_relative_error(hb.FanBeam(16, ANGLES, 1e7, 100)(x), expected) < 1e-4
    cone = hb.ConeBeam((5, 16, 16), ANGLES, 1e7, 100, (5, 16))
    assert compute_relative_error(cone(x), expected) < 1e-4


def test_default_detector_covers_the_inscribed_circle():
    offsets = torch.arange(64) - 32
    disc = (offsets[:, None] ** 2 + offsets**2 < 30**2).float()[None, None]
    y = hb.FanBeam(64, ANGLES, 80, 80, detector_spacing=1.5)(disc)
    assert (y[..., [0, -1]] == 0).all()
    assert (y[..., [6, -6]] > 0).all()


def test_default_rule_improves_on_fdk():
    truth = (create_blobs((12, 20, 20)) > 0.2).float()
    operator = hb.ConeBeam((12, 20, 20), range(0, 360, 30), 40, 20, (14, 22), 1.5)
    y = simulate_measurement(truth, operator, 0.1)
    error = compute_relative_error(hb.reconstruct(y, operator).x, truth)
    assert error < 0.2 * compute_relative_error(operator.first_guess(y), truth)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.FanBeam(64, ANGLES, 40, 10), "source_distance=40 is inside the image"),
        (lambda: hb.FanBeam(8, ANGLES, 40, -1), "detector_distance"),
        (lambda: hb.FanBeam(8, ANGLES, 40, 1, detector_spacing=0), "detector_spacing"),
        (lambda: hb.FanBeam(8, ANGLES.deg2rad(), 40, 1), "radians"),
        (lambda: hb.ConeBeam((8, 8), ANGLES, 40, 1, (8, 8)), r"\(depth, height, width\)"),
        (lambda: hb.ConeBeam((8, 8, 8), ANGLES, 40, 1, (8, 0)), r"detector_shape\[1\]"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

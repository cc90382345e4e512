"""The rotation axis of sinograms whose axis is known."""

import warnings

import h5py
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, create_phantom, simulate_measurement
from tests.operators.ct.analytic import create_blobs, integrate_blobs

SCANS = {
    "half turn": torch.arange(0.0, 180, 3),
    "both ends": torch.linspace(-90, 90, 61),
    "full turn": torch.arange(0.0, 360, 8),
    "few views": torch.arange(0.0, 180, 20),
    "limited": torch.arange(0.0, 120, 3),
    "shuffled": 137.5078 * torch.arange(50),
}


def create_sinogram(angles, center, image_size=64):
    return integrate_blobs((image_size,) * 2, angles, 1e8, 0, torch.arange(64) - center)


@pytest.mark.parametrize("angles", SCANS.values(), ids=SCANS)
@pytest.mark.parametrize("center", [28.3, 32.0, 35.5])
def test_axis_of_a_whole_object(angles, center):
    actual = hb.Radon.find_center(create_sinogram(angles, center)[0, 0], angles)
    assert actual == pytest.approx(center, abs=0.05)


@pytest.mark.parametrize("name", ["half turn", "both ends", "full turn"])
def test_axis_despite_truncation_background_and_bad_columns(name):
    angles = SCANS[name]
    wide, whole = create_sinogram(angles, 27.4, 160), create_sinogram(angles, 27.4) + 0.5
    whole[..., 40] += 20
    assert hb.Radon.find_center(wide, angles) == pytest.approx(27.4, abs=0.15)
    assert hb.Radon.find_center(whole, angles) == pytest.approx(27.4, abs=0.15)


def test_undetermined_axis_is_an_error():
    with pytest.raises(ValueError, match="cannot be determined"):
        hb.Radon.find_center(torch.ones(40, 64), SCANS["limited"])
    with pytest.raises(ValueError, match="with 40 angles"):
        hb.Radon.find_center(torch.ones(64, 40), SCANS["limited"])


def test_axis_of_the_tooth(data):
    with h5py.File(data / "ct_tooth/tooth.h5") as file:
        names = "data", "data_white", "data_dark", "theta"
        *fields, angles = (torch.from_numpy(file["exchange"][name][:]) for name in names)
    assert hb.Radon.find_center(hb.Radon.sinogram(*fields), angles) == pytest.approx(296.2, abs=0.3)


@pytest.mark.parametrize(
    "create_operator",
    [
        lambda center: hb.Radon(32, range(0, 180, 6), center),
        lambda center: hb.FanBeam(32, range(0, 360, 12), 60, 30, 32, 1.5, center),
        lambda center: hb.ConeBeam((5, 32, 32), range(0, 240, 8), 60, 30, (3, 32), 1.5, center),
    ],
)
def test_solve_replaces_a_default_axis_that_the_data_contradict(create_operator):
    operator = create_operator(17.5)
    y = operator(create_blobs(operator.geometry.shape)).float()
    settings = {"sigma": 1.0, "rule": 0.01, "tol": 0, "max_iter": 10}
    with pytest.warns(UserWarning, match=r"center=17\.[45]"):
        x = hb.reconstruct(y, create_operator(None), **settings).x
    assert compute_relative_error(x, hb.reconstruct(y, operator, **settings).x) < 0.02
    given = create_operator(16)
    assert given.adapt_to_measurement(y) is given


@pytest.mark.parametrize("angles", SCANS.values(), ids=SCANS)
@pytest.mark.parametrize("sigma", [0, 30, 3000])
def test_default_axis_survives_noise_and_filled_corners(angles, sigma):
    operator = hb.Radon(32, angles)
    for x in (create_phantom(32, 32), 100 * create_blobs((32, 32))):
        with warnings.catch_warnings(action="error"):
            assert (
                operator.adapt_to_measurement(simulate_measurement(x, operator, sigma)) is operator
            )

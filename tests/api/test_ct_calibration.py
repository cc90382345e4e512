"""`calibrate_scan` on scans with known defects."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, simulate_measurement
from tests.operators.ct.analytic import create_blobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ANGLES = range(0, 180, 5)
SETTINGS = {"sigma": 1.0, "rule": 0.05, "tol": 0, "max_iter": 30}


def create_disc(size, radius):
    offsets = torch.arange(size) - size // 2
    return (offsets[:, None] ** 2 + offsets**2 < radius**2).float()[None, None]


def test_each_sample_masks_its_own_bad_columns():
    operator, truth = hb.Radon(48, ANGLES), create_blobs((48, 48)).float().expand(2, -1, -1, -1)
    y = simulate_measurement(truth, operator, 0.02)
    y[0, :, :, 15] += 0.4
    y[0, :, :, 30:32] -= 1
    y[1, :, :, 20] = 3
    known = torch.arange(48) != 0
    with torch.device("meta"):
        calibrated = hb.calibrate_scan(y, operator, known)
    masked_columns = [(~mask).flatten().nonzero()[:, 0].tolist() for mask in calibrated.mask]
    assert masked_columns == [[0, 15, 30, 31], [0, 20]]
    assert operator.mask is None
    assert compute_relative_error(hb.reconstruct(y, calibrated, **SETTINGS).x, truth) < 0.05
    selected = calibrated.select_samples(torch.tensor([1]))
    torch.testing.assert_close(selected(truth[:1]), calibrated(truth)[1:])


@pytest.mark.parametrize("center", [24, 23.5, 25.3])
def test_centred_tube_and_filled_corners_need_no_correction(center):
    operator = hb.Radon(48, ANGLES, center)
    for truth in (create_disc(48, 18) - create_disc(48, 16), 1 + create_blobs((48, 48)).float()):
        calibrated = hb.calibrate_scan(simulate_measurement(truth, operator, 0.05), operator)
        assert calibrated.margin == 0
        assert calibrated.mask is None or calibrated.mask[..., 1:-1].all()


def test_wide_object_gets_a_margin():
    truth = create_disc(48, 21) + create_blobs((48, 48)).float()
    y = simulate_measurement(truth, hb.Radon(48, ANGLES, detector_count=32), 0.05)
    calibrated = hb.calibrate_scan(y, hb.Radon(32, ANGLES))
    x, view = calibrated.crop(hb.reconstruct(y, calibrated, **SETTINGS).x), create_disc(32, 15)
    assert compute_relative_error(x * view, truth[..., 8:-8, 8:-8] * view) < 0.1


def test_invalid_input_is_rejected():
    y, operator = torch.ones(1, 1, 36, 8), hb.Radon(8, ANGLES)
    with pytest.raises(TypeError, match="operator must be"):
        hb.calibrate_scan(y, hb.Identity())
    with pytest.raises(ValueError, match="mask has shape"):
        hb.calibrate_scan(y, operator, torch.ones(7))

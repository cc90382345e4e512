import nibabel
import numpy as np
import pytest
import tifffile
import torch

import torch_hbmap as hb
from tests.catalogue import compute_psnr
from tests.io.helpers import make_pixels
from torch_hbmap import io


def encode_denoised(y, sigma, suffix=".png"):
    """Return the denoised image of the integer array `y`, and its encoded record."""
    record = io.Record(y, suffix, "YX")
    x = hb.reconstruct(record.image[None], hb.Identity(), sigma).x[0]
    return x, record.encode_result(x, sigma=sigma, in_input_units=True)[0]


@pytest.mark.parametrize("sigma", [4.0, 25.0])
def test_noisy_photograph_stays_an_8_bit_png(photo, sigma):
    y = np.random.default_rng(0).normal(photo[0, 0], sigma).round().clip(0, 255).astype("u1")
    x, result = encode_denoised(y, sigma)
    assert (result.suffix, result.array.dtype) == (".png", "u1")
    assert compute_psnr(result.image, photo) > compute_psnr(x, photo) - 0.1


def test_noisy_low_contrast_image_stays_an_8_bit_png(photo):
    y = np.random.default_rng(0).normal(100 + photo[0, 0] / 20, 12).round().astype("u1")
    assert encode_denoised(y, 12.0)[1].array.dtype == "u1"


def test_low_photon_counts_become_floating(photo):
    y = np.random.default_rng(0).poisson(photo[0, 0] * 5 / 255).astype("u2")
    x, result = encode_denoised(y, 1.5, ".tif")
    assert torch.equal(result.image, x)


def test_one_dim_channel_makes_the_result_floating(photo):
    x = torch.cat([photo[0] + 0.3, photo[0] / 50])
    record = io.Record(x.round().numpy().astype("u2"), ".tif", "CYX")
    sigma = torch.tensor([10.0, 1.0])
    assert record.encode_result(x, sigma=sigma, in_input_units=True)[0].array.dtype == "f4"
    assert record.encode_result(x[:1], sigma=10.0, in_input_units=True)[0].array.dtype == "u2"


@pytest.mark.parametrize(("peak", "suffix", "expected_count"), [(258, ".png", 1), (600, ".tif", 0)])
def test_only_overshoot_within_the_error_is_clipped(photo, peak, suffix, expected_count):
    record, x = io.Record(photo[0, 0].byte().numpy(), ".png", "YX"), photo[0].clone()
    x[0, 0, 0] = peak
    result, clipped_count = record.encode_result(x, sigma=10.0, in_input_units=True)
    assert (result.suffix, clipped_count) == (suffix, expected_count)
    assert result.array[0, 0] == (255 if expected_count else peak)


@pytest.mark.parametrize(("error", "dtype"), [(5.3, "u1"), (0.3, "f4")])
def test_simulation_uses_the_true_error(photo, error, dtype):
    record = io.Record(photo[0, 0].byte().numpy(), ".png", "YX")
    result, _ = record.encode_result(
        photo[0] + error, sigma=20.0, in_input_units=True, is_ground_truth=True
    )
    assert result.array.dtype == dtype


def test_result_that_the_format_cannot_hold_becomes_npy():
    record = io.Record(make_pixels((4, 5, 1), "u1"), ".png", "YXS")
    for x in (torch.ones(1, 4, 5, dtype=torch.cfloat), torch.ones(1, 2, 4, 5)):
        result, _ = record.encode_result(x, in_input_units=True)
        assert (result.suffix, result.array.shape) == (".npy", x.shape[1:])


def test_super_resolution_keeps_the_field_of_view(tmp_path):
    affine = np.diag([2.0, 4, 6, 1])
    nibabel.Nifti1Image(np.ones((2, 3, 4), "f4"), affine).to_filename(tmp_path / "x.nii")
    result, _ = io.load_record(tmp_path / "x.nii").encode_result(
        torch.ones(1, 4, 6, 8), in_input_units=True
    )
    written = nibabel.load(io.save_record(tmp_path / "result", result))
    assert written.header.get_zooms() == (1, 2, 3)
    corner = [-0.5, -0.5, -0.5, 1]
    np.testing.assert_allclose(written.affine @ corner, affine @ corner)


def test_result_in_another_domain_has_no_calibration(tmp_path):
    tifffile.imwrite(
        tmp_path / "x.tif",
        np.ones((4, 6), "f4"),
        imagej=True,
        resolution=(1, 5),
        metadata={"unit": "mm"},
    )
    result, _ = io.load_record(tmp_path / "x.tif").encode_result(torch.ones(1, 6, 6))
    assert io.load_record(io.save_record(tmp_path / "result", result)).spacing is None

"""`prepare_psf` on Gaussian beads, whose samples are known on any grid."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal


def create_bead(shape, widths, offsets=(0, 0, 0)):
    z, y, x = (
        (torch.arange(size) - size // 2 - offset) / width
        for size, width, offset in zip(shape, widths, offsets, strict=True)
    )
    return torch.exp(-(z[:, None, None] ** 2 + y[:, None] ** 2 + x**2) / 2)


def compute_error(kernel, widths):
    """Return the ℓ₁ distance from a centred Gaussian, where both sum to 1."""
    margins = [(61 - size) // 2 for size in kernel.shape[::-1] for _ in range(2)]
    actual, expected = torch.nn.functional.pad(kernel, margins), create_bead((61,) * 3, widths)
    return (actual / actual.sum() - expected / expected.sum()).abs().sum()


@pytest.mark.parametrize("unit", [1e-6, 1e4])
@pytest.mark.parametrize(("sigma", "tolerance"), [(0, 0.02), (5, 0.12)])
def test_bead_is_freed_of_background_centred_and_resampled(unit, sigma, tolerance):
    bead = 1000 * create_bead((40, 32, 33), (4, 2, 1.5), (3.4, -4.5, 2.2))
    measured = unit * (bead + 200 + sigma * draw_normal(*bead.shape).float())
    kernel = hb.prepare_psf(measured, (0.1, 0.05, 0.1), (0.25, 0.08, 0.075))
    assert compute_error(kernel, (1.6, 1.25, 2)) < tolerance
    assert kernel.min() >= 0
    assert kernel.sum().item() / unit == pytest.approx(bead.sum().item(), rel=tolerance)


def test_second_bead_does_not_move_the_centre():
    first, second = (create_bead((15, 15, 41), (1.5,) * 3, (0, 0, shift)) for shift in (5, -12))
    kernel = hb.prepare_psf(first + 0.9 * second)
    assert kernel.argmax() == kernel.numel() // 2


@pytest.mark.parametrize("background", [0, 0.1])
def test_tightly_cropped_psf_is_kept(background):
    bead = create_bead((13, 5, 5), (3, 1, 1))
    assert compute_relative_error(hb.prepare_psf(bead + background), bead) < 0.02


def test_out_of_focus_light_is_kept():
    psf = hb.compute_psf((15, 41, 41), (0.2, 0.1, 0.1), 0.5, 1.2)
    measured = 5000 * psf / psf.max() + 100 + 3 * draw_normal(*psf.shape).float()
    kernel = hb.prepare_psf(measured)
    assert (kernel.sum((1, 2)) / kernel.sum() - psf.sum((1, 2))).abs().sum() < 0.08


@pytest.mark.parametrize("kernel", [torch.ones(3, 5, 5), draw_normal(3, 5, 7)])
def test_kernel_without_spot_is_unchanged(kernel):
    torch.testing.assert_close(hb.prepare_psf(kernel), kernel)


def test_each_channel_is_centred_and_cropped_to_the_image():
    beads = [create_bead((31, 21, 21), (3, 2, 2), (shift, shift, 0)) for shift in (-2, 3)]
    kernels = hb.prepare_psf(torch.stack(beads)[None], image_shape=(4, 10, 7))
    expected = create_bead((7, 9, 7), (3, 2, 2))
    for kernel in kernels[0]:
        assert compute_relative_error(kernel / kernel.max(), expected) < 0.01
    with pytest.raises(ValueError, match="same number of axes"):
        hb.prepare_psf(beads[0], image_shape=(9, 9))

"""`estimate_kernel` on photographs with a known blur."""

import pytest
import scipy.signal
import torch

import torch_hbmap as hb
from tests.catalogue import simulate_measurement
from torch_hbmap.optics import kernel_estimation


def create_shake_kernel():
    """Return a curved path of about 9 pixels, which differs from its reflection."""
    times, offsets = torch.linspace(0, 1, 100)[:, None], torch.arange(-6, 7)
    rows, columns = (
        torch.exp(-((path - offsets) ** 2) / 0.6)
        for path in (8 * times**2 - 4, 7 * torch.sin(2.6 * times) - 3.5)
    )
    return rows.T @ columns / (rows.T @ columns).sum()


def compute_similarity(kernel, expected):
    """Return the largest normalised cross-correlation over all shifts."""
    kernel = kernel.squeeze()
    return scipy.signal.correlate(kernel, expected).max() / (kernel.norm() * expected.norm())


@pytest.fixture(scope="module")
def truth():
    return torch.nn.functional.avg_pool2d(hb.io.read("skimage:astronaut")[None], 4)


@pytest.fixture(scope="module")
def blurred(truth):
    return simulate_measurement(truth, hb.Blur(create_shake_kernel()), 2)


def test_each_sample_gets_its_own_kernel_in_any_units(truth, blurred):
    kernel = create_shake_kernel()
    noisy = simulate_measurement(truth, hb.Blur(kernel.T), 10)
    y = torch.cat([blurred, 1e-9 * (blurred + 500), 1e4 * noisy, torch.full_like(blurred, 3)])
    kernels = hb.estimate_kernel(y, 15)
    assert kernels.shape == (4, 1, 15, 15)
    assert kernels.min() >= 0
    torch.testing.assert_close(kernels.sum((1, 2, 3)), torch.ones(4))
    assert compute_similarity(kernels[0], kernel) > 0.9
    assert compute_similarity(kernel.flip(0, 1), kernel) < 0.8
    assert (kernels[0] - kernels[1]).abs().sum() < 0.02
    assert compute_similarity(kernels[2], kernel.T) > 0.85
    assert kernels[3, 0, 7, 7] == 1


def test_sharp_image_gets_a_kernel_narrower_than_a_pixel(truth):
    assert hb.estimate_kernel(truth, 9)[0, 0, 4, 4] > 0.5


def test_clipped_highlights_are_not_fitted(truth):
    scene = truth.clone()
    scene[..., 10::25, 12::25] = 20_000
    y = simulate_measurement(scene, hb.Blur(create_shake_kernel()), 1).clamp_max(255)
    assert compute_similarity(hb.estimate_kernel(y, 15), create_shake_kernel()) > 0.85


def test_complex_image_and_even_size(blurred):
    kernel = hb.estimate_kernel(blurred[:, :1].double() * (0.6 - 0.8j), 14)
    assert (kernel.shape, kernel.dtype) == ((1, 1, 14, 14), torch.float64)
    assert compute_similarity(kernel.float(), create_shake_kernel()) > 0.9


def test_large_image_is_cropped_to_its_edges(blurred, monkeypatch):
    monkeypatch.setattr(kernel_estimation, "_WINDOW_SIZE", 128)
    y = torch.nn.functional.pad(blurred, [200, 3, 150, 40], "replicate")
    assert compute_similarity(hb.estimate_kernel(y, 13), create_shake_kernel()) > 0.9


@pytest.mark.parametrize(
    ("y", "size", "message"),
    [
        (torch.ones(32, 32), 5, r"y\[None, None\]"),
        (torch.ones(1, 1, 32, 32), 17, "at least 34"),
        (torch.ones(1, 1, 32, 32), 0, "size must be an integer"),
        (torch.full((1, 1, 32, 32), torch.nan), 5, "NaN"),
    ],
)
def test_invalid_input_is_rejected(y, size, message):
    with pytest.raises(ValueError, match=message):
        hb.estimate_kernel(y, size)

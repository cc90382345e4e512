"""Flat-field correction against the Beer-Lambert law."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


def test_sinogram_inverts_attenuation():
    attenuation, flat, dark = (
        draw_normal(5, 7).abs(),
        900 + draw_normal(3, 7),
        100 + draw_normal(4, 7),
    )
    counts = dark.mean(0) + (flat.mean(0) - dark.mean(0)) * (-attenuation).exp()
    torch.testing.assert_close(hb.Radon.sinogram(counts, flat, dark), attenuation)
    counts[0, 0] = 90
    assert hb.Radon.sinogram(counts, flat, dark).isfinite().all()


def test_starved_rays_count_as_one():
    counts = torch.tensor([[98.0, 100, 101, 150], [200, 200, 200, 200]])
    expected = torch.tensor([300.0, 300, 300, 300 / 50.25]).log()
    actual = hb.Radon.sinogram(counts, 399.75, 99.75)[0]
    torch.testing.assert_close(actual[[0, 1, 3]], expected[[0, 1, 3]])


def test_dead_pixels_are_interpolated():
    attenuation = torch.linspace(0, 1, 8) * torch.linspace(1, 2, 5)[:, None]
    flat = torch.full((8,), 1e3)
    counts = 10 + (flat - 10) * (-attenuation).exp()
    counts[:, 2], counts[:, 5], flat[5] = 10, 9, 9
    torch.testing.assert_close(hb.Radon.sinogram(counts, flat, 10), attenuation)


@pytest.mark.parametrize("frame_shape", [(), (2,)])
def test_each_detector_row_has_its_own_flat_field(frame_shape):
    attenuation, flat = draw_normal(5, 3, 7).abs(), 900 + 100 * draw_normal(3, 7, seed=1)
    counts = 20 + (flat - 20) * (-attenuation).exp()
    actual = hb.Radon.sinogram(counts, flat.expand(*frame_shape, 3, 7), 20)
    torch.testing.assert_close(actual, attenuation)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Radon.sinogram(-torch.ones(2, 3), torch.ones(3)), "negative counts"),
        (lambda: hb.Radon.sinogram(torch.ones(2, 3), torch.ones(3), 5), "exceed dark"),
        (
            lambda: hb.Radon.sinogram(torch.ones(5, 3, 7), torch.ones(4, 7)),
            r"flat has shape \(4, 7\)",
        ),
        (lambda: hb.Radon.sinogram(torch.ones(5, 7), torch.ones(2, 5, 7)), "flat has shape"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

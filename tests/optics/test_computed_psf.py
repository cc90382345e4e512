"""`compute_psf` against closed forms and a propagation by FFT."""

import numpy as np
import pytest
import scipy.signal
import scipy.special
import torch

import torch_hbmap as hb
from torch_hbmap.optics import choose_psf_shape


def compute_radii(shape, spacing):
    rows, columns = ((np.arange(n) - n // 2) * step for n, step in zip(shape, spacing, strict=True))
    return np.hypot(rows[:, None], columns)


def compute_airy_pattern(radii, wavelength, aperture):
    v = np.maximum(2 * np.pi * aperture / wavelength * radii, 1e-9)
    return (2 * scipy.special.j1(v) / v) ** 2


def assert_same_profile(psf, expected, tolerance=1e-3):
    np.testing.assert_allclose(psf / psf.max(), expected / expected.max(), atol=tolerance)


@pytest.mark.parametrize("aperture", [0.3, 1.4])
@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_focal_plane_is_airy_pattern(aperture, unit):
    psf = hb.compute_psf((4, 32, 41), [0.3 * unit, 0.05 * unit, 0.08 * unit], 0.5 * unit, aperture)
    assert (psf.shape, psf.dtype, psf.sum()) == ((4, 32, 41), torch.float32, pytest.approx(1))
    expected = compute_airy_pattern(compute_radii((32, 41), (0.05, 0.08)), 0.5, aperture)
    assert_same_profile(psf[2], expected)
    assert_same_profile(hb.compute_psf((32, 41), (0.05, 0.08), 0.5, aperture), expected)


def test_axial_profile_is_squared_sinc_at_low_aperture():
    psf = hb.compute_psf((41, 1, 1), (15, 1, 1), 0.5, 0.1, 1.33)
    depths = 15 * np.arange(-20, 21)
    assert_same_profile(psf[:, 0, 0], np.sinc(depths * 0.1**2 / (2 * 1.33 * 0.5)) ** 2, 3e-3)


def test_defocus_at_high_aperture_matches_propagation_by_fft():
    frequencies = np.fft.fftfreq(512, 0.1)
    squared = frequencies[:, None] ** 2 + frequencies**2
    axial = np.sqrt(np.maximum((1.515 / 0.5) ** 2 - squared, 0))
    depths = 0.4 * np.arange(-2, 3)[:, None, None]
    fields = np.fft.ifft2((squared < (1.4 / 0.5) ** 2) * np.exp(2j * np.pi * depths * axial))
    expected = np.roll(abs(fields) ** 2, 15, (1, 2))[:, :31, :31]
    assert_same_profile(hb.compute_psf((5, 31, 31), (0.4, 0.1, 0.1), 0.5, 1.4, 1.515), expected)


@pytest.mark.parametrize("pinhole", [0, 0.5, 2])
def test_confocal_psf_is_excitation_times_detection(pinhole):
    shape, spacing = (5, 161, 161), (0.3, 0.01, 0.01)
    excitation, emission = hb.compute_psf(shape, spacing, [0.488, 0.55], 1.2)[0].numpy()
    disc = compute_radii(shape[1:], spacing[1:]) <= pinhole * 0.61 * 0.55 / 1.2
    detection = scipy.signal.fftconvolve(emission, disc[None].astype(float), "same", (1, 2))
    psf = hb.compute_psf(
        (5, 41, 41), spacing, 0.55, 1.2, pinhole=pinhole, excitation_wavelength=0.488
    )
    assert_same_profile(psf, (excitation * detection)[:, 60:101, 60:101], 5e-3)


def test_large_pixels_collect_the_same_light_in_each_plane():
    plane_sums = hb.compute_psf((5, 31, 31), 0.4, 0.5, 1.4).sum((1, 2))
    torch.testing.assert_close(plane_sums, torch.full((5,), 0.2), rtol=0.01, atol=0)


@pytest.mark.parametrize("pinhole", [None, 1.0])
def test_gradients_match_finite_differences(pinhole):
    arguments = [
        torch.tensor(values, dtype=torch.float64, requires_grad=True)
        for values in ([0.3, 0.11, 0.09], [0.51, 0.6], 1.2, 1.4)
    ]
    assert torch.autograd.gradcheck(
        lambda *values: hb.compute_psf((3, 5, 4), *values, pinhole=pinhole),
        arguments,
        fast_mode=True,
    )


def test_chosen_shape_holds_the_confocal_psf_and_fits_the_image():
    optics = (0.15, 0.06, 0.06), 0.5, 1.4
    shape = choose_psf_shape((99, 99, 99), *optics, pinhole=1)
    psf = hb.compute_psf((61, 61, 61), *optics, pinhole=1)
    assert psf[tuple(slice(30 - n // 2, 31 + n // 2) for n in shape)].sum() > 0.9
    assert choose_psf_shape((4, 10, 11), *optics) == (7, 9, 11)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wavelength": 520}, "same unit"),
        ({"wavelength": []}, "wavelength is"),
        ({"numerical_aperture": 1.4, "refractive_index": 1.33}, "must be below"),
        ({"spacing": (0.1, 0.1)}, r"one for each axis \(3\)"),
        ({"spacing": -1}, "spacing must be finite"),
        ({"shape": (9,)}, "shape is"),
        ({"excitation_wavelength": 0.4}, "pinhole is None"),
        ({"pinhole": 50}, "Airy units"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    arguments = {"shape": (3, 9, 9), "spacing": 0.1, "wavelength": 0.5, "numerical_aperture": 1.0}
    with pytest.raises(ValueError, match=message):
        hb.compute_psf(**arguments | changes)

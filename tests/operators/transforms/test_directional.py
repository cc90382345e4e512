"""DirectionalWavelet against SciPy."""

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.ndimage
import scipy.signal

import torch_hbmap as hb
from tests.catalogue import draw_normal


def test_directional_wavelet_matches_scipy():
    def convolve(image, taps, dilation, axis):
        spaced = np.zeros(3 * dilation + 1)
        spaced[::dilation] = taps
        return scipy.ndimage.convolve1d(
            image, spaced, axis, mode="wrap", origin=-(len(spaced) // 2)
        )

    def compute_bands(image):
        wavelet = pywt.Wavelet("db2")
        for level in range(3):
            yield from (convolve(image, wavelet.dec_hi, 2**level, axis) for axis in (0, 1))
            for axis in (0, 1):
                image = convolve(image, wavelet.dec_lo, 2**level, axis)

    x, impulse = draw_normal(40, 37), np.zeros((40, 37))
    impulse[0, 0] = 1
    pairs = enumerate(zip(compute_bands(x.numpy()), compute_bands(impulse), strict=True))
    expected = [band / abs(response).max() / 4 ** (i // 2 + 1) for i, (band, response) in pairs]
    np.testing.assert_allclose(hb.DirectionalWavelet(3)(x[None, None])[0, 0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.DirectionalWavelet(0), "levels"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

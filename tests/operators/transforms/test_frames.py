"""Tight frames against PyWavelets and SciPy."""

import pytest
import pywt
import scipy.fft
import scipy.ndimage
import scipy.signal
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


@pytest.mark.parametrize("name", ["haar", "db2"])
def test_undecimated_wavelet_matches_pywavelets(name):
    x = draw_normal(1, 1, 16, 24)
    _, *levels = pywt.swt2(x[0, 0].numpy(), name, 2, trim_approx=True, norm=True)
    expected = [band for level in reversed(levels) for band in level]
    for actual, band in zip(hb.UndecimatedWavelet(name, 2)(x)[0, 0], expected, strict=True):
        # The two differ by a periodic shift.
        torch.testing.assert_close(
            actual.flatten().sort()[0], torch.tensor(band).flatten().sort()[0]
        )


def test_local_dct_matches_scipy():
    x = draw_normal(1, 1, 9, 9)
    expected = torch.from_numpy(scipy.fft.dctn(x[0, 0, 2:6, 3:7].numpy(), norm="ortho")).T
    actual = hb.LocalDCT(4)(x)[0, 0, :, 5, 6]
    torch.testing.assert_close(4 * actual.abs(), expected.flatten()[1:].abs())

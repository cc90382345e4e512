"""The periodic Wavelet against PyWavelets."""

import numpy as np
import pytest
import pywt

import torch_hbmap as hb
from tests.catalogue import draw_normal


@pytest.mark.parametrize("name", ["haar", "db2", "db5", "sym8", "coif2"])
@pytest.mark.parametrize("shape", [(64,), (64, 96), (8, 16, 12)])
@pytest.mark.filterwarnings("ignore:Level value")
def test_wavelet_matches_pywavelets(name, shape):
    x = draw_normal(*shape)
    expected, _ = pywt.coeffs_to_array(pywt.wavedecn(x.numpy(), name, "periodization", level=2))
    np.testing.assert_allclose(hb.Wavelet(name, 2)(x[None, None])[0, 0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Wavelet("bior2.2"), "orthogonal"),
        (lambda: hb.Wavelet(boundary="wrap"), "boundary must be"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

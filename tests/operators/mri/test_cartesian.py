"""Cartesian MRI against SigPy."""

import pytest
import sigpy.mri
import torch

import torch_hbmap as hb
from tests.catalogue import create_coil_maps, create_mask, draw_normal


@pytest.mark.parametrize("shape", [(9, 8), (6, 7), (3, 4, 5)])
def test_mri_matches_sigpy(shape):
    x, maps, sampling_mask = (
        draw_normal(1, 1, *shape, dtype=torch.complex128, seed=1),
        create_coil_maps(shape),
        create_mask(shape),
    )
    expected = (
        torch.from_numpy(sigpy.mri.linop.Sense(maps.numpy())(x[0, 0].numpy())) * sampling_mask
    )
    torch.testing.assert_close(hb.MRI(sampling_mask, maps)(x), expected[None])
    torch.testing.assert_close(hb.MRI(sampling_mask)(x * maps), expected[None])


MASK = torch.zeros(32, 32)
MASK[::2] = 1
KSPACE = draw_normal(1, 3, 32, 32, dtype=torch.complex128)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.MRI(MASK, create_coil_maps((32, 31))), "maps has shape"),
        (
            lambda: hb.reconstruct(KSPACE[:, :2], hb.MRI(MASK, create_coil_maps((32, 32)))),
            "2 coils",
        ),
        (lambda: hb.reconstruct(KSPACE.real, hb.MRI(MASK)), "k-space is complex"),
        (lambda: hb.MRI.from_kspace(KSPACE * MASK), "no calibration centre"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

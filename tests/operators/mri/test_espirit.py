"""ESPIRiT against SigPy."""

import numpy as np
import pytest
import sigpy.mri
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, create_phantom
from tests.mri_scans import (
    create_anatomy,
    create_birdcage_maps,
    create_line_mask,
    score_magnitude,
    simulate_cartesian,
)


def test_coil_maps_match_sigpy():
    maps = torch.from_numpy(sigpy.mri.birdcage_maps((4, 48, 41)))
    sampling_mask = torch.zeros(48, 41, dtype=torch.bool)
    sampling_mask[::2] = sampling_mask[12:37] = True
    kspace = hb.MRI(sampling_mask, maps)(
        create_phantom(48, 41) - 60 * (create_phantom(48, 41) == 60)
    )
    expected = sigpy.mri.app.EspiritCalib(kspace[0].numpy(), show_pbar=False).run()
    actual = hb.MRI.from_kspace(kspace)
    assert torch.equal(actual.mask, sampling_mask)
    assert compute_relative_error(actual.maps, torch.from_numpy(expected)) < 1e-2


def test_power_iteration_converges_on_small_phantom():
    coil_images = sigpy.mri.birdcage_maps((4, 33, 35)) * sigpy.shepp_logan((33, 35))
    kspace = sigpy.fft(coil_images, axes=(1, 2))

    def compute_projection_error(maps):
        return np.linalg.norm(maps * (maps.conj() * coil_images).sum(0) - coil_images)

    expected = sigpy.mri.app.EspiritCalib(kspace, show_pbar=False).run()
    actual = hb.MRI.from_kspace(torch.from_numpy(kspace)[None]).maps.numpy()
    assert compute_projection_error(actual) < 1.05 * compute_projection_error(expected)


@pytest.mark.parametrize(("sigma", "centre_width"), [(0.12, 20), (0.01, 10), (0.04, 8)])
def test_maps_are_nearly_as_good_as_the_true_ones(sigma, centre_width):
    truth, maps = create_anatomy("moon", 48), create_birdcage_maps(8, 48, 48)
    mask = create_line_mask(48, centre_width)
    kspace = simulate_cartesian(maps * truth, mask, sigma)[None]
    operator = hb.MRI.from_kspace(kspace)
    assert (operator.maps.norm(dim=0)[truth > 0] > 0.999).all()
    estimated, known = (
        score_magnitude(hb.reconstruct(kspace, A, sigma, tol=5e-3).x, truth)
        for A in (operator, hb.MRI(mask, maps * maps[0].sgn().conj()))
    )
    assert estimated > known - 1


def test_disconnected_first_coil_leaves_the_other_maps_intact():
    truth, maps = create_anatomy(), create_birdcage_maps(4, 32, 32)
    kspace = simulate_cartesian(maps * truth, torch.ones(32, 32), 0.002)
    estimated = hb.MRI.from_kspace(torch.cat([0 * kspace[:1], kspace])[None]).maps
    expected = maps * maps[0].sgn().conj()
    assert compute_relative_error(estimated[1:] * truth, expected * truth) < 0.03


def test_each_scan_of_a_batch_has_its_own_maps():
    maps, mask = create_birdcage_maps(4, 32, 32), create_line_mask(32, 12)
    kspace = simulate_cartesian(torch.stack([maps, maps.mT]) * create_anatomy(), mask, 0.01)
    x = hb.reconstruct(kspace, hb.MRI.from_kspace(kspace), 0.01, tol=5e-3).x
    expected = hb.reconstruct(kspace[1:], hb.MRI.from_kspace(kspace[1:]), 0.01, tol=5e-3).x
    assert compute_relative_error(x[1:], expected) < 1e-2

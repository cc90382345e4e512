"""Analytic inversion of analytic line integrals."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal
from tests.operators.ct.analytic import create_blobs, integrate_blobs
from torch_hbmap.operators.ct import filtered_back_projection

SCANS = {
    "full": torch.arange(0.0, 360, 3),
    "short": torch.arange(300.0, 540, 2),
    "reversed": -torch.arange(0.0, 280, 2),
    "two turns": torch.arange(0.0, 720, 3),
    "golden angle": 137.5078 * torch.arange(200),
    "uneven": torch.cat([torch.arange(0.0, 90, 1), torch.arange(90.0, 360, 3)]),
}


@pytest.mark.parametrize("angles", SCANS.values(), ids=SCANS)
@pytest.mark.parametrize("source_distance", [80, 1e8])
def test_first_guess_inverts_any_complete_scan(angles, source_distance):
    if source_distance == 80:
        operator, spacing = hb.FanBeam(64, angles, 80, 40, 80, 1.3, 38.4), 1.3
    else:
        operator, spacing = hb.Radon(64, angles, 38.4, 80), 1.0
    offsets = spacing * (torch.arange(80) - 38.4)
    y = integrate_blobs((64, 64), angles, source_distance, 40, offsets)
    assert compute_relative_error(operator.first_guess(y), create_blobs((64, 64))) < 0.03


def test_fdk_inverts_a_narrow_cone():
    shape, offsets = (24, 40, 40), 1.5 * (torch.arange(44) - 22)
    y = integrate_blobs(shape, SCANS["full"], 120, 60, offsets, offsets[8:-6])
    x = hb.ConeBeam(shape, SCANS["full"], 120, 60, (30, 44), 1.5, center_row=14).first_guess(y)
    assert compute_relative_error(x, create_blobs(shape)) < 0.06


def test_gradient_passes_through_chunks_of_views(monkeypatch):
    monkeypatch.setattr(filtered_back_projection, "_CHUNK_VALUE_COUNT", 1)
    operator = hb.ConeBeam((3, 4, 4), [0, 100, 200], 9, 4, (3, 5))
    y = draw_normal(1, 1, 3, 3, 5).requires_grad_()
    assert torch.autograd.gradcheck(operator.first_guess, y, fast_mode=True)

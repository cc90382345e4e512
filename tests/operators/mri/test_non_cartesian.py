"""Non-Cartesian MRI against the dense non-uniform DFT and SigPy."""

import math

import pytest
import sigpy.mri
import torch

import torch_hbmap as hb
from tests.catalogue import (
    build_dense_matrix,
    compute_relative_error,
    create_coil_maps,
    create_trajectory,
    draw_normal,
)
from tests.mri_scans import (
    build_dft_matrix,
    create_anatomy,
    create_birdcage_maps,
    create_spokes,
    score_magnitude,
    simulate_trajectory,
)
from torch_hbmap.operators.mri.non_cartesian import _ToeplitzEncoding

SHAPES = [(11,), (12, 12), (9, 14), (5, 6, 7)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_forward_adjoint_and_toeplitz_match_dense_dft(shape, dtype):
    trajectory, maps = create_trajectory(shape), create_coil_maps(shape)
    matrix = (build_dft_matrix(trajectory, shape) * maps.flatten(1)[:, None]).flatten(0, 1)
    operator, x = (
        hb.NonCartesianMRI(trajectory, shape, maps),
        draw_normal(2, 1, *shape, dtype=dtype),
    )
    y = x.flatten(1).cdouble() @ matrix.T
    back_projection = operator.adjoint(y.view(2, 3, 6, 9).to(dtype))
    assert compute_relative_error(operator(x).flatten(1), y) < 1e-4
    for actual in (back_projection, operator.prepare(x).apply_normal(x)):
        assert actual.dtype == dtype
        assert compute_relative_error(actual.flatten(1), y @ matrix.conj()) < 1e-4


@pytest.mark.parametrize("shape", [(12, 10), (6, 8, 7)])
def test_convention_matches_sigpy(shape):
    trajectory, x = create_trajectory(shape), draw_normal(1, 2, *shape, dtype=torch.complex128)
    expected = sigpy.nufft(x.numpy(), trajectory.numpy(), oversamp=2, width=6)
    actual = hb.NonCartesianMRI(trajectory, shape)(x)
    assert compute_relative_error(actual, torch.from_numpy(expected)) < 1e-4


def test_grid_trajectory_is_cartesian_mri():
    trajectory = torch.cartesian_prod(torch.arange(-4.0, 5), torch.arange(-4.0, 4)).view(9, 8, 2)
    operator, x = hb.NonCartesianMRI(trajectory, (9, 8)), draw_normal(1, 1, 9, 8) + 1j
    y = hb.MRI(torch.ones(9, 8))(x)
    assert compute_relative_error(operator(x), y) < 1e-4
    assert compute_relative_error(operator.first_guess(y), x) < 1e-3


def test_density_compensation_inverts_a_dense_radial_scan():
    truth, trajectory = create_anatomy(), create_spokes(52, 32)
    y = simulate_trajectory(truth[None], trajectory, 0)[None]
    x = hb.NonCartesianMRI(trajectory, (32, 32)).first_guess(y)
    assert compute_relative_error(x[0, 0], truth) < 0.12


def test_bound_of_each_sample_dominates_its_normal_operator():
    maps = torch.stack([create_birdcage_maps(4, 12, 12), 3 * create_birdcage_maps(4, 12, 12).real])
    trajectory, like = create_spokes(9, 12), torch.zeros(2, 1, 12, 12, dtype=torch.complex64)
    bound = hb.NonCartesianMRI(trajectory, (12, 12), maps).gram_bound(like)
    for sample_maps, eigenvalues in zip(maps, bound.eigenvalues, strict=True):
        operator = hb.NonCartesianMRI(trajectory, (12, 12), sample_maps)
        root = eigenvalues.rsqrt()
        matrix = build_dense_matrix(lambda x, A=operator, r=root: A(bound.filter(x, r)), like)
        assert 0.9 < torch.linalg.matrix_norm(matrix, 2) ** 2 <= 1


def test_quadratic_prior_matches_dense_solve():
    trajectory, maps = create_spokes(7, 12).double(), create_birdcage_maps(3, 12, 12).cdouble()
    matrix = (build_dft_matrix(trajectory, (12, 12)) * maps.flatten(1)[:, None]).flatten(0, 1)
    y = draw_normal(1, 3, 7, 24, dtype=torch.complex128)
    prior, like = hb.SquaredL2(hb.FiniteDifference()), torch.zeros(1, 1, 12, 12).cdouble()
    difference = build_dense_matrix(prior.transform, like)
    curvature = (
        2 * prior.value(like + torch.eye(12)) / prior.transform(like + torch.eye(12)).norm() ** 2
    )
    normal = matrix.mH @ matrix + 0.3 * curvature * difference.mH @ difference
    expected = torch.linalg.solve(normal, matrix.mH @ y.flatten())
    x = hb.reconstruct(
        y, hb.NonCartesianMRI(trajectory, (12, 12), maps), 1.0, prior, 0.3, tol=1e-5
    ).x
    assert compute_relative_error(x.flatten(), expected) < 1e-3


def test_preconditioner_and_toeplitz_form_keep_the_minimiser(monkeypatch):
    trajectory, maps = create_spokes(16, 32), create_birdcage_maps(4, 32, 32)
    y = simulate_trajectory(maps * create_anatomy(), trajectory, 0.02)[None]
    operator = hb.NonCartesianMRI(trajectory, (32, 32), maps)
    result = hb.reconstruct(y, operator, 1.0, rule=0.01)
    monkeypatch.setattr(_ToeplitzEncoding, "has_fast_normal", False)
    assert compute_relative_error(hb.reconstruct(y, operator, 1.0, rule=0.01).x, result.x) < 1e-3
    monkeypatch.setattr(hb.NonCartesianMRI, "gram_bound", hb.Operator.gram_bound)
    unpreconditioned = hb.reconstruct(y, operator, 1.0, rule=0.01)
    assert compute_relative_error(unpreconditioned.x, result.x) < 3e-3
    assert 1.5 * result.iterations < unpreconditioned.iterations


def create_undersampled_spiral(size):
    """Return four arms that are 1.5 cycles apart, also at the centre."""
    radii = torch.linspace(0, 1, 300).sqrt() * size / 2
    return torch.view_as_real(
        radii * torch.exp(2j * math.pi * (radii / 6 + torch.arange(4)[:, None] / 4))
    )


@pytest.mark.parametrize("trajectory", [create_spokes(12, 32), create_undersampled_spiral(32)])
def test_estimated_maps_come_close_to_the_true_ones(trajectory):
    truth, maps = create_anatomy("camera"), create_birdcage_maps(6, 32, 32)
    y = simulate_trajectory(maps * truth, trajectory, 0.02)[None]
    known = hb.reconstruct(y, hb.NonCartesianMRI(trajectory, (32, 32), maps))
    estimated = hb.reconstruct(y, hb.NonCartesianMRI.from_kspace(y, trajectory, (32, 32)))
    assert known.sigma.item() == pytest.approx(0.02, rel=0.1)
    assert score_magnitude(estimated.x, truth) > max(score_magnitude(known.x, truth) - 1.5, 27)


def test_volume_is_reconstructed_with_estimated_maps():
    shape = 10, 12, 12
    offsets = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in shape))
    truth = (offsets.norm(dim=1) < 0.75).float().view(shape)
    trajectory = torch.from_numpy(sigpy.mri.radial((150, 12, 3), shape)).float()
    y = simulate_trajectory(create_birdcage_maps(4, *shape) * truth, trajectory, 0.02)[None]
    x = hb.reconstruct(y, hb.NonCartesianMRI.from_kspace(y, trajectory, shape), 0.02, tol=1e-2).x
    assert score_magnitude(x, truth) > 28


def test_each_sample_is_solved_with_its_own_maps():
    trajectory, maps = create_spokes(10, 16), create_birdcage_maps(4, 16, 16)
    maps, truth = torch.stack([maps, 2 * maps.flip(1)]), create_anatomy(size=16)
    y = torch.stack([simulate_trajectory(one * truth, trajectory, 0.02) for one in maps])
    x = hb.reconstruct(y, hb.NonCartesianMRI(trajectory, (16, 16), maps), 0.02).x
    expected = hb.reconstruct(y[1:], hb.NonCartesianMRI(trajectory, (16, 16), maps[1]), 0.02).x
    assert compute_relative_error(x[1:], expected) < 5e-3


def test_loading_a_trajectory_replaces_the_interpolation():
    trajectory, x = create_trajectory((9, 8)), draw_normal(1, 1, 9, 8)
    source, operator = (hb.NonCartesianMRI(k, (9, 8)) for k in (trajectory, trajectory / 2))
    operator.load_state_dict(source.state_dict())
    assert torch.equal(operator(x), source(x))


SPOKES = create_spokes(8, 32)
KSPACE = draw_normal(1, 2, 8, 64, dtype=torch.complex64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.NonCartesianMRI(SPOKES / 32, (32, 32)), "cycles per field of view"),
        (lambda: hb.NonCartesianMRI(SPOKES * math.pi / 16, (32, 32)), "radians"),
        (lambda: hb.NonCartesianMRI(SPOKES * 5, (32, 32)), "spans ±\\(16, 16\\)"),
        (lambda: hb.NonCartesianMRI(SPOKES.movedim(-1, 0), (32, 32)), r"\(\*samples, 2\)"),
        (lambda: hb.NonCartesianMRI(SPOKES * torch.nan, (32, 32)), "NaN"),
        (lambda: hb.NonCartesianMRI(SPOKES, (32, 32), torch.ones(2, 32, 30)), "maps has shape"),
        (lambda: hb.NonCartesianMRI(SPOKES, (32, 32)).adjoint(KSPACE.mT), "8, 64"),
        (lambda: hb.NonCartesianMRI.from_kspace(0 * KSPACE, SPOKES, (32, 32)), "all zero"),
        (
            lambda: hb.NonCartesianMRI(SPOKES, (32, 32), torch.ones(3, 2, 32, 32)).adjoint(KSPACE),
            "one set for each of 3",
        ),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

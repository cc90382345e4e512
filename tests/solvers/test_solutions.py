"""Each solver against independent solutions."""

import pytest
import torch

import torch_hbmap as hb
from tests import reference
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    MEASUREMENTS,
    add_shifted_copy,
    build_dense_matrix,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)


def solve_weighted(y, operator, prior, weight, solver, **settings):
    return hb.reconstruct(y, operator, 1.0, prior, weight, solver, **settings).x


@pytest.mark.parametrize("name", ["identity", "sensing", "function"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_each_prior_matches_cvxpy(solver, prior, name, dtype):
    truth = create_phantom(7, 6) / 50 + draw_normal(1, 2, 7, 6, dtype=dtype)
    operator = MEASUREMENTS[name]((7, 6))
    y = simulate_measurement(truth, operator, 0.3)
    expected = reference.minimise(y, operator, prior, 0.4, truth)
    assert (
        compute_relative_error(solve_weighted(y, operator, prior, 0.4, solver, tol=1e-4), expected)
        < 5e-4
    )


def test_each_operator_matches_cvxpy(solver, make_measurement):
    truth, operator, prior = create_phantom(9, 8), make_measurement((9, 8)), hb.TotalVariation()
    y = simulate_measurement(truth, operator, 10)
    expected = reference.minimise(y, operator, prior, 8.0, truth)
    assert (
        compute_relative_error(solve_weighted(y, operator, prior, 8.0, solver, tol=1e-4), expected)
        < 5e-4
    )


@pytest.mark.parametrize("name", FIXED_SHAPE_CASES)
def test_operators_of_one_shape_match_cvxpy(solver, name):
    (operator, truth), prior = FIXED_SHAPE_CASES[name](), hb.TotalVariation()
    y = simulate_measurement(truth, operator, 10)
    expected = reference.minimise(y, operator, prior, 8.0, truth)
    assert (
        compute_relative_error(solve_weighted(y, operator, prior, 8.0, solver, tol=1e-4), expected)
        < 5e-4
    )


def test_transform_without_capabilities_matches_cvxpy(solver):
    y, prior = draw_normal(1, 1, 6, 6), hb.L1(hb.FunctionOperator(add_shifted_copy, (6, 6)))
    expected = reference.minimise(y, hb.Identity(), prior, 0.3, y)
    assert (
        compute_relative_error(
            solve_weighted(y, hb.Identity(), prior, 0.3, solver, tol=1e-4), expected
        )
        < 5e-4
    )


@pytest.mark.parametrize("transform", [hb.Identity(), hb.FiniteDifference()])
def test_tikhonov_matches_its_closed_form(solver, make_measurement, transform):
    truth, operator = create_phantom(8, 7), make_measurement((8, 7))
    y, sigma, lam = simulate_measurement(truth, operator, 5), 5.0, 0.004
    a, psi = build_dense_matrix(operator, truth), build_dense_matrix(transform, truth)
    normal = a.T @ a / sigma**2 + 2 * lam * psi.T @ psi
    expected = torch.linalg.solve(normal, a.T @ y.flatten() / sigma**2)
    result = hb.reconstruct(y, operator, sigma, hb.SquaredL2(transform), lam, solver, tol=1e-8)
    assert compute_relative_error(result.x.flatten(), expected) < 1e-7


@pytest.mark.parametrize("name", ["sensing", "matrix"])
def test_no_noise_is_the_constrained_problem(solver, name):
    truth, operator = (
        create_phantom(8, 8) + 10 * draw_normal(1, 1, 8, 8),
        MEASUREMENTS[name]((8, 8)),
    )
    expected = reference.minimise(operator(truth), operator, hb.TotalVariation(), 0, truth)
    result = hb.reconstruct(operator(truth), operator, 0.0, solver=solver, tol=1e-4)
    assert compute_relative_error(result.x, expected) < 5e-4


def test_forward_backward_refuses_vanishing_step():
    operator, solver = MEASUREMENTS["function"]((8, 8)), hb.GeneralizedForwardBackward()
    with pytest.raises(ValueError, match="Use PrimalDual"):
        hb.reconstruct(operator(create_phantom(8, 8)), operator, 0.0, solver=solver)


@pytest.mark.parametrize("name", ["identity", "sensing", "function"])
def test_reusing_memory_changes_no_iterate(solver, prior, name):
    operator = MEASUREMENTS[name]((8, 8))
    y = simulate_measurement(create_phantom(8, 8), operator, 10)
    model = hb.Reconstructor(prior, hb.HierarchicalLambda(), solver, tol=0, max_iter=12)
    recorded = model(y.clone().requires_grad_(), operator, 10.0).x
    assert recorded.requires_grad
    torch.testing.assert_close(model(y, operator, 10.0).x, recorded)
    assert torch.equal(y, simulate_measurement(create_phantom(8, 8), operator, 10))

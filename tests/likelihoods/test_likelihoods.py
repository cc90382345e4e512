"""Weights, Poisson noise and the constraint x ≥ 0, against CVXPY."""

import cvxpy as cp
import pytest
import torch

import torch_hbmap as hb
from tests import reference
from tests.catalogue import (
    MEASUREMENTS,
    build_dense_matrix,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from tests.noise.dispatch import Float64Recorder
from tests.solvers.test_gradients import SHAPE, TRUTH, check_gradients

OPERATOR_NAMES = ["identity", "blur", "blur-circular", "inpainting", "function"]
SMALL_IMAGE = (create_phantom(8, 7) - 60).relu() / 10


def solve_with_cvxpy(data_term, operator, lam, nonnegative, prior=None):
    x = cp.Variable(SMALL_IMAGE.numel(), nonneg=nonnegative)
    h = reference.penalty(prior or hb.TotalVariation(), x, SMALL_IMAGE)
    cp.Problem(
        cp.Minimize(data_term(build_dense_matrix(operator, SMALL_IMAGE).numpy() @ x) + lam * h)
    ).solve(cp.CLARABEL)
    return torch.from_numpy(x.value).view(SMALL_IMAGE.shape)


def draw_counts(mean, gain=1.0):
    return gain * torch.poisson(mean.relu() / gain, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("prior", [hb.TotalVariation(), hb.TGV()])
def test_weighted_gaussian_matches_cvxpy(name, nonnegative, prior):
    operator = MEASUREMENTS[name]((8, 7))
    y = simulate_measurement(SMALL_IMAGE, operator, 2)
    weights = 0.2 + draw_normal(*y.shape[2:], seed=5).square()

    def data_term(z):
        return weights.flatten().numpy() @ cp.square(z - y.flatten().numpy()) / (2 * 2**2)

    settings = {"likelihood": hb.Gaussian(weights), "nonnegative": nonnegative, "tol": 1e-5}
    x = hb.reconstruct(y, operator, 2.0, prior, 0.1, max_iter=50_000, **settings).x
    assert (
        compute_relative_error(x, solve_with_cvxpy(data_term, operator, 0.1, nonnegative, prior))
        < 1e-3
    )
    assert (x.min() >= 0) == nonnegative


@pytest.mark.parametrize("name", OPERATOR_NAMES)
@pytest.mark.parametrize(("gain", "background"), [(1.0, 0.0), (0.3, 2.0)])
def test_poisson_matches_cvxpy(name, gain, background):
    operator = MEASUREMENTS[name]((8, 7))
    measured = (build_dense_matrix(operator, SMALL_IMAGE).abs().sum(1) > 0).numpy()
    y = draw_counts(operator(SMALL_IMAGE) + background, gain)

    def data_term(z):
        return cp.sum(cp.kl_div(y.flatten().numpy()[measured], z[measured] + background)) / gain

    likelihood = hb.Poisson(gain, background)
    x = hb.reconstruct(y, operator, rule=0.3, likelihood=likelihood, nonnegative=True, tol=1e-5).x
    assert compute_relative_error(x, solve_with_cvxpy(data_term, operator, 0.3, True)) < 1e-3


@pytest.mark.parametrize("name", ["identity", "blur"])
@pytest.mark.parametrize("gain", [2.0, 40.0])
def test_default_rule_is_near_optimal_for_poisson_noise_in_any_units(photo, name, gain):
    operator = MEASUREMENTS[name]((64, 64))
    y, settings = draw_counts(operator(photo) + 5, gain), {"likelihood": hb.Poisson(gain, 5)}
    x = hb.reconstruct(y, operator, **settings).x
    oracle = hb.reconstruct(y, operator, rule=hb.Oracle(photo), **settings).x
    assert compute_psnr(x, photo) > compute_psnr(oracle, photo) - 0.3
    scaled = hb.reconstruct(y / 1e4, operator, likelihood=hb.Poisson(gain / 1e4, 5e-4)).x
    assert compute_relative_error(1e4 * scaled, x) < 5e-3


def test_weights_may_differ_by_sample(photo):
    y, weights = (
        simulate_measurement(photo, hb.Identity(), 20).repeat(2, 1, 1, 1),
        draw_normal(2, 1, 64, 64).relu(),
    )
    y = y.where(weights > 0, torch.nan)
    batched = hb.reconstruct(y, hb.Identity(), 20.0, likelihood=hb.Gaussian(weights)).x
    single = hb.reconstruct(y[1:], hb.Identity(), 20.0, likelihood=hb.Gaussian(weights[1:])).x
    assert compute_relative_error(batched[1:], single) < 5e-3


@pytest.mark.parametrize("case", ["poisson", "weights", "constraint"])
def test_gradients_match_finite_differences(case):
    operator = MEASUREMENTS["blur-circular"](SHAPE) if case == "constraint" else hb.Identity()
    y = draw_counts(operator(TRUTH)) + (-70 if case == "constraint" else 1)
    settings = {
        "poisson": {"likelihood": hb.Poisson(1.5, 3.0)},
        "weights": {"likelihood": hb.Gaussian(0.3 + draw_normal(*SHAPE).square())},
        "constraint": {"nonnegative": True},
    }[case]

    def reconstruct_with_settings(y, **options):
        return hb.reconstruct(
            y, operator, 10.0, rule=hb.HierarchicalLambda(), **settings, **options
        )

    check_gradients(reconstruct_with_settings, y, y - operator(TRUTH))


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (SMALL_IMAGE - 1, {"likelihood": hb.Poisson()}, "negative counts"),
        (SMALL_IMAGE + 0j, {"likelihood": hb.Poisson()}, "complex"),
        (SMALL_IMAGE + 0j, {"nonnegative": True}, "needs a real x"),
        (SMALL_IMAGE, {"likelihood": hb.Gaussian(torch.ones(3, 3))}, "weights has shape"),
        (
            SMALL_IMAGE,
            {"nonnegative": True, "solver": hb.GeneralizedForwardBackward()},
            "PrimalDual",
        ),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause(y, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hb.reconstruct(y, hb.Identity(), **settings)


def test_unit_weights_equal_no_weights():
    y, operator = draw_normal(2, 1, 6, 5), hb.Identity()
    actual_y, actual_operator, _ = hb.Gaussian(torch.ones(6, 5)).standardise(y, operator, None)
    assert actual_y is y
    assert actual_operator is operator


def test_unit_weights_that_require_a_gradient_receive_one():
    y, weights = draw_normal(1, 1, 6, 5), torch.ones(6, 5, dtype=torch.float64, requires_grad=True)
    hb.Gaussian(weights).standardise(y, hb.Identity(), None)[0].square().sum().backward()
    torch.testing.assert_close(weights.grad, y[0, 0].square())


def compute_poisson_prox(unit, step, dtype):
    """Return the conjugate prox and σ/unit for data in the given unit."""
    likelihood = hb.Poisson(2 * unit, 3 * unit)
    counts = (unit * draw_counts(20 * SMALL_IMAGE + 3, 2.0)).to(dtype)
    y, _, sigma = likelihood.standardise(counts, hb.Identity(), None)
    z, scale = draw_normal(*y.shape).to(dtype), y.new_full((1, 1, 1, 1), unit)
    return likelihood.conjugate_prox(z, step / scale, y, scale, sigma), sigma / unit


@pytest.mark.parametrize("unit", [1e-14, 1.0, 1e13])
@pytest.mark.parametrize("step", [1e-9, 1e-2, 1.0])
def test_poisson_is_scale_invariant_in_float32(unit, step):
    actual = compute_poisson_prox(unit, step, torch.float32)
    expected = compute_poisson_prox(1.0, step, torch.float64)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_dtype=False)


def test_poisson_needs_no_float64():
    likelihood, y = hb.Poisson(2.0, 0.1), SMALL_IMAGE.float()
    with Float64Recorder() as recorder:
        y, _, sigma = likelihood.standardise(y, hb.Identity(), None)
        likelihood.conjugate_prox(y, sigma, y, sigma, sigma)
        likelihood.variances(y)
    assert recorder.operations == []
    assert likelihood.state_dict()["background"].dtype == torch.float32

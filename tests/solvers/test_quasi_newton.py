import numpy as np
import pytest
import scipy.optimize
import torch

import torch_hbmap as hb
from tests.catalogue import FIXED_SHAPE_CASES, create_phantom, draw_normal
from tests.host_sync import HostSyncRecorder
from torch_hbmap.solvers.solve_iteration import SolveIteration

SHAPE = (8, 7)
WEIGHT = 0.05


class Charbonnier(hb.SmoothPrior):
    """A smooth convex approximation of anisotropic total variation."""

    convex = True
    scale = 0.5
    curvature = 2.0

    def __init__(self):
        super().__init__(hb.FiniteDifference())
        self.exponent = torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64), False)

    def penalty(self, z):
        return ((1 + (z * z.conj()).real) ** self.exponent).flatten(1).sum(1)


def solve(y, operator, weight=WEIGHT, prior=None, **settings):
    settings = {"tol": 1e-9} | settings
    return hb.reconstruct(y, operator, 1.0, prior or Charbonnier(), weight, **settings)


def minimise_with_scipy(compute_objective, like, lower_bound=None):
    def evaluate(values):
        leaf = torch.tensor(values, requires_grad=True)
        x = torch.view_as_complex(leaf.view(-1, 2)) if like.is_complex() else leaf
        value = compute_objective(x.view(like.shape))
        return value.item(), torch.autograd.grad(value, leaf)[0].numpy()

    start = np.ones(like.numel() * (1 + like.is_complex()))
    options = {"ftol": 0, "gtol": 1e-10, "maxcor": 30}
    bounds = [(lower_bound, None)] * len(start)
    result = scipy.optimize.minimize(evaluate, start, jac=True, bounds=bounds, options=options)
    x = torch.from_numpy(result.x)
    return (torch.view_as_complex(x.view(-1, 2)) if like.is_complex() else x).view(like.shape)


def assert_matches_scipy(operator, x, nonnegative=False):
    clean = operator(x)
    y = clean + 0.1 * clean * draw_normal(*clean.shape)
    result = solve(y, operator, nonnegative=nonnegative)

    def compute_objective(x):
        residual = operator(x) - y
        return (residual * residual.conj()).real.sum() / 2 + WEIGHT * Charbonnier().value(x).sum()

    expected = minimise_with_scipy(compute_objective, x, 0 if nonnegative else None)
    assert result.converged.all()
    torch.testing.assert_close(result.x, expected, atol=1e-4, rtol=0)
    return result.x


def test_solution_matches_scipy(make_measurement):
    assert_matches_scipy(make_measurement(SHAPE), create_phantom(*SHAPE))


@pytest.mark.parametrize("name", ["mri-coils", "mri-3d", "radon", "blocks"])
def test_solution_matches_scipy_for_special_operators(name):
    assert_matches_scipy(*FIXED_SHAPE_CASES[name]())


@pytest.mark.parametrize("operator", [hb.Identity(), hb.CompressiveSensing(SHAPE, 0.5)])
def test_nonnegative_solution_matches_scipy(operator):
    x = create_phantom(*SHAPE)
    assert (assert_matches_scipy(operator, x - x.mean(), nonnegative=True) == 0).any()


def test_poisson_solution_matches_scipy():
    generator, gain, background = torch.Generator().manual_seed(0), 0.3, 0.5
    y = gain * torch.poisson((create_phantom(*SHAPE).abs() + background) / gain, generator)
    likelihood = hb.Poisson(gain, background)
    result = solve(y, hb.Identity(), 2.0, likelihood=likelihood, nonnegative=True)

    def compute_objective(x):
        mean = x + background
        return (mean - y * mean.log()).sum() / gain + 2 * Charbonnier().value(x).sum()

    expected = minimise_with_scipy(compute_objective, y, 0)
    torch.testing.assert_close(result.x, expected, atol=1e-4, rtol=0)


def test_poisson_divergence_has_its_gradient_below_the_variance_floor():
    y, sigma = torch.tensor([[[0.0, 0, 1, 2, 9]]]).double(), torch.tensor([1.5]).double()
    prediction = torch.tensor([[[-1, 3, 0.01, -2, 4]]]).double().requires_grad_()
    value, gradient = hb.Poisson().compute_divergence(prediction, y, sigma)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), prediction)[0])


def test_zero_weight_satisfies_the_measurements():
    operator = hb.CompressiveSensing(SHAPE, 0.5)
    y = operator(create_phantom(*SHAPE)).float()
    result = solve(y, operator, 0.0, tol=1e-4)
    assert result.converged.all()
    assert (operator(result.x) - y).norm() < 1e-4 * y.norm()


def test_each_sample_equals_its_own_solve():
    y, weights = create_phantom(*SHAPE) + draw_normal(3, 1, *SHAPE), torch.tensor([0.01, 0.3, 5.0])
    batch = solve(y, hb.Identity(), weights)
    for index, weight in enumerate(weights):
        torch.testing.assert_close(batch.x[[index]], solve(y[[index]], hb.Identity(), weight).x)


@pytest.mark.parametrize("gradient", ["implicit", "unrolled"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_gradient_matches_finite_differences(gradient, nonnegative):
    x, prior = create_phantom(*SHAPE), Charbonnier()
    kernel, weight = 1 + draw_normal(3, 2).abs(), torch.tensor(WEIGHT, dtype=torch.float64)
    y = hb.Blur(kernel, "circular")(x - x.mean())

    def compute_loss(y, kernel, weight, exponent):
        del prior.exponent
        prior.exponent = exponent
        settings = {"gradient": gradient, "nonnegative": nonnegative, "tol": 1e-11}
        return (solve(y, hb.Blur(kernel, "circular"), weight, prior, **settings).x * x).sum()

    inputs = [tensor.clone().requires_grad_() for tensor in (y, kernel, weight, prior.exponent)]
    assert torch.autograd.gradcheck(compute_loss, inputs, eps=1e-5, rtol=1e-3, fast_mode=True)


def test_prox_and_its_gradient_equal_those_of_denoising():
    y = (create_phantom(*SHAPE) + draw_normal(1, 1, *SHAPE)).requires_grad_()
    outputs = Charbonnier()(y, 0.2), solve(y, hb.Identity(), 0.2).x
    gradients = [torch.autograd.grad(output.square().sum(), y)[0] for output in outputs]
    torch.testing.assert_close(*outputs, atol=1e-3 * y.abs().max().item(), rtol=0)
    torch.testing.assert_close(*gradients, atol=3e-3 * y.abs().max().item(), rtol=0)


@pytest.mark.parametrize("likelihood", [hb.Gaussian(), hb.Poisson()])
def test_step_has_no_host_sync(monkeypatch, likelihood):
    advance, operations = SolveIteration.advance, []

    def advance_recorded(iteration, *arguments):
        with HostSyncRecorder() as recorder:
            state = advance(iteration, *arguments)
        if isinstance(iteration.solver, hb.QuasiNewton):
            operations.append(recorder.operations)
        return state

    monkeypatch.setattr(SolveIteration, "advance", advance_recorded)
    operator = hb.Blur(torch.ones(2, 2), "circular")
    y = operator(create_phantom(*SHAPE).abs())
    solve(y, operator, likelihood=likelihood, nonnegative=True, tol=0, max_iter=4)
    assert operations == [[], []]


def test_iteration_limit_is_reported():
    with pytest.warns(hb.ConvergenceWarning, match="max_iter"):
        result = solve(draw_normal(1, 1, *SHAPE), hb.Identity(), max_iter=2)
    assert result.status == (hb.Status.MAX_ITER,)


def test_non_finite_energy_is_reported():
    prior = Charbonnier()
    prior.exponent.fill_(torch.nan)
    with pytest.warns(hb.ConvergenceWarning, match="diverged"):
        assert solve(draw_normal(1, 1, *SHAPE), hb.Identity(), prior=prior).status == ("diverged",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": Charbonnier()}, "Charbonnier, which does not define choose_parameters"),
        ({"prior": hb.TotalVariation(), "solver": hb.QuasiNewton()}, "requires a SmoothPrior"),
        ({"prior": Charbonnier(), "solver": hb.GeneralizedForwardBackward()}, "only a gradient"),
        ({"prior": Charbonnier() + hb.TotalVariation(), "rule": 0.1}, "term of a Sum"),
    ],
)
def test_unsupported_combinations_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        hb.reconstruct(draw_normal(1, 1, *SHAPE), hb.Identity(), 1.0, **settings)

"""Both gradient modes against finite differences of tight solves."""

import pytest
import torch
from torch import nn

import torch_hbmap as hb
from tests.catalogue import (
    FIXED_SHAPE_CASES,
    MEASUREMENTS,
    add_shifted_copy,
    create_kernel,
    create_phantom,
    draw_normal,
    simulate_measurement,
)

SHAPE, SIGMA = (12, 12), 10.0
MODES = ["implicit", "unrolled"]
TRUTH = create_phantom(*SHAPE) + 10 * draw_normal(1, 1, *SHAPE, seed=3)


def compute_losses(result, truth):
    """Return one scalar function of x and one of λ."""
    return (result.x - truth).abs().square().mean(), result.lam.sum()


def compute_finite_difference(run_solver, point, direction, truth=TRUTH, step=1e-5):
    with torch.no_grad():
        upper, lower = (
            compute_losses(
                run_solver(point + sign * step * direction, tol=1e-10, max_iter=50_000), truth
            )
            for sign in (1, -1)
        )
    return [((a - b) / (2 * step)).item() for a, b in zip(upper, lower, strict=True)]


def compute_derivative(run_solver, point, direction, truth=TRUTH, **settings):
    point = point.clone().requires_grad_()
    slopes = (
        torch.autograd.grad(value + 0 * point.sum(), point, retain_graph=True)[0]
        for value in compute_losses(run_solver(point, **settings), truth)
    )
    return [(slope * direction).sum().item() for slope in slopes]


def check_gradients(run_solver, point, direction=None, solvers=(None,), truth=TRUTH):
    point = torch.as_tensor(point, dtype=torch.float64)
    direction = point if direction is None else direction
    expected = compute_finite_difference(run_solver, point, direction, truth)
    for gradient in MODES:
        for solver in solvers:
            actual = compute_derivative(
                run_solver, point, direction, truth, gradient=gradient, solver=solver
            )
            assert actual == pytest.approx(expected, rel=0.01), (gradient, solver)
        actual = compute_derivative(run_solver, point.float(), direction, truth, gradient=gradient)
        assert actual == pytest.approx(expected, rel=0.05), gradient


@pytest.mark.parametrize("operator", [hb.Identity(), hb.CompressiveSensing(SHAPE)])
@pytest.mark.parametrize("name", ["y", "sigma", "alpha", "beta", "lam"])
def test_each_input(operator, name):
    y = simulate_measurement(TRUTH, operator, SIGMA)
    inputs = {"y": y, "sigma": SIGMA, "alpha": 30.0, "beta": 900.0, "lam": 0.05}

    def run_solver(value, **settings):
        given = inputs | {name: value}
        rule = hb.HierarchicalLambda(given["alpha"], None if name == "sigma" else given["beta"])
        rule = given["lam"] if name == "lam" else rule
        y = given["y"].to(value.dtype)
        return hb.reconstruct(y, operator, given["sigma"], rule=rule, **settings)

    direction = y - operator(TRUTH) if name == "y" else None
    check_gradients(
        run_solver, inputs[name], direction, (hb.PrimalDual(), hb.GeneralizedForwardBackward())
    )


@pytest.mark.parametrize("estimator", ["joint", "marginal"])
@pytest.mark.parametrize("scheme", ["inline", "nested"])
def test_each_scheme(estimator, scheme):
    y = simulate_measurement(TRUTH, hb.Identity(), SIGMA)

    def run_solver(beta, **settings):
        rule = hb.HierarchicalLambda(1.0, beta, estimator, scheme)
        return hb.reconstruct(y.to(beta.dtype), hb.Identity(), SIGMA, rule=rule, **settings)

    check_gradients(run_solver, 500.0)


def test_each_prior(prior):
    y, rule = simulate_measurement(TRUTH, hb.Identity(), SIGMA), hb.HierarchicalLambda()

    def run_solver(sigma, **settings):
        return hb.reconstruct(y.to(sigma.dtype), hb.Identity(), sigma, prior, rule, **settings)

    check_gradients(run_solver, SIGMA)


def test_the_parameters_of_the_operator():
    matrix = draw_normal(90, 144) / 12
    y, rule = simulate_measurement(TRUTH, hb.Matrix(matrix, SHAPE), SIGMA), hb.HierarchicalLambda()

    def run_solver(entries, **settings):
        operator = hb.Matrix(entries, SHAPE)
        return hb.reconstruct(y.to(entries.dtype), operator, SIGMA, rule=rule, **settings)

    check_gradients(run_solver, matrix, draw_normal(90, 144, seed=4) / 12)


@pytest.mark.parametrize(("kind", "filters"), [(hb.GroupL2, 8), (hb.L1, 2)])
def test_the_parameters_of_the_transform(kind, filters):
    y, bank = simulate_measurement(TRUTH, hb.Identity(), SIGMA), hb.FilterBank(filters, 3)

    def run_solver(weight, **settings):
        model = hb.Reconstructor(kind(bank), hb.HierarchicalLambda(), **settings)
        arguments = (y.to(weight.dtype), hb.Identity(), SIGMA)
        return torch.func.functional_call(model, {"prior.transform.weight": weight}, arguments)

    weight = bank.weight.detach()
    check_gradients(run_solver, weight, weight * draw_normal(*weight.shape, seed=4))


def test_the_median_for_l1_sensing():
    operator, prior, errors = hb.CompressiveSensing(SHAPE), hb.L1(hb.DirectionalWavelet()), []
    for seed in range(5):
        y = simulate_measurement(TRUTH, operator, 3, seed)

        def run_solver(beta, y=y, **settings):
            rule = hb.HierarchicalLambda(beta=beta)
            return hb.reconstruct(y, operator, 3.0, prior, rule, **settings)

        beta = torch.tensor(200.0, dtype=torch.float64)
        expected = compute_finite_difference(run_solver, beta, beta)[0]
        errors.append(
            [
                compute_derivative(run_solver, beta, beta, gradient=g)[0] / expected - 1
                for g in MODES
            ]
        )
    assert (torch.tensor(errors).abs().median(0).values < 0.01).all()


def test_implicit_memory_does_not_depend_on_the_iterations():
    def count_saved_values(max_iter):
        sizes, y = [], simulate_measurement(TRUTH, hb.Identity(), SIGMA).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            rule = hb.HierarchicalLambda()
            hb.reconstruct(y, hb.Identity(), SIGMA, rule=rule, tol=0, max_iter=max_iter)
        return sum(sizes)

    assert 0 < count_saved_values(10) == count_saved_values(500)


@pytest.mark.parametrize("gradient", MODES)
def test_a_flat_image_has_finite_gradients(prior, solver, gradient):
    y = torch.cat([torch.zeros_like(TRUTH), create_phantom(*SHAPE)]).requires_grad_()
    rule = hb.HierarchicalLambda(learn=True)
    model = hb.Reconstructor(prior, rule, solver, gradient=gradient, tol=0, max_iter=20)
    result = model(y, hb.Identity(), SIGMA)
    (result.x.square().sum() + result.lam.sum()).backward()
    assert all(value.grad.isfinite().all() for value in (y, *rule.parameters()))


@pytest.mark.parametrize("gradient", MODES)
def test_a_collapsed_sample_is_reported_and_gives_no_gradient(gradient):
    y, beta = (
        simulate_measurement(TRUTH, hb.Identity(), 60).repeat(2, 1, 1, 1),
        nn.Parameter(torch.ones(2)),
    )
    model = hb.Reconstructor(rule=hb.HierarchicalLambda(beta=beta), gradient=gradient)
    with pytest.warns(hb.ConvergenceWarning, match="collapsed"):
        result = model(y, hb.Identity(), torch.tensor([200.0, 5.0]))
    with pytest.warns(hb.ConvergenceWarning, match=r"\[0\] collapsed and give no gradient"):
        result.x.square().sum().backward()
    assert beta.grad[0] == 0
    assert beta.grad[1].abs() > 0


def test_a_backward_solve_that_stops_early_is_reported():
    operator = hb.FunctionOperator(add_shifted_copy, SHAPE)
    y = simulate_measurement(TRUTH, operator, SIGMA).requires_grad_()
    with pytest.warns(hb.ConvergenceWarning, match="max_iter"):
        x = hb.reconstruct(y, operator, SIGMA, rule=0.3, max_iter=4).x
    with pytest.warns(hb.ConvergenceWarning, match="backward solve stopped early"):
        x.backward(draw_normal(*x.shape))
    assert y.grad.isfinite().all()


def test_a_diverged_sample_refuses_to_give_a_gradient():
    y = TRUTH.float().requires_grad_()
    with pytest.warns(hb.ConvergenceWarning, match="diverged"):
        x = hb.reconstruct(y, hb.Identity(), 1e30, rule=1.0).x
    with pytest.raises(RuntimeError, match="diverged and have no gradient"):
        x.sum().backward()


@pytest.mark.parametrize(
    "name",
    [*FIXED_SHAPE_CASES, "blur", "blur-reflect", "downsample", "downsample-bicubic", "inpainting"],
)
def test_each_operator(name):
    operator, truth = (
        FIXED_SHAPE_CASES[name]()
        if name in FIXED_SHAPE_CASES
        else (MEASUREMENTS[name](SHAPE), TRUTH)
    )
    y, rule = simulate_measurement(truth, operator, SIGMA), hb.HierarchicalLambda()

    def run_solver(sigma, **settings):
        dtype = sigma.dtype.to_complex() if y.is_complex() else sigma.dtype
        return hb.reconstruct(y.to(dtype), operator, sigma, rule=rule, **settings)

    check_gradients(run_solver, SIGMA, truth=truth)


@pytest.mark.parametrize("boundary", ["unknown", "circular"])
def test_a_blur_kernel(boundary):
    y = simulate_measurement(TRUTH, hb.Blur(create_kernel(SHAPE), boundary), SIGMA)

    def run_solver(taps, **settings):
        return hb.reconstruct(
            y.to(taps.dtype), hb.Blur(taps, boundary), SIGMA, rule=0.05, **settings
        )

    check_gradients(run_solver, create_kernel(SHAPE), draw_normal(3, 4, seed=7))

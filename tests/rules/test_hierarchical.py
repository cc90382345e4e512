import pytest
import torch
from scipy.optimize import brentq

import torch_hbmap as hb
from tests.catalogue import (
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)

ESTIMATORS = pytest.mark.parametrize("estimator", ["joint", "marginal"])
SCHEMES = pytest.mark.parametrize("scheme", ["inline", "nested"])


@ESTIMATORS
@SCHEMES
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_tikhonov_lambda_is_the_root_of_its_equation(solver, estimator, scheme, dtype):
    y, sigma, alpha, beta = 4 * draw_normal(1, 1, 6, dtype=dtype), 0.7, 2.5, 3.0
    shape = (12 if y.is_complex() else 6) / 2 + alpha - (estimator == "joint")
    energy = y.abs().square().sum().item()
    root = brentq(lambda lam: lam - shape / (energy / (1 + 2 * lam * sigma**2) ** 2 + beta), 0, 0.5)
    rule = hb.HierarchicalLambda(alpha, beta, estimator, scheme)
    result = hb.reconstruct(y, hb.Identity(), sigma, hb.SquaredL2(), rule, solver, tol=1e-7)
    assert result.lam.item() == pytest.approx(root, rel=1e-5)


def test_both_schemes_reach_a_solution_of_equation_6(photo, prior):
    operator = hb.CompressiveSensing((64, 64))
    y = simulate_measurement(photo, operator, 3)
    inline, nested = (
        hb.reconstruct(y, operator, 3.0, prior, hb.HierarchicalLambda(beta=1.0, scheme=scheme))
        for scheme in ("inline", "nested")
    )
    fixed = hb.reconstruct(y, operator, 3.0, prior, inline.lam).x
    lam = 64**2 / prior.degree / (prior.value(fixed).item() + 1)
    assert [inline.lam.item(), nested.lam.item()] == pytest.approx([lam, lam], rel=0.015)
    assert nested.history.iterations[-1] == nested.iterations > inline.iterations


@SCHEMES
def test_collapse_is_reported_per_sample(photo, solver, scheme):
    sigma = torch.tensor([2.0, 80.0])
    y = torch.cat([simulate_measurement(photo, hb.Identity(), s) for s in sigma])
    rule = hb.HierarchicalLambda(beta=1.0, scheme=scheme)
    with pytest.warns(hb.ConvergenceWarning, match=r"\[1\] of 2 collapsed.*beta=None"):
        result = hb.reconstruct(y, hb.Identity(), sigma, rule=rule, solver=solver)
    assert result.status == (hb.Status.CONVERGED, hb.Status.COLLAPSED)
    assert result.x.isfinite().all()


@SCHEMES
def test_default_beta_bounds_lambda(photo, scheme):
    y = simulate_measurement(photo, hb.Identity(), 80)
    result = hb.reconstruct(y, hb.Identity(), 80.0, rule=hb.HierarchicalLambda(scheme=scheme))
    assert result.weight.item() < 1.05 * 80
    assert compute_psnr(result.x, photo) > compute_psnr(y, photo) + 8


def test_the_default_beta_follows_the_scale_of_the_prior():
    y = simulate_measurement(create_phantom(16, 16), hb.Identity(), 20)
    scaled = hb.FiniteDifference() @ hb.FunctionOperator(lambda x: 30 * x, (16, 16))
    unscaled, other = (
        hb.reconstruct(y, hb.Identity(), 20.0, hb.GroupL2(transform), hb.HierarchicalLambda())
        for transform in (hb.FiniteDifference(), scaled)
    )
    assert compute_relative_error(other.x, unscaled.x) < 2e-3


@SCHEMES
@pytest.mark.parametrize(
    ("name", "lam", "score"), [("boat", 0.632, 33.25), ("mandrill", 0.216, 26.05)]
)
def test_the_papers_experiment(data, solver, scheme, name, lam, score):
    truth, operator = (
        hb.io.read(data / f"classic/{name}.png")[None],
        hb.CompressiveSensing((512, 512)),
    )
    y, prior = simulate_measurement(truth, operator, 10**0.5), hb.L1(hb.DirectionalWavelet())
    # The estimators differ by one part in n here, so each scheme tries one of them.
    estimator = "joint" if scheme == "inline" else "marginal"
    rule = hb.HierarchicalLambda(1.0, 1.0, estimator, scheme)
    result = hb.reconstruct(y, operator, 10**0.5, prior, rule, solver)
    assert result.lam.item() == pytest.approx(lam, rel=0.03)
    assert compute_psnr(result.x, truth) >= score


@pytest.mark.parametrize(
    "settings", [{"alpha": 0}, {"beta": -1.0}, {"estimator": "mean"}, {"scheme": "outer"}]
)
def test_invalid_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        hb.HierarchicalLambda(**settings)


def test_nested_scheme_with_zero_tol_returns_the_solution_at_its_lam(photo):
    y, rule = simulate_measurement(photo, hb.Identity(), 20), hb.HierarchicalLambda(scheme="nested")
    result = hb.reconstruct(y, hb.Identity(), 20.0, rule=rule, tol=0, max_iter=100)
    expected = hb.reconstruct(y, hb.Identity(), 20.0, rule=result.lam, tol=1e-5).x
    assert compute_relative_error(result.x, expected) < 5e-4


def test_weighted_denoising_estimates_sigma():
    weights = 0.2 + 4 * draw_normal(64, 64, seed=5).square().float()
    y = create_phantom(64, 64).float() + 10 * draw_normal(1, 1, 64, 64).float() / weights.sqrt()
    model = hb.Reconstructor(rule=hb.HierarchicalLambda(), likelihood=hb.Gaussian(weights))
    assert model(y, hb.Identity()).sigma.item() == pytest.approx(10, rel=0.1)

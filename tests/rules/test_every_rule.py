"""The rules that search: against a grid of λ, closed forms, and invariances."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    MEASUREMENTS,
    build_dense_matrix,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from torch_hbmap.risk import minimisation, trials

SEARCHES = [hb.AutoLambda, hb.SUGAR, hb.GCV, hb.Discrepancy]
RULES = [*SEARCHES, hb.HierarchicalLambda]


def compute_best_psnr(y, operator, truth, initial_weight, prior=None):
    weights = (initial_weight * 1.3**k for k in range(-5, 6))
    return max(compute_psnr(hb.reconstruct(y, operator, 1.0, prior, w).x, truth) for w in weights)


@pytest.mark.parametrize("name", ["identity", "sensing", "blur-circular", "inpainting", "function"])
def test_each_rule_is_near_the_best_of_a_grid(photo, name):
    operator = MEASUREMENTS[name]((64, 64))
    y = simulate_measurement(photo, operator, 12)
    oracle = hb.reconstruct(y, operator, 12.0, rule=hb.Oracle(photo))
    best = compute_best_psnr(y, operator, photo, oracle.weight)
    assert compute_psnr(oracle.x, photo) > best - 0.02
    allowed = [
        (None, 12.0, 0.3),
        (None, None, 0.8),
        (None, 9.0, 0.6),
        (None, 15.0, 0.6),
        (hb.SUGAR(), 12.0, 0.3),
        (hb.GCV(), None, 0.8),
        (hb.HierarchicalLambda(), None, 2.0),
    ]
    for rule, sigma, loss in allowed:
        assert compute_psnr(hb.reconstruct(y, operator, sigma, rule=rule).x, photo) > best - loss


def test_default_is_near_optimal_for_each_prior(photo, prior):
    y = simulate_measurement(photo, hb.Identity(), 25)
    result = hb.reconstruct(y, hb.Identity(), 25.0, prior)
    assert (
        compute_psnr(result.x, photo)
        > compute_best_psnr(y, hb.Identity(), photo, result.weight, prior) - 0.3
    )


def test_default_accounts_for_amplified_noise(photo):
    blur, prior = hb.Blur(torch.ones(9, 9), "circular"), hb.L1(hb.Wavelet("haar", 3))
    y = simulate_measurement(photo, blur, 6)
    result = hb.reconstruct(y, blur, 6.0, prior, tol=1e-2)
    others = (hb.reconstruct(y, blur, 1.0, prior, result.weight * k, tol=1e-2) for k in (0.5, 2, 4))
    assert (
        compute_psnr(result.x, photo) > max(compute_psnr(other.x, photo) for other in others) - 0.3
    )


def test_default_converges_on_pure_noise():
    y = 50 + 9 * torch.cat([draw_normal(1, 1, 24, 24, seed=seed) for seed in range(6)]).float()
    result = hb.reconstruct(y, hb.Identity())
    assert result.converged.all()
    assert (result.x - 50).std() < 2


def test_the_default_finds_the_least_sure_of_a_linear_smoother():
    n, sigma, prior = 600, 5.0, hb.SquaredL2(hb.FiniteDifference())
    truth = draw_normal(1, 1, n).cumsum(2)
    y, difference = (
        simulate_measurement(truth, hb.Identity(), sigma),
        build_dense_matrix(prior.transform, truth),
    )
    eigenvalues, basis = torch.linalg.eigh(difference.T @ difference)
    weights = torch.logspace(0, 2, 200, dtype=torch.float64)
    gains = 1 / (1 + 2 * weights[:, None] * eigenvalues)
    sure = ((1 - gains) * (basis.T @ y.flatten())).square().sum(1) + 2 * sigma**2 * gains.sum(1)
    for rule in (hb.AutoLambda(), hb.SUGAR()):
        actual = hb.reconstruct(y, hb.Identity(), sigma, prior, rule).weight.item()
        assert sure[(weights - actual).abs().argmin()] < 1.02 * sure.min()
    assert sure[[0, -1]].min() > 1.04 * sure.min()


@pytest.mark.parametrize("name", ["identity", "inpainting", "blur"])
def test_discrepancy_residual_equals_sigma(photo, name):
    operator = MEASUREMENTS[name]((64, 64))
    y = simulate_measurement(photo, operator, 10)
    residual = y - operator(hb.reconstruct(y, operator, 10.0, rule=hb.Discrepancy()).x)
    residual = residual[..., operator.mask] if name == "inpainting" else residual
    assert residual.square().mean().sqrt().item() == pytest.approx(10, rel=0.01)


def test_least_squares_is_the_pseudo_inverse():
    operator, truth = MEASUREMENTS["matrix"]((8, 8)), create_phantom(8, 8)
    y = simulate_measurement(truth, operator, 5)
    expected = torch.linalg.pinv(build_dense_matrix(operator, truth)) @ y.flatten()
    assert (
        compute_relative_error(
            hb.reconstruct(y, operator, rule=hb.LeastSquares()).x.flatten(), expected
        )
        < 1e-4
    )


def test_sigma_is_estimated_or_marked_unidentified(photo):
    blur, sensing = hb.Blur(torch.ones(5, 5)), hb.CompressiveSensing((64, 64), 0.25)
    blurred = hb.reconstruct(simulate_measurement(photo, blur, 4), blur)
    assert blurred.sigma.item() == pytest.approx(4, rel=0.06)
    assert blurred.noise.identified.all()
    assert not (blurred.noise.correlated | blurred.noise.signal_dependent).any()
    assert not hb.reconstruct(
        simulate_measurement(photo, sensing, 0.5), sensing
    ).noise.identified.any()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("name", ["blur-circular", "function"])
def test_result_is_independent_of_units_and_batch(photo, rule, known, name):
    operator, sigma = MEASUREMENTS[name]((32, 32)), torch.tensor([25.0, 4.0]).double()
    y = torch.cat([simulate_measurement(photo[..., ::2, ::2].double(), operator, s) for s in sigma])
    model = hb.Reconstructor(rule=rule())
    batched = model(1e-6 * y, operator, 1e-6 * sigma if known else None)
    for i in range(2):
        single = model(y[i : i + 1], operator, sigma[i] if known else None)
        assert compute_relative_error(1e6 * batched.x[i], single.x[0]) < 2e-3
    torch.testing.assert_close(batched.history.lam[-1], batched.lam)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("sigma", [None, 0.0, 1.0])
@pytest.mark.parametrize("level", [0.0, 7.0])
@pytest.mark.parametrize("name", ["identity", "blur"])
def test_a_constant_image_is_exact(rule, sigma, level, name):
    truth, operator = torch.full((1, 1, 12, 12), level), MEASUREMENTS[name]((12, 12))
    result = hb.reconstruct(operator(truth), operator, sigma, rule=rule())
    torch.testing.assert_close(result.x, truth, rtol=1e-4, atol=1e-6)
    assert (result.lam + result.sigma).isfinite().all()


@pytest.mark.parametrize("rule", RULES)
def test_result_is_independent_of_grad_mode_and_preserves_random_state(photo, rule):
    y, state = simulate_measurement(photo[..., ::2, ::2], hb.Identity(), 20), torch.get_rng_state()
    expected = hb.reconstruct(y, hb.Identity(), rule=rule()).x
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert torch.equal(hb.reconstruct(y + 0, hb.Identity(), rule=rule()).x, expected)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("rule", "sigma"), [*((rule, 5.0) for rule in SEARCHES), (hb.HierarchicalLambda, None)]
)
@pytest.mark.parametrize("output", ["x", "lam"])
def test_a_search_refuses_to_give_a_gradient(rule, sigma, output):
    operator = hb.CompressiveSensing((12, 12))
    y = simulate_measurement(create_phantom(12, 12), operator, 5).requires_grad_()
    result = hb.reconstruct(y, operator, sigma, rule=rule())
    with pytest.raises(RuntimeError, match=r"HierarchicalLambda\(\) or a fixed λ"):
        torch.autograd.grad(getattr(result, output).sum(), y)


@pytest.mark.parametrize("rule", [hb.SUGAR, hb.Discrepancy, hb.Oracle])
def test_search_reports_trial_limit(photo, rule, monkeypatch):
    monkeypatch.setattr(trials, "_MAX_TRIAL_COUNT", 1)
    y, rule = (
        simulate_measurement(photo, hb.Identity(), 20),
        rule(photo) if rule is hb.Oracle else rule(),
    )
    with pytest.warns(hb.ConvergenceWarning):
        assert not hb.reconstruct(y, hb.Identity(), 20.0, rule=rule).converged.any()


@pytest.mark.parametrize(
    "create_likelihood", [hb.Gaussian, lambda values: hb.Poisson(background=values)]
)
def test_a_search_refuses_the_gradient_of_a_likelihood(create_likelihood):
    values = torch.ones(12, 12, dtype=torch.float64, requires_grad=True)
    y = simulate_measurement(create_phantom(12, 12), hb.Identity(), 5)
    x = hb.reconstruct(y, hb.Identity(), 5.0, likelihood=create_likelihood(values)).x
    with pytest.raises(RuntimeError, match="no gradient"):
        x.sum().backward()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("sigma", [10.0, None])
def test_progress_reports_lam(photo, rule, sigma):
    y, records = simulate_measurement(photo[..., ::2, ::2], hb.Identity(), 10), []
    result = hb.reconstruct(y, hb.Identity(), sigma, rule=rule(), callback=records.append)
    torch.testing.assert_close(records[-1].lam, result.lam)
    assert all(record.lam < 30 * result.lam for record in records)


@pytest.mark.parametrize("name", ["identity", "blur"])
def test_custom_rule_receives_estimated_sigma(photo, name):
    class ProportionalRule(hb.Rule):
        def forward(self, problem, solve):
            assert not problem.sigma_known
            return solve(problem, 0.5 / problem.sigma)

    operator = MEASUREMENTS[name]((64, 64))
    result = hb.reconstruct(
        simulate_measurement(photo, operator, 30), operator, rule=ProportionalRule()
    )
    assert result.sigma.item() == pytest.approx(30, rel=0.15)
    torch.testing.assert_close(result.weight, 0.5 * result.sigma)


@pytest.mark.parametrize("rule", [hb.AutoLambda, hb.GCV])
def test_risk_search_runs_once_without_sigma(photo, rule, monkeypatch):
    calls, create_path = [], minimisation.WeightPath
    monkeypatch.setattr(minimisation, "WeightPath", lambda *a: calls.append(a) or create_path(*a))
    hb.reconstruct(simulate_measurement(photo, hb.Identity(), 10), hb.Identity(), rule=rule())
    assert len(calls) == 1

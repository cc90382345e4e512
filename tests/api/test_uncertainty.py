"""The sampler and empirical Bayes, against closed forms and data drawn from the prior."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    MEASUREMENTS,
    add_shifted_copy,
    build_dense_matrix,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)

SHAPE = (24, 24)


def create_gaussian_case(name, sigma, dtype=torch.float64):
    """x from the prior exp(−‖x‖²/50), and the eigenvalues of AAᴴ with y in their basis."""
    operator, truth = MEASUREMENTS[name](SHAPE), 5 * draw_normal(1, 1, *SHAPE, dtype=dtype, seed=3)
    y, a = simulate_measurement(truth, operator, sigma), build_dense_matrix(operator, truth)
    eigenvalues, basis = torch.linalg.eigh(a @ a.mH)
    return operator, y, a, eigenvalues, (basis.mH @ y.flatten()).abs()


def compute_evidence(eigenvalues, coordinates, sigmas):
    """A grid of λ, and −2·log p(y) for each λ and σ."""
    lams = torch.logspace(-2.3, -1, 400, dtype=torch.float64)
    variances = eigenvalues / (2 * lams[:, None, None]) + torch.as_tensor(sigmas)[:, None] ** 2
    return lams, (variances.log() + coordinates**2 / variances).sum(2)


def maximise_evidence(eigenvalues, coordinates, sigmas):
    lams, cost = compute_evidence(eigenvalues, coordinates, sigmas)
    row, column = divmod(int(cost.argmin()), len(sigmas))
    return lams[row].item(), float(sigmas[column])


@pytest.mark.parametrize(
    ("name", "sigma", "dtype"),
    [
        ("identity", 3.0, torch.float64),
        ("sensing", 0.1, torch.complex128),
        ("blur-circular", 1.0, torch.float64),
        ("blur", 2.0, torch.float64),
        ("blur", 0.3, torch.float64),  # stiff, with no closed form: SK-ROCK
    ],
)
def test_a_gaussian_posterior(name, sigma, dtype):
    operator, y, a, *_ = create_gaussian_case(name, sigma, dtype)
    covariance = torch.linalg.inv(a.mH @ a / sigma**2 + 2 * 0.02 * torch.eye(a.shape[1]))
    mean, std = covariance @ a.mH @ y.flatten() / sigma**2, covariance.diag().real.sqrt()
    posterior = hb.sample(y, operator, sigma, hb.SquaredL2(), 0.02, min_ess=1000)
    errors = (posterior.mean.flatten() - mean).abs() / std / (1 + y.is_complex()) ** 0.5
    assert 0.6 < errors.square().mean().sqrt() * posterior.ess.sqrt() < 1.4
    assert compute_relative_error(posterior.std.flatten(), std) < 0.05


@pytest.mark.parametrize("name", ["identity", "sensing", "blur"])
def test_lam_maximises_evidence(name):
    operator, y, _, *spectrum = create_gaussian_case(name, 1.5)
    expected, _ = maximise_evidence(*spectrum, [1.5])
    result = hb.reconstruct(y, operator, 1.5, hb.SquaredL2(), hb.EmpiricalBayes())
    assert result.lam.item() == pytest.approx(expected, rel=0.03)
    lams, cost = compute_evidence(*spectrum, [1.5])
    weights = (cost.min() - cost[:, 0]).div(2).exp() * lams  # the grid is logarithmic
    posterior = hb.sample(y, operator, 1.5, hb.SquaredL2())
    assert posterior.lam.item() == pytest.approx(float(weights @ lams / weights.sum()), rel=0.03)
    scaled = hb.reconstruct(1e4 * y, operator, 1.5e4, hb.SquaredL2(), hb.EmpiricalBayes())
    assert compute_relative_error(scaled.x / 1e4, result.x) < 5e-3


def test_sigma_maximises_evidence():
    operator, y, _, *spectrum = create_gaussian_case("blur-circular", 1.0)
    expected = maximise_evidence(*spectrum, torch.linspace(0.7, 1.3, 61))
    result = hb.reconstruct(y, operator, None, hb.SquaredL2(), hb.EmpiricalBayes())
    assert (result.lam.item(), result.sigma.item()) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("sigma", [0.5, 2.0])
def test_data_from_a_laplace_prior(sigma):
    lam, signs = 0.5, draw_normal(1, 1, 128, 128, seed=5).sign()
    truth = (signs * draw_normal(1, 1, 128, 128, 2, seed=6).square().sum(-1) / (2 * lam)).float()
    y = simulate_measurement(truth, hb.Identity(), sigma)
    posterior = hb.sample(y, hb.Identity(), sigma, hb.L1())
    low, high = posterior.interval(0.9)
    assert 0.87 < ((low < truth) & (truth < high)).float().mean() < 0.93
    estimated = hb.reconstruct(y, hb.Identity(), sigma, hb.L1(), hb.EmpiricalBayes()).lam
    assert [posterior.lam.item(), estimated.item()] == pytest.approx([lam, lam], rel=0.05)


def test_a_batch_gives_each_sample_its_own_posterior():
    operator = hb.FunctionOperator(add_shifted_copy, (12, 12))
    sigma = torch.tensor([4.0, 30.0])
    y = torch.cat([simulate_measurement(create_phantom(12, 12), operator, s) for s in sigma])
    batched, single = (hb.sample(y[k:], operator, sigma[k:], rule=0.1) for k in (0, 1))
    assert compute_relative_error(batched.std[1], single.std[0]) < 0.08
    assert batched.std[1].mean() > 1.5 * batched.std[0].mean()


def test_unmixed_chains_are_reported(photo):
    operator = hb.Blur(torch.ones(9, 9), "circular")
    with pytest.warns(hb.ConvergenceWarning, match="not mixed"):
        posterior = hb.sample(
            simulate_measurement(photo, operator, 20), operator, 20.0, max_iter=100
        )
    assert posterior.status == (hb.Status.UNMIXED,)
    with pytest.raises(ValueError, match="not mixed"):
        posterior.interval()


def test_unidentified_sigma_is_refused(photo):
    operator = hb.CompressiveSensing((64, 64), 0.25)
    with pytest.raises(ValueError, match="Pass sigma"):
        hb.sample(simulate_measurement(photo, operator, 0.5), operator)


def test_credible_region_contains_posterior_and_rejects_missing_feature():
    operator, y, a, *_ = create_gaussian_case("identity", 3.0)
    result = hb.reconstruct(y, operator, 3.0, hb.SquaredL2(), 0.02)
    region = hb.CredibleRegion(result, y, operator, hb.SquaredL2(), 0.99)
    std = (1 / 9 + 0.04) ** -0.5
    assert all(region.contains(result.x + std * draw_normal(*y.shape, seed=k)) for k in range(50))
    # U rises by ‖step‖²/(2·std²), and the bound is n + √(16·n·log 300) = 805.3.
    assert [
        region.contains(result.x + std * (2 * u / len(a)) ** 0.5).item() for u in (800, 810)
    ] == [True, False]

    y = simulate_measurement(create_phantom(32, 32), operator, 10)
    result = hb.reconstruct(y, operator, 10.0)
    region = hb.CredibleRegion(result, y, operator)
    assert region.contains(create_phantom(32, 32))
    assert not region.contains(result.x.clamp_max(160 - 30))


def test_sample_uses_learned_hyperprior():
    operator, y, *_ = create_gaussian_case("identity", 3.0)
    prior, rule = hb.SquaredL2(), hb.HierarchicalLambda(learn=True).requires_grad_(False)
    rule.log_alpha.fill_(1.5)
    # The joint estimate λ = (n/k + α − 1)/(h + β) determines the learned β.
    shape, result = y.numel() / 2, hb.reconstruct(y, operator, 3.0, prior, rule)
    alpha = 1 + rule.relative_alpha.item() * shape
    beta = ((shape + alpha - 1) / result.lam - prior.value(result.x)).item()
    learned, explicit, flat = (
        hb.sample(y, operator, 3.0, prior, hyperprior).lam.item()
        for hyperprior in (rule, hb.HierarchicalLambda(alpha, beta), None)
    )
    assert learned == pytest.approx(explicit, rel=0.01)
    assert learned > 2 * flat

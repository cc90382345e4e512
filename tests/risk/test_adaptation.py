"""The default rule on imperfect data, against the oracle weight of plain least squares."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_psnr, compute_relative_error, draw_normal
from tests.noise.images import create_blur, draw_counts, draw_mask, draw_noise, load_image
from tests.reference import minimise
from torch_hbmap.likelihoods.censored import CensoredGaussian
from torch_hbmap.operators.algebra import Diagonal

IDENTITY, BLUR = hb.Identity(), create_blur(1.5)


def compute_psnr_loss(y, operator, truth):
    result = hb.reconstruct(y, operator)
    sigma = (y - operator(truth)).std()
    oracle = hb.reconstruct(y, operator, sigma, rule=hb.Oracle(truth), tol=3e-3)
    return compute_psnr(oracle.x, truth) - compute_psnr(result.x, truth)


def add_hot_pixels(y):
    return y.masked_fill(draw_mask(y, 0.005), 400)


#: y as a function of the truth, the assumed operator and the largest loss in dB.
CASES = {
    "photons": (lambda x: 20 * draw_counts(x / 20), IDENTITY, 0.1),
    "low counts": (lambda x: 100 * draw_counts(x / 100), IDENTITY, 0.5),
    "correlated": (lambda x: x + 60 * create_blur(0.8)(draw_noise(x)), IDENTITY, 0.4),
    "impulses": (lambda x: add_hot_pixels(x + 5 * draw_noise(x)), IDENTITY, -5),
    "hot pixels": (lambda x: add_hot_pixels(BLUR(x) + 2 * draw_noise(x)), BLUR, -1),
    "saturation": (lambda x: (BLUR(x) + 2 * draw_noise(x)).clamp_max(190), BLUR, -0.5),
    "wrong boundary": (lambda x: BLUR(x) + draw_noise(x), create_blur(1.5, "circular"), -1),
    "wrong kernel": (lambda x: BLUR(x) + draw_noise(x), create_blur(1.7), 0.5),
}


@pytest.mark.parametrize("name", CASES)
def test_default_is_near_or_above_the_oracle(name):
    (degrade, operator, max_loss), truth = CASES[name], load_image(size=96)
    assert compute_psnr_loss(degrade(truth), operator, truth) < max_loss


def test_unequal_channels_are_weighted():
    truth = load_image("astronaut", 96)
    y = truth + torch.tensor([60.0, 6, 20])[:, None, None] * draw_noise(truth)
    assert compute_psnr_loss(y, IDENTITY, truth) < -0.5
    assert hb.reconstruct(y, IDENTITY).noise.channel_spread.item() == pytest.approx(10, rel=0.3)


def test_an_offset_does_not_change_the_weight():
    truth = load_image(size=96) / 20
    y = truth + draw_noise(truth)
    expected = hb.reconstruct(y, IDENTITY).weight.item()
    assert hb.reconstruct(y + 30_000, IDENTITY).weight.item() == pytest.approx(expected, rel=0.1)


def test_a_given_likelihood_keeps_plain_least_squares():
    truth = load_image(size=64)
    y = add_hot_pixels(truth + 5 * draw_noise(truth))
    result = hb.reconstruct(y, IDENTITY, likelihood=hb.Gaussian())
    expected = hb.reconstruct(y, IDENTITY, 1.0, rule=result.weight).x
    assert compute_relative_error(result.x, expected) < 2e-3


@pytest.mark.parametrize("operator", [IDENTITY, BLUR], ids=["identity", "blur"])
def test_samples_with_different_data_terms_are_independent(operator):
    clean = operator(load_image(size=64))
    white = clean + 5 * draw_noise(clean)
    y = torch.cat([add_hot_pixels(white), white, 4 * draw_counts(clean / 4)])
    together = hb.reconstruct(y, operator)
    assert (together.noise.outlier_count > 0).tolist() == [True, False, False]
    torch.testing.assert_close(together.history.lam[-1], together.lam)
    for index in range(len(y)):
        alone = hb.reconstruct(y[index : index + 1], operator)
        assert compute_relative_error(together.x[index], alone.x[0]) < 2e-3


def test_other_rules_receive_the_sigma_of_correlated_noise():
    truth = load_image()
    noise = 60 * create_blur(0.8)(draw_noise(truth))
    for rule in (hb.HierarchicalLambda(), hb.Discrepancy()):
        sigma = hb.reconstruct(truth + noise, IDENTITY, rule=rule).sigma.item()
        assert sigma == pytest.approx(noise.std().item(), rel=0.15)


def test_censored_prox_minimises_its_objective():
    z, y, step, scale = torch.tensor([[3.0, -3, 3, -3, 2]]), torch.ones(1, 5), 0.5, 0.7
    weights, saturated = torch.tensor([[2.0, 2, 1, 1, 0]]), torch.tensor([[0, 0, 1, 1, 0]]) > 0
    # By Moreau's identity, the dual is z − step·argmin_v f(v) + step·(v − z/step)²/2.
    grid = torch.linspace(-10, 10, 20_001)[:, None]
    residuals = (y - grid).where(~saturated, (y - grid).relu())
    objective = weights * residuals.square() / (2 * scale) + step * (grid - z / step).square() / 2
    expected = z - step * grid[objective.argmin(0), 0]
    arguments = torch.tensor(step), y, torch.tensor(scale), torch.ones(1)
    actual = CensoredGaussian(weights, saturated).conjugate_prox(z, *arguments)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("prior", [hb.TotalVariation(), hb.TGV()], ids=["tv", "tgv"])
def test_weighted_denoising_matches_cvxpy(prior):
    y = load_image(size=8).double() + 20 * draw_normal(1, 1, 8, 8)
    weights = draw_normal(1, 1, 8, 8, seed=2).exp() * ~draw_mask(y, 0.2)
    likelihood = CensoredGaussian(weights)
    result = hb.reconstruct(y, IDENTITY, 1.0, prior, 15.0, likelihood=likelihood, tol=1e-4)
    expected = minimise(weights.sqrt() * y, Diagonal(weights.sqrt()), prior, 15.0, y)
    assert compute_relative_error(result.x * weights, expected * weights) < 1e-4


def test_a_smooth_prior_gains_from_the_weights():
    truth, prior = load_image("astronaut", 48), hb.FieldOfExperts()
    y = truth + torch.tensor([50.0, 5, 15])[:, None, None] * draw_noise(truth)
    weighted, plain = (
        hb.reconstruct(y, IDENTITY, prior=prior, likelihood=hb.Gaussian(adaptive=flag)).x
        for flag in (True, False)
    )
    assert compute_psnr(weighted, truth) > compute_psnr(plain, truth) + 1


def test_a_learned_prior_ignores_hot_pixels():
    truth, prior = load_image(size=48), hb.FieldOfExperts()
    y = BLUR(truth) + 2 * draw_noise(truth)
    clean, degraded = (hb.reconstruct(v, BLUR, prior=prior).x for v in (y, add_hot_pixels(y)))
    assert compute_psnr(degraded, truth) > compute_psnr(clean, truth) - 0.5


def test_the_ignored_border_follows_the_kernel_of_each_sample():
    truth, wide = load_image(size=48), create_blur(2.0).kernel
    kernels = torch.stack([wide, wide**4])[:, None]
    y = hb.Blur(kernels, "reflect")(truth.repeat(2, 1, 1, 1)) + draw_noise(truth)
    together = hb.reconstruct(y, hb.Blur(kernels, "circular")).x
    alone = hb.reconstruct(y[1:], hb.Blur(kernels[1, 0], "circular")).x
    assert compute_relative_error(together[1:], alone) < 2e-3

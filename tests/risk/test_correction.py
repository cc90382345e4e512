"""The learned correction: its effect against the oracle, its invariances and its training."""

from pathlib import Path

import deepinv
import numpy as np
import pytest
import torch
from skimage.transform import radon

import torch_hbmap as hb
from tests.catalogue import compute_psnr, compute_relative_error
from tests.noise.images import create_blur, draw_noise, load_image
from torch_hbmap.risk.correction import WeightCorrection


def load_phantom(size):
    return torch.nn.functional.adaptive_avg_pool2d(hb.io.read("skimage:phantom")[None, :1], size)


@pytest.mark.parametrize("sigma", [None, 1.0])
def test_a_wrong_kernel_is_not_amplified(sigma, monkeypatch):
    truth, assumed = load_image("coins", 96), create_blur(2.0)
    y = create_blur(1.6)(truth) + draw_noise(truth)
    oracle = hb.reconstruct(y, assumed, 1.0, rule=hb.Oracle(truth), tol=3e-3)
    corrected = compute_psnr(hb.reconstruct(y, assumed, sigma).x, truth)
    assert corrected > compute_psnr(oracle.x, truth) - 0.5
    monkeypatch.setattr(WeightCorrection, "correct_slope", lambda self, slope, *trials: slope)
    assert compute_psnr(hb.reconstruct(y, assumed, sigma).x, truth) < corrected - 1


def test_wavelets_under_a_wide_blur_are_near_the_oracle():
    truth, blur, prior = load_image(size=96), create_blur(3.0, "circular"), hb.L1(hb.Wavelet())
    y = blur(truth) + 2 * draw_noise(truth)
    oracle = hb.reconstruct(y, blur, 2.0, prior, hb.Oracle(truth), tol=3e-3)
    result = hb.reconstruct(y, blur, prior=prior)
    assert compute_psnr(result.x, truth) > compute_psnr(oracle.x, truth) - 0.5


def test_noiseless_data_are_solved_and_those_of_another_projector_are_not():
    truth, angles = load_phantom(50), np.arange(30) * 6.0
    operator = hb.Radon(50, angles)
    assert compute_psnr(hb.reconstruct(operator(truth), operator).x, truth) > 45
    y = torch.from_numpy(radon(truth[0, 0].numpy(), angles).T.copy())[None, None]
    exact = hb.reconstruct(y, operator, 1.0, rule=0.01, max_iter=500, tol=0)
    assert compute_psnr(hb.reconstruct(y, operator).x, truth) > compute_psnr(exact.x, truth) + 3


def test_detectors_that_see_only_noise_do_not_inflate_sigma():
    physics = deepinv.physics.Tomography(24, 24, fan_beam=True, normalize=True)
    clean = physics.A(load_phantom(24) / 255)
    sigma = 0.03 * clean.max().item()
    y = clean + sigma * draw_noise(clean)
    estimated, given = (hb.reconstruct(y, physics, s, tol=1e-2) for s in (None, sigma))
    assert estimated.sigma.item() == pytest.approx(sigma, rel=0.25)
    assert compute_relative_error(estimated.x, given.x) < 0.05


def test_the_result_is_independent_of_the_gain_of_the_operator():
    truth, kernel = load_image(size=64).double(), create_blur(1.5).kernel
    blur, scaled = (hb.Blur(gain * kernel / kernel.sum(), "reflect", False) for gain in (1, 300))
    y = create_blur(1.3)(truth) + 2 * draw_noise(truth)
    actual, expected = 300 * hb.reconstruct(y, scaled).x, hb.reconstruct(y, blur).x
    assert compute_relative_error(actual, expected) < 2e-3


def test_training_moves_the_prediction_to_the_best_weight(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from degradations import Sampler
    from inverse_problems import draw_batch
    from scenes import SceneLibrary
    from train_weight_correction import fit_network, interpolate_losses
    from weight_paths import trace_batch

    photos, sampler = [load_image(size=160) / 255], Sampler(1)
    batch = draw_batch(sampler, SceneLibrary(photos, photos), "photograph", 4)
    examples = trace_batch(batch, sampler)
    features, losses = (torch.cat([example[index] for example in examples]) for index in range(2))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = fit_network(examples, 200, 16, 3e-3)
    excess = interpolate_losses(losses, network(features)) - losses.amin(1)
    assert excess.mean() < 0.1 * (losses[:, losses.shape[1] // 2] - losses.amin(1)).mean()

import copy
import itertools
import pickle
from importlib.resources import files

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal
from torch_hbmap.priors.experts import energy as energy_module
from torch_hbmap.priors.experts import prior as experts_module

PRIOR = hb.FieldOfExperts()


def add_noise(x, sigma, seed=0):
    return x + sigma * draw_normal(*x.shape, seed=seed).to(x.real.dtype)


def compute_gain(truth, y, operator, **settings):
    """Return the dB by which the default call exceeds that with total variation."""
    results = [hb.reconstruct(y, operator, prior=prior, **settings) for prior in (None, PRIOR)]
    assert results[1].converged.all()
    errors = [(result.x - truth).norm() for result in results]
    return 20 * torch.log10(errors[0] / errors[1]).item()


@pytest.fixture(scope="module")
def portrait():
    """A 64×64 grey photograph at its native resolution, and so without aliasing."""
    return hb.io.read("skimage:astronaut")[None, :, 80:144, 190:254].mean(1, keepdim=True)


@pytest.fixture(scope="module")
def colour_photo():
    return hb.io.read("skimage:astronaut")[None, :, 40:184:3, 150:294:3].contiguous()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "shape", [(1, 13, 6), (3, 7, 9), (2, 1, 5), (2, 11), (1, 5, 4, 6), (1, 2, 7, 5)], ids=str
)
def test_gradient_equals_that_of_autograd(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, *shape, dtype=dtype, generator=generator).requires_grad_()
    value, gradient = PRIOR.compute_energy(x)
    torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), x)[0])


def test_energy_has_the_invariances_of_the_model():
    x = draw_normal(1, 1, 9, 10)
    expected = PRIOR.value(x)
    assert expected > 0
    assert PRIOR.value(0 * x + 3) == 0
    torch.testing.assert_close(PRIOR.value(5 - x), expected)
    torch.testing.assert_close(hb.FieldOfExperts(scale=4).value(4 * x), expected)
    torch.testing.assert_close(PRIOR.value(x * (1 + 1j) * (0.6 + 0.8j)), 2 * expected)
    grey_as_rgb = x.expand(1, 3, 9, 10) / 3**0.5
    torch.testing.assert_close(PRIOR.value(grey_as_rgb), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        hb.FieldOfExperts(rgb=False).value(grey_as_rgb * 3**0.5), 3 * expected
    )


@pytest.mark.parametrize("shape", [(2, 1, 5, 6, 7), (2, 3, 9, 8)], ids=str)
def test_chunks_do_not_change_the_energy(monkeypatch, shape):
    x = draw_normal(*shape)
    expected = PRIOR.compute_energy(x)
    monkeypatch.setattr(experts_module, "_CHUNK_SIZE", 50)
    torch.testing.assert_close(PRIOR.compute_energy(x), expected)


@pytest.mark.parametrize("height", [384, 403])
def test_strips_do_not_change_the_energy(monkeypatch, height):
    x = draw_normal(1, 1, height, 6)
    expected = PRIOR.compute_energy(x)
    monkeypatch.setattr(energy_module, "_STRIP_SIZE", 1)
    torch.testing.assert_close(PRIOR.compute_energy(x), expected, rtol=1e-12, atol=1e-12)


def test_weights_are_small_frozen_and_survive_copying():
    assert len((files("torch_hbmap.priors.experts") / "weights.pt").read_bytes()) < 2e6
    assert not any(parameter.requires_grad for parameter in PRIOR.parameters())
    x = draw_normal(1, 3, 8, 8)
    for duplicate in (pickle.loads(pickle.dumps(PRIOR)), copy.deepcopy(PRIOR).double()):
        torch.testing.assert_close(duplicate.value(x), PRIOR.value(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("operator", "sigma", "min_gain"),
    [
        (hb.Identity(), 25, 0.7),
        (hb.CompressiveSensing((64, 64), 0.3), 0, 1.0),
        (hb.Blur(torch.ones(5, 5), "circular"), 2, 0.5),
    ],
    ids=["denoising", "sensing", "blur"],
)
def test_default_call_beats_total_variation(portrait, operator, sigma, min_gain):
    assert compute_gain(portrait, add_noise(operator(portrait), sigma), operator) > min_gain


def test_colour_denoising_beats_total_variation(colour_photo):
    assert compute_gain(colour_photo, add_noise(colour_photo, 25), hb.Identity()) > 1.5


def test_complex_denoising_beats_total_variation(portrait):
    truth = torch.polar(portrait, torch.linspace(0, 2, 64))
    assert (
        compute_gain(
            truth, add_noise(truth, 20) + 1j * add_noise(0 * portrait, 20, 1), hb.Identity()
        )
        > 0.5
    )


def test_volume_denoising_beats_total_variation(portrait):
    truth = torch.stack([portrait[..., 16 + z : 36 + z, 20:40] for z in range(12)], 2)
    assert compute_gain(truth, add_noise(truth, 25), hb.Identity()) > 0.3


def test_photon_counts_beat_total_variation(photo):
    y = 8 * torch.poisson(photo / 8, torch.Generator().manual_seed(0))
    assert compute_gain(photo, y, hb.Identity(), likelihood=hb.Poisson(8), nonnegative=True) > 0.3


def test_objective_decreases_from_the_convex_solution(photo):
    operator, iterates = hb.CompressiveSensing((32, 32), 0.4), []
    y = add_noise(operator(photo[..., ::2, ::2]), 3).double()
    result = hb.reconstruct(y, operator, prior=PRIOR, callback=lambda p: iterates.append(p.x))
    prior = hb.FieldOfExperts(scale=result.prior_scale.item())
    values = [
        (operator(x) - y).square().sum() / 2 + result.weight * prior.value(x) for x in iterates
    ]
    assert len(values) > 3
    assert all(later <= earlier for earlier, later in itertools.pairwise(values))
    assert values[-1] < 0.95 * values[0]


@pytest.mark.parametrize(("factor", "gain"), [(1e-6, 1), (1e4, 50.5)])
def test_result_does_not_depend_on_units(photo, factor, gain):
    mask = (draw_normal(32, 32) > -0.5).double()
    y = mask * add_noise(photo[..., ::2, ::2].double(), 10)
    expected = hb.reconstruct(y, hb.Inpainting(mask), prior=PRIOR)
    result = hb.reconstruct(factor * gain * y, hb.Inpainting(gain * mask), prior=PRIOR)
    assert (result.x / factor - expected.x).norm() < 3e-3 * expected.x.norm()
    torch.testing.assert_close(result.lam, expected.lam, rtol=0.02, atol=0)


def test_each_sample_has_its_own_parameters(photo):
    x = photo[..., ::2, ::2]
    y = torch.cat([add_noise(x, 5), add_noise(100 * x, 4000, 1)])
    batch = hb.reconstruct(y, hb.Identity(), prior=PRIOR)
    for index in range(2):
        expected = hb.reconstruct(y[[index]], hb.Identity(), prior=PRIOR).x
        assert (batch.x[[index]] - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.parametrize("sigma", [None, 0.0, 2.0])
@pytest.mark.parametrize("level", [0.0, 7.0])
def test_constant_image_is_exact(level, sigma):
    y = torch.full((1, 1, 7, 5), level)
    result = hb.reconstruct(y, hb.Identity(), sigma, PRIOR)
    assert result.converged.all()
    torch.testing.assert_close(result.x, y)


def test_fixed_lam_and_scale_give_the_prox(photo):
    y = add_noise(photo[..., ::2, ::2], 20)
    result = hb.reconstruct(y, hb.Identity(), 20.0, hb.FieldOfExperts(20.0), 1.0, x0=y, tol=1e-4)
    assert (result.x - PRIOR(y, 400.0)).norm() < 2e-3 * y.norm()


def test_oracle_is_at_least_as_good_as_the_default(photo):
    truth = photo[..., ::2, ::2]
    default, oracle = (
        hb.reconstruct(add_noise(truth, 20), hb.Identity(), prior=PRIOR, rule=rule).x
        for rule in (None, hb.Oracle(truth))
    )
    assert (oracle - truth).norm() < 1.005 * (default - truth).norm()


def test_gradients_match_finite_differences(photo):
    truth, prior = photo[..., 20:32, 20:32].double(), hb.FieldOfExperts(20.0, learn=True).double()
    y, lam = add_noise(truth, 20).requires_grad_(), torch.ones(1).double().requires_grad_()
    start = PRIOR(y.detach(), 400.0)

    def compute_loss():
        x = hb.reconstruct(y, hb.Identity(), 20.0, prior, lam, x0=start, tol=1e-9).x
        return (x - truth).square().mean()

    compute_loss().backward()
    for tensor in (y, lam, prior.energy.levels[0].luma_filters):
        step = 1e-5 * tensor.grad / tensor.grad.norm()
        with torch.no_grad():
            tensor += step
            upper = compute_loss()
            tensor -= 2 * step
            difference = upper - compute_loss()
            tensor += step
        torch.testing.assert_close(difference / 2e-5, tensor.grad.norm(), rtol=0.01, atol=0)


def test_default_rule_fine_tunes_the_weights(photo):
    truth, model = photo[..., 16:40, 16:40], hb.Reconstructor(hb.FieldOfExperts(learn=True))
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((model(add_noise(truth, 20), hb.Identity()).x - truth).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.99 * losses[0]


@pytest.mark.parametrize(
    "rule", [hb.GCV, hb.SUGAR, hb.Discrepancy, hb.HierarchicalLambda, hb.EmpiricalBayes]
)
def test_rules_that_need_convexity_refuse_it_by_name(rule):
    with pytest.raises(ValueError, match=f"{rule.__name__} requires .* FieldOfExperts"):
        hb.reconstruct(draw_normal(1, 1, 8, 8), hb.Identity(), 1.0, PRIOR, rule())


def test_sampler_refuses_it_by_name():
    with pytest.raises(ValueError, match=r"Sampling requires .* FieldOfExperts"):
        hb.sample(draw_normal(1, 1, 8, 8), hb.Identity(), 1.0, prior=PRIOR)

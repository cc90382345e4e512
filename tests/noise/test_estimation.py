"""`estimate_noise` against the parameters of simulated noise."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import create_phantom, draw_normal
from tests.noise.dispatch import Float64Recorder
from tests.noise.images import create_blur, draw_counts, draw_mask, draw_noise, load_image


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", [(4096,), (1, 3000), (67, 90), (9, 40, 40), (40, 40, 3)])
def test_white_noise_is_recovered_in_any_layout(shape, dtype):
    noise = draw_normal(2, 1, *shape, dtype=dtype) * (2**0.5 if dtype.is_complex else 1)
    model = hb.estimate_noise(create_phantom(*shape).to(dtype) + 10 * noise)
    assert model.sigma.tolist() == pytest.approx([10, 10], rel=0.1)
    assert model.summarise().is_white.all()
    assert not model.outliers.any()
    assert model.compute_relative_variance().shape == noise.shape


@pytest.mark.parametrize("name", ["camera", "brick", "gravel", "astronaut"])
def test_image_content_is_not_noise(name):
    truth = load_image(name)
    model = hb.estimate_noise(truth + 10 * draw_noise(truth))
    assert model.sigma.item() == pytest.approx(10, rel=0.15)
    assert model.summarise().is_white.item()


def test_photon_noise_has_a_variance_equal_to_its_mean():
    mean = load_image() / 10 + 1
    model = hb.estimate_noise(draw_counts(mean))
    ratio = model.sigma**2 * model.compute_relative_variance() / mean
    assert ratio.log().abs().median() < 0.2
    noise = model.summarise()
    assert (noise.signal_dependent.item(), noise.correlated.item()) == (True, False)


def test_probes_have_the_autocovariance_of_correlated_noise():
    truth = load_image()
    noise = 60 * create_blur(0.8)(draw_noise(truth))
    model = hb.estimate_noise(truth + noise)
    direction, test = model.shape_probe(draw_noise(truth, seed=3))
    for lag in (0, 1, 2):
        actual = model.sigma**2 * (direction * test.roll(lag, 3)).mean()
        expected = (noise * noise.roll(lag, 3)).mean()
        assert actual.item() == pytest.approx(expected.item(), abs=0.2 * noise.var().item())


def test_channel_covariance_is_recovered():
    truth, mixing = load_image("astronaut"), torch.tensor([[20.0, 0, 0], [15, 8, 0], [0, 0, 6]])
    noise = torch.einsum("ij,bjhw->bihw", mixing, draw_noise(truth))
    covariance = hb.estimate_noise(truth + noise).compute_channel_covariance()[0]
    torch.testing.assert_close(covariance, mixing @ mixing.T, rtol=0, atol=0.15 * 20**2)


def test_constant_regions_are_noiseless():
    truth = load_image()
    y = truth + 15 * draw_noise(truth)
    y[..., 48:] = 0
    model = hb.estimate_noise(y)
    deviation = model.sigma * model.compute_relative_variance().sqrt()
    assert deviation[..., :40].mean().item() == pytest.approx(15, rel=0.12)
    assert deviation[..., 60:].mean() < 2


@pytest.mark.parametrize("level", [0.0, 0.1])
def test_a_constant_sample_has_no_noise(level):
    assert hb.estimate_noise(torch.full((1, 2, 20, 20), level)).sigma.item() == 0


def test_edges_are_not_noise_but_repeated_noisy_pixels_are():
    assert hb.estimate_noise(create_phantom(64, 64)).sigma.item() == 0
    noisy = create_phantom(32, 32) + 10 * draw_normal(1, 1, 32, 32)
    enlarged = torch.nn.functional.interpolate(noisy, scale_factor=3)
    assert hb.estimate_noise(enlarged).sigma.item() == pytest.approx(10, rel=0.25)


def test_impulses_within_the_range_of_the_noisy_values_are_located():
    truth = load_image()
    is_impulse = draw_mask(truth, 0.03) & (truth > 40)
    y = (truth + 8 * draw_noise(truth)).masked_fill(is_impulse, 0)
    assert y.min() < 0
    assert hb.estimate_noise(y).outliers[is_impulse].float().mean() > 0.97


def test_impulses_and_clipping_are_located():
    truth = create_blur(1.5)(load_image())
    is_impulse = draw_mask(truth, 0.005)
    y = (truth + 2 * draw_noise(truth)).clamp_max(200)
    model = hb.estimate_noise(y.masked_fill(is_impulse, 400))
    assert model.outliers[is_impulse].all()
    assert model.outliers[~is_impulse].sum() < 0.3 * is_impulse.sum()
    assert torch.equal(model.saturated[~model.outliers], (y == 200)[~model.outliers])


def test_the_model_is_independent_of_units_offset_and_batch():
    truth = load_image(size=64)
    y = torch.cat([draw_counts(truth / 10), truth + 9 * draw_noise(truth)])
    units = torch.tensor([1e-14, 1e13])
    batched = hb.estimate_noise((y + 500) * units.view(2, 1, 1, 1))
    for index in range(2):
        single = hb.estimate_noise(y[index : index + 1])
        assert (batched.sigma / units)[index].item() == pytest.approx(single.sigma.item(), rel=1e-3)
        actual = batched.compute_relative_variance()[index]
        torch.testing.assert_close(actual, single.compute_relative_variance()[0], rtol=1e-2, atol=0)


def test_estimation_uses_no_float64_no_default_device_and_no_random_state():
    truth, state = load_image("astronaut", 64), torch.get_rng_state()
    y = draw_counts(truth).masked_fill(draw_mask(truth, 0.02), 900)
    with torch.device("meta"), Float64Recorder() as recorder:
        noise = hb.estimate_noise(y).summarise()
    assert noise.outlier_count.item() > 0
    assert recorder.operations == []
    assert torch.equal(state, torch.get_rng_state())


def test_too_few_values_are_refused():
    with pytest.raises(ValueError, match="at least 256 values"):
        hb.estimate_noise(torch.zeros(1, 1, 12, 12))

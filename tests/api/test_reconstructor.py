import cmath

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import (
    MEASUREMENTS,
    compute_psnr,
    compute_relative_error,
    create_phantom,
    draw_normal,
    simulate_measurement,
)
from torch_hbmap.core.errors import InputError


@pytest.mark.parametrize("unit", [1e-6, 1 / 255, 1e4])
def test_solution_is_independent_of_units(photo, prior, solver, unit):
    operator = hb.CompressiveSensing((32, 32))
    y = simulate_measurement(photo[..., ::2, ::2], operator, 8)
    model = hb.Reconstructor(prior, hb.HierarchicalLambda(), solver, tol=1e-2)
    expected = model(y, operator, 8.0).x
    assert compute_relative_error(model(unit * y, operator, unit * 8).x / unit, expected) < 1e-3


def test_solution_is_independent_of_operator_gain(solver, make_measurement):
    operator = make_measurement((12, 12))
    y = simulate_measurement(create_phantom(12, 12), operator, 8)
    model = hb.Reconstructor(rule=hb.HierarchicalLambda(), solver=solver)
    amplified = operator @ hb.FunctionOperator(lambda x: 50 * x, (12, 12))
    assert compute_relative_error(50 * model(y, amplified, 8.0).x, model(y, operator, 8.0).x) < 5e-3


@pytest.mark.parametrize("shape", [(45, 45), (7, 5), (100,), (6, 7, 8), (1, 30)])
def test_any_size(shape, prior):
    operator = hb.CompressiveSensing(shape)
    result = hb.reconstruct(
        simulate_measurement(create_phantom(*shape).float(), operator, 5), operator, 5.0, prior
    )
    assert (result.x.shape, result.x.dtype) == ((1, 1, *shape), torch.float32)
    assert result.converged.all()


def test_solution_is_phase_equivariant(prior, solver):
    operator, phase = hb.CompressiveSensing((12, 12)), cmath.exp(0.8j)
    y = simulate_measurement(create_phantom(12, 12) * (1 + 0.5j), operator, 5)
    model = hb.Reconstructor(prior, hb.HierarchicalLambda(), solver, tol=0, max_iter=30)
    assert (
        compute_relative_error(model(phase * y, operator, 5.0).x, phase * model(y, operator, 5.0).x)
        < 1e-9
    )


@pytest.mark.parametrize("level", [0.0, 7.0])
@pytest.mark.parametrize("sigma", [0.0, 1.0])
@pytest.mark.parametrize("operator", [hb.Identity(), hb.CompressiveSensing((9, 9))])
def test_a_constant_image_is_exact(solver, level, sigma, operator):
    truth = torch.full((1, 1, 9, 9), level)
    result = hb.reconstruct(operator(truth), operator, sigma, solver=solver)
    torch.testing.assert_close(result.x, truth)
    assert result.converged.all()
    assert result.lam.isfinite().all()


def test_denoising_with_zero_sigma_returns_input(photo, prior, solver):
    x = hb.reconstruct(photo, hb.Identity(), 0.0, prior, solver=solver).x
    assert compute_relative_error(x, photo) < 1e-3


def test_calls_are_repeatable_and_preserve_random_state(photo, make_measurement):
    operator, model = make_measurement((16, 16)), hb.Reconstructor()
    y, state = simulate_measurement(photo[..., ::4, ::4], operator, 5), torch.get_rng_state()
    first = model(y, operator, 5.0)
    model(2 * y, operator, 30.0)
    assert torch.equal(model(y, operator, 5.0).x, first.x)
    assert torch.equal(state, torch.get_rng_state())
    assert not first.x.requires_grad


def test_denoising_estimates_sigma():
    truth = hb.io.read("skimage:camera")[None, :, ::2, ::2]
    y = torch.cat([simulate_measurement(truth, hb.Identity(), sigma) for sigma in (15, 40)])
    result = hb.reconstruct(y, hb.Identity())
    assert result.sigma.tolist() == pytest.approx([15, 40], rel=0.15)
    assert compute_psnr(result.x[1:], truth) > 25
    torch.testing.assert_close(result.weight, result.lam * result.sigma**2)


def test_constant_regions_do_not_bias_sigma():
    padded = torch.nn.functional.pad(
        simulate_measurement(create_phantom(64, 64), hb.Identity(), 10), (16, 16, 16, 16)
    )
    assert (
        compute_psnr(
            hb.reconstruct(padded, hb.Identity()).x[..., 16:-16, 16:-16], create_phantom(64, 64)
        )
        > 33
    )
    clean = create_phantom(64, 64)
    assert compute_relative_error(hb.reconstruct(clean, hb.Identity()).x, clean) < 1e-3


Y = draw_normal(2, 1, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y.where(Y > -2, torch.nan)}, r"y holds \d+ NaN.*nan_to_num"),
        ({"y": Y[0, 0]}, r"y has shape \(8, 8\).*y\[None, None\]"),
        ({"y": Y.long()}, r"y has dtype torch.int64.*y.float\(\)"),
        ({"y": Y.numpy()}, "y must be a torch.Tensor"),
        ({"y": Y[:0]}, "y is empty"),
        ({"operator": hb.CompressiveSensing((8, 8))}, r"expects \(batch, channels, 32\)"),
        ({"operator": hb.Identity}, "operator must be an instance"),
        ({"operator": hb.Matrix(torch.zeros(8, 4), (4,)), "y": Y[:, 0]}, "every x to zero"),
        ({"sigma": -1.0}, "sigma must be finite and at least 0"),
        ({"sigma": float("nan")}, "sigma must be finite"),
        ({"sigma": torch.ones(3)}, r"sigma has shape \(3,\).*2 samples"),
        ({"sigma": None, "rule": 0.1}, "sigma is needed with a fixed λ"),
        ({"rule": -0.1}, "rule"),
        ({"rule": "auto"}, "rule must be an instance"),
        ({"prior": hb.Wavelet()}, "prior must be an instance"),
        ({"x0": Y[:1]}, "x0 has shape"),
        ({"y": Y[0]}, r"y.shape is \(1, 8, 8\).*batch axis.*y\[None\]"),
        ({"y": Y[0], "operator": hb.Inpainting(torch.ones(8, 8))}, r"batch axis: y\[None\]"),
        ({"y": 1e30 * Y.float()}, "peak magnitude .*double precision"),
        ({"y": 1e-25 * Y.float()}, "peak magnitude .*double precision"),
        ({"tol": -1}, "tol"),
        ({"max_iter": 0}, "max_iter"),
    ],
)
def test_invalid_input_raises_descriptive_error(arguments, message):
    with pytest.raises(InputError, match=message):
        hb.reconstruct(**{"y": Y, "operator": hb.Identity(), "sigma": 1.0} | arguments)


def test_layer_refuses_image_without_batch_axis():
    with pytest.raises(InputError, match="batch axis"):
        hb.Reconstructor().as_layer()(hb.io.read("skimage:astronaut")[:, :32, :32])


@pytest.mark.parametrize("prior", [hb.TotalVariation(), hb.Nuclear()])
def test_multichannel_signals_have_an_unambiguous_form(prior):
    y, identity = draw_normal(2, 12, 40), hb.FunctionOperator(torch.clone, (40,), torch.clone)
    expected = hb.reconstruct(y, identity, 1.0, prior, 0.7, tol=1e-5).x
    x = hb.reconstruct(y[:, :, None], hb.Identity(), 1.0, prior, 0.7, tol=1e-5).x
    assert compute_relative_error(x[:, :, 0], expected) < 1e-4


@pytest.mark.parametrize("unit", [1e-15, 1e12])
@pytest.mark.parametrize("name", ["identity", "blur", "sensing"])
@pytest.mark.parametrize(
    "rule", [hb.AutoLambda, hb.HierarchicalLambda, hb.SUGAR, hb.GCV, hb.Discrepancy]
)
def test_extreme_units_in_single_precision(photo, rule, name, unit):
    operator, model = MEASUREMENTS[name]((32, 32)), hb.Reconstructor(rule=rule())
    y = simulate_measurement(photo[..., ::2, ::2], operator, 10)
    assert compute_relative_error(model(unit * y, operator).x / unit, model(y, operator).x) < 4e-3

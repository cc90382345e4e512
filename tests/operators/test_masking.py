"""Binary and weighted masks of Inpainting and MRI."""

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, create_mask, draw_normal, simulate_measurement


@pytest.mark.parametrize("operator_class", [hb.Inpainting, hb.MRI])
@pytest.mark.parametrize("ignored_value", [1e6, torch.nan])
def test_values_outside_a_mask_are_ignored(photo, operator_class, ignored_value):
    sampling_mask = create_mask((64, 64))
    operator = operator_class(sampling_mask.to(torch.uint8))
    y = simulate_measurement(photo, operator, 5)
    clean, corrupted = (
        hb.reconstruct(y.where(sampling_mask, other), operator) for other in (0, ignored_value)
    )
    assert torch.equal(clean.x, corrupted.x)


@pytest.mark.parametrize("level", [1.0, 255.0, 65535.0, 255])
def test_mask_with_one_integer_level_is_binary(level):
    assert torch.equal(
        hb.Inpainting(level * create_mask((6, 5))).state_dict()["mask"], create_mask((6, 5))
    )


@pytest.mark.parametrize("weights", [torch.full((6, 5), 0.01), draw_normal(6, 5).relu()])
def test_fractional_mask_holds_weights(weights):
    y = draw_normal(1, 1, 6, 5, seed=1)
    corrupted = y.where(weights > 0, torch.nan)
    actual = hb.reconstruct(corrupted, hb.Inpainting(weights), 1.0, hb.SquaredL2(), 0.05, tol=1e-6)
    assert compute_relative_error(actual.x, weights * y / (weights**2 + 0.1)) < 1e-4


@pytest.mark.parametrize("operator_class", [hb.Inpainting, hb.MRI])
def test_weights_load_into_binary_mask(operator_class):
    operator, weights = operator_class(create_mask((6, 5))), draw_normal(6, 5).abs()
    operator.load_state_dict(operator_class(weights).state_dict())
    assert torch.equal(operator.mask, weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.Inpainting(torch.zeros(4, 4)), "mask is all zero"),
        (lambda: hb.MRI(torch.arange(4.0)), "bool or 0/1"),
        (lambda: hb.Inpainting(torch.tensor([0.5, -1])), "nonnegative"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import compute_relative_error, draw_normal
from torch_hbmap.core.errors import InputError

SHAPE = (9, 8)


def compute_differences(x):
    return torch.stack([x.diff(dim=2, append=x[:, :, -1:]), x.diff(dim=3, append=x[..., -1:])], 2)


#: The output of `FiniteDifference`, in layouts that declare no bands.
LAYOUTS = {
    "after-channels": compute_differences,
    "before-channels": lambda x: compute_differences(x).transpose(1, 2),
    "trailing": lambda x: compute_differences(x).movedim(2, -1),
    "two-axes": lambda x: compute_differences(x)[:, :, None],
    "as-channels": lambda x: compute_differences(x).flatten(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_group_l2_of_undeclared_differences_is_total_variation(layout, dtype):
    x = draw_normal(2, 3, *SHAPE, dtype=dtype)
    prior = hb.GroupL2(hb.FunctionOperator(LAYOUTS[layout], SHAPE, channels=3))
    torch.testing.assert_close(prior.value(x), hb.TotalVariation().value(x))
    torch.testing.assert_close((2 * prior).value(x), 2 * hb.TotalVariation().value(x))
    assert compute_relative_error(prior(x, 0.3), hb.TotalVariation()(x, 0.3)) < 1e-3


@pytest.mark.parametrize("layout", ["after-channels", "trailing"])
def test_reconstruction_groups_undeclared_bands(layout, solver):
    y, prior = draw_normal(1, 1, *SHAPE), hb.GroupL2(hb.FunctionOperator(LAYOUTS[layout], SHAPE))
    x = hb.reconstruct(y, hb.Identity(), 1.0, prior, 0.3, solver, tol=1e-4).x
    assert compute_relative_error(x, hb.TotalVariation()(y, 0.3)) < 2e-3


@pytest.mark.parametrize("layout", ["after-channels", "trailing", "two-axes"])
def test_nuclear_rows_are_channels_and_bands(layout):
    x = draw_normal(1, 3, *SHAPE)
    prior = hb.Nuclear(hb.FunctionOperator(LAYOUTS[layout], SHAPE))
    expected = torch.linalg.matrix_norm(compute_differences(x).view(1, 6, -1), "nuc")
    torch.testing.assert_close(prior.value(x), expected)
    assert compute_relative_error(prior(x, 0.3), hb.Nuclear(hb.FiniteDifference())(x, 0.3)) < 1e-3


def test_bands_are_inferred_from_a_cropped_output():
    x = draw_normal(1, 1, *SHAPE)
    transform = hb.FunctionOperator(lambda x: compute_differences(x)[..., :-1, :-1], SHAPE)
    expected = transform(x).norm(dim=2).sum()
    torch.testing.assert_close(hb.GroupL2(transform).value(x)[0], expected)


def test_bands_are_inferred_through_a_composition():
    x, blur = draw_normal(1, 1, *SHAPE), hb.Blur(torch.ones(3, 3), "circular")
    transform = hb.FunctionOperator(lambda z: 2 * z, (2, *SHAPE)) @ hb.FiniteDifference() @ blur
    expected = 2 * hb.TotalVariation().value(blur(x))
    torch.testing.assert_close(hb.GroupL2(transform).value(x), expected)


@pytest.mark.parametrize(
    "function", [lambda x: x.flatten(1), lambda x: compute_differences(x)[..., :2, :2]]
)
def test_ambiguous_layout_is_rejected(function):
    with pytest.raises(InputError, match="has_bands"):
        hb.GroupL2(hb.FunctionOperator(function, SHAPE)).value(draw_normal(1, 1, *SHAPE))

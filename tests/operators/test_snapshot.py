"""Gradients when an operator changes between the forward and backward passes."""

import deepinv
import pytest
import torch

import torch_hbmap as hb
from tests.catalogue import create_phantom, draw_normal, simulate_measurement

pytestmark = pytest.mark.parametrize("mode", ["implicit", "unrolled"])
TRUTH = create_phantom(8, 8)


def compute_gradient(mode, operator, modify=lambda: None, prior=None):
    y = simulate_measurement(TRUTH, getattr(operator, "A", operator), 5).requires_grad_()
    x = hb.reconstruct(y, operator, 5.0, prior, 0.1, gradient=mode, tol=0, max_iter=12).x
    modify()
    return torch.autograd.grad((x - TRUTH).square().sum(), y)[0]


@pytest.mark.parametrize("wrapped", [False, True])
def test_physics_update_does_not_affect_gradient(mode, wrapped):
    physics = deepinv.physics.Blur(draw_normal(1, 1, 3, 3).abs() / 7, padding="circular")
    operator = hb.FunctionOperator(physics.A, (8, 8), physics.A_adjoint) if wrapped else physics
    expected = compute_gradient(mode, operator)
    actual = compute_gradient(
        mode, operator, lambda: physics.update(filter=draw_normal(1, 1, 3, 3))
    )
    assert torch.equal(actual, expected)


def test_reassigned_buffer_does_not_affect_gradient(mode):
    operator = hb.CompressiveSensing((8, 8))
    other_state = hb.CompressiveSensing((8, 8), seed=1).state_dict()
    expected = compute_gradient(mode, operator)
    actual = compute_gradient(
        mode, operator, lambda: operator.load_state_dict(other_state, assign=True)
    )
    assert torch.equal(actual, expected)


def test_in_place_change_is_rejected(mode):
    operator = hb.CompressiveSensing((8, 8))
    other_state = hb.CompressiveSensing((8, 8), seed=1).state_dict()
    with pytest.raises(RuntimeError, match="operator was modified"):
        compute_gradient(mode, operator, lambda: operator.load_state_dict(other_state))


def test_changed_closure_is_rejected(mode):
    state = {"shift": 1}
    function = hb.FunctionOperator(lambda x: x - 0.5 * x.roll(state["shift"], -1), (8, 8))
    with pytest.raises(RuntimeError, match="operator was modified"):
        compute_gradient(mode, function, lambda: state.update(shift=2))
    with pytest.raises(RuntimeError, match="transform was modified"):
        compute_gradient(mode, hb.Identity(), lambda: state.update(shift=3), hb.L1(function))

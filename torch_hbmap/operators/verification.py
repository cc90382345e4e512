"""Numerical checks of what a user-defined operator declares. A false claim gives a wrong image."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import compute_inner_product, draw_batch_noise
from torch_hbmap.operators.algebra import Operator

_RELATIVE_TOLERANCE = 0.01
_PACKAGE_PREFIX = __name__.partition(".")[0] + "."


def is_user_defined(operator: Operator) -> bool:
    """Return whether `operator` contains an `Operator` subclass from outside this package."""
    return any(
        isinstance(module, Operator) and not type(module).__module__.startswith(_PACKAGE_PREFIX)
        for module in operator.modules()
    )


@torch.no_grad()
def detect_sample_dependence(operator: Operator, like: Tensor) -> bool:
    """Return whether the map differs between the samples of `like`, declared or not."""
    if operator.varies_by_sample or len(like) == 1 or not is_user_defined(operator):
        return operator.varies_by_sample
    x = draw_batch_noise(like)
    batch_output = operator(x)
    try:
        sample_output = operator(x[:1])
    except RuntimeError:  # a per-sample tensor does not fit a batch of one
        return True
    if sample_output.shape != batch_output[:1].shape:
        return True
    return bool((batch_output - sample_output).norm() > 1e-4 * batch_output.norm())


def check_adjoint(operator: Operator, x: Tensor) -> None:
    """Require ⟨Ax, Ax⟩ = ⟨x, AᴴAx⟩ for the random batch `x`."""
    y = operator(x)
    expected = compute_inner_product(y, y).sum()
    actual = compute_inner_product(x, operator.adjoint(y)).sum()
    if not (expected - actual).abs() <= _RELATIVE_TOLERANCE * expected:
        raise InputError(
            f"{type(operator).__name__} is not linear, or its adjoint is not its true adjoint: for "
            f"a random x, ⟨Ax, Ax⟩ = {expected:.4g} but ⟨x, AᴴAx⟩ = {actual:.4g}. "
            f"FunctionOperator derives the adjoint if you pass none."
        )


@torch.no_grad()
def verify_operator(operator: Operator, like: Tensor) -> None:
    """Check `adjoint`, `gram` and `squared_norm` of a user-defined operator on a random batch."""
    if not is_user_defined(operator):
        return
    name, x = type(operator).__name__, draw_batch_noise(like)
    check_adjoint(operator, x)
    normal = operator.adjoint(operator(x))
    if gram := operator.gram(like):
        error = (gram.filter(x, gram.eigenvalues) - normal).norm() / normal.norm()
        if error > _RELATIVE_TOLERANCE:
            raise InputError(
                f"{name}.gram (or unitary=True) does not describe AᴴA: for a random x, its "
                f"relative error is {error:.2g}."
            )
    bound, gain = operator.squared_norm(like), normal.norm() / x.norm()
    if bound is not None and gain > (1 + _RELATIVE_TOLERANCE) * bound:
        raise InputError(f"{name}.squared_norm is {bound:.4g}, but ‖A‖² is at least {gain:.4g}.")

"""Preconditioned L-BFGS (Nocedal 1980) for a batch of smooth objectives.

An iteration evaluates the objective once. A trial point that does not lower it is rejected, and the
next iteration takes a shorter step, so the line search needs no host synchronisation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_hbmap.core.batching import merge_batches
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    safe_divide,
)
from torch_hbmap.iteration.loop import Iteration

_PAIR_COUNT = 6
_BACKTRACKING_FACTOR = 0.3
# The rounding error of the objective and of x, in units of the machine epsilon.
_ROUNDING_ERROR = 16

type Objective = Callable[[Tensor], tuple[Tensor, Tensor]]


class _CurvaturePair(NamedTuple):
    step: Tensor
    gradient_change: Tensor
    inverse_product: Tensor  #: 1/⟨step, gradient_change⟩, or 0 if the curvature is not positive


class QuasiNewtonState(NamedTuple):
    """The best point so far and the curvature model, with one row for each sample."""

    x: Tensor
    value: Tensor  #: infinite until the objective has been evaluated at `x`
    gradient: Tensor
    residual_norm: Tensor  #: the length of the preconditioned gradient step from `x`
    step_length: Tensor
    gain: Tensor  #: the factor on the preconditioner in the inverse Hessian
    pairs: tuple[_CurvaturePair, ...]  #: the latest first

    @classmethod
    def create(cls, x: Tensor) -> Self:
        """Return the state whose first iteration evaluates the objective at `x`."""
        zero, zero_image = x.real.new_zeros(len(x)), torch.zeros_like(x)
        pairs = (_CurvaturePair(zero_image, zero_image, zero),) * _PAIR_COUNT
        return cls(x, zero + torch.inf, zero_image, zero + torch.inf, zero, zero + 1, pairs)


@dataclass(frozen=True)
class QuasiNewtonIteration(Iteration[QuasiNewtonState]):
    """Minimises `objective`, which returns each sample's value and the gradient.

    The constraint x ≥ 0 uses two-metric projection (Bertsekas 1982): entries that a gradient step
    of `safe_step` would take to zero move by that step, and the others by the quasi-Newton step.
    """

    objective: Objective
    precondition: Callable[[Tensor], Tensor]  #: an approximate inverse Hessian
    safe_step: Tensor | None = None  #: about 1/‖Hessian‖ for each sample; None if unconstrained
    threshold: Tensor | float = 0.0  #: on `residual_norm`, in `run_loop`

    def compute_next_state(self, state: QuasiNewtonState) -> QuasiNewtonState:
        """Evaluate one trial point, and move there if the objective is lower."""
        apply_inverse = partial(self._apply_inverse_hessian, state)
        direction = self._compute_step(state.x, state.gradient, apply_inverse)
        trial = self._project(_add_multiple(state.x, state.step_length, direction))
        value, gradient = self.objective(trial)

        step, gradient_change = trial - state.x, gradient - state.gradient
        product = compute_inner_product(step, gradient_change)
        # If the change is below the rounding error of the values, the trapezoidal rule gives it.
        resolution = _ROUNDING_ERROR * torch.finfo(value.dtype).eps * state.value.abs()
        change = value - state.value
        trapezoid = compute_inner_product(step, state.gradient) + product / 2
        accepted = change.where(~(change.abs() <= resolution), trapezoid) < 0
        accepted = accepted | ~state.value.isfinite()
        x, value, gradient = merge_batches(accepted, (trial, value, gradient), state[:3])

        is_convex = (product > 0) & product.isfinite()
        gradient_change = gradient_change.where(broadcast_samples(is_convex, step), 0)
        pair = _CurvaturePair(step, gradient_change, product.reciprocal().where(is_convex, 0))
        free_change = gradient_change
        if self.safe_step is not None:
            free_change = gradient_change * (step != 0)
        weighted_change = compute_inner_product(free_change, self.precondition(free_change))
        gain = safe_divide(product, weighted_change, state.gain)

        residual = self._compute_step(x, gradient, self.precondition)
        residual_norm = compute_norm(residual)
        rounding_error = _ROUNDING_ERROR * torch.finfo(value.dtype).eps * compute_norm(x)
        residual_norm = residual_norm.masked_fill(residual_norm <= rounding_error, 0)
        step_length = (_BACKTRACKING_FACTOR * state.step_length).masked_fill(accepted, 1)
        pairs = (pair, *state.pairs[:-1])
        return QuasiNewtonState(x, value, gradient, residual_norm, step_length, gain, pairs)

    def advance(self, state: QuasiNewtonState, start: int, stop: int) -> QuasiNewtonState:
        for _ in range(start, stop):
            state = self.compute_next_state(state)
        return state

    def check(self, state: QuasiNewtonState, iteration: int) -> tuple[QuasiNewtonState, Tensor]:
        return state, ~(state.residual_norm > self.threshold)

    def find_free_entries(self, x: Tensor, gradient: Tensor) -> Tensor | None:
        """Return the mask of entries at which the constraint is inactive, or None for all."""
        if self.safe_step is None:
            return None
        return x > broadcast_samples(self.safe_step, x) * gradient

    def _compute_step(
        self, x: Tensor, gradient: Tensor, apply_inverse: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if (is_free := self.find_free_entries(x, gradient)) is None:
            return -apply_inverse(gradient)
        return -apply_inverse(gradient * is_free).where(is_free, x)

    def _apply_inverse_hessian(self, state: QuasiNewtonState, vector: Tensor) -> Tensor:
        """Run the two-loop recursion."""
        pairs, coefficients = state.pairs, []
        for pair in pairs:
            coefficients.append(pair.inverse_product * compute_inner_product(pair.step, vector))
            vector = _add_multiple(vector, -coefficients[-1], pair.gradient_change)
        vector = broadcast_samples(state.gain, vector) * self.precondition(vector)
        for pair, coefficient in zip(pairs[::-1], coefficients[::-1], strict=True):
            correction = pair.inverse_product * compute_inner_product(pair.gradient_change, vector)
            vector = _add_multiple(vector, coefficient - correction, pair.step)
        return vector

    def _project(self, x: Tensor) -> Tensor:
        return x if self.safe_step is None else x.relu()


def _add_multiple(x: Tensor, factors: Tensor, direction: Tensor) -> Tensor:
    return torch.addcmul(x, broadcast_samples(factors, x), direction)

"""Conjugate gradients on the normal equations (CGLS; Hestenes and Stiefel 1952)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples, compute_inner_product, safe_divide
from torch_hbmap.iteration.loop import Iteration, run_loop


class _State(NamedTuple):
    x: Tensor
    residual: Tensor
    direction: Tensor
    squared_gradient: Tensor
    iterations: Tensor


@dataclass(frozen=True)
class _ConjugateGradients(Iteration[_State]):
    forward: Callable[[Tensor], Tensor]
    adjoint: Callable[[Tensor], Tensor]
    threshold: Tensor

    def get_block_end(self, start: int) -> int:
        # Past convergence, rounding errors grow in the null space of A.
        return start + 1

    def advance(self, state: _State, start: int, stop: int) -> _State:
        image = self.forward(state.direction)
        step = safe_divide(state.squared_gradient, compute_inner_product(image, image))
        x = state.x + broadcast_samples(step, state.x) * state.direction
        residual = state.residual - broadcast_samples(step, image) * image
        gradient = self.adjoint(residual)
        squared_gradient = compute_inner_product(gradient, gradient)
        momentum = broadcast_samples(safe_divide(squared_gradient, state.squared_gradient), x)
        direction = gradient + momentum * state.direction
        return _State(x, residual, direction, squared_gradient, state.iterations + 1)

    def check(self, state: _State, iteration: int) -> tuple[_State, Tensor]:
        return state, ~(state.squared_gradient > self.threshold)


def solve_least_squares(
    forward: Callable[[Tensor], Tensor],
    adjoint: Callable[[Tensor], Tensor],
    y: Tensor,
    tol: float,
    max_iter: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the minimum-norm minimiser of ‖y − Ax‖, the iteration counts and the converged mask.

    A sample stops once ‖Aᴴ(y − Ax)‖ ≤ tol·‖Aᴴy‖.
    """
    gradient = adjoint(y)
    squared_gradient = compute_inner_product(gradient, gradient)
    threshold = max(tol, 10 * torch.finfo(squared_gradient.dtype).eps) ** 2 * squared_gradient
    iterations = torch.zeros_like(squared_gradient, dtype=torch.int64)
    state = _State(torch.zeros_like(gradient), y, gradient, squared_gradient, iterations)
    iteration = _ConjugateGradients(forward, adjoint, threshold)
    state, converged = run_loop(iteration, state, squared_gradient > threshold, max_iter)
    return state.x, state.iterations, converged

"""Implicit differentiation of a minimiser x of a smooth objective E(x, θ).

From ∇E(x, θ) = 0 follows dx = −H⁻¹·∂∇E/∂θ·dθ, with the Hessian H. The backward pass solves one
linear system in H by preconditioned conjugate gradients, in constant memory.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.results import ConvergenceWarning
from torch_hbmap.core.tensors import broadcast_samples, compute_inner_product, safe_divide
from torch_hbmap.iteration.loop import Iteration, run_loop
from torch_hbmap.iteration.quasi_newton import QuasiNewtonIteration


class _State(NamedTuple):
    solution: Tensor
    residual: Tensor
    direction: Tensor
    squared_residual: Tensor  #: in the metric of the preconditioner


@dataclass(frozen=True)
class _ConjugateGradients(Iteration[_State]):
    """Stops at a direction of non-positive curvature, and keeps the solution that precedes it."""

    apply_hessian: Callable[[Tensor], Tensor]
    precondition: Callable[[Tensor], Tensor]
    threshold: Tensor

    def get_block_end(self, start: int) -> int:
        return start + 1

    def advance(self, state: _State, start: int, stop: int) -> _State:
        product = self.apply_hessian(state.direction)
        curvature = compute_inner_product(state.direction, product)
        step = broadcast_samples(safe_divide(state.squared_residual, curvature), product)
        residual = state.residual - step * product
        preconditioned = self.precondition(residual)
        squared_residual = compute_inner_product(residual, preconditioned) * (curvature > 0)
        momentum = broadcast_samples(safe_divide(squared_residual, state.squared_residual), product)
        direction = preconditioned + momentum * state.direction
        return _State(
            state.solution + step * state.direction, residual, direction, squared_residual
        )

    def check(self, state: _State, iteration: int) -> tuple[_State, Tensor]:
        return state, ~(state.squared_residual > self.threshold)


def attach_minimiser_gradient(
    iteration: QuasiNewtonIteration, x: Tensor, tol: float, max_iter: int
) -> Tensor:
    """Return `x` with its gradient by every tensor that `iteration.objective` depends on.

    The backward solve stops at the relative residual `tol`.
    """
    point = x.detach().requires_grad_()
    _, gradient = iteration.objective(point)
    is_free = iteration.find_free_entries(x.detach(), gradient.detach())

    def restrict(vector: Tensor) -> Tensor:
        return vector if is_free is None else vector * is_free

    def apply_hessian(vector: Tensor) -> Tensor:
        return restrict(torch.autograd.grad(gradient, point, vector, retain_graph=True)[0])

    def precondition(vector: Tensor) -> Tensor:
        return restrict(iteration.precondition(vector))

    def solve_adjoint(source: Tensor) -> Tensor:
        residual = restrict(source)
        direction = precondition(residual)
        squared_residual = compute_inner_product(residual, direction)
        solver = _ConjugateGradients(apply_hessian, precondition, tol**2 * squared_residual)
        # A non-finite incoming gradient is passed on, because a gradient scaler detects it.
        state = _State(0 * source, residual, direction, squared_residual)
        state, finished = run_loop(solver, state, squared_residual > 0, max_iter)
        if tol > 0 and not finished.all():
            message = f"The backward solve reached max_iter={max_iter}. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=1)
        solution: Tensor = state.solution
        return solution

    minimiser: Tensor = _Minimiser.apply(solve_adjoint, x.detach(), gradient)
    return minimiser


class _Minimiser(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, solve_adjoint: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor
    ) -> Tensor:
        ctx.solve_adjoint = solve_adjoint
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_gradient: Tensor) -> tuple[None, None, Tensor]:
        with use_full_precision(x_gradient.device):
            return None, None, -ctx.solve_adjoint(x_gradient)

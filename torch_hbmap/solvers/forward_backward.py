"""The generalised forward-backward method of Raguet, Fadili and Peyré (2013)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.operators.gram import LinearMap
from torch_hbmap.problem import Problem
from torch_hbmap.problem.data_term import compute_data_gradient, compute_prox_coefficients
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.solvers.base import Solver, Step

# With a gradient step of 1/Lipschitz, the method converges for a relaxation below 3/2.
_RELAXATION = 1.45
# c²‖Ψ‖² at the natural step, where c² weights the coefficients against x in the projection.
_COUPLING = 8.0
# Limits on the natural step over the gradient step. Above the first, the data prox replaces the
# gradient step. Above the second, a problem without a data prox is refused.
_PROX_STEP_RATIO, _MAX_STEP_RATIO = 8.0, 1e4


class ForwardBackwardState(NamedTuple):
    """The auxiliary variables z₁ = (x₁, u₁) and z₂ = (x₂, u₂)."""

    x1: Tensor
    u1: Tensor
    x2: Tensor
    u2: Tensor


class GeneralizedForwardBackward(Solver):
    """The paper's solver. It minimises f(x) + φ(u) + ι(u = Ψx) over v = (x, u) by

        z_i += ρ·(prox_2γGᵢ(2v − z_i − γ∇f(v)) − v),   v = (z₁ + z₂)/2,

    with f = ‖y − Ax‖²/(2w), G₁ = φ and G₂ = ι. The gradient step γ ≤ w/‖A‖² vanishes with the
    noise, so at low noise f becomes part of G₁ and is applied by its prox. `PrimalDual` is faster.
    """

    requirements = Requirement.CONVEX | Requirement.QUADRATIC | Requirement.UNCONSTRAINED

    def check_weight(self, problem: Problem, weight: Tensor) -> None:
        if problem.factorisation.gram is not None:
            return
        min_weight = (
            problem.natural_step / 2 * problem.factorisation.squared_norms / _MAX_STEP_RATIO
        )
        if (too_small := weight < min_weight).any():
            raise InputError(
                f"λσ² is {weight[too_small][0].item():.3g}, but GeneralizedForwardBackward needs "
                f"at least {min_weight[too_small][0].item():.3g} for an operator without a "
                f"closed-form prox. Use PrimalDual()."
            )

    def start(self, problem: Problem, x: Tensor) -> ForwardBackwardState:
        coefficients = problem.prior.transform(x)
        return ForwardBackwardState(x, coefficients, x, coefficients)

    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        return problem.natural_step / 2

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        prior = problem.prior
        gamma, compute_data_steps = _create_data_steps(problem, weight, step_sizes)
        coupling = _COUPLING / problem.transform_norm * gamma / step_sizes
        project = _create_graph_projection(problem, coupling)

        def compute_next_state(state: ForwardBackwardState) -> tuple[Tensor, ForwardBackwardState]:
            x, u = torch.lerp(state.x1, state.x2, 0.5), torch.lerp(state.u1, state.u2, 0.5)
            # 2v − z₁ = z₂ and 2v − z₂ = z₁.
            x1_next, x2_next = compute_data_steps(state, x)
            coefficient_term = broadcast_samples(coupling, x) * prior.transform.adjoint(state.u1)
            estimate = project(x1_next + coefficient_term)
            proxes = (
                x2_next,
                prior.penalty_prox(state.u2, broadcast_samples(2 * gamma / coupling, u)),
                estimate,
                prior.transform(estimate),
            )
            return estimate, ForwardBackwardState._make(
                [
                    z.add(prox - v, alpha=_RELAXATION)
                    for z, prox, v in zip(state, proxes, (x, u) * 2, strict=True)
                ]
            )

        return compute_next_state


def _create_data_steps(
    problem: Problem, weight: Tensor, step_sizes: Tensor
) -> tuple[Tensor, Callable[[ForwardBackwardState, Tensor], tuple[Tensor, Tensor]]]:
    """Return γ, and the function that applies the data term to x₁ and x₂ given their mean.

    Each sample takes either a gradient step on both, or the prox on x₂ alone.
    """
    gram, like = problem.factorisation.gram, problem.back_projection
    max_gradient_step = weight.detach() / problem.factorisation.squared_norms
    uses_prox = (max_gradient_step * _PROX_STEP_RATIO < step_sizes) & (gram is not None)
    gamma = torch.where(uses_prox, step_sizes, step_sizes.minimum(max_gradient_step))
    rate = broadcast_samples(gamma / weight.where(~uses_prox, 1.0), like)
    if gram is None:

        def take_gradient_steps(state: ForwardBackwardState, x: Tensor) -> tuple[Tensor, Tensor]:
            correction = rate * compute_data_gradient(problem, x)
            return state.x1 - correction, state.x2 - correction

        return gamma, take_gradient_steps

    # Both cases add offset − slope·z in the Gram basis, so one transform pair serves the batch.
    offset, slope = compute_prox_coefficients(problem, broadcast_samples(2 * gamma, like), weight)
    offset = offset.where(broadcast_samples(uses_prox, like), rate * like)
    slope = slope.where(broadcast_samples(uses_prox, like), rate * gram.eigenvalues)
    prox_mask = broadcast_samples(uses_prox, problem.start)

    def take_diagonal_steps(state: ForwardBackwardState, x: Tensor) -> tuple[Tensor, Tensor]:
        correction = gram.from_basis(offset - slope * gram.to_basis(state.x2.where(prox_mask, x)))
        return state.x1 + correction * ~prox_mask, state.x2 + correction

    return gamma, take_diagonal_steps


def _create_graph_projection(problem: Problem, coupling: Tensor) -> LinearMap:
    """Return (I + c²ΨᴴΨ)⁻¹, which projects onto u = Ψx if the coefficients have the weight c²."""
    transform, like = problem.prior.transform, problem.start
    if gram := transform.gram(like):
        basis_like = gram.to_basis(like if problem.prior_varies_by_sample else like[:1])
        scaled = broadcast_samples(coupling, basis_like) * gram.eigenvalues
        attenuation = scaled / (1 + scaled)
        return lambda b: b - gram.filter(b, attenuation)

    # The eigenvalues lie in [1, 1 + _COUPLING], so Chebyshev iteration converges at a known rate.
    # Unlike conjugate gradients it is linear in b, so its derivative has the same accuracy.
    center, radius = 1 + _COUPLING / 2, _COUPLING / 2
    convergence_rate = radius / (center + math.sqrt(center**2 - radius**2))
    iteration_count = math.ceil(math.log(torch.finfo(like.dtype).eps) / math.log(convergence_rate))

    def solve_chebyshev(b: Tensor) -> Tensor:
        previous, x, omega = torch.zeros_like(b), b / center, 2.0
        for _ in range(iteration_count):
            residual = b - x - broadcast_samples(coupling, b) * transform.adjoint(transform(x))
            omega = 1 / (1 - omega * (radius / center) ** 2 / 4)
            previous, x = x, torch.lerp(previous, x + residual / center, omega)
        return x

    return solve_chebyshev

"""The solver for smooth priors."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.iteration.quasi_newton import QuasiNewtonIteration, QuasiNewtonState
from torch_hbmap.iteration.stationary_point import attach_minimiser_gradient
from torch_hbmap.operators.gram import LinearMap
from torch_hbmap.priors import SmoothPrior
from torch_hbmap.problem import Problem
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.solvers.base import Solver, Step

# The least curvature of the weighted prior, relative to ‖A‖².
_MIN_RELATIVE_CURVATURE = 1e-5


class _State(NamedTuple):
    minimiser: QuasiNewtonState
    weight: Tensor  #: at which the objective was evaluated


class QuasiNewton(Solver):
    """Preconditioned L-BFGS for a `SmoothPrior`, which it is the default for.

    The objective never increases. A sample has converged when one preconditioned gradient step
    would change x by less than `tol`, relative to x. For a non-convex prior, that is a stationary
    point near the start, which need not be the global minimiser. Gradients are always implicit.
    """

    requirements = Requirement.SMOOTH

    def start(self, problem: Problem, x: Tensor) -> _State:
        minimiser = QuasiNewtonState.create(problem.project_feasible(x))
        return _State(minimiser, torch.full_like(problem.sigma, torch.nan))

    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        return torch.ones_like(weight)  # the step lengths are part of the state

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        iteration = _create_iteration(problem, weight)

        def compute_next_state(state: _State) -> tuple[Tensor, _State]:
            # After a change of the weight, one iteration re-evaluates the objective.
            minimiser, is_stale = state.minimiser, state.weight != weight
            minimiser = minimiser._replace(
                value=minimiser.value.masked_fill(is_stale, torch.inf),
                step_length=minimiser.step_length.masked_fill(is_stale, 0),
            )
            minimiser = iteration.compute_next_state(minimiser)
            return minimiser.x, _State(minimiser, weight)

        return compute_next_state

    def get_residual_norm(self, state: _State) -> Tensor:
        return state.minimiser.residual_norm

    def attach_gradient(
        self, problem: Problem, x: Tensor, weight: Tensor, tol: float, max_iter: int
    ) -> Tensor:
        return attach_minimiser_gradient(_create_iteration(problem, weight), x, tol, max_iter)


def _create_iteration(problem: Problem, weight: Tensor) -> QuasiNewtonIteration:
    """Return the minimisation of D(Ax, y) + weight·H(x/s)."""
    prior, operator, scale = problem.prior, problem.operator, problem.prior_scale
    assert isinstance(prior, SmoothPrior)
    assert scale is not None
    squared_norms = problem.factorisation.squared_norms
    # The weight 0 means the constraint Ax = y, which a small weight approximates.
    weight = weight.maximum(_MIN_RELATIVE_CURVATURE * squared_norms * scale**2 / prior.curvature)
    curvature = (prior.curvature * weight / scale**2).detach()
    inverse_scale = broadcast_samples(1 / scale, problem.start)
    factor = broadcast_samples(weight / scale, problem.start)

    def compute_objective(x: Tensor) -> tuple[Tensor, Tensor]:
        divergence, residual = problem.likelihood.compute_divergence(
            operator(x), problem.y, problem.sigma
        )
        energy, gradient = prior.compute_energy(x * inverse_scale)
        return divergence + weight * energy, operator.adjoint(residual) + factor * gradient

    safe_step = 1 / (squared_norms + curvature) if problem.nonnegative else None
    return QuasiNewtonIteration(
        compute_objective, _create_preconditioner(problem, curvature), safe_step
    )


@torch.no_grad()
def _create_preconditioner(problem: Problem, curvature: Tensor) -> LinearMap:
    """Return (G + curvature·I)⁻¹, where G is AᴴA or else an upper bound on it."""
    factorisation, like = problem.factorisation, problem.start
    if (gram := factorisation.gram or factorisation.bound) is None:
        return broadcast_samples(1 / (factorisation.squared_norms + curvature), like).mul
    shift = broadcast_samples(curvature, gram.to_basis(like))
    gains, step = (
        gram.eigenvalues / (gram.eigenvalues + shift),
        broadcast_samples(1 / curvature, like),
    )
    # The correction is subtracted because the basis may omit the null space of A.
    return lambda x: step * (x - gram.filter(x, gains))

"""The solver for a `Denoiser`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    safe_sqrt,
)
from torch_hbmap.operators.gram import LinearMap
from torch_hbmap.priors import Denoiser
from torch_hbmap.problem import Problem
from torch_hbmap.problem.data_term import create_data_prox
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.solvers.base import Solver, Step
from torch_hbmap.solvers.closed_form import ClosedForm

# A data prox without a closed form runs this many warm-started iterations in each step.
_INNER_ITERATION_COUNT = 16
# The residual oscillates if it retains this fraction of its norm, but has a lower cosine than this
# with its earlier value. The residual of a slowly converging iteration keeps its direction.
_MAX_NORM_RATIO, _MIN_COSINE = 0.7, 0.5
_DAMPING, _MIN_RELAXATION = 0.4, 0.02


class _State(NamedTuple):
    noisy: Tensor  #: v, the input of the denoiser
    inner: tuple[Tensor, ...]  #: the primal and dual variables of an iterative data prox
    residual: Tensor  #: of the last step, before the relaxation
    change_norm: Tensor  #: of v in the last step


_DataProx = Callable[[Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]]


class PlugAndPlay(Solver):
    """Douglas-Rachford splitting, which is ADMM, with the denoiser D at the noise level √(τw):

        x = D(v),   v += ρ·(prox_τf(2x − v) − x),   for the data term f = ½‖y − Ax‖².

    Its fixed points satisfy x = D(x − τ·∇f(x)). A denoiser may be discontinuous or expansive, so ρ
    is reduced from 1 whenever the residual grows or oscillates.
    """

    requirements = Requirement.NONE

    def suited_to(self, problem: Problem) -> Solver:
        return _DirectDenoising() if problem.is_plain_denoising else self

    def start(self, problem: Problem, x: Tensor) -> _State:
        inner = () if problem.factorisation.gram else (x, torch.zeros_like(problem.y))
        return _State(x, inner, torch.zeros_like(x), torch.full_like(problem.sigma, torch.inf))

    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        return torch.ones_like(weight)  # ρ

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        denoise, apply_data_prox = _create_denoiser(problem, weight), _create_data_prox(problem)
        relaxation = broadcast_samples(step_sizes, problem.start)

        def compute_next_state(state: _State) -> tuple[Tensor, _State]:
            """One iteration (Ryu et al. 2019, PnP-DRS)."""
            x = denoise(state.noisy)
            consistent, inner = apply_data_prox(2 * x - state.noisy, state.inner)
            residual = consistent - x
            noisy = state.noisy + relaxation * residual
            return x, _State(noisy, inner, residual, step_sizes * compute_norm(residual))

        return compute_next_state

    def retune(
        self, problem: Problem, weight: Tensor, step_sizes: Tensor, before: _State, after: _State
    ) -> Tensor:
        old_norm, norm = compute_norm(before.residual), compute_norm(after.residual)
        product = compute_inner_product(before.residual, after.residual)
        oscillates = (norm > _MAX_NORM_RATIO * old_norm) & (product < _MIN_COSINE * old_norm * norm)
        is_unstable = (old_norm > 0) & (oscillates | (norm > old_norm))
        return (_DAMPING * step_sizes).clamp_min(_MIN_RELAXATION).where(is_unstable, step_sizes)

    def get_residual_norm(self, state: _State) -> Tensor:
        return state.change_norm


class _DirectDenoising(ClosedForm):
    """x = D(Aᴴy), which is the fixed point for a unitary A, where τ = 1."""

    requirements = Requirement.NONE

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        x = _create_denoiser(problem, weight)(problem.operator.adjoint(problem.y))
        return lambda state: (x, (x,))


def _create_denoiser(problem: Problem, weight: Tensor) -> LinearMap:
    assert isinstance(problem.prior, Denoiser)
    denoise = problem.prior.create_denoising_map(
        problem.start, compute_denoiser_sigma(problem, weight)
    )
    return lambda v: problem.project_feasible(denoise(v))


def compute_denoiser_sigma(problem: Problem, weight: Tensor) -> Tensor:
    """Return √(τw), or the default level where σ = 0 makes w zero and x is not y."""
    assert problem.data_step is not None
    assert problem.prior_scale is not None
    sigma = safe_sqrt(problem.data_step * weight)
    is_noiseless = (weight == 0) & (problem.sigma == 0)
    return sigma if problem.denoising else sigma.where(~is_noiseless, problem.prior_scale)


def _create_data_prox(problem: Problem) -> _DataProx:
    """Return the map from v and the inner state to prox_τf(v) and the next inner state."""
    assert problem.data_step is not None
    one = torch.ones_like(problem.data_step)
    if problem.factorisation.gram:
        apply_prox = create_data_prox(problem, problem.data_step, one)
        return lambda v, inner: (apply_prox(v), inner)

    # These steps give the best linear rate (Chambolle and Pock 2011, algorithm 3).
    operator, y = problem.operator, problem.y
    root_condition = (problem.data_step * problem.factorisation.squared_norms).sqrt()
    dual_step, scale = broadcast_samples(1 / root_condition, y), broadcast_samples(one, y)
    tau = broadcast_samples(problem.data_step, problem.start)
    fraction = broadcast_samples(1 / (1 + root_condition), problem.start)

    def iterate_prox(v: Tensor, inner: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        x, dual = inner
        for _ in range(_INNER_ITERATION_COUNT):
            change = fraction * (v - x - tau * operator.adjoint(dual))
            x, ascent = x + change, dual + dual_step * operator(x + 2 * change)
            dual = problem.likelihood.conjugate_prox(ascent, dual_step, y, scale, problem.sigma)
        return x, (x, dual)

    return iterate_prox

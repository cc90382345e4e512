"""Warm-started trial solves at a series of weights. Searches run in log w = log λσ², free of σ."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_hbmap.core.results import History, Noise
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import (
    Regularisation,
    SearchState,
    Solution,
    compute_nonzero_variance,
)
from torch_hbmap.problem.protocols import Solve, Update

_MAX_TRIAL_COUNT = 16
_MAX_LOG_STEP = 1.5

#: Maps the state, log w and a mask of samples to skip to the next state and a value that increases
#: with log w.
Objective = Callable[[SearchState, Tensor, Tensor], tuple[SearchState, Tensor]]


@dataclass(frozen=True)
class TrialSolver:
    """Solves `stacked`, which is `problem` followed by any perturbed copies of it."""

    problem: Problem
    stacked: Problem
    solve: Solve

    def run_trial(
        self,
        state: SearchState,
        log_weight: Tensor,
        skip: Tensor | None = None,
        *,
        update: Update | None = None,
        tol: float | None = None,
        max_iter: Tensor | None = None,
    ) -> tuple[SearchState, Solution]:
        """Continue from `state` at `log_weight`. The options are those of `Solve`."""
        copy_count, sigma = self.stacked.copy_count, self.stacked.sigma
        solution = self.solve(
            self.stacked,
            Regularisation.from_weight(log_weight.exp().repeat(copy_count), sigma),
            update=update,
            warm=state.solution,
            skip=None if skip is None else skip.repeat(copy_count),
            tol=tol,
            max_iter=None if max_iter is None else max_iter.repeat(copy_count),
        )
        iterations, lam = (values[:, : len(log_weight)] for values in solution.history)
        weights = lam * compute_nonzero_variance(sigma[: len(log_weight)])
        state = append_history(state, copy_count * iterations, weights)
        return state._replace(solution=solution), solution

    def compute_residuals(self, x: Tensor) -> Tensor:
        """Return y − Ax as `(copy_count, B, ...)`."""
        return (self.stacked.y - self.stacked.operator(x)).reshape(-1, *self.problem.y.shape)

    def solve_at_root(
        self, objective: Objective, state: SearchState, log_weight: Tensor, tolerance: float
    ) -> Solution:
        """Solve at the root of `objective`. Samples without a root get `Status.MAX_ITER`."""
        state, log_weight, found = find_root(objective, state, log_weight, tolerance)
        return solve_final(self.problem, self.solve, state, log_weight).mark_unconverged(found)


def append_history(state: SearchState, iterations: Tensor, weights: Tensor) -> SearchState:
    """Return `state` with the `(records, B)` history of one more solve."""
    if state.iteration_history:
        # A sample that this solve skipped repeats its last record.
        weights = weights.where(iterations[-1] > 0, state.weight_history[-1][-1])
        iterations = iterations + state.iteration_history[-1][-1]
    return state._replace(
        iteration_history=(*state.iteration_history, iterations),
        weight_history=(*state.weight_history, weights),
    )


def solve_final(
    problem: Problem,
    solve: Solve,
    state: SearchState,
    log_weight: Tensor,
    noise: Noise | None = None,
    skip: Tensor | None = None,
) -> Solution:
    """Solve at the caller's tolerance, and prepend the history of the search.

    `noise` replaces the noise model of `problem`. Where σ is zero, so is the weight.
    """
    problem = problem if noise is None else replace(problem, sigma=noise.sigma)
    weight = log_weight.exp().where(problem.sigma > 0, 0.0)
    warm = state.solution and state.solution.truncate_batch(len(weight))
    regularisation = Regularisation.from_weight(weight, problem.sigma)
    solution = solve(problem, regularisation, warm=warm, skip=skip)
    variance = compute_nonzero_variance(problem.sigma)
    state = append_history(state, solution.history.iterations, solution.history.lam * variance)
    lams = torch.cat([*(w / variance for w in state.weight_history[:-1]), solution.history.lam])
    history = History(torch.cat(state.iteration_history), lams)
    return solution._replace(iterations=history.iterations[-1], history=history, noise=noise)


def find_root(
    objective: Objective, state: SearchState, log_weight: Tensor, tolerance: float
) -> tuple[SearchState, Tensor, Tensor]:
    """Run safeguarded secant steps. Return the state, the root and the mask of roots found."""
    lower, upper = torch.full_like(log_weight, -torch.inf), torch.full_like(log_weight, torch.inf)
    found, previous = torch.zeros_like(log_weight, dtype=torch.bool), None
    for _ in range(_MAX_TRIAL_COUNT):
        state, value = objective(state, log_weight, found)
        value = value.nan_to_num(0.0)
        lower, upper = lower.where(value > 0, log_weight), upper.where(value < 0, log_weight)
        step = -0.5 * value.sign()
        if previous is not None:
            previous_log_weight, previous_value = previous
            slope = (value - previous_value) / (log_weight - previous_log_weight)
            step = torch.where(slope > 0, -value / slope, 2 * step)
        target = log_weight + step.clamp(-_MAX_LOG_STEP, _MAX_LOG_STEP)
        target = target.where((lower <= target) & (target <= upper), (lower + upper) / 2)
        target = log_weight.where(found, target)
        found = found | ((target - log_weight).abs() <= tolerance)
        previous, log_weight = (log_weight, value), target
        if found.all():
            break
    return state, log_weight, found

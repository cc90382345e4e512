"""Fixed-point iteration over whole solves, and iterative reweighting as one instance of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_hbmap.core.results import History, Status
from torch_hbmap.core.tensors import compute_distance, compute_norm, safe_divide
from torch_hbmap.iteration.stopping import LAM_TOLERANCE_FACTOR
from torch_hbmap.problem.batch import Problem
from torch_hbmap.problem.construction import replace_prior
from torch_hbmap.problem.estimates import Regularisation, Solution, encode_status
from torch_hbmap.problem.protocols import Estimate, Solve, Update, resolve_regularisation

_MAX_SOLVE_COUNT = 100
# With tol=0 each solve runs `max_iter` iterations, and the outer loop uses this tolerance.
_DEFAULT_TOL = 1e-4

#: Maps the previous solution and the mask of finished samples to the next solution and its
#: relative change.
OuterStep = Callable[[Solution | None, Tensor], tuple[Solution, Tensor]]


def run_outer_loop(outer_step: OuterStep, initial_lam: Tensor, tol: float) -> Solution:
    """Repeat `outer_step` until the sum of its remaining changes is within the tolerance."""
    solution, change = None, torch.zeros_like(initial_lam)
    finished = torch.zeros_like(initial_lam, dtype=torch.bool)
    iterations, lams = [torch.zeros_like(finished, dtype=torch.int64)], [initial_lam.detach()]
    for _ in range(_MAX_SOLVE_COUNT):
        previous_change = change
        solution, change = outer_step(solution, finished)
        iterations.append(iterations[-1] + solution.iterations)
        lams.append(solution.lam.detach())
        # For geometric convergence, the remaining changes sum to change/(1 − ratio).
        ratio = (change / previous_change).nan_to_num(0.0).clamp(0.5, 0.95)
        finished = finished | (change / (1 - ratio) <= LAM_TOLERANCE_FACTOR * (tol or _DEFAULT_TOL))
        for failure in (Status.COLLAPSED, Status.DIVERGED):
            finished = finished | (solution.status == encode_status(failure))
        if finished.all():
            break
    assert solution is not None
    history = History(torch.stack(iterations), torch.stack(lams))
    return solution._replace(iterations=iterations[-1], history=history).mark_unconverged(finished)


def has_majoriser(problem: Problem) -> bool:
    """Return whether the prior is non-convex and defines `majorise`."""
    prior = problem.prior
    return not prior.convex and prior.majorise(problem.get_image(problem.start)) is not None


@dataclass(frozen=True)
class ReweightedSolve:
    """A `Solve` for a non-convex prior: alternates `Prior.majorise` with a convex solve.

    A cold start uses the majoriser at x = 0. Gradients pass through all the solves.
    """

    convex_solve: Solve

    @property
    def tol(self) -> float:
        return self.convex_solve.tol

    @property
    def max_iter(self) -> int:
        return self.convex_solve.max_iter

    def __call__(
        self,
        problem: Problem,
        lam: Tensor | Regularisation,
        *,
        update: Update | None = None,
        warm: Solution | None = None,
        skip: Tensor | None = None,
        tol: float | None = None,
        max_iter: Tensor | None = None,
    ) -> Solution:
        def reweight(previous: Solution | None, finished: Tensor) -> tuple[Solution, Tensor]:
            start = previous or warm
            x = torch.zeros_like(problem.start) if start is None else start.x
            next_lam = lam
            if update is not None and previous is not None:
                next_lam = update(previous.lam, Estimate(x, problem.prior.value(x), problem))
            majoriser = problem.prior.majorise(problem.get_image(x))
            assert majoriser is not None
            solution = self.convex_solve(
                replace_prior(problem, majoriser),
                next_lam,
                warm=start,
                skip=finished if skip is None else finished | skip,
                tol=tol,
                max_iter=max_iter,
            )
            with torch.no_grad():
                change = safe_divide(compute_distance(solution.x, x), compute_norm(solution.x))
            return solution, LAM_TOLERANCE_FACTOR * change

        initial_lam = resolve_regularisation(problem, lam).lam
        return run_outer_loop(reweight, initial_lam, self.tol if tol is None else tol)

    def defer_gradient(self) -> AbstractContextManager[object]:
        return torch.set_grad_enabled(torch.is_grad_enabled())

    def attach_gradient(
        self, problem: Problem, solution: Solution, lam: Tensor, update: Update | None
    ) -> Solution:
        return solution

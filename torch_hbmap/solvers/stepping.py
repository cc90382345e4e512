"""The recurrence of a solve: the solver's iterations, interleaved with updates of λ."""

from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor

from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, Solution
from torch_hbmap.problem.protocols import Estimate, Update, resolve_regularisation
from torch_hbmap.solvers.base import State, Step


class WarmStart(NamedTuple):
    """The driver's contents of `Solution.solver_state`."""

    horizon: Tensor  #: the largest iteration count of the solves so far
    step_sizes: Tensor
    state: State


class Iterate(NamedTuple):
    """Everything that the next iteration depends on, with one row for each sample."""

    x: Tensor
    regularisation: Regularisation
    step_sizes: Tensor
    state: State

    @classmethod
    def from_solution(cls, solution: Solution, regularisation: Regularisation) -> Self:
        """Return the iterate at which `solution` ended, with another `regularisation`."""
        _, step_sizes, state = WarmStart._make(solution.solver_state)
        return cls(solution.x, regularisation, step_sizes, state)


#: Runs a function that advances an iterate. A gradient mode may checkpoint it.
SegmentRunner = Callable[[Callable[[], Iterate]], Iterate]


def run_segment(
    problem: Problem, iterate: Iterate, step: Step, update: Update | None, iteration_count: int
) -> Iterate:
    """Run `iteration_count` iterations of `step`, and then one `update` of λ."""
    x, regularisation, step_sizes, state = iterate
    for _ in range(iteration_count):
        x, state = step(state)
    if update is not None:
        lam = update(regularisation.lam, Estimate(x, problem.prior.value(x), problem))
        regularisation = resolve_regularisation(problem, lam)
    return Iterate(x, regularisation, step_sizes, state)

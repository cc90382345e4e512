"""Denoising with a prior whose prox has a closed form."""

from torch import Tensor

from torch_hbmap.problem import Problem
from torch_hbmap.solvers.base import Solver, State, Step


class ClosedForm(Solver):
    """x = prox of w·h at Aᴴy, for a unitary A and a prior with an exact prox."""

    exact = True

    @staticmethod
    def can_solve(problem: Problem) -> bool:
        """Return whether `problem` has that form."""
        quadratic = problem.likelihood.quadratic and not problem.nonnegative
        return quadratic and problem.denoising and problem.prior.has_exact_prox(problem.start)

    def start(self, problem: Problem, x: Tensor) -> State:
        return (x,)

    def first_step_sizes(self, problem: Problem, weight: Tensor) -> Tensor:
        return problem.natural_step

    def step(self, problem: Problem, weight: Tensor, step_sizes: Tensor) -> Step:
        x = problem.prior.exact_prox(problem.operator.adjoint(problem.y), weight)
        return lambda state: (x, (x,))

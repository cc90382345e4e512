"""The unregularised solution."""

import torch

from torch_hbmap.core.results import History, Noise, Status
from torch_hbmap.iteration.conjugate_gradients import solve_least_squares
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Solution, encode_status
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.rules.base import SearchRule


class LeastSquares(SearchRule):
    """No prior: the minimum-norm minimiser of ‖y − Ax‖, by conjugate gradients. λ is zero."""

    needs_noise_estimate = False
    requirements = Requirement.QUADRATIC | Requirement.UNCONSTRAINED

    def search(self, problem: Problem, solve: Solve) -> Solution:
        operator = problem.operator
        x, iterations, converged = solve_least_squares(
            operator, operator.adjoint, problem.y, solve.tol**2, solve.max_iter
        )
        zero = torch.zeros_like(problem.sigma)
        status = torch.full_like(iterations, encode_status(Status.CONVERGED))
        noise = None if problem.sigma_known else Noise.white(zero)._replace(identified=zero > 0)
        history = History(iterations[None], zero[None])
        solution = Solution(x, zero, zero, iterations, status, history, (), noise)
        return solution.mark_unconverged(converged)

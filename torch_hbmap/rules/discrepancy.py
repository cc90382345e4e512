"""Morozov's discrepancy principle."""

from torch import Tensor

from torch_hbmap.core.tensors import (
    compute_norm,
)
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.initial_weight import compute_default_beta, compute_initial_log_weight
from torch_hbmap.risk.trials import TrialSolver
from torch_hbmap.rules.base import SearchRule


class Discrepancy(SearchRule):
    """Morozov's principle: the λ at which ‖y − Ax‖² = pσ²."""

    def search(self, problem: Problem, solve: Solve) -> Solution:
        trials = TrialSolver(problem, problem, solve)
        target = problem.measurement_count.sqrt() * problem.sigma
        negligible_value = 1e-3 * compute_default_beta(problem, problem.sigma)

        def compute_log_excess(
            state: SearchState, log_weight: Tensor, skip: Tensor
        ) -> tuple[SearchState, Tensor]:
            state, solution = trials.run_trial(state, log_weight, skip)
            norm = compute_norm(trials.compute_residuals(solution.x)[0])
            # If a constant image fits y within the noise, there is no root and the search stops.
            constant = (norm < target) & (problem.prior.value(solution.x) <= negligible_value)
            return state, (norm / target).log().where((target > 0) & ~constant, 0.0)

        log_weight = compute_initial_log_weight(problem)
        return trials.solve_at_root(compute_log_excess, SearchState(), log_weight, 0.01)

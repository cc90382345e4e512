"""Generalised cross-validation."""

from torch import Tensor

from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.divergence import DivergenceEstimator
from torch_hbmap.risk.minimisation import minimise_risk
from torch_hbmap.risk.noise_analysis import attach_noise_analysis
from torch_hbmap.rules.base import LOG_DIFFERENCE_STEP, SearchRule


class GCV(SearchRule):
    """Generalised cross-validation (Golub, Heath and Wahba 1979): the least RSS/(p − df)²."""

    def search(self, problem: Problem, solve: Solve) -> Solution:
        _, initial_log_weight, initial_state = minimise_risk(problem, solve)
        assert initial_log_weight is not None
        estimator = DivergenceEstimator(attach_noise_analysis(problem), solve)

        def compute_slope(
            state: SearchState, log_weight: Tensor, skip: Tensor
        ) -> tuple[SearchState, Tensor]:
            scores = []
            for offset in (LOG_DIFFERENCE_STEP, -LOG_DIFFERENCE_STEP):
                state, solution = estimator.trials.run_trial(state, log_weight + offset, skip)
                fit = estimator.compute_fit(solution.x)
                scores.append((fit.rss / fit.residual_dof.square()).log())
            difference = scores[0] - scores[1]
            return state, difference.where(difference.abs() > 1e-4, 0.0)

        return estimator.trials.solve_at_root(
            compute_slope, initial_state, initial_log_weight, 0.05
        )

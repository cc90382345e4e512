"""The λ chosen with knowledge of the ground truth."""

from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import (
    compute_norm,
)
from torch_hbmap.core.validation import check_values
from torch_hbmap.priors import LearnedPrior
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.initial_weight import compute_initial_log_weight
from torch_hbmap.risk.trials import TrialSolver
from torch_hbmap.rules.base import LOG_DIFFERENCE_STEP, SearchRule, get_suggested_log_weight


class Oracle(SearchRule):
    """The λ whose solution is nearest to the ground truth: an upper bound for every rule.

    Args:
        truth: Shaped like x.
    """

    accepts_learned_prior = True

    def __init__(self, truth: Tensor) -> None:
        super().__init__()
        check_values("truth", truth)
        self.truth = truth

    def search(self, problem: Problem, solve: Solve) -> Solution:
        shape = problem.get_image(problem.start).shape
        if self.truth.shape[1:] != shape[1:] or len(self.truth) not in (1, shape[0]):
            raise InputError(
                f"truth has shape {tuple(self.truth.shape)}, but x has {tuple(shape)}."
            )
        truth, trials = self.truth.to(problem.y.device), TrialSolver(problem, problem, solve)
        is_learned = isinstance(problem.prior, LearnedPrior)

        def compute_slope(
            state: SearchState, log_weight: Tensor, skip: Tensor
        ) -> tuple[SearchState, Tensor]:
            errors = []
            for offset in (LOG_DIFFERENCE_STEP, -LOG_DIFFERENCE_STEP):
                if is_learned:  # a warm start would stay at the previous stationary point
                    state = state._replace(solution=None)
                state, solution = trials.run_trial(state, log_weight + offset, skip)
                errors.append(compute_norm(problem.get_image(solution.x) - truth).log())
            difference = errors[0] - errors[1]
            return state, difference.where(difference.abs() > 2e-5, 0.0).to(log_weight.dtype)

        log_weight = (get_suggested_log_weight if is_learned else compute_initial_log_weight)(
            problem
        )
        return trials.solve_at_root(compute_slope, SearchState(), log_weight, 0.03)

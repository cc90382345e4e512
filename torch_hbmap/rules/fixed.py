"""A λ given by the caller."""

from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive, expand_to_batch
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.rules.base import Rule


class FixedLambda(Rule):
    """A given λ: one number, or one for each sample. A number or tensor as `rule` means this."""

    needs_noise_estimate = False

    def __init__(self, lam: float | Tensor) -> None:
        super().__init__()
        check_positive("A fixed λ (rule)", lam, zero=True)
        self.lam = lam

    def forward(self, problem: Problem, solve: Solve) -> Solution:
        if not problem.sigma_known:
            raise InputError(
                "sigma is needed with a fixed λ, but is None. With sigma=1.0, rule=w minimises "
                "½‖y − Ax‖² + w·h(x)."
            )
        check_positive("A fixed λ (rule)", self.lam, zero=True)  # an optimiser may have changed it
        return solve(problem, expand_to_batch("rule", self.lam, problem.y))

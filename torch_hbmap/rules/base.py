"""The rule interface, and the base class of rules that search."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.risk.gradient_barrier import block_gradient

#: Half the interval in log λ of a central difference.
LOG_DIFFERENCE_STEP = 0.15


class Rule(nn.Module, ABC):
    """Chooses λ, by calling `solve` several times or once with an update."""

    #: Whether λ has a gradient. If so, a solve that records one uses a tighter tolerance.
    differentiable = True
    #: Whether a missing σ is estimated before the rule runs. It is then `problem.sigma`.
    needs_noise_estimate = True
    #: What the rule requires of the model. `Reconstructor` checks it before solving.
    requirements = Requirement.NONE
    #: Whether a `LearnedPrior` is exempt from the requirements of convexity and homogeneity.
    accepts_learned_prior = False
    #: Whether the rule checks a given σ, and fits the data term to the noise, before it searches.
    adapts_to_noise = False

    @abstractmethod
    def forward(self, problem: Problem, solve: Solve) -> Solution:
        """Return the solution at the chosen λ."""


class SearchRule(Rule):
    """A rule that compares several solves, and therefore has no gradient."""

    differentiable = False
    requirements = Requirement.CONVEX | Requirement.HOMOGENEOUS

    def forward(self, problem: Problem, solve: Solve) -> Solution:
        with torch.no_grad():
            solution = self.search(problem.detach(), solve)
        cause = f"{type(self).__name__} chooses λ by a search"
        x, lam = (block_gradient(value, problem, cause) for value in (solution.x, solution.lam))
        return solution._replace(x=x, lam=lam, noise=solution.noise or problem.detach().noise)

    @abstractmethod
    def search(self, problem: Problem, solve: Solve) -> Solution:
        """Return the solution at the chosen λ, for a `problem` without a graph."""


def get_suggested_log_weight(problem: Problem) -> Tensor:
    """Return log λσ² from the prior's `choose_parameters`, or raise an error if it gave none."""
    if problem.noise_estimate is None or problem.noise_estimate.log_weight is None:
        raise InputError(
            f"λ cannot be chosen for {type(problem.prior).__name__}, which does not define "
            f"choose_parameters. Pass a fixed λ and sigma."
        )
    return problem.noise_estimate.log_weight

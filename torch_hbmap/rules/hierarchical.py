"""The hierarchical Bayesian estimators of Pereyra, Bioucas-Dias and Figueiredo (2015)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from torch_hbmap.core.batching import select_batch
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Status
from torch_hbmap.core.validation import check_choice, check_positive, expand_to_batch
from torch_hbmap.problem import Problem
from torch_hbmap.problem.collapse import detect_collapse
from torch_hbmap.problem.estimates import Regularisation, Solution, encode_status
from torch_hbmap.problem.outer_loop import run_outer_loop
from torch_hbmap.problem.protocols import Estimate, Solve
from torch_hbmap.problem.requirements import Requirement
from torch_hbmap.risk.initial_weight import compute_default_beta
from torch_hbmap.rules.base import Rule

# Small enough to start near the untrained rule, and large enough to have a gradient.
_INITIAL_RELATIVE_ALPHA = 0.2


class HierarchicalLambda(Rule):
    """λ under a Gamma(α, β) hyper-prior, for a prior h of degree k on n real unknowns:

        joint:     λ = (n/k + α − 1) / (h(x) + β)
        marginal:  λ = (n/k + α) / (h(x) + β)

    Args:
        alpha: The shape α.
        beta: The rate β, in the units of h. With `alpha=1, beta=1` this is exactly the paper, and λ
            can diverge when the noise is strong. None takes a value on the scale of the noise,
            which bounds λ and is independent of units.
        estimator: "joint" maximises over x and λ together; "marginal" integrates λ out.
        scheme: "inline" updates λ inside one solve. "nested" is the paper's: a full solve for each
            update. Both reach the same λ.
        learn: Add trainable, positive parts to α and β: `relative_alpha`·n/k, and `relative_beta`
            times the default β. Being relative, they transfer to other sizes and units.
    """

    requirements = Requirement.CONVEX | Requirement.HOMOGENEOUS

    def __init__(
        self,
        alpha: float | Tensor = 1.0,
        beta: float | Tensor | None = None,
        estimator: Literal["joint", "marginal"] = "joint",
        scheme: Literal["inline", "nested"] = "inline",
        learn: bool = False,
    ) -> None:
        super().__init__()
        check_positive("alpha", alpha)
        if beta is not None:
            check_positive("beta", beta)
        check_choice("estimator", estimator, ("joint", "marginal"))
        check_choice("scheme", scheme, ("inline", "nested"))
        self.alpha, self.beta, self.estimator, self.scheme = alpha, beta, estimator, scheme
        self.learn = learn
        if learn:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(_INITIAL_RELATIVE_ALPHA)))
            self.log_beta = nn.Parameter(torch.tensor(0.0))

    @property
    def relative_alpha(self) -> Tensor:
        """The learned part of α, divided by n/k."""
        return self.log_alpha.exp()

    @property
    def relative_beta(self) -> Tensor:
        """The learned β divided by the default. It grows with α to preserve the bound on λ."""
        return self.log_beta.exp() * (1 + self.relative_alpha)

    def forward(self, problem: Problem, solve: Solve) -> Solution:
        alpha, beta = self.compute_hyperprior(problem)
        shape = problem.unknown_count / problem.degree + alpha - int(self.estimator == "joint")
        if (shape <= 0).any():
            raise InputError(
                f"alpha is {alpha.min().item():g}, but the joint estimator needs n/k + α > 1."
            )

        def update_lam(lam: Tensor, estimate: Estimate) -> Tensor:
            sample_shape, rate = select_batch((shape, beta), estimate.problem.sample_indices)
            return sample_shape / (estimate.value + rate)

        initial_lam = shape / (problem.start_value + beta)
        if self.scheme == "inline":
            return solve(problem, initial_lam, update=update_lam)

        def solve_and_update(
            previous: Solution | None, finished: Tensor
        ) -> tuple[Solution, Tensor]:
            """One iteration of the paper's scheme (7) or (11)."""
            lam = initial_lam if previous is None else previous.lam
            solution = solve(problem, lam, warm=previous, skip=finished)
            next_lam = update_lam(
                lam, Estimate(solution.x, problem.prior.value(solution.x), problem)
            )
            collapsed = detect_collapse(problem, solution.x)
            solution = solution._replace(
                **Regularisation.from_lam(next_lam, problem.sigma)._asdict(),
                status=solution.status.masked_fill(collapsed, encode_status(Status.COLLAPSED)),
            )
            return solution, (next_lam / lam).detach().log().abs()

        with solve.defer_gradient():
            solution = run_outer_loop(solve_and_update, initial_lam, solve.tol)
        return solve.attach_gradient(problem, solution, initial_lam, update_lam)

    def compute_hyperprior(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return α and β of each sample, including the learned parts and the default β."""
        # An optimiser may have changed the tensors since construction.
        check_positive("alpha", self.alpha)
        alpha, beta = expand_to_batch("alpha", self.alpha, problem.y), None
        if self.beta is not None:
            check_positive("beta", self.beta)
            beta = expand_to_batch("beta", self.beta, problem.y)
        if not self.learn:
            return alpha, compute_default_beta(problem, problem.sigma) if beta is None else beta
        alpha = alpha + self.relative_alpha * (problem.unknown_count / problem.degree)
        learned_beta = self.relative_beta * compute_default_beta(problem, problem.sigma)
        return alpha, learned_beta if beta is None else learned_beta + beta

    def extra_repr(self) -> str:
        return (
            f"alpha={self.alpha}, beta={self.beta}, "
            f"estimator={self.estimator!r}, scheme={self.scheme!r}, learn={self.learn}"
        )

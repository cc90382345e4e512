"""The default rule: the λ that minimises an estimate of the risk."""

from torch_hbmap.priors import Denoiser, SmoothPrior
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.adaptation import create_variants
from torch_hbmap.risk.denoiser_strength import solve_at_best_strength
from torch_hbmap.risk.minimisation import minimise_risk
from torch_hbmap.risk.trials import solve_final
from torch_hbmap.rules.base import SearchRule, get_suggested_log_weight


class AutoLambda(SearchRule):
    """The λ that best predicts the noiseless measurements. σ is optional and may be inexact.

    The risk changes with λ by ΔRSS + 2σ²·Δdf (Stein 1981), and solves on perturbed copies of y
    give df. With no σ, or one that the data contradict, the probes and the data term follow the
    model from `estimate_noise`. Where y resembles an image, a small network corrects that estimate
    for errors in A and in the noise model.

    For a `SmoothPrior`, that search runs with total variation, and the prior derives λ and its
    scale from the result. Gradients treat both as constants. For a `Denoiser`, a search over
    single denoisings then refines that λ, and there is no gradient.
    """

    accepts_learned_prior = adapts_to_noise = True

    def forward(self, problem: Problem, solve: Solve) -> Solution:
        if not isinstance(problem.prior, SmoothPrior):
            return super().forward(problem, solve)
        weight = get_suggested_log_weight(problem).exp()
        return solve(problem, Regularisation.from_weight(weight, problem.sigma.detach()))

    def search(self, problem: Problem, solve: Solve) -> Solution:
        if isinstance(problem.prior, Denoiser):
            return solve_at_best_strength(problem, solve, get_suggested_log_weight(problem))
        merged = None
        for variant, members in create_variants(problem, solve):
            noise, log_weight, state = minimise_risk(variant, solve, ~members)
            assert log_weight is not None
            solution = solve_final(variant, solve, state, log_weight, noise, ~members)
            merged = solution if merged is None else solution.merge_results(members, merged)
        assert merged is not None
        return merged

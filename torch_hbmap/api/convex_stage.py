"""The total-variation reconstruction that precedes the rule where the prior allows no search.

It gives σ, and to a learned prior also its start, its scale and its default weight.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_hbmap.core.results import Noise
from torch_hbmap.core.tensors import compute_norm, draw_batch_noise, safe_divide
from torch_hbmap.likelihoods import Gaussian
from torch_hbmap.priors import Denoiser, LearnedPrior, Prior, SmoothPrior, TotalVariation
from torch_hbmap.priors.smooth import ConvexSummary
from torch_hbmap.problem import Problem
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.estimates import NoiseEstimate, Solution
from torch_hbmap.risk.adaptation import transfer_data_term
from torch_hbmap.risk.gradient_barrier import block_gradient
from torch_hbmap.risk.noise_analysis import attach_noise_analysis
from torch_hbmap.risk.sigma_check import discard_sigma
from torch_hbmap.rules import AutoLambda, Rule
from torch_hbmap.solvers import PrimalDual
from torch_hbmap.solvers.driver import Driver

# The result is only a starting point, so the caller's limits do not apply to it.
_DRIVER = Driver(PrimalDual(), tol=5e-3, max_iter=2000)


def run_convex_stage(problem: Problem, prior: Prior, rule: Rule) -> tuple[Problem, Tensor]:
    """Return the problem on which `rule` runs with `prior`, and the stage's iteration counts.

    For a `LearnedPrior`, `problem` has total variation. Otherwise it has `prior`, and no σ.
    """
    with torch.no_grad():
        convex = attach_noise_analysis(_create_convex_problem(problem, rule))
        solution = AutoLambda().search(convex, _DRIVER)
    noise, log_weight = solution.noise or convex.noise, None
    if isinstance(prior, LearnedPrior):
        # A denoiser has no weighted form, so it receives completed measurements instead.
        completion = solution.x if isinstance(prior, Denoiser) else None
        problem = transfer_data_term(problem, convex, completion)
        problem, log_weight = _set_learned_prior(problem, prior, solution, noise)
    else:
        sigma = block_gradient(noise.sigma, problem, "With sigma=None, σ comes from a search")
        noise = noise._replace(sigma=sigma)
    sigma = noise.sigma
    if problem.sigma_known and not convex.sigma_known:
        noise, sigma = Noise.white(problem.sigma), problem.sigma
    elif problem.sigma_known:  # a σ that the search has not revised keeps its gradient
        sigma = problem.sigma.where(problem.sigma == sigma, sigma)
    problem = replace(problem, sigma=sigma, noise_estimate=NoiseEstimate(noise, log_weight))
    return problem, solution.iterations


def _create_convex_problem(problem: Problem, rule: Rule) -> Problem:
    adapts = problem.adaptive_data_term and rule.adapts_to_noise
    convex = replace(problem.detach(), adaptive_data_term=adapts)
    if not isinstance(problem.prior, TotalVariation):
        # `problem.y` and the operator are standardised already.
        operator, prior = problem.factorisation.source, TotalVariation()
        return build_problem(convex.y, operator, None, prior, Gaussian(), problem.nonnegative)
    # With a fixed λ, σ need not be the noise level: only λσ² matters.
    if not rule.needs_noise_estimate and problem.likelihood.quadratic:
        return discard_sigma(convex)
    return convex


def _set_learned_prior(
    problem: Problem, prior: LearnedPrior, solution: Solution, noise: Noise
) -> tuple[Problem, Tensor | None]:
    """Return `problem` with `prior` and its start, and log λσ² if the prior has a default."""
    with torch.no_grad():
        summary = _summarise_solution(problem, solution.x, solution.weight, noise)
        parameters = prior.choose_parameters(summary)
    problem = replace(problem, prior=prior.prepare(solution.x), start=solution.x)
    if parameters is None:
        assert isinstance(prior, SmoothPrior)
        return replace(problem, prior_scale=torch.full_like(noise.sigma, prior.scale or 1.0)), None
    scale, weight = parameters
    step = None
    if isinstance(prior, Denoiser):
        step = torch.ones_like(scale) if problem.is_plain_denoising else scale.square() / weight
    return replace(problem, prior_scale=scale, data_step=step), weight.log()


def _summarise_solution(problem: Problem, x: Tensor, weight: Tensor, noise: Noise) -> ConvexSummary:
    probe = draw_batch_noise(x)
    response = problem.operator(probe)
    moments = (
        safe_divide(compute_norm(values), compute_norm(probe)).square()
        for values in (response, problem.operator.adjoint(response))
    )
    return ConvexSummary(x, weight, noise.sigma, next(moments), next(moments), noise.is_white)

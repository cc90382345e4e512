"""The search for the weight of a `Denoiser`, which starts at the prior's default."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples, compute_distance, draw_batch_noise
from torch_hbmap.priors import Denoiser
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, SearchState, Solution
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.divergence import DivergenceEstimator

# The distance in log w between trials. The denoiser's noise level changes by half of it.
_LOG_STEP = 0.5
_MAX_SHIFT_COUNT = 10

#: Maps an offset of log w from its default to the risk of each sample.
_Risk = Callable[[Tensor], Tensor]


def solve_at_best_strength(problem: Problem, solve: Solve, default: Tensor) -> Solution:
    """Search for log w from its `default`, and solve. Each trial is one denoising, not a solve.

    In denoising with white noise, it minimises Stein's unbiased risk estimate. Otherwise the
    default describes the operator, and the search only corrects the denoiser's scale of σ.
    """
    offset = torch.zeros_like(default)
    uses_stein = problem.noise.is_white & problem.is_plain_denoising
    if uses_stein.any():
        offset = _find_minimum(_create_stein_risk(problem, solve, default), uses_stein, offset)
    if not uses_stein.all():
        offset = _find_minimum(_create_simulated_risk(problem), ~uses_stein, offset)
    weight = (default + offset).exp()
    if problem.denoising:  # without noise, x equals y
        weight = weight.where(problem.sigma > 0, 0.0)
    return solve(problem, Regularisation.from_weight(weight, problem.sigma))


def _create_stein_risk(problem: Problem, solve: Solve, default: Tensor) -> _Risk:
    estimator = DivergenceEstimator(replace(problem, sigma_known=True), solve)
    # The start defines the denoiser's range of values, which the perturbed copies must share.
    stacked = estimator.trials.stacked
    stacked = replace(stacked, start=torch.cat([problem.start] * stacked.copy_count))
    trials = replace(estimator.trials, stacked=stacked)

    def estimate_risk(offset: Tensor) -> Tensor:
        fit = estimator.compute_fit(trials.run_trial(SearchState(), default + offset)[1].x)
        return fit.image_rss - 2 * problem.sigma.square() * fit.image_dof

    return estimate_risk


def _create_simulated_risk(problem: Problem) -> _Risk:
    """Return the error in denoising the start, after noise of the default level is added to it."""
    prior, start, sigma = problem.prior, problem.start, problem.prior_scale
    assert isinstance(prior, Denoiser)
    assert sigma is not None
    noisy = start + broadcast_samples(sigma, start) * draw_batch_noise(start)

    def compute_risk(offset: Tensor) -> Tensor:
        denoise = prior.create_denoising_map(start, sigma * (offset / 2).exp())
        return compute_distance(denoise(noisy), start).square()

    return compute_risk


def _find_minimum(compute_risk: _Risk, active: Tensor, offset: Tensor) -> Tensor:
    """Shift three equidistant trials until the middle one is the least, and return their vertex."""
    lower, middle, upper = (compute_risk(offset + k * _LOG_STEP) for k in (-1, 0, 1))
    for _ in range(_MAX_SHIFT_COUNT):
        moves_down = active & (lower < middle) & (lower <= upper)
        moves_up = active & (upper < middle) & ~moves_down
        if not (moves_down | moves_up).any():
            break
        shift = _LOG_STEP * (moves_up.to(offset) - moves_down.to(offset))
        offset = offset + shift
        risk = compute_risk(offset + shift)
        lower, middle, upper = (
            risk.where(moves_down, middle.where(moves_up, lower)),
            lower.where(moves_down, upper.where(moves_up, middle)),
            middle.where(moves_down, risk.where(moves_up, upper)),
        )
    curvature = lower + upper - 2 * middle
    vertex = ((lower - upper) / (2 * curvature)).clamp(-1, 1)
    return offset + _LOG_STEP * vertex.where(active & (curvature > 0), 0)

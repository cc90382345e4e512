"""A search for the weight that minimises an estimate of the risk, which also yields σ."""

import torch
from torch import Tensor

from torch_hbmap.core.batching import merge_batches
from torch_hbmap.core.results import Noise
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import NoiseEstimate
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.correction import WeightCorrection
from torch_hbmap.risk.divergence import Fit
from torch_hbmap.risk.noise_analysis import attach_noise_analysis
from torch_hbmap.risk.path import MAX_LOG_STEP, MIN_LOG_STEP, Trial, WeightPath

_MAX_TRIAL_COUNT = 10
# x counts as constant below this many degrees of freedom per channel.
_MIN_DOF_PER_CHANNEL = 2
# A penalty on the slope per unit of log w below the initial estimate. It stops the variance of the
# probes from driving the search where the risk is flat.
_DRIFT_PENALTY = 0.02
# A weight that the correction predicts within this distance in log w needs no further trial.
_TRUSTED_DISTANCE = 0.5
# The residual determines σ if (p − df)/p is at least this. Below it, it is mostly signal.
_MIN_IDENTIFIABLE_DOF = 0.5


def minimise_risk(problem: Problem, solve: Solve, skip: Tensor | None = None) -> NoiseEstimate:
    """Step in log w with short warm-started solves until the slope of the risk changes sign.

    The slope is Stein's estimate, or else the distance from the best weight that `WeightCorrection`
    predicts. If the noise stage has already searched `problem`, its result is returned.
    """
    if problem.noise_estimate and problem.noise_estimate.log_weight is not None:
        return problem.noise_estimate
    problem = attach_noise_analysis(problem)
    skip = torch.zeros_like(problem.sigma, dtype=torch.bool) if skip is None else skip
    path = WeightPath(problem, solve, skip)
    correction, current, step = WeightCorrection(path), path.pilot, path.first_step
    best, best_fit = current.log_weight, current.fit
    initial = current.log_weight + path.log_correction
    finished, previous = skip | ((problem.sigma == 0) & problem.sigma_known), None
    for _ in range(_MAX_TRIAL_COUNT):
        if finished.all():
            break
        trial, midpoint = path.run_trial(current, step, finished), current.log_weight + step / 2
        slope = path.compute_risk_slope(current.fit, trial.fit)
        slope = slope - _DRIFT_PENALTY * (initial - midpoint).relu()
        slope = correction.correct_slope(slope, current, trial)
        root, is_found = midpoint - slope, correction.applies & (slope.abs() < _TRUSTED_DISTANCE)
        if previous is None:
            # If the first step increased the risk, the search reverses from the pilot solution.
            is_accepted = (slope > 0) | is_found
            root = root.where(correction.applies, midpoint)
        else:
            previous_midpoint, previous_slope = previous
            is_accepted, is_bracketed = ~finished, slope * step >= 0
            curvature = ((slope - previous_slope) / (midpoint - previous_midpoint)).clamp_min(1e-3)
            limits = torch.stack([previous_midpoint, current.log_weight + 3 * step]).aminmax(dim=0)
            secant_root = (midpoint - slope / curvature).clamp(*limits)
            root = root.where(correction.applies & ~is_bracketed, secant_root)
            is_found = is_found | is_bracketed
        # Once x is nearly constant, a larger λ changes only the solver's error.
        dof = path.estimator.total_dof - trial.fit.residual_dof
        is_constant = (step > 0) & (dof < _MIN_DOF_PER_CHANNEL * problem.start.shape[1])
        root = root.where(~is_constant, root.minimum(trial.log_weight))
        nearest_fit = merge_batches((root - midpoint) * step > 0, trial.fit, current.fit)
        best, best_fit = merge_batches(finished, (best, best_fit), (root, nearest_fit))
        current = _merge_trials(is_accepted, trial, current)
        finished, previous = finished | is_found | is_constant, (midpoint, slope)
        direction = torch.where(slope > 0, -1.0, 1.0)
        distance = 2 * (root - current.log_weight) * direction
        step = direction * distance.clamp(MIN_LOG_STEP, MAX_LOG_STEP)
    state = path.state._replace(solution=current.solution)
    return NoiseEstimate(_summarise_noise(path, best_fit), best, state)


def _merge_trials(mask: Tensor, trial: Trial, other: Trial) -> Trial:
    if mask.all():
        return trial
    copies = mask.repeat(len(trial.solution.x) // len(mask))
    log_weight, fit = merge_batches(
        mask, (trial.log_weight, trial.fit), (other.log_weight, other.fit)
    )
    return Trial(log_weight, trial.solution.merge(copies, other.solution), fit)


def _summarise_noise(path: WeightPath, fit: Fit) -> Noise:
    """Return the noise that a fit near the best λ implies."""
    problem = path.problem
    if problem.sigma_known:
        return Noise.white(problem.sigma)
    sigma = path.estimate_sigma(fit)
    identified = fit.residual_dof >= _MIN_IDENTIFIABLE_DOF * path.estimator.total_dof
    if problem.noise_analysis is None:
        return Noise.white(sigma)._replace(identified=identified)
    noise = problem.noise_analysis.model.summarise()
    return noise._replace(sigma=sigma, identified=identified | problem.denoising)

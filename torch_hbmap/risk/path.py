"""Inexact solves along a path of weights, and the slope of the estimated risk between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, SearchState, Solution
from torch_hbmap.problem.protocols import Estimate, Solve
from torch_hbmap.risk.divergence import DivergenceEstimator, Fit
from torch_hbmap.risk.initial_weight import HierarchicalWeight

#: The range of one step in log w.
MIN_LOG_STEP, MAX_LOG_STEP = 0.5, 1.2
# The risk converges long before x does, so the pilot and trial solves are inexact.
_PILOT_TOL, _PILOT_MAX_ITER = 2e-2, 80
_TRIAL_TOL = 5e-3
# A trial runs this fraction of the pilot's iterations, and at least this many times the width
# of a region with one degree of freedom. Regions of 1-D signals converge more slowly.
_TRIAL_FRACTION, _MIN_TRIAL_ITERATIONS = 0.4, 8
# The range of the estimated σ relative to a given one. It is asymmetric because underestimating λ
# costs more PSNR than overestimating it.
_SIGMA_RANGE = (0.87, 4 / 3)


class Trial(NamedTuple):
    """One point of the path."""

    log_weight: Tensor
    solution: Solution  #: of the batch, followed by its perturbed copies
    fit: Fit


class WeightPath:
    """Runs the pilot solve on construction, and then each trial from the preceding solution."""

    def __init__(self, problem: Problem, solve: Solve, skip: Tensor) -> None:
        self.problem, self.estimator = problem, DivergenceEstimator(problem, solve)
        hierarchical = HierarchicalWeight.create(problem)
        #: The expected log of the best weight over that of the pilot.
        self.log_correction = hierarchical.correction.log()
        self.first_step = self.log_correction.clamp_max(-MIN_LOG_STEP)
        self.state, solution = self._run_pilot(hierarchical, skip)
        count = len(problem.y)
        fit = self.estimator.compute_fit(solution.x)
        self.pilot = Trial(solution.weight[:count].log(), solution, fit)

    def run_trial(self, start: Trial, step: Tensor, skip: Tensor) -> Trial:
        """Continue from `start`, at a log weight that is larger by `step`."""
        # With a small df, x has large constant regions, which converge slowly.
        dof_fraction = (1 - start.fit.residual_dof / self.estimator.total_dof).clamp_min(0.01)
        axis_count = sum(size > 1 for size in self.problem.start.shape[2:])
        minimum = _MIN_TRIAL_ITERATIONS * dof_fraction ** (-0.5 if axis_count > 1 else -1.5)
        max_iter = minimum.maximum(_TRIAL_FRACTION * self.pilot.solution.iterations[: len(step)])
        log_weight, state = start.log_weight + step, self.state._replace(solution=start.solution)
        self.state, solution = self.estimator.trials.run_trial(
            state, log_weight, skip, tol=_TRIAL_TOL, max_iter=max_iter.long()
        )
        return Trial(log_weight, solution, self.estimator.compute_fit(solution.x))

    def compute_risk_slope(self, first: Fit, second: Fit) -> Tensor:
        """Return log(ΔRSS/(−2σ²·Δdf)) between two fits, which is positive if λ is too large."""
        variance = self.estimate_sigma(first) * self.estimate_sigma(second)
        # The risk is taken after the inverse of A, so amplified noise is included.
        gain = 2 * variance * (second.image_dof - first.image_dof)
        ratio = (second.image_rss - first.image_rss) / gain
        # A non-positive ratio means that df has stopped falling, so λ is too large.
        return ratio.where(ratio > 0, 20.0).clamp(0.05, 20).log()

    def estimate_sigma(self, fit: Fit) -> Tensor:
        """Return √(RSS/(p − df)), limited by a given σ. For denoising, return the σ found in y."""
        problem, sigma = self.problem, (fit.rss / fit.residual_dof).sqrt()
        if problem.sigma_known:
            low, high = _SIGMA_RANGE if problem.likelihood.quadratic else (1, 1)
            return sigma.clamp(low * problem.sigma, high * problem.sigma)
        if not problem.denoising:
            return sigma
        # In denoising, RSS/(p − df) tends to zero with λ. If y is too small for the noise model, it
        # still reduces the variance of the wavelet estimate.
        initial = self.estimator.initial_sigma
        return initial if problem.noise_analysis else initial.sqrt() * sigma.sqrt()

    def _run_pilot(
        self, hierarchical: HierarchicalWeight, skip: Tensor
    ) -> tuple[SearchState, Solution]:
        """Run an inexact solve in which the weight follows h(x) and, without σ, the residual."""
        problem, estimator = self.problem, self.estimator

        def update_weight(lam: Tensor, estimate: Estimate) -> Regularisation:
            stacked = estimate.problem
            count = len(lam) // stacked.copy_count
            sigma = stacked.sigma[:count]
            if not (problem.sigma_known or (problem.denoising and problem.noise_analysis)):
                sigma = estimator.estimate_prediction_error(estimate)
            indices = stacked.sample_indices[:count]
            weight = hierarchical.compute_weight(estimate.value[:count], sigma, indices)
            return Regularisation.from_weight(weight.repeat(stacked.copy_count), stacked.sigma)

        indices = problem.sample_indices
        weight = hierarchical.compute_weight(problem.start_value, estimator.initial_sigma, indices)
        limits = torch.full_like(indices, _PILOT_MAX_ITER)
        return estimator.trials.run_trial(
            SearchState(), weight.log(), skip, update=update_weight, tol=_PILOT_TOL, max_iter=limits
        )

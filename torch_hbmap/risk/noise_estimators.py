"""The implementations of `NoiseEstimator`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_hbmap.core.results import Noise
from torch_hbmap.core.tensors import safe_divide
from torch_hbmap.noise import estimate_sigma
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import NoiseEstimate
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.gradient_barrier import block_gradient
from torch_hbmap.risk.minimisation import minimise_risk
from torch_hbmap.risk.noise_analysis import attach_noise_analysis


class ResidualNoiseEstimator:
    """σ² = RSS/(p − df) at the weight of minimum risk, for any operator. It has no gradient."""

    def __call__(self, problem: Problem, solve: Solve) -> NoiseEstimate:
        with torch.no_grad():
            estimate = minimise_risk(problem.detach(), solve)
        cause = "With sigma=None, σ comes from a search"
        sigma = block_gradient(estimate.noise.sigma, problem, cause)
        return estimate._replace(noise=estimate.noise._replace(sigma=sigma))


@dataclass(frozen=True)
class WaveletNoiseEstimator:
    """σ from the median of the finest wavelet details, for denoising. It has a gradient.

    Where the noise is not white, σ is scaled to that of the noise model by a constant factor.
    """

    weights: Tensor | None = None  #: the positive weights of the Gaussian likelihood

    def __call__(self, problem: Problem, solve: Solve) -> NoiseEstimate:
        y = problem.y
        if self.weights is not None:  # `problem.y` is whitened
            y = y / self.weights.to(y.device, y.real.dtype).sqrt()
        sigma, analysis = estimate_sigma(y, self.weights), None
        if self.weights is None:
            analysis = attach_noise_analysis(problem).noise_analysis
        if analysis is None:
            return NoiseEstimate(Noise.white(sigma))
        noise = analysis.model.summarise()
        scaled = noise.sigma * safe_divide(sigma, sigma.detach(), 1.0)
        return NoiseEstimate(noise._replace(sigma=sigma.where(noise.is_white, scaled)))

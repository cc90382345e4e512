"""Detects a given σ that the data contradict, as when it is in other units than y."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from torch_hbmap.core.results import NoiseWarning
from torch_hbmap.core.tensors import list_samples
from torch_hbmap.noise import estimate_noise, estimate_sigma
from torch_hbmap.noise.planes import PlaneLayout
from torch_hbmap.problem import Problem
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.minimisation import minimise_risk
from torch_hbmap.risk.noise_analysis import find_complete_measurements, find_image_measurements

# A given σ is rejected if the estimate is outside this range of multiples of it.
_MIN_RATIO, _MAX_RATIO = 1 / 3, 1.5
# If y is no image, checking σ costs a search. That is done only below this fraction of the root
# mean square of y, where a σ for the range 0-1 lies if y has the range 0-255.
_SUSPECT_FRACTION = 3e-3


def discard_sigma(problem: Problem) -> Problem:
    """Return `problem` as it is without a given σ."""
    return replace(problem, sigma=torch.ones_like(problem.sigma), sigma_known=False)


def find_contradicted_sigmas(problem: Problem, solve: Solve) -> Tensor:
    """Return the mask of the samples whose data contradict the given σ, and warn of them."""
    sigma, rms = problem.sigma, problem.measurement_rms
    if not problem.likelihood.quadratic or PlaneLayout.create(problem.y) is None:
        return torch.zeros_like(sigma, dtype=torch.bool)
    low, high = _MIN_RATIO * sigma, _MAX_RATIO * sigma
    contradicted = low > rms  # the noise is part of y, whatever the operator
    # The wavelet estimate is fast, and clears most samples.
    rough, is_tiny = estimate_sigma(problem.y), (sigma > 0) & (sigma < _SUSPECT_FRACTION * rms)
    is_suspect = (sigma > 0) & ((rough < low) | (rough > high))
    is_image = find_complete_measurements(problem) & (is_suspect | is_tiny)
    if is_image.any():
        is_image &= find_image_measurements(problem)
    if (is_suspect := is_suspect & is_image).any():
        estimate = estimate_noise(problem.y).sigma
        is_large = (estimate > 0) & (estimate.maximum(rough) < low)
        contradicted |= is_suspect & (is_large | (estimate.minimum(rough) > high))
    if (is_suspect := is_tiny & ~is_image).any():
        noise = minimise_risk(discard_sigma(problem), solve, ~is_suspect).noise
        contradicted |= is_suspect & noise.identified & (_MIN_RATIO * noise.sigma > high)
    if indices := list_samples(contradicted):
        values = ", ".join(f"{value:.3g}" for value in sigma[contradicted].tolist())
        warnings.warn(
            f"The data of sample(s) {indices} contradict sigma={values}, so the noise is "
            f"estimated; see result.sigma. sigma is expected in the units of y.",
            NoiseWarning,
            stacklevel=1,
        )
    return contradicted

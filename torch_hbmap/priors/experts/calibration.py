"""The default scale s and weight w = λσ² of the field of experts.

s follows the error of the total-variation solution, which has a part from the noise and a part from
the directions that A does not measure. w/s is the size of gradient at which the prior's pull
saturates, so it follows the weight of total variation. Neither depends on the units of x or y.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import get_spatial_axes, safe_divide
from torch_hbmap.priors.smooth import ConvexSummary

# Bounds w/s in denoising, relative to the weight of total variation.
_MAX_THRESHOLD_RATIO = 1.8


class Features(NamedTuple):
    """The inputs of the default parameters, with one row for each sample."""

    weight: Tensor  #: that of total variation, for one real plane
    sigma: Tensor
    contrast: Tensor  #: the mean length of the gradient of its solution, for one real plane
    mean_eigenvalue: Tensor  #: of AᴴA
    coverage: Tensor  #: the effective fraction of directions that A measures
    is_white_denoising: Tensor
    layout: Tensor  #: `(B, 4)`: is RGB, log of the planes that share λ, is 1-D, is 3-D


class Calibration(NamedTuple):
    """Coefficients of logarithms, as fitted by scripts/calibrate_experts.py."""

    noise_scale: tuple[float, ...] | Tensor
    null_space_scale: tuple[float, ...] | Tensor
    threshold: tuple[float, ...] | Tensor
    denoising_scale: tuple[float, ...] | Tensor
    denoising_threshold: tuple[float, ...] | Tensor


CALIBRATION = Calibration(
    noise_scale=(0.93, 0.51, -0.49, -0.08, 0.12, 0.0, 0.0),
    null_space_scale=(0.04, -0.29, 0.11, 0.47, 0.1, 0.0, 0.0),
    threshold=(0.21, -0.28, 0.01, -0.16, 0.06, 0.65, 0.0, 0.0),
    denoising_scale=(-0.06, -0.2, 0.5, -0.36),
    denoising_threshold=(0.14, 0.47, 0.58, 0.07),
)


def extract_features(summary: ConvexSummary, is_rgb: bool) -> Features:
    """Reduce the total-variation solution to the statistics that the parameters depend on."""
    x = summary.x
    plane_count = x.shape[1] * (2 if x.is_complex() else 1)
    squared_length = torch.zeros_like(x.real[:, 0])
    for axis in get_spatial_axes(x):
        difference = x.diff(dim=axis, append=x.narrow(axis, -1, 1))
        squared_length += difference.abs().square().sum(1) / plane_count
    # A constant solution has only its rounding error, and a zero solution has no units at all.
    magnitude = x.abs().flatten(1).amax(1)
    min_contrast = (1e-5 * magnitude).where(magnitude > 0, 1.0)
    contrast = squared_length.sqrt().flatten(1).mean(1).maximum(min_contrast)

    ones = torch.ones_like(contrast)
    mean_eigenvalue = summary.mean_eigenvalue.where(summary.mean_eigenvalue > 0, 1.0)
    coverage = safe_divide(mean_eigenvalue.square(), summary.mean_squared_eigenvalue, 1.0)
    log_planes = (ones * (1 if is_rgb else plane_count)).log()
    dimension = sum(size > 1 for size in x.shape[2:])
    layout = [ones * is_rgb, log_planes, ones * (dimension < 2), ones * (dimension > 2)]
    return Features(
        weight=summary.weight / plane_count**0.5,
        sigma=summary.sigma,
        contrast=contrast,
        mean_eigenvalue=mean_eigenvalue,
        coverage=coverage.clamp(1e-3, 1),
        is_white_denoising=summary.is_white & (coverage > 0.99),
        layout=torch.stack(layout, 1),
    )


def compute_scale_and_threshold(
    features: Features, calibration: Calibration = CALIBRATION
) -> tuple[Tensor, Tensor]:
    """Return s and w/s for each sample."""
    weight, sigma, contrast, mean_eigenvalue, coverage, is_white_denoising, layout = features

    def evaluate(coefficients: tuple[float, ...] | Tensor, *terms: Tensor) -> Tensor:
        pairs = zip(coefficients, (*terms, *layout.unbind(1)), strict=True)
        return torch.stack([coefficient * term for coefficient, term in pairs]).sum(0).exp()

    smoothing = weight / mean_eigenvalue
    log_ratio = (smoothing / contrast).clamp(0.01, 10).log()
    terms = torch.ones_like(weight), coverage.log(), log_ratio
    scale = torch.hypot(
        smoothing * evaluate(calibration.noise_scale, *terms),
        contrast * (1.001 - coverage).sqrt() * evaluate(calibration.null_space_scale, *terms),
    )
    threshold = weight * evaluate(calibration.threshold, *terms, 1 - coverage)

    # In denoising, training fixed s = σ and λ = 1 for grey images. Where the noise is weaker than
    # the image's detail, that smooths too much, so s rises and the threshold follows `weight`.
    gain = mean_eigenvalue.sqrt()
    noise_level = (sigma / gain).maximum(1e-3 * contrast)
    denoising_scale = (noise_level * noise_level.maximum(contrast)).sqrt()
    denoising_scale = denoising_scale * evaluate(calibration.denoising_scale)
    denoising_threshold = (sigma * gain).minimum(_MAX_THRESHOLD_RATIO * weight)
    denoising_threshold = denoising_threshold * evaluate(calibration.denoising_threshold)
    return (
        denoising_scale.where(is_white_denoising, scale),
        denoising_threshold.where(is_white_denoising, threshold),
    )

"""A fast and differentiable estimator of the standard deviation σ of white noise."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import view_as_real
from torch_hbmap.noise.filters import SQUARED_TAPS, compute_finest_details

_HALF_NORMAL_MEDIAN = 0.6744897501960817


def estimate_sigma(y: Tensor, weights: Tensor | None = None) -> Tensor:
    """Estimate σ from the median of the finest diagonal details (Donoho and Johnstone 1994).

    Details at the level of rounding errors, as in padding or saturated regions, are excluded. If
    that excludes three quarters of them, the rest are taken to be edges, and the estimate is 0.

    Args:
        y: A batch of images.
        weights: Positive precisions that broadcast against `y`, for noise of variance σ²/weights.
            Each detail is then divided by its own standard deviation for σ = 1.
    """
    if max(y.shape[2:], default=0) < len(SQUARED_TAPS):
        raise InputError(
            f"y.shape is {tuple(y.shape)}; estimating the noise needs a spatial axis of at least "
            f"{len(SQUARED_TAPS)} entries. Pass sigma."
        )
    magnitudes = view_as_real(compute_finest_details(y)).abs()
    peak = view_as_real(y).flatten(1).abs().amax(1, keepdim=True)
    is_noisy = magnitudes.flatten(1) > 4 * torch.finfo(peak.dtype).eps * peak
    if weights is not None:
        variances = weights.to(y.device, peak.dtype).reciprocal().expand(y.shape).contiguous()
        # The squared taps sum to 1 only up to rounding; dividing by the sum keeps 1 exact.
        tap_sums = compute_finest_details(torch.ones_like(variances), SQUARED_TAPS)
        deviations = (compute_finest_details(variances, SQUARED_TAPS) / tap_sums).sqrt()
        magnitudes = magnitudes / (deviations[..., None] if y.is_complex() else deviations)
    median = magnitudes.flatten(1).where(is_noisy, torch.nan).nanmedian(1).values
    return median.where(4 * is_noisy.sum(1) > is_noisy.shape[1], 0.0) / _HALF_NORMAL_MEDIAN

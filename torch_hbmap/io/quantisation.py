"""Decide whether a result can be stored in an integer type without a loss of accuracy."""

import math

import numpy as np
import pywt
import torch
from torch import Tensor

from torch_hbmap.io.metadata import Array, ValueScale

#: Rounding may add this fraction to the mean squared error, which costs 0.1 dB of PSNR.
_MAX_ERROR_INCREASE = 10 ** (0.1 / 10) - 1
#: A value within this many standard errors of the integer range is consistent with that range.
_MAX_OVERSHOOT = 4.0
#: The power of the detail that noise masks, and that x therefore lacks, as a fraction of σ².
_MASKED_FRACTION = 0.02
#: The squared error that an inversion leaves, as a fraction of the squared correction it applied.
_UNCORRECTED_FRACTION = 0.25


def can_quantise(
    x: Array, reference: Array, sigma: Tensor | float, scale: ValueScale, *, is_ground_truth: bool
) -> bool:
    """Whether rounding and clipping to `scale` are negligible in every channel of `x`.

    Args:
        x: The result, `(C, *spatial)`.
        reference: The measurement in the units of `x`, or the ground truth.
        sigma: The noise level: one value, or one for each channel.
        scale: The integer type and its calibration.
        is_ground_truth: Whether `reference` is the ground truth, so that the error is known.
    """
    if scale.dtype.kind not in "iu" or np.iscomplexobj(x) or not np.isfinite(x).all():
        return False
    limits = np.iinfo(scale.dtype)
    sigmas = np.broadcast_to(torch.as_tensor(sigma).flatten().numpy(force=True), len(x))
    for index, channel in enumerate(x):
        y = reference[index] if reference.shape == x.shape else None
        if is_ground_truth and y is not None:
            squared_error = float(np.square(channel - y).mean(dtype=float))
        else:
            squared_error = estimate_squared_error(channel, y, float(sigmas[index]))
        squared_error /= scale.slope**2
        levels = scale.invert(channel)
        if not np.square(levels - levels.round()).mean() <= _MAX_ERROR_INCREASE * squared_error:
            return False
        # The ground truth lies in the range, so clipping can only reduce the error against it.
        overshoot = max(limits.min - levels.min(), levels.max() - limits.max)
        if not is_ground_truth and overshoot > 0.5 + _MAX_OVERSHOOT * math.sqrt(squared_error):
            return False
    return True


def quantise_values(x: Array, scale: ValueScale) -> tuple[Array, int]:
    """Return `x` as the integers of `scale`, and the number of values that were clipped."""
    levels, limits = scale.invert(x).round(), np.iinfo(scale.dtype)
    integers = levels.clip(limits.min, limits.max).astype(scale.dtype.newbyteorder("="))
    return integers, int((integers != levels).sum())


def estimate_squared_error(x: Array, y: Array | None, sigma: float) -> float:
    """Estimate the mean squared error of one channel `x`, reconstructed from `y` with noise σ.

    The noise term is the risk of ideal selection in the Haar basis, the mean of min(c², σ²) over
    the coefficients c of `x` (Donoho and Johnstone 1994), plus the detail that `x` lacks. Where `x`
    differs from `y` by more than σ, as after deblurring, a fraction of the excess is added. Zeros
    of `y` may be unmeasured pixels, so they do not count as a difference.
    """
    approximation, *levels = pywt.wavedecn(np.atleast_1d(x.squeeze()), "haar")
    bands = [approximation, *(band for level in levels for band in level.values())]
    noise_error = _MASKED_FRACTION * sigma**2 + np.average(
        [np.minimum(band**2, sigma**2).mean(dtype=float) for band in bands],
        weights=[band.size for band in bands],
    )
    correction = 0.0 if y is None else np.square((x - y) * (y != 0)).mean(dtype=float)
    return float(noise_error + _UNCORRECTED_FRACTION * max(correction - sigma**2, 0.0))

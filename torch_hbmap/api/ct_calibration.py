"""Fitting a CT operator to a measured scan: its axis, bad pixels and the width of its object."""

import math
import warnings

import torch
from torch import Tensor

from torch_hbmap.api.inputs import check_instance
from torch_hbmap.api.reconstructor import reconstruct
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_values
from torch_hbmap.likelihoods.base import check_broadcastable
from torch_hbmap.operators.ct import calibration
from torch_hbmap.operators.ct.columns import (
    can_detect_offsets,
    find_residual_peaks,
    find_valid_pixels,
    interpolate_columns,
    map_sinograms,
    measure_noise,
)
from torch_hbmap.operators.ct.field_of_view import find_image_margin
from torch_hbmap.operators.ct.tomography import Tomography

# Each pilot reconstruction reveals the strongest of adjacent bad pixels.
_MAX_PILOT_COUNT = 4
_PILOT_ITERATION_COUNT = 40
# On a wider detector, the object is smooth between pixels and hides no offsets.
_MAX_PILOT_WIDTH = 400


@torch.no_grad()
def calibrate_scan[T: Tomography](y: Tensor, operator: T, mask: Tensor | None = None) -> T:
    """Return a copy of a CT operator that is fitted to the measured line integrals `y`.

    The copy has the rotation axis of `y` if `center` was omitted. Its `mask` excludes detector
    pixels that are stuck or have an offset. If the object is wider than the image, x has a `margin`
    on each side, which the copy's `crop` removes.

    Args:
        y: The measurement, batch first.
        operator: A `Radon`, `FanBeam` or `ConeBeam`.
        mask: False at pixels that are known to be dead. It broadcasts against `y[:, :, :1]`.
    """
    check_instance("operator", operator, Tomography, "Radon, FanBeam or ConeBeam")
    check_values("y", y)
    operator.check_measurement(y)
    if y.is_complex():
        raise InputError(f"y has dtype {y.dtype}, but line integrals are real.")
    is_valid = torch.ones_like(y[:, :, :1], dtype=torch.bool)
    if mask is not None:
        check_broadcastable("mask", mask, is_valid.shape)
        is_valid &= mask.to(y.device).bool()

    repaired = interpolate_columns(y, is_valid)
    if operator.center_source != "given":
        operator = operator.adapt_to_measurement(
            interpolate_columns(repaired, find_valid_pixels(repaired, None))
        )
    geometry = operator.get_constant_geometry()
    is_valid &= find_valid_pixels(repaired, float(geometry.center))
    sinogram = calibration.average_fans(interpolate_columns(y, is_valid), geometry)
    operator = operator.replace(
        float(geometry.center), is_valid, find_image_margin(sinogram, geometry)
    )
    if y.shape[-1] <= _MAX_PILOT_WIDTH and can_detect_offsets(y.shape[2], y.shape[-1]):
        operator = _mask_residual_peaks(y, operator, is_valid)
    if operator.mask is not None:
        count = int((~operator.mask).sum())
        warnings.warn(f"{count} dead or miscalibrated detector pixels are ignored.", stacklevel=3)
    if operator.margin:
        message = f"The object is wider than the image, so x has a margin of {operator.margin}."
        warnings.warn(message, stacklevel=3)
    return operator


def _mask_residual_peaks[T: Tomography](y: Tensor, operator: T, is_valid: Tensor) -> T:
    """Mask the pixels whose offsets show once a short reconstruction has explained the object."""
    center, x = float(operator.center), None
    # The noise back-projects to about σ·√views, so this weight suppresses it, and thin rings too.
    weight = 0.5 * math.sqrt(y.shape[2]) * measure_noise(y)
    if not (weight > 0).all():
        return operator
    for _ in range(_MAX_PILOT_COUNT):
        x = reconstruct(
            y, operator, 1.0, rule=weight, x0=x, tol=0, max_iter=_PILOT_ITERATION_COUNT
        ).x
        residual = (y - operator(x)) * is_valid
        is_peak = map_sinograms(lambda rows: find_residual_peaks(rows, center), residual)
        if not is_peak.any():
            break
        is_valid = is_valid & ~is_peak
        operator = operator.replace(center, is_valid, 0)
    return operator

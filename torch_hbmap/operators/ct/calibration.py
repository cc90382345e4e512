"""The rotation axis of a batch of measurements, and whether it contradicts an assumed one."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.rotation_axis import AxisEstimate, estimate_axis

# An axis is contradicted by an estimate that is this many pixels and uncertainties away.
_MIN_AXIS_ERROR, _MIN_AXIS_SCORE = 0.1, 3.0
# An estimate whose uncertainty exceeds both a pixel and this fraction of the detector is not used.
_MAX_RELATIVE_UNCERTAINTY = 0.02
# The rows of a cone within this angle of the source's plane, in radians, form a fan.
_MAX_FAN_ELEVATION = 0.01


def find_center(y: Tensor, geometry: Geometry) -> float:
    """Return the detector column of the axis, or raise an error if `y` does not determine it."""
    if (estimate := _estimate_axis(y, geometry)) is None:
        raise InputError(
            f"The rotation axis cannot be determined from these {y.shape[2]} views. That needs an "
            f"object within the detector, or views about 180° apart. Set center."
        )
    return estimate.center


def correct_center(y: Tensor, geometry: Geometry) -> float:
    """Return the axis of `geometry`, unless `y` clearly has another."""
    center = float(geometry.center)
    if (estimate := _estimate_axis(y, geometry)) is None:
        return center
    tolerance = max(_MIN_AXIS_ERROR, _MIN_AXIS_SCORE * estimate.uncertainty)
    return estimate.center if abs(estimate.center - center) > tolerance else center


def _estimate_axis(y: Tensor, geometry: Geometry) -> AxisEstimate | None:
    with torch.device("cpu"):
        estimate = estimate_axis(average_fans(y, geometry), geometry)
    limit = max(_MAX_RELATIVE_UNCERTAINTY * y.shape[-1], 1)
    return estimate if estimate.uncertainty <= limit else None


def average_fans(y: Tensor, geometry: Geometry) -> Tensor:
    """Return the mean of the planar sinograms in `y`, on the CPU and in double precision."""
    if len(geometry.shape) == 3:
        heights = geometry.compute_row_offsets(y).abs()
        limit = heights.min().clamp_min(_MAX_FAN_ELEVATION * geometry.source_distance)
        y = y[:, :, :, heights <= limit]
    return y.mean((0, 1, *range(3, y.ndim - 1))).detach().cpu().double()

"""Detector pixels whose values are wrong in every view. They would leave rings in the image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, pad

from torch_hbmap.core.tensors import list_samples

# Views are averaged in this many groups, whose spread separates the object from a fixed offset.
_GROUP_COUNT = 16
_MAX_RUN_LENGTH = 6
# An offset must be this many standard errors for each column that it covers.
_MIN_SCORE = 5.0
# The same in a residual, which has no structure of the object and so lighter tails.
_MIN_RESIDUAL_SCORE = 4.0
# The part of the local curvature's energy that the offsets may leave unexplained.
_MAX_RESIDUAL_RATIO = 0.1
# A feature is part of the object if it has this fraction of its height across the axis too.
_MIN_MIRRORED_RATIO = 0.4
_NEIGHBOURHOOD_WIDTH = 41
_MAD_TO_STD = 1.4826


def interpolate_columns(values: Tensor, is_valid: Tensor) -> Tensor:
    """Replace invalid entries linearly along the last axis. `is_valid` broadcasts to `values`."""
    width = values.shape[-1]
    columns = torch.arange(width, device=values.device)
    left = columns.where(is_valid, -1).cummax(-1).values
    right = columns.where(is_valid, width).flip(-1).cummin(-1).values.flip(-1)
    left, right = left.where(left >= 0, right), right.where(right < width, left)
    weights = (columns - left).to(values.dtype) / (right - left).clamp_min(1)
    lower, upper = (
        values.gather(-1, indices.clamp(0, width - 1).expand_as(values))
        for indices in (left, right)
    )
    return values.where(is_valid, lower + weights * (upper - lower))


def map_sinograms(find_columns: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """Mark the columns of each `(angles, columns)` of `y` on the CPU, and return one view."""
    with torch.device("cpu"):
        sinograms = y.detach().cpu().movedim(2, -2).flatten(0, -3)
        marks = torch.stack([find_columns(sinogram.double()) for sinogram in sinograms])
    return marks.view(y[:, :, :1].shape).to(y.device)


def find_valid_pixels(y: Tensor, center: float | None) -> Tensor:
    """Mark the detector pixels that are not stuck and have no offset, in one view of `y`."""

    def find_valid_columns(sinogram: Tensor) -> Tensor:
        is_varying = ~_find_stuck_columns(sinogram)
        return is_varying & ~_find_offset_columns(interpolate_columns(sinogram, is_varying), center)

    return map_sinograms(find_valid_columns, y)


def find_residual_peaks(residual: Tensor, center: float) -> Tensor:
    """Mark the columns in which the `(angles, columns)` residual of an image has an offset."""
    offsets, errors = _measure_shared_values(residual, order=0)
    magnitudes = offsets.abs()
    is_peak = magnitudes == max_pool1d(magnitudes[None], 5, 1, 2)[0]
    is_peak &= magnitudes > _MIN_RESIDUAL_SCORE * errors
    for column in list_samples(is_peak):
        mirrored = offsets[_find_mirrored_starts(column, 1, center, range(len(offsets)))]
        is_peak[column] = (mirrored / offsets[column] <= _MIN_MIRRORED_RATIO).all()
    return is_peak


def measure_noise(y: Tensor) -> Tensor:
    """Return the noise level of each sample, from differences that cancel offsets of columns."""
    # The squares of the taps sum to 2·20.
    return _MAD_TO_STD * y.diff(dim=2).diff(n=3).flatten(1).abs().median(1).values / math.sqrt(40)


def can_detect_offsets(view_count: int, width: int) -> bool:
    """Return whether a sinogram is large enough to separate offsets from the object."""
    return view_count >= _GROUP_COUNT // 2 and width >= 2 * _MAX_RUN_LENGTH


def _find_stuck_columns(sinogram: Tensor) -> Tensor:
    """Mark the constant columns of `(angles, columns)` that lie between varying ones."""
    is_varying = (sinogram != sinogram[0]).any(0)
    counts = is_varying.cumsum(0)
    return ~is_varying & (counts > 0) & (counts < counts[-1])


def _find_offset_columns(sinogram: Tensor, center: float | None) -> Tensor:
    """Mark the columns of an `(angles, columns)` CPU sinogram that have an offset in all views.

    An offset at the same distance on both sides of `center` is a ring of the object itself.
    """
    view_count, width = sinogram.shape
    is_offset = torch.zeros(width, dtype=torch.bool)
    if not can_detect_offsets(view_count, width):
        return is_offset
    curvature, errors = _measure_shared_values(sinogram, order=2)
    candidates = [
        candidate
        for length in range(1, _MAX_RUN_LENGTH + 1)
        for candidate in _fit_runs(curvature, errors, length)
    ]
    profile, is_explained = pad(curvature, (2, 0)).cumsum(0).cumsum(0), is_offset.clone()
    for _, start, offsets in sorted(candidates, key=lambda candidate: -candidate[0]):
        run = slice(start, start + len(offsets))
        if is_explained[start - 1 : run.stop + 1].any():
            continue
        is_explained[run] = True
        if center is None or not _is_mirrored(profile, start, len(offsets), center):
            is_offset[run] = offsets.abs() > 0.2 * offsets.abs().max()
    return is_offset


def _measure_shared_values(sinogram: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Return the detector's differences of this `order` that all views share, and their errors."""
    groups = sinogram.tensor_split(min(_GROUP_COUNT, len(sinogram)))
    means = torch.stack([group.mean(0) for group in groups]).diff(n=order)
    values = means.median(0).values
    spreads = _MAD_TO_STD * (means - values).abs().median(0).values
    variances = avg_pool1d(spreads.square()[None], 3, 1, 1, count_include_pad=False)[0]
    variances *= math.pi / 2 / len(groups)
    # Only outliers count: if all columns have small offsets, masking them would not help.
    padded = pad(values.abs(), [_NEIGHBOURHOOD_WIDTH // 2] * 2, value=math.nan)
    typical = _MAD_TO_STD * padded.unfold(0, _NEIGHBOURHOOD_WIDTH, 1).nanmedian(1).values
    floor = max(1e-4 * float(sinogram.abs().max()), 1e-100)
    return values, variances.sqrt().maximum(typical).clamp_min(floor)


def _fit_runs(curvature: Tensor, errors: Tensor, length: int) -> list[tuple[float, int, Tensor]]:
    """Return the score, first column and offsets of each significant run of `length` columns."""
    stencils = pad(torch.eye(length, dtype=curvature.dtype), (2, 2)).diff(n=2).T
    weights = errors.reciprocal().unfold(0, length + 2, 1)
    design = weights[:, :, None] * stencils
    targets = (weights * curvature.unfold(0, length + 2, 1))[:, :, None]
    offsets = torch.linalg.solve(design.mT @ design, design.mT @ targets)
    explained = (design @ offsets).square().sum((1, 2))
    residuals = targets.square().sum((1, 2)) - explained
    is_fitted = residuals < _MAX_RESIDUAL_RATIO * explained
    is_significant = is_fitted & (explained > _MIN_SCORE**2 * length)
    # A longer run always explains more, so it must do so by a margin.
    scores = explained * (1 - 0.01 * length) - _MIN_SCORE**2 * length
    indices = list_samples(is_significant)
    return [(float(scores[index]), index + 2, offsets[index, :, 0]) for index in indices]


def _is_mirrored(profile: Tensor, start: int, length: int, center: float) -> bool:
    """Return whether the run at `start` has a similar feature on the other side of `center`."""

    def compute_heights(first: int) -> Tensor:
        window = profile[first - 1 : first + length + 1]
        return window - torch.linspace(window[0], window[-1], length + 2, dtype=window.dtype)

    heights = compute_heights(start)
    return any(
        compute_heights(first).flip(0) @ heights > _MIN_MIRRORED_RATIO * (heights @ heights)
        for first in _find_mirrored_starts(start, length, center, range(1, len(profile) - length))
    )


def _find_mirrored_starts(start: int, length: int, center: float, allowed: range) -> list[int]:
    """Return the nearest first columns of a run's mirror image about `center`."""
    position = 2 * center - (start + length - 1)
    return [k for k in {math.floor(position + 0.1), math.ceil(position - 0.1)} if k in allowed]

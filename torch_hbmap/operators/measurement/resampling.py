"""Separable resampling by any factor, as one banded matrix for each axis."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.operators.autograd import apply_linear
from torch_hbmap.operators.prepared import PreparedOperator


class ResamplingFilter(NamedTuple):
    """A filter along one axis. Distances and radii are in pixels of x."""

    #: Maps the distance between the centres of two pixels, and the factor, to a relative weight.
    compute_weights: Callable[[Tensor, float], Tensor]
    #: Maps the factor to the distance beyond which the weight is zero.
    compute_radius: Callable[[Fraction], Fraction]


def _compute_overlap(distance: Tensor, factor: float) -> Tensor:
    return ((factor + 1) / 2 - distance).clamp(0, 1)


def _compute_cubic_weights(distance: Tensor, factor: float) -> Tensor:
    """Evaluate the cubic convolution kernel with a = −½ (Keys 1981), stretched by `factor`."""
    t = (distance / factor).clamp_max(2)
    return torch.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, -0.5 * (t - 1) * (t - 2) ** 2)


FILTERS = {
    "area": ResamplingFilter(_compute_overlap, lambda factor: (factor + 1) / 2),
    "bicubic": ResamplingFilter(_compute_cubic_weights, lambda factor: 2 * factor),
}


class _BandedMatrix(NamedTuple):
    """Row r has the entry `weights[k, r]` in the column `indices[k, r]`."""

    indices: Tensor
    weights: Tensor


def create_resampler(
    resampling_filter: ResamplingFilter,
    factors: Sequence[Fraction],
    x_shape: Sequence[int],
    y_shape: Sequence[int],
    like: Tensor,
) -> PreparedOperator:
    """Return the map between these spatial shapes, for the dtype and the device of `like`.

    Pixel j of y is centred on (j + ½)·factor, and its weights inside x sum to 1.
    """
    pairs = [
        _create_matrices(resampling_filter, *axis_values, like)
        for axis_values in zip(factors, x_shape, y_shape, strict=True)
    ]
    forward, adjoint = (partial(_multiply_axes, matrices) for matrices in zip(*pairs, strict=True))
    return PreparedOperator(
        partial(apply_linear, forward, adjoint), partial(apply_linear, adjoint, forward)
    )


def _create_matrices(
    resampling_filter: ResamplingFilter, factor: Fraction, x_size: int, y_size: int, like: Tensor
) -> tuple[_BandedMatrix, _BandedMatrix]:
    """Return the matrix of one axis, and its transpose."""
    # Positions are integers, so that their differences are exact on long axes.
    x_pitch, y_pitch = 2 * factor.denominator, 2 * factor.numerator
    radius = math.ceil(x_pitch * resampling_filter.compute_radius(factor))

    def create_band(
        row_count: int, row_pitch: int, column_count: int, column_pitch: int
    ) -> _BandedMatrix:
        # Each centre is relative to that of column 0.
        centres = torch.arange(row_count, device=like.device) * row_pitch
        centres += (row_pitch - column_pitch) // 2
        offsets = torch.arange(math.ceil(2 * radius / column_pitch), device=like.device)
        columns = (centres - radius) // column_pitch + 1 + offsets[:, None]
        distances = (columns * column_pitch - centres).abs().to(like.dtype.to_real()) / x_pitch
        indices = columns.clamp(0, column_count - 1)
        weights = resampling_filter.compute_weights(distances, float(factor))
        return _BandedMatrix(indices, weights * (indices == columns))

    matrix = create_band(y_size, y_pitch, x_size, x_pitch)
    transpose, row_sums = create_band(x_size, x_pitch, y_size, y_pitch), matrix.weights.sum(0)
    return (
        matrix._replace(weights=matrix.weights / row_sums),
        transpose._replace(weights=transpose.weights / row_sums[transpose.indices]),
    )


def _multiply_axes(matrices: Sequence[_BandedMatrix], x: Tensor) -> Tensor:
    # Each axis is moved to the front, where `index_select` copies contiguous rows.
    for axis, (indices, weights) in zip(get_spatial_axes(x), matrices, strict=True):
        rows = x.movedim(axis, 0).contiguous()
        weights = weights.view(*weights.shape, *[1] * (x.ndim - 1))
        total = rows.index_select(0, indices[0]).mul_(weights[0])
        for tap in range(1, len(indices)):
            total.addcmul_(rows.index_select(0, indices[tap]), weights[tap])
        x = total.movedim(0, axis)
    return x.contiguous()

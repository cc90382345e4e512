"""The detector column of the rotation axis, from the consistency of a sinogram.

Two estimates are weighted by their uncertainties. The centre of mass of each view follows a
sinusoid about the axis, for any angles, but only if the views contain the whole object. Opposite
views are mirror images about the axis, also of a wider object, but need a scan of about 180°.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.operators.ct.geometry import Geometry

# Views are registered with mirror images that are at most this far away, in radians.
_MAX_ANGULAR_GAP = math.radians(20)
_MAX_PAIR_COUNT = 64
# The axis is not searched in this fraction of the detector at either end.
_SEARCH_MARGIN = 0.08
# Views whose normalised squared difference is larger do not match. Unrelated views give 1.
_MAX_MISMATCH = 0.4
# Short overlaps match by chance, so this is added to that difference, per independent value.
_CHANCE_MISMATCH = 4.0
_REBINNING_PASS_COUNT = 3
_TINY = 1e-12


class AxisEstimate(NamedTuple):
    """A detector column and its uncertainty in pixels, which is infinite if it is undetermined."""

    center: float
    uncertainty: float


def estimate_axis(sinogram: Tensor, geometry: Geometry) -> AxisEstimate:
    """Locate the axis of an `(angles, columns)` CPU sinogram, starting from that of `geometry`."""
    sinogram = sinogram / sinogram.abs().max().clamp_min(torch.finfo(sinogram.dtype).tiny)
    if geometry.is_parallel:
        return _estimate_parallel_axis(sinogram, geometry.compute_radians(sinogram))
    for _ in range(_REBINNING_PASS_COUNT):
        rebinned, radians = _rebin_to_parallel(sinogram, geometry)
        estimate = _estimate_parallel_axis(rebinned, radians)
        geometry = geometry._replace(center=estimate.center)
    return estimate


def _estimate_parallel_axis(sinogram: Tensor, radians: Tensor) -> AxisEstimate:
    width = sinogram.shape[1]
    undetermined = AxisEstimate(width // 2, math.inf)
    if len(radians) < 4 or width < 8:
        return undetermined
    centroid, mean_value = _fit_centroids(sinogram, radians), float(sinogram.mean())
    # A value at the edges is a background or a truncated object, and biases the centre of mass.
    edge_ratio = float(sinogram[:, [0, -1]].mean(0).square().mean().sqrt()) / max(mean_value, _TINY)
    radius = 1 + 3 * centroid.uncertainty + 2 * edge_ratio * width
    mirror = _register_opposite_views(sinogram, radians, centroid.center, radius) or undetermined
    distances = (abs(estimate.center - width / 2) for estimate in (centroid, mirror))
    bias = edge_ratio * max(*distances, width / 20)
    estimates = centroid._replace(uncertainty=math.hypot(centroid.uncertainty, bias)), mirror
    weights = [max(estimate.uncertainty, _TINY) ** -2 for estimate in estimates]
    if not (total := sum(weights)):
        return undetermined
    pairs = list(zip(weights, (estimate.center for estimate in estimates), strict=True))
    center = sum(weight * value for weight, value in pairs) / total
    disagreement = sum(weight * (value - center) ** 2 for weight, value in pairs)
    if not 0 <= center <= width - 1:
        return undetermined
    return AxisEstimate(center, math.sqrt(max(disagreement, 1) / total))


def _fit_centroids(sinogram: Tensor, radians: Tensor) -> AxisEstimate:
    """Fit center + a·cos θ + b·sin θ to the centres of mass."""
    masses, width = sinogram.sum(1), sinogram.shape[1]
    design = torch.stack([torch.ones_like(radians), radians.cos(), radians.sin()], 1)
    if masses.min() <= 0 or torch.linalg.matrix_rank(design) < 3:
        return AxisEstimate(width // 2, math.inf)
    centroids = sinogram @ torch.arange(width, dtype=sinogram.dtype) / masses
    inverse = torch.linalg.pinv(design)
    variance = (centroids - design @ (inverse @ centroids)).square().sum() / (len(radians) - 3)
    # The mass is equal in all views. A smooth change is an error that the sinusoid may absorb.
    drift = (masses[1:] - masses.mean()) @ (masses[:-1] - masses.mean()) / len(masses)
    variance += len(masses) * drift.clamp_min(0) * (width / 4 / masses.mean()) ** 2
    return AxisEstimate(float(inverse[0] @ centroids), float(inverse[0].norm() * variance.sqrt()))


def _register_opposite_views(
    sinogram: Tensor, radians: Tensor, expected_center: float, radius: float
) -> AxisEstimate | None:
    """Return the best axis of reflection within `radius` of `expected_center`, if any matches."""
    if (opposite_pairs := _create_opposite_pairs(sinogram, radians)) is None:
        return None
    (pairs, scale), width = opposite_pairs, sinogram.shape[1]
    margin = _SEARCH_MARGIN * (width - 1)
    lower = max(expected_center - radius, margin)
    upper = min(expected_center + radius, width - 1 - margin)
    # Entry k of a convolution pairs column i with column k − i, which reflects about k/2.
    centers = torch.arange(2 * width - 1, dtype=sinogram.dtype) / 2
    first, second = torch.fft.rfft(pairs, 2 * width)
    squares, ones = (
        torch.fft.rfft(pairs.square().sum((0, 1)), 2 * width),
        torch.ones_like(pairs[0, 0]),
    )
    box = torch.fft.rfft(ones, 2 * width)

    def convolve(spectra: Tensor) -> Tensor:
        values: Tensor = torch.fft.irfft(spectra)[..., :-1]
        return values

    counts, energies = convolve(box * box), convolve(squares * box)
    errors = (energies - 2 * convolve((first * second).sum(0))).clamp_min(0)
    means = (convolve(first * box).square() + convolve(second * box).square()).sum(0) / counts
    # The constant keeps an overlap that contains only air from matching.
    floor = 1e-4 * (energies - means).max() + _TINY
    mismatches = (errors + floor) / (energies - means + floor) + _CHANCE_MISMATCH * scale / counts
    index = int(mismatches.where((lower <= centers) & (centers <= upper), math.inf).argmin())
    if not 0 < index < len(centers) - 1 or mismatches[index] > _MAX_MISMATCH:
        return None
    left, middle, right = (errors / counts)[index - 1 : index + 2].tolist()
    curvature = left - 2 * middle + right
    if curvature <= 0 or abs(offset := (left - right) / (2 * curvature)) > 1.5:
        return None
    # The uncertainty is the displacement of the axis that doubles the remaining error.
    remainder = max(middle - curvature * offset**2 / 2, 0.01 * curvature)
    return AxisEstimate((index + offset) / 2, math.sqrt(2 * remainder / curvature) / 2)


def _create_opposite_pairs(sinogram: Tensor, radians: Tensor) -> tuple[Tensor, float] | None:
    """Return estimates `(2, pairs, columns)` of views 180° apart, and the scale of their blur."""
    view_count = len(radians)
    angles, order = torch.cat([radians, radians + math.pi]).remainder(math.tau).sort()
    gaps, is_direct = angles.diff(append=angles[:1] + math.tau), order < view_count
    is_junction = is_direct & ~is_direct.roll(-1) & (gaps <= _MAX_ANGULAR_GAP)
    if not len(junctions := is_junction.nonzero()[:, 0]):
        return None
    junctions = junctions[:: math.ceil(len(junctions) / _MAX_PAIR_COUNT)]
    half_gaps, pairs = gaps[junctions] / 2, []
    for position, direction in ((junctions, -1), ((junctions + 1) % len(order), 1)):
        # Each side is extrapolated to the middle of the gap, with its own next view.
        views = order[position] % view_count
        distances = (direction * (radians - radians[views, None])).remainder(math.tau)
        steps, neighbours = distances.where(distances > 1e-6, math.inf).min(1)
        slopes = (sinogram[views] - sinogram[neighbours]) * (half_gaps / steps).clamp_max(2)[
            :, None
        ]
        pairs.append(sinogram[views] + slopes)
    # The extrapolation holds only for details wider than the motion across the gap.
    scale = max(float(half_gaps.mean()) * sinogram.shape[1] / 4, 1.0)
    offsets = torch.arange(-math.ceil(3 * scale), math.ceil(3 * scale) + 1, dtype=sinogram.dtype)
    taps = (-((offsets / scale) ** 2) / 2).softmax(0)
    padded = torch.nn.functional.pad(torch.stack(pairs), [len(taps) // 2] * 2, "replicate")
    return padded.unfold(-1, len(taps), 1) @ taps, scale


def _rebin_to_parallel(sinogram: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Return the parallel views, about the same axis, that a fan covers, and their angles."""
    offsets, distance = geometry.compute_column_offsets(sinogram), geometry.source_distance
    # The outermost parallel rays pass beyond the fan, and repeat its edge.
    fan_angles = (offsets / distance).clamp(-0.99, 0.99).asin()
    columns = geometry.center + distance * fan_angles.tan() / geometry.axis_spacing
    edge_angles = (offsets[[0, -1]] / distance).atan()
    fan_angles = fan_angles.clamp(edge_angles[0], edge_angles[1])
    radians, order = geometry.compute_radians(sinogram).sort()
    turns = torch.cat([radians - math.tau, radians, radians + math.tau])
    view_angles = radians[:, None] + fan_angles
    upper = torch.searchsorted(turns, view_angles, right=True)
    gaps = turns[upper] - turns[upper - 1]
    columns = columns.clamp(0, len(columns) - 1)
    left = columns.long().clamp_max(max(len(columns) - 2, 0))
    views = sinogram[order].repeat(3, 1)
    views = views[:, left].lerp(views.roll(-1, 1)[:, left], columns - left)
    weights = (view_angles - turns[upper - 1]) / gaps
    rebinned = views.gather(0, upper - 1).lerp(views.gather(0, upper), weights)
    is_covered = (gaps <= _MAX_ANGULAR_GAP).all(1)
    return rebinned[is_covered], radians[is_covered]

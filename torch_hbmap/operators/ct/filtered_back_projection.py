"""Analytic inversion: filtered back-projection, and the FDK algorithm for divergent rays."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_hbmap.operators.autograd import apply_to_parts
from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.projection import Projector
from torch_hbmap.operators.fourier import find_fast_size

# A gap between views is a missing wedge if it is this many times the next largest gap.
_MIN_WEDGE_RATIO = 2.5
# The number of interpolated values in one chunk of views, unless one view has more.
_CHUNK_VALUE_COUNT = 2**21


def compute_filtered_back_projection(y: Tensor, geometry: Geometry, is_truncated: bool) -> Tensor:
    """Invert `y` inside the field of view, and return zero outside it.

    Truncated views are first extended to the width of the image.
    """
    if is_truncated:
        y, geometry = _extend_views(y, geometry)
    radians, offsets = geometry.compute_radians(y).detach(), geometry.compute_column_offsets(y)
    fan_angles = (offsets.detach() / geometry.source_distance).atan()
    if geometry.is_parallel:
        widths = _compute_view_widths(radians, math.pi)[0]
        weights = (math.pi * widths / widths.sum()).view(-1, *[1] * (y.ndim - 3))
        projector = Projector(geometry.compute_rays(y), geometry.shape)
        x = projector.adjoint(_apply_ramp_filter(y) * weights)
        radius = geometry.detector_shape[-1] / 2
    else:
        weights = _compute_redundancy_weights(radians, fan_angles)
        x = apply_to_parts(partial(_apply_fdk, geometry, weights), y)
        radius = geometry.detector_shape[-1] / 2 * geometry.axis_spacing
        radius /= math.hypot(1, radius / geometry.source_distance)
    rows, columns = _compute_pixel_offsets(geometry, y)[-2:]
    return x * (rows[:, None].square() + columns.square() <= radius**2)


def _extend_views(y: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """Continue each view from its edges with the profile of a disc that fills the image."""
    *rows, width = geometry.detector_shape
    radius = max(geometry.shape[-2:]) / 2
    count = max(math.ceil(radius / geometry.axis_spacing - width / 2), 1)
    offsets = width / 2 + torch.arange(1, count + 1, dtype=y.dtype.to_real(), device=y.device)
    taper = ((offsets[-1] ** 2 - offsets**2) / (offsets[-1] ** 2 - width**2 / 4)).sqrt()
    extended = torch.cat([y[..., :1] * taper.flip(0), y, y[..., -1:] * taper], -1)
    detector_shape = *rows, width + 2 * count
    return extended, geometry._replace(
        detector_shape=detector_shape, center=geometry.center + count
    )


def _apply_ramp_filter(y: Tensor) -> Tensor:
    """Filter `y` along its last axis with the ramp filter for unit spacing."""
    length = find_fast_size(2 * y.shape[-1])
    offsets = torch.fft.fftfreq(length, 1 / length, dtype=y.real.dtype, device=y.device).round()
    # Sampling the impulse response instead of |f| preserves the mean (Kak and Slaney 1988).
    taps = torch.where(offsets % 2 == 1, -((math.pi * offsets) ** -2), 0.25 * (offsets == 0))
    response = torch.fft.rfft(taps).real

    def apply_filter(values: Tensor) -> Tensor:
        filtered: Tensor = torch.fft.irfft(torch.fft.rfft(values, length) * response, length)
        return filtered[..., : y.shape[-1]]

    return apply_to_parts(apply_filter, y)


def _compute_view_widths(radians: Tensor, period: float) -> tuple[Tensor, Tensor | None]:
    """Return the angle that each view represents, and the start of the arc unless it is closed."""
    angles, order = radians.remainder(period).sort()
    gaps = angles.diff(append=angles[:1] + period)
    start = None
    if len(gaps) > 1:
        (largest, second_largest), (last, _) = gaps.topk(2)
        if largest > _MIN_WEDGE_RATIO * second_largest > 0:
            start = angles.roll(-1)[last] - second_largest / 2
            gaps = gaps.clamp_max(second_largest)
    return ((gaps + gaps.roll(1)) / 2)[order.argsort()], start


def _compute_redundancy_weights(radians: Tensor, fan_angles: Tensor) -> Tensor:
    """Return `(angles, columns)` weights, with which each line counts once (Noo et al. 2002)."""
    widths, start = _compute_view_widths(radians, math.tau)
    if start is None:
        return (widths / 2)[:, None].expand(-1, len(fan_angles))
    arc = widths.sum()
    taper_width = ((arc - math.pi) / 2).clamp(math.pi / 18, math.pi / 6)

    def compute_taper(angles: Tensor) -> Tensor:
        positions = (angles - start).remainder(math.tau)
        margins = (positions.minimum(arc - positions) / taper_width).clamp(0, 1)
        return (math.pi / 2 * margins).sin().square()

    direct = compute_taper(radians[:, None])
    opposite = compute_taper(radians[:, None] + math.pi - 2 * fan_angles)
    return widths[:, None] * direct / (direct + opposite).clamp_min(1e-20)


def _apply_fdk(geometry: Geometry, weights: Tensor, y: Tensor) -> Tensor:
    """Weight, filter and back-project a real `y` (Feldkamp, Davis and Kress 1984)."""
    offsets = geometry.compute_column_offsets(y).detach()[None]
    if len(geometry.shape) == 3:
        offsets = offsets.hypot(geometry.compute_row_offsets(y)[:, None])
    cosines = (offsets / geometry.source_distance).atan().cos()
    views = y.reshape(-1, len(weights), *offsets.shape).transpose(0, 1)
    x = y.new_zeros(views.shape[1], math.prod(geometry.shape))

    def back_project_chunk(views: Tensor, weights: Tensor, radians: Tensor) -> Tensor:
        filtered = _apply_ramp_filter(views * (weights[:, None, None] * cosines))
        return _back_project_views(filtered / geometry.axis_spacing, radians, geometry)

    view_count = max(_CHUNK_VALUE_COUNT // x.numel(), 1)
    inputs = views, weights, geometry.compute_radians(y).detach()
    is_recomputed = y.requires_grad and torch.is_grad_enabled() and view_count < len(views)
    for chunk in zip(*(values.split(view_count) for values in inputs), strict=True):
        if is_recomputed:  # autograd would otherwise store a grid for each view
            x = x + checkpoint(back_project_chunk, *chunk, use_reentrant=False)
        else:
            x = x + back_project_chunk(*chunk)
    return x.view(*y.shape[:2], *geometry.shape)


def _back_project_views(views: Tensor, radians: Tensor, geometry: Geometry) -> Tensor:
    """Interpolate `(views, images, rows, columns)` at each voxel, and return `(images, voxels)`."""
    *levels, rows, columns = _compute_pixel_offsets(geometry, views)
    cos, sin = radians.cos()[:, None, None], radians.sin()[:, None, None]
    depths = (rows[:, None] * cos + columns * sin).flatten(1)[:, None]
    magnifications = (1 - depths / geometry.source_distance).reciprocal()
    scales = magnifications / geometry.axis_spacing
    center = geometry.center.detach() if isinstance(geometry.center, Tensor) else geometry.center
    u = center + scales * (columns * cos - rows[:, None] * sin).flatten(1)[:, None]
    v = geometry.center_row + scales * levels[0][:, None] if levels else torch.zeros_like(u)
    u, v = (2 * u + 1) / views.shape[-1] - 1, (2 * v + 1) / views.shape[-2] - 1
    # The outermost rows are extended along z, which is exact for a cylindrical object.
    limit = 1 - 1 / views.shape[-2]
    grid = torch.stack([u.expand_as(v), v.clamp(-limit, limit)], -1)
    samples = torch.nn.functional.grid_sample(views, grid, align_corners=False)
    return (samples * magnifications.square()[:, None]).sum(0).flatten(1)


def _compute_pixel_offsets(geometry: Geometry, like: Tensor) -> list[Tensor]:
    dtype = like.dtype.to_real()
    return [torch.arange(n, dtype=dtype, device=like.device) - n // 2 for n in geometry.shape]

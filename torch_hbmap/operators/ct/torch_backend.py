"""Sums along rays on any device, by `grid_sample` on a bounded number of views at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# The number of values in the grid and the samples of one chunk, unless x or one view has more.
_CHUNK_VALUE_COUNT = 2**25


def sum_rays(x: Tensor, rays: Tensor, heights: Tensor | None) -> Tensor:
    """Return the sums of `(images, *spatial)` along `rays`, as `projection.sum_rays` does."""
    chunks = _split_views(x.shape, rays, heights)
    return torch.cat([_sum_chunk(x, rays[views], heights) for views in chunks], 1)


def spread_rays(y: Tensor, rays: Tensor, heights: Tensor | None, shape: Sequence[int]) -> Tensor:
    """Apply the transpose of `sum_rays` for images of `shape`."""
    x = y.new_zeros(1, len(y), *shape)
    aten = torch.ops.aten
    transpose = aten.grid_sampler_2d_backward if heights is None else aten.grid_sampler_3d_backward
    for views in _split_views(x.shape[1:], rays, heights):
        grid = _create_grid(rays[views], heights, shape)
        samples = y[:, views].reshape(1, len(y), 1, *grid.shape[2:-1])
        samples = samples.expand(-1, -1, *grid.shape[1:-1])
        # The arguments select linear interpolation, zero padding and the gradient of the input.
        x += transpose(samples, x, grid, 0, 0, False, (True, False))[0]
    return x[0]


def compute_geometry_gradients(
    x: Tensor, y: Tensor, rays: Tensor, heights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of ⟨sum_rays(x), y⟩ for `rays` and `heights`."""

    def compute_chunk_gradients(views: slice) -> tuple[Tensor, ...]:
        geometry = (rays[views],) if heights is None else (rays[views], heights)
        gradients: tuple[Tensor, ...] = torch.func.vjp(
            lambda rays, heights=None: _sum_chunk(x, rays, heights), *geometry
        )[1](y[:, views])
        return gradients

    chunks = [compute_chunk_gradients(views) for views in _split_views(x.shape, rays, heights)]
    ray_gradient = torch.cat([chunk[0] for chunk in chunks])
    if heights is None:
        return ray_gradient, None
    return ray_gradient, torch.stack([chunk[1] for chunk in chunks]).sum(0)


def _split_views(x_shape: Sequence[int], rays: Tensor, heights: Tensor | None) -> Iterator[slice]:
    row_count = 1 if heights is None else len(heights)
    view_value_count = (x_shape[0] + 3) * max(x_shape[-2:]) * rays.shape[1] * row_count
    view_count = max(max(_CHUNK_VALUE_COUNT, math.prod(x_shape)) // view_value_count, 1)
    return (slice(start, start + view_count) for start in range(0, len(rays), view_count))


def _sum_chunk(x: Tensor, rays: Tensor, heights: Tensor | None) -> Tensor:
    grid = _create_grid(rays, heights, x.shape[1:])
    sums = torch.nn.functional.grid_sample(x[None], grid, align_corners=False)[0].sum(1)
    return sums.view(len(x), len(rays), *(() if heights is None else (-1,)), rays.shape[1])


def _create_grid(rays: Tensor, heights: Tensor | None, shape: Sequence[int]) -> Tensor:
    """Return `(1, steps, views·columns, 2)`, or `(1, steps, views·rows, columns, 3)`."""
    origins, increments = rays.unbind(2)
    points = []
    for values, offset in ((origins, 1), (increments, 0)):
        row, column = values[..., 0], values[..., 1]
        coordinates = [column, row]
        if heights is not None:
            z = offset * (shape[0] // 2) + values[:, None, :, 2] * heights[:, None]
            coordinates = [column[:, None].expand_as(z), row[:, None].expand_as(z), z]
        # grid_sample maps the outer edges of each axis to −1 and 1.
        pairs = zip(coordinates, reversed(shape), strict=True)
        normalised = [(2 * value + offset) / size - offset for value, size in pairs]
        points.append(torch.stack(normalised, -1).flatten(0, 1))
    steps = torch.arange(max(shape[-2:]), dtype=rays.dtype, device=rays.device)
    return torch.addcmul(points[0], steps.view(-1, *[1] * points[0].ndim), points[1])[None]

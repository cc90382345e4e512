"""Sums along rays on a CPU: the memory layouts and the threads of the compiled kernels.

The layouts use NumPy, whose overhead for each call is far below torch's on small images.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_hbmap.operators.ct.cpu_kernels import Array, trace_cone_rays, trace_planar_rays

# A thread is started for at least this many samples of the image.
_MIN_THREAD_SAMPLE_COUNT = 2**19
# Several tasks for each thread balance the load, because rays differ in length.
_TASKS_PER_THREAD = 3


def sum_rays(x: Tensor, rays: Tensor, heights: Tensor | None) -> Tensor:
    """Return the sums of `(images, *spatial)` along `rays`."""
    images = x.numpy(force=True)
    planes, sums = _allocate_arrays(images, images.shape[1:], rays, heights)
    packed = _pack_lanes(images) if heights is None else images.transpose(0, 2, 3, 1)
    interior = _get_interior(heights)
    planes[0][interior], planes[1][interior] = packed, packed.swapaxes(1, 2)
    _run_kernel(planes, sums, rays, heights, is_transposed=False)
    y = _unpack_lanes(sums, len(images)) if heights is None else sums.swapaxes(2, 3)
    return torch.from_numpy(y.copy())


def spread_rays(y: Tensor, rays: Tensor, heights: Tensor | None, shape: Sequence[int]) -> Tensor:
    """Apply the transpose of `sum_rays` for images of `shape`."""
    views = y.numpy(force=True)
    planes, sums = _allocate_arrays(views, shape, rays, heights)
    sums[:] = _pack_lanes(views) if heights is None else views.swapaxes(2, 3)
    _run_kernel(planes, sums, rays, heights, is_transposed=True)
    packed = planes[0][interior := _get_interior(heights)]
    packed += planes.pop()[interior].swapaxes(1, 2)
    x = _unpack_lanes(packed, len(views)) if heights is None else packed.transpose(0, 3, 1, 2)
    return torch.from_numpy(x.copy())


def _allocate_arrays(
    like: Array, shape: Sequence[int], rays: Tensor, heights: Tensor | None
) -> tuple[list[Array], Array]:
    """Return zeros for the kernel's planes along each axis, and for its sums."""
    if heights is None:
        depth = row_count = _get_lane_count(len(like))
        group_count = -(-len(like) // depth)
    else:
        group_count, depth, row_count = len(like), shape[0] + 2, heights.shape[0]
    planes = [
        np.zeros((group_count, step_count, width + 2, depth), like.dtype)
        for step_count, width in itertools.permutations(shape[-2:])
    ]
    return planes, np.zeros((group_count, *rays.shape[:2], row_count), like.dtype)


def _get_interior(heights: Tensor | None) -> tuple[slice, ...]:
    return np.s_[:, :, 1:-1] if heights is None else np.s_[:, :, 1:-1, 1:-1]


def _get_lane_count(image_count: int) -> int:
    return 1 if image_count == 1 else 4 if image_count <= 4 else 8


def _pack_lanes(images: Array) -> Array:
    """Return `(images, H, W)` as `(groups, H, W, lanes)`. The lanes share their rays."""
    lane_count, shape = _get_lane_count(len(images)), images.shape[1:]
    if missing_count := -len(images) % lane_count:
        images = np.concatenate([images, np.zeros((missing_count, *shape), images.dtype)])
    return images.reshape(-1, lane_count, *shape).transpose(0, 2, 3, 1)


def _unpack_lanes(packed: Array, image_count: int) -> Array:
    return packed.transpose(0, 3, 1, 2).reshape(-1, *packed.shape[1:3])[:image_count]


def _run_kernel(
    planes: list[Array], sums: Array, rays: Tensor, heights: Tensor | None, is_transposed: bool
) -> None:
    """Trace the rays through the `planes` of both axes, with at most torch's number of threads."""
    paths = np.ascontiguousarray(rays.numpy(force=True)).reshape(-1, *rays.shape[2:])
    sums = sums.reshape(len(sums), len(paths), sums.shape[-1])
    kernel: Any = trace_planar_rays if heights is None else trace_cone_rays
    last_argument = (0,) * sums.shape[-1] if heights is None else heights.numpy(force=True)
    sample_count = planes[0].shape[1] * (len(sums) * len(paths) if heights is None else sums.size)
    thread_count = max(min(torch.get_num_threads(), sample_count // _MIN_THREAD_SAMPLE_COUNT), 1)
    part_count = 1 if thread_count == 1 else _TASKS_PER_THREAD * thread_count

    def run_task(axis: int, part: int) -> None:
        ranges = [(0, len(paths)), (0, planes[axis].shape[1])]
        # Each task writes to its own rays, or in the transpose to its own steps.
        count = ranges[is_transposed][1]
        ranges[is_transposed] = count * part // part_count, count * (part + 1) // part_count
        kernel(planes[axis], sums, paths, axis, *ranges, is_transposed, last_argument)

    tasks = itertools.product(range(2), range(part_count))
    if thread_count == 1:
        list(itertools.starmap(run_task, tasks))
        return
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(run_task, *zip(*tasks, strict=True)))

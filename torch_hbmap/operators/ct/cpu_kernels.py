"""Sums along rays and their transposes, compiled by Numba.

Each call handles the rays that advance by one index of `axis` in each step. `planes` is the image
with that axis first and one zero on either side of the others. Calls on disjoint ranges of rays
(sums) or of steps (transposes) write to disjoint memory, so they may run in parallel.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from torch_hbmap.operators.ct.simd import add_scaled, create_zero_vector, load_vector, store_vector

Array = NDArray[Any]
Range = tuple[int, int]

# Positions are fixed-point numbers, so a sum and its transpose have identical weights.
_FRACTION_BITS = 40
_ONE = 1 << _FRACTION_BITS
_MAX_POSITION = float(1 << (61 - _FRACTION_BITS))
# All rays traverse this many steps before the next ones, which keeps those planes in the cache.
_BLOCK_STEP_COUNT = 64
_CONE_BLOCK_STEP_COUNT = 8


@njit(inline="always")
def _clip_ray(
    rays: Array, ray: int, axis: int, start: int, stop: int, width: int
) -> tuple[int, int, int, int]:
    """Return the steps in `start:stop` inside the padded `width`, a position and its increment."""
    is_row_major = rays[ray, 0, 0] == 0 and rays[ray, 1, 0] == 1
    offset, slope = np.float64(rays[ray, 0, 1 - axis]), np.float64(rays[ray, 1, 1 - axis])
    if is_row_major != (axis == 0) or not (abs(offset) < _MAX_POSITION and abs(slope) <= 1):
        return 0, 0, 0, 0
    origin, increment, limit = int(offset * _ONE) + _ONE, int(slope * _ONE), (width - 1) * _ONE - 1
    first, last = origin + start * increment, origin + (stop - 1) * increment
    if max(first, last) < 0 or min(first, last) > limit:
        return 0, 0, 0, 0
    start += _count_outside_steps(first, increment, limit)
    stop -= _count_outside_steps(last, increment, limit)
    return start, stop, origin + start * increment, increment


@njit(inline="always")
def _count_outside_steps(position: int, increment: int, limit: int) -> int:
    distance = max(-position, position - limit)
    return (distance - 1) // abs(increment) + 1 if distance > 0 else 0


@njit(nogil=True, cache=True, error_model="numpy")
def trace_planar_rays(
    planes: Array,
    sums: Array,
    rays: Array,
    axis: int,
    ray_range: Range,
    step_range: Range,
    is_transposed: bool,
    lanes: tuple[int, ...],
) -> None:
    """Add to `sums` `(groups, rays, lanes)` from `planes` `(groups, steps, width, lanes)`.

    With `is_transposed`, add to `planes` from `sums`.
    """
    group_count, step_count, width, _ = planes.shape
    convert = planes.dtype.type
    for group in range(group_count):
        for block in range(step_range[0], step_range[1], _BLOCK_STEP_COUNT):
            block_stop = min(block + _BLOCK_STEP_COUNT, step_range[1])
            for ray in range(*ray_range):
                start, stop, position, increment = _clip_ray(
                    rays, ray, axis, block, block_stop, width
                )
                if start >= stop:
                    continue
                row = (group * step_count + start) * width
                total = load_vector(sums, group * len(rays) + ray, lanes)
                upper_total = create_zero_vector(total)  # a second sum halves the latency
                for _ in range(stop - start):
                    index = row + (position >> _FRACTION_BITS)
                    upper_weight = convert(position & (_ONE - 1)) * convert(1 / _ONE)
                    lower_weight = convert(1) - upper_weight
                    lower = load_vector(planes, index, lanes)
                    upper = load_vector(planes, index + 1, lanes)
                    if is_transposed:
                        store_vector(planes, index, add_scaled(lower, lower_weight, total))
                        store_vector(planes, index + 1, add_scaled(upper, upper_weight, total))
                    else:
                        total = add_scaled(total, lower_weight, lower)
                        upper_total = add_scaled(upper_total, upper_weight, upper)
                    position += increment
                    row += width
                if not is_transposed:
                    store_vector(sums, group * len(rays) + ray, add_scaled(total, 1, upper_total))


@njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
def trace_cone_rays(
    planes: Array,
    sums: Array,
    rays: Array,
    axis: int,
    ray_range: Range,
    step_range: Range,
    is_transposed: bool,
    heights: Array,
) -> None:
    """Add to `sums` `(images, rays, rows)` from `planes` `(images, steps, width, depth)`.

    With `is_transposed`, add to `planes` from `sums`. The detector rows of a ray share its path in
    the plane, so each step interpolates one profile along z, and then samples it for each row.
    """
    image_count, _, width, depth = planes.shape
    convert, middle = planes.dtype.type, (depth - 2) // 2 + 1
    # One more entry, so that a position at the upper border has an upper neighbour.
    profile = np.zeros(depth + 1, planes.dtype)
    indices, weights = np.empty(len(heights), np.uint32), np.empty(len(heights), planes.dtype)
    for image in range(image_count):
        for block in range(step_range[0], step_range[1], _CONE_BLOCK_STEP_COUNT):
            block_stop = min(block + _CONE_BLOCK_STEP_COUNT, step_range[1])
            for ray in range(*ray_range):
                start, stop, position, increment = _clip_ray(
                    rays, ray, axis, block, block_stop, width
                )
                totals = sums[image, ray]
                for step in range(start, stop):
                    index = position >> _FRACTION_BITS
                    upper_weight = convert(position & (_ONE - 1)) * convert(1 / _ONE)
                    lower_weight = convert(1) - upper_weight
                    lower, upper = planes[image, step, index], planes[image, step, index + 1]
                    scale = rays[ray, 0, 2] + convert(step) * rays[ray, 1, 2]
                    for row in range(len(heights)):
                        z = convert(middle) + scale * heights[row]
                        z = min(z, convert(depth - 1)) if z > 0 else convert(0)
                        indices[row] = np.int32(z)
                        weights[row] = z - convert(np.int32(z))
                    if is_transposed:
                        profile[:] = 0
                        for row in range(len(heights)):
                            profile[indices[row]] += (convert(1) - weights[row]) * totals[row]
                        for row in range(len(heights)):
                            profile[indices[row] + np.uint32(1)] += weights[row] * totals[row]
                        for level in range(depth):
                            lower[level] += lower_weight * profile[level]
                            upper[level] += upper_weight * profile[level]
                    else:
                        for level in range(depth):
                            profile[level] = (
                                lower_weight * lower[level] + upper_weight * upper[level]
                            )
                        for row in range(len(heights)):
                            below, above = (
                                profile[indices[row]],
                                profile[indices[row] + np.uint32(1)],
                            )
                            totals[row] += below + weights[row] * (above - below)
                    position += increment

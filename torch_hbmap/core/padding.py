"""Padding of the spatial axes, and the adjoint of symmetric padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.tensors import get_spatial_axes

#: The number of samples to add before and after each spatial axis.
Margins = Sequence[tuple[int, int]]


def crop_or_pad(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Crop or zero-pad the ends of the last axes of `x` to `shape`."""
    growth = [new - old for new, old in zip(shape, x.shape[-len(shape) :], strict=True)]
    if max(growth) <= 0:
        for axis, size in enumerate(shape, -len(shape)):
            x = x.narrow(axis, 0, size) if size < x.shape[axis] else x
        return x
    return torch.nn.functional.pad(x, [side for extra in growth[::-1] for side in (0, extra)])


def pad_zeros(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Zero-pad the negative `axis`."""
    return torch.nn.functional.pad(x, (0, 0) * (-1 - axis) + (before, after))


def pad_circular(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Pad `axis` periodically. The margins may exceed its length."""
    size = x.shape[axis]
    head, tail = (
        x.narrow(axis, size - before % size, before % size),
        x.narrow(axis, 0, after % size),
    )
    return torch.cat([head, *[x] * (before // size + 1 + after // size), tail], axis)


def add_at_offset(total: Tensor, x: Tensor, axis: int, start: int, weight: float) -> None:
    """Add weight·x to `total` in place, from index `start` along `axis`."""
    if torch.compiler.is_compiling():  # Inductor fuses padding better than writes to a slice
        total.add_(weight * pad_zeros(x, axis, start, total.shape[axis] - x.shape[axis] - start))
    else:
        total.narrow(axis, start, x.shape[axis]).add_(x, alpha=weight)


def pad_symmetric(x: Tensor, margins: Margins) -> Tensor:
    """Pad by reflection about the edges (c b a | a b c), as SciPy's "reflect" does."""
    for axis, margin in zip(get_spatial_axes(x), margins, strict=True):
        for before, after in _split_margins(x.shape[axis], *margin):
            first, last = x.narrow(axis, 0, before), x.narrow(axis, x.shape[axis] - after, after)
            x = torch.cat([first.flip(axis), x, last.flip(axis)], axis)
    return x


def fold_symmetric(x: Tensor, margins: Margins) -> Tensor:
    """Apply the adjoint of `pad_symmetric`: add each margin to its source samples."""
    x = x.clone()
    for axis, margin in zip(get_spatial_axes(x), margins, strict=True):
        for before, after in reversed(_split_margins(x.shape[axis] - sum(margin), *margin)):
            size = x.shape[axis] - before - after
            head, tail = x.narrow(axis, 0, before), x.narrow(axis, before + size, after)
            x = x.narrow(axis, before, size)
            add_at_offset(x, head.flip(axis), axis, 0, 1.0)
            add_at_offset(x, tail.flip(axis), axis, size - after, 1.0)
    return x.contiguous()


def _split_margins(size: int, before: int, after: int) -> list[tuple[int, int]]:
    """Split the margins into one pair for each reflection of an axis of length `size`."""
    starts = range(0, max(before, after), size)
    return [(max(min(before - k, size), 0), max(min(after - k, size), 0)) for k in starts]


def append_zero_channels(x: Tensor, channel_count: int) -> Tensor:
    """Return `x` followed by `channel_count` channels of zeros."""
    if not channel_count:
        return x
    return torch.cat([x, x.new_zeros(len(x), channel_count, *x.shape[2:])], 1)

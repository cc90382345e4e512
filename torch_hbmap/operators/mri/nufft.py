"""The non-uniform FFT, by Kaiser-Bessel interpolation on an oversampled grid (Beatty et al. 2005).

The interpolation is a sparse matrix, applied by `embedding_bag`: it runs on every device, is
deterministic, and has a gradient for its entries and so for the trajectory.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_hbmap.core.padding import pad_circular
from torch_hbmap.core.tensors import get_spatial_axes, safe_sqrt
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_linear
from torch_hbmap.operators.fourier import find_fast_size

_OVERSAMPLING, _KERNEL_WIDTH = 1.5, 6
_BETA = math.pi * math.sqrt((_KERNEL_WIDTH * (1 - 0.5 / _OVERSAMPLING)) ** 2 - 0.8)
# The kernel's integral over its width is about 1 after this factor.
_KERNEL_SCALE = _BETA / (_KERNEL_WIDTH * math.sinh(_BETA))


class Nufft(Operator):
    """y(k) = Σ x(n)·exp(−2πi·k·(n − size // 2)/size)/√pixels, for each channel.

    x is complex, and y is `(B, C, samples)`.

    Args:
        frequencies: k, `(samples, ndim)`, in cycles per field of view.
        shape: The spatial shape of x.
    """

    frequencies: Tensor
    apodisation: Tensor
    #: In 3-D, the kernel along the first axis. The matrix then covers only the other two, and is
    #: applied once for each plane under the kernel, which divides its memory by the kernel width.
    plane_weights: Tensor | None

    def __init__(self, frequencies: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.grid = tuple(find_fast_size(max(math.ceil(_OVERSAMPLING * n), 8)) for n in shape)
        indices = torch.zeros_like(frequencies[:, :1], dtype=torch.int32)
        weights, plane_weights = torch.ones_like(frequencies[:, :1]), None
        apodisation = frequencies.new_full((), math.prod(shape) ** -0.5)
        for axis, (size, grid_size) in enumerate(zip(shape, self.grid, strict=True)):
            cells, taps = _compute_taps(frequencies[:, axis] * (grid_size / size), grid_size)
            if axis == 0 and len(shape) == 3:
                indices, plane_weights = cells[:, :1], taps
            else:
                indices = (indices[:, :, None] * grid_size + cells[:, None]).flatten(1)
                weights = (weights[:, :, None] * taps[:, None]).flatten(1)
            apodisation = apodisation[..., None] / _compute_response(size, grid_size, frequencies)

        row_indices, row_length = indices.flatten(), indices.shape[1]
        sorted_indices, order = row_indices.sort(stable=True)
        self.interpolation = _SparseMatrix(
            row_indices, torch.full_like(indices[:, 0], row_length), weights.flatten()
        )
        self.spreading = _SparseMatrix(
            (order // row_length).int(),
            sorted_indices.bincount(minlength=math.prod(self.grid)),
            weights.flatten().index_select(0, order),
        )
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("apodisation", apodisation, persistent=False)
        self.register_buffer("plane_weights", plane_weights, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.frequencies.requires_grad:
            return self._transform(x)
        return apply_linear(self._transform, self._transform_adjoint, x)

    def adjoint(self, y: Tensor) -> Tensor:
        if self.frequencies.requires_grad:
            return self._transform_adjoint(y)
        return apply_linear(self._transform_adjoint, self._transform, y)

    def _transform(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(*x.shape[:2], *self.grid)
        x = x * self.apodisation.to(x.dtype)
        for image_region, grid_region in self._iterate_corners():
            padded[grid_region] = x[image_region]
        rows = _convert_to_rows(torch.fft.fftn(padded, dim=get_spatial_axes(x)))
        if self.plane_weights is None:
            samples = self.interpolation.multiply(rows)
        else:
            plane_size = math.prod(self.grid[1:])
            rows = pad_circular(rows, 0, 0, (_KERNEL_WIDTH - 1) * plane_size)
            samples = rows.new_zeros(len(self.frequencies), rows.shape[1])
            for plane, weights in enumerate(self.plane_weights.to(rows.dtype).split(1, 1)):
                samples.addcmul_(weights, self.interpolation.multiply(rows[plane * plane_size :]))
        return _convert_from_rows(samples, (*x.shape[:2], -1))

    def _transform_adjoint(self, y: Tensor) -> Tensor:
        samples = _convert_to_rows(y)
        if self.plane_weights is None:
            rows = self.spreading.multiply(samples)
        else:
            rows = samples.new_zeros(math.prod(self.grid), samples.shape[1])
            for plane, weights in enumerate(self.plane_weights.to(rows.dtype).split(1, 1)):
                spread = self.spreading.multiply(weights * samples)
                offset = plane * math.prod(self.grid[1:])
                rows[offset:] += spread[: len(rows) - offset]
                rows[:offset] += spread[len(rows) - offset :]
        spectrum = _convert_from_rows(rows, (*y.shape[:2], *self.grid))
        padded = torch.fft.ifftn(spectrum, dim=get_spatial_axes(spectrum), norm="forward")
        x = y.new_empty(*y.shape[:2], *self.shape)
        for image_region, grid_region in self._iterate_corners():
            x[image_region] = padded[grid_region]
        return x * self.apodisation.to(x.dtype)

    def _iterate_corners(self) -> Iterator[tuple[Any, Any]]:
        """Yield the regions of x, and those of the grid that put pixel `size // 2` at index 0."""
        halves = (
            [(slice(n // 2, n), slice(n - n // 2)), (slice(n // 2), slice(m - n // 2, m))]
            for n, m in zip(self.shape, self.grid, strict=True)
        )
        for corner in itertools.product(*halves):
            image_region, grid_region = zip(*corner, strict=True)
            yield (..., *image_region), (..., *grid_region)


class _SparseMatrix(nn.Module):
    """A real matrix in compressed rows."""

    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    def __init__(self, column_indices: Tensor, row_lengths: Tensor, values: Tensor) -> None:
        super().__init__()
        row_offsets = nn.functional.pad(row_lengths.cumsum(0), (1, 0)).int()
        self.register_buffer("column_indices", column_indices, persistent=False)
        self.register_buffer("row_offsets", row_offsets, persistent=False)
        self.register_buffer("values", values, persistent=False)

    def multiply(self, dense: Tensor) -> Tensor:
        """Return the product with a real matrix."""
        return nn.functional.embedding_bag(
            self.column_indices,
            dense,
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values.to(dense.dtype),
            include_last_offset=True,
        )


def _compute_taps(positions: Tensor, grid_size: int) -> tuple[Tensor, Tensor]:
    """Return the grid cells around each position and the kernel there, as `(samples, width)`."""
    steps = torch.arange(_KERNEL_WIDTH, device=positions.device)
    cells = (positions.detach() - _KERNEL_WIDTH / 2).ceil()[:, None] + steps
    offsets = (cells - positions[:, None]) * (2 / _KERNEL_WIDTH)
    # Subtracting 1 makes the kernel continuous at its ends.
    taps = torch.i0(_BETA * safe_sqrt((1 - offsets.square()).relu())) - 1
    return cells.int() % grid_size, _KERNEL_SCALE * taps


def _compute_response(size: int, grid_size: int, like: Tensor) -> Tensor:
    """Return the Fourier transform of the kernel at each pixel of an axis."""
    pixels = torch.arange(size, dtype=like.dtype, device=like.device) - size // 2
    cycles = pixels * (_KERNEL_WIDTH / grid_size)
    root = (_BETA**2 - (math.pi * cycles).square()).sqrt()
    return _KERNEL_SCALE * _KERNEL_WIDTH * (root.sinh() / root - cycles.sinc())


def _convert_to_rows(values: Tensor) -> Tensor:
    """Return complex `(B, C, *points)` as real `(points, 2·B·C)`."""
    columns = values.resolve_conj().flatten(0, 1).flatten(1).T.contiguous()
    return torch.view_as_real(columns).flatten(1)


def _convert_from_rows(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `_convert_to_rows`."""
    return torch.view_as_complex(rows.unflatten(1, (-1, 2))).T.contiguous().view(shape)

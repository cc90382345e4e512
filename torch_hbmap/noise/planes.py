"""The layout in which noise is analysed: planes of decorrelated channels, split into bands."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from torch_hbmap.core.results import GROUP_COUNT
from torch_hbmap.operators.fourier import find_fast_size

#: Shorter axes are not filtered, and channels with fewer values are not analysed.
MIN_AXIS_LENGTH, MIN_VALUE_COUNT = 16, 256
# The centre of the finest band in cycles per pixel, and the ratio between neighbouring centres.
_FINEST_FREQUENCY, _BAND_RATIO = 0.66, 1.62
_MARGIN = 8


@dataclass(frozen=True)
class PlaneLayout:
    """Views `(B, C, *spatial)` as real `(B, K, planes, height, width)`.

    K is C, or 2C for complex data. A plane spans the last two long axes, or has a height of 1.
    """

    shape: torch.Size  #: of the spatial axes
    plane_axes: tuple[int, ...]
    is_complex: bool

    @classmethod
    def create(cls, y: Tensor) -> Self | None:
        """Return the layout of `y`, or None if `y` is too small to analyse."""
        axes = [axis for axis in range(2, y.ndim) if y.shape[axis] >= MIN_AXIS_LENGTH]
        if not axes or y.shape[2:].numel() < MIN_VALUE_COUNT:
            return None
        return cls(y.shape[2:], tuple(axes[-2:]), y.is_complex())

    def split(self, y: Tensor) -> Tensor:
        """Return the planes of `y`."""
        y = torch.cat([y.real, y.imag], 1) if y.is_complex() else y
        y = y.movedim(self.plane_axes, self._get_last_axes())
        height = y.shape[-2] if len(self.plane_axes) == 2 else 1
        return y.reshape(*y.shape[:2], -1, height, y.shape[-1])

    def merge(self, planes: Tensor) -> Tensor:
        """Return `(B, K, *spatial)`, with any imaginary parts still as channels."""
        others = [n for axis, n in enumerate(self.shape, 2) if axis not in self.plane_axes]
        sizes = [self.shape[axis - 2] for axis in self.plane_axes]
        y = planes.reshape(*planes.shape[:2], *others, *sizes)
        return y.movedim(self._get_last_axes(), self.plane_axes)

    def restore(self, planes: Tensor) -> Tensor:
        """Invert `split`."""
        y = self.merge(planes)
        return torch.complex(*y.chunk(2, 1)) if self.is_complex else y

    def _get_last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.plane_axes), 0))


def compute_channel_basis(planes: Tensor) -> Tensor:
    """Return the principal axes of the fine detail, as the columns of `(B, K, K)`."""
    if planes.shape[1] == 1:
        return planes.new_ones(len(planes), 1, 1)
    details = planes.diff(dim=-1)
    details = (details.diff(dim=-2) if planes.shape[-2] > 1 else details).flatten(2)
    covariance = (details @ details.mT / details.shape[2]).nan_to_num(0.0, 0.0, 0.0)
    basis: Tensor = torch.linalg.eigh(covariance.cpu()).eigenvectors.to(planes.device)
    # The sign keeps the largest entry positive, so that a component grows with the intensity.
    return basis * basis.take_along_dim(basis.abs().argmax(1, keepdim=True), 1).sign()


def mix_channels(matrix: Tensor, planes: Tensor) -> Tensor:
    """Multiply the channels of each sample by its `(K, K)` matrix."""
    if matrix.shape[1] == 1:
        return matrix[..., None, None] * planes
    return (matrix @ planes.flatten(2)).unflatten(2, planes.shape[2:])  # type: ignore[no-any-return]


def create_band_windows(grid: tuple[int, int], like: Tensor) -> Tensor:
    """Return the power responses of the bands, finest first, on the `rfft2` grid.

    There are `GROUP_COUNT` bands and a low-pass remainder, which sum to 1.
    """
    rows, columns = _get_frequencies(grid, like)
    radius = torch.hypot(rows, columns).clamp_min(1e-4)
    position = ((_FINEST_FREQUENCY / radius).log() / math.log(_BAND_RATIO)).clamp(0, GROUP_COUNT)
    centres = torch.arange(GROUP_COUNT + 1, device=like.device)[:, None, None]
    return (1 - (position - centres).abs()).relu_()


def compute_band_energies(planes: Tensor) -> Tensor:
    """Return the mean square of `(N, height, width)` in each band and block of 16 values.

    The result is `(N, GROUP_COUNT + 1, rows, columns)`, and σ² on average for white noise. The
    last band is the corner of the spectrum, where images have the least energy.
    """
    height, width = planes.shape[1:]
    top = _MARGIN if height > 1 else 0
    grid = find_fast_size(height + 2 * top), find_fast_size(width + 2 * _MARGIN)
    padding = _MARGIN, grid[1] - width - _MARGIN, top, grid[0] - height - top
    spectrum = torch.fft.rfft2(nn.functional.pad(planes, padding, mode="reflect"))
    rows, columns = _get_frequencies(grid, planes)
    windows = create_band_windows(grid, planes)
    windows[-1] = (math.pi * rows).sin() ** 8 * (math.pi * columns).sin() ** 8
    energies = []
    for gain in (windows / windows.mean((1, 2), keepdim=True)).sqrt_():
        band = torch.fft.irfft2(spectrum * gain, grid)
        energies.append(
            pool_blocks(band[:, top : top + height, _MARGIN : _MARGIN + width].square())
        )
    return torch.stack(energies, 1)


def pool_blocks(values: Tensor) -> Tensor:
    """Average over blocks of 4×4 values, or of 16 values of a 1-D signal."""
    return nn.functional.avg_pool2d(values, 4 if values.shape[-2] > 1 else (1, 16), ceil_mode=True)


def get_cell_shape(height: int) -> tuple[int, int]:
    """Return the shape of the cells of 64 values for which the network predicts a variance."""
    return (8, 8) if height > 1 else (1, 64)


def _get_frequencies(grid: tuple[int, int], like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and column frequencies. A 1-D signal is placed on the diagonal."""
    columns = torch.fft.rfftfreq(grid[1], dtype=like.dtype, device=like.device)[None]
    if grid[0] == 1:
        return columns, columns
    return torch.fft.fftfreq(grid[0], dtype=like.dtype, device=like.device)[:, None], columns

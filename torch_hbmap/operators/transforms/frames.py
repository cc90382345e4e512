"""Shift-invariant tight frames, without their low-pass band."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import check_count
from torch_hbmap.operators.transforms.filter_bank import create_cosine_filters
from torch_hbmap.operators.transforms.taps import (
    PeriodicStencil,
    add_shifted_copies,
    compute_power_response,
    convolve_periodic,
)
from torch_hbmap.operators.transforms.wavelet import load_orthogonal_wavelet


class _SeparableFrame(PeriodicStencil):
    """All tensor products of periodic 1-D filters along the axes: `(B, C, bands, *spatial)`.

    The first filter is the low-pass one. Its band feeds the next level, and the last is omitted,
    so that a prior ignores the mean. With it, ΨᴴΨ would be I.
    """

    def __init__(self, filters: Sequence[Sequence[float]], levels: int) -> None:
        super().__init__()
        scale = len(filters) ** -0.5
        self.filters = [[scale * tap for tap in taps] for taps in filters]
        self.levels = check_count("levels", levels)

    def _compute_power(self, frequencies: Sequence[Tensor]) -> Tensor:
        low_pass = frequencies[0].new_ones(())
        for level in range(self.levels):
            for f in frequencies:
                low_pass = low_pass * compute_power_response(self.filters[0], 2**level * f)
        return (1 - low_pass).relu()

    def check_measurement(self, y: Tensor) -> None:
        if y.ndim < 4 or y.shape[2] != self.levels * (len(self.filters) ** (y.ndim - 3) - 1):
            raise InputError(
                f"y has shape {tuple(y.shape)}, which is not an output shape of {self}."
            )

    def _analyse(self, x: Tensor) -> Tensor:
        axes, band_count = get_spatial_axes(x), len(self.filters) ** (x.ndim - 2) - 1
        bands = allocate_buffer(x, (*x.shape[:2], self.levels * band_count, *x.shape[2:]))
        for level in range(self.levels):
            # The last axis is the slowest to wrap, so it is filtered first, with the fewest planes.
            planes = [x]
            for axis in axes[:0:-1]:
                planes = [
                    convolve_periodic(p, taps, 2**level, axis)
                    for p in planes
                    for taps in self.filters
                ]
            for k, (plane, taps) in enumerate(itertools.product(planes, self.filters)):
                if k:
                    convolve_periodic(
                        plane, taps, 2**level, axes[0], bands.select(2, level * band_count + k - 1)
                    )
                elif level + 1 < self.levels:
                    x = convolve_periodic(plane, taps, 2**level, axes[0])
        return bands

    def _synthesise(self, bands: Tensor) -> Tensor:
        low_pass = None
        for level, details in reversed(list(enumerate(bands.chunk(self.levels, 2)))):
            planes = [low_pass, *details.unbind(2)]
            for axis in get_spatial_axes(bands.select(2, 0)):
                starts = range(0, len(planes), size := len(self.filters))
                planes = [self._merge_planes(planes[k : k + size], level, axis) for k in starts]
            (low_pass,) = planes
        assert low_pass is not None
        return low_pass

    def _merge_planes(self, planes: Sequence[Tensor | None], level: int, axis: int) -> Tensor:
        """Apply the adjoint of filtering one plane with every filter. None denotes zeros."""
        first, *others = (
            (p, f) for p, f in zip(planes, self.filters, strict=True) if p is not None
        )
        total = convolve_periodic(*first, -(2**level), axis)
        for plane, taps in others:
            add_shifted_copies(total, plane, taps, -(2**level), axis)
        return total


class UndecimatedWavelet(_SeparableFrame):
    """The detail bands of the stationary wavelet transform, finest level first, for any size.

    Args:
        name: An orthogonal wavelet of PyWavelets.
        levels: The number of levels, each of which has 2^axes − 1 bands.
    """

    def __init__(self, name: str = "haar", levels: int = 1) -> None:
        wavelet = load_orthogonal_wavelet(name)
        super().__init__([wavelet.dec_lo, wavelet.dec_hi], levels)
        self.name = name

    def extra_repr(self) -> str:
        return f"name={self.name!r}, levels={self.levels}"


class LocalDCT(_SeparableFrame):
    """The cosine transform of the patch at every position, without its mean.

    Args:
        size: The width of a patch along each axis.
    """

    def __init__(self, size: int = 4) -> None:
        if check_count("size", size) < 2:
            raise InputError(f"size must be at least 2, not {size}.")
        super().__init__(create_cosine_filters(size, 1).tolist(), levels=1)

    def extra_repr(self) -> str:
        return f"size={len(self.filters)}"

"""The paper's analysis operator Ψ."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import check_count
from torch_hbmap.operators.transforms.difference import check_bands
from torch_hbmap.operators.transforms.taps import (
    PeriodicStencil,
    add_shifted_copies,
    compute_power_response,
    convolve_periodic,
)

# Daubechies' four-tap filters, PyWavelets' db2.
_ROOT3 = math.sqrt(3)
_LOW_PASS_TAPS = tuple(
    tap / math.sqrt(32) for tap in (1 - _ROOT3, 3 - _ROOT3, 3 + _ROOT3, 1 + _ROOT3)
)
HIGH_PASS_TAPS = (-_LOW_PASS_TAPS[3], _LOW_PASS_TAPS[2], -_LOW_PASS_TAPS[1], _LOW_PASS_TAPS[0])


class DirectionalWavelet(PeriodicStencil):
    """Undecimated, periodic Daubechies-4 details along each axis, with no diagonal band.

    Level j applies the high-pass filter along one axis at a time, with its taps 2^(j−1) apart, to
    the image after the low-pass filters of the finer levels. Each band's impulse response is scaled
    to a largest tap of 4^(−j), as in the code of Deledalle, Vaiter, Fadili and Peyré (2014), which
    the paper used. The output is `(B, C, levels·axes, *spatial)`, finest level first.
    """

    def __init__(self, levels: int = 1) -> None:
        super().__init__()
        self.levels = check_count("levels", levels)
        if levels > 12:
            raise InputError(f"levels must be at most 12, not {levels}. The paper uses 1.")
        # The filters are separable, so a band's largest tap is a product of one peak per axis.
        self.peaks: list[tuple[float, float]] = []
        low_pass = torch.zeros(3 * 2**levels, dtype=torch.float64, device="cpu")
        low_pass[0] = 1.0
        for level in range(levels):
            detail = convolve_periodic(low_pass, HIGH_PASS_TAPS, 2**level, -1)
            self.peaks.append((detail.abs().max().item(), low_pass.abs().max().item()))
            low_pass = convolve_periodic(low_pass, _LOW_PASS_TAPS, 2**level, -1)

    def check_measurement(self, y: Tensor) -> None:
        check_bands(y, type(self).__name__, bands_per_axis=self.levels)

    def extra_repr(self) -> str:
        return f"levels={self.levels}"

    def _compute_high_pass_taps(self, level: int, axis_count: int) -> list[float]:
        high_pass_peak, low_pass_peak = self.peaks[level]
        return [
            tap / (4 ** (level + 1) * high_pass_peak * low_pass_peak ** (axis_count - 1))
            for tap in HIGH_PASS_TAPS
        ]

    def _analyse(self, x: Tensor) -> Tensor:
        axes = get_spatial_axes(x)
        bands = allocate_buffer(x, (*x.shape[:2], self.levels * len(axes), *x.shape[2:]))
        for level in range(self.levels):
            for axis in axes if level else ():
                x = convolve_periodic(x, _LOW_PASS_TAPS, 2 ** (level - 1), axis)
            taps = self._compute_high_pass_taps(level, len(axes))
            for k, axis in enumerate(axes, level * len(axes)):
                convolve_periodic(x, taps, 2**level, axis, out=bands.select(2, k))
        return bands

    def _synthesise(self, bands: Tensor) -> Tensor:
        x = allocate_buffer(bands, (*bands.shape[:2], *bands.shape[3:])).zero_()
        axes = get_spatial_axes(x)
        for level in reversed(range(self.levels)):
            taps = self._compute_high_pass_taps(level, len(axes))
            for k, axis in enumerate(axes, level * len(axes)):
                add_shifted_copies(x, bands.select(2, k), taps, -(2**level), axis)
            for axis in axes if level else ():
                x = convolve_periodic(x, _LOW_PASS_TAPS, -(2 ** (level - 1)), axis)
        return x

    def _compute_power(self, frequencies: Sequence[Tensor]) -> Tensor:
        total, low_pass = frequencies[0].new_zeros(()), frequencies[0].new_ones(())
        for level in range(self.levels):
            taps = self._compute_high_pass_taps(level, len(frequencies))
            for f in frequencies:
                total = total + low_pass * compute_power_response(taps, 2**level * f)
            for f in frequencies:
                low_pass = low_pass * compute_power_response(_LOW_PASS_TAPS, 2**level * f)
        return total

"""The wavelet transform of a signal that is extended beyond its borders, built on ptwt.

ptwt's synthesis is the adjoint of its analysis only for zero extension, and its own extensions
need a minimum size. Each level therefore extends the signal by indexing, which has an exact
adjoint, and then calls ptwt with `mode="zero"`.

Only the n coefficients centred inside a signal of n samples are kept. The others repeat the border
samples, and each level would repeat them again: with four levels of "db4", ‖Ψ‖² would then exceed
200, and a prior would flatten the borders of an image.
"""

import itertools
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torch_hbmap.core.padding import crop_or_pad, pad_zeros

# Covers the tolerance of the eigenvalue solver, and its use of a smaller image.
_NORM_SAFETY_FACTOR = 1.02


class ExtendedWaveletTransform(NamedTuple):
    """A transform of real `(B, C, *spatial)` tensors whose output has the shape of its input."""

    filter_bank: tuple[tuple[float, ...], ...]  #: as in `pywt.Wavelet`
    levels: int
    boundary: str
    #: For even and odd sizes, the first low-pass and high-pass coefficient of `pywt.dwt` to keep.
    band_starts: tuple[tuple[int, ...], ...]

    @classmethod
    def from_wavelet(cls, wavelet: Any, levels: int, boundary: str) -> Self:
        """Create the transform for a `pywt.Wavelet`."""
        sizes = 2 * wavelet.dec_len, 2 * wavelet.dec_len + 1
        band_starts = tuple(_select_band_starts(wavelet, boundary, size) for size in sizes)
        return cls(tuple(map(tuple, wavelet.filter_bank)), levels, boundary, band_starts)

    def apply(self, x: Tensor, adjoint: bool) -> Tensor:
        """Apply the transform or its adjoint."""
        result = x.clone(memory_format=torch.contiguous_format)
        transform_signals = self._merge_bands if adjoint else self._split_bands
        for level in reversed(range(self.levels)) if adjoint else range(self.levels):
            approximation = crop_or_pad(result, [-(-size // 2**level) for size in x.shape[2:]])
            lines = approximation
            for _ in range(x.ndim - 2):
                if lines.shape[-1] > 1:
                    lines = transform_signals(lines.flatten(0, -2)).view(lines.shape)
                lines = lines.movedim(-1, 2)
            if lines.numel() > x.shape[0] * x.shape[1]:
                approximation.copy_(lines)
        return result

    def _split_bands(self, signals: Tensor) -> Tensor:
        """Return the low-pass coefficients of each row, followed by its high-pass coefficients."""
        import ptwt

        size = signals.shape[1]
        indices = self._compute_extension_indices(size, signals.device)
        extended = pad_zeros(signals, -1, 0, 1).gather(1, indices.expand(len(signals), -1))
        bands = ptwt.wavedec(extended, self._create_wavelet(signals), mode="zero", level=1)
        pairs = zip(bands, self._get_band_windows(size), strict=True)
        return torch.cat([band.narrow(1, *window) for band, window in pairs], 1)

    def _merge_bands(self, coefficients: Tensor) -> Tensor:
        """Apply the adjoint of `_split_bands`."""
        import ptwt

        row_count, size = coefficients.shape
        indices = self._compute_extension_indices(size, coefficients.device)
        band_size = (len(indices) + len(self.filter_bank[0]) - 1) // 2
        windows = self._get_band_windows(size)
        halves = coefficients.split_with_sizes([length for _, length in windows], 1)
        bands = [
            pad_zeros(half, -1, start, band_size - start - length)
            for half, (start, length) in zip(halves, windows, strict=True)
        ]
        extended = ptwt.waverec(bands, self._create_wavelet(coefficients))
        signals = coefficients.new_zeros(row_count, size + 1)
        return signals.scatter_add_(1, indices.expand(row_count, -1), extended)[:, :size]

    def _get_band_windows(self, size: int) -> list[tuple[int, int]]:
        """Return the start and length of the kept part of each band of the extended signal."""
        offset = len(self.filter_bank[0]) // 2 - 1
        low_start, high_start = self.band_starts[size % 2]
        return [(offset + low_start, (size + 1) // 2), (offset + high_start, size // 2)]

    def _compute_extension_indices(self, size: int, device: torch.device) -> Tensor:
        """Return the source index of each sample of the extended signal; `size` denotes zero."""
        margin = len(self.filter_bank[0]) - 2
        positions = torch.arange(-margin, size + margin + size % 2, device=device)
        if self.boundary == "zero":
            return positions.clamp(-1, size) % (size + 1)
        repeats_edge = int(self.boundary == "symmetric")
        period = 2 * (size - 1 + repeats_edge)
        return (positions % period).minimum((-repeats_edge - positions) % period)

    def _create_wavelet(self, like: Tensor) -> Any:
        import ptwt

        return ptwt.WaveletTensorTuple(*_get_filters(self.filter_bank, like.dtype, like.device))


@lru_cache(maxsize=256)
def compute_squared_norm_bound(transform: ExtendedWaveletTransform, shape: torch.Size) -> float:
    """Return an upper bound on ‖Ψ‖² for images of `shape`, by Lanczos iteration on the CPU.

    ΨᴴΨ differs from I only near the borders. Power iteration would be slow to find these few
    eigenvectors, and a smaller image with the same parity at each level has the same ones.
    """
    import numpy as np
    from scipy.sparse.linalg import LinearOperator, eigsh

    stride = 2**transform.levels
    sizes = [min(size, len(transform.filter_bank[0]) * stride + size % stride) for size in shape]
    if (pixel_count := int(np.prod(sizes))) == 1:
        return 1.0

    def multiply(vector: Any) -> Any:
        coefficients = transform.apply(torch.from_numpy(vector).view(1, 1, *sizes), adjoint=False)
        return transform.apply(coefficients, adjoint=True).flatten().numpy()

    gram = LinearOperator((pixel_count, pixel_count), multiply, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(pixel_count)
    (eigenvalue,) = eigsh(gram, 1, v0=start, tol=1e-4, return_eigenvectors=False)
    # Rounding removes the dependence on ARPACK's random restarts.
    return _NORM_SAFETY_FACTOR * round(float(eigenvalue), 3)


def _select_band_starts(wavelet: Any, boundary: str, size: int) -> tuple[int, ...]:
    """Return the starts near the filters' delays that give the best-conditioned level."""
    import numpy as np
    import pywt

    low, high = pywt.dwt(np.eye(size), wavelet, boundary, axis=0)
    candidates = []
    for taps in (wavelet.dec_lo, wavelet.dec_hi):
        centred_start = int(np.square(taps) @ np.arange(len(taps))) // 2
        candidates.append(range(max(centred_start - 1, 0), min(centred_start + 2, len(taps) // 2)))

    def compute_condition_number(starts: tuple[int, ...]) -> float:
        rows = low[starts[0] :][: (size + 1) // 2], high[starts[1] :][: size // 2]
        # Rounding resolves ties identically on every platform.
        return round(float(np.linalg.cond(np.vstack(rows))), 6)

    return min(itertools.product(*candidates), key=compute_condition_number)


@lru_cache(maxsize=256)
def _get_filters(
    filter_bank: tuple[tuple[float, ...], ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the filter bank on `device`, which ptwt would otherwise upload in every call."""
    return torch.tensor(filter_bank, dtype=dtype, device=device)

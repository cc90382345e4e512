"""The bases that diagonalise shift-invariant operators."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_hbmap.core.padding import crop_or_pad, pad_zeros
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.operators.autograd import apply_to_parts
from torch_hbmap.operators.gram import Gram


def find_fast_size(size: int) -> int:
    """Return the smallest even 2ᵃ3ᵇ5ᶜ that is at least `size`, or 1 if `size` is 1."""
    return next(n for n in itertools.count(size) if size == 1 or (n % 2 == 0 and 30**32 % n == 0))


def create_fourier_gram(eigenvalues: Tensor, like: Tensor) -> Gram:
    """Return the Gram matrix of a periodic filter with this power on the full FFT grid.

    A grid larger than x pads it with zeros, which is valid only for a bound.
    """
    axes, grid, shape = get_spatial_axes(like), eigenvalues.shape[2 - like.ndim :], like.shape[2:]
    fft, inverse = (torch.fft.fftn, torch.fft.ifftn)
    if not like.is_complex():
        fft, inverse = (torch.fft.rfftn, torch.fft.irfftn)
        eigenvalues = eigenvalues[..., : grid[-1] // 2 + 1].contiguous()
    return Gram(
        eigenvalues,
        lambda x: fft(crop_or_pad(x, grid), dim=axes, norm="ortho"),
        lambda z: crop_or_pad(inverse(z, grid, axes, "ortho"), shape),
        _compute_frequencies(eigenvalues, grid),
        tuple(grid),
    )


def create_cosine_gram(eigenvalues: Tensor) -> Gram:
    """Return the Gram matrix of a symmetric filter with mirrored borders, in the DCT-II basis."""
    maps = partial(apply_to_parts, _compute_dct), partial(apply_to_parts, _compute_inverse_dct)
    return Gram(
        eigenvalues, *maps, _compute_frequencies(eigenvalues, [2 * n for n in eigenvalues.shape])
    )


def _compute_frequencies(eigenvalues: Tensor, periods: Sequence[int]) -> tuple[Tensor, ...]:
    options: Any = {"dtype": eigenvalues.dtype, "device": eigenvalues.device}
    return tuple(
        torch.arange(eigenvalues.shape[axis], **options).view(-1, *[1] * (-1 - axis)) / period
        for axis, period in enumerate(periods, -len(periods))
    )


def _compute_dct(x: Tensor) -> Tensor:
    """The orthonormal DCT-II over the spatial axes, by one real FFT each (Makhoul 1980)."""
    for _ in get_spatial_axes(x):
        size = x.shape[-1]
        folded = torch.cat([x[..., ::2], x[..., 1::2].flip(-1)], -1)
        half = torch.fft.rfft(folded) * _compute_twiddle_factors(x)
        upper = -half.imag[..., 1 : (size + 1) // 2].flip(-1)
        x = torch.cat([half.real, upper], -1).movedim(-1, 2)
    return x.contiguous()


def _compute_inverse_dct(z: Tensor) -> Tensor:
    """The transpose, and so the inverse, of `_compute_dct`."""
    for _ in get_spatial_axes(z):
        size, even_count = z.shape[-1], (z.shape[-1] + 1) // 2
        upper = pad_zeros(-z[..., even_count:].flip(-1), -1, 1, 0)
        half = torch.complex(z[..., : size // 2 + 1].contiguous(), upper.contiguous())
        folded = torch.fft.irfft(half * _compute_twiddle_factors(z).reciprocal(), size)
        x = z.new_empty(z.shape)
        x[..., ::2], x[..., 1::2] = folded[..., :even_count], folded[..., even_count:].flip(-1)
        z = x.movedim(-1, 2)
    return z.contiguous()


def _compute_twiddle_factors(like: Tensor) -> Tensor:
    size = like.shape[-1]
    k = torch.arange(size // 2 + 1, dtype=like.dtype, device=like.device)
    return torch.polar(((1 + k.sign()) / size).sqrt(), -math.pi * k / (2 * size))

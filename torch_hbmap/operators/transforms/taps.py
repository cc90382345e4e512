"""Short periodic filters along one axis."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.padding import pad_circular
from torch_hbmap.operators.fourier import create_fourier_gram
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.transforms.stencil import Stencil


class PeriodicStencil(Stencil):
    """A stencil that wraps around, and so is diagonal in the Fourier basis of x's own grid."""

    def gram(self, like: Tensor) -> Gram:
        basis = create_fourier_gram(like.real.new_empty(()).expand(like.shape[2:]), like)
        return basis._replace(eigenvalues=self._compute_power(basis.frequencies))

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor | None:
        return self._compute_power(basis.frequencies) if basis.period == like.shape[2:] else None

    @abstractmethod
    def _compute_power(self, frequencies: Sequence[Tensor]) -> Tensor:
        """Return the sum of the bands' power responses on a grid of frequencies."""


def compute_power_response(taps: Sequence[float], frequency: Tensor) -> Tensor:
    """Return the squared modulus of a filter's response."""
    angles = 2 * math.pi * frequency[..., None] * torch.arange(len(taps), device=frequency.device)
    weights = frequency.new_tensor(taps)
    return (angles.cos() @ weights).square() + (angles.sin() @ weights).square()


def convolve_periodic(
    x: Tensor, taps: Sequence[float], dilation: int, axis: int, out: Tensor | None = None
) -> Tensor:
    """Periodic convolution by shifted adds, faster than `conv2d` and FFTs for a few taps.

    A negative dilation gives the adjoint.
    """
    out = allocate_buffer(x) if out is None else out
    if torch.compiler.is_compiling():
        return add_shifted_copies(out.zero_(), x, taps, dilation, axis)
    return add_shifted_copies(torch.mul(x, taps[0], out=out), x, taps, dilation, axis, first_tap=1)


def add_shifted_copies(
    total: Tensor, x: Tensor, taps: Sequence[float], dilation: int, axis: int, first_tap: int = 0
) -> Tensor:
    """total += Σ taps[k]·roll(x, k·dilation) from k = first_tap on, with no copy of x."""
    size = x.shape[axis]
    if torch.compiler.is_compiling():  # Inductor fuses slice reads better than slice writes
        margin = (len(taps) - 1) * abs(dilation)
        wrapped = pad_circular(
            x, axis, margin if dilation > 0 else 0, 0 if dilation > 0 else margin
        )
        starts = {
            k: (margin if dilation > 0 else 0) - k * dilation for k in range(first_tap, len(taps))
        }
        return total.add_(
            sum(taps[k] * wrapped.narrow(axis, start, size) for k, start in starts.items())
        )
    for k in range(first_tap, len(taps)):
        if (shift := k * dilation % size) == 0:
            total.add_(x, alpha=taps[k])
            continue
        wrapped, shifted = total.split_with_sizes((shift, size - shift), axis)
        body, tail = x.split_with_sizes((size - shift, shift), axis)
        shifted.add_(body, alpha=taps[k])
        wrapped.add_(tail, alpha=taps[k])
    return total

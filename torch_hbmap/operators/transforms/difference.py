"""The discrete gradient."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.padding import add_at_offset, pad_zeros
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import check_positive
from torch_hbmap.operators.fourier import create_cosine_gram
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.transforms.stencil import Stencil


class FiniteDifference(Stencil):
    """Forward differences along each spatial axis, as bands: `(B, C, axes, *spatial)`.

    The last difference along each axis is zero, so opposite borders do not interact.

    Args:
        spacing: The distance between samples along each axis; by default, 1.
    """

    def __init__(self, spacing: Sequence[float] | None = None) -> None:
        super().__init__()
        for distance in () if spacing is None else spacing:
            check_positive("spacing", distance)
        self.spacing = None if spacing is None else tuple(map(float, spacing))

    def gram(self, like: Tensor) -> Gram | None:
        basis = create_cosine_gram(like.real.new_empty(()).expand(like.shape[2:]))
        return basis._replace(eigenvalues=self.power_bound(basis, like))

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor:
        # Wrapping around, or into padding, only adds differences.
        pairs = zip(basis.frequencies, self._compute_scales(like), strict=True)
        return reduce(torch.add, [(2 * scale * (math.pi * f).sin()).square() for f, scale in pairs])

    def squared_norm(self, like: Tensor) -> float:
        return sum(4 * scale**2 for scale in self._compute_scales(like))

    def check_measurement(self, y: Tensor) -> None:
        check_bands(y, type(self).__name__, bands_per_axis=1)

    def _compute_scales(self, x: Tensor) -> list[float]:
        if self.spacing is not None and len(self.spacing) != x.ndim - 2:
            raise InputError(
                f"spacing has {len(self.spacing)} values, but x has {x.ndim - 2} spatial axes."
            )
        return [1 / distance for distance in self.spacing or [1.0] * (x.ndim - 2)]

    def _analyse(self, x: Tensor) -> Tensor:
        bands = allocate_buffer(x, (*x.shape[:2], x.ndim - 2, *x.shape[2:]))
        for k, (axis, scale) in enumerate(
            zip(get_spatial_axes(x), self._compute_scales(x), strict=True)
        ):
            band, last = bands.select(2, k), x.shape[axis] - 1
            if torch.compiler.is_compiling():
                band.copy_(pad_zeros(x.diff(dim=axis), axis, 0, 1))
            else:
                torch.sub(
                    x.narrow(axis, 1, last), x.narrow(axis, 0, last), out=band.narrow(axis, 0, last)
                )
                band.select(axis, last).zero_()
            if scale != 1:
                band.mul_(scale)
        return bands

    def _synthesise(self, bands: Tensor) -> Tensor:
        x = allocate_buffer(bands, (*bands.shape[:2], *bands.shape[3:])).zero_()
        for band, axis, scale in zip(
            bands.unbind(2), get_spatial_axes(x), self._compute_scales(x), strict=True
        ):
            interior = band.narrow(axis, 0, x.shape[axis] - 1)
            add_at_offset(x, interior, axis, 1, scale)
            add_at_offset(x, interior, axis, 0, -scale)
        return x


class LumaChromaDifference(FiniteDifference):
    """`FiniteDifference` of x, after its chroma is multiplied by `chroma_weight`.

    The luma is the mean of the channels, and the chroma is the deviation of each channel from it.
    """

    def __init__(self, spacing: Sequence[float] | None, chroma_weight: float) -> None:
        super().__init__(spacing)
        check_positive("chroma_weight", chroma_weight)
        self.chroma_weight = float(chroma_weight)

    def gram(self, like: Tensor) -> None:
        return None

    def power_bound(self, basis: Gram, like: Tensor) -> Tensor:
        return self._get_squared_gain(like) * super().power_bound(basis, like)

    def squared_norm(self, like: Tensor) -> float:
        return self._get_squared_gain(like) * super().squared_norm(like)

    def _get_squared_gain(self, like: Tensor) -> float:
        return max(self.chroma_weight, 1) ** 2 if like.shape[1] > 1 else 1

    def _analyse(self, x: Tensor) -> Tensor:
        return super()._analyse(self._scale_chroma(x))

    def _synthesise(self, bands: Tensor) -> Tensor:
        return self._scale_chroma(super()._synthesise(bands))

    def _scale_chroma(self, x: Tensor) -> Tensor:
        return torch.lerp(x.mean(1, keepdim=True), x, self.chroma_weight)


def check_bands(y: Tensor, operator_name: str, bands_per_axis: int) -> None:
    """Require `(B, C, bands, *spatial)`, with `bands_per_axis` bands for each spatial axis."""
    if not 4 <= y.ndim <= 6 or y.shape[2] != bands_per_axis * (y.ndim - 3):
        raise InputError(
            f"y has shape {tuple(y.shape)}, but {operator_name} expects (batch, channels, bands, "
            f"*spatial), with {bands_per_axis} band(s) for each spatial axis."
        )

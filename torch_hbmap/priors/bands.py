"""Identification of the band axes of Ψx, for penalties that couple the bands at each position."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.operators import Operator
from torch_hbmap.operators.verification import detect_sample_dependence
from torch_hbmap.priors.base import Prior


def infer_band_axes(transform: Operator, x: Tensor, z: Tensor) -> tuple[int, ...]:
    """Return the axes of `z = transform(x)` that are neither batch, channel nor spatial axes.

    Declared bands follow the channel axis. Undeclared bands may precede or follow the spatial axes,
    which are identified by their sizes.
    """
    band_count, spatial_shape = z.ndim - x.ndim, x.shape[2:]
    if transform.has_bands:
        return tuple(range(2, 2 + max(band_count, 1)))
    if band_count <= 0 and z.ndim > 2:
        return ()
    if band_count > 0:
        layouts = {
            tuple(range(2, 2 + band_count)): z.shape[2 + band_count :],
            tuple(range(x.ndim, z.ndim)): z.shape[2 : x.ndim],
        }
        exact = [axes for axes, shape in layouts.items() if shape == spatial_shape]
        similar = [axes for axes, shape in layouts.items() if _is_similar(shape, spatial_shape)]
        if exact or len(similar) == 1:
            return (exact or similar)[0]
    raise InputError(
        f"transform maps x.shape {tuple(x.shape)} to {tuple(z.shape)}, in which the band axes that "
        f"form a group cannot be identified. Return (batch, channels, *bands, *spatial) and set "
        f"transform.has_bands = True."
    )


def _is_similar(shape: Sequence[int], spatial_shape: Sequence[int]) -> bool:
    """Return whether cropping, padding or decimation by 2 can explain each size in `shape`."""
    pairs = zip(shape, spatial_shape, strict=True)
    return all(expected // 2 <= size <= 2 * expected for size, expected in pairs)


class BandedPrior(Prior):
    """A prior whose penalty depends on which axes of Ψx are bands.

    `penalty` and its proxes receive only Ψx, so every method that receives x binds the axes first.
    """

    _band_axes: tuple[int, ...] | None = None

    def prepare(self, like: Tensor) -> Prior:
        if self._band_axes is not None:
            return self
        with torch.no_grad():
            x = like if detect_sample_dependence(self.transform, like) else like[:1]
            return self._bind_band_axes(x, self.transform(x))

    def value(self, x: Tensor) -> Tensor:
        z = self.transform(x)
        return self._bind_band_axes(x, z).penalty(z)

    def _compute_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        return Prior._compute_prox(self.prepare(x), x, weight)

    def _get_band_axes(self) -> tuple[int, ...]:
        """Return the bound band axes, or else those that the transform declares."""
        if self._band_axes is None:
            return (2,) if self.transform.has_bands else ()
        return self._band_axes

    def _bind_band_axes(self, x: Tensor, z: Tensor) -> Self:
        """Return this prior, or a shallow copy of it, with the band axes of `z = Ψx`."""
        if self._band_axes is not None:
            return self
        band_axes = infer_band_axes(self.transform, x, z)
        if band_axes == self._get_band_axes():
            return self
        bound = copy.copy(self)
        bound._band_axes = band_axes
        return bound

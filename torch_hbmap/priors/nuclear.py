"""The nuclear norm."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_hbmap.core.tensors import safe_divide
from torch_hbmap.operators.gram import LinearMap
from torch_hbmap.priors.bands import BandedPrior


class Nuclear(BandedPrior):
    """h(x) = the sum of the singular values of Ψx as a matrix, which favours low rank.

    The rows run over the channels and the first spatial axis: a grey image is its own matrix, and
    a sequence has a row for each frame. For 1-D signals the rows are the channels. If Ψ adds band
    axes, the rows run over the channels and bands, and the columns over the positions.
    """

    degree = 1

    def penalty(self, z: Tensor) -> Tensor:
        values: Tensor = torch.linalg.svdvals(self._view_as_matrices(z)[0])
        return values.sum(1)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        return z - weight * self.conjugate_prox(safe_divide(z, weight), weight)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        matrices, restore_layout = self._view_as_matrices(z)
        return restore_layout(_ClipSpectrum.apply(matrices))

    def _view_as_matrices(self, z: Tensor) -> tuple[Tensor, LinearMap]:
        """Return `z` as `(B, rows, columns)`, and the map back to the layout of `z`."""
        source = self._get_band_axes() or ((2,) if z.ndim > 3 else ())
        destination = tuple(range(2, 2 + len(source)))
        # LAPACK raises on non-finite input, whereas the driver reports the sample as diverged.
        moved = z.where(z.isfinite(), 0).movedim(source, destination)
        matrices = moved.flatten(2 + len(source)).flatten(1, 1 + len(source))
        return matrices, lambda result: result.reshape(moved.shape).movedim(destination, source)


class _ClipSpectrum(torch.autograd.Function):
    """Clamp the singular values to 1. Unlike the SVD's, its gradient allows repeated values."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(z, full_matrices=False)
        ctx.save_for_backward(left, values, right)
        clipped: Tensor = left * values.clamp_max(1)[:, None] @ right
        return clipped

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        left, values, right = ctx.saved_tensors
        s, t = values[:, :, None], values[:, None]
        # Divided differences of the clamp weight the Hermitian and skew-Hermitian parts of `core`.
        f, g = s.clamp_max(1), t.clamp_max(1)
        hermitian_gain = safe_divide((f - g).abs(), (s - t).abs(), (s < 1).to(s))
        skew_gain, ratio = safe_divide(f + g, s + t, 1.0), safe_divide(f, s, 1.0)
        left_projection, right_projection = left.mH @ gradient, gradient @ right.mH
        core = left_projection @ right.mH
        core_gradient = (hermitian_gain * (core + core.mH) + skew_gain * (core - core.mH)) / 2
        rows = core_gradient @ right + ratio * (left_projection - core @ right)
        result: Tensor = left @ rows + (right_projection - left @ core) * ratio.mT @ right
        return result

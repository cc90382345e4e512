"""Priors that are norms, or squared norms, of Ψx."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_hbmap.core.buffers import allocate_output
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_real_product,
    safe_divide,
    safe_sqrt,
    view_as_real,
)
from torch_hbmap.operators import FiniteDifference, Gram
from torch_hbmap.operators.transforms.difference import LumaChromaDifference
from torch_hbmap.priors.bands import BandedPrior
from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.iterative_prox import solve_dual_prox


class _SumOfNorms(Prior):
    """The sum of the Euclidean norms of groups of coefficients."""

    degree = 1

    def _compute_group_products(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute the real inner product of each group, broadcastable against `a`."""
        return compute_real_product(a, b)

    def penalty(self, z: Tensor) -> Tensor:
        return safe_sqrt(self._compute_group_products(z, z)).flatten(1).sum(1)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        norms = safe_sqrt(self._compute_group_products(z, z))
        return z * safe_divide((norms - weight).relu(), norms)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        """Project each group onto the unit ball."""
        if z.requires_grad and torch.is_grad_enabled():
            projected: Tensor = _BallProjection.apply(z, self._compute_group_products)
            return projected
        return torch.mul(z, _compute_shrinkage(self._compute_group_products(z, z)), out=out)


def _compute_shrinkage(squared_norms: Tensor) -> Tensor:
    return squared_norms.clamp_min_(1).rsqrt_()


class _BallProjection(torch.autograd.Function):
    """Projection onto unit balls. Its closed-form backward needs a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, group_products: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        shrinkage = _compute_shrinkage(group_products(z, z))
        projected = z * shrinkage
        ctx.group_products = group_products
        ctx.save_for_backward(projected, shrinkage, (1 - shrinkage).sign_())
        return projected

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        projected, shrinkage, outside_mask = ctx.saved_tensors
        radial = ctx.group_products(projected, gradient).mul_(outside_mask)
        return torch.addcmul(gradient, projected, radial, value=-1).mul_(shrinkage), None


class L1(_SumOfNorms):
    """h(x) = ‖Ψx‖₁, with the modulus of complex coefficients."""

    def penalty(self, z: Tensor) -> Tensor:
        return z.abs().flatten(1).sum(1)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        if z.is_complex():
            return super().conjugate_prox(z, step, out)
        if z.requires_grad:
            return torch.nn.functional.hardtanh(z)  # equals clamp, with a one-pass backward
        return torch.clamp(z, -1, 1, out=out)


class GroupL2(_SumOfNorms, BandedPrior):
    """h(x) = Σ over positions of the norm of Ψx across its channels and bands.

    The band axes are the axes that Ψ adds to x, before or after the spatial axes.
    """

    def _compute_group_products(self, a: Tensor, b: Tensor) -> Tensor:
        band_axes = self._get_band_axes()
        if band_axes and band_axes[0] > 2:
            return compute_real_product(a, b).sum((1, *band_axes), keepdim=True)
        last_axis = 1 + len(band_axes)
        left, right = (view_as_real(z).flatten(1, last_axis).unbind(1) for z in (a, b))
        # A running sum is several times faster than reducing over a short axis.
        total = torch.mul(left[0], right[0], out=allocate_output(left[0]))
        for pair in zip(left[1:], right[1:], strict=True):
            total.addcmul_(*pair)
        if a.is_complex():
            total = total[..., 0] + total[..., 1]
        return total.view(len(a), *[1] * last_axis, *a.shape[last_axis + 1 :])


class TotalVariation(GroupL2):
    """Isotropic total variation: the sum over positions of the gradient's norm over all channels.

    Args:
        spacing: The distance between samples along each axis; by default, 1.
        chroma_weight: Multiplies the chroma, which is the deviation of each channel from the mean
            of the channels. Use 3 for colour photographs, and in particular with `Demosaic`.
    """

    def __init__(self, spacing: Sequence[float] | None = None, chroma_weight: float = 1.0) -> None:
        is_weighted = chroma_weight != 1
        super().__init__(
            LumaChromaDifference(spacing, chroma_weight)
            if is_weighted
            else FiniteDifference(spacing)
        )

    def prepare(self, like: Tensor) -> Prior:
        return self  # `FiniteDifference` always has exactly one band axis


class SquaredL2(Prior):
    """h(x) = ‖Ψx‖², with no factor ½: Tikhonov regularisation."""

    degree = 2

    def penalty(self, z: Tensor) -> Tensor:
        return compute_inner_product(z, z)

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        return z / (1 + 2 * weight)

    def conjugate_prox(self, z: Tensor, step: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(z, 2 / (2 + step), out=out)

    def has_exact_prox(self, like: Tensor) -> bool:
        return self.transform.gram(like) is not None

    def exact_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        gram = self.transform.gram(x)
        assert gram is not None
        return _apply_tikhonov_filter(gram, x, weight)

    def _compute_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        # `has_exact_prox` followed by `exact_prox` would build the Gram matrix twice.
        if (gram := self.transform.gram(x)) is None:
            return solve_dual_prox(self.transform, self.conjugate_prox, x, weight)
        return _apply_tikhonov_filter(gram, x, weight)


def _apply_tikhonov_filter(gram: Gram, x: Tensor, weight: Tensor) -> Tensor:
    """Compute (I + 2·weight·ΨᴴΨ)⁻¹x from the diagonalisation `gram` of ΨᴴΨ."""
    z = gram.to_basis(x)
    damping = 2 * broadcast_samples(weight, z) * gram.eigenvalues
    return x - gram.from_basis(z * (damping / (1 + damping)))

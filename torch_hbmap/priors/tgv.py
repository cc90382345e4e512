"""Total generalised variation."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn

from torch_hbmap.core.buffers import allocate_buffer, reuse_buffer
from torch_hbmap.core.validation import check_positive
from torch_hbmap.operators import FiniteDifference, Gram
from torch_hbmap.operators.prepared import PreparedOperator
from torch_hbmap.operators.transforms.filter_bank import mix_bands
from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.norms import GroupL2
from torch_hbmap.priors.stack import CompositePrior, StackedPrior


class TGV(CompositePrior):
    """Total generalised variation (Bredies, Kunisch and Pock 2010), which favours ramps over steps:

        h(x) = min over vector fields v of Σ ‖∇x − v‖ + ratio·Σ ‖(∇v + ∇vᵀ)/2‖.

    Both gradients are forward differences, and both norms couple the channels.

    Args:
        ratio: The weight of the second-order term.
        spacing: As for `FiniteDifference`.
    """

    degree = 1

    def __init__(self, ratio: float = 2.0, spacing: Sequence[float] | None = None) -> None:
        super().__init__()
        check_positive("ratio", ratio)
        self.ratio, self.gradient = ratio, FiniteDifference(spacing)

    def prepare(self, like: Tensor) -> Prior:
        gradient, channel_count, ndim = self.gradient, like.shape[1], like.ndim - 2
        # The auxiliary channels hold v/field_scale, which gives both transforms similar norms.
        field_scale = 1 / self.ratio
        symmetric_basis = _create_symmetric_basis(ndim, like)

        def apply_first_order(lifted: Tensor) -> Tensor:
            bands = gradient(lifted[:, :channel_count])
            field = lifted[:, channel_count:].view_as(bands)
            return torch.sub(bands, field, alpha=field_scale, out=reuse_buffer(bands))

        def apply_first_order_adjoint(bands: Tensor) -> Tensor:
            return _concatenate_channels(gradient.adjoint(bands), bands.flatten(1, 2), -field_scale)

        def apply_second_order(lifted: Tensor) -> Tensor:
            jacobian = gradient(lifted[:, channel_count:]).unflatten(1, (channel_count, ndim))
            return mix_bands(symmetric_basis, jacobian.flatten(2, 3))

        def apply_second_order_adjoint(bands: Tensor) -> Tensor:
            jacobian = mix_bands(symmetric_basis.T, bands).unflatten(2, (ndim, ndim))
            zero_image = bands.new_zeros(()).expand_as(bands[:, :, 0])
            return _concatenate_channels(zero_image, gradient.adjoint(jacobian.flatten(1, 2)), 1.0)

        def create_channel_bound(image_bound: float, field_bound: float) -> Gram:
            diagonal = like.real.new_full((channel_count * (1 + ndim), *[1] * ndim), field_bound)
            diagonal[:channel_count] = image_bound
            return Gram(diagonal)

        # ‖a − b‖² ≤ (1 + t)·‖a‖² + (1 + 1/t)·‖b‖², for any t > 0.
        squared_norm, t = gradient.squared_norm(like), 0.25
        first_bound = create_channel_bound((1 + t) * squared_norm, (1 + 1 / t) * field_scale**2)
        second_bound = create_channel_bound(0.0, squared_norm)
        transforms = [
            PreparedOperator(apply_first_order, apply_first_order_adjoint, first_bound),
            PreparedOperator(apply_second_order, apply_second_order_adjoint, second_bound),
        ]
        parts = [(GroupL2(gradient), transform) for transform in transforms]
        return StackedPrior(parts, like, channel_count * ndim)

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"


def _create_symmetric_basis(size: int, like: Tensor) -> Tensor:
    """Return an orthonormal basis of the symmetric `size`×`size` matrices, as flattened rows."""
    units = torch.eye(size**2, dtype=like.dtype.to_real(), device=like.device).view(size, size, -1)
    pairs = combinations_with_replacement(range(size), 2)
    return nn.functional.normalize(torch.stack([units[i, j] + units[j, i] for i, j in pairs]))


def _concatenate_channels(image: Tensor, field: Tensor, field_scale: float) -> Tensor:
    """Concatenate `image` and `field_scale`·`field` along the channel axis."""
    lifted = allocate_buffer(field, (len(field), image.shape[1] + field.shape[1], *field.shape[2:]))
    lifted[:, : image.shape[1]] = image
    lifted[:, image.shape[1] :] = field if field_scale == 1 else field_scale * field
    return lifted

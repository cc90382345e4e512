"""Measurement of a subset of the pixels."""

import torch
from torch import Tensor

from torch_hbmap.core.padding import pad_zeros
from torch_hbmap.core.tensors import apply_mask, get_spatial_axes, safe_divide
from torch_hbmap.core.validation import check_image
from torch_hbmap.operators.algebra import Diagonal, Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.masking import MaskedOperator

# `interpolate_missing` is a normalised convolution with this separable kernel.
_INTERPOLATION_TAPS = (0.0005, 0.01, 0.2, 1.0, 0.2, 0.01, 0.0005)
# The weight of the global mean in it, which fills pixels beyond the kernel's support.
_MEAN_WEIGHT = 1e-7


class Inpainting(MaskedOperator):
    """y = mask·x. Entries of y where the mask is zero are not measurements, and are ignored.

    Args:
        mask: `(*spatial)`. A bool mask, or one of zero and one integer such as 1 or 255, selects
            pixels. A mask that has fractional values or requires a gradient holds weights. An
            `nn.Parameter` is trained with the model.
    """

    cheap = True

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.mask.shape)
        return self.adjoint(x)

    def adjoint(self, y: Tensor) -> Tensor:
        if self.mask.dtype == torch.bool:
            return apply_mask(y, self.mask)
        return self._discard_unmeasured(y) * self._get_weights(y)

    def prepare(self, like: Tensor) -> Operator:
        return Diagonal(self._get_weights(like)[None, None])

    def first_guess(self, y: Tensor) -> Tensor:
        confidence = self._get_weights(y)[None, None]
        if self.mask.dtype != torch.bool:
            # After this, y = confidence·x with confidence in [0, 1].
            squared_norm = confidence.square().max()
            y, confidence = confidence * y / squared_norm, confidence.square() / squared_norm
        return interpolate_missing(y, confidence)

    def gram(self, like: Tensor) -> Gram:
        return Gram(self._get_weights(like).square())

    def support(self, like: Tensor) -> Tensor | None:
        return None if self.mask.all() else self.mask.bool().expand(like.shape)

    def check_measurement(self, y: Tensor) -> None:
        check_image("y", y, type(self).__name__, self.mask.shape)


def interpolate_missing(y: Tensor, confidence: Tensor) -> Tensor:
    """Estimate x from y = confidence·x by a local weighted mean, or the global mean in large gaps.

    `confidence` is in [0, 1], and broadcasts against `y`.
    """
    axes = get_spatial_axes(y)
    mean = safe_divide(y.sum(axes, keepdim=True), confidence.sum(axes, keepdim=True))
    numerator = _apply_interpolation_kernel(y) + _MEAN_WEIGHT * mean
    denominator = _apply_interpolation_kernel(confidence) + _MEAN_WEIGHT
    return torch.addcmul(y, 1 - confidence, numerator / denominator)


def _apply_interpolation_kernel(x: Tensor) -> Tensor:
    radius = len(_INTERPOLATION_TAPS) // 2
    for axis in get_spatial_axes(x):
        padded = pad_zeros(x, axis, radius, radius)
        x = torch.zeros_like(x)
        for start, tap in enumerate(_INTERPOLATION_TAPS):
            x.add_(padded.narrow(axis, start, x.shape[axis]), alpha=tap)
    return x

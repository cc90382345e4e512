"""The base class of operators whose measurements are selected or weighted by a mask."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.tensors import apply_mask
from torch_hbmap.core.validation import check_pattern
from torch_hbmap.operators.algebra import Operator


class MaskedOperator(Operator):
    """An operator that ends with a multiplication by `mask`, which is bool or holds weights."""

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        register_tensor(self, "mask", _convert_mask(mask))

    def _get_weights(self, like: Tensor) -> Tensor:
        return self.mask.to(like.dtype.to_real())

    def _discard_unmeasured(self, y: Tensor) -> Tensor:
        """Remove the entries of `y` outside the mask that could be NaN or infinite."""
        if self.mask.dtype == torch.bool:
            return apply_mask(y, self.mask)
        # Finite entries stay, because the gradient of a zero weight depends on them.
        return y.where((self.mask != 0) | y.isfinite(), 0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        loaded = state_dict.get(prefix + "mask")
        # Copying weights into a bool buffer would binarise them.
        if self.mask.dtype == torch.bool and loaded is not None and loaded.is_floating_point():
            self.mask = self.mask.to(loaded.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _convert_mask(mask: Tensor) -> Tensor:
    """Return a constant mask of whole numbers as bool, and any other mask as weights."""
    values = check_pattern("mask", mask)
    is_measured = values != 0
    if not is_measured.any():
        raise InputError("mask is all zero, so nothing is measured. Mark measured entries with 1.")
    if isinstance(mask, nn.Parameter) and mask.is_floating_point():
        return mask
    if values.requires_grad:
        return values
    if (values < 0).any():
        raise InputError(f"mask must be nonnegative, but its minimum is {values.min():g}.")
    if (values != values.round()).any():
        return values
    if values[is_measured].min() != values.max():
        raise InputError(
            f"mask must be bool or 0/1 or hold fractional weights, but has several integer levels "
            f"up to {values.max():g}. Pass mask > threshold, or mask / mask.max() for weights."
        )
    return is_measured

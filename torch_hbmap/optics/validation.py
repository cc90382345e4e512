"""Validation of the lengths that describe a point-spread function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive

Values = float | Sequence[float] | Tensor


def convert_values(name: str, values: Values, count: int | None, item_name: str) -> Tensor:
    """Return positive `values` as a float64 vector on the CPU, which keeps a tensor's graph.

    One value is repeated `count` times. With `count=None`, any number of values is accepted.
    """
    vector = values.cpu() if isinstance(values, Tensor) else values
    vector = torch.as_tensor(vector, dtype=torch.float64, device="cpu")
    if vector.ndim > 1 or vector.numel() not in (1, count or max(vector.numel(), 1)):
        expected = "" if count == 1 else f", or one for each {item_name}"
        expected += f" ({count})" if count and count > 1 else ""
        raise InputError(f"{name} is {vector.tolist()}; expected one number{expected}.")
    check_positive(name, vector)
    return vector.expand(count or vector.numel())

"""Protection of gradients against operators that change between the forward and backward passes.

The backward pass evaluates operators again. A snapshot is unaffected by attributes that are
reassigned in between. Any other change, in place or inside a closure, is detected by its effect.
"""

from collections import OrderedDict
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.tensors import draw_white_noise
from torch_hbmap.operators.gram import LinearMap


def snapshot_module[M: nn.Module](module: M) -> M:
    """Return a copy of the module tree and its containers that shares all tensors with `module`."""
    copies: dict[int, nn.Module] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, nn.Module):
            if id(value) not in copies:
                copies[id(value)] = object.__new__(type(value))
                vars(copies[id(value)]).update(copy_value(vars(value)))
            return copies[id(value)]
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, copy_value(value.__self__))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copy_value(item)) for key, item in value.items())
        if type(value) in (list, tuple):
            return type(value)(map(copy_value, value))
        return value

    snapshot: M = copy_value(module)
    return snapshot


def register_change_check(
    outputs: Sequence[Tensor], linear_maps: dict[str, LinearMap], like: Tensor
) -> None:
    """Make the backward pass of `outputs` raise if one of the named `linear_maps` has changed.

    `like` has the shape, dtype and device of the maps' input.
    """
    recorded_outputs = [output for output in outputs if output.grad_fn is not None]
    if not recorded_outputs:
        return
    probe = draw_white_noise(like.detach()).expand_as(like)

    def compute_response(linear_map: LinearMap) -> Tensor:
        with torch.no_grad(), use_full_precision(probe.device):
            return linear_map(probe.clone(memory_format=torch.contiguous_format))

    responses = {name: compute_response(linear_map) for name, linear_map in linear_maps.items()}
    # Sums on a GPU are not deterministic, so the responses may differ by rounding.
    tolerance = 100 * torch.finfo(like.dtype).eps

    def check_unchanged(_: Tensor) -> None:
        for name, expected in responses.items():
            actual = compute_response(linear_maps[name])
            if (
                actual.shape != expected.shape
                or (actual - expected).norm() > tolerance * expected.norm()
            ):
                raise RuntimeError(
                    f"{name} was modified between the forward and backward passes, so the "
                    f"gradient would be wrong. Call backward before changing it."
                )

    for output in recorded_outputs:
        output.register_hook(check_unchanged)

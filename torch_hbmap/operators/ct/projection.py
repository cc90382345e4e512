"""Matrix-free forward and back projection, as a pair of torch operators that are exact adjoints.

`sum_rays(x, rays, heights)` sums the interpolated samples of `(images, *spatial)` along the rays of
`geometry.Rays`, and `spread_rays` is its transpose. As registered operators, they dispatch by
device, store no samples for the backward pass, and do not break a compiled graph.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_to_parts
from torch_hbmap.operators.ct import torch_backend
from torch_hbmap.operators.ct.geometry import Rays

type _Gradients = tuple[Tensor | None, ...]


class Projector(Operator):
    """Line integrals along `rays`, interpolated as by Joseph (1982).

    Planar rays project each slice of a volume, which then gives one detector row.
    """

    def __init__(self, rays: Rays, shape: Sequence[int]) -> None:
        super().__init__()
        self.rays, self.shape = rays, tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return apply_to_parts(self._project, x)

    def adjoint(self, y: Tensor) -> Tensor:
        return apply_to_parts(self._back_project, y)

    def _project(self, x: Tensor) -> Tensor:
        paths, heights, step_lengths = self.rays
        sums = torch.ops.torch_hbmap.sum_rays(x.reshape(-1, *self.shape), paths, heights)
        y: Tensor = (sums * step_lengths).view(*x.shape[: -len(self.shape)], *step_lengths.shape)
        return y.transpose(2, 3).contiguous() if heights is None and y.ndim == 5 else y

    def _back_project(self, y: Tensor) -> Tensor:
        paths, heights, step_lengths = self.rays
        y = y.transpose(2, 3) if heights is None and y.ndim == 5 else y
        sums = (y * step_lengths).reshape(-1, *step_lengths.shape)
        x: Tensor = torch.ops.torch_hbmap.spread_rays(sums, paths, heights, self.shape)
        return x.view(*y.shape[: -len(self.shape)], *self.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, rays, heights = inputs[:3]
    ctx.trains_geometry = rays.requires_grad or (heights is not None and heights.requires_grad)
    ctx.input_shape = values.shape[1:]
    ctx.save_for_backward(values if ctx.trains_geometry else None, rays, heights)


def _differentiate_sum(ctx: Any, gradient: Tensor) -> _Gradients:
    x, rays, heights = ctx.saved_tensors
    x_gradient = torch.ops.torch_hbmap.spread_rays(gradient, rays, heights, ctx.input_shape)
    if not ctx.trains_geometry:
        return x_gradient, None, None
    return x_gradient, *torch_backend.compute_geometry_gradients(x, gradient, rays, heights)


def _differentiate_spread(ctx: Any, gradient: Tensor) -> _Gradients:
    y, rays, heights = ctx.saved_tensors
    y_gradient = torch.ops.torch_hbmap.sum_rays(gradient, rays, heights)
    if not ctx.trains_geometry:
        return y_gradient, None, None, None
    return y_gradient, *torch_backend.compute_geometry_gradients(gradient, y, rays, heights), None


def _allocate_sums(x: Tensor, rays: Tensor, heights: Tensor | None) -> Tensor:
    rows = () if heights is None else heights.shape
    return x.new_empty(x.shape[0], rays.shape[0], *rows, rays.shape[1])


def _allocate_images(y: Tensor, rays: Tensor, heights: Tensor | None, shape: list[int]) -> Tensor:
    return y.new_empty(y.shape[0], *shape)


def _run_on_cpu(name: str, *arguments: Any) -> Any:
    # The import is deferred, because that of Numba is slow.
    return getattr(import_module("torch_hbmap.operators.ct.cpu_backend"), name)(*arguments)


def _register_operator(name: str, parameters: str, allocate: Any, differentiate: Any) -> None:
    # `torch.library.custom_op` would import the compiler at the first call, which takes seconds.
    qualified_name = f"torch_hbmap::{name}"
    torch.library.define(qualified_name, f"({parameters}) -> Tensor")
    torch.library.impl(qualified_name, "cpu", partial(_run_on_cpu, name))
    torch.library.impl(qualified_name, "default", getattr(torch_backend, name))
    torch.library.register_fake(qualified_name, allocate)
    torch.library.register_autograd(qualified_name, differentiate, setup_context=_save_inputs)


_PARAMETERS = "Tensor values, Tensor rays, Tensor? heights"
_register_operator("sum_rays", _PARAMETERS, _allocate_sums, _differentiate_sum)
_register_operator(
    "spread_rays", f"{_PARAMETERS}, SymInt[] shape", _allocate_images, _differentiate_spread
)

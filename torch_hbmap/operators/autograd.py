"""Autograd and complex-number support for linear maps without parameters."""

from typing import Any

import torch
from torch import Tensor

from torch_hbmap.operators.gram import LinearMap


def apply_linear(forward: LinearMap, adjoint: LinearMap, x: Tensor) -> Tensor:
    """Apply a map that has no parameters, and let autograd differentiate it by its adjoint.

    The map may then work in place on its own output, and the backward pass stores nothing.
    """
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        y: Tensor = _LinearFunction.apply(x, forward, adjoint)
        return y
    return forward(x)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: LinearMap, adjoint: LinearMap) -> Tensor:
        ctx.transposed = (adjoint, forward)
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        adjoint, forward = ctx.transposed
        return apply_linear(adjoint, forward, gradient), None, None


def apply_to_parts(real_map: LinearMap, x: Tensor) -> Tensor:
    """Extend a map on real tensors to complex ones."""
    return torch.complex(real_map(x.real), real_map(x.imag)) if x.is_complex() else real_map(x)

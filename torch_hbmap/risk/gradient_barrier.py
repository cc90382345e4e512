"""An autograd node that raises an error for values that come from a search."""

from typing import Any

import torch
from torch import Tensor

from torch_hbmap.problem import Problem


def block_gradient(values: Tensor, problem: Problem, cause: str) -> Tensor:
    """Return `values`, which depend on `problem` outside autograd, so that `backward` raises."""
    inputs = problem.start_value, problem.y, problem.sigma, *problem.prior.parameters()
    blocked: Tensor = _GradientBarrier.apply(cause, values, *inputs)
    return blocked


class _GradientBarrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cause: str, values: Tensor, *inputs: Tensor) -> Tensor:
        ctx.cause = cause
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.cause}, which has no gradient. To train through the solver, give sigma and use "
            f"rule=HierarchicalLambda() or a fixed λ. Otherwise detach the input."
        )

"""An operator defined by a user's functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_image, check_shape
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import LinearMap


class FunctionOperator(Operator):
    """A linear function of batches.

    Args:
        forward: Maps `(B, C, *shape)` to a batch of measurements. If it is a module, its parameters
            belong to the operator.
        shape: The spatial shape of x.
        adjoint: The true adjoint. By default autograd derives it, at the cost of a forward pass,
            and x then has the dtype of y.
        channels: The channels of x, for that derived adjoint. By default, as many as y has.
    """

    # A function may close over one mask or kernel for each sample.
    varies_by_sample = True

    def __init__(
        self,
        forward: LinearMap,
        shape: Sequence[int],
        adjoint: LinearMap | None = None,
        *,
        channels: int | None = None,
    ) -> None:
        super().__init__()
        self.function, self.adjoint_function = forward, adjoint
        self.shape, self.channels = check_shape(shape), channels

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.shape)
        return self.function(x)

    def adjoint(self, y: Tensor) -> Tensor:
        if self.adjoint_function is not None:
            return self.adjoint_function(y)
        needs_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            x = self._create_zero_image(y).requires_grad_()
            needs_graph = needs_graph and (
                y.requires_grad or self.function(x.detach()).requires_grad
            )
            return torch.autograd.grad(self.function(x), x, y.clone(), create_graph=needs_graph)[0]

    def check_measurement(self, y: Tensor) -> None:
        if y.ndim < 2:
            raise InputError(f"y has shape {tuple(y.shape)}, but needs a batch axis. Pass y[None].")
        x = (
            self._create_zero_image(y)
            if self.adjoint_function is None
            else self.adjoint_function(y)
        )
        if (expected_shape := self(x).shape) != y.shape:
            raise InputError(
                f"y has shape {tuple(y.shape)}, but FunctionOperator maps an x of shape "
                f"{tuple(x.shape)} to {tuple(expected_shape)}. Check y, shape and channels."
            )

    def _create_zero_image(self, y: Tensor) -> Tensor:
        channels = self.channels or (y.shape[1] if y.ndim > 2 else 1)
        return torch.zeros(len(y), channels, *self.shape, dtype=y.dtype, device=y.device)

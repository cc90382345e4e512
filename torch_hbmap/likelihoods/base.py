"""The likelihood interface."""

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import compute_inner_product
from torch_hbmap.operators import Operator


class Likelihood(nn.Module):
    """g = D(Ax, y)/σ², for a divergence D that approximates ½‖y − Ax‖² near y.

    In this base class, D equals ½‖y − Ax‖².
    """

    #: Whether D equals ½‖y − Ax‖², so that solvers may use the operator's closed forms.
    quadratic = True
    #: Whether a rule may replace this likelihood by one that fits the estimated noise.
    adaptive = False
    #: Shaped like y, if D equals ½ Σ precisions·(y − Ax)² and the operator does not include them.
    precisions: Tensor | None = None

    def standardise(
        self, y: Tensor, operator: Operator, sigma: Tensor | None
    ) -> tuple[Tensor, Operator, Tensor | None]:
        """Return the equivalent y and operator with E[y] = Ax, and the typical σ if it is known."""
        return y, operator, sigma

    def conjugate_prox(
        self, z: Tensor, step: Tensor, y: Tensor, scale: Tensor, sigma: Tensor
    ) -> Tensor:
        """Compute the prox of step·f*, where f = D(·, y)/scale.

        `step` and `scale` broadcast against `y`, and `sigma` has shape `(B,)`.
        """
        return torch.addcmul(z, step, y, value=-1) / (1 + step * scale)

    def compute_divergence(
        self, prediction: Tensor, y: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute D(`prediction`, y) for each sample, and its gradient, for smooth priors."""
        if not self.quadratic:
            raise InputError(
                f"likelihood={type(self).__name__} does not define compute_divergence, which a "
                f"SmoothPrior requires."
            )
        residual = prediction - y
        return compute_inner_product(residual, residual) / 2, residual

    def variances(self, y: Tensor) -> Tensor | None:
        """Return an unbiased estimate of each measurement's variance, or None if all equal σ²."""
        return None

    def select_samples(self, indices: Tensor) -> "Likelihood":
        """Return the likelihood of the samples at `indices`, which may repeat."""
        return self


def check_broadcastable(name: str, values: Tensor, shape: torch.Size) -> None:
    """Raise `InputError` unless `values` broadcasts to `shape`."""
    pairs = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or any(size not in (1, expected) for size, expected in pairs):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; expected a shape that broadcasts to "
            f"{tuple(shape)}."
        )

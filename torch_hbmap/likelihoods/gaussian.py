"""The likelihood of Gaussian noise."""

import torch
from torch import Tensor

from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.tensors import apply_mask, safe_sqrt
from torch_hbmap.core.validation import check_positive
from torch_hbmap.likelihoods.base import Likelihood, check_broadcastable
from torch_hbmap.operators import Operator
from torch_hbmap.operators.algebra import Diagonal


class Gaussian(Likelihood):
    """g = Σ weights·(y − Ax)²/(2σ²), with the modulus if y is complex.

    Args:
        weights: Each measurement's precision, up to the common factor 1/σ². They broadcast against
            y. Entries of y with weight 0 are ignored.
        adaptive: Without `weights`, allow the default rule to derive them from the estimated
            noise, to ignore outliers and to treat saturated values as bounds.
    """

    weights: Tensor | None

    def __init__(self, weights: Tensor | None = None, adaptive: bool = False) -> None:
        super().__init__()
        self.adaptive = adaptive and weights is None
        if weights is None:
            self.register_buffer("weights", None)
            return
        weights = torch.as_tensor(weights)
        check_positive("weights", weights, zero=True)
        register_tensor(self, "weights", weights)

    def standardise(
        self, y: Tensor, operator: Operator, sigma: Tensor | None
    ) -> tuple[Tensor, Operator, Tensor | None]:
        if (weights := self.weights) is None:
            return y, operator, sigma
        check_broadcastable("weights", weights, y.shape)
        if not weights.requires_grad and (weights == 1).all():
            return y, operator, sigma
        factors = safe_sqrt(weights.to(y.device, y.dtype.to_real()))
        factors = factors.expand(len(factors) if factors.ndim == y.ndim else 1, *y.shape[1:])
        return apply_mask(y, factors > 0) * factors, Diagonal(factors) @ operator, sigma

"""The data term that the default rule derives from an estimated noise model."""

import torch
from torch import Tensor

from torch_hbmap.core.tensors import compute_inner_product
from torch_hbmap.likelihoods.base import Likelihood


class CensoredGaussian(Likelihood):
    """g = Σ weights·(y − Ax)²/(2σ²), where a saturated entry counts only if Ax is below it.

    Args:
        weights: Shaped like y. Entries with weight 0 are ignored.
        saturated: The mask of the entries of a real y that are lower bounds, or None.
    """

    quadratic = False

    def __init__(self, weights: Tensor, saturated: Tensor | None = None) -> None:
        super().__init__()
        self.weights, self.saturated = weights, saturated
        self.precisions = weights if saturated is None else None

    def conjugate_prox(
        self, z: Tensor, step: Tensor, y: Tensor, scale: Tensor, sigma: Tensor
    ) -> Tensor:
        divisor = torch.addcmul(self.weights, step, scale).clamp_min(torch.finfo(step.dtype).tiny)
        dual = torch.addcmul(z, step, y, value=-1) * (self.weights / divisor)
        return dual if self.saturated is None else dual - dual.relu() * self.saturated

    def compute_divergence(
        self, prediction: Tensor, y: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        residual = prediction - y
        if self.saturated is not None:
            residual = residual - residual.relu() * self.saturated
        gradient = self.weights * residual
        return compute_inner_product(residual, gradient) / 2, gradient

    def select_samples(self, indices: Tensor) -> Likelihood:
        saturated = None if self.saturated is None else self.saturated.index_select(0, indices)
        return CensoredGaussian(self.weights.index_select(0, indices), saturated)

"""The likelihood of photon counts."""

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.tensors import apply_mask, broadcast_samples, safe_divide, safe_sqrt
from torch_hbmap.core.validation import check_positive
from torch_hbmap.likelihoods.base import Likelihood, check_broadcastable
from torch_hbmap.operators import Operator

# A lower bound on the mean count, which keeps σ positive for y = 0.
_MIN_MEAN_COUNT = 1e-3
# Bounds the curvature of the divergence for gradient-based solvers.
_MIN_RELATIVE_VARIANCE = 0.05


class Poisson(Likelihood):
    """y = gain·Poisson(z/gain) with z = Ax + background, so g = Σ (z − y·log z)/gain.

    It ignores `sigma`. The result reports the standard deviation of the noise at the mean of y.

    Args:
        gain: The value of one count, in the units of y.
        background: The mean of y where x is zero. A tensor has the shape of one sample's y.
    """

    quadratic = False
    background: Tensor

    def __init__(self, gain: float = 1.0, background: float | Tensor = 0.0) -> None:
        super().__init__()
        check_positive("gain", gain)
        check_positive("background", background, zero=True)
        self.gain = gain
        if not isinstance(background, Tensor):  # not float64, which some devices lack
            background = torch.as_tensor(background, dtype=torch.get_default_dtype())
        register_tensor(self, "background", background)

    def standardise(
        self, y: Tensor, operator: Operator, sigma: Tensor | None
    ) -> tuple[Tensor, Operator, Tensor | None]:
        if y.is_complex():
            raise InputTypeError(
                f"y is complex ({y.dtype}); Poisson expects real counts. Use Gaussian."
            )
        check_broadcastable("background", self.background, y[:1].shape)
        with torch.no_grad():
            support = operator.support(operator.adjoint(y))
        y = y if support is None else apply_mask(y, support)
        if negative_count := int((y < 0).sum()):
            raise InputError(
                f"y holds {negative_count} negative counts; Poisson expects y ≥ 0. Pass the counts "
                f"before background subtraction, and set background."
            )
        mean = y.flatten(1).mean(1).clamp_min(_MIN_MEAN_COUNT * self.gain)
        return y - self.background.to(y), operator, self.gain**0.5 * mean.sqrt()

    def conjugate_prox(
        self, z: Tensor, step: Tensor, y: Tensor, scale: Tensor, sigma: Tensor
    ) -> Tensor:
        # By Moreau's identity, from the positive root m of m² + (c − u)·m = c·counts. m, u and the
        # counts are in units of the mean of y, so that their squares stay within the float32 range.
        background = self.background.to(y)
        unit = broadcast_samples(sigma / self.gain * sigma, y)
        c = (step * scale).clamp_min(1e-12).reciprocal()
        u = z / (step * unit) + background / unit
        product = (y + background).relu() / unit * (2 * c)
        difference = u - c
        root = safe_sqrt(difference.square() + 2 * product)
        # Each branch is the form of the root that has no cancellation for its sign of u − c.
        mean = torch.where(
            difference > 0, (difference + root) / 2, safe_divide(product, root - difference)
        )
        return (step * unit) * (u - mean)

    def compute_divergence(
        self, prediction: Tensor, y: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Below a twentieth of the mean count, the divergence continues as a parabola."""
        background = self.background.to(y)
        unit = broadcast_samples(sigma / self.gain * sigma, y)
        mean, counts = (prediction + background) / unit, (y + background).relu() / unit
        variance = mean.clamp_min(_MIN_RELATIVE_VARIANCE)
        value = variance - counts - counts * (variance / counts.where(counts > 0, 1)).log()
        value = value + (mean - variance) * (mean + variance - 2 * counts) / (2 * variance)
        return value.flatten(1).sum(1) * unit.flatten().square(), unit * (mean - counts) / variance

    def variances(self, y: Tensor) -> Tensor:
        return self.gain * (y + self.background.to(y))

    def extra_repr(self) -> str:
        return f"gain={self.gain}"

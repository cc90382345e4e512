"""A credible region derived from the MAP estimate."""

import math

from torch import Tensor

from torch_hbmap.api.inputs import check_level, check_white_noise
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import Result
from torch_hbmap.core.tensors import compute_inner_product
from torch_hbmap.core.validation import check_values
from torch_hbmap.likelihoods import Gaussian
from torch_hbmap.operators import Operator
from torch_hbmap.operators.physics import adapt_measurement
from torch_hbmap.priors import Prior, TotalVariation
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.requirements import Requirement, check_requirements


class CredibleRegion:
    """A set that contains x with at least the given probability, from the MAP estimate alone.

    It is {x: U(x) ≤ U(x̂) + n + √(16·n·log(3/(1 − level)))}, where U = ‖y − Ax‖²/(2σ²) + λ·h(x)
    (Pereyra 2017). It is conservative, so only an image outside it supports a conclusion.

    Args:
        result: The reconstruction of y with this operator and prior, and Gaussian noise.
        y: The measurements.
        operator: A.
        prior: h. By default, total variation.
        level: The probability.
    """

    def __init__(
        self,
        result: Result,
        y: Tensor,
        operator: Operator,
        prior: Prior | None = None,
        level: float = 0.95,
    ) -> None:
        check_level(level)
        check_white_noise(result)
        self.result, self.prior = result, TotalVariation() if prior is None else prior
        check_requirements("CredibleRegion", Requirement.CONVEX, self.prior, Gaussian(), False)
        self.problem = build_problem(
            *adapt_measurement(y, operator), result.sigma, TotalVariation(), Gaussian()
        )
        n = self.problem.unknown_count
        if 1 - level <= 4 * math.exp(-n / 3):
            raise InputError(f"The bound does not hold at level={level} for only {n} unknowns.")
        self.threshold = self.energy(result.x) + n + math.sqrt(16 * n * math.log(3 / (1 - level)))

    def energy(self, x: Tensor) -> Tensor:
        """Return U(x) for each sample."""
        check_values("x", x)
        if x.shape != self.result.x.shape:
            raise InputError(f"x has shape {tuple(x.shape)}, not {tuple(self.result.x.shape)}.")
        residual = self.problem.y - self.problem.operator(x)
        data_term = compute_inner_product(residual, residual) / (2 * self.result.sigma.square())
        return data_term + self.result.lam * self.prior.value(x)

    def contains(self, x: Tensor) -> Tensor:
        """Return whether each sample's x lies in its region."""
        return self.energy(x) <= self.threshold

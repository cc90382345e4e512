"""The default hyper-prior, and the hierarchical estimate of the weight at which searches start."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from torch_hbmap.core.tensors import compute_norm, draw_batch_noise, safe_divide
from torch_hbmap.problem import Problem
from torch_hbmap.problem.collapse import compute_noise_penalty


def compute_default_beta(problem: Problem, sigma: Tensor) -> Tensor:
    """Return β for the noise level `sigma`. For the total variation of a grey image it is nσ."""
    beta = compute_noise_penalty(problem, sigma.maximum(problem.rounding_error) / 3**0.5)
    return beta.where(beta > 0, 1.0)


def compute_initial_log_weight(problem: Problem) -> Tensor:
    """Return log λσ² of the corrected hierarchical estimate at `problem.start`."""
    estimator = HierarchicalWeight.create(problem)
    weight = estimator.compute_weight(problem.start_value, problem.sigma, problem.sample_indices)
    return (estimator.correction * weight).log()


@dataclass(frozen=True)
class HierarchicalWeight:
    """The weight λσ² = σ²·(n/k)/(h(x) + β) with the default β."""

    #: The fraction of white noise that Aᴴ passes, to the power k. Without this factor the weight
    #: is several times too large for blur and sparse sampling.
    correction: Tensor
    shape: float  #: n/k
    unit_beta: Tensor  #: β for σ = 1
    degree: float
    min_sigma: Tensor

    @classmethod
    def create(cls, problem: Problem) -> Self:
        """Compute the constants of `problem`."""
        degree, count, rms = problem.degree, problem.unknown_count, problem.measurement_rms
        noise = problem.operator.adjoint(draw_batch_noise(problem.y))
        passed = safe_divide(
            compute_norm(noise).square(), compute_norm(problem.operator(noise)), 1.0
        )
        unit_beta = compute_default_beta(problem, rms) / rms**degree
        correction = (passed / count**0.5) ** degree
        return cls(correction, count / degree, unit_beta, degree, problem.rounding_error)

    def compute_weight(self, value: Tensor, sigma: Tensor, indices: Tensor) -> Tensor:
        """Return the uncorrected weight of the samples at `indices`, where `value` is h(x)."""
        sigma = sigma.maximum(self.min_sigma.index_select(0, indices))
        beta = self.unit_beta.index_select(0, indices) * sigma**self.degree
        return self.shape * sigma.square() / (value + beta)

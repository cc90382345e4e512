"""Adaptive step sizes of the primal-dual method: one s for each sample and each dual variable.

They follow the ratio of the dual to the primal displacement (Applegate et al. 2021), so they are
independent of units. The constants minimise the work over many operators, priors and noise levels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.tensors import compute_norm
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.problem import Problem

# The exponent with which one adaptation moves a step size towards its target.
_ADAPTATION_RATE = 0.7
# The range of s·‖K‖² on either side of one over the natural step.
_STEP_RANGE = 400.0
# The lower bound on the data term's rate τ‖A‖²/w, times the image width.
_MIN_DATA_RATE = 1.5


class StepSizeConfig(NamedTuple):
    """The constants for one class of problems."""

    pass_count: int = 1  #: ascent steps on the prior's duals in each iteration
    pass_scale: float = 1.0  #: their length over s; up to 2 if `pass_count` is even
    relaxation: float = 1.85  #: ρ
    initial_scale: float = 1.4  #: the initial s·‖K‖², times the natural step
    balance: float = 1.7  #: the target of s is this multiple of ‖Δu‖/‖KΔx‖
    #: The target is multiplied by these powers of ‖KᴴΔu‖/(‖K‖‖Δu‖) and ‖KΔx‖/(‖K‖‖Δx‖), which
    #: discounts displacement in the null spaces.
    null_space_exponents: tuple[float, float] = (0.5, 0.5)


class DualTerm(NamedTuple):
    """A function of Kx that has a dual variable."""

    operator: Operator  #: K
    squared_norm: Tensor | float
    #: A diagonal bound on KᴴK: in the factorisation's `basis` if it has one, else on the pixels.
    gram_diagonal: Tensor | float
    conjugate_prox: Callable[[Tensor, Tensor, Tensor], Tensor]  #: of z, s and the weight
    config: StepSizeConfig


def compute_max_scaled_step(problem: Problem, weight: Tensor) -> Tensor:
    """Return the upper bound on s·‖K‖²."""
    # As x becomes constant its displacement vanishes and the target of s diverges. The data term's
    # rate τ‖A‖²/w need not be slower than the propagation of information across the image.
    width = max(problem.start.shape[2:])
    bound = width * problem.factorisation.squared_norms / (_MIN_DATA_RATE * weight)
    return bound.minimum(_STEP_RANGE / problem.natural_step)


def adapt_step_size(
    problem: Problem,
    term: DualTerm,
    weight: Tensor,
    step_size: Tensor,
    primal_change: Tensor,
    dual_change: Tensor,
) -> Tensor:
    """Move `step_size` towards the value that balances the two displacements."""
    operator_norm, dual_norm = term.squared_norm**0.5, compute_norm(dual_change)
    image_norm = compute_norm(term.operator(primal_change))
    dual_fraction = compute_norm(term.operator.adjoint(dual_change)) / (operator_norm * dual_norm)
    primal_fraction = image_norm / (operator_norm * compute_norm(primal_change))
    dual_exponent, primal_exponent = term.config.null_space_exponents
    discount = dual_fraction**dual_exponent * primal_fraction**primal_exponent
    target = (term.config.balance * discount * dual_norm / image_norm).nan_to_num(0.0, 0.0)
    adapted = step_size * (target / step_size) ** _ADAPTATION_RATE
    lower, upper = (
        2 / (_STEP_RANGE * problem.natural_step),
        compute_max_scaled_step(problem, weight),
    )
    adapted = torch.where(target > 0, adapted, step_size)
    return adapted.clamp(lower / term.squared_norm, upper / term.squared_norm)

"""The two strategies for differentiating a solve. Both work with every solver."""

import warnings
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_hbmap.core.results import ConvergenceWarning, Status
from torch_hbmap.core.tensors import broadcast_samples, list_samples
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import Regularisation, Solution, encode_status
from torch_hbmap.problem.protocols import Update
from torch_hbmap.solvers.implicit import BackwardSettings, attach_implicit_gradient
from torch_hbmap.solvers.stepping import Iterate


class GradientMode:
    """How a solution is connected to the autograd graph."""

    #: Whether autograd records the iterations.
    records_iterations: ClassVar[bool]

    def run_segment(self, segment: Callable[[], Iterate]) -> Iterate:
        """Run the iterations up to the next update of λ."""
        return segment()

    def attach(
        self,
        settings: BackwardSettings,
        problem: Problem,
        solution: Solution,
        regularisation: Regularisation,
        update: Update | None,
    ) -> Solution:
        """Return `solution` with its gradient, after the loop."""
        return solution


class UnrolledGradient(GradientMode):
    """Records the iterations. It stores the state between segments and recomputes within them."""

    records_iterations = True

    def run_segment(self, segment: Callable[[], Iterate]) -> Iterate:
        if not torch.is_grad_enabled():
            return segment()
        iterate: Iterate = checkpoint(segment, use_reentrant=False, preserve_rng_state=False)
        return iterate


class ImplicitGradient(GradientMode):
    """Solves without recording, and differentiates the fixed point in constant memory."""

    records_iterations = False

    def attach(
        self,
        settings: BackwardSettings,
        problem: Problem,
        solution: Solution,
        regularisation: Regularisation,
        update: Update | None,
    ) -> Solution:
        if not torch.is_grad_enabled():
            return solution
        # An error ε in x causes an error of about √ε in the gradient.
        limits = 0.5 * settings.tol**0.5, settings.max_iter
        x = settings.solver.attach_gradient(problem, solution.x, regularisation.weight, *limits)
        if x is not None:
            return solution._replace(x=x, lam=regularisation.lam)
        return attach_implicit_gradient(settings, problem, solution, regularisation, update)


GRADIENT_MODES = {"implicit": ImplicitGradient(), "unrolled": UnrolledGradient()}


def tighten_tolerance(tol: float, dtype: torch.dtype) -> float:
    """Return the tolerance of a solve that records a gradient, which is less accurate than x.

    From the default `tol` of 1e-3, gradients are within a few percent in single precision and one
    percent in double. A `tol` below the result for 1e-3 is used as given.
    """
    factor = 3000 if dtype == torch.float64 else 300
    return max(tol / factor, min(tol, 1e-3 / factor))


def mask_failed_gradients(values: Tensor, status: Tensor) -> Tensor:
    """Return `values` with a zero gradient for collapsed samples and an error for diverged ones."""
    collapsed, diverged = (status == encode_status(s) for s in (Status.COLLAPSED, Status.DIVERGED))
    if not (values.requires_grad and (collapsed | diverged).any()):
        return values

    def mask_gradient(gradient: Tensor) -> Tensor:
        if diverged.any():
            raise RuntimeError(
                f"Sample(s) {list_samples(diverged)} diverged and have no gradient. "
                f"Check result.status before backward, and skip this batch."
            )
        message = f"Sample(s) {list_samples(collapsed)} collapsed and give no gradient."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
        return gradient.masked_fill(broadcast_samples(collapsed, gradient), 0)

    masked = values.clone()
    masked.register_hook(mask_gradient)
    return masked

"""The interface of differentiable priors, which solvers use through their gradient."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.results import ConvergenceWarning
from torch_hbmap.core.tensors import broadcast_samples, compute_inner_product, compute_norm
from torch_hbmap.iteration.loop import run_loop
from torch_hbmap.iteration.quasi_newton import QuasiNewtonIteration, QuasiNewtonState
from torch_hbmap.iteration.stationary_point import attach_minimiser_gradient
from torch_hbmap.priors.base import Prior

_PROX_TOL, _PROX_MAX_ITER = 1e-4, 2000


class ConvexSummary(NamedTuple):
    """Statistics of the default total-variation reconstruction, with one row for each sample."""

    x: Tensor
    weight: Tensor  #: λσ² of that reconstruction
    sigma: Tensor  #: given or estimated
    #: The mean and the mean square of the eigenvalues of AᴴA.
    mean_eigenvalue: Tensor
    mean_squared_eigenvalue: Tensor
    is_white: Tensor  #: whether the noise is uncorrelated and independent of the signal


class SmoothPrior(Prior):
    """h(x) = H(x/s), for a differentiable energy H(x) = φ(Ψx) and a scale s in the units of x.

    A subclass defines `penalty`; H need not be convex. `QuasiNewton` solves with it, starting from
    the total-variation reconstruction. λ is fixed, unless the subclass defines `choose_parameters`.
    """

    convex = False
    #: A typical eigenvalue of the Hessian of H. It preconditions the solver.
    curvature: float = 1.0
    #: s, or None if `choose_parameters` supplies it.
    scale: float | None = 1.0

    def compute_energy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute H(x) for each sample, and ∇H(x). The default differentiates `penalty`."""
        is_recording = torch.is_grad_enabled()
        with torch.enable_grad():
            point = x if is_recording and x.requires_grad else x.detach().requires_grad_()
            value = self.penalty(self.transform(point))
            (gradient,) = torch.autograd.grad(value.sum(), point, create_graph=is_recording)
        return value if is_recording else value.detach(), gradient

    def choose_parameters(self, summary: ConvexSummary) -> tuple[Tensor, Tensor] | None:
        """Return s and the weight λσ² of each sample for the default rule, or None."""
        return None

    def value(self, x: Tensor) -> Tensor:
        """Compute h(x) for each sample, with s = 1 if `scale` is None."""
        return self.penalty(self.transform(x / (self.scale or 1.0)))

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        raise InputError(
            f"{type(self).__name__} has no closed-form prox, so it cannot be a term of a Sum, and "
            f"its solver must be QuasiNewton."
        )

    def has_exact_prox(self, like: Tensor) -> bool:
        return False

    def _compute_prox(self, x: Tensor, weight: Tensor) -> Tensor:
        """Descend from `x` to a stationary point. If `scale` is None, s² equals `weight`."""
        prepared = self.prepare(x)
        assert isinstance(prepared, SmoothPrior)
        scale = (
            weight.where(weight > 0, 1).sqrt() if self.scale is None else 0 * weight + self.scale
        )
        factor = broadcast_samples(weight / scale, x)
        step = 1 / broadcast_samples(1 + self.curvature * weight / scale**2, x).detach()

        def compute_objective(u: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = prepared.compute_energy(u / broadcast_samples(scale, u))
            difference = u - x
            value = compute_inner_product(difference, difference) / 2 + weight * value
            return value, difference + factor * gradient

        threshold = _PROX_TOL * compute_norm(x.detach())
        iteration = QuasiNewtonIteration(compute_objective, step.mul, threshold=threshold)
        with torch.no_grad():
            active = torch.ones_like(weight, dtype=torch.bool)
            state, finished = run_loop(
                iteration, QuasiNewtonState.create(x), active, _PROX_MAX_ITER
            )
        if not finished.all():
            message = f"The prox did not converge in {_PROX_MAX_ITER} iterations."
            warnings.warn(message, ConvergenceWarning, stacklevel=5)
        inputs = (x, weight, *self.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return attach_minimiser_gradient(iteration, state.x, _PROX_TOL, _PROX_MAX_ITER)
        minimiser: Tensor = state.x
        return minimiser

"""Iterative evaluation of the prox of φ(Ψx), from the prox of the conjugate φ*."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.results import ConvergenceWarning
from torch_hbmap.core.tensors import broadcast_samples, compute_norm, list_samples, safe_divide
from torch_hbmap.iteration.loop import Iteration, run_loop
from torch_hbmap.operators import Operator
from torch_hbmap.operators.norm import compute_squared_norm

ConjugateProx = Callable[[Tensor, Tensor], Tensor]

_RELATIVE_TOLERANCE = 1e-4


class _ProxState(NamedTuple):
    primal: Tensor
    checked_primal: Tensor  #: `primal` at the previous stopping test
    dual: Tensor
    extrapolated_dual: Tensor | None = None


@dataclass
class _ProxIteration(Iteration[_ProxState]):
    """Stops a sample once doubling the iteration count changes it by less than the tolerance."""

    first_check: ClassVar[int]
    max_iter: ClassVar[int]

    transform: Operator
    conjugate_prox: ConjugateProx
    x: Tensor
    dual_step: Tensor

    def get_block_end(self, start: int) -> int:
        return max(2 * start, self.first_check)

    def check(self, state: _ProxState, iteration: int) -> tuple[_ProxState, Tensor]:
        change = compute_norm(state.primal - state.checked_primal)
        converged = change <= _RELATIVE_TOLERANCE * compute_norm(self.x)
        return state._replace(checked_primal=state.primal), converged

    def get_output(self, state: _ProxState) -> Tensor:
        return state.primal

    def run_until_converged(self, state: _ProxState) -> Tensor:
        """Return the final primal variable, and warn about samples that reach `max_iter`."""
        active = torch.ones(len(self.x), dtype=torch.bool, device=self.x.device)
        result: tuple[Tensor, Tensor] = run_loop(self, state, active, self.max_iter)
        primal, converged = result
        if unconverged := list_samples(~converged):
            warnings.warn(
                f"The prior's inner iteration did not converge in {self.max_iter} iterations for "
                f"sample(s) {unconverged}. To evaluate a prox with a higher limit, call "
                f"reconstruct(x, Identity(), 1.0, prior=prior, rule=weight, max_iter=...).",
                ConvergenceWarning,
                stacklevel=3,
            )
        return primal


@dataclass
class _DualAscent(_ProxIteration):
    """Accelerated proximal gradient ascent on the dual problem (Beck and Teboulle 2009)."""

    first_check, max_iter = 8, 2**14

    weight: Tensor

    def advance(self, state: _ProxState, start: int, stop: int) -> _ProxState:
        primal, checked_primal, dual, extrapolated = state
        assert extrapolated is not None
        for k in range(start, stop):
            primal = self.x - self.weight * self.transform.adjoint(extrapolated)
            ascent = extrapolated + self.dual_step * self.transform(primal)
            previous, dual = dual, self.conjugate_prox(ascent, self.dual_step)
            extrapolated = torch.lerp(dual, previous, -k / (k + 4))
        return _ProxState(primal, checked_primal, dual, extrapolated)


@dataclass
class _LiftedPrimalDual(_ProxIteration):
    """Primal-dual iteration (Chambolle and Pock 2011, algorithm 1) on x and auxiliary channels."""

    first_check, max_iter = 64, 2**15

    primal_step: Tensor
    #: The data prox interpolates towards `x` by this fraction, which is 0 on auxiliary channels.
    data_fraction: Tensor

    def advance(self, state: _ProxState, start: int, stop: int) -> _ProxState:
        primal, dual = state.primal, state.dual
        for _ in range(start, stop):
            descent = primal - self.primal_step * self.transform.adjoint(dual)
            previous, primal = primal, descent + self.data_fraction * (self.x - descent)
            ascent = dual + self.dual_step * self.transform(2 * primal - previous)
            dual = self.conjugate_prox(ascent, self.dual_step)
        return state._replace(primal=primal, dual=dual)


def solve_dual_prox(
    transform: Operator, conjugate_prox: ConjugateProx, x: Tensor, weight: Tensor
) -> Tensor:
    """Compute argmin_u ½‖u − x‖² + weight·φ(Ψu), for a `(B,)` weight."""
    dual = torch.zeros_like(transform(x))
    lipschitz = weight.detach() * compute_squared_norm(transform, x)
    step = broadcast_samples(safe_divide(torch.ones_like(weight), lipschitz, 1.0), dual)
    iteration = _DualAscent(transform, conjugate_prox, x, step, broadcast_samples(weight, x))
    return iteration.run_until_converged(_ProxState(x, x, dual, dual))


def solve_lifted_prox(
    transform: Operator,
    penalty: Callable[[Tensor], Tensor],
    conjugate_prox: ConjugateProx,
    auxiliary_count: int,
    x: Tensor,
    weight: Tensor,
) -> Tensor:
    """Compute argmin_(u, v) ½‖u − x‖² + weight·φ(Ψ(u, v)), with v appended to the channels of u.

    Where `weight` is 0, u equals x and v minimises φ.
    """
    lifted = append_zero_channels(x, auxiliary_count)
    norm, coefficients = compute_squared_norm(transform, lifted) ** 0.5, transform(lifted)
    magnitude = safe_divide(compute_norm(coefficients).square(), penalty(coefficients), 1.0)
    step = (0.1 * magnitude / norm).minimum(weight.where(weight > 0, torch.inf)).detach()
    data_fraction = broadcast_samples(step / (step + weight), x).expand(x.shape)
    iteration = _LiftedPrimalDual(
        transform,
        conjugate_prox,
        lifted,
        dual_step=broadcast_samples(1 / (step * norm**2), coefficients),
        primal_step=broadcast_samples(step, x),
        data_fraction=append_zero_channels(data_fraction, auxiliary_count),
    )
    return iteration.run_until_converged(_ProxState(lifted, lifted, torch.zeros_like(coefficients)))

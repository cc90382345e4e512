"""The primal update of the primal-dual method: one strategy for each structure of A.

Each strategy takes a step against the dual gradient d = Σ Kᴴu in the metric 1/τ = Σ s·diag(KᴴK),
and owns its step-size constants.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_output, reuse_buffer
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    safe_divide,
)
from torch_hbmap.operators.algebra import Identity, Operator
from torch_hbmap.operators.gram import Gram, identity_map
from torch_hbmap.operators.prepared import PreparedOperator
from torch_hbmap.priors import Prior
from torch_hbmap.problem import Problem
from torch_hbmap.problem.data_term import create_data_prox, create_diagonal_prox
from torch_hbmap.solvers.step_sizes import DualTerm, StepSizeConfig, adapt_step_size

_SINGLE_PASS_CONFIG = StepSizeConfig()
_MASKED_CONFIG = StepSizeConfig(initial_scale=0.5, balance=2.0, null_space_exponents=(1.2, 0.6))
_SPECTRAL_PROX_CONFIG = StepSizeConfig(
    initial_scale=0.4, balance=1.4, null_space_exponents=(0.8, -0.1)
)
_SPECTRAL_BOUND_CONFIG = StepSizeConfig(
    initial_scale=0.4, balance=1.3, null_space_exponents=(0.5, -0.25)
)
_TWO_PASS_CONFIG = StepSizeConfig(pass_count=2, pass_scale=1.7, relaxation=1.75, balance=1.1)
_PRECONDITIONED_CONFIG = StepSizeConfig(pass_count=4, pass_scale=1.7, relaxation=1.75, balance=0.7)
_DATA_AND_CONSTRAINT_CONFIG = StepSizeConfig(balance=2.0)
# The largest ratio between the primal steps of two frequencies.
_MAX_SPECTRAL_STEP_RATIO = 1e4
_IDENTITY = Identity()

#: Maps x, the dual gradient, an optional output buffer and the spectrum of x to the next primal
#: estimate and its spectrum. The spectrum is None unless the strategy stores one.
PrimalStep = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class PrimalUpdate(ABC):
    """Decides which terms have a dual variable, and builds the primal step for the others."""

    config: StepSizeConfig
    #: Whether the data term has a dual variable. Otherwise the primal step applies its prox.
    dualises_data: ClassVar[bool] = False
    #: Whether the primal step enforces x ≥ 0. Otherwise the constraint has a dual variable.
    enforces_constraint: ClassVar[bool] = False

    def create_terms(self, problem: Problem) -> list[DualTerm]:
        """Return the terms of the prior, then those of the data and the constraint if dualised."""
        operator, y = self._get_data_model(problem)

        def apply_prior(prior: Prior, z: Tensor, s: Tensor, weight: Tensor) -> Tensor:
            return prior.conjugate_prox(z, s, out=reuse_buffer(z))

        def apply_data(z: Tensor, s: Tensor, weight: Tensor) -> Tensor:
            scale = broadcast_samples(weight, z)
            return problem.likelihood.conjugate_prox(z, s, y, scale, problem.sigma)

        def apply_constraint(z: Tensor, s: Tensor, weight: Tensor) -> Tensor:
            return z - problem.project_feasible(z)

        terms = [
            DualTerm(transform, norm, diagonal, partial(apply_prior, prior), self.config)
            for prior, transform, norm, diagonal in problem.prior_terms
        ]
        config = _DATA_AND_CONSTRAINT_CONFIG
        if self.dualises_data:
            norms, diagonal = problem.factorisation.squared_norms, self._get_data_diagonal(problem)
            terms.append(DualTerm(operator, norms, diagonal, apply_data, config))
        if problem.nonnegative and not self.enforces_constraint:
            terms.append(DualTerm(_IDENTITY, 1.0, 1.0, apply_constraint, config))
        return terms

    @abstractmethod
    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        """Return the primal step for the dual step `sizes` of `terms`."""

    def create_spectral_state(self, problem: Problem, x: Tensor) -> Tensor | None:
        """Return the spectrum of `x` if storing it saves a transform in each iteration."""
        return None

    def initialise_data_step(self, problem: Problem, weight: Tensor, sizes: list[Tensor]) -> Tensor:
        """Return the initial dual step size of the data term, given the defaults `sizes`."""
        return sizes[len(problem.prior_terms)]

    def adapt_data_step(
        self,
        problem: Problem,
        term: DualTerm,
        weight: Tensor,
        sizes: list[Tensor],
        primal_change: Tensor,
        compute_dual_change: Callable[[], Tensor],
    ) -> Tensor:
        """Return the next dual step size of the data `term`. The prior's are already adapted."""
        size = sizes[len(problem.prior_terms)]
        return adapt_step_size(problem, term, weight, size, primal_change, compute_dual_change())

    def _get_data_model(self, problem: Problem) -> tuple[Operator, Tensor]:
        """Return the operator and the measurements of the data term's dual step."""
        return problem.operator, problem.y

    def _get_data_diagonal(self, problem: Problem) -> Tensor | float:
        return broadcast_samples(problem.factorisation.squared_norms, problem.start)


class ProxUpdate(PrimalUpdate):
    """x̃ = prox_τf(x − τ·d), for a data term f with a closed-form prox."""

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        tau = 1 / _compute_metric(problem, terms, sizes)
        apply_prox = create_data_prox(problem, tau[:, 0].flatten(), weight)
        project = problem.project_feasible if self.enforces_constraint else identity_map
        return lambda x, gradient, out, _: (
            project(apply_prox(torch.addcmul(x, tau, gradient, value=-1, out=out))),
            None,
        )


class PixelwiseProxUpdate(ProxUpdate):
    """The same for a diagonal AᴴA, where clipping the prox at zero enforces the constraint."""

    enforces_constraint = True


class WeightedProxUpdate(PrimalUpdate):
    """The same for a unitary A and a likelihood with `precisions`."""

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        tau, precisions = 1 / _compute_metric(problem, terms, sizes), problem.likelihood.precisions
        assert precisions is not None
        rates = broadcast_samples(tau[:, 0].flatten(), precisions) * precisions
        gains = safe_divide(rates, rates + broadcast_samples(weight, rates))

        def take_step(
            x: Tensor, gradient: Tensor, out: Tensor | None, _: Tensor | None
        ) -> tuple[Tensor, None]:
            z = torch.addcmul(x, tau, gradient, value=-1, out=out)
            residual = torch.sub(problem.y, problem.operator(z), out=allocate_output(problem.y))
            correction = torch.mul(residual, gains, out=reuse_buffer(residual))
            return torch.add(z, problem.operator.adjoint(correction), out=reuse_buffer(z)), None

        return take_step


class GradientUpdate(PrimalUpdate):
    """x̃ = x − τ·d, where only ‖A‖ is known."""

    dualises_data = True

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        tau = 1 / _compute_metric(problem, terms, sizes)
        return lambda x, gradient, out, _: (
            torch.addcmul(x, tau, gradient, value=-1, out=out),
            None,
        )


class PreconditionedUpdate(PrimalUpdate):
    """x̃ = x − (1/τ + s·G)⁻¹d for a bound G ⪰ AᴴA, so directions that A damps take long steps."""

    dualises_data = True

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        bound, tau = problem.factorisation.bound, 1 / _compute_metric(problem, terms, sizes)
        assert bound is not None
        like = bound.to_basis(problem.start.detach()[: None if problem.varies_by_sample else 1])
        scale = broadcast_samples(sizes[len(problem.prior_terms)] * tau[:, 0].flatten(), like)
        spectrum = scale * bound.eigenvalues
        attenuation = (spectrum / (1 + spectrum)).to(like.dtype)

        def take_step(
            x: Tensor, gradient: Tensor, out: Tensor | None, _: Tensor | None
        ) -> tuple[Tensor, None]:
            direction = torch.sub(gradient, bound.filter(gradient, attenuation), out=out)
            return torch.addcmul(x, tau, direction, value=-1, out=reuse_buffer(direction)), None

        return take_step

    def _get_data_diagonal(self, problem: Problem) -> float:
        return 0.0  # the preconditioner accounts for the data term


class SpectralProxUpdate(PrimalUpdate):
    """The prox step with one τ for each frequency, which is the exact x-update of ADMM."""

    def create_spectral_state(self, problem: Problem, x: Tensor) -> Tensor:
        return _get_basis(problem).to_basis(x)

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        basis, real_tau = _get_basis(problem), _compute_spectral_steps(problem, terms, sizes)
        apply_prox, tau = create_diagonal_prox(problem, real_tau, weight), _cast(problem, real_tau)

        def take_step(
            x: Tensor, gradient: Tensor, out: Tensor | None, spectrum: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            assert spectrum is not None
            z = basis.to_basis(gradient)
            z = apply_prox(torch.addcmul(spectrum, tau, z, value=-1, out=reuse_buffer(z)))
            return basis.from_basis(z), z

        return take_step


class SpectralBoundUpdate(PrimalUpdate):
    """x̃ = x − τ·d with one τ for each frequency, from a bound on AᴴA in that basis."""

    dualises_data = True

    def create_step(
        self, problem: Problem, terms: list[DualTerm], weight: Tensor, sizes: list[Tensor]
    ) -> PrimalStep:
        basis = _get_basis(problem)
        tau = _cast(problem, _compute_spectral_steps(problem, terms, sizes))

        def take_step(
            x: Tensor, gradient: Tensor, out: Tensor | None, _: Tensor | None
        ) -> tuple[Tensor, None]:
            z = basis.to_basis(gradient)
            direction = basis.from_basis(torch.mul(tau, z, out=reuse_buffer(z)))
            return torch.sub(x, direction, out=out), None

        return take_step

    def initialise_data_step(self, problem: Problem, weight: Tensor, sizes: list[Tensor]) -> Tensor:
        return 0.25 * self._compute_data_step(problem, weight, sizes)

    def adapt_data_step(
        self,
        problem: Problem,
        term: DualTerm,
        weight: Tensor,
        sizes: list[Tensor],
        primal_change: Tensor,
        compute_dual_change: Callable[[], Tensor],
    ) -> Tensor:
        # A loose bound on AᴴA, as outside a blurred frame, shortens the primal step. The dual step
        # is reduced by the ratio of ‖AΔx‖² to its bound to compensate.
        basis, size = _get_basis(problem), sizes[len(problem.prior_terms)]
        bound = compute_inner_product(primal_change, basis.filter(primal_change, basis.eigenvalues))
        image = term.operator(primal_change)
        if problem.support is not None and not problem.likelihood.quadratic:
            image = image * problem.support
        tightness = (compute_norm(image).square() / bound).nan_to_num(1.0)
        target = self._compute_data_step(problem, weight, sizes) * tightness.clamp(1e-3, 1) ** 0.6
        return size * (target / size).sqrt()

    def _get_data_diagonal(self, problem: Problem) -> Tensor:
        return _get_basis(problem).eigenvalues

    def _compute_data_step(self, problem: Problem, weight: Tensor, sizes: list[Tensor]) -> Tensor:
        """Derive the data step from the prior's steps. Adapted independently, it diverges."""
        scaled = [
            s * term.squared_norm for s, term in zip(sizes, problem.prior_terms, strict=False)
        ]
        ratio = torch.stack(scaled).sum(0) / problem.factorisation.squared_norms
        return 0.8 * ratio * (ratio * weight).clamp_min(1e-4) ** -0.7


class SpectralNormalUpdate(SpectralBoundUpdate):
    """The same iteration for a quadratic data term, with its dual variable u stored as Aᴴu.

    The dual step is affine in Ax and y, so it then needs only AᴴAx and Aᴴy.
    """

    def adapt_data_step(self, problem: Problem, term: DualTerm, *args: Any) -> Tensor:
        return super().adapt_data_step(problem, term._replace(operator=problem.operator), *args)

    def _get_data_model(self, problem: Problem) -> tuple[Operator, Tensor]:
        normal = PreparedOperator(problem.operator.apply_normal, identity_map)
        return normal, problem.back_projection


def choose_primal_update(problem: Problem) -> PrimalUpdate:
    """Return the strategy for the structure of `problem`."""
    gram, bound = problem.factorisation.gram, problem.factorisation.bound
    if problem.denoising and problem.likelihood.precisions is not None:
        return WeightedProxUpdate(_SINGLE_PASS_CONFIG)
    if problem.factorisation.basis:
        if gram:
            return SpectralProxUpdate(_SPECTRAL_PROX_CONFIG)
        if problem.operator.has_fast_normal and problem.likelihood.quadratic:
            return SpectralNormalUpdate(_SPECTRAL_BOUND_CONFIG)
        return SpectralBoundUpdate(_SPECTRAL_BOUND_CONFIG)
    if gram and gram.to_basis is identity_map:
        return PixelwiseProxUpdate(_SINGLE_PASS_CONFIG if problem.denoising else _MASKED_CONFIG)
    # One dual pass is exact for a unitary Ψ. More passes save applications of an expensive A.
    config = _PRECONDITIONED_CONFIG if bound and not problem.denoising else _TWO_PASS_CONFIG
    config = _SINGLE_PASS_CONFIG if problem.prior.transform.unitary else config
    return (ProxUpdate if gram else PreconditionedUpdate if bound else GradientUpdate)(config)


def _get_basis(problem: Problem) -> Gram:
    assert problem.factorisation.basis is not None
    return problem.factorisation.basis


def _cast(problem: Problem, tau: Tensor) -> Tensor:
    """Cast `tau` to the dtype of the spectrum, since mixed real and complex products are slow."""
    dtype = problem.start.dtype
    return tau.to(dtype.to_complex() if _get_basis(problem).period else dtype)


def _compute_metric(problem: Problem, terms: list[DualTerm], sizes: list[Tensor]) -> Tensor:
    pairs = zip(sizes, terms, strict=True)
    return reduce(
        torch.add, [broadcast_samples(s, problem.start) * term.gram_diagonal for s, term in pairs]
    )


def _compute_spectral_steps(problem: Problem, terms: list[DualTerm], sizes: list[Tensor]) -> Tensor:
    pairs = zip(sizes, terms, strict=True)
    floor = reduce(torch.add, [s * (t.squared_norm / _MAX_SPECTRAL_STEP_RATIO) for s, t in pairs])
    metric = _compute_metric(problem, terms, sizes)
    return metric.maximum(broadcast_samples(floor, problem.start)).reciprocal()

"""One batch of reconstruction problems."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from torch_hbmap.core.batching import map_batch
from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.results import Noise
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_norm,
    count_real_values,
    safe_divide,
)
from torch_hbmap.likelihoods import Likelihood
from torch_hbmap.operators.algebra import Operator, Repeated
from torch_hbmap.priors import Prior
from torch_hbmap.problem.estimates import NoiseAnalysis, NoiseEstimate
from torch_hbmap.problem.factorisation import Factorisation
from torch_hbmap.problem.prior_terms import PriorTerm, RepeatedPrior


@dataclass(frozen=True)
class Problem:
    """Minimise ‖y − Ax‖²/(2σ²) + λ·h(x) for each sample, or the analogue for another likelihood.

    Solvers minimise the equivalent ‖y − Ax‖²/(2w) + h(x) with the weight w = λσ². Its dual
    variables keep their scale when λ changes, and w = 0 is the constraint Ax = y.
    """

    # Each tensor field has one row for each sample.
    y: Tensor
    support: Tensor | None  #: the entries of y that are measurements; None if all are
    sigma: Tensor  #: given by the caller, or estimated by the noise stage
    start: Tensor  #: the default initial x, followed by the prior's auxiliary channels
    start_value: Tensor  #: h(start)
    natural_step: Tensor  #: a prox step on h that changes x by about the size of Ψx
    back_projection: Tensor  #: Aᴴy, in the basis of `factorisation.gram` if there is one
    sample_indices: Tensor  #: the index of each sample in the caller's batch

    factorisation: Factorisation
    prior: Prior  #: prepared for this call
    prior_terms: tuple[PriorTerm, ...]
    prior_varies_by_sample: bool
    likelihood: Likelihood
    nonnegative: bool
    sigma_known: bool  #: whether the caller gave σ
    noise_estimate: NoiseEstimate | None = None  #: the output of the noise stage, if it has run
    noise_analysis: NoiseAnalysis | None = None  #: once a search has requested it
    adaptive_data_term: bool = False  #: whether the rule may replace `likelihood`
    prior_scale: Tensor | None = None  #: the scale s of a `SmoothPrior`, for each sample
    #: The batch consists of this many perturbed copies of the same samples, which stop together.
    copy_count: int = 1
    data_step: Tensor | None = None  #: τ, the step on the data term between calls of a `Denoiser`

    @property
    def operator(self) -> Operator:
        """A, prepared for this call."""
        return self.factorisation.operator

    @property
    def denoising(self) -> bool:
        """Whether A is unitary, so that the noise statistics of y are those of an image."""
        return self.factorisation.source.unitary

    @property
    def is_plain_denoising(self) -> bool:
        """Whether the data term equals ½‖Aᴴy − x‖²."""
        return self.denoising and self.likelihood.quadratic

    @property
    def varies_by_sample(self) -> bool:
        """Whether A or Ψ differs between samples, so that it must be applied to the whole batch."""
        return self.factorisation.varies_by_sample or self.prior_varies_by_sample

    @property
    def noise(self) -> Noise:
        """The estimated noise model, or white noise of level `sigma`."""
        return self.noise_estimate.noise if self.noise_estimate else Noise.white(self.sigma)

    @property
    def degree(self) -> float:
        """The prior's degree k, for components that declare `Requirement.HOMOGENEOUS`."""
        assert self.prior.degree is not None
        return self.prior.degree

    @property
    def transform_norm(self) -> float:
        """An upper bound on ‖Ψ‖²."""
        return sum(term.squared_norm for term in self.prior_terms)

    @property
    def measurement_count(self) -> Tensor:
        """p: the number of real measurements of each sample."""
        entries = self.y[0].numel() if self.support is None else self.support.flatten(1).sum(1)
        return torch.ones_like(self.sigma) * entries * (2 if self.y.is_complex() else 1)

    @property
    def unknown_count(self) -> int:
        """n: the number of real values in one x."""
        return count_real_values(self.get_image(self.start))

    @property
    def measurement_rms(self) -> Tensor:
        """The root mean square of the measurements, or 1 if they are all zero."""
        rms = compute_norm(self.y).detach() / self.measurement_count.sqrt()
        return rms.where(rms > 0, 1.0)

    @property
    def rounding_error(self) -> Tensor:
        """The noise level of y that is due to its floating-point precision."""
        return float(torch.finfo(self.sigma.dtype).eps) * self.measurement_rms

    def get_image(self, x: Tensor) -> Tensor:
        """Return the solver's `x` without its auxiliary channels."""
        return x[:, : -self.prior.auxiliary] if self.prior.auxiliary else x

    def project_feasible(self, x: Tensor) -> Tensor:
        """Return the nearest x that satisfies the constraint."""
        if not self.nonnegative:
            return x
        image = self.get_image(x)
        return torch.cat([image.relu(), x[:, image.shape[1] :]], 1)

    def detach(self) -> Self:
        """Return the same problem, with its batch data detached from the autograd graph."""
        estimate = map_batch(Tensor.detach, self.noise_estimate)
        return self._map_samples(Tensor.detach, noise_estimate=estimate)

    def select_samples(self, indices: Tensor) -> Self | None:
        """Return the problem of the samples at `indices`, or None if A or Ψ cannot be indexed."""
        if self.prior_varies_by_sample:
            return None
        image = self.get_image(self.start).detach()
        like = image[:1].expand(len(indices), *image.shape[1:])
        if (factorisation := self.factorisation.select_samples(indices, like)) is None:
            return None
        return self._map_samples(
            lambda values: values.index_select(0, indices),
            factorisation=factorisation,
            likelihood=self.likelihood.select_samples(indices),
            noise_estimate=None,
            noise_analysis=None,
        )

    def stack_copies(self, perturbations: Sequence[Tensor]) -> Self:
        """Return this batch, followed by a copy for each perturbation that is added to y."""
        copy_count = 1 + len(perturbations)
        indices = torch.arange(len(self.y), device=self.y.device).repeat(copy_count)
        stacked = self.select_samples(indices) or self._repeat_batch(indices, copy_count)
        ys, starts, back_projections = [self.y], [self.start], [self.back_projection]
        for perturbation in perturbations:
            ys.append(self.y + perturbation)
            back_projection = self.operator.adjoint(ys[-1])
            starts.append(compute_start(self.factorisation, ys[-1], back_projection))
            back_projections.append(self.factorisation.to_gram_basis(back_projection))
        return replace(
            stacked,
            y=torch.cat(ys),
            start=torch.cat(starts),
            back_projection=torch.cat(back_projections),
            copy_count=copy_count,
        )

    def _repeat_batch(self, indices: Tensor, copy_count: int) -> Self:
        repeated = self._map_samples(
            lambda values: values.index_select(0, indices),
            factorisation=self.factorisation.repeat_batch(copy_count, self.start),
            likelihood=self.likelihood.select_samples(indices),
            noise_estimate=None,
            noise_analysis=None,
        )
        if not self.prior_varies_by_sample:
            return repeated
        terms = tuple(
            term._replace(transform=Repeated(term.transform, copy_count))
            for term in self.prior_terms
        )
        return replace(repeated, prior=RepeatedPrior(self.prior, copy_count), prior_terms=terms)

    def _map_samples(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        mapped: dict[str, Any] = {
            name: function(v) for name, v in values.items() if isinstance(v, Tensor)
        }
        return replace(self, **(mapped | changes))


def compute_start(factorisation: Factorisation, y: Tensor, back_projection: Tensor) -> Tensor:
    """Return the operator's `first_guess`, or else the multiple of Aᴴy that fits y best."""
    if (guess := factorisation.source.first_guess(y)) is not None:
        return append_zero_channels(guess, factorisation.auxiliary)
    projection_norm = compute_norm(factorisation.operator(back_projection))
    step = safe_divide(compute_norm(back_projection), projection_norm).square()
    return back_projection * broadcast_samples(step, back_projection)

"""Monte Carlo estimates of the degrees of freedom df = tr ∂(Ax)/∂y (Ramani, Blu and Unser 2008).

For noise of covariance σ²C, the probes have the covariance C, and df is tr(C·∂(Ax)/∂y).
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.batching import select_batch
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    compute_real_product,
    count_real_values,
    draw_white_noise,
    get_spatial_axes,
    view_as_real,
)
from torch_hbmap.likelihoods.censored import CensoredGaussian
from torch_hbmap.noise import estimate_sigma
from torch_hbmap.problem import Problem
from torch_hbmap.problem.protocols import Estimate, Solve
from torch_hbmap.risk.trials import TrialSolver

# Probes are added until they hold this many values, which gives df to about 1%.
_PROBE_VALUE_COUNT, _MAX_PROBE_COUNT = 12_000, 6
# The perturbation ε as a fraction of σ.
_RELATIVE_PERTURBATION = 0.2
# The Tikhonov term of the inverse of A, as a fraction of ‖A‖².
_INVERSE_DAMPING = 0.003
# Differs from the seeds that users choose for simulated noise, with which a probe would correlate.
_PROBE_SEED = 0x5EED_0000


class Fit(NamedTuple):
    """Residual statistics of a solution. The scalars are `(B,)`."""

    residual: Tensor  #: y − Ax
    rss: Tensor  #: ‖y − Ax‖²
    residual_dof: Tensor  #: p − df
    #: `rss` and `residual_dof` after a damped inverse of A.
    image_rss: Tensor
    image_dof: Tensor


class DivergenceEstimator:
    """Solves y and y + εδ for Rademacher probes δ. Then p − df = ⟨δ, change of the residual⟩/ε."""

    def __init__(self, problem: Problem, solve: Solve) -> None:
        self.problem = problem
        #: The smallest ε. σ is estimated to be at least a hundredth of it.
        self.min_perturbation = _compute_min_perturbation(problem)
        self.initial_sigma = _estimate_initial_sigma(problem)
        perturbation = _RELATIVE_PERTURBATION * self.initial_sigma
        self.perturbation = perturbation.maximum(self.min_perturbation)

        # Outliers do not count here, so that the probes of a sample do not depend on its batch.
        value_count = count_real_values(problem.y)
        if not isinstance(problem.likelihood, CensoredGaussian):
            value_count = max(int(problem.measurement_count.min()), 1)
        probe_count = min(-(-_PROBE_VALUE_COUNT // value_count), _MAX_PROBE_COUNT)
        pairs = [_draw_probe_pair(problem, index) for index in range(probe_count)]
        directions, self.probes = map(torch.stack, zip(*pairs, strict=True))
        #: p: the value of `residual_dof` for a solution that does not depend on y.
        self.total_dof = compute_real_product(directions, self.probes).mean(0).flatten(1).sum(1)
        perturbations = list(broadcast_samples(self.perturbation, problem.y) * directions)
        stacked = replace(problem, sigma=self.initial_sigma).stack_copies(perturbations)
        self.trials = TrialSolver(problem, stacked, solve)

        self.inverted_probes = None
        if _has_damped_spectrum(problem):
            self.inverted_probes = self._invert(torch.cat([self.probes[:1], self.probes]))[1:]

    def estimate_prediction_error(self, estimate: Estimate) -> Tensor:
        """Return √(RSS·p)/(p − df) during a solve. It is at least σ, however small λ is."""
        problem = estimate.problem
        residuals = _compute_residuals(problem, estimate.x)
        indices = problem.sample_indices[: residuals.shape[1]]
        count, perturbation = select_batch((self.total_dof, self.perturbation), indices)
        change = _correlate(residuals, self.probes.index_select(1, indices))
        dof_fraction = (change / (perturbation * count)).clamp(1e-3, 1)
        return compute_norm(residuals[0]) / count.sqrt() / dof_fraction

    def compute_fit(self, x: Tensor) -> Fit:
        """Return the statistics of `x`, a solution of the batch and its perturbed copies."""
        residuals = _compute_residuals(self.trials.stacked, x)
        dof = _correlate(residuals, self.probes) / self.perturbation
        dof = dof.maximum(1e-6 * self.total_dof)
        rss = compute_inner_product(residuals[0], residuals[0])
        rss = rss.maximum(dof * (self.min_perturbation / 100) ** 2)
        if self.inverted_probes is None:
            return Fit(residuals[0], rss, dof, rss, dof)
        images = self._invert(residuals)
        image_dof = _correlate(images, self.inverted_probes) / self.perturbation
        return Fit(residuals[0], rss, dof, compute_inner_product(images[0], images[0]), image_dof)

    def _invert(self, copies: Tensor) -> Tensor:
        """Apply a damped inverse of A to `(copy_count, B, ...)`, into the basis of AᴴA."""
        factorisation = self.trials.stacked.factorisation
        gram = factorisation.gram or factorisation.bound
        assert gram is not None
        z = gram.to_basis(factorisation.operator.adjoint(copies.flatten(0, 1)))
        damping = broadcast_samples(_INVERSE_DAMPING * factorisation.squared_norms, z)
        return torch.unflatten(z / (gram.eigenvalues + damping), 0, (len(copies), -1))


def draw_probe(problem: Problem, index: int = 0) -> Tensor:
    """Return white Gaussian noise on the measurements, the same for each sample."""
    noise = draw_white_noise(problem.y, _PROBE_SEED + index)
    return noise.expand_as(problem.y) if problem.support is None else noise * problem.support


def _shape_probe(problem: Problem, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Return a perturbation and a test vector whose cross-covariance is that of the noise/σ²."""
    if (variances := problem.likelihood.variances(problem.y)) is not None:
        return probe, probe * (variances / broadcast_samples(problem.sigma.square(), probe))
    if problem.noise_analysis is None:
        return probe, probe
    direction, test = problem.noise_analysis.model.shape_probe(probe)
    mask = problem.support
    return (direction, test) if mask is None else (direction * mask, test * mask)


def _draw_probe_pair(problem: Problem, index: int) -> tuple[Tensor, Tensor]:
    probe = draw_probe(problem, index).clone()
    view_as_real(probe).sign_()
    return _shape_probe(problem, probe)


def _compute_residuals(problem: Problem, x: Tensor) -> Tensor:
    """Return y − Ax on the measurements that count, as `(copy_count, B, ...)`."""
    residuals = problem.y - problem.operator(x)
    if problem.support is not None and not problem.likelihood.quadratic:
        residuals = residuals * problem.support
    return torch.unflatten(residuals, 0, (problem.copy_count, -1))


def _compute_min_perturbation(problem: Problem) -> Tensor:
    """Return 1000 rounding errors of the variation of y, and at least 30 of y with its offset."""
    y = problem.y
    variation = compute_norm(y - y.mean(get_spatial_axes(y), keepdim=True)) / compute_norm(y)
    return problem.rounding_error * (2e3 * variation.nan_to_num(1.0)).clamp(30, 1e3)


def _estimate_initial_sigma(problem: Problem) -> Tensor:
    if problem.sigma_known:
        return problem.sigma
    if (analysis := problem.noise_analysis) and analysis.applies.all():
        return analysis.model.sigma
    sigma = estimate_sigma(problem.y)
    if not problem.denoising:
        # The finest wavelet details may be signal, or zero where most of y is not measured.
        limit = 0.05 * problem.measurement_rms
        sigma = sigma.minimum(limit).where(sigma > 0, limit)
    return analysis.model.sigma.where(analysis.applies, sigma) if analysis else sigma


def _correlate(copies: Tensor, probes: Tensor) -> Tensor:
    """Return the mean over the probes of ⟨δ, perturbed − unperturbed⟩."""
    return compute_real_product(copies[1:] - copies[0], probes).flatten(2).sum(2).mean(0)


def _has_damped_spectrum(problem: Problem) -> bool:
    """Return whether over a quarter of the nonzero eigenvalues of AᴴA are below ‖A‖²/4.

    With fewer, the inverse of A would only add variance to the risk estimate.
    """
    factorisation = problem.factorisation
    if (gram := factorisation.gram or factorisation.bound) is None:
        return False
    eigenvalues, norms = gram.eigenvalues, factorisation.squared_norms
    threshold = norms[0] / 4 if len(norms) == 1 else broadcast_samples(norms / 4, eigenvalues)
    nonzero = eigenvalues > 0
    return bool((nonzero & (eigenvalues < threshold)).sum() > nonzero.sum() / 4)

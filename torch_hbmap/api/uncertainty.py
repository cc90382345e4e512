"""Posterior sampling, started from the MAP estimate."""

import math
import warnings
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from torch_hbmap.api.inputs import check_level, check_white_noise
from torch_hbmap.api.reconstructor import Reconstructor
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.results import ConvergenceWarning, Result, Status
from torch_hbmap.core.tensors import list_samples, view_as_real
from torch_hbmap.core.validation import check_count, check_positive
from torch_hbmap.likelihoods import Gaussian
from torch_hbmap.mcmc.langevin import DEFAULT_SMOOTHING, SAMPLING_REQUIREMENTS, LangevinChains
from torch_hbmap.mcmc.moments import Moments
from torch_hbmap.operators import Operator
from torch_hbmap.operators.physics import adapt_measurement
from torch_hbmap.priors import Prior, TotalVariation
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.requirements import check_requirements
from torch_hbmap.rules import HierarchicalLambda, Rule

_WARM_UP_STEPS, _THINNING, _INITIAL_SEGMENT_LENGTH = 40, 4, 16
_MAX_RHAT = 1.1
_CHAIN_COUNT, _MIN_ESS, _MAX_ITER = 4, 400, 20_000


@dataclass(frozen=True)
class Posterior:
    """Statistics of x given y. The per-sample fields are `(B,)`."""

    mean: Tensor
    std: Tensor  #: for complex x, that of each real component
    lam: Tensor  #: the posterior mean of λ
    lam_std: Tensor
    sigma: Tensor
    ess: Tensor  #: the effective sample size: the harmonic mean over the pixels
    rhat: Tensor  #: split R-hat: that of λ or the 99th percentile over the pixels, if larger
    iterations: int  #: of each chain
    status: tuple[Status, ...]
    map: Result  #: the MAP estimate, at which the chains started

    @property
    def converged(self) -> Tensor:
        """Whether each sample's chains have mixed."""
        flags = [status is Status.CONVERGED for status in self.status]
        return torch.tensor(flags, device=self.lam.device)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the bounds of each pixel's interval, from a normal with the posterior moments."""
        check_level(level)
        if not self.converged.all():
            raise InputError("The chains have not mixed, so there is no interval. Raise max_iter.")
        radius = NormalDist().inv_cdf((1 + level) / 2) * self.std
        radius = torch.complex(radius, radius) if self.mean.is_complex() else radius
        return self.mean - radius, self.mean + radius


@torch.no_grad()
def sample(
    y: Tensor,
    operator: Operator,
    sigma: float | Tensor | None = None,
    prior: Prior | None = None,
    rule: Rule | float | Tensor | None = None,
    *,
    chains: int = _CHAIN_COUNT,
    min_ess: float = _MIN_ESS,
    max_iter: int = _MAX_ITER,
    smoothing: float = DEFAULT_SMOOTHING,
    seed: int = 0,
) -> Posterior:
    """Sample the posterior under white Gaussian noise, from the MAP estimate.

    Args:
        y: The measurements, as for `reconstruct`.
        operator: A.
        sigma: The noise level. None estimates it, if the data determine it.
        prior: h. By default, total variation.
        rule: By default λ is sampled too, under a flat hyper-prior. A `HierarchicalLambda` gives
            its α, and its β if set or learned. Any other rule, or a number, fixes λ.
        chains: The number of chains for each sample.
        min_ess: Stop once the chains have mixed and give this effective sample size, and λ to 1%.
        max_iter: Stop after about this many steps in any case.
        smoothing: The width of the prior's Moreau envelope, as a fraction of 1/λ. A smaller
            value reduces the bias, and increases the time in proportion.
        seed: The seed of the chains' noise.
    """
    check_count("chains", chains)
    check_count("max_iter", max_iter)
    check_positive("smoothing", smoothing)
    model = Reconstructor(prior, None if isinstance(rule, HierarchicalLambda) else rule)
    check_sampling_support(model)
    return sample_posterior(
        model(y, operator, sigma),
        y,
        operator,
        model.prior,
        rule,
        chains=chains,
        min_ess=min_ess,
        max_iter=max_iter,
        smoothing=smoothing,
        seed=seed,
    )


def check_sampling_support(model: Reconstructor) -> None:
    """Raise an error if the posterior of `model` cannot be sampled, as far as known without y."""
    check_requirements(
        "Sampling", SAMPLING_REQUIREMENTS, model.prior, model.likelihood, model.nonnegative
    )
    if getattr(model.likelihood, "weights", None) is not None:
        raise InputError("Sampling requires white Gaussian noise, but likelihood has weights.")


@torch.no_grad()
def sample_posterior(
    result: Result,
    y: Tensor,
    operator: Operator,
    prior: Prior | None = None,
    rule: Rule | float | Tensor | None = None,
    *,
    chains: int = _CHAIN_COUNT,
    min_ess: float = _MIN_ESS,
    max_iter: int = _MAX_ITER,
    smoothing: float = DEFAULT_SMOOTHING,
    seed: int = 0,
) -> Posterior:
    """Run the chains of `sample` from an existing MAP `result` for `y`, `operator` and `prior`."""
    check_white_noise(result)
    prior = TotalVariation() if prior is None else prior
    rule = HierarchicalLambda() if rule is None else rule
    with use_full_precision(result.x.device):
        problem = build_problem(
            *adapt_measurement(y, operator), result.sigma, prior, Gaussian(), memory_factor=chains
        )
        check_requirements("Sampling", SAMPLING_REQUIREMENTS, problem.prior, Gaussian(), False)
        sampler = LangevinChains(problem, result.x, chains, seed, smoothing)
        lam, sigma = result.lam.repeat(chains), sampler.problem.sigma
        if isinstance(rule, HierarchicalLambda):
            alpha, beta = (values.repeat(chains) for values in rule.compute_hyperprior(problem))
            shape = problem.unknown_count / problem.degree + alpha
            # The default β only bounds the MAP estimate of λ; the sampler's default is flat.
            beta = beta if rule.learn or rule.beta is not None else torch.zeros_like(beta)

        def collect_draws() -> Tensor:
            """Return `(chains, B, entries)`, with λ as the last entry."""
            draws = torch.cat([view_as_real(sampler.x).flatten(1), lam[:, None]], 1)
            return draws.view(chains, len(result.x), -1)

        moments, iterations = Moments(collect_draws(), _INITIAL_SEGMENT_LENGTH), _WARM_UP_STEPS
        # λ is fixed during warm-up, since h of the MAP estimate is far below that of a sample.
        sampler.advance(lam, sigma, _WARM_UP_STEPS)
        while True:
            sampler.advance(lam, sigma, _THINNING)
            iterations += _THINNING
            if isinstance(rule, HierarchicalLambda):
                rate = sampler.problem.prior.value(sampler.x) + beta
                lam = torch._standard_gamma(shape, sampler.generator) / rate
            if moments.add_draws(collect_draws()) and len(moments.segments) >= 4:
                posterior, lam_error = _summarise_chains(moments, iterations, result)
                accurate = posterior.converged & (posterior.ess >= min_ess) & (lam_error < 0.01)
                if iterations >= max_iter or (accurate | posterior.rhat.isnan()).all():
                    break

    if unmixed := list_samples(~posterior.converged):
        message = f"The chains of sample(s) {unmixed} have not mixed, so std is underestimated."
        warnings.warn(f"{message} Raise max_iter.", ConvergenceWarning, stacklevel=5)
    return posterior


def _summarise_chains(moments: Moments, iterations: int, start: Result) -> tuple[Posterior, Tensor]:
    """Return the posterior statistics, and the relative Monte Carlo error of λ."""
    mean, variance, inverse_ess, rhats = moments.compute_summary()
    pixel_rhats = rhats[:, :-1]
    pixel_rhat = pixel_rhats.kthvalue(math.ceil(0.99 * pixel_rhats.shape[1])).values
    rhat = pixel_rhat.maximum(rhats[:, -1])
    shape = view_as_real(start.x).shape
    x_mean, x_variance = mean[:, :-1].reshape(shape), variance[:, :-1].reshape(shape)
    if start.x.is_complex():
        x_mean, x_variance = torch.complex(*x_mean.unbind(-1)), x_variance.mean(-1)
    mixed = (rhat < _MAX_RHAT).tolist()
    posterior = Posterior(
        mean=x_mean,
        std=x_variance.sqrt(),
        lam=mean[:, -1],
        lam_std=variance[:, -1].sqrt(),
        sigma=start.sigma,
        ess=1 / inverse_ess[:, :-1].mean(1),
        rhat=rhat,
        iterations=iterations,
        status=tuple(Status.CONVERGED if flag else Status.UNMIXED for flag in mixed),
        map=start,
    )
    return posterior, (variance * inverse_ess)[:, -1].sqrt() / mean[:, -1]

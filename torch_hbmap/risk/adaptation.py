"""Adapts a problem to the noise in y: checks a given σ, and weights the measurements."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_hbmap.core.tensors import broadcast_samples, get_spatial_axes
from torch_hbmap.likelihoods.censored import CensoredGaussian
from torch_hbmap.noise import NoiseModel
from torch_hbmap.noise.planes import MIN_AXIS_LENGTH
from torch_hbmap.problem import Problem
from torch_hbmap.problem.construction import replace_data
from torch_hbmap.problem.protocols import Solve
from torch_hbmap.risk.noise_analysis import attach_noise_analysis, create_ramp
from torch_hbmap.risk.sigma_check import discard_sigma, find_contradicted_sigmas

# The best local weight of a sparse prior grows about as σ^1.3, not as σ².
_WEIGHT_EXPONENT = -0.65
# Weights span at most this ratio to either side, and a smaller spread of their logarithm is not
# worth the slower solver.
_MAX_WEIGHT, _MIN_WEIGHT_SPREAD = 8.0, 0.15
# The boundary is not periodic if y jumps across it by this multiple of the largest inner step.
# Measurements are then ignored if the opposite edge has more than this weight in them.
_MAX_JUMP_RATIO, _MAX_LEAKAGE = 1.3, 0.01


def create_variants(problem: Problem, solve: Solve) -> Iterator[tuple[Problem, Tensor]]:
    """Yield versions of `problem`, each with the mask of the samples that it has to solve.

    The versions use different algorithms, so a sample's version depends on that sample only.
    """
    remaining = torch.ones_like(problem.sigma, dtype=torch.bool)
    if problem.sigma_known:
        remaining = find_contradicted_sigmas(problem, solve)
        if not remaining.all():
            yield problem, ~remaining
        if not remaining.any():
            return
        problem = discard_sigma(problem)
    problem = attach_noise_analysis(problem)
    if problem.noise_analysis and problem.adaptive_data_term:
        model = problem.noise_analysis.model
        likelihood, support, is_weighted = _create_likelihood(problem, model)
        if (members := remaining & is_weighted).any():
            support = support if problem.support is None else support & problem.support
            yield replace_data(problem, model.y, support, likelihood), members
        remaining = remaining & ~is_weighted
    if remaining.any():
        yield problem, remaining


def transfer_data_term(problem: Problem, analysed: Problem, x: Tensor | None = None) -> Problem:
    """Return `problem` with the data term that is adapted to `analysed`, a detached copy of it.

    Given a solution `x`, the data term is kept, and Ax replaces the values that would be ignored.
    """
    if analysed.noise_analysis is None or not analysed.adaptive_data_term:
        return problem
    likelihood, support, is_weighted = _create_likelihood(analysed, analysed.noise_analysis.model)
    if not is_weighted.any():
        return problem
    if x is None:
        return replace_data(problem, problem.y, problem.support, likelihood)
    y = problem.y.where(support, analysed.operator(x).detach())
    return replace_data(problem, y, problem.support, problem.likelihood)


def _create_likelihood(
    problem: Problem, model: NoiseModel
) -> tuple[CensoredGaussian, Tensor, Tensor]:
    """Return the data term, the entries on which the risk is taken, and the samples that differ."""
    support = ~(model.outliers | _find_wrapped_measurements(problem, model.y))
    weights, saturated = support.to(problem.sigma.dtype), None
    # A denoised value stays within the range of y, so a bound would have no effect there.
    if not problem.denoising and model.saturated.any():
        saturated, support = model.saturated, support & ~model.saturated
    is_weighted = ~support.flatten(1).all(1)
    if problem.denoising and not model.is_white.all():
        variance = model.compute_relative_variance()
        factors = variance.pow(_WEIGHT_EXPONENT).clamp(1 / _MAX_WEIGHT, _MAX_WEIGHT)
        is_uneven = factors.log().std((1, *get_spatial_axes(factors))) > _MIN_WEIGHT_SPREAD
        weights = weights * factors.where(broadcast_samples(is_uneven, factors), 1.0)
        is_weighted = is_weighted | is_uneven
    return CensoredGaussian(weights, saturated), support, is_weighted


def _find_wrapped_measurements(problem: Problem, y: Tensor) -> Tensor:
    """Return the mask of the entries in which A mixes opposite edges of x, but y does not."""
    wrapped, gram = torch.zeros_like(y, dtype=torch.bool), problem.factorisation.gram
    if gram is None or not gram.period or problem.get_image(problem.start).shape != y.shape:
        return wrapped
    response = problem.operator(create_ramp(problem))
    for axis in range(2, y.ndim):
        if (size := y.shape[axis]) < MIN_AXIS_LENGTH:
            continue
        # A periodic blur makes y as smooth across the boundary as it is inside.
        steps = (y - y.roll(1, axis)).movedim(axis, 1).flatten(2).norm(dim=2)
        is_discontinuous = steps[:, 0] > _MAX_JUMP_RATIO * steps[:, 1:].amax(1)
        # Away from the boundary, the response to a ramp is a ramp.
        profiles = response.movedim(axis, 1).flatten(2).mean(2)
        centres, following = profiles[:, size // 2 : size // 2 + 2].split(1, 1)
        offsets, slopes = torch.arange(size, device=y.device) - size // 2, following - centres
        is_mixed = (
            profiles - centres - slopes * offsets
        ).abs() > _MAX_LEAKAGE * size * slopes.abs()
        # With a wider kernel, too little would remain.
        is_narrow = is_mixed.sum(1, keepdim=True) <= size // 2
        is_wrapped = is_mixed & is_narrow & is_discontinuous[:, None]
        wrapped |= is_wrapped.view(len(y), *[size if i == axis else 1 for i in range(1, y.ndim)])
    return wrapped

"""Applies the noise estimator to the samples of a problem whose measurements resemble images."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_hbmap.core.batching import merge_batches
from torch_hbmap.core.tensors import compute_norm, count_real_values
from torch_hbmap.noise import NoiseModel, estimate_noise
from torch_hbmap.noise.planes import PlaneLayout
from torch_hbmap.problem import Problem
from torch_hbmap.problem.estimates import NoiseAnalysis

# A keeps the structure of an image if the differences of its response to a ramp are below this
# fraction of the response. Blur and tomography give under 0.1, and random sensing about 1.4.
_MAX_ROUGHNESS = 0.3
# The fraction of y that must be measurements. The corners of a sinogram may be missing.
_MIN_SUPPORT = 0.95
# The fractional parts of its multiples give a fixed permutation that separates neighbours.
_GOLDEN_RATIO = 1.618034


def attach_noise_analysis(problem: Problem) -> Problem:
    """Return `problem` with a `noise_analysis`, if σ is unknown and y alone reveals the noise."""
    if problem.sigma_known or problem.noise_analysis is not None:
        return problem
    y, is_image = problem.y.detach(), find_image_measurements(problem)
    applies = is_image & find_complete_measurements(problem)
    if applies.any():
        model = estimate_noise(y)
        if problem.support is not None:
            model = model._replace(
                y=model.y * problem.support, outliers=model.outliers & problem.support
            )
        if not applies.all():
            model = merge_batches(applies, model, _create_white_model(model, y))
        return replace(problem, noise_analysis=NoiseAnalysis(model, applies, is_image))
    # White noise has the same σ in every orthonormal basis.
    image = problem.get_image(problem.start).detach()
    can_analyse = problem.denoising and PlaneLayout.create(image) and PlaneLayout.create(y)
    if can_analyse and _prefers_smooth_images(problem):
        model = _create_white_model(estimate_noise(image), y)
        return replace(problem, noise_analysis=NoiseAnalysis(model, ~applies, is_image))
    return problem


@torch.no_grad()
def find_image_measurements(problem: Problem) -> Tensor:
    """Return the mask of the samples where x should be smooth, and y too, apart from any gaps."""
    if problem.noise_analysis is not None:
        return problem.noise_analysis.is_image
    if (layout := PlaneLayout.create(problem.y)) is None:
        return torch.zeros_like(problem.sigma, dtype=torch.bool)
    response = problem.operator(create_ramp(problem))
    is_smooth = torch.ones(len(response), dtype=torch.bool, device=response.device)
    for axis in layout.plane_axes:
        first, second = (response.narrow(axis, i, response.shape[axis] - 1) for i in (0, 1))
        first, second = first * (second != 0), second * (first != 0)
        is_smooth &= compute_norm(second - first) < _MAX_ROUGHNESS * compute_norm(first)
    if is_smooth.any():
        is_smooth &= _prefers_smooth_images(problem)
    return is_smooth.expand(len(problem.y))


@torch.no_grad()
def _prefers_smooth_images(problem: Problem) -> bool:
    """Return False for a prior such as the sparsity of the pixels, whose x may resemble noise."""
    shuffled = ramp = create_ramp(problem)
    for axis in range(2, ramp.ndim):
        indices = torch.arange(ramp.shape[axis], device=ramp.device)
        shuffled = shuffled.index_select(axis, (indices * _GOLDEN_RATIO).frac().argsort())
    smooth_value, rough_value = (problem.prior.value(x).sum() for x in (ramp, shuffled))
    return bool(rough_value > 1.01 * smooth_value)


def find_complete_measurements(problem: Problem) -> Tensor:
    """Return the mask of the samples whose operator leaves hardly any gaps in y."""
    return problem.measurement_count > _MIN_SUPPORT * count_real_values(problem.y)


def create_ramp(problem: Problem) -> Tensor:
    """Return an x that rises by 1 along each axis, for each sample that has its own operators."""
    like = problem.start[: None if problem.varies_by_sample else 1]
    ramp = like.real.new_zeros(())
    for size in like.shape[2:]:
        ramp = ramp[..., None] + torch.linspace(0, 1, size, dtype=ramp.dtype, device=ramp.device)
    return ramp.to(like.dtype).expand_as(like).contiguous()


def _create_white_model(model: NoiseModel, y: Tensor) -> NoiseModel:
    """Return white noise on `y`, with the σ of `model`."""
    spectrum, no_entries = torch.ones_like(model.spectrum), torch.zeros_like(y, dtype=torch.bool)
    uniform = spectrum[..., :1, None, None]
    white = spectrum, model.spectrum_error, uniform, uniform
    return NoiseModel(model.sigma, model.basis, *white, y, no_entries, no_entries)

"""The value of the prior on noise, and the detection of a solution that has become constant."""

import torch
from torch import Tensor

from torch_hbmap.core.padding import append_zero_channels
from torch_hbmap.core.tensors import compute_norm, draw_white_noise, safe_divide
from torch_hbmap.problem.batch import Problem

# x has collapsed if h(x) is below this fraction of h(start) and of h of the residual noise.
_COLLAPSE_THRESHOLD = 1e-3


def compute_noise_penalty(problem: Problem, sigma: Tensor) -> Tensor:
    """Return h of white noise of level `sigma`, converted to the units of x by the gain of A."""
    image = problem.get_image(problem.start)
    noise = append_zero_channels(draw_white_noise(image), problem.prior.auxiliary)
    if problem.varies_by_sample:
        noise = noise.expand_as(problem.start).contiguous()
    # Unlike an estimate of ‖A‖, this gain is a smooth function of the parameters of A.
    measured = problem.operator(noise)
    back_projection_norm = compute_norm(problem.operator.adjoint(measured))
    gain = safe_divide(back_projection_norm, compute_norm(measured), 1.0)
    penalty: Tensor = problem.prior.value(noise) * (sigma / gain) ** problem.degree
    return penalty


@torch.no_grad()
def detect_collapse(problem: Problem, x: Tensor) -> Tensor:
    """Return a mask of the samples whose h(x) is negligible although x does not fit y."""
    value = problem.prior.value(x)
    negligible = value < _COLLAPSE_THRESHOLD * problem.start_value
    if problem.prior.degree is None or not negligible.any():
        return torch.zeros_like(negligible)
    residual_norm = compute_norm(problem.y - problem.operator(x))
    noise_penalty = compute_noise_penalty(problem, residual_norm / problem.measurement_count.sqrt())
    misfits = residual_norm > _COLLAPSE_THRESHOLD * compute_norm(problem.y)
    return negligible & misfits & (value < _COLLAPSE_THRESHOLD * noise_penalty)

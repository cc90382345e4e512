"""A joint fit of an image and smooth coil maps, by nonlinear inversion (Uecker et al. 2008)."""

import torch
from torch import Tensor

from torch_hbmap.core.tensors import compute_inner_product, get_spatial_axes, safe_divide
from torch_hbmap.operators.gram import LinearMap

_NEWTON_STEP_COUNT, _CONJUGATE_GRADIENT_COUNT = 16, 15
_REGULARISATION_DECAY = 0.5
# The spectrum of a map is weighted by (1 + k²/bandwidth²)^−order, for k in cycles.
_BANDWIDTH, _ORDER = 4.0, 4


def fit_coil_images(normal: LinearMap, back_projection: Tensor) -> Tensor:
    """Return the product of image and maps that fits the samples, `(1, coils, *spatial)`.

    Args:
        normal: FᴴWF for each coil, with density weights W, so that its norm is about 1.
        back_projection: FᴴWy.
    """
    axes, like = get_spatial_axes(back_projection), back_projection.real
    unit = back_projection.norm() / like[0, 0].numel() ** 0.5
    cycles = (
        torch.fft.fftfreq(n, 1 / n, dtype=like.dtype, device=like.device) for n in like.shape[2:]
    )
    squared_radii = torch.stack(torch.meshgrid(*cycles, indexing="ij")).square().sum(0)
    window = (1 + squared_radii / _BANDWIDTH**2) ** -_ORDER

    def decode(unknowns: Tensor) -> tuple[Tensor, Tensor]:
        """Channel 0 is the image, and the others are the weighted spectra of the maps."""
        return unknowns[:, :1], torch.fft.ifftn(window * unknowns[:, 1:], dim=axes, norm="ortho")

    def take_newton_step(unknowns: Tensor, regularisation: float) -> Tensor:
        image, maps = decode(unknowns)

        def apply_jacobian_adjoint(residual: Tensor) -> Tensor:
            spectra = window * torch.fft.fftn(image.conj() * residual, dim=axes, norm="ortho")
            return torch.cat([(maps.conj() * residual).sum(1, keepdim=True), spectra], 1)

        def apply_hessian(step: Tensor) -> Tensor:
            image_step, maps_step = decode(step)
            change = normal(image_step * maps + image * maps_step)
            return apply_jacobian_adjoint(change) + regularisation * step

        descent = apply_jacobian_adjoint(back_projection / unit - normal(image * maps))
        return unknowns + _solve_linear(
            apply_hessian, descent + regularisation * (start - unknowns)
        )

    unknowns = start = torch.cat([torch.ones_like(like[:, :1]), 0 * back_projection], 1)
    for index in range(_NEWTON_STEP_COUNT):
        unknowns = take_newton_step(unknowns, _REGULARISATION_DECAY**index)
    return torch.mul(*decode(unknowns)).mul(unit)


def _solve_linear(positive_map: LinearMap, target: Tensor) -> Tensor:
    """Run a fixed number of conjugate gradient steps on one sample."""
    x, residual, direction = torch.zeros_like(target), target, target
    energy = compute_inner_product(residual, residual)
    for _ in range(_CONJUGATE_GRADIENT_COUNT):
        product = positive_map(direction)
        step = safe_divide(energy, compute_inner_product(direction, product))
        x, residual = x + step * direction, residual - step * product
        previous_energy, energy = energy, compute_inner_product(residual, residual)
        direction = residual + safe_divide(energy, previous_energy) * direction
    return x

"""Density compensation as a preconditioner: a circulant bound on AᴴA from the sampling density.

Solvers divide each frequency of a step by this bound. Unlike weights on y, that leaves the noise
white and the minimiser unchanged.
"""

import torch
from torch import Tensor

from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_norm,
    draw_batch_noise,
    get_spatial_axes,
    safe_divide,
)
from torch_hbmap.operators.fourier import create_fourier_gram
from torch_hbmap.operators.gram import Gram, LinearMap
from torch_hbmap.operators.mri.nufft import Nufft
from torch_hbmap.operators.mri.toeplitz import ToeplitzNormal, compute_grid_density, compute_psf

_LANCZOS_STEP_COUNT = 10
# Lanczos iteration converges from below, and a step size from an underestimate diverges.
_SAFETY_FACTOR = 1.05
# Between distant samples the density is near zero, but AᴴA is not circulant and no such bound
# holds. The density is therefore dilated by this many cycles, and kept above this multiple of the
# Nyquist rate. Both lower the factor by which it must be scaled.
_DILATION_RADIUS, _MIN_DENSITY = 2, 2.0


@torch.no_grad()
def create_density_bound(nufft: Nufft, maps: Tensor | None, like: Tensor) -> Gram:
    """Return G ⪰ AᴴA for maps of `(1 or B, coils, *spatial)`, with one spectrum for each set."""
    psf = compute_psf(nufft, like.real.new_ones(len(nufft.frequencies)))
    sets = psf.new_ones(1, 1, *nufft.shape) if maps is None else maps
    density = torch.stack([compute_grid_density(psf, coil_maps) for coil_maps in sets])[:, None]
    for axis in get_spatial_axes(density):
        shifts = range(-_DILATION_RADIUS, _DILATION_RADIUS + 1)
        density = torch.stack([density.roll(shift, axis) for shift in shifts]).amax(0)
    power = broadcast_samples(compute_norm(sets).square() / density[0].numel(), density)
    density = density.maximum(_MIN_DENSITY * power).clamp_min(torch.finfo(density.dtype).tiny)
    probe, root = draw_batch_noise(density.to(psf.dtype)), density.rsqrt()
    gram, normal = create_fourier_gram(density[0, 0], probe), ToeplitzNormal(psf, maps)
    scale = _estimate_largest_eigenvalue(
        lambda z: root * gram.to_basis(normal(gram.from_basis(root * z))), probe
    )
    eigenvalues = _SAFETY_FACTOR * broadcast_samples(scale, density) * density
    return gram._replace(eigenvalues=eigenvalues if len(sets) > 1 else eigenvalues[0, 0])


def _estimate_largest_eigenvalue(hermitian_map: LinearMap, start: Tensor) -> Tensor:
    """Run Lanczos iteration on each sample, which needs a third of the steps of power iteration."""
    matrix = start.real.new_zeros(len(start), _LANCZOS_STEP_COUNT + 1, _LANCZOS_STEP_COUNT + 1)
    residual, previous, norm = start, torch.zeros_like(start), compute_norm(start)
    for step in range(_LANCZOS_STEP_COUNT):
        current = safe_divide(residual, broadcast_samples(norm, residual))
        residual = hermitian_map(current) - broadcast_samples(norm, start) * previous
        matrix[:, step, step] = projection = compute_inner_product(current, residual)
        residual, previous = residual - broadcast_samples(projection, start) * current, current
        matrix[:, step + 1, step] = norm = compute_norm(residual)
    eigenvalues: Tensor = torch.linalg.eigvalsh(matrix[:, :-1, :-1])
    return eigenvalues[:, -1]

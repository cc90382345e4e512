"""Coil sensitivities from the centre of k-space, by ESPIRiT (Uecker et al. 2014)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.tensors import safe_divide
from torch_hbmap.operators.mri.coil_noise import compute_whitening_matrix, mix_coils

_MAX_KERNEL_WIDTH = 6
# Singular values below this fraction of the largest are discarded even without noise.
_SINGULAR_VALUE_THRESHOLD = 0.02
# A pixel is outside the object if its eigenvalue is below the first threshold, and its
# low-resolution intensity is below the second, relative to the peak.
_EIGENVALUE_THRESHOLD, _INTENSITY_THRESHOLD = 0.95, 0.1
# Power iteration runs in blocks. A pixel stops when an iteration changes its unit vector by less
# than the tolerance.
_BLOCK_ITERATION_COUNT, _MAX_BLOCK_COUNT = 10, 30
_TOLERANCE = 1e-5
# The number of matrix entries that are held at once.
_MAX_ENTRY_COUNT = 2**22
# The maps are in phase with the first coil that has this fraction of the mean power.
_MIN_REFERENCE_POWER = 0.1


@torch.no_grad()
def estimate_coil_maps(calibration: Tensor, shape: Sequence[int], covariance: Tensor) -> Tensor:
    """Return unit-norm maps `(coils, *shape)`, which are zero outside the object.

    Args:
        calibration: The fully sampled centre of k-space, `(coils, *widths)`.
        shape: The spatial shape of x.
        covariance: That of the noise in `calibration`, between the coils.
    """
    unit, whitening = calibration.abs().max(), compute_whitening_matrix(covariance)
    calibration = mix_coils(whitening, calibration / unit)
    deviation = covariance.diagonal().real.mean().sqrt() / unit
    coefficients = _compute_projection_coefficients(calibration, deviation)

    vectors = _evaluate_series(_apply_taper(calibration), shape)
    intensity = _sum_squares(vectors).sqrt()
    is_object = intensity > _INTENSITY_THRESHOLD * intensity.max()
    vectors = vectors / intensity.clamp_min(1e-12)
    slab_size = max(_MAX_ENTRY_COUNT // (len(vectors) * vectors[:, 0].numel()), 1)
    for start in range(0, shape[0], slab_size):
        rows = slice(start, start + slab_size)
        matrices, slab = _evaluate_series(coefficients, shape, rows).flatten(2), vectors[:, rows]
        eigenvectors = _compute_eigenvectors(matrices, slab.flatten(1), is_object[rows].flatten())
        slab.copy_(eigenvectors.view_as(slab))

    maps = mix_coils(torch.linalg.inv(whitening), vectors)
    maps = maps * safe_divide(torch.ones_like(intensity), _sum_squares(maps).sqrt())
    powers = _sum_squares(maps.flatten(1).T)
    reference = int((powers >= _MIN_REFERENCE_POWER * powers.mean()).nonzero()[0])
    return maps * maps[reference].sgn().conj()


def _compute_projection_coefficients(calibration: Tensor, deviation: Tensor) -> Tensor:
    """Return the Fourier series `(coils, coils, *terms)` of ESPIRiT's matrix at each pixel."""
    # A narrow calibration region needs a narrow kernel, so that its patches span the signal space.
    widths = [min(width // 3 + 1, _MAX_KERNEL_WIDTH) for width in calibration.shape[1:]]
    patches, axes = calibration, tuple(range(-len(widths), 0))
    for axis, width in enumerate(widths, 1):
        patches = patches.unfold(axis, width, 1)
    rows = patches.movedim(0, len(widths)).flatten(len(widths)).flatten(0, -2)
    _, singular_values, kernels = torch.linalg.svd(rows, full_matrices=False)
    # `deviation` includes signal if there is little noise. Most singular values do not.
    deviation = deviation.minimum(2 * singular_values.median() / math.sqrt(max(rows.shape)))
    # Noise alone gives singular values up to this edge (Marchenko and Pastur 1967).
    noise_edge = deviation * sum(map(math.sqrt, rows.shape))
    threshold = noise_edge.maximum(_SINGULAR_VALUE_THRESHOLD * singular_values[0])
    rank = max(int((singular_values > threshold).sum()), 1)
    kernels = kernels[:rank].view(rank, len(calibration), *widths)
    coarse = torch.fft.ifftn(kernels, [2 * width - 1 for width in widths], axes, "forward")
    matrices = torch.einsum("ka...,kb...->ab...", coarse, coarse.conj()) / math.prod(widths)
    series: Tensor = torch.fft.fftshift(torch.fft.fftn(matrices, dim=axes, norm="forward"), axes)
    return series


def _apply_taper(calibration: Tensor) -> Tensor:
    for axis, width in enumerate(calibration.shape[1:], 1 - calibration.ndim):
        taper = (math.pi / width * _compute_offsets(width, calibration)).cos()
        calibration = calibration * taper.view(-1, *[1] * (-1 - axis))
    return calibration


def _evaluate_series(
    coefficients: Tensor, shape: Sequence[int], rows: slice = slice(None)
) -> Tensor:
    """Evaluate a centred Fourier series over the last axes, at `rows` of the pixel grid."""
    for axis, size in enumerate(shape):
        positions = _compute_offsets(size, coefficients)[rows if axis == 0 else slice(None)] / size
        orders = _compute_offsets(coefficients.shape[-len(shape)], coefficients)
        basis = torch.exp(2j * math.pi * orders[:, None] * positions)
        coefficients = coefficients.movedim(-len(shape), -1) @ basis
    return coefficients


def _compute_offsets(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype.to_real(), device=like.device) - size // 2


def _compute_eigenvectors(matrices: Tensor, start: Tensor, is_object: Tensor) -> Tensor:
    """Return the leading eigenvectors of `(coils, coils, pixels)`, or 0 outside the object."""
    vectors = torch.zeros_like(start)
    # The Frobenius norm bounds the eigenvalue, so it excludes pixels before any iteration.
    is_active = is_object | (_sum_squares(matrices.flatten(0, 1)) > _EIGENVALUE_THRESHOLD**2)
    indices, current = torch.arange(len(is_object), device=start.device), start
    for _ in range(_MAX_BLOCK_COUNT):
        indices, current = indices[is_active], current[:, is_active]
        if not len(indices):
            break
        matrices = matrices[:, :, is_active]
        for _ in range(_BLOCK_ITERATION_COUNT):
            previous, product = current, torch.zeros_like(current)
            for column, entry in zip(matrices.unbind(1), current, strict=True):
                product.addcmul_(column, entry)
            eigenvalues = _sum_squares(product).sqrt()
            current = product / eigenvalues.clamp_min(1e-12)
        vectors[:, indices] = current * (is_object[indices] | (eigenvalues > _EIGENVALUE_THRESHOLD))
        is_active = _sum_squares(current - previous) > _TOLERANCE**2
    return vectors


def _sum_squares(values: Tensor) -> Tensor:
    return (values * values.conj()).real.sum(0)

"""The centre of k-space on a Cartesian grid, from which coil maps are estimated."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.operators.mri.nlinv import fit_coil_images
from torch_hbmap.operators.mri.nufft import Nufft
from torch_hbmap.operators.mri.toeplitz import ToeplitzNormal, compute_density_weights, compute_psf

_MIN_WIDTH, _MAX_WIDTH = 6, 24
# The width of the grid for non-Cartesian samples, and how far from its centre they are used.
_GRID_WIDTH, _MAX_FREQUENCY = 32, 14
_CONSISTENCY_ITERATION_COUNT = 10


def extract_calibration(kspace: Tensor) -> Tensor:
    """Return the largest fully sampled box of `(coils, *spatial)` around the zero frequency."""
    mask = (kspace != 0).any(0)
    widths = [1] * mask.ndim
    for _, axis in itertools.product(range(_MAX_WIDTH - 1), range(mask.ndim)):
        wider = [width + (index == axis) for index, width in enumerate(widths)]
        if wider[axis] <= mask.shape[axis] and _crop_centre(mask, wider).all():
            widths = wider
    if any(width < min(_MIN_WIDTH, size) for width, size in zip(widths, mask.shape, strict=True)):
        raise InputError(
            f"kspace has no calibration centre: the fully sampled box about index size // 2 is "
            f"{'×'.join(map(str, widths))}, and coil maps need {_MIN_WIDTH} along each axis. Check "
            f"that the zero frequency is centred, or pass maps."
        )
    return _crop_centre(kspace, widths)


@torch.no_grad()
def grid_calibration(
    samples: Tensor, frequencies: Tensor, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the central box of `(coils, count)` samples, and its relative noise variance.

    A joint fit of a low-resolution image and smooth maps fills the gaps of the trajectory. Each
    coil's image is then corrected to agree with its own samples.
    """
    is_central = (frequencies.abs() <= _MAX_FREQUENCY).all(1)
    if not samples[:, is_central].any():
        raise InputError(
            f"kspace has no nonzero sample within {_MAX_FREQUENCY} cycles of the zero frequency, "
            f"from which coil maps are estimated. Check that trajectory is centred, or pass maps."
        )
    nufft = Nufft(frequencies[is_central], tuple(min(size, _GRID_WIDTH) for size in shape))
    weights = compute_density_weights(nufft, samples)
    normal = ToeplitzNormal(compute_psf(nufft, weights), None)
    back_projection = nufft.adjoint(weights * samples[None, :, is_central])
    images = fit_coil_images(normal, back_projection)
    for _ in range(_CONSISTENCY_ITERATION_COUNT):
        images = images + 0.5 * (back_projection - normal(images))
    axes = get_spatial_axes(images)
    spectra = torch.fft.fftn(torch.fft.ifftshift(images, axes), dim=axes, norm="ortho")
    widths = [min(size, _MAX_WIDTH) for size in shape]
    calibration = _crop_centre(torch.fft.fftshift(spectra, axes)[0], widths)
    return calibration, weights.square().sum() / weights.sum()


def _crop_centre(values: Tensor, widths: Sequence[int]) -> Tensor:
    """Crop the last axes to `widths`, so that index `size // 2` becomes `width // 2`."""
    for axis, width in enumerate(widths, -len(widths)):
        values = values.narrow(axis, values.shape[axis] // 2 - width // 2, width)
    return values

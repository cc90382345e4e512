"""Estimation of a photograph's blur kernel from the photograph alone, from coarse to fine."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.tensors import view_as_real
from torch_hbmap.core.validation import check_count, check_dtype, check_values
from torch_hbmap.noise import estimate_sigma
from torch_hbmap.noise.filters import normalise_samples
from torch_hbmap.optics.marginal_likelihood import normalise_kernel, refine_kernel

_LEVEL_RATIO = math.sqrt(2)
_COARSEST_KERNEL_SIZE = 5
# The estimate may drift beyond `size` by this factor, so that its ends are not cut off.
_SUPPORT_RATIO = 1.2
# A larger image is cropped to this many pixels, or kernel sizes if that is more, along each axis.
_WINDOW_SIZE, _WINDOW_KERNEL_RATIO = 512, 10
_MIN_IMAGE_SIZE = 16
# The window leaves the centroid only where each pixel of shift gains this fraction of the mass.
_MASS_PER_PIXEL = 0.001


@torch.no_grad()
def estimate_kernel(y: Tensor, size: int | None = None) -> Tensor:
    """Estimate the blur kernel of each image, such as its camera shake, for `Blur`.

    The kernel maximises the likelihood of y with the sharp image integrated out, so it does not
    collapse to the identity. Any shift of it explains y equally well; it is centred on its
    centroid as far as it fits. It is a constant, with no gradient with respect to y.

    Args:
        y: `(B, C, height, width)`, in any units. The channels share the blur.
        size: The side of the kernel, which should exceed the extent of the blur. By default 1/8
            of the shorter side of y up to 31, or 1/32 of it if that is more.

    Returns:
        Nonnegative kernels `(B, 1, size, size)` that each sum to 1.
    """
    size = _check_arguments(y, size)
    with use_full_precision(y.device):
        channels = view_as_real(y).movedim(-1, 2).flatten(1, 2) if y.is_complex() else y
        image, is_clipped = _combine_channels(normalise_samples(channels)[0])
        planes = _crop_to_edges(torch.cat([image, is_clipped], 1), size)
        sigma = estimate_sigma(planes[:, :1]).view(-1, 1, 1, 1)
        impulse = image.new_ones(len(y), 1, 1, 1)
        kernel = impulse
        level_count = max(math.ceil(math.log(size / _COARSEST_KERNEL_SIZE, _LEVEL_RATIO)), 0)
        for level in range(level_count, -1, -1):
            scale = _LEVEL_RATIO**-level
            level_size = int(_SUPPORT_RATIO * size * scale) // 2 * 2 + 3
            resized = functional.interpolate(planes, None, scale, "bicubic", antialias=True)
            kernel = _resample_kernel(kernel, level_size, _LEVEL_RATIO, _centre_support(kernel))
            kernel = refine_kernel(
                kernel, resized[:, :1], resized[:, 1:], scale * sigma, level == 0
            )
        kernel = _resample_kernel(kernel, size, 1.0, _centre_mass(kernel, size))
        is_constant = image.amax((2, 3), True) == image.amin((2, 3), True)
        identity = _resample_kernel(impulse, size, 1.0, _centre_mass(impulse, size))
        return identity.where(is_constant, kernel)


def _check_arguments(y: Tensor, size: int | None) -> int:
    """Return `size`, or its default."""
    check_dtype("y", y)
    if y.ndim != 4:
        raise InputError(
            f"y has shape {tuple(y.shape)}, but estimate_kernel expects (batch, channels, height, "
            f"width). For one grey image, pass y[None, None]."
        )
    check_values("y", y)
    side = min(y.shape[2:])
    size = max(min(side // 8, 31), side // 32) | 1 if size is None else check_count("size", size)
    if side < (min_side := max(2 * size, _MIN_IMAGE_SIZE)):
        raise InputError(
            f"y has shape {tuple(y.shape)}, but a kernel of size={size} needs a height and a width "
            f"of at least {min_side}."
        )
    return size


def _combine_channels(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixture of channels with the strongest edges, and a 0/1 map of clipped pixels."""
    differences = torch.cat([y.diff(dim=axis).flatten(2) for axis in (2, 3)], 2)
    weights = torch.linalg.eigh(differences @ differences.mT).eigenvectors[..., -1]
    weights = weights.where(weights.sum(1, True) > 0, -weights)
    image = ((y - y.mean((2, 3), True)) * weights[..., None, None]).sum(1, True)
    maxima = y.amax((2, 3), True)
    is_clipped = (y == maxima) & (maxima > y.amin((2, 3), True))
    return image, is_clipped.any(1, True).to(y.dtype)


def _crop_to_edges(planes: Tensor, size: int) -> Tensor:
    """Return the window of each sample in which plane 0 has the most edges along both axes."""
    window = [min(n, max(_WINDOW_SIZE, _WINDOW_KERNEL_RATIO * size)) for n in planes.shape[2:]]
    if window == list(planes.shape[2:]):
        return planes
    # Differences of block means measure edges at the scale of the blur, and not noise.
    block_size = max(size // 4, 2)
    means = functional.avg_pool2d(planes[:, :1], block_size)
    energies = torch.cat(torch.gradient(means, dim=(2, 3)), 1).square()
    for block_counts in ([-(-window[0] // block_size), 1], [1, -(-window[1] // block_size)]):
        counts = [min(pair) for pair in zip(block_counts, energies.shape[2:], strict=True)]
        energies = functional.avg_pool2d(energies, counts, 1)
    best_indices = energies.prod(1).flatten(1).argmax(1).tolist()
    crops = []
    for sample, index in zip(planes, best_indices, strict=True):
        top, left = (block_size * block for block in divmod(index, energies.shape[3]))
        crops.append(sample[:, top : top + window[0], left : left + window[1]])
    return torch.stack(crops)


def _create_offsets(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device) - size // 2


def _compute_marginals(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mass of each row and column, `(B, 2, size)`, and the centroid, `(B, 2, 1)`."""
    marginals = torch.cat([kernel.sum(3), kernel.sum(2)], 1)
    return marginals, (marginals * _create_offsets(kernel.shape[-1], kernel)).sum(-1, True)


def _centre_support(kernel: Tensor) -> Tensor:
    """Return an origin near the middle of the support that puts the centroid on a finer pixel."""
    marginals, centroid = _compute_marginals(kernel)
    first, last = ((marginals.cumsum(-1) < mass).sum(-1, True) for mass in (0.02, 0.98))
    middle = (first + last) / 2 - kernel.shape[-1] // 2
    return centroid + ((middle - centroid) * _LEVEL_RATIO).round() / _LEVEL_RATIO


def _centre_mass(kernel: Tensor, size: int) -> Tensor:
    """Return the centre of the window of `size` that holds the most mass, nearest the centroid."""
    marginals, centroid = _compute_marginals(kernel)
    offsets = _create_offsets(kernel.shape[-1], kernel)
    distances = offsets[:, None] - offsets
    is_inside = (distances >= -(size // 2)) & (distances <= (size - 1) // 2)
    masses = marginals @ is_inside.to(kernel.dtype)
    return offsets[(masses - _MASS_PER_PIXEL * (offsets - centroid).abs()).argmax(-1, True)]


def _resample_kernel(kernel: Tensor, size: int, magnification: float, origin: Tensor) -> Tensor:
    """Interpolate `kernel` linearly on a grid of `size` whose centre is `origin`, `(B, 2, 1)`."""
    positions = origin + _create_offsets(size, kernel) / magnification
    weights = (1 - (positions[..., None] - _create_offsets(kernel.shape[-1], kernel)).abs()).relu()
    return normalise_kernel(weights[:, :1] @ kernel @ weights[:, 1:].mT)

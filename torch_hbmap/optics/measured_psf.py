"""Conversion of the image of a bead into a kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.padding import pad_zeros
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.validation import check_values
from torch_hbmap.noise import estimate_sigma
from torch_hbmap.noise.filters import SQUARED_TAPS
from torch_hbmap.optics.validation import Values, convert_values

# A local mean is significant if it exceeds this many standard deviations of its noise.
_SIGNIFICANCE = 4
_WINDOW_WIDTHS = (9, 5, 3)
# In the image of a bead, the median lies below this fraction of the way from background to peak.
_MAX_MEDIAN_FRACTION = 0.1
_LANCZOS_RADIUS = 4
_NEGLIGIBLE_FRACTION = 1e-6


def prepare_psf(
    psf: Tensor,
    spacing: Values | None = None,
    image_spacing: Values | None = None,
    image_shape: Sequence[int] | None = None,
) -> Tensor:
    """Return a measured PSF without its background, centred, and on the grid of an image.

    The result has odd sizes, and the sum of `psf` above its background. A kernel that is not a
    spot on a dark background, such as a box, is only resampled and cropped.

    Args:
        psf: The image of one bead, `(*spatial)`, or `(B, C, *spatial)` with 2 or 3 spatial axes.
        spacing: The voxel size of `psf`.
        image_spacing: That of the image, in the same unit. If either is None, they are equal.
        image_shape: The spatial shape of the image, to which a wider PSF is cropped. Planes that
            connect no two planes of the image are removed.
    """
    check_values("psf", psf)
    if psf.is_complex() or not 1 <= psf.ndim <= 5:
        raise InputError(
            f"psf has shape {tuple(psf.shape)} and dtype {psf.dtype}; expected real values with 1 "
            f"to 3 spatial axes."
        )
    if psf.ndim in (4, 5):
        planes = [prepare_psf(p, spacing, image_spacing, image_shape) for p in psf.flatten(0, 1)]
        shape = [max(sizes) for sizes in zip(*(plane.shape for plane in planes), strict=True)]
        padded = [_resize_about_centre(plane, shape) for plane in planes]
        return torch.stack(padded).view(*psf.shape[:2], *shape)
    if image_shape is not None and len(image_shape) != psf.ndim:
        raise InputError(
            f"psf has shape {tuple(psf.shape)}, but the image has the spatial shape "
            f"{tuple(image_shape)}. They must have the same number of axes."
        )
    strides = [1.0] * psf.ndim
    if spacing is not None and image_spacing is not None:
        image_steps = convert_values("image_spacing", image_spacing, psf.ndim, "axis")
        strides = (image_steps / convert_values("spacing", spacing, psf.ndim, "axis")).tolist()

    spot = _remove_background(psf)
    centre = [float(size // 2) for size in psf.shape] if spot is None else _locate_peak(spot)
    kernel = psf if spot is None else spot
    total, is_nonnegative = kernel.sum(), bool(kernel.min() >= 0)
    for axis, (position, stride) in enumerate(zip(centre, strides, strict=True)):
        max_half_size = math.inf
        if image_shape is not None:
            max_half_size = (image_shape[axis] - 1) // (1 if axis == psf.ndim - 3 else 2)
        kernel = _resample_axis(kernel, axis, position, stride, max_half_size)
    if not is_nonnegative:
        return kernel * math.prod(strides)
    kernel = kernel.relu()
    return kernel * (total / kernel.sum().clamp_min(torch.finfo(kernel.dtype).tiny))


def _remove_background(psf: Tensor) -> Tensor | None:
    """Return `psf` without its offset and the noise around the spot, or None if it has no spot.

    Clipping the noise at zero would leave a positive mean, whose sum can exceed that of the spot.
    Faint regions therefore take the mean over the smallest window in which it is significant.
    """
    values = psf.detach()
    sigma = _estimate_noise_level(values)
    background = _estimate_background(values, sigma)
    height = values.max() - background
    is_spot = values.median() - background < _MAX_MEDIAN_FRACTION * height
    if not is_spot or height < 2 * _SIGNIFICANCE * sigma:
        return None

    signal, spot = psf - background, torch.zeros_like(psf)
    means = [_compute_box_mean(signal, width) for width in _WINDOW_WIDTHS]
    for width, mean, finer in zip(_WINDOW_WIDTHS, means, [*means[1:], signal], strict=True):
        counts = _compute_box_sum(torch.ones_like(values), width)
        spot = finer.where(mean > _SIGNIFICANCE * sigma / counts.sqrt(), spot)
    return spot.relu()


def _estimate_noise_level(psf: Tensor) -> float:
    if max(psf.shape) < len(SQUARED_TAPS):
        return 0.0
    # The mirror image cancels the fine structure of a computed PSF, which is not noise.
    candidates = torch.stack([psf, (psf - psf.flip(-1)) / math.sqrt(2)])
    return float(estimate_sigma(candidates[:, None]).min())


def _estimate_background(psf: Tensor, sigma: float) -> Tensor:
    """Return the mode of the darkest local means."""
    width = 5
    means = _compute_box_mean(psf, width).flatten()
    mean_deviation = sigma / math.sqrt(math.prod(min(width, size) for size in psf.shape))
    rank = math.ceil(0.02 * len(means))
    mode = means.kthvalue(rank).values
    for _ in range(10):
        mode = means[means <= mode + 3 * mean_deviation].median()
    # If the spot fills the array, every window holds some of it, and single voxels bound the mode.
    return mode.minimum(psf.flatten().kthvalue(rank).values + 2.5 * sigma)


def _compute_box_sum(values: Tensor, width: int) -> Tensor:
    for axis in range(-values.ndim, 0):
        values = pad_zeros(values, axis, width // 2, width // 2).unfold(axis, width, 1).sum(-1)
    return values


def _compute_box_mean(values: Tensor, width: int) -> Tensor:
    return _compute_box_sum(values, width) / _compute_box_sum(torch.ones_like(values), width)


def _locate_peak(spot: Tensor) -> list[float]:
    """Return the centroid of the part above half the maximum, without any other bead."""
    means = _compute_box_mean(spot.detach(), 3)
    weights = (means - means.max() / 2).relu()
    peak = torch.stack(torch.unravel_index(weights.argmax(), weights.shape))
    # On the line through the peak along each axis, the nearest zero bounds the spot.
    half_widths = []
    for axis, index in enumerate(peak.tolist()):
        line = weights[*peak[:axis], :, *peak[axis + 1 :]]
        distances = ((line == 0).nonzero() - index).abs()
        half_widths.append(int(distances.min()) if len(distances) else len(line))
    indices = weights.nonzero()
    indices = indices[((indices - peak).abs() <= 2 * peak.new_tensor(half_widths)).all(1)]
    masses = weights[*indices.T, None]
    centroid: list[float] = ((masses * indices).sum(0) / masses.sum()).tolist()
    return centroid


def _resample_axis(
    kernel: Tensor, axis: int, centre: float, stride: float, max_half_size: float
) -> Tensor:
    """Sample `axis` at centre + stride·i by Lanczos interpolation, as far as its values extend.

    There is no antialiasing, since the planes of a stack are point samples too.
    """
    indices = torch.arange(kernel.shape[axis], device=kernel.device, dtype=kernel.dtype) - centre
    magnitudes = kernel.detach().abs().movedim(axis, 0).reshape(len(indices), -1).amax(1)
    has_values = magnitudes >= _NEGLIGIBLE_FRACTION * magnitudes.max()
    half_size = int(min(float((indices.abs() * has_values).max()) / stride + 0.01, max_half_size))
    positions = torch.arange(-half_size, half_size + 1, device=kernel.device, dtype=kernel.dtype)
    distances = (stride * positions[:, None] - indices).clamp(-_LANCZOS_RADIUS, _LANCZOS_RADIUS)
    weights = distances.sinc() * (distances / _LANCZOS_RADIUS).sinc()
    with use_full_precision(kernel.device):
        return (kernel.movedim(axis, -1) @ weights.T).movedim(-1, axis)


def _resize_about_centre(kernel: Tensor, shape: Sequence[int]) -> Tensor:
    margins = [(new - old) // 2 for new, old in zip(shape, kernel.shape, strict=True)]
    return torch.nn.functional.pad(kernel, [margin for margin in margins[::-1] for _ in range(2)])

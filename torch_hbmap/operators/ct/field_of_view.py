"""The width of the image that a sinogram needs, if the object extends beyond the detector."""

import math

import torch
from torch import Tensor

from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.projection import Projector

_WIDTH_FACTORS = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0)
# The size of the binned problem on which the widths are compared.
_COARSE_WIDTH, _MAX_VIEW_COUNT = 48, 60
_ITERATION_COUNT = 150
# Relative residuals below this are the error of binning.
_MIN_RESIDUAL = 0.003
# The factors by which the first widening, and each further one, must reduce the residual.
_MIN_FIRST_IMPROVEMENT, _MIN_IMPROVEMENT = 1.5, 1.2


def find_image_margin(sinogram: Tensor, geometry: Geometry) -> int:
    """Return the pixels to add on each side of the image, so that it explains the CPU sinogram.

    The least such margin is the best: a larger one spreads the object, and lowers its interior.
    """
    size = max(geometry.shape[-2:])
    # The source must stay outside the image.
    limit = (geometry.source_distance - math.hypot(*geometry.shape[-2:]) / 2) / math.sqrt(2)
    margin, residual = 0, _compute_residual(sinogram, geometry, 0)
    if residual < _MIN_RESIDUAL:
        return 0
    for factor in _WIDTH_FACTORS:
        wider_margin = math.floor(min(size * (factor - 1) / 2, 0.9 * limit))
        wider_residual = _compute_residual(sinogram, geometry, wider_margin)
        if residual <= wider_residual * (_MIN_IMPROVEMENT if margin else _MIN_FIRST_IMPROVEMENT):
            break
        margin, residual = wider_margin, wider_residual
    return margin


def _compute_residual(sinogram: Tensor, geometry: Geometry, margin: int) -> float:
    """Return the relative residual of a coarse nonnegative least-squares image."""
    factor = max(geometry.detector_shape[-1] // _COARSE_WIDTH, 1)
    views = slice(None, None, math.ceil(len(sinogram) / _MAX_VIEW_COUNT))
    y = torch.nn.functional.avg_pool1d(sinogram[views], factor)[None, None].float()
    pixel_size = max(max(geometry.shape[-2:]) / _COARSE_WIDTH, 1)
    coarse = Geometry(
        # An odd size is centred on the axis, and so covers the image of either parity.
        tuple(math.ceil((size + 2 * margin) / pixel_size) | 1 for size in geometry.shape[-2:]),
        geometry.degrees[views],
        y.shape[-1:],
        (geometry.center - (factor - 1) / 2) / factor,
        geometry.source_distance / pixel_size,
        geometry.detector_distance / pixel_size,
        geometry.detector_spacing * factor / pixel_size,
    )
    projector, x = Projector(coarse.compute_rays(y), coarse.shape), y.new_zeros(1, 1, *coarse.shape)
    # FISTA with the diagonal majoriser AᴴA·1.
    steps = projector.adjoint(projector(x + 1)).clamp_min(1e-6).reciprocal()
    extrapolated = x
    for iteration in range(_ITERATION_COUNT):
        gradient = projector.adjoint(projector(extrapolated) - y)
        previous, x = x, (extrapolated - steps * gradient).clamp_min(0)
        extrapolated = x + iteration / (iteration + 3) * (x - previous)
    return float((projector(x) - y).norm() / y.norm().clamp_min(torch.finfo(y.dtype).tiny))

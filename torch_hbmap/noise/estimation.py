"""Estimation of a `NoiseModel` from y alone."""

import math

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.networks import load_network
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.tensors import broadcast_samples, safe_divide
from torch_hbmap.core.validation import check_dtype, check_image, check_values
from torch_hbmap.noise.features import compute_features, find_piecewise_constant
from torch_hbmap.noise.filters import normalise_samples
from torch_hbmap.noise.model import NoiseModel, compute_total_variance
from torch_hbmap.noise.network import NoiseNetwork
from torch_hbmap.noise.outliers import find_saturated, replace_impulses
from torch_hbmap.noise.planes import (
    MIN_AXIS_LENGTH,
    MIN_VALUE_COUNT,
    PlaneLayout,
    compute_channel_basis,
    get_cell_shape,
    mix_channels,
)

# The network's error in a log variance. Smaller departures from white noise are not significant.
_LOG_RESOLUTION = 0.15
# A component with less than this fraction of the sample's standard deviation is rounding error.
_MIN_COMPONENT_DEVIATION = 1e-4


@torch.no_grad()
def estimate_noise(y: Tensor) -> NoiseModel:
    """Estimate the noise of each sample from the sample alone, whatever its units and offset.

    Args:
        y: Signals, images or volumes `(B, C, *spatial)`, real or complex. They may be blurred or
            be sinograms. Each needs 256 values per channel and an axis of 16.
    """
    check_dtype("y", y)
    check_image("y", y, "estimate_noise")
    check_values("y", y)
    if (layout := PlaneLayout.create(y)) is None:
        raise InputError(
            f"y.shape is {tuple(y.shape)}; expected at least {MIN_VALUE_COUNT} values per channel "
            f"and a spatial axis of at least {MIN_AXIS_LENGTH}."
        )
    with use_full_precision(y.device):
        model, impulse_cells = _predict_model(y, layout)
        if impulse_cells.any():
            planes = layout.split(y)
            # The first pass overestimates the noise, because it still includes the impulses.
            for _ in range(2):
                relative = layout.split(model.compute_relative_variance().sqrt())
                deviations = broadcast_samples(model.sigma, relative) * relative
                deviations = deviations.repeat(1, 1 + y.is_complex(), 1, 1, 1)
                candidates = _expand_cells(impulse_cells.to(planes.dtype), planes, "nearest") > 0
                repaired = replace_impulses(planes, deviations, candidates.expand_as(planes))
                model, remaining_cells = _predict_model(layout.restore(repaired), layout)
                impulse_cells = impulse_cells | remaining_cells
            model = model._replace(outliers=model.y != y)
        return model._replace(saturated=find_saturated(model.y))


def _predict_model(y: Tensor, layout: PlaneLayout) -> tuple[NoiseModel, Tensor]:
    """Return the model without outliers, and the mask of the cells that contain impulses."""
    planes, unit = normalise_samples(layout.split(y))
    # Subtracting one of the values first keeps a constant sample exactly zero.
    planes = planes - planes[:, :, :1, :1, :1]
    planes = planes.sub_(planes.mean((2, 3, 4), keepdim=True))
    basis = compute_channel_basis(planes)
    components = mix_channels(basis.mT, planes)
    deviations = components.square().mean((2, 3, 4)).sqrt()
    varies = deviations > _MIN_COMPONENT_DEVIATION * deviations.amax(1, keepdim=True)
    varies &= ~find_piecewise_constant(components.flatten(0, 1)).view_as(varies)
    components = components.mul_(deviations.reciprocal().where(varies, 0)[..., None, None, None])

    cells, summary, log_reference = compute_features(components.flatten(0, 1))
    prediction = load_network(NoiseNetwork, y.device, planes.dtype)(cells, summary)
    log_spectrum, log_error, log_map, logits = (p.unflatten(0, varies.shape) for p in prediction)
    log_scale = log_reference.view_as(varies) + 2 * deviations.where(varies, 1).log()
    log_spectrum = log_spectrum + log_scale[..., None]
    # The other components are noiseless: they get a negligible fraction of the largest variance.
    log_floor = log_spectrum.masked_fill(~varies[..., None], -60).amax((1, 2), keepdim=True) - 14
    log_spectrum = _shrink_spectrum(log_spectrum.where(varies[..., None], log_floor))
    log_peak = log_spectrum.amax((1, 2), keepdim=True)
    spectrum = (log_spectrum - log_peak).exp()
    variance = compute_total_variance(spectrum, len(layout.plane_axes)).mean(1)
    variance = variance.masked_fill((spectrum == 1).flatten(1).all(1), 1)
    sigma = unit * (log_peak.flatten() / 2).exp() * variance.sqrt() * varies.any(1)

    cell_height, cell_width = get_cell_shape(planes.shape[3])
    grid = planes.shape[2], -(-planes.shape[3] // cell_height), -(-planes.shape[4] // cell_width)
    cell_map = (log_map + math.log(log_map.shape[2])).exp()
    departure = (cell_map - 1).square().mean(2, keepdim=True).sqrt()
    strength = _compute_significance(departure) * varies[..., None]
    modulation = pointwise = planes.new_ones(*varies.shape, 1, 1, 1)
    if strength.any():
        variation = (strength * (cell_map - 1)).unflatten(2, grid)
        modulation = 1 + _expand_cells(variation, planes, "bilinear")
        pointwise = modulation + _compute_level_correction(components, variation)
    no_entries = torch.zeros_like(y, dtype=torch.bool)
    spectrum = safe_divide(spectrum, variance[:, None, None])
    error = log_error.exp().where(varies[..., None], 0.0)
    model = NoiseModel(
        sigma, basis, spectrum, error, modulation, pointwise, y, no_entries, no_entries
    )
    return model, ((logits > 0) & varies[..., None]).any(1, keepdim=True).unflatten(2, grid)


def _compute_level_correction(components: Tensor, variation: Tensor) -> Tensor:
    """Regress the cells' variance on their level, and apply the slope to the finer detail."""
    cell = get_cell_shape(components.shape[3])
    levels = nn.functional.avg_pool2d(components.flatten(0, 1), cell, ceil_mode=True)
    levels, axes = levels.view_as(variation), (2, 3, 4)
    centred = levels - levels.mean(axes, keepdim=True)
    covariance, variance = ((centred * v).mean(axes, keepdim=True) for v in (variation, centred))
    detail = components - _expand_cells(levels, components, "bilinear")
    return detail.mul_(safe_divide(covariance, variance))


def _shrink_spectrum(log_spectrum: Tensor) -> Tensor:
    """Remove the differences between bands, and then components, that are not significant."""
    for axes in ((2,), (1, 2)):
        mean = log_spectrum.mean(axes, keepdim=True)
        departure = (log_spectrum - mean).square().mean(axes, keepdim=True).sqrt()
        log_spectrum = mean + _compute_significance(departure) * (log_spectrum - mean)
    return log_spectrum


def _compute_significance(departure: Tensor) -> Tensor:
    """Return a factor that rises from 0 at the network's resolution to 1 at twice that."""
    return (departure / _LOG_RESOLUTION - 1).clamp(0, 1)


def _expand_cells(cells: Tensor, planes: Tensor, mode: str) -> Tensor:
    """Interpolate one value per cell to the size of `planes`."""
    height, width = planes.shape[3:]
    expanded: Tensor = nn.functional.interpolate(
        cells.flatten(0, 1), scale_factor=get_cell_shape(height), mode=mode
    )
    return expanded[..., :height, :width].reshape(*cells.shape[:3], height, width)

"""The input of the noise network: statistics that depend on neither the units nor the offset."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_hbmap.core.results import GROUP_COUNT
from torch_hbmap.noise.filters import compute_quantiles
from torch_hbmap.noise.planes import compute_band_energies, get_cell_shape

_BAND_COUNT = GROUP_COUNT + 1
_QUANTILES = (0.05, 0.25, 0.5, 0.85)
CELL_FEATURE_COUNT = 3 * _BAND_COUNT + 8
GLOBAL_FEATURE_COUNT = len(_QUANTILES) * _BAND_COUNT + 10
# The smallest energy that is resolved, as a fraction of the variance of the component.
_ENERGY_FLOOR = 1e-9
_ZERO_TOLERANCE = 1e-7
_MAX_QUANTILE_CELL_COUNT = 2048
# At most this fraction of the steps of a piecewise-constant image lead to an extremum, and its
# edges cover at most this fraction of the cells that they cross.
_MAX_EXTREMUM_FRACTION, _MAX_EDGE_DENSITY = 0.1, 0.6


class Features(NamedTuple):
    """The statistics of N components, each of which consists of planes divided into cells."""

    cells: Tensor  #: `(N, cell_count, CELL_FEATURE_COUNT)`
    summary: Tensor  #: `(N, GLOBAL_FEATURE_COUNT)`
    log_reference: Tensor  #: `(N,)`: the log energy to which features and outputs are relative


def compute_features(planes: Tensor) -> Features:
    """Return the features of `(N, planes, height, width)`, which has mean 0 and variance 1."""
    count, plane_count, height = planes.shape[:3]
    values, cell = planes.flatten(0, 1), get_cell_shape(height)
    blocks_per_cell, neighbourhood = ((2, 2), (3, 3)) if height > 1 else ((1, 4), (1, 9))

    def average(maps: Tensor, shape: tuple[int, int] = cell) -> Tensor:
        return nn.functional.avg_pool2d(maps, shape, ceil_mode=True)

    def list_cells(maps: Tensor) -> Tensor:
        return maps.unflatten(0, (count, plane_count)).movedim(2, -1).flatten(1, 3)  # type: ignore[no-any-return]

    block_energies = compute_band_energies(values).add_(_ENERGY_FLOOR)
    log_energies = average(block_energies, blocks_per_cell).log()
    sparsity = log_energies - average(block_energies.log(), blocks_per_cell)
    padding = neighbourhood[0] // 2, neighbourhood[1] // 2
    surroundings = nn.functional.avg_pool2d(log_energies, neighbourhood, 1, padding, False, False)

    laplacian = compute_laplacian(values)
    squares = laplacian.square()
    # The tolerance keeps the zeros of integer data in any units, despite rounding.
    is_zero = squares <= _ZERO_TOLERANCE * squares.mean((1, 2), keepdim=True)
    second_moment = average(squares) + _ENERGY_FLOOR
    skewness = average(squares * laplacian) / second_moment**1.5
    kurtosis = average(squares.square_()) / second_moment.square()
    constant_fraction, level = average(is_zero.to(values.dtype)), average(values)
    repeated_fraction = average((values == values.roll(1, 2)).to(values.dtype))
    shape_maps = torch.stack(
        [skewness / 2, kurtosis.log1p() - 1.4, constant_fraction, level, repeated_fraction], 1
    )
    log_energies, surroundings, sparsity, shape_maps = map(
        list_cells, (log_energies, surroundings, sparsity, shape_maps)
    )

    is_constant, level = shape_maps[..., 2:3] > 0.9, shape_maps[..., 3]
    stride = log_energies.shape[1] // _MAX_QUANTILE_CELL_COUNT | 1
    excluded = is_constant[:, ::stride] & ~is_constant[:, ::stride].all(1, keepdim=True)
    varying = log_energies[:, ::stride].masked_fill(excluded, torch.nan)
    quantiles = compute_quantiles(varying.mT.flatten(0, 1), _QUANTILES).view(count, _BAND_COUNT, -1)
    reference = quantiles[:, 1:4, 1].mean(1)

    def normalise(log_values: Tensor) -> Tensor:
        return ((log_values - reference.view(-1, *[1] * (log_values.ndim - 1))) / 2).clamp(-5, 5)

    # Photon noise grows with the level above black, which the darkest cell approximates.
    brightness = level - level.amin(1, keepdim=True)
    mean_brightness = brightness.mean(1, keepdim=True) + 1e-3
    headroom = planes.flatten(1).amax(1, keepdim=True) - level
    level_features = [(brightness / mean_brightness + 0.03).log(), (headroom + 0.03).log()]
    level_features.append((headroom / (reference[:, None] / 2).exp()).clamp(0, 4) / 2 - 2)
    cells = [normalise(log_energies), shape_maps.clamp(-5, 5), torch.stack(level_features, 2)]
    cells += [normalise(surroundings), 2 * sparsity.clamp_max(3)]

    summary = [
        reference / 4 + 1,
        mean_brightness[:, 0].clamp_max(4) - 1,
        shape_maps[..., 2].mean(1),
        normalise(_compute_stripe_energy(planes).add(_ENERGY_FLOOR).log()),
        shape_maps[..., 0].mean(1) * 2,
        torch.full_like(reference, height == 1),
        torch.full_like(reference, 4 / math.sqrt(max(min(level.shape[1], 144), 4))),
    ]
    periodicity = compute_periodicity(planes)
    summary = [normalise(quantiles).flatten(1), torch.stack(summary, 1), periodicity]
    return Features(torch.cat(cells, 2), torch.cat(summary, 1), reference)


def find_piecewise_constant(planes: Tensor) -> Tensor:
    """Return the mask of the components of `(N, planes, height, width)` that vary only at edges.

    Noise has strict local extrema, unless its pixels are repeated. It then still fills whole cells.
    """
    signs = planes.diff().sign()
    extremum_count = (signs[..., 1:] * signs[..., :-1] < 0).flatten(1).sum(1)
    is_monotonic = extremum_count < _MAX_EXTREMUM_FRACTION * signs.abs().flatten(1).sum(1)
    if not is_monotonic.any():
        return is_monotonic
    is_curved = (compute_laplacian(planes.flatten(0, 1)) != 0).to(planes.dtype)
    cell = get_cell_shape(planes.shape[2])
    density = nn.functional.avg_pool2d(is_curved, cell, ceil_mode=True).view(len(planes), -1)
    return is_monotonic & (density.square().sum(1) < _MAX_EDGE_DENSITY * density.sum(1))


def compute_laplacian(planes: Tensor) -> Tensor:
    """Return the negative Laplacian of `(N, height, width)`: exactly 0 where it is constant."""
    laplacian = torch.zeros_like(planes)
    for axis in (1, 2):
        differences = planes.diff(dim=axis)
        laplacian.narrow(axis, 0, differences.shape[axis]).sub_(differences)
        laplacian.narrow(axis, min(1, differences.shape[axis]), differences.shape[axis]).add_(
            differences
        )
    return laplacian


def compute_periodicity(planes: Tensor) -> Tensor:
    """Describe the strongest period in the curvature of `(N, planes, height, width)` along a row.

    Interpolation and block transforms leave such a period (Gallagher 2005). The result is `(N, 3)`:
    its depth, its log significance, and its frequency weighted by that significance.
    """
    profile = planes.diff(n=2).abs().mean((1, 2))
    profile = profile / profile.mean(1, keepdim=True).clamp_min(torch.finfo(profile.dtype).tiny)
    size = 4 * profile.shape[1]
    first_index = size // 10
    amplitudes = torch.fft.rfft(profile.clamp_max(3) - 1, size)[:, first_index:].abs()
    amplitudes = amplitudes / profile.shape[1] + 1e-4
    peak = amplitudes.amax(1)
    significance = (peak / amplitudes.mean(1)).log()
    frequencies = torch.arange(first_index, size // 2 + 1, device=planes.device) / size
    frequency = (((amplitudes / peak[:, None]) ** 8 * 10).softmax(1) * frequencies).sum(1)
    return torch.stack([3 * peak, significance - 1, 4 * frequency * (significance - 1).relu()], 1)


def _compute_stripe_energy(planes: Tensor) -> Tensor:
    """Return the larger median squared second difference of the row means and column means."""
    profiles = [planes.mean(2)] + [planes.mean(3)] * (planes.shape[2] > 1)
    energies = [p.diff(n=2).square().flatten(1).median(1).values for p in profiles]
    return torch.stack(energies).amax(0)

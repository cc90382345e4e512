"""Measurements that the noise model does not describe: impulses and saturated values."""

import torch
from torch import Tensor, nn

from torch_hbmap.core.tensors import list_samples

# An impulse differs from its neighbours by this many local standard deviations.
_MIN_IMPULSE_SCORE = 3.0
# A sample is clipped if this fraction of it equals its maximum, and more than lies just below.
_MIN_SATURATED_FRACTION, _NEAR_MAXIMUM_FRACTION = 1e-3, 0.01


def replace_impulses(planes: Tensor, deviations: Tensor, candidates: Tensor) -> Tensor:
    """Replace the impulses among `candidates` by the median of their eight neighbours.

    All arguments are `(B, K, planes, height, width)`, and `deviations` is that of the noise.
    """
    repaired = planes.clone()
    for index in list_samples(candidates.flatten(1).any(1)):
        sample, mask = planes[index], candidates[index]
        values, neighbours, median, threshold = _compare_neighbours(sample, deviations[index], mask)
        # Thin lines and edges have two similar neighbours.
        is_impulse = (neighbours - values[:, None]).abs().kthvalue(2, 1).values > threshold
        repaired[index][mask] = median.where(is_impulse, values)
        for group in (is_impulse & (values > median), is_impulse & (values < median)):
            if group.any():
                is_stuck = sample == values[group].cpu().mode().values.item()
                _replace_stuck_values(sample, deviations[index], is_stuck, repaired[index])
    return repaired


def _replace_stuck_values(sample: Tensor, deviations: Tensor, mask: Tensor, out: Tensor) -> None:
    """Replace all isolated values under `mask`, which are equal, if most of them are impulses."""
    values, _, median, threshold = _compare_neighbours(sample, deviations, mask)
    offsets = (values - median).abs()
    is_isolated = offsets > 2 * deviations[mask]
    if 3 * (offsets > threshold).sum() > 2 * is_isolated.sum():
        out[mask] = median.where(is_isolated, out[mask])


def _compare_neighbours(
    sample: Tensor, deviations: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the N values under `mask`, their `(N, 8)` neighbours, their median and a threshold."""
    height, width = sample.shape[2:]
    padding = (1, 1, 1, 1) if height > 1 else (4, 4, 0, 0)
    padded = nn.functional.pad(sample.reshape(-1, height, width), padding, mode="reflect")
    windows = padded.unfold(1, 2 * padding[2] + 1, 1).unfold(2, 2 * padding[0] + 1, 1)
    windows = windows[mask.reshape(-1, height, width)].flatten(1)
    neighbours = torch.cat([windows[:, :4], windows[:, 5:]], 1)
    median = neighbours.sort(1).values[:, 3:5].mean(1)
    spread = (neighbours - median[:, None]).abs().kthvalue(5, 1).values
    threshold = _MIN_IMPULSE_SCORE * torch.hypot(deviations[mask], spread)
    return windows[:, 4], neighbours, median, threshold


def find_saturated(y: Tensor) -> Tensor:
    """Return the mask of the values that were clipped at their sample's maximum."""
    if y.is_complex():
        return torch.zeros_like(y, dtype=torch.bool)
    values = y.flatten(1)
    low, high = values.aminmax(dim=1, keepdim=True)
    is_maximum = values == high
    count = is_maximum.sum(1, keepdim=True)
    near_count = (values >= high.lerp(low, _NEAR_MAXIMUM_FRACTION)).sum(1, keepdim=True) - count
    is_clipped = (count > _MIN_SATURATED_FRACTION * values.shape[1] + 4) & (count > near_count / 2)
    return (is_maximum & is_clipped & (high > low)).view(y.shape)

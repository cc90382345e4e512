"""The filters, subsampling and scaling that the noise statistics share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.padding import pad_zeros
from torch_hbmap.core.tensors import broadcast_samples, get_spatial_axes, view_as_real
from torch_hbmap.operators.transforms.directional import HIGH_PASS_TAPS

#: The radius of the box window of local statistics.
WINDOW_RADIUS = 3
#: Filtering independent variances by these taps gives the variance of each detail coefficient.
SQUARED_TAPS = tuple(tap**2 for tap in HIGH_PASS_TAPS)

_QUANTILE_SAMPLE_COUNT = 8192


def normalise_samples(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return `y / scale` and the `(B,)` `scale`, a power of 2 near each sample's largest magnitude.

    The division is exact, and keeps the squares and cubes of float32 data within range.
    """
    values = view_as_real(y.detach()).flatten(1)
    magnitude = values.amax(1).maximum(-values.amin(1))
    is_normal = (magnitude >= torch.finfo(magnitude.dtype).tiny) & magnitude.isfinite()
    scale = magnitude.where(is_normal, 1.0).log2().floor().exp2()
    return y * broadcast_samples(scale.reciprocal(), y), scale


def compute_finest_details(y: Tensor, taps: Sequence[float] = HIGH_PASS_TAPS) -> Tensor:
    """Filter each spatial axis by `taps` with stride 2: by default, the diagonal wavelet band."""
    for axis in range(2, y.ndim):
        if y.shape[axis] >= len(taps):
            windows = y.unfold(axis, len(taps), 2)
            y = torch.stack([tap * windows[..., k] for k, tap in enumerate(taps)]).sum(0)
    return y


def compute_local_mean(values: Tensor) -> Tensor:
    """Average over a box window of `WINDOW_RADIUS`, truncated at the boundaries."""
    radius = WINDOW_RADIUS
    for axis in get_spatial_axes(values):
        size = values.shape[axis]
        sums = pad_zeros(values, axis, radius + 1, radius).cumsum(axis)
        index = torch.arange(size, device=values.device)
        widths = (index + radius + 1).clamp_max(size) - (index - radius).clamp_min(0)
        values = sums.narrow(axis, 2 * radius + 1, size) - sums.narrow(axis, 0, size)
        values = values / widths.view(-1, *[1] * (-1 - axis)).to(values.dtype)
    return values


def subsample_entries(values: Tensor) -> Tensor:
    """Flatten and subsample each sample for a quantile. An odd stride avoids aliasing with rows."""
    return values.flatten(1)[:, :: values[0].numel() // _QUANTILE_SAMPLE_COUNT | 1]


def compute_quantiles(values: Tensor, fractions: Sequence[float]) -> Tensor:
    """Interpolate quantiles of `(B, N)` values, ignoring NaN, and return `(B, len(fractions))`.

    `torch.nanquantile` computes its ranks in float64, which some devices lack.
    """
    ordered = values.sort(1).values  # NaN sorts last
    last_index = (values.shape[1] - 1 - values.isnan().sum(1, keepdim=True)).clamp_min(0)
    ranks = values.new_tensor(fractions) * last_index
    below, above = (ordered.gather(1, index.long()) for index in (ranks.floor(), ranks.ceil()))
    return torch.lerp(below, above, ranks.frac())

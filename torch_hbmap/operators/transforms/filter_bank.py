"""A learnable analysis operator."""

import itertools
import math
from functools import reduce

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.padding import fold_symmetric, pad_symmetric
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import check_count
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_linear, apply_to_parts
from torch_hbmap.operators.norm import estimate_squared_norm

# The norm is estimated on an image of at most this size, which has the same border effects.
_PROBE_SIZE = 32


class FilterBank(Operator):
    """Correlates each channel with learnable zero-mean filters: `(B, C, filters, *spatial)`.

    Borders are mirrored. The filters start near the cosine basis without its constant.

    Args:
        filters: The number of filters, lowest frequencies first; by default size^ndim − 1. Further
            filters are initialised with small random values.
        size: The width of a filter along each axis.
        ndim: The number of spatial axes.
    """

    has_bands = True

    def __init__(self, filters: int | None = None, size: int = 5, ndim: int = 2) -> None:
        super().__init__()
        if check_count("size", size) < 2 or ndim not in (1, 2, 3):
            raise InputError(f"size must be at least 2 and ndim 1, 2 or 3, not {size} and {ndim}.")
        filter_count = size**ndim - 1 if filters is None else check_count("filters", filters)
        basis = create_cosine_filters(size, ndim)[1 : filter_count + 1]
        # The responses of exact cosine filters have linear dependencies that any perturbation
        # removes, so an ℓ₁ solution is not differentiable at them.
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(filter_count, *basis.shape[1:], generator=generator, device="cpu")
        weight *= 0.1 / size ** (ndim / 2)
        weight[: len(basis)] += basis
        self.weight = nn.Parameter(weight)
        self.size, self.margins = size, [(size // 2, (size - 1) // 2)] * ndim

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.weight.ndim + 1:
            raise InputError(
                f"x has shape {tuple(x.shape)}, but this FilterBank expects (batch, channels) and "
                f"{len(self.margins)} spatial axes. Set its ndim."
            )
        patches = apply_linear(self._extract_patches, self._overlap_add, x)
        return mix_bands(self._compute_zero_mean_filters(x), patches)

    def adjoint(self, y: Tensor) -> Tensor:
        return apply_linear(
            self._overlap_add,
            self._extract_patches,
            mix_bands(self._compute_zero_mean_filters(y).T, y),
        )

    def squared_norm(self, like: Tensor) -> float:
        filters = self._compute_zero_mean_filters(like).view_as(self.weight)
        axes, grid = get_spatial_axes(like), [2 * _PROBE_SIZE] * len(self.margins)
        interior_power = torch.fft.rfftn(filters, grid, axes).abs().square().sum(0).max()
        probe = filters.new_empty(1, 1, *(min(size, _PROBE_SIZE) for size in like.shape[2:]))
        return max(1.01 * float(interior_power), estimate_squared_norm(self, probe))

    def extra_repr(self) -> str:
        return f"filters={len(self.weight)}, size={self.size}, ndim={len(self.margins)}"

    def _compute_zero_mean_filters(self, like: Tensor) -> Tensor:
        rows = self.weight.flatten(1).to(like.real.dtype)
        return rows - rows.mean(1, keepdim=True)

    # Patches times a matrix is several times faster on a CPU than a one-channel convolution.
    def _extract_patches(self, x: Tensor) -> Tensor:
        windows = pad_symmetric(x, self.margins)
        for axis, size in enumerate(x.shape[2:], 2):
            windows = windows.unfold(axis, size, 1)
        return windows.contiguous().flatten(2, x.ndim - 1)

    def _overlap_add(self, patches: Tensor) -> Tensor:
        shape = patches.shape[3:]
        padded = patches.new_zeros(*patches.shape[:2], *(size + self.size - 1 for size in shape))
        offsets = itertools.product(range(self.size), repeat=len(shape))
        for offset, plane in zip(offsets, patches.unbind(2), strict=True):
            start = sum(k * stride for k, stride in zip(offset, padded.stride()[2:], strict=True))
            padded.as_strided(plane.shape, padded.stride(), start).add_(plane)
        return fold_symmetric(padded, self.margins)


def create_cosine_filters(size: int, ndim: int) -> Tensor:
    """Return the orthonormal DCT-II basis of a patch, lowest frequencies first."""
    k = torch.arange(size, dtype=torch.float64, device="cpu")
    cosines = nn.functional.normalize(torch.cos(math.pi * k[:, None] * (k + 0.5) / size))
    orders = sorted(itertools.product(range(size), repeat=ndim), key=sum)
    return torch.stack([reduce(lambda a, b: a[..., None] * b, cosines[list(o)]) for o in orders])


def mix_bands(matrix: Tensor, bands: Tensor) -> Tensor:
    """Apply a real matrix along the bands of `(B, C, bands, *spatial)`."""

    def multiply(part: Tensor) -> Tensor:
        planes = part.flatten(3).flatten(0, 1)
        mixed = torch.bmm(matrix.expand(len(planes), -1, -1), planes)
        return mixed.view(*part.shape[:2], -1, *part.shape[3:])

    return apply_to_parts(multiply, bands)

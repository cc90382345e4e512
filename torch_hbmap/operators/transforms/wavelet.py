"""The orthogonal wavelet transform."""

from functools import lru_cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from torch_hbmap.core.buffers import allocate_buffer
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.padding import crop_or_pad
from torch_hbmap.core.validation import check_choice, check_count, check_image
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_linear, apply_to_parts
from torch_hbmap.operators.transforms.wavelet_extension import (
    ExtendedWaveletTransform,
    compute_squared_norm_bound,
)

WaveletBoundary = Literal["periodic", "symmetric", "reflect", "zero"]


class Wavelet(Operator):
    """The decimated wavelet transform with orthogonal filters, for any size.

    The coefficients have the shape of x, with the approximation in the first corner.

    The periodic transform is unitary and the fastest, but couples opposite edges. For even lengths
    its values are those of PyWavelets' `mode="periodization"`. The last sample of an axis of odd
    length is appended to the approximation unfiltered.

    The other boundaries use ptwt. Each level has the coefficients of `pywt.dwtn` in the mode of the
    same name, without those centred outside x. These transforms are not unitary: `adjoint` is not
    the inverse, and a prior's prox is iterative.

    Args:
        name: An orthogonal wavelet of PyWavelets, such as "haar", "db4", "sym8" or "coif2".
        levels: The number of decomposition levels.
        boundary: How x is extended: "periodic", "symmetric" (b a | a b c), "reflect" (c b | a b c)
            or "zero". "reflect" suits photographs.
    """

    def __init__(
        self, name: str = "db4", levels: int = 4, boundary: WaveletBoundary = "periodic"
    ) -> None:
        super().__init__()
        check_choice("boundary", boundary, get_args(WaveletBoundary))
        wavelet = load_orthogonal_wavelet(name)
        self.filters = tuple(wavelet.rec_lo), tuple(wavelet.rec_hi)
        self.name, self.levels = name, check_count("levels", levels)
        self.boundary, self.unitary = boundary, boundary == "periodic"
        self.extended = (
            None
            if self.unitary
            else ExtendedWaveletTransform.from_wavelet(wavelet, self.levels, boundary)
        )

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__)
        return apply_to_parts(lambda part: apply_linear(self._analyse, self._synthesise, part), x)

    def adjoint(self, y: Tensor) -> Tensor:
        return apply_to_parts(lambda part: apply_linear(self._synthesise, self._analyse, part), y)

    def squared_norm(self, like: Tensor) -> float | None:
        if self.extended is None:
            return None
        return compute_squared_norm_bound(self.extended, like.shape[2:])

    def extra_repr(self) -> str:
        return f"name={self.name!r}, levels={self.levels}, boundary={self.boundary!r}"

    def _analyse(self, x: Tensor) -> Tensor:
        if self.extended is not None:
            return self.extended.apply(x, adjoint=False)
        return self._transform_periodic(x, inverse=False)

    def _synthesise(self, z: Tensor) -> Tensor:
        if self.extended is not None:
            return self.extended.apply(z, adjoint=True)
        return self._transform_periodic(z, inverse=True)

    def _transform_periodic(self, x: Tensor, inverse: bool) -> Tensor:
        """At each level, multiply the approximation by a sparse matrix along every axis."""
        z = allocate_buffer(x).copy_(x)
        for level in reversed(range(self.levels)) if inverse else range(self.levels):
            approximation = crop_or_pad(z, [-(-size // 2**level) for size in x.shape[2:]])
            lines = approximation.flatten(0, 1)
            for _ in range(x.ndim - 2):
                # With that axis first, the product is a weighted sum of long rows.
                lines = lines.movedim(-1, 0)
                columns, weights = _build_level_matrix(
                    self.filters, len(lines), inverse, x.dtype, x.device
                )
                flat = lines.reshape(len(lines), -1).contiguous()
                sums = nn.functional.embedding_bag(
                    columns, flat, mode="sum", per_sample_weights=weights
                )
                lines = sums.view(lines.shape)
            approximation.copy_(lines.movedim(-1, 0).view(approximation.shape))
        return z


def load_orthogonal_wavelet(name: str) -> Any:
    """Return the `pywt.Wavelet` called `name`, which must be orthogonal."""
    import pywt

    # "dmey" is listed as orthogonal, but its truncated filters are not.
    if not any(name in pywt.wavelist(family) for family in ("haar", "db", "sym", "coif")):
        raise InputError(
            f"name must be an orthogonal wavelet ('haar', 'db1' to 'db38', 'sym2' to 'sym20' or "
            f"'coif1' to 'coif17'), not {name!r}."
        )
    return pywt.Wavelet(name)


@lru_cache(maxsize=256)
def _build_level_matrix(
    filters: tuple[tuple[float, ...], ...],
    size: int,
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return the column indices and values, row by row, of one periodic level along one axis."""
    half, length = size // 2, len(filters[0])
    taps = torch.arange(length, device="cpu")
    windows = (2 * torch.arange(half, device="cpu")[:, None] + taps + 1 - length // 2) % max(
        2 * half, 1
    )
    low, high = torch.tensor(filters, dtype=dtype, device="cpu")[:, None].expand(-1, half, -1)
    odd = torch.full((size % 2, length), size - 1, device="cpu")
    columns = torch.cat([windows, odd, windows])
    values = torch.cat([low, (taps == 0).to(dtype).expand_as(odd), high])
    if transposed:  # every column has as many entries as every row
        order = columns.flatten().argsort(stable=True).view(size, length)
        columns, values = order // length, values.flatten()[order]
    return columns.to(device), values.to(device)

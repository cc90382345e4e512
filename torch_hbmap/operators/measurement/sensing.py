"""The paper's compressive-sensing operator Φ."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_image, check_seed, check_shape
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.autograd import apply_linear, apply_to_parts
from torch_hbmap.operators.gram import Gram


class CompressiveSensing(Operator):
    """Permute the pixels, apply an orthonormal transform, and keep p random coefficients.

    So ΦΦᴴ = I. The coefficients that carry the mean are always kept. The transform is a complex
    2-D FFT of the pixels taken in pairs, which maps n real numbers to n real numbers with no
    redundancy. If n is odd, the remaining pixel is a separate coefficient.

    Args:
        shape: The spatial shape of x. Each channel is measured identically, so y is `(B, C, p)`.
        ratio: p / n, in (0, 1].
        seed: Fixes the permutation and the coefficients.
    """

    order: Tensor
    inverse_order: Tensor
    kept: Tensor

    def __init__(self, shape: Sequence[int], ratio: float = 0.5, seed: int = 0) -> None:
        super().__init__()
        self.shape = check_shape(shape)
        n = math.prod(self.shape)
        if not 0 < ratio <= 1:
            raise InputError(f"ratio is the fraction of coefficients kept, in (0, 1], not {ratio}.")
        mean_indices = [0, 1] + [n - 1] * (n % 2)
        if (p := round(ratio * n)) < len(mean_indices):
            raise InputError(
                f"ratio={ratio} keeps {p} of {n} coefficients, but the mean alone needs "
                f"{len(mean_indices)}. Raise ratio."
            )
        generator = torch.Generator().manual_seed(check_seed("seed", seed))
        order = torch.randperm(n, generator=generator, device="cpu")
        other_indices = 2 + torch.randperm(n - len(mean_indices), generator=generator, device="cpu")
        kept = torch.cat(
            [other_indices.new_tensor(mean_indices), other_indices[: p - len(mean_indices)]]
        )
        self.register_buffer("order", order)
        self.register_buffer("inverse_order", order.argsort())
        self.register_buffer("kept", kept.sort().values)
        # The most nearly square grid has the shortest, and so the fastest, FFTs.
        rows = next(d for d in range(math.isqrt(n // 2), 0, -1) if n // 2 % d == 0)
        self.grid = (rows, n // 2 // rows)

    def forward(self, x: Tensor) -> Tensor:
        check_image("x", x, type(self).__name__, self.shape)
        return _gather_entries(self._to_basis(x), self.kept)

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        coefficients = y.new_zeros(*y.shape[:2], len(self.order))
        return self._from_basis(coefficients.scatter_(2, self.kept.expand_as(y), y))

    def gram(self, like: Tensor) -> Gram:
        is_kept = like.real.new_zeros(len(self.order)).index_fill_(0, self.kept, 1.0)
        return Gram(is_kept, self._to_basis, self._from_basis)

    def first_guess(self, y: Tensor) -> Tensor:
        return self.adjoint(y)

    def support(self, like: Tensor) -> None:
        return None

    def check_measurement(self, y: Tensor) -> None:
        check_image("y", y, type(self).__name__, self.kept.shape)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, measurements={len(self.kept)}"

    def _to_basis(self, x: Tensor) -> Tensor:
        return apply_to_parts(partial(apply_linear, self._analyse, self._synthesise), x)

    def _from_basis(self, z: Tensor) -> Tensor:
        return apply_to_parts(partial(apply_linear, self._synthesise, self._analyse), z)

    def _analyse(self, x: Tensor) -> Tensor:
        return self._transform_pairs(_gather_entries(x.flatten(2), self.order), inverse=False)

    def _synthesise(self, z: Tensor) -> Tensor:
        pixels = _gather_entries(self._transform_pairs(z, inverse=True), self.inverse_order)
        return pixels.view(*z.shape[:2], *self.shape)

    def _transform_pairs(self, values: Tensor, inverse: bool) -> Tensor:
        if values.shape[2] % 2:
            paired = values[..., :-1].clone(memory_format=torch.contiguous_format)
            return torch.cat([self._transform_pairs(paired, inverse), values[..., -1:]], 2)
        pairs = torch.view_as_complex(values.contiguous().view(*values.shape[:2], *self.grid, 2))
        fft = torch.fft.ifft2 if inverse else torch.fft.fft2
        return torch.view_as_real(fft(pairs, norm="ortho")).flatten(2)


def _gather_entries(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[:, :, index]`, three times faster on a CPU than by indexing."""
    # `gather` parallelises over rows, so `index` is reshaped to several rows.
    index = index.view(math.gcd(len(index), 16), -1).expand(*values.shape[:2], -1, -1)
    return values[:, :, None].expand(-1, -1, index.shape[2], -1).gather(3, index).flatten(2)

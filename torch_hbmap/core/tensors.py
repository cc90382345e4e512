"""Per-sample arithmetic on batch-first tensors, real or complex."""

import torch
from torch import Tensor

from torch_hbmap.core.buffers import allocate_output

_INTEGER_VIEW_DTYPES = {
    torch.float32: torch.int32,
    torch.float64: torch.int64,
    torch.complex64: torch.int64,
}


def broadcast_samples(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per sample so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def get_spatial_axes(x: Tensor) -> tuple[int, ...]:
    """Return the negative indices of the spatial axes of `(B, C, *spatial)`."""
    return tuple(range(2 - x.ndim, 0))


def view_as_real(x: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers. A real tensor is returned unchanged."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def count_real_values(x: Tensor) -> int:
    """Return the number of real values in one sample."""
    return x.shape[1:].numel() * (2 if x.is_complex() else 1)


def compute_real_product(a: Tensor, b: Tensor) -> Tensor:
    """Return Re(conj(a)·b) elementwise."""
    return torch.addcmul(a.real * b.real, a.imag, b.imag) if a.is_complex() else a * b


def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """Return the real inner product of each pair of samples."""
    return (view_as_real(a) * view_as_real(b)).flatten(1).sum(1)


def compute_norm(x: Tensor) -> Tensor:
    """Return the Euclidean norm of each sample."""
    values = view_as_real(x)
    # torch computes each norm on one thread, so large samples are reduced row by row first.
    if x.ndim > 3 and values.numel() > 2**16:
        values = torch.linalg.vector_norm(values.flatten(x.ndim - 1), dim=-1)
    norm: Tensor = torch.linalg.vector_norm(values.flatten(1), dim=1)
    return norm


def compute_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return ‖a − b‖ for each sample, where `b` broadcasts against `a`."""
    return compute_norm(torch.sub(a, b, out=allocate_output(a)))


def apply_mask(x: Tensor, mask: Tensor) -> Tensor:
    """Return `x` where `mask` is true and 0 elsewhere, also where `x` is NaN."""
    if x.requires_grad or x.dtype not in _INTEGER_VIEW_DTYPES or torch.compiler.is_compiling():
        return x.where(mask, 0)
    # On a CPU, multiplying the bit pattern by 0 or 1 is ten times faster than `where`.
    integer_dtype = _INTEGER_VIEW_DTYPES[x.dtype]
    bits = x.resolve_conj().resolve_neg().view(integer_dtype)
    return (bits * mask.view(torch.uint8).to(integer_dtype)).view(x.dtype)


def safe_sqrt(x: Tensor) -> Tensor:
    """Return √x, with a gradient of zero instead of NaN at x = 0."""
    if not x.requires_grad:
        return x.sqrt()
    return x.clamp_min(torch.finfo(x.dtype).tiny).sqrt() * (x > 0)


def safe_divide(a: Tensor, b: Tensor, otherwise: Tensor | float = 0.0) -> Tensor:
    """Return a / b where `b` is positive and `otherwise` elsewhere, with finite gradients."""
    positive = b > 0
    return torch.where(positive, a / torch.where(positive, b, 1.0), otherwise)


def draw_white_noise(like: Tensor, seed: int = 0) -> Tensor:
    """Return one sample of Gaussian noise with unit variance in each real value.

    A `seed` gives the same values on every device and in both precisions. The global random state
    is not used.
    """
    generator = torch.Generator().manual_seed(seed)
    shape = view_as_real(like[:1]).shape
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return (torch.view_as_complex(noise) if like.is_complex() else noise).to(like)


def draw_batch_noise(like: Tensor, seed: int = 0) -> Tensor:
    """Return `draw_white_noise(like, seed)` for each sample of `like`, contiguous."""
    return draw_white_noise(like, seed).expand_as(like).contiguous()


def list_samples(mask: Tensor) -> list[int]:
    """Return the indices at which `mask` is true."""
    return mask.nonzero().flatten().tolist()

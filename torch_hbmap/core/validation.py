"""Validation of user input. Each message names the argument, its value and what was expected."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def check_values(name: str, values: Tensor) -> None:
    """Require a finite, non-empty tensor of single or double precision."""
    check_dtype(name, values)
    if values.numel() == 0:
        raise InputError(f"{name} is empty: its shape is {tuple(values.shape)}.")
    # A finite sum shows in one pass that all values are finite.
    if not values.detach().sum().isfinite() and (count := int((~values.isfinite()).sum())):
        raise InputError(
            f"{name} holds {count} NaN or infinite values. Replace them, for example with "
            f"{name}.nan_to_num(), or exclude them with a mask."
        )


def check_dtype(name: str, values: Tensor) -> None:
    """Require a tensor of single or double precision."""
    if not isinstance(values, Tensor):
        raise InputTypeError(
            f"{name} must be a torch.Tensor, not {type(values).__name__}. "
            f"Pass torch.as_tensor({name})."
        )
    if values.dtype not in DTYPES:
        raise InputTypeError(
            f"{name} has dtype {values.dtype}, but must be real or complex floating point, in "
            f"single or double precision. Pass {name}.float()."
        )


def check_image(name: str, x: Tensor, consumer: str, shape: Sequence[int] | None = None) -> None:
    """Require (batch, channels, *spatial), with the spatial `shape` if one is given."""
    if (3 <= x.ndim <= 5) if shape is None else x.shape[2:] == tuple(shape):
        return
    layout = "*spatial" if shape is None else ", ".join(map(str, shape))
    hint = {
        1: f" For one signal, pass {name}[None, None].",
        2: f" For one grey image, pass {name}[None, None].",
    }.get(x.ndim, " There may be 1 to 3 spatial axes." if shape is None else "")
    if shape is not None and x.shape == tuple(shape):
        hint = f" For one sample with one channel, pass {name}[None, None]."
    elif shape is not None and x.shape[1:] == tuple(shape):
        hint = f" For one sample, add the batch axis: {name}[None]."
    raise InputError(
        f"{name} has shape {tuple(x.shape)}, but {consumer} expects (batch, channels, {layout})."
        f"{hint}"
    )


def check_pattern(name: str, values: Tensor) -> Tensor:
    """Return a kernel or a mask as a real floating tensor with spatial axes only."""
    values = torch.as_tensor(values)
    if values.is_complex():
        raise InputTypeError(f"{name} must be real, but is complex.")
    if not 1 <= values.ndim <= 3:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, but must have the 1 to 3 spatial axes only. "
            f"Pass {name}.squeeze()."
        )
    values = values if values.dtype in DTYPES else values.float()
    check_values(name, values)
    return values


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a spatial shape as a tuple of 1 to 3 positive sizes."""
    if not (
        isinstance(shape, Sequence)
        and 1 <= len(shape) <= 3
        and all(isinstance(size, Integral) and size > 0 for size in shape)
    ):
        raise InputError(
            f"shape must be the 1 to 3 positive spatial sizes of x, such as (512, 512), "
            f"not {shape!r}."
        )
    return tuple(int(size) for size in shape)


def check_count(name: str, value: int) -> int:
    """Return `value` as an integer of at least 1."""
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be an integer of at least 1, not {value!r}.")
    return int(value)


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Require `value` to be one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def check_positive(name: str, value: float | Tensor, *, zero: bool = False) -> None:
    """Require finite positive values, or non-negative ones if `zero` is true."""
    if value is None or isinstance(value, str):
        raise InputTypeError(f"{name} must be a number, not {value!r}.")
    values = (
        value.detach()
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64, device="cpu")
    )
    if values.is_complex():
        raise InputTypeError(f"{name} must be real, but is complex.")
    valid = (values >= 0 if zero else values > 0) & (values < math.inf)
    if not valid.all():
        raise InputError(
            f"{name} must be finite and {'at least 0' if zero else 'above 0'}, "
            f"but is {values[~valid].flatten()[0].item():g}."
        )


def expand_to_batch(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """Return one real value for each sample of `like`. A tensor keeps its graph."""
    values = torch.as_tensor(value, dtype=like.dtype.to_real(), device=like.device)
    if values.numel() not in (1, len(like)):
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, but the batch holds {len(like)} samples. "
            f"Pass one number, or one for each sample."
        )
    return values.reshape(-1).expand(len(like))


def check_magnitude(name: str, values: Tensor) -> None:
    """Require that the sum of squares of each sample neither underflows nor overflows."""
    limits = torch.finfo(values.dtype)
    real_values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    samples = real_values.detach().flatten(1)
    peaks = samples.amax(1).maximum(-samples.amin(1))
    # The lower limit leaves room for residuals far below the peak.
    lower, upper = 1e4 * limits.tiny**0.5, (limits.max / samples.shape[1]) ** 0.5 / 10
    if (invalid := (peaks > upper) | ((peaks > 0) & (peaks < lower))).any():
        raise InputError(
            f"{name} has a sample with the peak magnitude {peaks[invalid][0].item():.3g}, but "
            f"{values.dtype} supports {lower:.0e} to {upper:.0e} at this size. Rescale {name}, or "
            f"use double precision."
        )


def check_seed(name: str, seed: int) -> int:
    """Return `seed`, or raise `InputError` if torch's generators cannot take it."""
    if not -(2**63) <= seed < 2**64:
        raise InputError(f"{name}={seed} must fit in a 64-bit integer.")
    return seed

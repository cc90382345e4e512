"""Image quality metrics, from scikit-image.

An image `(C, *spatial)` gives a float, and a batch `(B, C, *spatial)` gives a `(B,)` CPU tensor.
Complex images are compared by magnitude. Pass `batched` where the shape could be either.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from numpy.typing import NDArray
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.validation import check_positive

_SSIM_WINDOW = 11
# An axis up to this size is more likely to hold channels than positions.
_MAX_COLOUR_CHANNELS = 4


@overload
def psnr(x: Tensor, truth: Tensor, peak: float, *, batched: Literal[False]) -> float: ...
@overload
def psnr(x: Tensor, truth: Tensor, peak: float, *, batched: Literal[True]) -> Tensor: ...
@overload
def psnr(x: Tensor, truth: Tensor, peak: float, *, batched: bool | None = None) -> Any: ...
def psnr(x: Tensor, truth: Tensor, peak: float, *, batched: bool | None = None) -> float | Tensor:
    """Compute the peak signal-to-noise ratio in dB, over all channels.

    Args:
        x: The estimate.
        truth: The reference, with the shape of `x`.
        peak: The range of the values, such as 1 or 255.
        batched: Whether the first axis is a batch axis. By default it is one only for five axes,
            and a shape that resembles a batch of several 2-D images gives a warning.
    """
    _check_arguments(x, truth, peak, batched)
    if batched is None:
        batched = x.ndim == 5
        if x.ndim == 4 and len(x) > 1 and x.shape[1] <= _MAX_COLOUR_CHANNELS:
            warnings.warn(
                f"x.shape is {tuple(x.shape)}, which psnr scores as one volume (channels, depth, "
                f"height, width). Pass batched=True for a value for each sample, or batched=False.",
                stacklevel=2,
            )
    return _apply_metric(_compute_psnr, x, truth, peak, batched)


@overload
def ssim(x: Tensor, truth: Tensor, peak: float, *, batched: Literal[False]) -> float: ...
@overload
def ssim(x: Tensor, truth: Tensor, peak: float, *, batched: Literal[True]) -> Tensor: ...
@overload
def ssim(x: Tensor, truth: Tensor, peak: float, *, batched: bool | None = None) -> Any: ...
def ssim(x: Tensor, truth: Tensor, peak: float, *, batched: bool | None = None) -> float | Tensor:
    """Compute the mean SSIM of the channels, with the Gaussian window of Wang et al. (2004).

    It is NaN if a spatial axis is shorter than the window of 11 samples, with a warning unless
    `batched` is given.

    Args:
        x: The estimate.
        truth: The reference, with the shape of `x`.
        peak: The range of the values, such as 1 or 255.
        batched: Whether the first axis is a batch axis. By default it is one for five axes, for
            four if the second is shorter than the window, and for three if the second is at most 4.
    """
    _check_arguments(x, truth, peak, batched)
    if x.ndim < 2:
        raise InputError(f"x.shape is {tuple(x.shape)}; ssim expects (channels, *spatial).")
    if batched is None:
        max_channel_count = {3: _MAX_COLOUR_CHANNELS, 4: _SSIM_WINDOW - 1, 5: math.inf}
        batched = x.shape[1] <= max_channel_count.get(x.ndim, 0)
        if min(spatial_shape := x.shape[1 + batched :]) < _SSIM_WINDOW:
            warnings.warn(
                f"ssim is NaN: x.shape is {tuple(x.shape)}, and the spatial shape "
                f"{tuple(spatial_shape)} is smaller than the window of {_SSIM_WINDOW} samples. "
                f"Pass batched to specify whether the first axis is a batch axis.",
                stacklevel=2,
            )
    return _apply_metric(_compute_ssim, x, truth, peak, batched)


def _compute_psnr(x: NDArray[Any], truth: NDArray[Any], peak: float) -> float:
    return float(peak_signal_noise_ratio(truth, x, data_range=peak))


def _compute_ssim(x: NDArray[Any], truth: NDArray[Any], peak: float) -> float:
    if min(x.shape[1:]) < _SSIM_WINDOW:
        return math.nan
    score = structural_similarity(
        truth,
        x,
        data_range=peak,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    return float(score)


def _apply_metric(
    metric: Callable[[NDArray[Any], NDArray[Any], float], float],
    x: Tensor,
    truth: Tensor,
    peak: float,
    batched: bool,
) -> float | Tensor:
    if not batched:
        return metric(_convert_to_array(x), _convert_to_array(truth), float(peak))
    scores = [_apply_metric(metric, *pair, peak, False) for pair in zip(x, truth, strict=True)]
    return torch.tensor(scores, dtype=torch.float64, device="cpu")


def _check_arguments(x: Tensor, truth: Tensor, peak: float, batched: bool | None) -> None:
    for name, values in (("x", x), ("truth", truth)):
        if not isinstance(values, Tensor):
            raise InputTypeError(f"{name} has type {type(values).__name__}; expected a Tensor.")
    if x.shape != truth.shape:
        raise InputError(
            f"x.shape is {tuple(x.shape)} and truth.shape is {tuple(truth.shape)}; "
            f"expected equal shapes."
        )
    if batched and x.ndim < 3:
        raise InputError(
            f"x.shape is {tuple(x.shape)}; batched=True expects (batch, channels, *spatial)."
        )
    check_positive("peak", peak)


def _convert_to_array(x: Tensor) -> NDArray[Any]:
    return (x.abs() if x.is_complex() else x).cpu().double().numpy(force=True)

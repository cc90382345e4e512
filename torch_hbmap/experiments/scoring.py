"""The conventions for PSNR and SSIM."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_positive
from torch_hbmap.experiments.reports import Scores


@dataclass(frozen=True)
class Scoring:
    """How PSNR and SSIM are computed."""

    peak: float | None = None
    """By default 255 for 8-bit images, or else the truth's range."""
    crop: int = 0
    """The number of pixels excluded at each border."""
    clip: bool = False
    """Clip the result to [0, peak], or to the truth's range if the truth lies outside that."""
    colour: Literal["channels", "luma"] = "channels"
    """Score all channels, or the Y of YCbCr (ITU-R BT.601)."""

    def __post_init__(self) -> None:
        check_positive("score.crop", self.crop, zero=True)
        if self.peak is not None:
            check_positive("score.peak", self.peak)

    def get_peak(self, truth: Tensor, storage_dtype: np.dtype[Any]) -> float:
        """Return the peak for a truth whose file has `storage_dtype`."""
        if self.peak is not None or storage_dtype == np.uint8:
            return self.peak or 255.0
        return float(truth.abs().max() if truth.is_complex() else truth.max() - truth.min()) or 1.0

    def compute_scores(self, x: Tensor, truth: Tensor, storage_dtype: np.dtype[Any]) -> Scores:
        """Score a `(C, *spatial)` image. An undefined or infinite score is None."""
        from torch_hbmap import metrics  # scikit-image is slow to import

        if x.shape != truth.shape:
            raise InputError(
                f"The result has shape {tuple(x.shape)}, but the truth has {tuple(truth.shape)}. "
                f"Check the operator's shape."
            )
        if 2 * self.crop >= min(truth.shape[1:]):
            raise InputError(
                f"score.crop={self.crop} must be below half of each size in "
                f"{tuple(truth.shape[1:])}."
            )
        peak = self.get_peak(truth, storage_dtype)
        x, truth = (image.abs() if image.is_complex() else image for image in (x, truth))
        if self.clip:
            minimum, maximum = float(truth.min()), float(truth.max())
            x = x.clamp(0, peak) if 0 <= minimum <= maximum <= peak else x.clamp(minimum, maximum)
        x, truth = self._select_scored_values(x, peak), self._select_scored_values(truth, peak)
        psnr = metrics.psnr(x, truth, peak, batched=False)
        ssim = metrics.ssim(x, truth, peak, batched=False)
        return Scores(
            psnr=psnr if math.isfinite(psnr) else None,
            ssim=ssim if math.isfinite(ssim) else None,
            peak=peak,
        )

    def describe_conventions(self, peaks: set[float]) -> str:
        """Return a table caption for scores that were computed with `peaks`."""
        peak = f"a peak of {min(peaks):g}" if len(peaks) == 1 else "each truth's own peak"
        colour = "over all channels" if self.colour == "channels" else "by its luma (BT.601)"
        return (
            f"PSNR and SSIM (Gaussian window) are scikit-image's, with {peak} and {self.crop} "
            f"pixels cropped at each border. Results are {'' if self.clip else 'not '}clipped. "
            f"Colour is scored {colour}, and complex values by their magnitude."
        )

    def _select_scored_values(self, image: Tensor, peak: float) -> Tensor:
        for axis in range(1, image.ndim):
            image = image.narrow(axis, self.crop, image.shape[axis] - 2 * self.crop)
        if self.colour == "luma" and len(image) == 3:
            red, green, blue = image
            image = (16 * peak + 65.481 * red + 128.553 * green + 24.966 * blue)[None] / 255
        return image

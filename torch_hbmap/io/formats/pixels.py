"""Orientation and colour conversions that the picture formats share."""

from dataclasses import replace

import imagecodecs
import numpy as np

from torch_hbmap.io.metadata import Array, Metadata
from torch_hbmap.io.regions import Region, RegionReader

ORIENTATION_TAG = 274  #: in EXIF and in TIFF
_TRANSPOSED, _ROWS_REVERSED, _COLUMNS_REVERSED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


def apply_orientation(reader: RegionReader, orientation: int) -> RegionReader:
    """Return a reader of the upright picture, given one whose first axes are the stored Y and X."""
    if orientation not in range(2, 9):
        return reader
    order = [*((1, 0) if orientation in _TRANSPOSED else (0, 1)), *range(2, reader.ndim)]
    shape = tuple(reader.shape[axis] for axis in order)
    reversed_axes = [
        axis
        for axis, codes in enumerate((_ROWS_REVERSED, _COLUMNS_REVERSED))
        if orientation in codes
    ]

    def read_region(region: Region) -> Array:
        ranges = list(region)
        for axis in reversed_axes:
            indices, size = region[axis], shape[axis]
            ranges[axis] = range(size - 1 - indices[-1], size - indices[0], indices.step)
        stored = reader.read_region(tuple(ranges[axis] for axis in order))
        return np.flip(stored.transpose(order), tuple(reversed_axes))

    stored_axes = reader.metadata.file_axes
    file_axes = [replace(stored_axes[k], label=stored_axes[i].label) for i, k in enumerate(order)]
    metadata = replace(reader.metadata, file_axes=tuple(file_axes))
    return replace(reader, shape=shape, read_region=read_region, metadata=metadata)


def collapse_grey(colours: Array) -> Array:
    """Return one sample per colour if all samples along the last axis are equal."""
    return colours[..., :1] if (colours == colours[..., :1]).all() else colours


def select_icc_profile(metadata: Metadata, sample_count: int) -> bytes | None:
    """Return the ICC profile if its colour space has `sample_count` samples and is grey or RGB."""
    profile = metadata.icc_profile or b""
    return profile if profile[16:20] == {1: b"GRAY", 3: b"RGB "}.get(sample_count) else None


def convert_cmyk(samples: Array) -> Array:
    """Return RGB in the dtype of `samples`, by Pillow's formula (1 − C)(1 − K)."""
    peak = _get_peak(samples)
    return _cast_like((peak - samples[..., :3]) * (1 - samples[..., 3:4] / peak), samples)


def convert_ycbcr(samples: Array, luma_weights: Array, reference_levels: Array | None) -> Array:
    """Return RGB in the dtype of `samples` (TIFF 6.0, sections 20 and 21).

    Args:
        samples: Y, Cb and Cr along the last axis.
        luma_weights: The weights of red, green and blue in Y.
        reference_levels: The codes of black and white for each sample. None is the full range.
    """
    peak = _get_peak(samples)
    centre = (peak + 1) / 2
    if reference_levels is None:
        reference_levels = np.array([0, peak, centre, peak, centre, peak])
    black, white = reference_levels[::2], reference_levels[1::2]
    scaled = (samples[..., :3] - black) * [peak, centre - 1, centre - 1] / (white - black)
    luma, blue_difference, red_difference = np.moveaxis(scaled, -1, 0)
    red_weight, green_weight, blue_weight = luma_weights
    red = luma + red_difference * (2 - 2 * red_weight)
    blue = luma + blue_difference * (2 - 2 * blue_weight)
    green = (luma - red_weight * red - blue_weight * blue) / green_weight
    return _cast_like(np.stack([red, green, blue], -1), samples)


def convert_lab(samples: Array, *, is_signed: bool) -> Array:
    """Return sRGB in the dtype of `samples`, from L*a*b* with a D50 white point.

    Integer a* and b* are two's complement if `is_signed`, and otherwise offset by half the range.
    """
    peak, lab = _get_peak(samples), samples[..., :3].astype(float)
    if samples.dtype.kind == "u":
        lab[..., 0] *= 100 / peak
        chroma = lab[..., 1:] * 256 / (peak + 1)
        lab[..., 1:] = (chroma + 128) % 256 - 128 if is_signed else chroma - 128
    profiles = imagecodecs.cms_profile("lab4"), imagecodecs.cms_profile("srgb")
    rgb = imagecodecs.cms_transform(
        lab.reshape(1, -1, 3), *profiles, colorspace="lab", outcolorspace="rgb"
    )
    return _cast_like(rgb.reshape(lab.shape) * peak, samples)


def _get_peak(samples: Array) -> float:
    return float(np.iinfo(samples.dtype).max) if samples.dtype.kind in "iu" else 1.0


def _cast_like(colours: Array, samples: Array) -> Array:
    if samples.dtype.kind in "iu":
        colours = colours.round().clip(0, _get_peak(samples))
    return colours.astype(samples.dtype)

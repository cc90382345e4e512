"""Reading TIFF planes, stacks, ImageJ hyperstacks and OME-TIFF images."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.formats.pictures import open_picture
from torch_hbmap.io.formats.pixels import (
    ORIENTATION_TAG,
    apply_orientation,
    collapse_grey,
    convert_cmyk,
    convert_lab,
    convert_ycbcr,
)
from torch_hbmap.io.formats.tiff_metadata import read_tiff_metadata
from torch_hbmap.io.formats.tiff_segments import check_directories, check_series, read_series_region
from torch_hbmap.io.metadata import Array
from torch_hbmap.io.regions import Region, RegionReader, convert_to_slices

_UNNAMED_LETTERS = "QI"  # tifffile's codes for an unknown axis and a sequence of pages
_JPEG_COMPRESSIONS = (
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.ALT_JPEG,
)
_BT601_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def open_tiff(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Open one series, with colour samples along the last axis. `name` is its name or index."""
    file = resources.enter_context(tifffile.TiffFile(path))
    file.filehandle.set_lock(True)
    check_directories(file)
    parts = _choose_series(path, file, name)
    for part in parts:
        check_series(part)
    series, page = parts[0], parts[0].keyframe
    if page.is_subsampled and page.compression not in _JPEG_COMPRESSIONS:
        # tifffile does not upsample chroma. libtiff does, but Pillow skips it for raw samples.
        if page.compression == COMPRESSION.NONE:
            raise InputError(
                f"uncompressed YCbCr has subsampling {page.subsampling}; expected (1, 1)."
            )
        return replace(open_picture(path, None, resources), suffix=path.suffix.lower())

    def read_stored(region: Region) -> Array:
        if len(parts) == 1:
            return read_series_region(series, region)
        return np.stack([read_series_region(parts[index], region[1:]) for index in region[0]])

    letters, shape = series.axes, series.shape
    if len(parts) > 1:
        letters, shape = "Q" + letters, (len(parts), *shape)
    sample_axis = letters.find("S")
    convert_colours = _choose_colour_conversion(file, series, len(shape))
    read_region, dtype = read_stored, series.dtype
    if convert_colours is not None:
        sample_count = shape[sample_axis] if sample_axis >= 0 else 1
        probe = convert_colours(np.zeros((1, sample_count), dtype))
        shape = (*(size for k, size in enumerate(shape) if k != sample_axis), probe.shape[-1])
        letters, dtype = letters.replace("S", "") + "S", probe.dtype

        def read_region(region: Region) -> Array:
            if sample_axis < 0:
                samples = read_stored(region[:-1])[..., None]
            else:
                stored = (*region[:sample_axis], range(sample_count), *region[sample_axis:-1])
                samples = np.moveaxis(read_stored(stored), sample_axis, -1)
            return convert_colours(samples)[..., convert_to_slices(region)[-1]]

    # Wavelength, lifetime, angle and the like are channels.
    labels = ["" if k in _UNNAMED_LETTERS else k if k in "TZCYXS" else "C" for k in letters]
    metadata = read_tiff_metadata(file, series, labels)
    if page.photometric == PHOTOMETRIC.PALETTE and convert_colours is not None:
        metadata = replace(metadata, value_scale=None, value_attributes={})
    axes = _name_axes(labels)
    reader = RegionReader(path, shape, dtype, read_region, path.suffix.lower(), axes, metadata)
    if axes in ("YX", "YXS"):
        return apply_orientation(reader, page.tags.valueof(ORIENTATION_TAG, 1))
    return reader


def _choose_series(path: Path, file: Any, name: str | None) -> list[Any]:
    """Return one series, or all if they are the unnamed parts of one stack."""
    everything = list(file.series)
    images = [s for s in everything if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    images = images or everything
    # A stack that is written part by part has a series for each part.
    layouts = {(s.shape, s.dtype, s.axes, s.name) for s in images}
    if name is None and len(layouts) == 1 and (len(images) == 1 or images[0].kind != "ome"):
        return images
    by_index = {str(index): series for index, series in enumerate(images)}
    matches = [series for series in images if series.name == name]
    if name in by_index or len(matches) == 1:
        return [by_index[name]] if name in by_index else matches
    cause = "it holds several images" if name is None else f"it has no single image {name!r}"
    choices = "; ".join(
        f"{index} is {f'{s.name!r} of ' if s.name else ''}shape {s.shape}"
        for index, s in by_index.items()
    )
    raise InputError(f"{cause}. Choose a series by index or name, as in {path.name}:0 ({choices}).")


def _name_axes(labels: list[str]) -> str:
    """Name the innermost unnamed axis Z unless the file has one, and the other unnamed ones T."""
    letters = [label or "T" for label in labels]
    if "" in labels and "Z" not in labels:
        letters[max(index for index, label in enumerate(labels) if not label)] = "Z"
    return "".join(letters)


def _choose_colour_conversion(
    file: Any, series: Any, axis_count: int
) -> Callable[[Array], Array] | None:
    """Return the map from stored samples to grey, RGB or channels, or None without samples."""
    page = series.keyframe
    if "S" not in series.axes:
        # In a stack, ImageJ's palette only tints the display.
        if page.photometric != PHOTOMETRIC.PALETTE or (file.is_imagej and axis_count > 2):
            return None
        table = np.asarray(page.colormap).T
        table = collapse_grey((table >> 8 if table.max() > 255 else table).astype(np.uint8))
        return lambda indices: table[indices[..., 0].astype(np.intp)]

    is_planar = page.planarconfig == PLANARCONFIG.SEPARATE
    match page.photometric:
        case PHOTOMETRIC.SEPARATED if page.samplesperpixel - len(page.extrasamples) == 4:
            return convert_cmyk
        case PHOTOMETRIC.CIELAB | PHOTOMETRIC.ICCLAB if page.samplesperpixel >= 3:
            return partial(convert_lab, is_signed=page.photometric == PHOTOMETRIC.CIELAB)
        # The JPEG decoder converts interleaved YCbCr itself.
        case PHOTOMETRIC.YCBCR if is_planar or page.compression not in _JPEG_COMPRESSIONS:
            weights = _read_rationals(page, "YCbCrCoefficients")
            return partial(
                convert_ycbcr,
                luma_weights=_BT601_LUMA_WEIGHTS if weights is None else weights,
                reference_levels=_read_rationals(page, "ReferenceBlackWhite"),
            )
    # tifffile marks any axis of length 4 as RGBA. Only interleaved 8-bit samples are likely to be.
    is_data = series.kind == "shaped" and (is_planar or series.dtype != np.uint8)
    alpha_kinds = () if is_data else (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    first_extra = page.samplesperpixel - len(page.extrasamples)
    alpha = [first_extra + k for k, kind in enumerate(page.extrasamples) if kind in alpha_kinds]
    return lambda samples: np.delete(samples, alpha, -1) if alpha else samples


def _read_rationals(page: Any, tag_name: str) -> Array | None:
    terms = page.tags.valueof(tag_name)
    return None if terms is None else np.divide(terms[::2], terms[1::2])

"""The stored samples of a TIFF series: their completeness, and reading a region of them."""

import itertools
import math
import struct
from typing import Any

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import Array
from torch_hbmap.io.regions import Region, check_size, convert_to_slices

#: Baseline tags end below this code. Above it, only the ICC profile affects a result.
_BASELINE_TAG_LIMIT, _ICC_PROFILE_TAG = 1000, 34675


def check_directories(file: Any) -> None:
    """Raise InputError if pages or tags are lost. tifffile only logs this, and reads the rest."""
    handle, layout, page = file.filehandle, file.tiff, file.pages.first
    handle.seek(file.pages.next_page_offset)
    if handle.read(layout.offsetsize) != bytes(layout.offsetsize):
        raise InputError(f"it is truncated or damaged after page {len(file.pages)}.")
    handle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    entries = handle.read(tag_count * layout.tagsize)
    for code, *_ in struct.iter_unpack(layout.tagheaderformat, entries):
        if code not in page.tags and (0 < code < _BASELINE_TAG_LIMIT or code == _ICC_PROFILE_TAG):
            raise InputError(f"it is truncated or damaged: tag {code} has no valid value.")
    image_count = (file.imagej_metadata or {}).get("images", 1)
    if file.series[0].kind in ("generic", "uniform") and len(file.pages) < image_count:
        raise InputError(f"it is truncated to {len(file.pages)} of {image_count} planes.")


def check_series(series: Any) -> None:
    """Raise InputError if planes or segments are missing, which tifffile would fill with zeros."""
    if series.dataoffset is not None and not series.is_multifile:
        is_complete = series.dataoffset + series.nbytes <= series.parent.filehandle.size
    else:
        is_complete = all(
            page is not None
            and len(page.dataoffsets) >= math.prod(page.keyframe.chunked)
            and max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
            <= page.parent.filehandle.size
            for page in series
        )
    if not is_complete:
        raise InputError(f"it is truncated: planes of its shape {series.shape} are missing.")


def read_series_region(series: Any, region: Region) -> Array:
    """Read `region` of `series`, decoding only the strips and tiles that it intersects."""
    shape, slices = tuple(map(len, region)), convert_to_slices(region)
    if shape != series.shape and not series.is_multifile and series.transform is None:
        if series.dataoffset is not None:
            dtype = series.dtype.newbyteorder(series.parent.byteorder)
            mapped = series.parent.filehandle.memmap_array(dtype, series.shape, series.dataoffset)
            return np.array(mapped[slices], series.dtype)
        # Apart from axes of length 1, the shape is that of the page grid and then of one page.
        axes = [
            (size, indices) for size, indices in zip(series.shape, region, strict=True) if size > 1
        ]
        page_sizes = [size for size in series.keyframe.shaped if size > 1]
        grid_count = len(axes) - len(page_sizes)
        if [size for size, _ in axes[grid_count:]] == page_sizes:
            ranges = (indices for _, indices in axes[grid_count:])
            page_region = [next(ranges) if n > 1 else range(1) for n in series.keyframe.shaped]
            page_indices = [0]
            for size, indices in axes[:grid_count]:
                page_indices = [size * outer + inner for outer in page_indices for inner in indices]
            pages = [_read_page_region(series[index], page_region) for index in page_indices]
            return np.stack(pages).reshape(shape)
    check_size(series.shape)
    array: Array = series.asarray().reshape(series.shape)
    return array[slices]


def _read_page_region(page: Any, region: list[range]) -> Array:
    """Read `region` of a page, whose axes are (planar sample, depth, Y, X, interleaved sample)."""
    keyframe, handle = page.keyframe, page.parent.filehandle
    if keyframe.is_tiled:
        segment_shape = (1, keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth)
    else:
        segment_shape = (1, 1, keyframe.rowsperstrip, keyframe.imagewidth)
    check_size(segment_shape)
    grid_shape = [-(-size // n) for size, n in zip(keyframe.shaped, segment_shape, strict=False)]
    overlaps = [_split_range(indices, n) for indices, n in zip(region, segment_shape, strict=False)]
    output = np.full(tuple(map(len, region)), keyframe.nodata, keyframe.dtype)
    for overlap in itertools.product(*overlaps):
        position, sources, targets = zip(*overlap, strict=True)
        index = int(np.ravel_multi_index(position, grid_shape))
        if (
            page.dataoffsets[index] and page.databytecounts[index]
        ):  # else a sparse file's empty tile
            with handle.lock:
                handle.seek(page.dataoffsets[index])
                data = handle.read(page.databytecounts[index])
            tables = {"jpegtables": page.jpegtables, "jpegheader": keyframe.jpegheader}
            segment = keyframe.decode(data, index, **tables)[0]
            output[targets] = segment[None][(*sources, *convert_to_slices(region[4:]))]
    return output


def _split_range(indices: range, segment_size: int) -> list[tuple[int, slice, slice]]:
    """Return each segment that `indices` touch, with their slices in it and in the output."""
    overlaps, offset = [], 0
    while offset < len(indices):
        segment, start = divmod(indices[offset], segment_size)
        local = range(start, segment_size, indices.step)[: len(indices) - offset]
        source = slice(local.start, local.stop, local.step)
        overlaps.append((segment, source, slice(offset, offset + len(local))))
        offset += len(local)
    return overlaps

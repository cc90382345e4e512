"""CT scans in the Data Exchange and NXtomo layouts of HDF5, with their fields and angles."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.files import load_record, open_reader, split_name, split_source
from torch_hbmap.io.formats import FORMATS
from torch_hbmap.io.formats.hdf5 import is_numeric_dataset, resolve_links, write_hdf5
from torch_hbmap.io.metadata import Array, FileAxis, Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import report_decoder_errors
from torch_hbmap.io.sources import locate_source
from torch_hbmap.operators.ct.angles import detect_radians

# The values of NXtomo's `image_key`. Frames with any other value are ignored.
_PROJECTION, _FLAT, _DARK = 0, 1, 2


class Scan(NamedTuple):
    """The selected region of a scan. A field that the file lacks is None."""

    record: Record  #: the projections: `(angles, rows, columns)`, without axes that were indexed
    flat: Tensor | None  #: frames, with the detector axes of `record`
    dark: Tensor | None
    degrees: Tensor | None


class _Layout(NamedTuple):
    """Where a file stores a scan."""

    name: str  #: of the dataset of the projections
    degrees: Array | None  #: for each frame of that dataset
    #: NXtomo's type of each frame. Data Exchange has separate datasets instead.
    image_keys: Array | None = None
    flat_name: str | None = None
    dark_name: str | None = None
    frame_axis: int = 0


def load_scan(source: str | Path) -> Scan | None:
    """Read `FILE`, `FILE:[INDEX]` or `FILE:NAME[INDEX]`, or return None if that is not a scan.

    The index applies to the dataset of the projections, and selects the same views and detector
    pixels of the other fields.
    """
    import h5py

    file, selector = split_source(source)
    name, bracket, index_text = selector[1:].partition("[")
    path = locate_source(file)
    file_format = FORMATS.get(split_name(path)[1])
    if not (file_format and file_format.write_record is write_hdf5 and path.is_file()):
        return None
    with report_decoder_errors(path), h5py.File(path) as root:
        layout = _find_layout(root, name.strip("/"))
    if layout is None:
        return None
    record = load_record(f"{file}:{layout.name}{bracket}{index_text}")
    sizes = iter(record.array.shape)
    index = [_convert_to_index(axis, sizes) for axis in record.metadata.file_axes]
    if isinstance(frames := index.pop(layout.frame_axis), int):
        raise InputError(f"{source} selects one view; expected a range of views, such as [::2].")
    array = (
        record.array if isinstance(index[0], int) else record.array.swapaxes(0, layout.frame_axis)
    )
    degrees = None if layout.degrees is None else torch.from_numpy(layout.degrees[frames].copy())
    if layout.image_keys is not None:
        is_projection = layout.image_keys[frames] == _PROJECTION
        if not is_projection.any():
            raise InputError(f"{source} selects no frame whose image_key is {_PROJECTION}.")
        array, degrees = array[is_projection], None if degrees is None else degrees[is_projection]
    flat, dark = (
        _read_frames(file, layout, field_name, key, index)
        for field_name, key in ((layout.flat_name, _FLAT), (layout.dark_name, _DARK))
    )
    # The metadata describe projections, so only the dataset's name is valid for the result.
    metadata = Metadata(record.metadata.name)
    return Scan(replace(record, array=array, metadata=metadata), flat, dark, degrees)


def _find_layout(root: Any, name: str) -> _Layout | None:
    """Return the layout of the dataset `name`, or with an empty `name` that of the only scan."""
    import h5py

    layouts = []
    for key in root:
        if not isinstance(root.get(key, getlink=True), h5py.HardLink):
            continue
        if isinstance(group := root[key], h5py.Group):
            is_exchange = key == "exchange"
            layout = _read_exchange(group) if is_exchange else _read_nxtomo(group)
            if layout and (
                not name or resolve_links(root, name) == resolve_links(root, layout.name)
            ):
                layouts.append(layout)
    if len(layouts) > 1 and not name:
        names = ", ".join(layout.name for layout in layouts)
        raise InputError(f"it holds several scans. Choose from {names}, as in FILE:NAME.")
    return layouts[0] if layouts else None


def _read_exchange(group: Any) -> _Layout | None:
    if getattr(data := resolve_links(group, "data"), "ndim", 0) != 3:
        return None
    frame_axis = 1 if _decode_text(data.attrs.get("axes", "")).startswith("y:") else 0
    flat_name, dark_name = (
        f"{group.name}/{key}" if key in group else None for key in ("data_white", "data_dark")
    )
    degrees = _read_degrees(resolve_links(group, "theta"), data.shape[frame_axis])
    return _Layout(f"{group.name[1:]}/data", degrees, None, flat_name, dark_name, frame_axis)


def _read_nxtomo(entry: Any) -> _Layout | None:
    # The group `data` has links to the fields of the detector and the sample.
    detector = next((key for key in ("instrument/detector", "data") if _has_keys(entry, key)), None)
    if (
        detector is None
        or getattr(data := resolve_links(entry, f"{detector}/data"), "ndim", 0) != 3
    ):
        return None
    # `image_key_control` also marks the alignment frames, which `image_key` lists as projections.
    control = resolve_links(entry, f"{detector}/image_key_control")
    keys = _read_frame_values(control or resolve_links(entry, f"{detector}/image_key"), len(data))
    angles = resolve_links(entry, "sample/rotation_angle") or resolve_links(
        entry, "data/rotation_angle"
    )
    name = f"{entry.name[1:]}/{detector}/data"
    return _Layout(name, _read_degrees(angles, len(data), keys == _PROJECTION), keys, name, name)


def _has_keys(entry: Any, group_name: str) -> bool:
    return resolve_links(entry, f"{group_name}/image_key") is not None


def _read_frame_values(dataset: Any, frame_count: int) -> Array:
    if not is_numeric_dataset(dataset) or dataset.shape != (frame_count,):
        raise InputError(f"{dataset.name} must hold one number for each of {frame_count} frames.")
    return np.asarray(dataset[()], float)


def _read_degrees(dataset: Any, frame_count: int, views: Any = ...) -> Array | None:
    """Return the angle of each frame. Those of `views` show whether they are in radians."""
    if dataset is None:
        return None
    angles, unit = (
        _read_frame_values(dataset, frame_count),
        _decode_text(dataset.attrs.get("units", "")),
    )
    if unit.lower().startswith("rad"):
        return angles * (180 / math.pi)
    if angles[views].size and detect_radians(torch.from_numpy(angles[views])):
        message = (
            f"{dataset.name} reaches only {angles[views].max():.3g}, so it is read as radians."
        )
        warnings.warn(message, stacklevel=1)
        return angles * (180 / math.pi)
    return angles


def _decode_text(value: Any) -> str:
    (text, *_) = np.atleast_1d(value).tolist() or [""]
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def _convert_to_index(axis: FileAxis, sizes: Iterator[int]) -> int | slice:
    """Return the index that selected `axis`. Unless it is dropped, `sizes` yields its length."""
    start, stride = int(axis.start), int(axis.stride)
    if axis.is_dropped:
        return start
    stop = start + stride * next(sizes)
    return slice(start, stop if stop >= 0 else None, stride)


def _read_frames(
    file: str, layout: _Layout, name: str | None, key: int, detector_index: list[int | slice]
) -> Tensor | None:
    """Return `(frames, *detector)` from the dataset `name`, or None if it has no such frames."""
    if name is None:
        return None
    rows, columns = detector_index
    with open_reader(f"{file}:{name}") as reader:
        if layout.image_keys is not None:
            indices = np.flatnonzero(layout.image_keys == key).tolist()
        elif reader.ndim == 3:
            indices = list(range(reader.shape[layout.frame_axis]))
        else:
            return reader.read_record((rows, columns)).values[None]
        regions = ((rows, k, columns) if layout.frame_axis else (k, rows, columns) for k in indices)
        frames = [reader.read_record(region).values for region in regions]
    return torch.stack(frames) if frames else None

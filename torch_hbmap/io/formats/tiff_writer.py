"""Writing TIFF in the input's dialect: plain, ImageJ or OME."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import RESUNIT

from torch_hbmap.io.axes import CHANNEL_LETTERS, SPATIAL_LETTERS, find_axes
from torch_hbmap.io.formats.pixels import select_icc_profile
from torch_hbmap.io.formats.tiff_metadata import (
    IMAGEJ_AXIS_KEYS,
    OME_IMAGE_KEYS,
    OME_STEP_KEYS,
    RESOLUTION_UNITS,
    TiffHeader,
)
from torch_hbmap.io.metadata import Array, FileAxis, Metadata, convert_length
from torch_hbmap.io.record import Record

_IMAGEJ_ORDER = "TZCYXS"
_OME_LENGTH_UNITS = ("Å", "pm", "nm", "µm", "mm", "cm", "m", "in")
_OME_TIME_UNITS = {"sec": "s", "msec": "ms", "hr": "h"}


def write_tiff(path: Path, record: Record) -> None:
    """Write any dtype, with the axes, the calibration, the colour space and the attributes."""
    metadata = record.metadata
    header = metadata.header if isinstance(metadata.header, TiffHeader) else TiffHeader()
    pixels, letters, array_axes = _arrange_axes(record)
    axes = dict(zip(letters, array_axes, strict=True))
    sample_count = pixels.shape[-1] if "S" in letters else 1
    fits_imagej = pixels.dtype.char in {1: "BHhf", 3: "B"}.get(sample_count, "")
    dialect = header.dialect if len(axes) == len(letters) else "plain"
    dialect = "ome" if dialect == "imagej" and not fits_imagej else dialect

    if dialect == "imagej":
        order = sorted(letters, key=_IMAGEJ_ORDER.index)
        pixels, letters = pixels.transpose([letters.index(k) for k in order]), "".join(order)
    sizes = dict(zip(letters, pixels.shape, strict=True))
    channels = _select_channels(metadata, header, sizes.get("C", 1))
    if dialect == "imagej":
        description = _describe_imagej(metadata, axes, sizes, channels)
    elif dialect == "ome":
        description = _describe_ome(
            metadata, axes, sizes, channels if header.dialect == "ome" else []
        )
    else:
        description = dict(metadata.attributes) if header.dialect == "plain" else {}
    is_planar = sample_count > 1 and header.is_planar and dialect != "imagej"
    if is_planar:
        pixels, letters = np.moveaxis(pixels, -1, -3), letters[:-3] + "SYX"

    x_axis, y_axis = axes["X"], axes["Y"]
    unit = next(
        (code for code, name in RESOLUTION_UNITS.items() if name == x_axis.unit), RESUNIT.NONE
    )
    if dialect == "imagej":  # its unit is in the description
        unit = RESUNIT(header.resolution_unit or RESUNIT.NONE)
    has_resolution = not (dialect == "ome" and metadata.is_calibrated)
    grey_photometric = "miniswhite" if header.is_min_white else "minisblack"
    tifffile.imwrite(
        path,
        pixels,
        imagej=dialect == "imagej",
        ome=dialect == "ome",
        photometric="rgb" if sample_count == 3 else grey_photometric,
        planarconfig="separate" if is_planar else "contig" if sample_count > 1 else None,
        resolution=(1 / x_axis.step, 1 / y_axis.step)
        if has_resolution and x_axis.step and y_axis.step
        else None,
        resolutionunit=unit if has_resolution else None,
        iccprofile=select_icc_profile(metadata, sample_count),
        description=header.description if dialect == "plain" else None,
        extratags=[(code, "s", 0, text.encode(), True) for code, text in header.text_tags.items()],
        metadata={**description, "axes": letters},
    )


def _arrange_axes(record: Record) -> tuple[Array, str, list[FileAxis]]:
    """Return the stored values, their letters and axes, ending in the plane YX and any samples."""
    pixels, letters = record.metadata.encode_values(record.array), record.axes or ""
    *depth_axes, y_index, x_index = find_axes(letters, SPATIAL_LETTERS)
    names = dict.fromkeys(depth_axes, "Z") | {y_index: "Y", x_index: "X"}
    last_axes = [y_index, x_index]
    if letters[-1] in CHANNEL_LETTERS:
        last_axes.append(len(letters) - 1)
        names[len(letters) - 1] = "S"
    order = [index for index in range(len(letters)) if index not in last_axes] + last_axes
    pixels = pixels.transpose(order)
    if len(last_axes) == 3 and pixels.shape[-1] == 1:
        pixels, order = pixels[..., 0], order[:-1]
    letters = "".join(names.get(index, letters[index].replace("S", "C")) for index in order)
    return pixels, letters, [record.array_axes[index] for index in order]


def _select_channels(metadata: Metadata, header: TiffHeader, count: int) -> list[dict[str, Any]]:
    """Return the attributes of the `count` channels in the record's region, if all are known."""
    axis = FileAxis() if header.channel_axis is None else metadata.file_axes[header.channel_axis]
    channels = header.channels[int(axis.start) :: int(axis.stride) or 1][:count]
    return list(channels) if len(channels) == count else []


def _describe_imagej(
    metadata: Metadata,
    axes: dict[str, FileAxis],
    sizes: dict[str, int],
    channels: list[dict[str, Any]],
) -> dict[str, Any]:
    description = {**metadata.attributes, **metadata.value_attributes}
    if scale := metadata.value_scale:
        description |= {"cf": 0, "c0": scale.intercept, "c1": scale.slope}
    elif description.get("cf") == 0:  # the values are stored calibrated
        description |= {"c0": 0.0, "c1": 1.0}
        description = {k: v for k, v in description.items() if k not in ("min", "max", "Ranges")}
    if metadata.is_calibrated:
        for letter, (unit_key, origin_key) in IMAGEJ_AXIS_KEYS.items():
            if (axis := axes.get(letter)) and axis.step:
                if axis.unit and (letter == "X" or axis.unit != axes["X"].unit):
                    description[unit_key] = axis.unit
                if axis.origin:
                    description[origin_key] = -axis.origin / axis.step
                if letter == "Z":
                    description["spacing"] = axis.step
    if (time_axis := axes.get("T")) and time_axis.step and time_axis.unit != axes["X"].unit:
        description |= {"finterval": time_axis.step, "tunit": time_axis.unit}
    if channels and "LUTs" in channels[0]:
        description["LUTs"] = [channel["LUTs"] for channel in channels]
    if description.pop("Ranges", None) is not None and channels and "Ranges" in channels[0]:
        description["Ranges"] = np.concatenate([channel["Ranges"] for channel in channels]).tolist()
    # Labels name the planes of the whole stack, in its order.
    labels = np.atleast_1d(description.get("Labels", []))
    plane_count = math.prod(sizes.get(letter, 1) for letter in "TZC")
    if len(labels) != plane_count or any(axis.stride < 0 for axis in axes.values()):
        description.pop("Labels", None)
    return description


def _describe_ome(
    metadata: Metadata,
    axes: dict[str, FileAxis],
    sizes: dict[str, int],
    channels: list[dict[str, Any]],
) -> dict[str, Any]:
    description: dict[str, Any] = {
        key: value for key, value in metadata.attributes.items() if key in OME_IMAGE_KEYS
    }
    if channels:
        description["Channel"] = channels
    grid_letters = [letter for letter in sizes if letter not in "YXS"]
    plane_indices = np.indices([1, *(sizes[letter] for letter in grid_letters)])
    positions: dict[str, Any] = {}
    for letter, key in OME_STEP_KEYS.items():
        axis = axes.get(letter)
        if axis is None or axis.step is None:
            continue
        factor = convert_length(1.0, axis.unit, "µm")
        if letter == "T" and factor is None:
            description |= {key: axis.step, f"{key}Unit": _OME_TIME_UNITS.get(axis.unit, axis.unit)}
        elif letter != "T" and factor and metadata.is_calibrated:
            factor, unit = (1.0, axis.unit) if axis.unit in _OME_LENGTH_UNITS else (factor, "µm")
            description |= {key: factor * axis.step, f"{key}Unit": unit}
            if axis.origin:
                indices = plane_indices[grid_letters.index("Z") + 1 if letter == "Z" else 0].ravel()
                coordinates = axis.origin + math.copysign(axis.step, axis.stride) * indices
                positions[f"Position{letter}"] = (factor * coordinates).tolist()
                positions[f"Position{letter}Unit"] = [unit] * len(indices)
    return description | ({"Plane": positions} if positions else {})

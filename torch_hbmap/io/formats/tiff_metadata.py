"""The metadata of plain, ImageJ and OME TIFF files."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, PLANARCONFIG, RESUNIT

from torch_hbmap.io.metadata import FileAxis, Metadata, ValueScale, convert_length

RESOLUTION_UNITS = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "um",
}
#: For each axis, ImageJ's keys of the unit and of the origin.
IMAGEJ_AXIS_KEYS = {"X": ("unit", "xorigin"), "Y": ("yunit", "yorigin"), "Z": ("zunit", "zorigin")}
#: For each axis, OME's attribute of the step. That of its unit has the suffix "Unit".
OME_STEP_KEYS = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}
OME_IMAGE_KEYS = ("Name", "Description", "AcquisitionDate")
#: ImageJ keys that the writer derives, or that refer to pixel positions.
_IMAGEJ_DERIVED_KEYS = {
    *("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "order", "axes"),
    *("spacing", "finterval", "tunit", "LUTs", "ROI", "Overlays", "Plot"),
    *(key for keys in IMAGEJ_AXIS_KEYS.values() for key in keys),
}
_IMAGEJ_VALUE_KEYS = {"cf", *(f"c{index}" for index in range(10)), "vunit", "min", "max", "Ranges"}
_TEXT_TAGS = ("DocumentName", "Make", "Model", "Artist", "Copyright")


@dataclass(frozen=True)
class TiffHeader:
    """How a TIFF file was stored."""

    dialect: Literal["plain", "imagej", "ome"] = "plain"
    is_min_white: bool = False
    is_planar: bool = False
    resolution_unit: int | None = None
    description: bytes | None = None  #: free text that no dialect defines
    text_tags: dict[int, str] = field(default_factory=dict)  #: by tag code
    channels: tuple[dict[str, Any], ...] = ()  #: the dialect's attributes of each channel
    channel_axis: int | None = None  #: the file axis that `channels` describes


def read_tiff_metadata(file: Any, series: Any, labels: list[str]) -> Metadata:
    """Return the metadata of `series`, whose axes have `labels` ("" where the file has none)."""
    page = series.keyframe
    text_tags = {tag.code: tag.value for tag in page.tags if tag.name in _TEXT_TAGS}
    is_free_text = not (
        page.description.startswith(("{", "shape=")) or page.is_imagej or page.is_ome
    )
    header = TiffHeader(
        is_min_white=page.photometric == PHOTOMETRIC.MINISWHITE,
        is_planar=page.planarconfig == PLANARCONFIG.SEPARATE,
        resolution_unit=page.resolutionunit,
        description=page.description.encode() if is_free_text and page.description else None,
        text_tags={code: text for code, text in text_tags.items() if isinstance(text, str)},
        channel_axis=labels.index("C") if "C" in labels else None,
    )
    axes = {}
    if "XResolution" in page.tags:
        unit = RESOLUTION_UNITS.get(page.resolutionunit, "")
        pairs = zip("XY", page.resolution, strict=True)
        axes = {
            k: FileAxis(k, 1 / resolution, unit=unit) for k, resolution in pairs if resolution > 0
        }
    metadata = Metadata(icc_profile=page.iccprofile, header=header)
    if series.kind == "ome":
        metadata, axes = _read_ome(file, series, metadata, axes)
    elif file.is_imagej:
        metadata, axes = _read_imagej(file.imagej_metadata, series.dtype, metadata, axes)
    elif series.kind == "shaped":
        description = file.shaped_metadata[list(file.series).index(series)]
        derived_keys = ("shape", "axes", "truncated")
        attributes = {key: value for key, value in description.items() if key not in derived_keys}
        metadata = replace(metadata, attributes=attributes)
    file_axes = tuple(axes.get(label, FileAxis(label)) for label in labels)
    if file.is_imagej and "Z" not in labels and labels.count("") == 1 and "Z" in axes:
        file_axes = tuple(axis if axis.label else axes["Z"] for axis in file_axes)
    return replace(metadata, file_axes=file_axes)


def _read_imagej(
    description: dict[str, Any], dtype: np.dtype[Any], metadata: Metadata, axes: dict[str, FileAxis]
) -> tuple[Metadata, dict[str, FileAxis]]:
    """Apply ImageJ's defaults: a missing step is 1, and `yunit` and `zunit` default to `unit`."""
    axes, is_calibrated = dict(axes), "unit" in description or "spacing" in description
    if is_calibrated:
        steps = {letter: axis.file_step for letter, axis in axes.items()}
        steps["Z"] = abs(description.get("spacing", 1.0))
        for letter, (unit_key, origin_key) in IMAGEJ_AXIS_KEYS.items():
            step = steps.get(letter) or 1.0
            unit = str(description.get(unit_key, description.get("unit", "")))
            axes[letter] = FileAxis(letter, step, -description.get(origin_key, 0) * step, unit)
    if interval := description.get("finterval"):
        axes["T"] = FileAxis("T", interval, unit=description.get("tunit", "sec"))

    value_attributes = {k: v for k, v in description.items() if k in _IMAGEJ_VALUE_KEYS}
    value_scale = None
    # Function 0 is the straight line c0 + c1·v. ImageJ calibrates integer images only.
    if description.get("cf") == 0 and description.get("c1") and dtype.kind in "iu":
        value_scale = ValueScale(description["c1"], description.get("c0", 0.0), dtype)
    channels: list[dict[str, Any]] = [{} for _ in range(description.get("channels", 1))]
    for key, shape in (("LUTs", (-1, 3, 256)), ("Ranges", (-1, 2))):
        if len(values := np.reshape(description.get(key, []), shape)) == len(channels):
            for channel, value in zip(channels, values, strict=True):
                channel[key] = value
    excluded_keys = _IMAGEJ_DERIVED_KEYS | _IMAGEJ_VALUE_KEYS
    return replace(
        metadata,
        is_calibrated=is_calibrated,
        value_scale=value_scale,
        attributes={key: value for key, value in description.items() if key not in excluded_keys},
        value_attributes=value_attributes,
        header=replace(metadata.header, dialect="imagej", channels=tuple(channels)),
    ), axes


def _read_ome(
    file: Any, series: Any, metadata: Metadata, resolution_axes: dict[str, FileAxis]
) -> tuple[Metadata, dict[str, FileAxis]]:
    """Read the steps, the first plane's position, and the image's and channels' attributes."""
    images = _wrap_in_list(tifffile.xml2dict(file.ome_metadata)["OME"]["Image"])
    images = [image for image in images if "TiffData" in image["Pixels"]] or images
    image = images[list(file.series).index(series)]
    image["Name"] = series.name or None  # xml2dict converts a name such as 007 to a number
    pixels, axes = image["Pixels"], {}
    plane = _wrap_in_list(pixels.get("Plane") or {})[0]
    for letter, key in OME_STEP_KEYS.items():
        if (step := pixels.get(key, 0)) > 0:
            unit = pixels.get(f"{key}Unit", "s" if letter == "T" else "µm")
            position_unit = plane.get(f"Position{letter}Unit", unit)
            origin = convert_length(plane.get(f"Position{letter}", 0.0), position_unit, unit)
            axes[letter] = FileAxis(letter, step, origin or 0.0, unit)
    channels = tuple(
        {
            key: value
            for key, value in (channel or {}).items()
            if isinstance(value, str | int | float) and key not in ("ID", "SamplesPerPixel")
        }
        for channel in _wrap_in_list(pixels.get("Channel", []))
    )
    return replace(
        metadata,
        is_calibrated="X" in axes,
        attributes={key: str(image[key]) for key in OME_IMAGE_KEYS if image.get(key) is not None},
        header=replace(metadata.header, dialect="ome", channels=channels),
    ), axes if "X" in axes else resolution_axes | axes


def _wrap_in_list(element: Any) -> list[Any]:
    """Return a list of XML elements, which `xml2dict` gives only if there are several."""
    return element if isinstance(element, list) else [element]

"""PNG, JPEG and BMP. Results are written as PNG."""

import struct
from contextlib import ExitStack
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.axes import SPATIAL_LETTERS, find_axes
from torch_hbmap.io.formats.pixels import (
    ORIENTATION_TAG,
    apply_orientation,
    collapse_grey,
    select_icc_profile,
)
from torch_hbmap.io.metadata import FileAxis, Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader

_HEADER_BYTE_COUNT = 33  # the PNG signature and the IHDR chunk
_PNG_FIXED_POINT = 100_000


def open_picture(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Decode an 8- or 16-bit picture, upright and without alpha."""
    with Image.open(path) as image:
        # The further frames of a camera's JPEG (MPO) are previews or depth maps.
        if image.format != "MPO" and (frame_count := getattr(image, "n_frames", 1)) > 1:
            raise InputError(f"it has {frame_count} frames; expected one. Save it as a TIFF stack.")
        if image.format == "PNG" and ";16" in str(image.tile[0].args):
            # Pillow would reduce 16-bit colour to 8 bits.
            pixels = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
            pixels = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
        else:
            is_grey = image.mode in ("1", "L", "LA", "I;16")
            converted = image if image.mode in ("L", "RGB") else image.convert("RGBA")
            pixels = np.atleast_3d(np.asarray(converted))[..., : 1 if is_grey else 3]
            pixels = collapse_grey(pixels) if image.mode == "P" else pixels
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        reader = RegionReader.from_array(path, pixels, ".png", "YXS", _read_metadata(image))
    return apply_orientation(reader, orientation)


def write_png(path: Path, record: Record) -> None:
    """Write 8 or 16 bits, with the resolution, the colour space and the text."""
    assert record.axes is not None
    y_index, x_index = find_axes(record.axes, SPATIAL_LETTERS)
    pixels = np.moveaxis(record.array, (y_index, x_index), (0, 1))
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    profile = select_icc_profile(record.metadata, pixels.shape[2])
    encoded = imagecodecs.png_encode(np.ascontiguousarray(pixels), iccprofile=profile)

    # Pillow cannot write 16-bit colour, so its chunks are inserted into libpng's output.
    info = PngImagePlugin.PngInfo()
    x_step, y_step = record.array_axes[x_index].step, record.array_axes[y_index].step
    if x_step and y_step:
        pixels_per_metre = (round(1 / (0.0254 * step)) for step in (x_step, y_step))
        info.add(b"pHYs", struct.pack(">IIB", *pixels_per_metre, 1))
    for chunk_type, data in (record.metadata.header or {}).items():
        info.add(chunk_type, data)
    for key, text in record.metadata.attributes.items():
        info.add_text(key, text)
    with path.open("wb") as file:
        file.write(encoded[:_HEADER_BYTE_COUNT])
        for chunk_type, data, _ in info.chunks:
            PngImagePlugin.putchunk(file, chunk_type, data)
        file.write(encoded[_HEADER_BYTE_COUNT:])


def _read_metadata(image: Image.Image) -> Metadata:
    """Return the metadata, with the PNG chunks that define the colour space as its header."""
    info = image.info
    x_dpi, y_dpi = map(float, info.get("dpi", (0, 0)))
    file_axes = [
        FileAxis(letter, 1 / dpi, unit="inch") if 0 < dpi < 1e7 else FileAxis(letter)
        for letter, dpi in (("Y", y_dpi), ("X", x_dpi), ("S", 0))
    ]
    chunks, text = {}, {}
    if isinstance(image, PngImagePlugin.PngImageFile):
        for key, chunk_type in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
            if key in info:
                values = (np.atleast_1d(info[key]) * _PNG_FIXED_POINT).round()
                chunks[chunk_type] = values.astype(">u4").tobytes()
        if "srgb" in info:
            chunks[b"sRGB"] = bytes([info["srgb"]])
        # XMP and raw EXIF profiles may hold the orientation, which is already applied.
        text = {k: v for k, v in image.text.items() if not k.startswith(("XML:", "Raw profile"))}
    return Metadata(
        file_axes=tuple(file_axes),
        icc_profile=info.get("icc_profile"),
        attributes=text,
        header=chunks,
    )

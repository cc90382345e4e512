"""BART's .cfl files, each with a .hdr file that holds its shape."""

import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import FileAxis, Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader

_DTYPE = np.dtype("<c8")


def open_bart(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Memory-map the array.

    The first three axes are spatial, the fourth holds coils, and the rest index separate images,
    such as echoes (5), frames (10) and slices (13).
    """
    header_path = path.with_suffix(".HDR" if path.suffix.isupper() else ".hdr")
    if not header_path.is_file():
        raise InputError(f"its header {header_path.name} is missing.")
    lines = header_path.read_text(encoding="utf-8-sig").splitlines()
    sizes = next((line for line in lines if not line.startswith("#")), "")
    shape = tuple(int(size) for size in sizes.split())
    if (byte_count := path.stat().st_size) != _DTYPE.itemsize * math.prod(shape):
        raise InputError(f"it has {byte_count} bytes, but {header_path.name} states shape {shape}.")
    axes = "".join("C" if size == 1 else "ZYXCT"[min(k, 4)] for k, size in enumerate(shape))
    array = np.memmap(path, _DTYPE, "r", shape=shape, order="F")
    metadata = Metadata(file_axes=tuple(map(FileAxis, axes)))
    return RegionReader.from_array(path, array, ".cfl", axes, metadata)


def write_bart(path: Path, record: Record) -> None:
    """Write both files. Every axis keeps its position, which defines its meaning in BART."""
    array = record.metadata.restore_dropped_axes(record.array)
    sizes = " ".join(map(str, array.shape))
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{sizes}\n", encoding="utf-8")
    array.astype(_DTYPE).T.tofile(path)

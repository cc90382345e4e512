"""NumPy's .npy and .npz files."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from torch_hbmap.io.metadata import Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader, check_size, choose_name


def open_npy(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Memory-map the array."""
    return RegionReader.from_array(path, np.lib.format.open_memmap(path, mode="r"), ".npy")


def write_npy(path: Path, record: Record) -> None:
    """Write the array."""
    np.save(path, record.array)


def open_npz(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Decode one array of the archive."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        name = choose_name(path, arrays, name)
        assert arrays.zip is not None
        with arrays.zip.open(f"{name}.npy") as member:
            if np.lib.format.read_magic(member) == (1, 0):
                check_size(np.lib.format.read_array_header_1_0(member)[0])
            else:
                check_size(np.lib.format.read_array_header_2_0(member)[0])
        return RegionReader.from_array(path, arrays[name], ".npz", metadata=Metadata(name))


def write_npz(path: Path, record: Record) -> None:
    """Write the array under its name."""
    arrays: Any = {record.metadata.name: record.array}
    np.savez(path, **arrays)

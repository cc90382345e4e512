"""Recognition of the MRI formats that are stored in HDF5: ISMRMRD and fastMRI."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_hbmap.io.formats.hdf5 import open_hdf5
from torch_hbmap.io.formats.ismrmrd import read_ismrmrd
from torch_hbmap.io.regions import RegionReader, choose_name

#: The axes of fastMRI's k-space by their number: slices, coils if there are several, and space.
_FASTMRI_AXES = {3: "TYX", 4: "TCYX"}


def open_mri_or_hdf5(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Open the k-space of an ISMRMRD or fastMRI file, or else a dataset of any HDF5 file."""
    import h5py

    with h5py.File(path) as file:
        group_name = name and name.strip("/").removesuffix("/data")
        groups = [k for k in file if group_name in (None, k) and _is_ismrmrd_group(file, k)]
        if groups:
            return read_ismrmrd(path, file[choose_name(path, groups, group_name)])
        is_fastmri = {"kspace", "ismrmrd_header"} <= set(file)
    reader = open_hdf5(path, name or ("kspace" if is_fastmri else None), resources)
    if not (is_fastmri and reader.metadata.name == "kspace" and reader.ndim in _FASTMRI_AXES):
        return reader
    pairs = zip(reader.metadata.file_axes, _FASTMRI_AXES[reader.ndim], strict=True)
    file_axes = tuple(replace(axis, label=label) for axis, label in pairs)
    return replace(reader, metadata=replace(reader.metadata, file_axes=file_axes))


def _is_ismrmrd_group(file: Any, name: str) -> bool:
    """Return whether `name` is a group with a header and readouts, all stored in `file` itself."""
    import h5py

    def get_member(parent: Any, key: str) -> Any:
        is_group = isinstance(parent, h5py.Group)
        is_stored = is_group and isinstance(parent.get(key, getlink=True), h5py.HardLink)
        return parent[key] if is_stored else None

    group = get_member(file, name)
    members = [get_member(group, key) for key in ("xml", "data")]
    return all(
        isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual)
        for item in members
    ) and "head" in (members[1].dtype.names or ())

"""NIfTI volumes."""

import gzip
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import Array, FileAxis, Metadata, ValueScale
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import Region, RegionReader, convert_to_slices


def open_nifti(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Open a volume with its slope and intercept. Axes after the third are channels."""
    import nibabel
    from nibabel.arrayproxy import ArrayProxy

    volume: Any = nibabel.load(path)
    header, shape, dtype = volume.header, volume.shape, volume.get_data_dtype()
    is_compressed = path.suffix.lower() == ".gz"
    byte_count = volume.dataobj.offset + math.prod(shape) * dtype.itemsize
    if not is_compressed and path.stat().st_size < byte_count:
        raise InputError(f"it is truncated to {path.stat().st_size} of {byte_count} bytes.")

    def read_region(region: Region) -> Array:
        with gzip.open(path) if is_compressed else path.open("rb") as file:
            layout = shape, dtype, volume.dataobj.offset
            proxy = ArrayProxy(file, layout, mmap=False)  # type: ignore[no-untyped-call]
            array: Array = proxy[convert_to_slices(region)]
            if array.shape == shape:
                file.read(1)  # gzip verifies its checksum at the end of the stream
        return array

    # An axis of length 1 is a channel, so that a single slice is a 2-D image.
    axes = "".join(k if size > 1 else "C" for k, size in zip("XYZTCCC", shape, strict=False))
    file_axes = tuple(
        FileAxis(letter, float(zoom) if index < 3 and zoom > 0 else None)
        for index, (letter, zoom) in enumerate(zip(axes, header.get_zooms(), strict=True))
    )
    scale = ValueScale(float(volume.dataobj.slope), float(volume.dataobj.inter), dtype)
    metadata = Metadata(
        file_axes=file_axes,
        is_calibrated=True,
        value_scale=None if (scale.slope, scale.intercept) == (1, 0) else scale,
        value_attributes={key: float(header[key]) for key in ("cal_min", "cal_max")},
        header=header,
    )
    suffix = ".nii.gz" if is_compressed else ".nii"
    return RegionReader(path, shape, dtype, read_region, suffix, axes, metadata)


def write_nifti(path: Path, record: Record) -> None:
    """Write a volume with the input's header, adjusted to the record's region and dtype."""
    import nibabel

    metadata = record.metadata
    array = metadata.restore_dropped_axes(metadata.encode_values(record.array))
    is_version_2 = isinstance(metadata.header, nibabel.Nifti2Header)
    image_class: Any = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    volume = image_class(array, None, metadata.header, dtype=array.dtype)
    if any((axis.start, axis.stride) != (0, 1) for axis in metadata.file_axes):
        _resample_header(volume.header, metadata.file_axes)
    for key in ("cal_min", "cal_max"):
        volume.header[key] = metadata.value_attributes.get(key, 0)
    if metadata.value_scale:
        volume.header.set_slope_inter(metadata.value_scale.slope, metadata.value_scale.intercept)
    volume.to_filename(path)


def _resample_header(header: Any, file_axes: tuple[FileAxis, ...]) -> None:
    """Update both affines and the zooms, so that each voxel keeps its world coordinates."""
    voxel_map = np.eye(4)
    for index, axis in enumerate(file_axes[:3]):
        voxel_map[index, index], voxel_map[index, 3] = axis.stride, axis.start
    zooms = header.get_zooms()
    if header["qform_code"]:
        header.set_qform(header.get_qform() @ voxel_map, int(header["qform_code"]))
    if header["sform_code"]:
        header.set_sform(header.get_sform() @ voxel_map, int(header["sform_code"]))
    header.set_zooms([z * abs(axis.stride) for z, axis in zip(zooms, file_axes, strict=True)])
    if len(file_axes) > 3:
        header["toffset"] += file_axes[3].start * zooms[3]

"""HDF5 datasets. No link to another file is followed."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import Array, FileAxis, Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader, choose_name, convert_to_slices

_MAX_LINK_DEPTH = 16
#: The voxel size in micrometres along the last axes, as Fiji and ilastik store it.
_SPACING_KEY = "element_size_um"
_LABELS_KEY = "DIMENSION_LABELS"
_VALUE_KEYS = ("units", "unit", "scale_factor", "add_offset", "valid_range")


@dataclass(frozen=True)
class Hdf5Header:
    """The metadata of an HDF5 file that its dataset's attributes do not hold."""

    root_attributes: dict[str, Any]
    dimension_labels: tuple[str, ...]


def open_hdf5(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Open a dataset by its path in the file, with its attributes."""
    import h5py

    file = resources.enter_context(h5py.File(path))
    name = name and name.strip("/")
    dataset = resolve_links(file, name) if name else None
    if not (name and is_numeric_dataset(dataset)):
        datasets = {k: item for k, item in list_objects(file).items() if is_numeric_dataset(item)}
        dataset = datasets[name := choose_name(path, datasets, name)]
    assert dataset is not None

    attributes = _read_attributes(dataset)
    labels = ("",) * dataset.ndim
    if attributes.pop(_LABELS_KEY, None) is not None:
        labels = tuple(dimension.label for dimension in dataset.dims)
    letters = [k.upper() if k.upper() in set("CTZYX") else "" for k in labels]
    file_axes = list(map(FileAxis, letters))
    steps = np.atleast_1d(attributes.get(_SPACING_KEY, []))
    if steps.dtype.kind in "iuf" and steps.ndim == 1:
        for offset in range(1, min(len(steps), dataset.ndim) + 1):
            step = float(steps[-offset])
            # A voxel size for each axis identifies a volume.
            letter = "XYZ"[offset - 1] if len(steps) == dataset.ndim <= 3 else ""
            file_axes[-offset] = FileAxis(letters[-offset] or letter, step, unit="um")
    metadata = Metadata(
        name,
        tuple(file_axes),
        is_calibrated=True,
        attributes={key: value for key, value in attributes.items() if key not in _VALUE_KEYS},
        value_attributes={key: attributes[key] for key in _VALUE_KEYS if key in attributes},
        header=Hdf5Header(_read_attributes(file), labels),
    )
    return RegionReader(
        path,
        dataset.shape,
        combine_complex(np.empty(0, dataset.dtype)).dtype,
        lambda region: combine_complex(dataset[convert_to_slices(region)]),
        path.suffix.lower(),
        metadata=metadata,
    )


def write_hdf5(path: Path, record: Record) -> None:
    """Write one dataset with its attributes, and the attributes of the input's root group."""
    import h5py

    metadata = record.metadata
    attributes = {**metadata.attributes, **metadata.value_attributes}
    calibrated_axes = [axis for axis in metadata.file_axes if axis.file_step is not None]
    if any(axis.is_dropped or axis.stride != 1 for axis in calibrated_axes):
        attributes[_SPACING_KEY] = [axis.step for axis in calibrated_axes if not axis.is_dropped]
    # track_order selects the attribute storage that has no limit of 64 KiB.
    with h5py.File(path, "w", track_order=True) as file:
        dataset = file.create_dataset(metadata.name, data=record.array, track_order=True)
        dataset.attrs.update(attributes)
        if header := metadata.header:
            file.attrs.update(header.root_attributes)
            pairs = zip(header.dimension_labels, metadata.file_axes, strict=False)
            for index, label in enumerate(label for label, axis in pairs if not axis.is_dropped):
                if label:
                    dataset.dims[index].label = label


def list_objects(file: Any) -> dict[str, Any]:
    """Return each group and dataset of `file` once, however many links point to it."""
    objects: dict[str, Any] = {}
    file.visititems(objects.__setitem__)
    return objects


def is_numeric_dataset(item: Any) -> bool:
    """Whether `item` is a numeric array whose values are stored in its own file."""
    import h5py

    return (
        isinstance(item, h5py.Dataset)
        and item.ndim > 0
        and not (item.external or item.is_virtual)
        and (item.dtype.kind in "biufc" or item.dtype.names == ("real", "imag"))
    )


def combine_complex(array: Array) -> Array:
    """Return `array`, with the fields `real` and `imag` combined if it has them."""
    return array["real"] + 1j * array["imag"] if array.dtype.names else array


def resolve_links(group: Any, name: str, depth: int = 0) -> Any:
    """Return the object at `name` through hard and soft links, or None if there is none."""
    import h5py

    item = group.file if name.startswith("/") else group
    for component in (part for part in name.split("/") if part not in ("", ".")):
        link = item.get(component, getlink=True) if isinstance(item, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f"{name!r} is a link to the file {link.filename}. Read that file.")
        if link is None or depth > _MAX_LINK_DEPTH:
            return None
        is_soft = isinstance(link, h5py.SoftLink)
        item = resolve_links(item, link.path, depth + 1) if is_soft else item[component]
    return item


def _read_attributes(item: Any) -> dict[str, Any]:
    """Return the attributes of `item`, except references, which are valid only in their file."""
    import h5py

    attributes = item.attrs
    return {
        key: attributes[key]
        for key in (attributes if len(attributes) else ())  # listing is slower than counting
        if not attributes.get_id(key).get_type().detect_class(h5py.h5t.REFERENCE)
    }

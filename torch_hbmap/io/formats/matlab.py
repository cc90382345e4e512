"""MATLAB's .mat files: dense and sparse variables, and the fields of structs."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from torch_hbmap.io.formats.hdf5 import combine_complex, is_numeric_dataset, list_objects
from torch_hbmap.io.metadata import Array, Metadata
from torch_hbmap.io.record import Record
from torch_hbmap.io.regions import RegionReader, check_size, choose_name, convert_to_slices

_NUMERIC_CLASSES = ("double", "single", "logical", "int", "uint")


def open_matlab(path: Path, name: str | None, resources: ExitStack) -> RegionReader:
    """Open a variable in the shape that MATLAB shows. `a.b` and `a/b` name a struct's field."""
    import h5py

    name = name and name.replace("/", ".")
    if h5py.is_hdf5(path):
        return _open_version_7_3(path, name, resources.enter_context(h5py.File(path)))
    return _open_version_5(path, name)


def write_matlab(path: Path, record: Record) -> None:
    """Write one variable in version 5, which every MATLAB release reads."""
    import scipy.io

    scipy.io.savemat(path, {record.metadata.name: record.array})


def _open_version_5(path: Path, name: str | None) -> RegionReader:
    import scipy.io

    variables = [entry for entry in scipy.io.whosmat(path) if 0 not in entry[1]]
    numeric = {key: shape for key, shape, kind in variables if kind.startswith(_NUMERIC_CLASSES)}
    classes = {key: kind for key, _, kind in variables}
    if name in numeric or (name is None and len(numeric) == 1):
        name = choose_name(path, numeric, name)
        if classes[name] != "logical":  # a logical may be sparse, and takes one byte per value
            check_size(numeric[name])
        array = scipy.io.loadmat(path, variable_names=[name], spmatrix=False)[name]
        # MATLAB stores a logical, and a double with integer values, in an integer type.
        dtype = bool if classes[name] == "logical" else np.result_type(array.dtype, classes[name])
        return _create_reader(path, name, array.astype(dtype, copy=False))

    containers = [key for key, kind in classes.items() if kind in ("struct", "sparse")]
    arrays = _load_arrays(path, containers, mat_dtype=False)
    name = choose_name(path, [*numeric, *arrays], name)
    if arrays[name].dtype.kind in "iu":
        # mat_dtype restores the class of a field, and warns that it makes other fields real.
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            arrays = _load_arrays(path, [name.partition(".")[0]], mat_dtype=True)
    return _create_reader(path, name, arrays[name])


def _load_arrays(path: Path, variable_names: list[str], *, mat_dtype: bool) -> dict[str, Any]:
    """Return the numeric arrays in these variables, by their dotted names."""
    import scipy.io

    def flatten_struct(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if value.dtype.names and value.size == 1:
            for key in value.dtype.names:
                yield from flatten_struct(f"{name}.{key}", value[key].item())
        elif value.dtype.kind in "biufc" and 0 not in value.shape:
            yield name, value

    variables = scipy.io.loadmat(
        path, variable_names=variable_names, mat_dtype=mat_dtype, spmatrix=False
    )
    return dict(pair for name in variable_names for pair in flatten_struct(name, variables[name]))


def _open_version_7_3(path: Path, name: str | None, file: Any) -> RegionReader:
    import scipy.sparse

    items = {
        key.replace("/", "."): item
        for key, item in list_objects(file).items()
        if _get_class(item).startswith(_NUMERIC_CLASSES)
        and (is_numeric_dataset(item) or "MATLAB_sparse" in item.attrs)
        and not (item.attrs.get("MATLAB_empty") or key.startswith("#"))
    }
    dense_names = [key for key, item in items.items() if is_numeric_dataset(item)]
    name = choose_name(path, dense_names if name is None and len(dense_names) == 1 else items, name)
    item = items[name]

    def convert_values(stored: Array) -> Array:
        return stored.astype(bool) if _get_class(item) == "logical" else combine_complex(stored)

    if name in dense_names:
        # MATLAB is column-major, so HDF5 lists the axes in reverse.
        return RegionReader(
            path,
            item.shape[::-1],
            convert_values(np.empty(0, item.dtype)).dtype,
            lambda region: convert_values(item[convert_to_slices(region[::-1])]).T,
            ".mat",
            metadata=Metadata(name.rpartition(".")[2]),
        )
    # Compressed sparse columns. A matrix of zeros has the column pointers alone.
    parts = {"data": np.empty(0), "ir": np.empty(0, int)}
    for key, dataset in list_objects(item).items():
        if is_numeric_dataset(dataset):
            check_size(dataset.shape)
            parts[key] = dataset[()]
    shape = int(item.attrs["MATLAB_sparse"]), len(parts["jc"]) - 1
    columns = convert_values(parts["data"]), parts["ir"], parts["jc"]
    return _create_reader(path, name, scipy.sparse.csc_array(columns, shape))


def _create_reader(path: Path, name: str, array: Any) -> RegionReader:
    """Return a reader of a dense array, or of a sparse one whose regions are made dense."""
    metadata = Metadata(name.rpartition(".")[2])
    if isinstance(array, np.ndarray):
        return RegionReader.from_array(path, array, ".mat", metadata=metadata)
    matrix = array.tocsc()
    matrix.check_format()  # SciPy's indexing does not check the bounds of stored indices
    return RegionReader(
        path,
        matrix.shape,
        matrix.dtype,
        lambda region: matrix[convert_to_slices(region)].toarray(),
        ".mat",
        metadata=metadata,
    )


def _get_class(item: Any) -> str:
    matlab_class = item.attrs.get("MATLAB_class", "")
    return matlab_class.decode() if isinstance(matlab_class, bytes) else str(matlab_class)

"""Lazy access to a file's array: only the indexed region is decoded."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import numpy as np

from torch_hbmap.core.errors import InputError
from torch_hbmap.io.metadata import Array, Metadata
from torch_hbmap.io.record import Record

#: The largest number of values that one read may decode: 4 GiB in single precision.
MAX_VALUE_COUNT = 2**30

IndexEntry = int | slice | EllipsisType
Index = IndexEntry | tuple[IndexEntry, ...]
#: The indices to read along each axis. Each range is ascending and not empty.
Region = tuple[range, ...]


def check_size(shape: Sequence[int]) -> None:
    """Raise InputError if an array of `shape` is too large to decode."""
    if math.prod(shape) > MAX_VALUE_COUNT:
        raise InputError(
            f"shape {tuple(shape)} exceeds the limit of {MAX_VALUE_COUNT} values for one read."
        )


def convert_to_slices(region: Iterable[range]) -> tuple[slice, ...]:
    """Return the NumPy index of an ascending `region`."""
    return tuple(slice(indices.start, indices.stop, indices.step) for indices in region)


def choose_name(path: Path, names: Iterable[str], name: str | None) -> str:
    """Return `name` if it is among the arrays `names` of a file, or with None the only one."""
    names = list(names)
    if not names:
        raise InputError("it holds no numeric array.")
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    cause = "it holds several arrays" if name is None else f"it has no numeric array {name!r}"
    raise InputError(f"{cause}. Choose from {', '.join(names)}, as in {path.name}:{names[0]}.")


@contextmanager
def report_decoder_errors(path: Path) -> Iterator[None]:
    """Raise any decoder's exception as an InputError that names `path`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders raise arbitrary types on damaged data
        cause = error if isinstance(error, InputError) else f"it is damaged or unsupported: {error}"
        raise InputError(f"{path} cannot be read: {cause}") from error


@dataclass(frozen=True)
class RegionReader:
    """The array of an open file. Indexing with integers and slices reads that region alone."""

    path: Path
    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]  #: of what `read_region` returns
    read_region: Callable[[Region], Array]
    suffix: str  #: as in `Record`
    axes: str | None = None  #: as in `Record`
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def from_array(
        cls,
        path: Path,
        array: Array,
        suffix: str,
        axes: str | None = None,
        metadata: Metadata | None = None,
    ) -> Self:
        """Return a reader of a memory-mapped or already decoded `array`."""

        def read_region(region: Region) -> Array:
            part = np.asanyarray(array[convert_to_slices(region)])
            # A copy releases the mapped file, or the remainder of the array.
            must_copy = isinstance(array, np.memmap) or part.size < array.size
            return np.array(part) if must_copy else part

        return cls(
            path, array.shape, array.dtype, read_region, suffix, axes, metadata or Metadata()
        )

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a region, which is floating if a value calibration is applied."""
        if self.metadata.value_scale is None:
            return self.stored_dtype
        return np.result_type(self.stored_dtype, np.float32)

    def __getitem__(self, index: Index) -> Array:
        return self.read_record(index).array

    def read_record(self, index: Index = ...) -> Record:
        """Read `index`, with the axes, spacing and offset of that region."""
        with report_decoder_errors(self.path):
            entries = _expand_index(index, self.shape)
            ranges = [range(k, k + 1) if isinstance(k, int) else k for k in entries]
            check_size([len(indices) for indices in ranges])
            array = self.read_region(tuple(r if r.step > 0 else r[::-1] for r in ranges))
        if scale := self.metadata.value_scale:
            array = np.asarray(scale.apply(array), self.dtype)
        is_dropped = [isinstance(entry, int) for entry in entries]
        orientation = (
            0 if isinstance(entry, int) else slice(None, None, -1 if entry.step < 0 else 1)
            for entry in entries
        )
        file_axes = tuple(
            replace(axis, start=indices.start, stride=indices.step, is_dropped=dropped)
            if (indices.start, indices.step, dropped) != (axis.start, axis.stride, axis.is_dropped)
            else axis
            for axis, indices, dropped in zip(
                self.metadata.get_array_axes(self.ndim), ranges, is_dropped, strict=True
            )
        )
        axes = self.axes and "".join(
            letter for letter, dropped in zip(self.axes, is_dropped, strict=True) if not dropped
        )
        metadata = replace(self.metadata, file_axes=file_axes)
        return Record(array[(*orientation, ...)], self.suffix, axes, metadata)


def parse_index(text: str) -> Index:
    """Return the index that `text` spells in NumPy's syntax, without the brackets."""
    entries: list[IndexEntry] = []
    for entry in text.split(",") if text.strip() else ():
        try:
            if entry.strip() == "...":
                entries.append(...)
            elif ":" in entry:
                entries.append(slice(*(int(k) if k.strip() else None for k in entry.split(":"))))
            else:
                entries.append(int(entry))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"index [{text}] has the entry {entry!r}; expected an integer or start:stop:step."
            ) from error
    return tuple(entries)


def _expand_index(index: Index, shape: tuple[int, ...]) -> list[int | range]:
    """Return a non-negative integer or a non-empty range for each axis of `shape`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    position = entries.index(...) if ... in entries else len(entries)
    del entries[position : position + 1]
    if len(entries) > len(shape):
        raise InputError(f"the index has {len(entries)} entries, but the shape is {shape}.")
    entries[position:position] = [slice(None)] * (len(shape) - len(entries))
    expanded: list[int | range] = []
    for axis, (entry, size) in enumerate(zip(entries, shape, strict=True)):
        selected: int | range
        try:
            selected = range(size)[entry]  # type: ignore[index]
        except (IndexError, TypeError, ValueError):
            selected = range(0)
        if selected == range(0):
            raise InputError(f"index {entry} selects nothing along axis {axis} of shape {shape}.")
        expanded.append(selected)
    return expanded

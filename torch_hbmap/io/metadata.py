"""What a file states about its array, in a form that survives cropping and resampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: Micrometres per unit, by the unit's name in lower case. Both µ (U+00B5) and μ (U+03BC) occur.
_MICROMETRES = {
    **dict.fromkeys(("å", "angstrom"), 1e-4),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("um", "µm", "μm", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("in", "inch", "inches"), 25400.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    "pm": 1e-6,
}


def convert_length(length: float, unit: str, target_unit: str) -> float | None:
    """Return `length` in `target_unit`, or None if the units differ and either is unknown."""
    if unit == target_unit:
        return length
    source, target = _MICROMETRES.get(unit.lower()), _MICROMETRES.get(target_unit.lower())
    return length * source / target if source and target else None


@dataclass(frozen=True)
class FileAxis:
    """One axis of the array in a file, and the samples that a record takes along it."""

    label: str = ""  #: the axis letter, if the file or the user states it
    file_step: float | None = None  #: the distance between the file's samples, in `unit`
    file_origin: float = 0.0  #: the coordinate of the file's first sample, in `unit`
    unit: str = ""
    start: float = 0  #: the file index of the record's first sample
    stride: float = 1  #: in file indices; negative if reversed, fractional if upsampled
    is_dropped: bool = False  #: whether an integer index removed the axis from the record

    @property
    def step(self) -> float | None:
        """The distance between the record's samples."""
        return self.file_step and abs(self.file_step * self.stride)

    @property
    def origin(self) -> float:
        """The coordinate of the record's first sample."""
        return self.file_origin + self.start * (self.file_step or 0.0)


@dataclass(frozen=True)
class ValueScale:
    """The calibration of stored integers: value = slope · integer + intercept."""

    slope: float
    intercept: float
    dtype: np.dtype[Any]  #: of the stored integers

    def apply(self, stored: Array) -> Array:
        """Return the calibrated values of `stored`, in double precision."""
        return stored * np.float64(self.slope) + self.intercept

    def invert(self, values: Array) -> Array:
        """Return `values` on the scale of the stored integers, without rounding."""
        return (values - np.float64(self.intercept)) / self.slope


@dataclass(frozen=True)
class Metadata:
    """Everything besides the values that is written with a result."""

    name: str = "x"  #: of the array, in formats that hold several
    file_axes: tuple[FileAxis, ...] = ()  #: one for each axis in the file, or none
    #: Whether the steps are distances in the imaged object, and not a print resolution.
    is_calibrated: bool = False
    value_scale: ValueScale | None = None
    icc_profile: bytes | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)  #: under the format's own keys
    #: Attributes that are valid only for values in the file's units.
    value_attributes: Mapping[str, Any] = field(default_factory=dict)
    header: Any = None  #: what only the format's own writer interprets

    def get_array_axes(self, axis_count: int) -> list[FileAxis]:
        """Return the file axis behind each of the record's `axis_count` axes."""
        return [axis for axis in self.file_axes if not axis.is_dropped] or [FileAxis()] * axis_count

    def replace_array_axes(self, array_axes: Sequence[FileAxis]) -> Self:
        """Return a copy in which `array_axes` replace the axes that are not dropped."""
        if not self.file_axes:
            return replace(self, file_axes=tuple(array_axes))
        replacements = iter(array_axes)
        file_axes = (axis if axis.is_dropped else next(replacements) for axis in self.file_axes)
        return replace(self, file_axes=tuple(file_axes))

    def restore_dropped_axes(self, array: Array) -> Array:
        """Return `array` with an axis of length 1 for each dropped axis."""
        dropped = [index for index, axis in enumerate(self.file_axes) if axis.is_dropped]
        return np.expand_dims(array, tuple(dropped))

    def encode_values(self, values: Array) -> Array:
        """Return the array to store: the integers behind `value_scale`, or else `values`."""
        scale = self.value_scale
        return values if scale is None else scale.invert(values).round().astype(scale.dtype)

"""An array in a file's layout with its metadata, and its mapping to `(C, *spatial)`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_hbmap.io.axes import (
    CHANNEL_LETTERS,
    SPATIAL_LETTERS,
    check_axes,
    check_planes_related,
    find_axes,
    infer_axes,
)
from torch_hbmap.io.metadata import Array, FileAxis, Metadata, ValueScale, convert_length
from torch_hbmap.io.quantisation import can_quantise, quantise_values


@dataclass(frozen=True)
class Record:
    """A file's values, and the metadata needed to write a result in the same form."""

    array: Array  #: with any value calibration applied
    suffix: str  #: of the lossless format in which the record is written
    #: A letter for each axis: C, S and T are channels, and the rest spatial. None if not stored.
    axes: str | None = None
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def values(self) -> Tensor:
        """`(C, *spatial)` for an image. An array with `axes=None` keeps its own shape."""
        dtype = np.result_type(self.array.dtype, np.float32).newbyteorder("=")
        # torch has no extended precision.
        dtype = {"g": np.dtype(float), "G": np.dtype(complex)}.get(dtype.char, dtype)
        channel_axes = find_axes(self.axes or "", CHANNEL_LETTERS)
        array = np.moveaxis(self.array, channel_axes, range(len(channel_axes)))
        can_share = array.flags.writeable and min(array.strides, default=0) >= 0
        values = torch.from_numpy(array.astype(dtype, order="C", copy=not can_share))
        if self.axes is None:
            return values
        return values.reshape(-1, *array.shape[len(channel_axes) :])

    @property
    def image(self) -> Tensor:
        """The values as `(C, *spatial)`. Ambiguous axes raise InputError."""
        return self.with_axes(None).values

    @property
    def array_axes(self) -> list[FileAxis]:
        """The sampling along each axis of `array`."""
        return self.metadata.get_array_axes(self.array.ndim)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The step along each spatial axis, in the last one's unit. None if any is unknown."""
        axes = [self.array_axes[index] for index in find_axes(self.axes or "", SPATIAL_LETTERS)]
        lengths = (convert_length(axis.step or 0, axis.unit, axes[-1].unit) for axis in axes)
        steps = tuple(length for length in lengths if length and math.isfinite(length))
        return steps if self.metadata.is_calibrated and 0 < len(steps) == len(axes) else None

    def with_axes(self, axes: str | None) -> Self:
        """Return this record with `axes`, or with None the axes that its file and data imply."""
        array_axes = self.array_axes
        if axes is not None:
            check_axes(axes := axes.upper(), self.array.shape)
        elif self.axes is None and array_axes and all(axis.label for axis in array_axes):
            check_axes(axes := "".join(axis.label for axis in array_axes), self.array.shape)
        else:
            axes = self.axes or infer_axes(self.array)
            for index, axis in enumerate(array_axes):
                if not axis.label:
                    check_planes_related(self.array, axes, index)
        labelled = [replace(axis, label=k) for axis, k in zip(array_axes, axes, strict=True)]
        return replace(self, axes=axes, metadata=self.metadata.replace_array_axes(labelled))

    def encode_result(
        self,
        x: Tensor,
        *,
        sigma: Tensor | float = 0.0,
        in_input_units: bool = False,
        is_ground_truth: bool = False,
        factors: Sequence[float] | None = None,
    ) -> tuple[Self, int]:
        """Return `x` with this record's layout and metadata, and the number of clipped values.

        An integer type is kept only if `x` is in this record's units, and rounding and clipping
        are negligible beside the error that remains in `x`.

        Args:
            x: The result, `(C, *spatial)`.
            sigma: The noise level of the measurement: one value, or one for each channel.
            in_input_units: Whether `x` has this record's units. Otherwise it stays floating.
            is_ground_truth: Whether this record is the truth of a simulation, not a measurement.
            factors: This record's pixel size over that of `x`, for each spatial axis. By default,
                the rounded ratio of their sizes.
        """
        record, array = self.with_axes(None), x.numpy(force=True)
        axes = record.axes or ""
        channel_axes = find_axes(axes, CHANNEL_LETTERS)
        # One result may combine all channels, as in multi-coil MRI.
        channel_shape = [self.array.shape[axis] if len(x) > 1 else 1 for axis in channel_axes]
        spatial_count = len(axes) - len(channel_axes)
        if (
            math.prod(channel_shape) != len(x)
            or x.ndim - 1 != spatial_count
            or (self.suffix in (".png", ".tif", ".tiff") and (x.is_complex() or spatial_count < 2))
            or (self.suffix == ".png" and spatial_count > 2)
        ):
            return type(self)(array.squeeze(0) if len(x) == 1 else array, ".npy"), 0

        metadata = record._fit_metadata(x.shape[1:], in_input_units, factors)
        scale = metadata.value_scale or ValueScale(1.0, 0.0, self.array.dtype)
        clipped_count = 0
        if in_input_units and can_quantise(
            array, record.values.numpy(), sigma, scale, is_ground_truth=is_ground_truth
        ):
            array, clipped_count = quantise_values(array, scale)
            array = scale.apply(array) if metadata.value_scale else array
        else:
            metadata = replace(metadata, value_scale=None)
        array = array.reshape(*channel_shape, *x.shape[1:])
        array = np.moveaxis(array, range(len(channel_axes)), channel_axes)
        fits_png = array.dtype.kind == "u" and len(x) in (1, 3)
        suffix = ".tif" if self.suffix == ".png" and not fits_png else self.suffix
        return replace(record, array=array, suffix=suffix, metadata=metadata), clipped_count

    def _fit_metadata(
        self, spatial_shape: tuple[int, ...], in_input_units: bool, factors: Sequence[float] | None
    ) -> Metadata:
        """Return the part of the metadata that is valid for a result of `spatial_shape`."""
        metadata, array_axes = self.metadata, self.array_axes
        if not in_input_units:
            metadata = replace(metadata, value_attributes={})
        spatial_axes = find_axes(self.axes or "", SPATIAL_LETTERS)
        for position, (index, size) in enumerate(zip(spatial_axes, spatial_shape, strict=True)):
            if size == self.array.shape[index]:
                continue
            if not in_input_units:  # another domain, such as an image from a sinogram
                return Metadata(metadata.name)
            # Super-resolution: each input sample is the centre of `factor` samples of the result.
            axis, ratio = array_axes[index], size / self.array.shape[index]
            factor = factors[position] if factors else max(round(ratio), 1)
            stride = axis.stride / factor
            start = axis.start - stride * (factor - 1) / 2
            array_axes[index] = replace(axis, start=start, stride=stride)
        return metadata.replace_array_axes(array_axes)

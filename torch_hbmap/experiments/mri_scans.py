"""The slices, frames and echoes of an MRI file, as separate scans."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.io.axes import CHANNEL_LETTERS, SPATIAL_LETTERS, find_axes
from torch_hbmap.io.formats.ismrmrd import ScanHeader
from torch_hbmap.io.metadata import Array, Metadata
from torch_hbmap.operators import NonCartesianMRI, Operator


@dataclass(frozen=True, eq=False)
class ScanSeries:
    """An input as k-space. Its T axes index images, and its other channel axes index coils."""

    record: io.Record  #: with its axes set
    values: Tensor  #: `record.image`, on the device
    separate_channels: bool  #: whether each channel is an image, if there is no T axis

    @cached_property
    def series_axes(self) -> list[int]:
        """The axes of the record that index images."""
        axes = self.record.axes or ""
        return find_axes(
            axes, CHANNEL_LETTERS if self.separate_channels and "T" not in axes else "T"
        )

    @cached_property
    def shape(self) -> list[int]:
        """The sizes of `series_axes`."""
        return [self.record.array.shape[axis] for axis in self.series_axes]

    @cached_property
    def kspace(self) -> Tensor:
        """`(images, coils, *samples)`."""
        channel_axes = find_axes(self.record.axes or "", CHANNEL_LETTERS)
        sizes = [self.record.array.shape[axis] for axis in channel_axes]
        sources = tuple(map(channel_axes.index, self.series_axes))
        values = self.values.reshape(*sizes, *self.values.shape[1:])
        values = values.movedim(sources, tuple(range(len(sources))))
        return values.reshape(math.prod(self.shape), -1, *self.values.shape[1:])

    @property
    def header(self) -> ScanHeader | None:
        """What an ISMRMRD file states besides its k-space."""
        header = self.record.metadata.header
        return header if isinstance(header, ScanHeader) else None

    def create_image_record(self, operator: Operator) -> io.Record:
        """Return a record with the layout of the result: one channel for each image."""
        record, axes = self.record, self.record.axes or ""
        sizes = [
            1 if letter in CHANNEL_LETTERS and axis not in self.series_axes else size
            for axis, (letter, size) in enumerate(zip(axes, record.array.shape, strict=True))
        ]
        array = record.array[*map(slice, sizes)]
        if not isinstance(operator, NonCartesianMRI):
            return replace(record, array=array)
        letters = SPATIAL_LETTERS[-len(operator.shape) :]
        if record.suffix == ".cfl":  # each axis has a fixed position
            others = record.metadata.restore_dropped_axes(array).shape[3:]
            sizes = [*operator.shape, *[1] * (3 - len(letters)), *others]
            letters = letters.ljust(len(sizes), "C")
        else:
            sizes = [sizes[axis] for axis in find_axes(axes, CHANNEL_LETTERS)] + [*operator.shape]
            letters = letters.rjust(len(sizes), "C")
        array = np.broadcast_to(array.dtype.type(0), sizes)
        return io.Record(array, record.suffix, None, Metadata(record.metadata.name)).with_axes(
            letters
        )


@dataclass(frozen=True, eq=False)
class Scan:
    """The k-space of one image of a series, and what its file states about it."""

    series: ScanSeries
    index: int

    @cached_property
    def samples(self) -> Tensor:
        """`(1, coils, *samples)`."""
        samples, trajectory = self.series.kspace[self.index, None], self._padded_trajectory
        return samples if trajectory is None else samples[:, :, _find_readouts(trajectory)]

    @property
    def trajectory(self) -> Tensor | None:
        """The trajectory that the file stores, `(*samples, ndim)`."""
        trajectory = self._padded_trajectory
        return None if trajectory is None else trajectory[_find_readouts(trajectory)]

    @property
    def calibration(self) -> Tensor:
        """The k-space from which coil maps are estimated, shaped like `samples`."""
        header = self.series.header
        if header is None or header.calibration is None:
            return self.samples
        return self._select_region(header.calibration).reshape(self.samples.shape)

    @property
    def noise_covariance(self) -> Tensor | None:
        """The covariance of the coils in the file's noise scan."""
        header = self.series.header
        if header is None or header.noise is None or self.samples.shape[1] == 1:
            return None
        coil_axis = self.series.record.metadata.file_axes[header.dimension_labels.index("coil")]
        coils = int(coil_axis.start) + int(coil_axis.stride) * np.arange(self.samples.shape[1])
        noise = torch.from_numpy(header.noise[coils]).to(self.samples)
        return noise @ noise.mH / noise.shape[1]

    def select_setting(self, name: str, values: Tensor) -> Tensor:
        """Return this image's row of `values`, which has one for each image or along one axis."""
        shape = self.series.shape
        if len(values) == math.prod(shape):
            return values[self.index]
        if len(values) == 1:
            return values[0]
        if shape.count(len(values)) != 1:
            raise InputError(
                f"{name} has {len(values)} sets, but the input has "
                f"{'×'.join(map(str, shape or [1]))} images. Expected one set, one for each image, "
                f"or one along one of those axes."
            )
        return values[np.unravel_index(self.index, shape)[shape.index(len(values))]]

    @cached_property
    def _padded_trajectory(self) -> Tensor | None:
        header = self.series.header
        if header is None or header.trajectory is None:
            return None
        return self._select_region(header.trajectory).reshape(*self.series.kspace.shape[2:], -1)

    def _select_region(self, array: Array) -> Tensor:
        """Return this image's part of an array that broadcasts against the file's k-space."""
        series, record_axis, index = self.series, -1, []
        positions = dict(
            zip(series.series_axes, np.unravel_index(self.index, series.shape), strict=True)
        )
        for axis, size in zip(series.record.metadata.file_axes, array.shape, strict=False):
            record_axis += not axis.is_dropped
            steps = np.arange(1 if axis.is_dropped else series.record.array.shape[record_axis])
            if not axis.is_dropped and record_axis in positions:
                steps = steps[positions[record_axis], None]
            index.append([0] if size == 1 else int(axis.start) + int(axis.stride) * steps)
        return torch.from_numpy(array[np.ix_(*index)]).to(series.values.device)


def _find_readouts(trajectory: Tensor) -> Tensor:
    """Return the mask of the readouts that are not padding."""
    return ~trajectory.flatten(1).isnan().any(1)

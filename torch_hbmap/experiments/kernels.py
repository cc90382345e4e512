"""The kernel of `Blur` in a command: read from a file and fitted to the input, or estimated."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.core.errors import InputError
from torch_hbmap.io.axes import CHANNEL_LETTERS, SPATIAL_LETTERS, find_axes
from torch_hbmap.io.metadata import convert_length
from torch_hbmap.optics import estimate_kernel, prepare_psf

#: The value of a kernel setting that requests an estimate, with an optional size.
AUTO_KERNEL_PATTERN = re.compile(r"auto(?::(\d+))?")


@dataclass(frozen=True, eq=False)
class InputImage:
    """The input of one job."""

    record: io.Record
    data: Tensor  #: `(1, C, *spatial)`, or `(C, 1, *spatial)` if the channels are separate
    is_truth: bool

    def arrange_channels(self, name: str, kernels: Tensor) -> Tensor:
        """Repeat `kernels`, `(C or 1, *spatial)`, over time points and in the layout of `data`."""
        if len(kernels) == 1:
            return kernels[0]
        axes, sizes = self.record.axes or "", self.record.array.shape
        channel_axes = find_axes(axes, CHANNEL_LETTERS)
        shape = torch.Size(1 if axes[axis] == "T" else sizes[axis] for axis in channel_axes)
        if len(kernels) != shape.numel():
            raise InputError(
                f"{name} has {len(kernels)} channels, but the input has {shape.numel()}. Expected "
                f"one for all channels, or one for each."
            )
        indices = torch.arange(len(kernels)).view(shape).expand([sizes[a] for a in channel_axes])
        return kernels[indices.reshape(self.data.shape[:2])]


def get_voxel_size(record: io.Record) -> list[float] | None:
    """Return the spacing of `record` in micrometres, or None if its file does not state it."""
    if record.spacing is None:
        return None
    unit = record.array_axes[find_axes(record.axes or "", SPATIAL_LETTERS)[-1]].unit
    scale = convert_length(1.0, unit, "um")
    return None if scale is None else [scale * step for step in record.spacing]


def load_kernel(source: str, kernel: Tensor, image: InputImage) -> Tensor:
    """Return the kernel for `image`, given the setting `source` and the values that it names.

    A kernel with three spatial axes, or with a voxel size, is a microscope's measured PSF.
    """
    if match := AUTO_KERNEL_PATTERN.fullmatch(source):
        if image.is_truth:
            raise InputError(f"kernel={source} needs a blurred input, but the input is the truth.")
        return estimate_kernel(image.data, int(match[1]) if match[1] else None)
    record, shape = io.load_record(source), image.data.shape[2:]
    axis_count = record.values.ndim - 1 if record.axes else len(shape)
    if axis_count != len(shape) or kernel.ndim not in (axis_count, axis_count + 1):
        return kernel  # `Blur` accepts or refuses it as it is
    kernels, voxel_size = kernel.reshape(-1, *kernel.shape[-axis_count:]), get_voxel_size(record)
    if axis_count == 3 or (axis_count == 2 and voxel_size):
        kernels = prepare_psf(kernels[None], voxel_size, get_voxel_size(image.record), shape)[0]
    return image.arrange_channels("kernel", kernels)

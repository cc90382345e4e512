"""How `hbmap run` maps a raw mosaic or a low-resolution input to its result."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from torch_hbmap import io
from torch_hbmap.io.metadata import FileAxis
from torch_hbmap.operators import Demosaic, Downsample, Operator


def is_raw_mosaic(record: io.Record, operator: Operator) -> bool:
    """Return whether `operator` demosaics, and `record` is an image with one channel."""
    is_grey = record.axes == "YX" or (record.axes == "YXS" and record.array.shape[-1] == 1)
    return is_grey and any(isinstance(part, Demosaic) for part in operator.modules())


def expand_mosaic(record: io.Record) -> io.Record:
    """Return the RGB record that has the mosaic in each channel."""
    file_axes = record.metadata.file_axes + ((FileAxis("S"),) if record.axes == "YX" else ())
    metadata = replace(record.metadata, file_axes=file_axes, icc_profile=None)
    return replace(record, array=np.dstack([record.array] * 3), axes="YXS", metadata=metadata)


def compute_upsampling_factors(operator: Operator, x: Tensor) -> list[float] | None:
    """Return the pixel size of y over that of `x` along each axis, or None without `Downsample`."""
    parts = (part for part in operator.modules() if isinstance(part, Downsample))
    factors = zip(*(part.get_factors(x.ndim - 2) for part in parts), strict=True)
    return [float(math.prod(axis_factors)) for axis_factors in factors] or None

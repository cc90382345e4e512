"""Circular scans with a flat detector, and the rays that they measure.

The object rotates about pixel `size // 2` of each axis. At the angle β, the source lies in the
direction (cos β, sin β) of (row, column), and detector columns ascend along (−sin β, cos β).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Rays(NamedTuple):
    """Rays that advance by one row, or by one column, in each step."""

    #: `(angles, columns, 2, 2)`: the row and column at step 0, and their increments. For a cone, a
    #: third coordinate is the distance from the source, relative to that of the rotation axis.
    paths: Tensor
    #: For a cone, the z offset of each detector row where that relative distance is 1.
    heights: Tensor | None
    step_lengths: Tensor  #: shaped like one measurement


class Geometry(NamedTuple):
    """A scan, with lengths in image pixels. An infinite `source_distance` gives parallel rays."""

    shape: tuple[int, ...]  #: of x: `(height, width)`, or for a cone `(depth, height, width)`
    degrees: tuple[float, ...] | Tensor
    detector_shape: tuple[int, ...]  #: `(columns,)`, or for a cone `(rows, columns)`
    center: float | Tensor  #: the detector column of the rotation axis
    source_distance: float = math.inf
    detector_distance: float = 0.0
    detector_spacing: float = 1.0
    center_row: float = 0.0  #: for a cone, the detector row in the plane of the source

    @property
    def is_parallel(self) -> bool:
        return math.isinf(self.source_distance)

    @property
    def axis_spacing(self) -> float:
        """The distance between adjacent rays at the rotation axis."""
        return self.detector_spacing / (1 + self.detector_distance / self.source_distance)

    def compute_radians(self, like: Tensor) -> Tensor:
        """Return the view angles, with the real dtype and the device of `like`."""
        return _convert_like(self.degrees, like).flatten().remainder(360).deg2rad()

    def compute_column_offsets(self, like: Tensor) -> Tensor:
        """Return the position of each column on a virtual detector through the rotation axis."""
        center = _convert_like(self.center, like).reshape(())
        columns = torch.arange(self.detector_shape[-1], dtype=center.dtype, device=like.device)
        return (columns - center) * self.axis_spacing

    def compute_row_offsets(self, like: Tensor) -> Tensor:
        """Return the position of each row of a cone on that virtual detector."""
        rows = torch.arange(self.detector_shape[0], dtype=like.dtype.to_real(), device=like.device)
        return (rows - self.center_row) * self.axis_spacing

    def compute_rays(self, like: Tensor) -> Rays:
        """Return the rays, which are differentiable with respect to `degrees` and `center`."""
        view_angles, offsets = (
            self.compute_radians(like)[:, None],
            self.compute_column_offsets(like),
        )
        fan_angles = (offsets / self.source_distance).atan()
        ray_angles = view_angles if self.is_parallel else view_angles - fan_angles
        cos, sin, axis_distances = ray_angles.cos(), ray_angles.sin(), offsets * fan_angles.cos()
        # A ray is the line column·cos − row·sin = axis_distance, about the rotation axis.
        is_row_major = cos.abs() >= sin.abs()
        major = cos.where(is_row_major, sin)
        slopes = sin.where(is_row_major, cos) / major
        axis_row, axis_column = (size // 2 for size in self.shape[-2:])
        first_columns = axis_column - axis_row * slopes + axis_distances / major
        first_rows = axis_row - axis_column * slopes - axis_distances / major
        rows = first_rows.where(~is_row_major, 0), slopes.where(~is_row_major, 1)
        columns = first_columns.where(is_row_major, 0), slopes.where(is_row_major, 1)
        coordinates, step_lengths = [rows, columns], major.abs().reciprocal()
        heights = None
        if len(self.shape) == 3:
            cos, sin = (f(view_angles) / self.source_distance for f in (torch.cos, torch.sin))
            first_scales = 1 - (rows[0] - axis_row) * cos - (columns[0] - axis_column) * sin
            scale_increments = -(rows[1] * cos + columns[1] * sin)
            coordinates.append((first_scales, scale_increments))
            heights = self.compute_row_offsets(like)
            step_lengths = step_lengths[:, None].hypot(scale_increments[:, None] * heights[:, None])
        else:
            step_lengths = step_lengths.expand_as(first_rows)
        components = [pair[order].expand_as(first_rows) for order in (0, 1) for pair in coordinates]
        return Rays(torch.stack(components, -1).unflatten(-1, (2, -1)), heights, step_lengths)


def _convert_like(values: tuple[float, ...] | float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype.to_real(), device=like.device)

"""Fan-beam and cone-beam tomography with a flat detector."""

import math
from collections.abc import Sequence

from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_count, check_positive
from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.tomography import Tomography


class FanBeam(Tomography):
    """Line integrals from a point source to a flat detector: y is `(B, C, angles, detector_count)`.

    Lengths are in image pixels. At 0° the source is below the last row of the image, and the
    operator tends to `Radon` as the source recedes. A volume is projected slice by slice.

    Args:
        size: The width of the square image.
        angles: In degrees. An `nn.Parameter` is trained with the model.
        source_distance: From the rotation axis. The source must be outside the image.
        detector_distance: From the rotation axis.
        detector_count: The number of detector pixels. By default they cover the circle that is
            inscribed in the image.
        detector_spacing: The distance between detector pixels.
        center: The detector pixel onto which the rotation axis projects; by default
            `detector_count // 2`. It may also be an `nn.Parameter`.
    """

    def __init__(
        self,
        size: int,
        angles: Sequence[float] | Tensor,
        source_distance: float,
        detector_distance: float,
        detector_count: int | None = None,
        detector_spacing: float = 1.0,
        center: float | None = None,
    ) -> None:
        size = check_count("size", size)
        geometry = _create_geometry(
            (size, size), source_distance, detector_distance, detector_spacing
        )
        if detector_count is None:
            width = size / math.sqrt(1 - (size / 2 / source_distance) ** 2) / geometry.axis_spacing
            # With the parity of `size`, the count tends to `size` as the source recedes.
            detector_count = max(size + 2 * math.floor((width - size) / 2), 1)
        detector_count = check_count("detector_count", detector_count)
        super().__init__(geometry._replace(detector_shape=(detector_count,)), angles, center)
        self.size, self.detector_count = size, detector_count


class ConeBeam(Tomography):
    """Line integrals of a volume from a point source: y is `(B, C, angles, rows, columns)`.

    The source circles the first axis of the volume in the plane of slice `depth // 2`, where the
    geometry is that of `FanBeam`. Detector rows ascend with the slices. Lengths are in voxels.

    Args:
        shape: `(depth, height, width)` of the volume.
        angles: In degrees. An `nn.Parameter` is trained with the model.
        source_distance: From the rotation axis. The source must be outside the volume.
        detector_distance: From the rotation axis.
        detector_shape: `(rows, columns)` of the flat detector.
        detector_spacing: The distance between detector pixels, along rows and columns.
        center: The detector column onto which the rotation axis projects; by default
            `columns // 2`. It may also be an `nn.Parameter`.
        center_row: The detector row in the plane of the source; by default `rows // 2`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        angles: Sequence[float] | Tensor,
        source_distance: float,
        detector_distance: float,
        detector_shape: Sequence[int],
        detector_spacing: float = 1.0,
        center: float | None = None,
        center_row: float | None = None,
    ) -> None:
        shape = _check_sizes("shape", shape, ("depth", "height", "width"))
        detector_shape = _check_sizes("detector_shape", detector_shape, ("rows", "columns"))
        center_row = float(detector_shape[0] // 2 if center_row is None else center_row)
        if not math.isfinite(center_row):
            raise InputError(f"center_row must be finite, not {center_row}.")
        geometry = _create_geometry(shape, source_distance, detector_distance, detector_spacing)
        geometry = geometry._replace(detector_shape=detector_shape, center_row=center_row)
        super().__init__(geometry, angles, center)
        self.shape, self.detector_shape = shape, detector_shape


def _check_sizes(name: str, sizes: Sequence[int], axis_names: Sequence[str]) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence) or len(sizes) != len(axis_names):
        raise InputError(f"{name} must be ({', '.join(axis_names)}), not {sizes!r}.")
    return tuple(check_count(f"{name}[{index}]", size) for index, size in enumerate(sizes))


def _create_geometry(
    shape: tuple[int, ...], source_distance: float, detector_distance: float, spacing: float
) -> Geometry:
    """Validate the lengths, and return a geometry that has no views and no detector yet."""
    check_positive("source_distance", source_distance)
    check_positive("detector_distance", detector_distance, zero=True)
    check_positive("detector_spacing", spacing)
    if source_distance <= (radius := math.hypot(*shape[-2:]) / 2):
        raise InputError(
            f"source_distance={source_distance} is inside the image of shape {shape}; expected "
            f"more than {radius:.4g}. Lengths are in image pixels."
        )
    return Geometry(shape, (), (), 0.0, *map(float, (source_distance, detector_distance, spacing)))

"""Parallel-beam tomography."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.validation import check_count, check_values
from torch_hbmap.operators.ct import calibration
from torch_hbmap.operators.ct.angles import check_angles
from torch_hbmap.operators.ct.columns import find_valid_pixels, interpolate_columns
from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.preprocessing import compute_line_integrals
from torch_hbmap.operators.ct.tomography import Tomography


class Radon(Tomography):
    """Line integrals of a square image, with unit pixels: y is `(B, C, angles, detector_count)`.

    A volume `(B, C, slices, size, size)` gives `(B, C, angles, slices, detector_count)`. The
    orientation is that of `skimage.transform.radon`, whose output is the transpose. The object
    rotates about pixel `size // 2`. Rays are interpolated as by Joseph (1982).

    Args:
        size: The width of the image.
        angles: In degrees. An `nn.Parameter` is trained with the model.
        center: The detector pixel onto which the rotation axis projects; by default
            `detector_count // 2`, unless the measurement of a solve contradicts that. It may also
            be an `nn.Parameter`.
        detector_count: The number of detector pixels; by default `size`.
    """

    def __init__(
        self,
        size: int,
        angles: Sequence[float] | Tensor,
        center: float | None = None,
        detector_count: int | None = None,
    ) -> None:
        size = check_count("size", size)
        count = size if detector_count is None else check_count("detector_count", detector_count)
        super().__init__(Geometry((size, size), (), (count,), 0.0), angles, center)
        self.size = size

    @staticmethod
    def find_center(sinogram: Tensor, angles: Sequence[float] | Tensor) -> float:
        """Return the detector pixel onto which the rotation axis projects.

        Args:
            sinogram: Line integrals: `(angles, detectors)`, `(angles, rows, detectors)`, or a batch
                y. All slices share the axis.
            angles: In degrees.
        """
        y, degrees = torch.as_tensor(sinogram), check_angles(angles)
        check_values("sinogram", y)
        y = y[None, None] if y.ndim < 4 else y
        if y.is_complex() or y.ndim not in (4, 5) or y.shape[2] != len(degrees):
            raise InputError(
                f"sinogram has shape {tuple(sinogram.shape)} and dtype {y.dtype}, but must be real "
                f"and (angles, detectors) or (angles, rows, detectors), with {len(degrees)} angles."
            )
        geometry = Radon(y.shape[-1], degrees).geometry
        return calibration.find_center(interpolate_columns(y, find_valid_pixels(y, None)), geometry)

    @staticmethod
    def sinogram(counts: Tensor, flat: Tensor, dark: Tensor | float = 0.0) -> Tensor:
        """Line integrals −log((counts − dark)/(flat − dark)), shaped like `counts`.

        A ray at the dark level counts as one, and dead detector pixels are interpolated.

        Args:
            counts: Raw projections: `(angles, detectors)` or `(angles, rows, detectors)`.
            flat: The open beam. With as many axes as `counts`, its frames are averaged.
            dark: The signal with no beam, likewise.
        """
        return compute_line_integrals(counts, flat, dark)[0]

"""What the operators of all scan geometries share."""

import math
import warnings
from functools import lru_cache
from typing import Literal, Self

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.validation import check_image
from torch_hbmap.operators.algebra import Diagonal, Operator
from torch_hbmap.operators.ct.angles import Angles, check_angles, convert_to_cpu_double
from torch_hbmap.operators.ct.calibration import correct_center, find_center
from torch_hbmap.operators.ct.columns import interpolate_columns
from torch_hbmap.operators.ct.filtered_back_projection import compute_filtered_back_projection
from torch_hbmap.operators.ct.geometry import Geometry
from torch_hbmap.operators.ct.projection import Projector
from torch_hbmap.operators.fourier import create_fourier_gram
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.norm import scale_gram_bound
from torch_hbmap.operators.snapshot import snapshot_module


class Tomography(Operator):
    """Line integrals over a circular scan. `angles` and `center` replace those of `geometry`."""

    angles: list[float] | Tensor
    center: float | Tensor
    #: Whether `center` is kept, kept unless a measurement contradicts it, or taken from that.
    center_source: Literal["given", "default", "data"]
    #: After `calibrate_scan`, the usable detector pixels of each sample, or None if all are usable.
    mask: Tensor | None
    #: After `calibrate_scan`, the pixels that were added on each side of the image.
    margin = 0

    def __init__(self, geometry: Geometry, angles: Angles, center: float | Tensor | None) -> None:
        super().__init__()
        self._geometry, column_count = geometry, geometry.detector_shape[-1]
        degrees = check_angles(angles)
        self.angle_count = len(degrees)
        self.center_source = "default" if center is None else "given"
        self.register_buffer("mask", None, persistent=False)
        axis_column = float(convert_to_cpu_double(column_count // 2 if center is None else center))
        if not 0 <= axis_column <= column_count - 1:
            raise InputError(
                f"center is a detector pixel, from 0 to {column_count - 1}, not {center}."
            )
        self._store_setting("angles", angles, degrees.tolist())
        self._store_setting("center", center, axis_column)

    @property
    def geometry(self) -> Geometry:
        """The scan, with the current `angles` and `center`."""
        degrees = self.angles if isinstance(self.angles, Tensor) else tuple(self.angles)
        return self._geometry._replace(degrees=degrees, center=self.center)

    def forward(self, x: Tensor) -> Tensor:
        check_image(
            "x", x, type(self).__name__, (*self._get_slice_axis(x, 2), *self._geometry.shape)
        )
        return self.prepare(x)(x)

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        return self.prepare(y).adjoint(y)

    def prepare(self, like: Tensor) -> Operator:
        projector = Projector(self.geometry.compute_rays(like), self._geometry.shape)
        if self.mask is None:
            return projector
        return Diagonal(self.mask.to(like.dtype.to_real())) @ projector

    def first_guess(self, y: Tensor) -> Tensor:
        """Filtered back-projection, or FDK for divergent rays, for any spacing of the angles."""
        self.check_measurement(y)
        y = y if self.mask is None else interpolate_columns(y, self.mask)
        return compute_filtered_back_projection(y, self.geometry, is_truncated=self.margin > 0)

    def gram_bound(self, like: Tensor) -> Gram:
        geometry, dtype = self.get_constant_geometry(), like.dtype.to_real()
        scale = _estimate_gram_scale(geometry, dtype, like.device)
        spectrum = scale * _compute_gram_template(geometry, dtype, like.device)
        return create_fourier_gram(spectrum.expand(like.shape[2:]), like)

    def check_measurement(self, y: Tensor) -> None:
        shape = self.angle_count, *self._get_slice_axis(y, 3), *self._geometry.detector_shape
        check_image("y", y, type(self).__name__, shape)

    def select_samples(self, indices: Tensor) -> Operator:
        if self.mask is None or not self.varies_by_sample:
            return self
        selected = snapshot_module(self)
        selected.mask = self.mask.index_select(0, indices)
        return selected

    def adapt_to_measurement(self, y: Tensor) -> Self:
        """Return a copy with the axis of `y`, if `center` was omitted and `y` contradicts it."""
        self.check_measurement(y)
        if self.center_source == "given" or not (y.is_floating_point() and y.isfinite().all()):
            return self
        locate_axis = find_center if self.center_source == "data" else correct_center
        if (center := locate_axis(y, self.get_constant_geometry())) == self.center:
            return self
        if self.center_source == "default":
            warnings.warn(
                f"The data place the rotation axis at center={center:.2f}, which replaces the "
                f"default of {self.center:g}. Set center to override it.",
                stacklevel=2,
            )
        return self.replace(center, self.mask, 0)

    def replace(self, center: float, mask: Tensor | None, extra_margin: int) -> Self:
        """Return a copy with this mask, a wider image, and this axis unless one was given."""
        other = snapshot_module(self)
        if self.center_source != "given":
            other.center, other.center_source = center, "given"
        other.mask = None if mask is None or mask.all() else mask
        other.varies_by_sample = other.mask is not None and len(other.mask) > 1
        *depth, height, width = self._geometry.shape
        shape = *depth, height + 2 * extra_margin, width + 2 * extra_margin
        other._geometry = self._geometry._replace(shape=shape)
        other.margin += extra_margin
        return other

    def crop(self, x: Tensor) -> Tensor:
        """Return `x` without the `margin` that `calibrate_scan` added."""
        interior = slice(self.margin, -self.margin or None)
        return x[..., interior, interior]

    def get_constant_geometry(self) -> Geometry:
        """Return the scan with plain numbers for its parameters."""
        angles, center = self.angles, self.center
        return self._geometry._replace(
            degrees=tuple(angles.flatten().tolist() if isinstance(angles, Tensor) else angles),
            center=center.item() if isinstance(center, Tensor) else center,
        )

    def extra_repr(self) -> str:
        geometry = self.get_constant_geometry()
        return (
            f"shape={geometry.shape}, angles={self.angle_count}, "
            f"detector_shape={geometry.detector_shape}, center={geometry.center}"
        )

    def _get_slice_axis(self, values: Tensor, axis: int) -> tuple[int, ...]:
        """Return the size of `axis` if a planar scan is applied to each slice of a volume."""
        return (values.shape[axis],) if values.ndim == 5 and len(self._geometry.shape) == 2 else ()

    def _store_setting(self, name: str, value: object, constant: list[float] | float) -> None:
        """Store `value` if it is trainable, and `constant` otherwise."""
        if isinstance(value, Tensor) and (isinstance(value, nn.Parameter) or value.requires_grad):
            register_tensor(self, name, value)
        else:
            setattr(self, name, constant)


def _compute_gram_template(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Tensor:
    """AᴴA decays as 1/|f| up to the frequency at which adjacent views no longer overlap."""
    rows, columns = (torch.fft.fftfreq(n, dtype=dtype, device=device) for n in geometry.shape[-2:])
    size = max(geometry.shape[-2:])
    radius: Tensor = rows[:, None].hypot(columns).clamp_min(1 / (math.pi * size))
    return (len(geometry.degrees) / (math.pi * radius)).clamp_min(size / 2).expand(geometry.shape)


@lru_cache(maxsize=16)
@torch.no_grad()
def _estimate_gram_scale(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> float:
    """Return the multiple of the template that bounds AᴴA. Solves of one scan share it."""
    like = torch.zeros(1, 1, *geometry.shape, dtype=dtype, device=device)
    template = create_fourier_gram(_compute_gram_template(geometry, dtype, device), like)
    bound = scale_gram_bound(template, Projector(geometry.compute_rays(like), geometry.shape), like)
    return float(bound.eigenvalues.max() / template.eigenvalues.max())

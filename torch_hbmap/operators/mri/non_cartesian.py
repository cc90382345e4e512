"""Magnetic resonance imaging along any k-space trajectory."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.modules import register_tensor
from torch_hbmap.core.tensors import get_spatial_axes, safe_divide
from torch_hbmap.core.validation import check_shape, check_values
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.mri.calibration import grid_calibration
from torch_hbmap.operators.mri.coils import CoilOperator, check_kspace_batch, estimate_batch_maps
from torch_hbmap.operators.mri.nufft import Nufft
from torch_hbmap.operators.mri.preconditioner import create_density_bound
from torch_hbmap.operators.mri.toeplitz import ToeplitzNormal, compute_density_weights, compute_psf

# A trajectory of this many samples within ±π, for an image of this width, is in other units.
_MIN_CHECKED_SAMPLE_COUNT, _MIN_CHECKED_SIZE = 100, 16
# The initial x is damped where the coils' total power is below this fraction of its peak.
_POWER_DAMPING = 0.01


class NonCartesianMRI(CoilOperator):
    """y = F(maps·x), where F evaluates the transform of `MRI` at any frequencies.

    x is complex, `(B, 1, *shape)`, and y is `(B, coils, *samples)`, without density compensation.
    Without maps, each channel is measured identically. The relative error of F is below 10⁻⁴.

    Args:
        trajectory: `(*samples, ndim)`, in cycles per field of view, so within ±size/2. Coordinate
            i belongs to axis i of `shape`. An `nn.Parameter` is trained with the model.
        shape: The spatial shape of x.
        maps: The coils' sensitivities, as for `MRI`.
        noise_covariance: That of the coils, as for `MRI`.
    """

    trajectory: Tensor
    nufft: Nufft | None

    def __init__(
        self,
        trajectory: Tensor,
        shape: Sequence[int],
        maps: Tensor | None = None,
        noise_covariance: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._register_coils(check_shape(shape), maps, noise_covariance)
        _check_trajectory(trajectory, self.shape)
        register_tensor(self, "trajectory", trajectory)
        self._update_nufft()

    @classmethod
    def from_kspace(
        cls,
        kspace: Tensor,
        trajectory: Tensor,
        shape: Sequence[int],
        noise_covariance: Tensor | None = None,
    ) -> Self:
        """Return the operator of `kspace`, shaped like y, with maps for each scan.

        The centre of k-space is gridded, and ESPIRiT derives the maps from it. One coil needs none.
        """
        maps = estimate_trajectory_maps(kspace, trajectory, shape, noise_covariance)
        return cls(trajectory.to(kspace.device), shape, maps, noise_covariance)

    def forward(self, x: Tensor) -> Tensor:
        self._check_image(x)
        return self._create_encoding(x)(x.to(x.dtype.to_complex()))

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        return self._create_encoding(y).adjoint(y)

    def prepare(self, like: Tensor) -> Operator:
        encoding = self._create_encoding(like)
        # The gradient of a trajectory needs the interpolation, which the Toeplitz form avoids.
        if encoding.nufft.frequencies.requires_grad:
            return encoding
        return _ToeplitzEncoding(encoding.nufft, encoding.maps, encoding.sample_shape, like)

    def first_guess(self, y: Tensor) -> Tensor:
        """The density-compensated adjoint, divided by the coils' total power."""
        encoding = self._create_encoding(y)
        with torch.no_grad():
            weights = compute_density_weights(encoding.nufft, y).view(y.shape[2:])
        x = encoding.adjoint(weights * y)
        if encoding.maps is None:
            return x
        power = encoding.maps.detach().abs().square().sum(1, keepdim=True)
        damping = _POWER_DAMPING * power.amax(get_spatial_axes(power), keepdim=True)
        return x * safe_divide(power, power.square() + damping.square())

    def gram_bound(self, like: Tensor) -> Gram:
        encoding = self._create_encoding(like)
        return create_density_bound(encoding.nufft, encoding.maps, like)

    def support(self, like: Tensor) -> None:
        return None

    def check_measurement(self, y: Tensor) -> None:
        self._check_kspace(y, self.trajectory.shape[:-1])

    def extra_repr(self) -> str:
        return f"samples={tuple(self.trajectory.shape[:-1])}, shape={self.shape}"

    def _compute_radii(self) -> Tensor:
        return _compute_trajectory_radii(self.trajectory, self.shape)

    def _create_encoding(self, like: Tensor) -> "_Encoding":
        nufft, maps = self.nufft, self.maps
        if nufft is None or self.trajectory.requires_grad:
            nufft = Nufft(self.trajectory.flatten(0, -2), self.shape)
        if maps is not None:
            maps = maps.to(like.dtype.to_complex())
            maps = maps if maps.ndim == len(self.shape) + 2 else maps[None]
        return _Encoding(nufft, maps, self.trajectory.shape[:-1])

    def _update_nufft(self) -> None:
        """Precompute the interpolation of a constant trajectory."""
        frequencies, is_trainable = self.trajectory.flatten(0, -2), self.trajectory.requires_grad
        is_trainable |= isinstance(self.trajectory, nn.Parameter)
        self.nufft = None if is_trainable else Nufft(frequencies, self.shape)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._update_nufft()


class _Encoding(Operator):
    """The map of `NonCartesianMRI`, without validation."""

    def __init__(self, nufft: Nufft, maps: Tensor | None, sample_shape: torch.Size) -> None:
        super().__init__()
        self.nufft, self.maps, self.sample_shape = nufft, maps, sample_shape

    def forward(self, x: Tensor) -> Tensor:
        y = self.nufft(x if self.maps is None else self.maps * x)
        return y.view(*y.shape[:2], *self.sample_shape)

    def adjoint(self, y: Tensor) -> Tensor:
        images = self.nufft.adjoint(y.flatten(2))
        return images if self.maps is None else (self.maps.conj() * images).sum(1, keepdim=True)


class _ToeplitzEncoding(_Encoding):
    """The same, with a normal operator whose cost does not depend on the number of samples."""

    has_fast_normal = True

    def __init__(
        self, nufft: Nufft, maps: Tensor | None, sample_shape: torch.Size, like: Tensor
    ) -> None:
        super().__init__(nufft, maps, sample_shape)
        self.normal = ToeplitzNormal(
            compute_psf(nufft, like.real.new_ones(sample_shape.numel())), maps
        )

    def apply_normal(self, x: Tensor) -> Tensor:
        return self.normal(x)


def estimate_trajectory_maps(
    kspace: Tensor, trajectory: Tensor, shape: Sequence[int], noise_covariance: Tensor | None
) -> Tensor | None:
    """Return the maps of `NonCartesianMRI.from_kspace`."""
    _check_trajectory(trajectory, shape := check_shape(shape))
    check_kspace_batch(kspace, "NonCartesianMRI.from_kspace", trajectory.shape[:-1])
    trajectory = trajectory.detach().to(kspace.device)
    return estimate_batch_maps(
        kspace,
        _compute_trajectory_radii(trajectory, shape),
        lambda scan: grid_calibration(scan.flatten(1), trajectory.flatten(0, -2), shape),
        shape,
        noise_covariance,
    )


def _compute_trajectory_radii(trajectory: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the magnitude of each frequency, in cycles per pixel."""
    return (trajectory.detach() / trajectory.new_tensor(shape)).square().sum(-1).sqrt()


def _check_trajectory(trajectory: Tensor, shape: tuple[int, ...]) -> None:
    check_values("trajectory", trajectory)
    if trajectory.is_complex():
        raise InputTypeError("trajectory is complex; expected real coordinates on its last axis.")
    if trajectory.ndim < 2 or trajectory.shape[-1] != len(shape):
        raise InputError(
            f"trajectory has shape {tuple(trajectory.shape)}, but an x of {shape} needs "
            f"(*samples, {len(shape)})."
        )
    peaks = trajectory.detach().flatten(0, -2).abs().amax(0).tolist()
    is_too_wide = any(peak > size for peak, size in zip(peaks, shape, strict=True))
    is_normalised = (
        0 < max(peaks) < 1.01 * math.pi
        and max(shape) >= _MIN_CHECKED_SIZE
        and trajectory.shape[:-1].numel() >= _MIN_CHECKED_SAMPLE_COUNT
    )
    if is_too_wide or is_normalised:
        raise InputError(
            f"trajectory reaches ±({', '.join(f'{peak:.3g}' for peak in peaks)}), but in cycles "
            f"per field of view an x of {shape} spans ±({', '.join(f'{n / 2:g}' for n in shape)}). "
            f"Multiply cycles per pixel by the size, and radians per pixel by size/2π."
        )

"""What Cartesian and non-Cartesian MRI share: coil maps, and the noise between coils."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.modules import ComplexTensorModule
from torch_hbmap.core.precision import use_full_precision
from torch_hbmap.core.validation import check_image, check_magnitude, check_values
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.mri.coil_noise import (
    compute_whitening_matrix,
    estimate_coil_covariance,
    is_white,
    refine_coil_covariance,
)
from torch_hbmap.operators.mri.espirit import estimate_coil_maps
from torch_hbmap.operators.snapshot import snapshot_module


class CoilOperator(Operator, ComplexTensorModule):
    """An operator that multiplies a complex image by each coil's map, and samples its spectrum."""

    sensitivities: Tensor | None
    noise_covariance: Tensor | None  #: as real pairs
    shape: tuple[int, ...]  #: the spatial shape of x

    @property
    def maps(self) -> Tensor | None:
        """The coils' sensitivities."""
        return None if self.sensitivities is None else self.get_complex_tensor("sensitivities")

    def whiten_noise(self, y: Tensor, sigma_known: bool) -> tuple[Tensor, Operator]:
        """Mix the coils of y and of the maps so that the noise is white, with the same mean σ²."""
        maps = self.maps
        if maps is None or y.shape[1] == 1 or (sigma_known and self.noise_covariance is None):
            return y, self
        if self.noise_covariance is None:
            covariances = [self._estimate_covariance(y, index) for index in range(len(y))]
        else:
            covariances = [torch.view_as_complex(self.noise_covariance).to(y.dtype)]
        if all(map(is_white, covariances)):
            return y, self
        matrices = torch.stack([compute_whitening_matrix(matrix) for matrix in covariances])
        maps = maps.to(y.dtype).reshape(-1, y.shape[1], *self.shape)
        y, maps = ((matrices @ v.flatten(2)).unflatten(2, v.shape[2:]) for v in (y, maps))
        whitened = self._replace_maps(maps)
        identity = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
        whitened.noise_covariance = torch.view_as_real(identity)
        return y, whitened

    def select_samples(self, indices: Tensor) -> Operator:
        if self.maps is None or not self.varies_by_sample:
            return self
        return self._replace_maps(self.maps.index_select(0, indices))

    @abstractmethod
    def _compute_radii(self) -> Tensor:
        """Return each sample's distance from the zero frequency; negative if it is not measured."""

    @torch.no_grad()
    def _estimate_covariance(self, y: Tensor, index: int) -> Tensor:
        operator = self.select_samples(torch.full((1,), index, device=y.device))
        radii = self._compute_radii()
        scan = y[index].where(radii >= 0, 0)
        check_values("y", scan)
        check_magnitude("y", scan[None])
        return refine_coil_covariance(scan, radii, operator.prepare(scan))

    def _register_coils(
        self, shape: Sequence[int], maps: Tensor | None, noise_covariance: Tensor | None
    ) -> None:
        self.shape = tuple(shape)
        self.register_buffer("noise_covariance", None)
        if maps is None:
            self.sensitivities = None
            return
        check_values("maps", maps)
        if self.shape not in (maps.shape[1:], maps.shape[2:]):
            raise InputError(
                f"maps has shape {tuple(maps.shape)}, but an x of {self.shape} needs (coils, "
                f"{', '.join(map(str, shape))}), optionally after a batch axis. Check the order of "
                f"the axes."
            )
        self._register_maps(maps)
        if noise_covariance is not None:
            covariance = _check_covariance(noise_covariance, maps.shape[-1 - len(shape)])
            self.noise_covariance = torch.view_as_real(covariance)

    def _register_maps(self, maps: Tensor) -> None:
        self.register_complex_tensor("sensitivities", maps)
        self.varies_by_sample = maps.ndim == len(self.shape) + 2 and len(maps) > 1

    def _replace_maps(self, maps: Tensor) -> Self:
        operator = snapshot_module(self)
        del operator.sensitivities
        operator._register_maps(maps)
        return operator

    def _check_image(self, x: Tensor) -> None:
        check_image("x", x, type(self).__name__, self.shape)
        if self.maps is not None and x.shape[1] != 1:
            raise InputError(
                f"x has {x.shape[1]} channels, but {type(self).__name__} with maps takes one."
            )
        self._check_batch_size("x", x)

    def _check_kspace(self, y: Tensor, sample_shape: Sequence[int]) -> None:
        check_image("y", y, type(self).__name__, sample_shape)
        if not y.is_complex():
            raise InputTypeError(
                f"y has dtype {y.dtype}, but k-space is complex. Pass torch.complex(real, imag)."
            )
        if self.maps is not None and y.shape[1] != (count := self.maps.shape[-1 - len(self.shape)]):
            raise InputError(
                f"y has {y.shape[1]} coils, but maps has {count}. Use this scan's maps."
            )
        self._check_batch_size("y", y)

    def _check_batch_size(self, name: str, values: Tensor) -> None:
        if self.maps is not None and self.varies_by_sample and len(values) != len(self.maps):
            raise InputError(
                f"{name} has {len(values)} samples, but maps has one set for each of "
                f"{len(self.maps)}."
            )


def check_kspace_batch(kspace: Tensor, consumer: str, shape: Sequence[int] | None = None) -> None:
    """Require finite complex `(B, coils, *samples)`, from which maps can be estimated."""
    check_values("kspace", kspace)
    check_image("kspace", kspace, consumer, shape)
    if not kspace.is_complex():
        raise InputError(f"kspace has dtype {kspace.dtype}, but must be complex.")
    if not kspace.flatten(1).any(1).all():
        raise InputError("kspace has a scan that is all zero, so nothing is measured.")


def estimate_batch_maps(
    kspace: Tensor,
    radii: Tensor,
    calibrate: Callable[[Tensor], tuple[Tensor, Tensor | float]],
    shape: Sequence[int],
    noise_covariance: Tensor | None,
) -> Tensor | None:
    """Return the maps of each scan, without a batch axis for one scan, or None for one coil.

    Args:
        kspace: `(B, coils, *samples)`.
        radii: The distance of each sample from the zero frequency.
        calibrate: Returns the Cartesian centre of a scan, and its relative noise variance.
        shape: The spatial shape of x.
        noise_covariance: That of the coils up to a factor, or None to estimate it.
    """
    if kspace.shape[1] == 1:
        return None
    maps = []
    with use_full_precision(kspace.device):
        for scan in kspace.detach():
            covariance = estimate_coil_covariance(scan, radii)
            if noise_covariance is not None and covariance.any():
                given = _check_covariance(noise_covariance, len(scan)).to(scan)
                covariance = given * (covariance.diagonal().sum() / given.diagonal().sum()).real
            calibration, gain = calibrate(scan)
            maps.append(estimate_coil_maps(calibration, shape, gain * covariance))
    return torch.stack(maps).squeeze(0)


def _check_covariance(covariance: Tensor, coil_count: int) -> Tensor:
    """Return a Hermitian positive semidefinite matrix of the coils, as a complex constant."""
    check_values("noise_covariance", covariance)
    matrix = covariance.detach().resolve_conj() + 0j
    if matrix.shape != (coil_count, coil_count):
        raise InputError(
            f"noise_covariance has shape {tuple(matrix.shape)}, but there are {coil_count} coils."
        )
    eigenvalues = torch.linalg.eigvalsh(matrix)
    if max((matrix - matrix.mH).abs().max(), -eigenvalues[0]) >= 1e-3 * eigenvalues[-1]:
        raise InputError(
            "noise_covariance must be Hermitian and positive semidefinite, and not zero. From "
            "noise samples of shape (coils, count), pass noise @ noise.mH / count."
        )
    return matrix

"""Cartesian magnetic resonance imaging."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torch_hbmap.core.buffers import reuse_buffer
from torch_hbmap.core.errors import InputError
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.operators.algebra import Operator
from torch_hbmap.operators.fourier import create_fourier_gram
from torch_hbmap.operators.gram import Gram
from torch_hbmap.operators.masking import MaskedOperator
from torch_hbmap.operators.mri.calibration import extract_calibration
from torch_hbmap.operators.mri.coils import CoilOperator, check_kspace_batch, estimate_batch_maps
from torch_hbmap.operators.prepared import PreparedOperator


class MRI(MaskedOperator, CoilOperator):
    """y = mask·F(maps·x), with the orthonormal Fourier transform centred in both domains.

    x is complex, `(B, 1, *spatial)`, and y is `(B, coils, *spatial)`. Entries of y outside the mask
    are ignored. Without maps, each channel is measured identically.

    Args:
        mask: `(*spatial)`, as for `Inpainting`, with the zero frequency at `size // 2`.
        maps: The coils' sensitivities, `(coils, *spatial)` or `(B, coils, *spatial)`. An
            `nn.Parameter` is trained with the model.
        noise_covariance: That of the coils, `(coils, coils)`, up to a factor. By default it is
            estimated from y.
    """

    def __init__(
        self, mask: Tensor, maps: Tensor | None = None, noise_covariance: Tensor | None = None
    ) -> None:
        super().__init__(mask)
        self._register_coils(self.mask.shape, maps, noise_covariance)

    @classmethod
    def from_kspace(cls, kspace: Tensor, noise_covariance: Tensor | None = None) -> Self:
        """Return the operator of `kspace`, shaped like y, with zeros where nothing was sampled.

        The maps of each scan come from its fully sampled centre, by ESPIRiT. One coil needs none.
        """
        check_kspace_batch(kspace, "MRI.from_kspace")
        masks = (kspace != 0).any(1)
        if (masks != masks[0]).any():
            raise InputError(
                f"The {len(kspace)} scans in kspace have different masks, but MRI has one. Pass "
                f"each scan alone, as kspace[index, None]."
            )
        maps = estimate_batch_maps(
            kspace,
            _compute_grid_radii(masks[0]),
            lambda scan: (extract_calibration(scan), 1.0),
            kspace.shape[2:],
            noise_covariance,
        )
        return cls(masks[0], maps, noise_covariance)

    def forward(self, x: Tensor) -> Tensor:
        self._check_image(x)
        return _encode(*self._compute_factors(x), x)

    def adjoint(self, y: Tensor) -> Tensor:
        self.check_measurement(y)
        before, after = self._compute_factors(y)
        return self._decode(before.conj(), after.conj(), self._discard_unmeasured(y))

    def prepare(self, like: Tensor) -> Operator:
        factors = self._compute_factors(like)
        conjugates = (part.conj().resolve_conj() for part in factors)
        return PreparedOperator(partial(_encode, *factors), partial(self._decode, *conjugates))

    def gram(self, like: Tensor) -> Gram | None:
        if self.maps is not None:
            return None
        return create_fourier_gram(torch.fft.ifftshift(self._get_weights(like).square()), like + 0j)

    def gram_bound(self, like: Tensor) -> Gram | None:
        if self.maps is None:
            return None
        coil_power = self.maps.abs().square().sum(-1 - len(self.shape)).to(like.real.dtype)
        coil_power = (
            coil_power[:, None] if self.varies_by_sample else coil_power.reshape(self.shape)
        )
        return Gram(coil_power * self._get_weights(like).square().max())

    def check_measurement(self, y: Tensor) -> None:
        self._check_kspace(y, self.shape)

    def _compute_radii(self) -> Tensor:
        return _compute_grid_radii(self.mask).where(self.mask != 0, -1)

    def _compute_factors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors that multiply x before the FFT, and its spectrum after it."""
        # A shift in one domain is a phase in the other, so centring needs no additional pass.
        dtype = like.dtype.to_complex()
        before, after = (
            _compute_phase_ramp(self.mask, dtype, centred) for centred in (False, True)
        )
        if self.maps is not None:
            before = before * self.maps.to(dtype)
        return before, after * self._get_weights(like)

    def _decode(self, before: Tensor, after: Tensor, y: Tensor) -> Tensor:
        """The adjoint of `_encode`, given the conjugate factors."""
        images = _encode(after, before, y, torch.fft.ifftn)
        return images if self.maps is None else images.sum(1, keepdim=True)


def _compute_grid_radii(grid: Tensor) -> Tensor:
    """Return the magnitude of each frequency, in cycles per pixel."""
    offsets = ((torch.arange(n, device=grid.device) - n // 2) / n for n in grid.shape)
    return torch.stack(torch.meshgrid(*offsets, indexing="ij")).square().sum(0).sqrt()


def _encode(
    before: Tensor, after: Tensor, x: Tensor, fft: Callable[..., Tensor] = torch.fft.fftn
) -> Tensor:
    spectrum = fft(before * x, dim=get_spatial_axes(x), norm="ortho")
    return torch.mul(spectrum, after, out=reuse_buffer(spectrum))


def _compute_phase_ramp(grid: Tensor, dtype: torch.dtype, centred: bool) -> Tensor:
    """exp(2πi·m·j/n) for each index j along each axis, or with j − m; m is the middle index."""
    phase = grid.new_ones((), dtype=dtype)
    for size in grid.shape:
        index = torch.arange(size, device=grid.device) - centred * (size // 2)
        turns = (index * (size // 2) % size).to(dtype.to_real()) / size
        phase = phase[..., None] * torch.exp(2j * math.pi * turns)
    return phase

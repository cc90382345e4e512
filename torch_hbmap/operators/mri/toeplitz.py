"""The Toeplitz structure of FᴴF for a non-uniform DFT F, and the sampling densities it implies.

FᴴF convolves x with a point-spread function of twice its size (Fessler et al. 2005). Functions on
that doubled grid are stored in FFT order, with the zero offset at index 0.
"""

import itertools
import math

import torch
from torch import Tensor

from torch_hbmap.core.buffers import reuse_buffer
from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.operators.mri.nufft import Nufft

_DENSITY_ITERATION_COUNT = 3


class ToeplitzNormal:
    """x ↦ Σ conj(maps)·FᴴF(maps·x) over the coils, from the point-spread function of FᴴF.

    The even and the odd frequencies of the doubled grid are filtered separately along each axis,
    so no array is larger than the coil images.
    """

    def __init__(self, psf: Tensor, maps: Tensor | None) -> None:
        self.maps = maps
        self.conjugate_maps = None if maps is None else maps.conj().resolve_conj()
        spectrum = torch.fft.fftn(psf).real / 2**psf.ndim
        self.passes = []
        for parities in itertools.product((0, 1), repeat=psf.ndim):
            ramp = psf.new_ones(())
            for parity, size in zip(parities, psf.shape, strict=True):
                turns = torch.arange(size // 2, dtype=spectrum.dtype, device=psf.device) / size
                ramp = ramp[..., None] * torch.exp(-2j * math.pi * parity * turns)
            gains = spectrum[tuple(slice(parity, None, 2) for parity in parities)]
            self.passes.append((ramp, gains.to(psf.dtype).contiguous(), ramp.conj().resolve_conj()))

    def __call__(self, x: Tensor) -> Tensor:
        axes, total = get_spatial_axes(x), torch.zeros_like(x)
        for ramp, gains, conjugate_ramp in self.passes:
            z = torch.fft.fftn(ramp * x if self.maps is None else ramp * x * self.maps, dim=axes)
            z = torch.fft.ifftn(torch.mul(z, gains, out=reuse_buffer(z)), dim=axes)
            if self.conjugate_maps is not None:
                z = torch.mul(z, self.conjugate_maps, out=reuse_buffer(z)).sum(1, keepdim=True)
            total = torch.addcmul(total, conjugate_ramp, z, out=reuse_buffer(total))
        return total


def compute_psf(nufft: Nufft, weights: Tensor) -> Tensor:
    """Return the point-spread function of Fᴴ·diag(weights)·F, for real `(samples,)` weights."""
    blocks = nufft.adjoint((weights * _compute_block_phases(nufft, weights))[None])[0]
    ndim = len(nufft.shape)
    order = [axis + ndim * is_inner for axis in range(ndim) for is_inner in (0, 1)]
    psf = blocks.view(*[2] * ndim, *nufft.shape).permute(order)
    return psf.reshape([2 * size for size in nufft.shape]) / math.sqrt(math.prod(nufft.shape))


def compute_density_weights(nufft: Nufft, like: Tensor) -> Tensor:
    """Return the density compensation of each sample: its area in k-space, and at most 1.

    This is the iteration of Pipe and Menon (1999), with |FFᴴ|² as its kernel. The weights have the
    precision of `like`.
    """
    ndim, weights = len(nufft.shape), like.real.new_ones(len(nufft.frequencies))
    window = _compute_autocorrelation(weights.new_ones(1, *nufft.shape))
    phases = _compute_block_phases(nufft, weights).conj() * math.prod(nufft.shape) ** 0.5
    for _ in range(_DENSITY_ITERATION_COUNT):
        blocks = (compute_psf(nufft, weights) * window).view(
            [k for n in nufft.shape for k in (2, n)]
        )
        blocks = blocks.permute(*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2))
        density = (nufft(blocks.reshape(1, -1, *nufft.shape))[0] * phases).real.sum(0)
        weights = weights / density.maximum(weights)
    return weights


def compute_grid_density(psf: Tensor, maps: Tensor) -> Tensor:
    """Return ‖F(maps·e)‖² for each Fourier basis vector e of x, given `(coils, *spatial)` maps.

    This is the sampling density convolved with the coils' power spectra, and the spectrum of the
    circulant matrix nearest to the normal operator (Chan 1988).
    """
    spectrum: Tensor = torch.fft.fftn(psf * _compute_autocorrelation(maps).conj()).real
    return spectrum[(slice(None, None, 2),) * psf.ndim]


def _compute_autocorrelation(maps: Tensor) -> Tensor:
    """Return the autocorrelation on the doubled grid, summed over the coils, per pixel."""
    grid = [2 * size for size in maps.shape[1:]]
    spectra = (torch.fft.fftn(coil_map, grid) for coil_map in maps)
    power = sum(spectrum.real.square() + spectrum.imag.square() for spectrum in spectra)
    autocorrelation: Tensor = torch.fft.ifftn(power) / maps[0].numel()
    return autocorrelation


def _compute_block_phases(nufft: Nufft, like: Tensor) -> Tensor:
    """Return the `(2^ndim, samples)` factors that shift Fᴴ to each block of the doubled grid."""
    phases = torch.ones_like(like)[None]
    for frequencies, size in zip(nufft.frequencies.to(like.dtype).T, nufft.shape, strict=True):
        turns = torch.stack([frequencies * (shift / size) for shift in (size // 2, -size // 2)])
        phases = (phases[:, None] * torch.exp(2j * math.pi * turns.frac())).flatten(0, 1)
    return phases

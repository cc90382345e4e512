"""A continuous model of the noise in a batch of measurements."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_hbmap.core.results import GROUP_COUNT, Noise
from torch_hbmap.core.tensors import broadcast_samples
from torch_hbmap.noise.filters import compute_local_mean, subsample_entries
from torch_hbmap.noise.planes import PlaneLayout, create_band_windows, mix_channels


class NoiseModel(NamedTuple):
    """Independent noise components, each with a spectrum and a variance by position.

    There are K components: one for each channel, or two for complex data. For white noise of one
    variance, `spectrum` and `modulation` are exactly 1.
    """

    sigma: Tensor  #: `(B,)`: the root mean square of the noise, in each real value
    basis: Tensor  #: `(B, K, K)`: column k is the direction of component k across the channels
    spectrum: Tensor  #: `(B, K, 6)`: the power spectral density over σ², finest band first
    spectrum_error: Tensor  #: `(B, K, 6)`: the expected absolute error of its logarithm
    #: The variance of each component relative to its mean. It broadcasts against the planes.
    modulation: Tensor
    #: `modulation` with the local signal level replaced by each measurement's own value. Stein's
    #: identity holds with it for photon counts (Hudson 1978).
    pointwise_modulation: Tensor
    y: Tensor  #: the measurements, with each outlier replaced by the median of its neighbours
    outliers: Tensor  #: the mask of impulses, such as hot pixels
    saturated: Tensor  #: the mask of values that were clipped at the maximum

    @property
    def layout(self) -> PlaneLayout:
        """How `y` is divided into planes."""
        layout = PlaneLayout.create(self.y)
        assert layout is not None
        return layout

    @property
    def is_white(self) -> Tensor:
        """Whether the noise has one variance and no correlation, `(B,)`."""
        return (self.spectrum == 1).flatten(1).all(1) & (self.modulation == 1).flatten(1).all(1)

    def compute_channel_covariance(self) -> Tensor:
        """Return the covariance of the noise between the channels, `(B, K, K)`."""
        scaled = self.basis * self._compute_component_variances()[:, None]
        return self.sigma.square()[:, None, None] * (scaled @ self.basis.mT)

    def compute_relative_variance(self) -> Tensor:
        """Return the variance of each measurement over σ², shaped like `y`."""
        layout, variances = self.layout, self._compute_component_variances()[..., None, None, None]
        planes = mix_channels(self.basis.square(), variances * self.modulation)
        variance = layout.merge(planes.expand(layout.split(self.y).shape))
        return torch.stack(variance.chunk(2, 1)).mean(0) if layout.is_complex else variance

    def shape_probe(self, white: Tensor) -> tuple[Tensor, Tensor]:
        """Return two filtered copies of `white` whose cross-covariance is that of the noise/σ².

        The first is stationary, and the second carries the variance by position.
        """
        layout, is_white = self.layout, broadcast_samples(self.is_white, white)
        if is_white.all():
            return white, white
        planes = mix_channels(self.basis.mT, layout.split(white))
        grid = planes.shape[3], planes.shape[4]
        gain = torch.tensordot(self._extend_spectrum(), create_band_windows(grid, planes), 1)
        planes = torch.fft.irfft2(torch.fft.rfft2(planes) * gain.sqrt_()[:, :, None], grid)
        stationary, modulated = (
            white.where(is_white, layout.restore(mix_channels(self.basis, part)))
            for part in (planes, planes * self.pointwise_modulation)
        )
        return stationary, modulated

    def summarise(self) -> Noise:
        """Return the profiles and counts that `Result.noise` holds."""
        outliers, saturated = (mask.flatten(1).sum(1) for mask in (self.outliers, self.saturated))
        noise = Noise.white(self.sigma)._replace(outlier_count=outliers, saturated_count=saturated)
        if self.is_white.all():
            return noise
        is_flat = (self.spectrum == self.spectrum[..., :1]).flatten(1).all(1, keepdim=True)
        is_uniform = (self.modulation == 1).flatten(1).all(1, keepdim=True)
        level = compute_local_mean(self.y.abs() if self.y.is_complex() else self.y)
        order = subsample_entries(level).argsort(dim=1, stable=True)
        ordered = subsample_entries(self.compute_relative_variance()).gather(1, order)
        by_level = torch.stack([group.mean(1) for group in ordered.tensor_split(GROUP_COUNT, 1)], 1)
        variances = self._compute_component_variances()
        return noise._replace(
            by_level=by_level.masked_fill(is_uniform, 1),
            by_frequency=self.spectrum.mean(1).flip(1).masked_fill(is_flat, 1),
            channel_spread=(variances.amax(1) / variances.amin(1)).sqrt(),
        )

    def _extend_spectrum(self) -> Tensor:
        """Assign the density of the coarsest band to the low-pass remainder."""
        return torch.cat([self.spectrum, self.spectrum[..., -1:]], 2)

    def _compute_component_variances(self) -> Tensor:
        return compute_total_variance(self.spectrum, len(self.layout.plane_axes))


def compute_total_variance(spectrum: Tensor, axis_count: int) -> Tensor:
    """Integrate a power spectral density over the bands, which are its last axis."""
    areas = create_band_windows((64 if axis_count == 2 else 1, 126), spectrum)
    areas = torch.cat([areas, areas[..., 1:-1]], 2).mean((1, 2))
    return (spectrum * areas[:-1]).sum(-1) + spectrum[..., -1] * areas[-1]

"""The field of experts as a prior on data with any number of channels and axes."""

import itertools
from importlib.resources import files

import torch
from torch import Tensor

from torch_hbmap.core.tensors import get_spatial_axes
from torch_hbmap.core.validation import check_positive
from torch_hbmap.priors.experts.calibration import compute_scale_and_threshold, extract_features
from torch_hbmap.priors.experts.energy import CELL_SIZE, ExpertEnergy, PreparedEnergy
from torch_hbmap.priors.smooth import ConvexSummary, SmoothPrior

# Slices are evaluated in chunks of this many values, which bounds the memory of the activations.
_CHUNK_SIZE = 2**18
_CURVATURE = 8.0


class FieldOfExperts(SmoothPrior):
    """The learned prior, in which every local group of filter responses has its own λ.

    Volumes have the mean energy of their slices in all orientations. Channels share each λ, as do
    real and imaginary parts. Calling it with the weight σ² removes white noise of level σ.

    Args:
        scale: The size of detail, in the units of x, below which it smooths. By default it is
            chosen for each sample.
        rgb: Whether three real channels of a 2-D image are red, green and blue. They then have
            separate filters for luma and chroma.
        pretrained: Load the shipped weights. Otherwise they have their initial values.
        learn: Whether the weights require a gradient.
    """

    curvature = _CURVATURE

    def __init__(
        self,
        scale: float | None = None,
        rgb: bool = True,
        pretrained: bool = True,
        learn: bool = False,
    ) -> None:
        super().__init__()
        if scale is not None:
            check_positive("scale", scale)
        self.scale, self.rgb = scale, rgb
        self.energy = ExpertEnergy().requires_grad_(learn)
        if pretrained:
            with (files(__package__) / "weights.pt").open("rb") as file:
                self.energy.load_state_dict(torch.load(file, weights_only=True))

    def prepare(self, like: Tensor) -> SmoothPrior:
        return _PreparedExperts(self.energy.prepare(like, self._is_rgb(like)))

    def penalty(self, z: Tensor) -> Tensor:
        return self.compute_energy(z)[0]

    def compute_energy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.prepare(x).compute_energy(x)

    def choose_parameters(self, summary: ConvexSummary) -> tuple[Tensor, Tensor]:
        features = extract_features(summary, self._is_rgb(summary.x))
        scale, threshold = compute_scale_and_threshold(features)
        scale = scale if self.scale is None else torch.full_like(scale, self.scale)
        return scale, scale * threshold

    def extra_repr(self) -> str:
        return f"scale={self.scale}, rgb={self.rgb}"

    def _is_rgb(self, x: Tensor) -> bool:
        return self.rgb and x.shape[1] == 3 and x.ndim == 4 and not x.is_complex()


class _PreparedExperts(SmoothPrior):
    """The energy with its weights computed, applied to the 2-D slices of x."""

    curvature = _CURVATURE

    def __init__(self, energy: PreparedEnergy) -> None:
        super().__init__()
        self.energy = energy

    def penalty(self, z: Tensor) -> Tensor:
        return self.compute_energy(z)[0]

    def compute_energy(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.is_complex():
            value, gradient = self.compute_energy(torch.cat([x.real, x.imag], 1))
            return value, torch.complex(*gradient.chunk(2, 1))
        # H does not depend on the mean, but its rounding error does.
        x = x - x.detach().mean(get_spatial_axes(x), keepdim=True)
        if x.ndim == 3:  # a signal is an image that is constant along its second axis
            value, gradient = self._compute_slices(x[..., None].expand(-1, -1, -1, CELL_SIZE), 2, 3)
            return value / CELL_SIZE, gradient.mean(3)
        # Slices across a short axis would consist mostly of padding.
        by_size = sorted(range(2, x.ndim), key=lambda axis: -x.shape[axis])
        axes = by_size[:2] + [axis for axis in by_size[2:] if x.shape[axis] >= CELL_SIZE]
        first_plane, *other_planes = itertools.combinations(sorted(axes), 2)
        value, gradient = self._compute_slices(x, *first_plane)
        for plane in other_planes:
            plane_value, plane_gradient = self._compute_slices(x, *plane)
            value, gradient = value + plane_value, gradient + plane_gradient
        plane_count = 1 + len(other_planes)
        return value / plane_count, gradient / plane_count

    def _compute_slices(self, x: Tensor, row_axis: int, column_axis: int) -> tuple[Tensor, Tensor]:
        """Compute the summed energy of the slices along two axes, and its gradient."""
        source, destination = (1, row_axis, column_axis), (-3, -2, -1)
        moved = x.movedim(source, destination)
        slices = moved.flatten(0, -4)
        chunks = slices.split(max(_CHUNK_SIZE // slices[0].numel(), 1))
        values, gradients = zip(*map(self.energy.compute_value_and_gradient, chunks), strict=True)
        gradient = torch.cat(gradients).view(moved.shape).movedim(destination, source)
        return torch.cat(values).view(len(x), -1).sum(1), gradient

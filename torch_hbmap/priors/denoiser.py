"""Plug-and-play: a denoiser in place of the prox of h (Venkatakrishnan et al. 2013)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_hbmap.core.errors import InputError, InputTypeError
from torch_hbmap.core.tensors import broadcast_samples, count_real_values, safe_divide, view_as_real
from torch_hbmap.core.validation import check_count
from torch_hbmap.operators.gram import LinearMap
from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.norms import TotalVariation
from torch_hbmap.priors.smooth import ConvexSummary

# The range that maps to [0, 1] is widened until σ is at most this fraction of it, which is about
# the largest noise level that denoisers are trained on.
_MAX_RELATIVE_SIGMA = 0.2
# The error in unmeasured directions, relative to the mean length of the gradient.
_ERROR_PER_CONTRAST, _MIN_UNMEASURED_FRACTION = 0.7, 1e-4
# λ is the square root of the fraction of directions that A measures, and at least this.
_MIN_LAM = 0.25
# The typical weight of total variation in denoising, relative to σ.
_WEIGHT_PER_SIGMA = 0.7
# Bounds the condition number of the data prox, for noiseless data.
_MAX_CONDITION = 300.0


class Denoiser(Prior):
    """A plug-and-play prior: `module(x, s)` takes the role of the prox of s²·h.

    h has no value, and counts as non-convex. Calling this prior with the weight σ² removes white
    noise of level σ, in any units.

    Args:
        module: Maps real images `(N, C, *spatial)` near [0, 1] and their noise levels `(N,)` to
            the denoised images. The real and imaginary parts of complex data are two images.
        value_range: The values of x that correspond to 0 and 1 for `module`. By default they are
            the extremes of each sample's total-variation reconstruction.
        batch_size: The largest N. With 1, `module` may treat the noise level as a scalar.
    """

    convex = False

    def __init__(
        self,
        module: nn.Module | Callable[[Tensor, Tensor], Tensor],
        value_range: tuple[float, float] | None = None,
        batch_size: int = 1,
    ) -> None:
        super().__init__()
        if not callable(module) or isinstance(module, type):
            raise InputTypeError(
                f"module is {module!r}; expected an instance that is called as module(x, sigma)."
            )
        if value_range is not None and not (
            len(value_range) == 2 and -torch.inf < value_range[0] < value_range[1] < torch.inf
        ):
            raise InputError(
                f"value_range is {value_range!r}; expected finite (low, high) with low < high."
            )
        self.module, self.value_range = module, value_range
        self.batch_size = check_count("batch_size", batch_size)

    def create_denoising_map(self, reference: Tensor, sigma: Tensor) -> LinearMap:
        """Return the denoiser for the `(B,)` noise level `sigma`, in the units of `reference`.

        Where `sigma` is 0, it is the identity.
        """
        reference, is_noisy = reference.detach(), sigma > 0
        # Complex data are rotated, so that the result does not depend on their global phase.
        total = reference.flatten(1).sum(1)
        phase = broadcast_samples(total.sgn().where(total != 0, 1), reference)
        phase = phase if reference.is_complex() else torch.ones_like(phase)
        centre, width = self._compute_range(reference / phase, sigma.detach())
        relative_sigma = (sigma / width).where(is_noisy, _MAX_RELATIVE_SIGMA)
        centre, width = broadcast_samples(centre, reference), broadcast_samples(width, reference)

        def denoise_parts(*parts: Tensor) -> list[Tensor]:
            images = [(part - centre) / width + 0.5 for part in parts]
            return [(self._call_module(x, relative_sigma) - 0.5) * width + centre for x in images]

        def denoise(x: Tensor) -> Tensor:
            if x.is_complex():
                rotated = x / phase
                denoised = phase * torch.complex(*denoise_parts(rotated.real, rotated.imag))
            else:
                (denoised,) = denoise_parts(x)
            return denoised.where(broadcast_samples(is_noisy, x), x)

        return denoise

    def choose_parameters(self, summary: ConvexSummary) -> tuple[Tensor, Tensor]:
        """Return the default noise level s of `module` and the default weight λσ².

        s² is the expected error of an iterate: the noise in the directions that A measures, and a
        fraction of the image's contrast in the others. For denoising, s = σ and λ = 1.
        """
        x, mean_eigenvalue = summary.x, summary.mean_eigenvalue
        squared_gain = safe_divide(summary.mean_squared_eigenvalue, mean_eigenvalue, 1.0)
        coverage = (mean_eigenvalue / squared_gain).clamp_max(1 - _MIN_UNMEASURED_FRACTION)
        # Total variation grows with the square root of the number of real planes.
        position_count = x.shape[2:].numel()
        root_plane_count = (count_real_values(x) / position_count) ** 0.5
        contrast = TotalVariation().value(x) / (position_count * root_plane_count)
        magnitude = x.abs().flatten(1).amax(1)
        contrast = contrast.maximum(1e-4 * magnitude.where(magnitude > 0, 1.0))
        # Noise that is not white needs more smoothing, as the weight of total variation shows.
        implied_sigma = summary.weight / (
            _WEIGHT_PER_SIGMA * root_plane_count * squared_gain.sqrt()
        )
        variance = summary.sigma.where(summary.is_white, summary.sigma.maximum(implied_sigma)) ** 2
        error = torch.lerp((_ERROR_PER_CONTRAST * contrast) ** 2, variance / squared_gain, coverage)
        weight = coverage.sqrt().clamp_min(_MIN_LAM) * variance
        return error.sqrt(), weight.maximum(error * squared_gain / _MAX_CONDITION)

    def penalty(self, z: Tensor) -> Tensor:
        raise InputError(
            "Denoiser has no value h(x), so it cannot be a term of a Sum, and its rule must be "
            "AutoLambda, Oracle or a fixed λ."
        )

    def penalty_prox(self, z: Tensor, weight: Tensor) -> Tensor:
        return self.create_denoising_map(z, weight.flatten().expand(len(z)).sqrt())(z)

    def extra_repr(self) -> str:
        return f"value_range={self.value_range}, batch_size={self.batch_size}"

    def _compute_range(self, reference: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the width of the range that maps to [0, 1], for each sample."""
        if self.value_range is not None:
            low, high = (torch.full_like(sigma, value) for value in self.value_range)
            return (low + high) / 2, high - low
        low, high = view_as_real(reference).flatten(1).aminmax(dim=1)
        width = (high - low).maximum(sigma / _MAX_RELATIVE_SIGMA)
        return (low + high) / 2, width.where(width > 0, 1.0)

    def _call_module(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Apply `module` in its own precision."""
        tensors = (*self.parameters(), *self.buffers())
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), x.dtype)
        batches = (values.to(dtype).split(self.batch_size) for values in (x, sigma))
        outputs = []
        for images, levels in zip(*batches, strict=True):
            output = self.module(images, levels)
            if not isinstance(output, Tensor) or output.shape != images.shape:
                actual = tuple(output.shape) if isinstance(output, Tensor) else type(output)
                raise InputError(
                    f"module returned {actual} for x of shape {tuple(images.shape)}; expected a "
                    f"tensor of that shape."
                )
            if images.requires_grad and torch.is_grad_enabled() and not output.requires_grad:
                raise InputError(
                    "An input of the reconstruction requires a gradient, but the output of module "
                    "has none. Detach the input, or use torch.no_grad()."
                )
            outputs.append(output)
        return torch.cat(outputs).to(x.dtype)

"""Variational expectation-maximisation of a blur kernel k at one resolution.

The model is y = k ∗ x + white noise, where ∇x at each pixel is Gaussian with its own variance.
Learning these variances makes the prior sparse. Each iteration updates

1. the posterior mean of x, by conjugate gradients;
2. the variances, to the posterior mean of |∇x|²;
3. k, by a projected Newton step on the posterior mean of ‖y − k ∗ x‖².

The posterior covariance in steps 2 and 3 distinguishes this from a joint MAP estimate, which
prefers no blur. Convolutions are periodic on a padded grid, where y takes its predicted value.
Spectra are orthonormal, so their squares are powers per pixel.

The constants were tuned on simulated camera shake of Berkeley training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from torch_hbmap.core.padding import crop_or_pad
from torch_hbmap.core.tensors import (
    broadcast_samples,
    compute_inner_product,
    compute_real_product,
    safe_divide,
)
from torch_hbmap.operators.fourier import find_fast_size

_ITERATION_COUNT, _WARM_UP_COUNT = 20, 2
_CONJUGATE_GRADIENT_COUNT, _PROJECTED_GRADIENT_COUNT = 3, 10
_MOMENTUM = 0.6
# Noise that is assumed in addition to the measured noise, in units of the RMS gradient of y. It
# decays from the first value, at which x has only the strongest edges, to the second, or to the
# third at the finest resolution.
_INITIAL_EXTRA_NOISE, _COARSE_EXTRA_NOISE, _FINAL_EXTRA_NOISE = 1.5, 0.3, 0.1
_INITIAL_VARIANCE, _MIN_VARIANCE = 4.0, 1e-3
# An isolated tap becomes positive if its gradient exceeds this many standard deviations. The
# threshold halves where the mean of its neighbours is the second constant over the kernel's size.
_TAP_THRESHOLD, _TAP_SCALE = 4.0, 0.03
_QUANTILE_COUNT = 6
# Shading and large shapes fit the prior poorly, so frequencies at which the Laplacian's eigenvalue
# is below this value are attenuated in the update of k.
_HIGH_PASS_CUTOFF = 0.1
# Edges in a sharp photograph are softer than steps, by a Gaussian of this variance in pixels².
# Without it, k would absorb their softness and the result would be oversharpened.
_EDGE_VARIANCE = 0.15


@dataclass(frozen=True)
class _Grid:
    """The periodic grid, and the measurement on it."""

    y: Tensor  #: extended beyond the frame by linear interpolation between opposite borders
    frame_shape: torch.Size
    is_measured: Tensor
    is_clipped: Tensor  #: in [0, 1]
    laplacian: Tensor  #: the eigenvalues of ∇ᵀ∇
    multiplicity: Tensor  #: how often each column of the half spectrum occurs in the full one

    @classmethod
    def create(cls, y: Tensor, is_clipped: Tensor, kernel_size: int) -> Self:
        frame_shape = y.shape[2:]
        shape = [find_fast_size(n + kernel_size + 1) for n in frame_shape]
        is_measured = crop_or_pad(torch.ones_like(y[0, 0]), shape)
        for axis, size in enumerate(shape, 2):
            ramp = y.new_ones(size - y.shape[axis] + 1).cumsum(0)
            fractions = (ramp[:-1] / ramp[-1]).view(-1, *[1] * (3 - axis))
            y = torch.cat([y, y.narrow(axis, -1, 1).lerp(y.narrow(axis, 0, 1), fractions)], axis)
        impulse = crop_or_pad(y.new_ones(1, 1, 1, 1), shape)
        laplacian = rfft2(_apply_gradient_adjoint(_compute_gradient(impulse))).real.clamp_min(1e-6)
        multiplicity = torch.ones_like(laplacian[0, 0, 0])
        multiplicity[1:-1] = 2
        is_clipped = crop_or_pad(is_clipped.clamp(0, 1), shape)
        return cls(y, frame_shape, is_measured, is_clipped, laplacian, multiplicity)

    def invert_spectrum(self, spectrum: Tensor) -> Tensor:
        image: Tensor = irfft2(spectrum, self.y.shape[2:], norm="ortho")
        return image

    def impute_measurement(self, predicted_spectrum: Tensor) -> Tensor:
        """Return the spectrum of y, with the prediction outside the frame and above clipping."""
        predicted = self.invert_spectrum(predicted_spectrum)
        unclipped = self.y.addcmul(self.is_clipped, (predicted - self.y).relu())
        return _compute_spectrum(predicted.lerp(unclipped, self.is_measured))


def normalise_kernel(kernel: Tensor) -> Tensor:
    """Divide each of the kernels `(B, 1, size, size)` by its sum."""
    return safe_divide(kernel, kernel.sum((2, 3), True))


def refine_kernel(
    kernel: Tensor, y: Tensor, is_clipped: Tensor, sigma: Tensor, is_finest: bool
) -> Tensor:
    """Return improved kernels for grey images `y` with noise of level `sigma`, `(B, 1, 1, 1)`."""
    scale = _compute_gradient(y)[..., :-1, :-1].square().mean((1, 2, 3), True).sqrt()
    grid = _Grid.create(safe_divide(y, scale), is_clipped, kernel.shape[-1])
    x, measured_variance = grid.y, safe_divide(sigma, scale).square()
    x_spectrum = y_spectrum = _compute_spectrum(x)
    variances, previous_kernel = torch.full_like(x, _INITIAL_VARIANCE), kernel
    edge_response = (grid.laplacian * (-_EDGE_VARIANCE / 2)).exp()
    decay = (_FINAL_EXTRA_NOISE if is_finest else _COARSE_EXTRA_NOISE) / _INITIAL_EXTRA_NOISE
    for iteration in range(-_WARM_UP_COUNT, _ITERATION_COUNT):
        extra_noise = _INITIAL_EXTRA_NOISE * decay ** (max(iteration, 0) / (_ITERATION_COUNT - 1))
        noise_variance = measured_variance + extra_noise**2
        response = rfft2(_shift_planes(crop_or_pad(kernel, x.shape[2:]), -(kernel.shape[-1] // 2)))
        response, weights = response * edge_response, noise_variance / variances
        x, x_spectrum = _update_mean(grid, x, x_spectrum, y_spectrum, response, weights)
        y_spectrum = grid.impute_measurement(response * x_spectrum)
        posterior_variances = noise_variance / (weights + kernel.square().sum((2, 3), True))
        variances = _compute_gradient(x).square().sum(1, True) + posterior_variances + _MIN_VARIANCE
        if iteration < 0:
            continue
        gradient, curvature = _expand_likelihood(
            grid, x_spectrum, y_spectrum, response, weights, noise_variance
        )
        next_kernel = _take_newton_step(
            kernel, edge_response * gradient, edge_response.square() * curvature, x.shape[2:]
        )
        momentum = _MOMENTUM if 0 < iteration < _ITERATION_COUNT - 1 else 0
        kernel = normalise_kernel(previous_kernel.lerp(next_kernel, 1 + momentum).relu())
        previous_kernel = next_kernel
    return kernel


def _update_mean(
    grid: _Grid,
    x: Tensor,
    x_spectrum: Tensor,
    y_spectrum: Tensor,
    response: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """Take preconditioned CG steps on ‖y − k ∗ x‖² + Σ weights·|∇x|², in the Fourier basis."""
    power = compute_real_product(response, response)
    typical_weight = weights.log().mean((2, 3), True).exp()
    preconditioner = (power + typical_weight * grid.laplacian).reciprocal()

    def apply_hessian(image: Tensor, spectrum: Tensor) -> Tensor:
        penalty = _apply_gradient_adjoint(weights * _compute_gradient(image))
        return _compute_spectrum(penalty) + power * spectrum

    def compute_product(a: Tensor, b: Tensor) -> Tensor:
        return broadcast_samples(compute_inner_product(a, grid.multiplicity * b), a)

    residual = response.conj() * y_spectrum - apply_hessian(x, x_spectrum)
    direction, previous_norm = torch.zeros_like(residual), torch.zeros_like(typical_weight)
    for _ in range(_CONJUGATE_GRADIENT_COUNT):
        preconditioned = preconditioner * residual
        norm = compute_product(residual, preconditioned)
        direction = preconditioned + safe_divide(norm, previous_norm) * direction
        change = grid.invert_spectrum(direction)
        curvature = apply_hessian(change, direction)
        step = safe_divide(norm, compute_product(direction, curvature))
        x, x_spectrum = x.addcmul(step, change), x_spectrum + step * direction
        residual, previous_norm = residual - step * curvature, norm
    return x, x_spectrum


def _expand_likelihood(
    grid: _Grid,
    x_spectrum: Tensor,
    y_spectrum: Tensor,
    response: Tensor,
    weights: Tensor,
    noise_variance: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the spectra of the gradient and the curvature of −log p(y | k), per pixel."""
    # Taking x as locally stationary, its covariance is a mean over quantiles of the weights.
    height, width = grid.frame_shape
    ordered = weights[..., :height:7, :width:7].flatten(1).sort().values
    ranks = [int((i + 0.5) / _QUANTILE_COUNT * ordered.shape[1]) for i in range(_QUANTILE_COUNT)]
    power = compute_real_product(response, response)
    covariance = (power + ordered[:, ranks, None, None] * grid.laplacian).reciprocal().mean(1, True)
    measured_covariance = covariance * (height * width / weights[0].numel())

    residual = (response * x_spectrum - y_spectrum) / noise_variance
    gradient = residual * x_spectrum.conj() + response * measured_covariance
    curvature = compute_real_product(x_spectrum, x_spectrum) / noise_variance + measured_covariance
    # Where x can absorb a change of k, the likelihood is flatter than the bound of EM.
    curvature = curvature * (1 - power * covariance).clamp_min(1e-4)
    high_pass = grid.laplacian / (grid.laplacian + _HIGH_PASS_CUTOFF)
    high_pass[..., 0, 0] = 0  # the mean of x is unknown
    return high_pass * gradient, high_pass * curvature


def _take_newton_step(
    kernel: Tensor, gradient: Tensor, curvature: Tensor, shape: Sequence[int]
) -> Tensor:
    """Minimise the quadratic model with a reweighted ℓ₁ penalty over kernel ≥ 0, by FISTA."""
    size = kernel.shape[-1]
    # The Hessian is a Toeplitz matrix, whose products need only FFTs of twice the kernel's size.
    period = find_fast_size(2 * size - 1)
    grid = (period, period)
    autocorrelation = irfft2(curvature, shape)
    lags = crop_or_pad(_shift_planes(autocorrelation, period // 2), grid)
    eigenvalues = rfft2(_shift_planes(lags, -(period // 2))).real
    step = eigenvalues.amax((2, 3), True).reciprocal()
    multiplier = (step * eigenvalues).to(gradient.dtype)

    def apply_scaled_hessian(taps: Tensor) -> Tensor:
        return crop_or_pad(irfft2(multiplier * rfft2(taps, grid), grid), (size, size))

    slope = crop_or_pad(_shift_planes(irfft2(gradient, shape), size // 2), (size, size))
    slope_deviation = (autocorrelation[..., :1, :1] / (shape[0] * shape[1])).sqrt()
    local_mean = torch.nn.functional.avg_pool2d(kernel, 3, 1, 1)
    slope = slope + _TAP_THRESHOLD * slope_deviation / (1 + local_mean * (size / _TAP_SCALE))
    offset = apply_scaled_hessian(kernel) - step * slope
    taps = extrapolated = kernel
    for index in range(_PROJECTED_GRADIENT_COUNT):
        next_taps = (extrapolated - apply_scaled_hessian(extrapolated) + offset).relu()
        taps, extrapolated = next_taps, taps.lerp(next_taps, 1 + index / (index + 3))
    return normalise_kernel(taps).where(taps.sum((2, 3), True) > 0, kernel)


def _compute_spectrum(image: Tensor) -> Tensor:
    spectrum: Tensor = rfft2(image, norm="ortho")
    return spectrum


def _shift_planes(planes: Tensor, shift: int) -> Tensor:
    return planes.roll((shift, shift), (2, 3))


def _compute_gradient(x: Tensor) -> Tensor:
    """Return the periodic forward differences of a grey image, as two channels."""
    return torch.cat([x.roll(-1, 2), x.roll(-1, 3)], 1).sub_(x)


def _apply_gradient_adjoint(gradient: Tensor) -> Tensor:
    rows, columns = gradient[:, :1], gradient[:, 1:]
    return rows.roll(1, 2).sub_(rows).add_(columns.roll(1, 3)).sub_(columns)

"""The covariance of the noise between receiver coils, from the outer part of k-space.

That part also holds signal, which is correlated between coils too. Each estimator therefore takes
a second measurement with more signal and the same noise, which bounds the signal's share.
"""

import math

import torch
from torch import Tensor

from torch_hbmap.core.tensors import compute_norm, draw_white_noise, safe_divide
from torch_hbmap.operators.algebra import Operator

# The fraction of the samples in the outer shell. A fit with coil maps uses twice as many.
_OUTER_FRACTION = 0.3
_MIN_SAMPLES_PER_COIL = 10
# The radii of the inner shell, relative to the median radius of the outer one.
_INNER_RADII = (0.35, 0.7)
_MAX_ROUND_COUNT, _FIT_ITERATION_COUNT = 5, 10
# Every round sees the same samples, so sampling error matters only for the first decision. Later
# rounds stop at the accuracy of this many samples, where the variances are within about 30%.
_REFINEMENT_SAMPLES_PER_COIL = 600
# Noise is white unless its variances certainly differ by this factor.
_MIN_VARIANCE_RATIO = 1.1
# The subtraction of the signal leaves at least this fraction of a variance.
_MIN_NOISE_FRACTION = 0.3
# Eigenvalues below this fraction of the largest belong to disconnected or duplicate coils.
_NULL_EIGENVALUE = 1e-5
# Differs from the seeds that users choose for simulated noise.
_PROBE_SEED = 0xC011


@torch.no_grad()
def estimate_coil_covariance(scan: Tensor, radii: Tensor) -> Tensor:
    """Return the `(coils, coils)` noise covariance, which is a multiple of I unless clearly not.

    Args:
        scan: `(coils, *samples)`. Samples that are zero in all coils are ignored.
        radii: The distance of each sample from the zero frequency, `(*samples)`.
    """
    is_outer = _select_outer_samples(scan, radii, _OUTER_FRACTION)
    if (count := int(is_outer.sum())) < _MIN_SAMPLES_PER_COIL * len(scan):
        return scan.new_zeros(len(scan), len(scan))
    radii = radii / radii[is_outer].median()
    is_inner = (
        (scan != 0).any(0) & ~is_outer & (radii > _INNER_RADII[0]) & (radii < _INNER_RADII[1])
    )
    shells = is_inner, is_outer
    inner, outer = (_compute_covariance(scan[:, shell]) for shell in shells)
    return _subtract_signal(outer, (inner - outer) / (_compute_growth(radii, *shells) - 1), count)


@torch.no_grad()
def refine_coil_covariance(scan: Tensor, radii: Tensor, operator: Operator) -> Tensor:
    """Return the same, from what remains of the outer shell after a least-squares fit.

    The fit also removes noise, unequally from the coils. A probe of white noise passes through the
    same filter and shows how much. Each round whitens the coils with the previous estimate.

    Args:
        scan: As for `estimate_coil_covariance`.
        radii: Likewise.
        operator: The map from an image to `scan`, with its coil maps.
    """
    covariance = estimate_coil_covariance(scan, radii)
    if not covariance.any():
        return covariance
    is_fitted = _select_outer_samples(scan, radii, 2 * _OUTER_FRACTION)
    is_outer = _select_outer_samples(scan, radii, _OUTER_FRACTION)
    shells, count = (is_fitted & ~is_outer, is_outer), int(is_outer.sum())
    probe = draw_white_noise(scan[None], _PROBE_SEED)[0] / math.sqrt(2)
    for _ in range(_MAX_ROUND_COUNT):
        whitening = compute_whitening_matrix(covariance) / covariance.diagonal().real.mean().sqrt()
        y = torch.stack([mix_coils(whitening, scan), probe]) * is_fitted
        residuals = _compute_residuals(y, operator, whitening, is_fitted)
        if is_white(covariance):
            # Signal that the fit cannot remove still grows towards the centre.
            inner, outer = (_compare_covariances(residuals[1], shell) for shell in shells)
            signal = (inner - outer) / (_compute_growth(radii, *shells) - 1)
            if is_white(_subtract_signal(outer, signal, count // 2)):
                break
        early, late = (_compare_covariances(residual, is_fitted) for residual in residuals)
        # Twice the iterations leave a quarter of the signal, relative to the noise.
        signal = (early - late) / 3
        tested_count = count if is_white(covariance) else _REFINEMENT_SAMPLES_PER_COIL * len(scan)
        correction = _subtract_signal(late, signal, tested_count)
        if is_white(correction):
            break
        colouring = torch.linalg.inv(whitening)
        covariance = colouring @ correction @ colouring.mH
    return covariance


def is_white(covariance: Tensor) -> bool:
    """Return whether a covariance matrix is a multiple of the identity."""
    return torch.equal(covariance, covariance[0, 0].expand(len(covariance)).diag())


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Return the Hermitian matrix that makes the noise white and keeps its mean variance."""
    if is_white(covariance):
        return torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    return _compute_inverse_root(covariance / covariance.diagonal().real.mean())


def mix_coils(matrix: Tensor, values: Tensor) -> Tensor:
    """Multiply `(coils, ...)` values by a `(coils, coils)` matrix."""
    return torch.einsum("ab,b...->a...", matrix.to(values.dtype), values)


def _select_outer_samples(scan: Tensor, radii: Tensor, fraction: float) -> Tensor:
    is_measured = (scan != 0).any(0)
    if not is_measured.any():
        return is_measured
    measured_radii = radii[is_measured]
    rank = math.ceil((1 - fraction) * len(measured_radii))
    return is_measured & (radii > measured_radii.kthvalue(rank).values)


def _compute_growth(radii: Tensor, is_inner: Tensor, is_outer: Tensor) -> Tensor:
    """Return the ratio of the signal's power in two shells, for the slowest decay: 1/radius²."""
    return radii[is_inner].pow(-2).mean() / radii[is_outer].pow(-2).mean()


def _compute_residuals(
    y: Tensor, operator: Operator, whitening: Tensor, is_fitted: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the residuals of a least-squares fit after half of its iterations, and after all.

    The samples of `y` are fitted as one vector, so that conjugate gradients filter them equally.
    """

    def mix_batch(values: Tensor) -> Tensor:
        return (whitening @ values.flatten(2)).view_as(values)

    mask = is_fitted.to(y.dtype)
    direction: Tensor | float = 0.0
    residual, energy, checkpoints = y, y.real.new_zeros(()), []
    for _ in range(2):
        for _ in range(_FIT_ITERATION_COUNT // 2):
            gradient = operator.adjoint(mix_batch(residual))
            previous_energy, energy = energy, compute_norm(gradient).square().sum()
            direction = gradient + safe_divide(energy, previous_energy) * direction
            change = mix_batch(operator(direction)) * mask
            residual = residual - safe_divide(energy, compute_norm(change).square().sum()) * change
        checkpoints.append(residual)
    return checkpoints[0], checkpoints[1]


def _compare_covariances(pair: Tensor, shell: Tensor) -> Tensor:
    """Return the covariance of `pair[0]` on `shell`, in the basis where that of `pair[1]` is I."""
    data, probe = (_compute_covariance(part[:, shell]) for part in pair)
    root = _compute_inverse_root(probe)
    return root.mm(data).mm(root)


def _subtract_signal(covariance: Tensor, signal: Tensor, sample_count: int) -> Tensor:
    """Return the noise's part of a sample `covariance`, given an estimate of the signal's."""
    variances, directions = torch.linalg.eigh(covariance)
    signal = (directions.mH @ signal @ directions).diagonal().real.relu().nan_to_num(math.inf)
    is_active = variances >= _NULL_EIGENVALUE * variances[-1]
    # Sample eigenvalues of white noise spread over (1 ± spread)² (Marchenko and Pastur 1967).
    spread, smallest = math.sqrt(len(variances) / sample_count), variances[is_active][0]
    white_variance = smallest / (1 - spread) ** 2
    if (variances / (1 + spread) ** 2 - 2 * signal).max() <= _MIN_VARIANCE_RATIO * white_variance:
        return torch.diag(white_variance.expand(len(variances))).to(covariance.dtype)
    variances = (variances - signal).maximum(_MIN_NOISE_FRACTION * variances).maximum(smallest)
    noise: Tensor = (directions * variances.where(is_active, 0)) @ directions.mH
    return noise


def _compute_covariance(samples: Tensor) -> Tensor:
    return samples @ samples.mH / samples.shape[1]


def _compute_inverse_root(covariance: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(covariance)
    # A direction without noise has no signal either, and must not dominate the fit.
    variances = variances.where(variances > _NULL_EIGENVALUE * variances[-1], variances[-1])
    root: Tensor = (directions * variances.rsqrt()) @ directions.mH
    return root

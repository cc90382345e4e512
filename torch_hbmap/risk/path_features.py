"""The input of the correction network: statistics of y, and of two neighbouring trials.

They depend on neither the units nor the offset of y, nor on the scale of A or of the prior.
"""

import math

import torch
from torch import Tensor, nn

from torch_hbmap.core.results import GROUP_COUNT
from torch_hbmap.core.tensors import broadcast_samples, compute_norm, count_real_values
from torch_hbmap.noise import NoiseModel
from torch_hbmap.noise.features import compute_laplacian, compute_periodicity
from torch_hbmap.noise.filters import compute_local_mean
from torch_hbmap.noise.planes import PlaneLayout, create_band_windows, pool_blocks
from torch_hbmap.risk.noise_analysis import find_complete_measurements
from torch_hbmap.risk.path import Trial, WeightPath

FEATURE_COUNT = 119
# Logarithms are limited to this magnitude, and local energies to this fraction of their mean.
_MAX_LOG, _ENERGY_FLOOR = 16.0, 1e-3


class _Field:
    """A batch of images scaled to a mean square of 1, with its spectrum and local energies."""

    def __init__(self, planes: Tensor, windows: Tensor) -> None:
        rms = _compute_rms(planes)
        self.log_energy, self.windows = 2 * rms.log(), windows
        self.values = planes * broadcast_samples(rms.reciprocal().where(rms > 0, 0.0), planes)
        self.spectrum = torch.view_as_real(torch.fft.rfft2(self.values, norm="ortho"))
        self.band_energies = self.correlate_bands(self) + 1e-9
        self.blocks = pool_blocks(self.values.square().mean(1))
        self.log_blocks = (self.blocks + _ENERGY_FLOOR).log()

    def correlate_bands(self, other: "_Field") -> Tensor:
        """Return the mean cross-spectrum in each band."""
        return (self.spectrum * other.spectrum).mean((1, 2)).flatten(1) @ self.windows

    def compute_sparsity(self) -> list[Tensor]:
        """Return how unevenly the energy is spread over values, small blocks and large blocks."""
        log_cells = (pool_blocks(self.blocks) + _ENERGY_FLOOR).log()
        return [
            _average(self.values.abs()).log(),
            _average(self.blocks.square()).log(),
            _average(self.log_blocks),
            _average(log_cells),
        ]


class PathFeatures:
    """Computes the features of each pair of trials on one path."""

    def __init__(self, path: WeightPath) -> None:
        self.path, problem = path, path.problem
        x = problem.get_image(problem.start)
        x_layout, y_layout = PlaneLayout.create(x), PlaneLayout.create(problem.y)
        assert x_layout is not None
        assert y_layout is not None
        self.x_layout, self.y_layout = x_layout, y_layout
        self.y_windows = _create_windows(y_layout.split(problem.y))
        self.x_windows, self.coverage = self.y_windows, None
        if not problem.denoising:
            self.x_windows = _create_windows(x_layout.split(x))
            # The margins that A barely measures converge slowly, and would dominate the change.
            coverage = problem.operator.adjoint(torch.ones_like(problem.y))
            coverage = compute_local_mean(problem.get_image(coverage).abs())
            peak = broadcast_samples(coverage.flatten(1).amax(1), coverage)
            self.coverage = x_layout.split((coverage / peak).square().mean(1, keepdim=True))
        self.log_gain = problem.factorisation.squared_norms.log()
        self.is_inverted = path.estimator.inverted_probes is not None
        self.is_complete = find_complete_measurements(problem)
        self.has_model = self.is_complete & (problem.noise_analysis is not None)
        self.y_curvature = _Field(_compute_curvature(y_layout.split(problem.y)), self.y_windows)
        self.constants = self._describe_problem()

    def compute(self, first: Trial, second: Trial) -> Tensor:
        """Return `(B, FEATURE_COUNT)` for the point halfway between two trials."""
        problem, step = self.path.problem, second.log_weight - first.log_weight
        log_variances = [(t.fit.rss / t.fit.residual_dof).log() for t in (first, second)]
        log_variance = 2 * self.path.estimator.initial_sigma.log()
        if not problem.sigma_known:
            log_variance = log_variance.where(self.has_model, log_variances[1])
        columns = self._describe_fits(first, second)
        columns += [log_variances[1] - log_variance, (log_variances[1] - log_variances[0]) / step]
        columns += [step, *self._describe_images(first, second, log_variance)]
        columns += [*self._describe_residual(second.fit.residual, log_variance), *self.constants]
        features = torch.cat([column.view(len(step), -1) for column in columns], 1)
        return features.nan_to_num(0.0).clamp(-_MAX_LOG, _MAX_LOG)

    def _describe_fits(self, first: Trial, second: Trial) -> list[Tensor]:
        path, step = self.path, second.log_weight - first.log_weight
        fits = first.fit, second.fit
        plain = [fit._replace(image_rss=fit.rss, image_dof=fit.residual_dof) for fit in fits]
        logits = [(fit.residual_dof / path.estimator.total_dof).logit(1e-3) for fit in fits]
        return [
            path.compute_risk_slope(*fits),
            path.compute_risk_slope(*plain),
            (logits[0] + logits[1]) / 2,
            (logits[1] - logits[0]) / step,
            (second.fit.rss / first.fit.rss).log() / step,
            (second.fit.image_rss / first.fit.image_rss).log() / step,
            (second.fit.image_rss / second.fit.rss).log() + self.log_gain * self.is_inverted,
        ]

    def _describe_images(self, first: Trial, second: Trial, log_variance: Tensor) -> list[Tensor]:
        """Compare the detail that a smaller λ adds with x, and with the response to noise."""
        problem, step = self.path.problem, second.log_weight - first.log_weight
        count = len(step)
        images = [problem.get_image(trial.solution.x[: 2 * count]) for trial in (first, second)]
        before, after = (self.x_layout.split(image) for image in images)
        x, difference = torch.lerp(before[:count], after[:count], 0.5), before - after
        fields = [
            _compute_curvature(x),
            difference[:count] * broadcast_samples(step.sign(), x),
            after[count:] - after[:count],
            difference[count:] - difference[:count],
        ]
        if self.coverage is not None:
            fields = [field * self.coverage for field in fields]
        curvature, change, response = (_Field(field, self.x_windows) for field in fields[:3])
        log_step, log_size = 2 * step.abs().log(), math.log(x[0].numel())
        log_change = change.log_energy - log_step
        # The response to a probe of the level of the noise.
        log_scale = log_variance - 2 * self.path.estimator.perturbation.log()
        log_response_change = 2 * compute_norm(fields[3]).log() - log_size - log_step + log_scale
        measured_change = 2 * compute_norm(first.fit.residual - second.fit.residual).log()
        centred = x - x.mean((2, 3, 4), keepdim=True)
        spread = _compute_rms(centred)
        levels = centred.div_(broadcast_samples(spread, x))
        squares, products = levels.square(), levels * change.values
        norms = (curvature.band_energies * change.band_energies).sqrt()
        return [
            *(field.band_energies.log() for field in (curvature, change, response)),
            curvature.correlate_bands(change) / norms,
            *(value for f in (curvature, change, response) for value in f.compute_sparsity()),
            _correlate(curvature.log_blocks, change.log_blocks),
            _correlate(response.log_blocks, change.log_blocks),
            _correlate(response.log_blocks, curvature.log_blocks),
            curvature.log_energy - log_change,
            response.log_energy + log_scale - log_change,
            log_response_change - log_change,
            2 * spread.log() - log_change,
            log_change + self.log_gain - log_variance,
            measured_change - log_size - change.log_energy - self.log_gain,
            _average(products),
            _average(products.square()).log(),
            _average(products * squares).asinh(),
            _average(squares.square()).log(),
        ]

    def _describe_residual(self, residual: Tensor, log_variance: Tensor) -> list[Tensor]:
        field, curvature = _Field(self.y_layout.split(residual), self.y_windows), self.y_curvature
        # Where y has gaps, its curvature describes the mask.
        is_complete = self.is_complete[:, None]
        return [
            field.band_energies.log(),
            *field.compute_sparsity(),
            _average(field.values**3).asinh(),
            _correlate(field.log_blocks, curvature.log_blocks),
            (curvature.log_energy - log_variance).where(self.is_complete, 0.0),
            curvature.band_energies.log().where(is_complete, 0.0),
        ]

    def _describe_problem(self) -> list[Tensor]:
        problem = self.path.problem
        planes, x = self.y_layout.split(problem.y), problem.get_image(problem.start)
        is_repeated = (planes[..., 1:] == planes[..., :-1]).to(planes.dtype)
        texture = torch.stack([*self.y_curvature.compute_sparsity(), _average(is_repeated)], 1)
        of_y = torch.cat([texture, compute_periodicity(planes.flatten(1, 2))], 1)
        of_model = planes.new_zeros(len(planes), 2 * GROUP_COUNT + 4)
        if problem.noise_analysis is not None:
            of_model = _describe_noise_model(problem.noise_analysis.model)
        settings = (
            problem.denoising,
            problem.sigma_known,
            self.is_inverted,
            problem.likelihood.quadratic,
            planes.shape[3] == 1,
            planes.shape[2] > 1,
            planes.shape[1] > 1,
            problem.degree - 1,
            # The statistics of images beyond this size are no more reliable.
            math.log(min(count_real_values(problem.y), 128**2) / 128**2),
        )
        return [
            of_y.where(self.is_complete[:, None], 0.0),
            of_model.where(self.has_model[:, None], 0.0),
            self.has_model.to(planes.dtype),
            (problem.measurement_count / count_real_values(x)).log(),
            planes.new_tensor(settings).expand(len(planes), -1),
        ]


def _describe_noise_model(model: NoiseModel) -> Tensor:
    variances = model.spectrum.mean(2)
    summaries = [
        (variances.amax(1) / variances.amin(1)).log(),
        _average((model.modulation - 1).square()).sqrt().log1p(),
        *(_average(mask.to(variances.dtype)).sqrt() for mask in (model.outliers, model.saturated)),
    ]
    spectra = [model.spectrum.mean(1).log(), model.spectrum_error.mean(1).log()]
    return torch.cat([*spectra, torch.stack(summaries, 1)], 1)


def _create_windows(planes: Tensor) -> Tensor:
    """Return the matrix that averages a flattened spectrum of `planes` over each band."""
    windows = create_band_windows((planes.shape[3], planes.shape[4]), planes)
    windows = windows / windows.sum((1, 2), keepdim=True).clamp_min(1e-3)
    return windows.flatten(1).repeat_interleave(2, 1).T


def _compute_curvature(planes: Tensor) -> Tensor:
    return compute_laplacian(planes.flatten(0, 2)).view(planes.shape)


def _compute_rms(values: Tensor) -> Tensor:
    return compute_norm(values) / math.sqrt(values[0].numel())


def _average(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


def _correlate(first: Tensor, second: Tensor) -> Tensor:
    first, second = (v.flatten(1) - _average(v)[:, None] for v in (first, second))
    return nn.functional.cosine_similarity(first, second, eps=1e-2)

"""Training examples for the weight correction: features along a path, with the loss in PSNR."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from degradations import Sampler
from imperfect_operators import crop_margin
from inverse_problems import Batch
from scipy.interpolate import Akima1DInterpolator
from torch import Tensor

from torch_hbmap.core.tensors import list_samples
from torch_hbmap.problem import Problem
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.estimates import Regularisation
from torch_hbmap.risk.adaptation import create_variants
from torch_hbmap.risk.path import Trial, WeightPath
from torch_hbmap.risk.path_features import PathFeatures
from torch_hbmap.solvers import PrimalDual
from torch_hbmap.solvers.driver import Driver

#: The changes of log w at which each example holds the loss.
OFFSETS = torch.linspace(-3, 3, 31)
MAX_PSNR = 70.0
MAX_TRIAL_COUNT, REFINEMENT_ITERATIONS = 9, 40
DRIVER = Driver(PrimalDual(), tol=3e-3, max_iter=200)


class Example(NamedTuple):
    """The pairs of trials on the path of one sample."""

    features: Tensor  #: `(pairs, FEATURE_COUNT)`
    losses: Tensor  #: `(pairs, len(OFFSETS))`: dB below the best weight
    midpoints: Tensor  #: log w, relative to the best weight
    labels: list[str]


@torch.no_grad()
def trace_batch(batch: Batch, sampler: Sampler) -> list[Example]:
    model = batch.prior, batch.likelihood, batch.nonnegative
    problem = build_problem(batch.y, batch.operator, batch.sigma, *model)
    with warnings.catch_warnings(action="ignore"):
        variants = list(
            create_variants(replace(problem, adaptive_data_term=batch.likelihood.adaptive), DRIVER)
        )
    return [e for variant in variants for e in trace_variant(batch, *variant, sampler)]


def trace_variant(
    batch: Batch, problem: Problem, members: Tensor, sampler: Sampler
) -> list[Example]:
    """Move down and then up from the pilot's weight, each time until the PSNR clearly falls."""
    path = WeightPath(problem, DRIVER, ~members)
    extractor, count = PathFeatures(path), len(members)

    def compute_psnr(trial: Trial, active: Tensor) -> Tensor:
        """Continue the inexact solve of `trial`, and score it."""
        weight = Regularisation.from_weight(trial.log_weight.exp(), problem.sigma)
        warm, limits = trial.solution.truncate_batch(count), REFINEMENT_ITERATIONS * active
        x = problem.get_image(DRIVER(problem, weight, warm=warm, skip=~active, max_iter=limits).x)
        error = crop_margin(x, (x.shape[2] - batch.truth.shape[2]) // 2) - batch.truth
        low, high = batch.truth.flatten(1).aminmax(dim=1)
        psnr = 10 * ((high - low).square() / error.square().flatten(1).mean(1)).log10()
        return psnr.clamp_max(MAX_PSNR)

    best = pilot_psnr = compute_psnr(path.pilot, members)
    points, pairs, active = [(path.pilot.log_weight, pilot_psnr, members)], [], members
    for direction, max_drop in ((-1, 2.0), (1, 0.8)):
        trial, psnr = path.pilot, pilot_psnr
        distance = torch.zeros_like(best)  # from the best weight so far
        if direction > 0:  # a search rarely moves up if the best weight is below the pilot's
            is_drawn = sampler.draw_uniform(count) < 0.2
            active = members & (is_drawn | (best < pilot_psnr + 0.15))
        for index in range(MAX_TRIAL_COUNT):
            if not active.any():
                break
            step = direction * (0.5 + 0.7 * sampler.draw_uniform(count))
            step = path.first_step if index == 0 and direction < 0 else step
            following = path.run_trial(trial, step, ~active)
            pairs.append((trial.log_weight + step / 2, extractor.compute(trial, following), active))
            next_psnr = compute_psnr(following, active)
            points.append((following.log_weight, next_psnr, active))
            distance = (distance + step.abs()) * (next_psnr < best + 0.02)
            best = best.maximum(next_psnr.where(active, best))
            is_past = (next_psnr < best - max_drop) & (next_psnr < psnr)
            trial, psnr, active = following, next_psnr, active & ~is_past & (distance < 1.6)
    examples = []
    for index in list_samples(members):
        curve, rows = (
            [(a[index], b[index]) for a, b, mask in items if mask[index]]
            for items in (points, pairs)
        )
        if np.isfinite(np.array(curve)).all():
            examples.append(create_example(sorted(curve), rows, batch.labels[index]))
    return examples


def create_example(
    curve: list[tuple[Tensor, Tensor]], rows: list[tuple[Tensor, Tensor]], labels: list[str]
) -> Example:
    """Interpolate the PSNR over log w, and continue any fall at the ends along its tangent."""
    knots, psnrs = np.array(curve, dtype=float).T
    spline = Akima1DInterpolator(knots, psnrs, method="makima")
    grid = np.linspace(knots[0], knots[-1], 200)
    midpoints, features = map(torch.stack, zip(*rows, strict=True))
    queries = (midpoints[:, None] + OFFSETS).numpy()
    inside = queries.clip(knots[0], knots[-1])
    values = spline(inside) + np.minimum(spline(inside, 1) * (queries - inside), 0)
    losses = torch.from_numpy(spline(grid).max() - values).float().relu()
    return Example(features, losses, midpoints - grid[spline(grid).argmax()], labels)

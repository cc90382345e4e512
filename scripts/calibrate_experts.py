"""Fit the constants of FieldOfExperts' default scale and λ, on held-out training images.

Each simulated problem is solved on a grid of scales and thresholds. The constants then minimise the
interpolated loss of PSNR against the best grid point. They belong in calibration.py.
"""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from expert_cases import Case, draw_case
from measured import DATA_DIRECTORY
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb
from torch_hbmap.api.convex_stage import run_convex_stage
from torch_hbmap.priors.experts.calibration import (
    CALIBRATION,
    Calibration,
    Features,
    compute_scale_and_threshold,
    extract_features,
)
from torch_hbmap.priors.smooth import ConvexSummary
from torch_hbmap.problem.construction import build_problem
from torch_hbmap.problem.estimates import Regularisation
from torch_hbmap.solvers.driver import Driver

# Half the extent of the grid, in log scale and in log threshold.
GRID_RADII = (0.75, 1.05)


class Record(NamedTuple):
    kind: str
    features: Features
    centre: Tensor  #: the scale and the threshold at the centre of the grid
    psnr: Tensor  #: by scale and threshold
    convex_psnr: float


class RecordingPrior(hb.FieldOfExperts):
    def choose_parameters(self, summary: ConvexSummary) -> tuple[Tensor, Tensor]:
        self.features = extract_features(summary, self._is_rgb(summary.x))
        return super().choose_parameters(summary)


def compute_psnr(x: Tensor, truth: Tensor) -> Tensor:
    return -10 * (x - truth).abs().square().flatten(1).mean(1).log10()


@torch.no_grad()
def solve_grid(case: Case, grid_size: int, device: str) -> Record:
    prior, truth = RecordingPrior().to(device), case.truth.to(device)
    inputs = case.y.to(device), case.operator.to(device), None, hb.TotalVariation(), hb.Gaussian()
    problem, _ = run_convex_stage(build_problem(*inputs), prior, hb.AutoLambda())
    convex_psnr = compute_psnr(problem.start, truth)
    centre = torch.cat([1.8 * 10 ** (-convex_psnr / 20), 1.2 * prior.features.weight])
    offsets = torch.linspace(-1, 1, grid_size, device=device)
    grid = torch.cartesian_prod(offsets, offsets) * offsets.new_tensor(GRID_RADII)
    scale, threshold = (centre * grid.exp()).unbind(1)
    problem = problem.select_samples(torch.zeros_like(scale, dtype=torch.int64))
    solution = Driver(hb.QuasiNewton(), 1e-3, 36)(
        replace(problem, prior_scale=scale),
        Regularisation.from_weight(scale * threshold, problem.sigma),
    )
    psnr = compute_psnr(solution.x, truth).view(grid_size, grid_size).cpu()
    features = Features(*(values.cpu() for values in prior.features))
    return Record(case.kind, features, centre.cpu(), psnr, convex_psnr.item())


def compute_losses(records: Sequence[Record], calibration: Calibration) -> Tensor:
    """Return the dB below the best grid point. Outside the grid, the loss grows linearly."""
    features = Features(*map(torch.cat, zip(*(r.features for r in records), strict=True)))
    parameters = torch.stack(compute_scale_and_threshold(features, calibration), 1)
    positions = (parameters / torch.stack([r.centre for r in records])).log()
    positions = positions / torch.tensor(GRID_RADII)
    psnr, inside = torch.stack([r.psnr for r in records]), positions.clamp(-1, 1)
    interpolated = functional.grid_sample(
        psnr[:, None], inside.flip(1)[:, None, None], "bicubic", "border", align_corners=True
    )
    return psnr.amax((1, 2)) - interpolated.flatten() + (positions - inside).abs().sum(1) / 2


def fit_calibration(records: Sequence[Record]) -> Calibration:
    calibration = Calibration(*(torch.tensor(values, requires_grad=True) for values in CALIBRATION))
    optimizer = torch.optim.Adam(calibration, 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        # The logarithm discounts the problems on which total variation's rule has failed.
        loss = compute_losses(records, calibration).clamp_min(-0.1).log1p().mean()
        (loss + 1e-2 * torch.cat(calibration).square().sum()).backward()
        optimizer.step()
    return Calibration(*(tuple(round(v, 2) for v in values.tolist()) for values in calibration))


def print_fit(records: Sequence[Record]) -> None:
    calibration = fit_calibration(records)
    print(calibration, "\n| Problem | Count | Mean loss | Median loss | Gain over TV |")
    for kind in dict.fromkeys(record.kind for record in records):
        selected = [record for record in records if record.kind == kind]
        losses = compute_losses(selected, calibration)
        gains = torch.stack([r.psnr.max() - r.convex_psnr for r in selected]) - losses
        cells = (f"{value:.2f}" for value in (losses.mean(), losses.median(), gains.mean()))
        print(f"| {kind} | {len(selected)} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case_count", type=int, default=50)
    parser.add_argument("--grid_size", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore", hb.ConvergenceWarning)
    grey, colour = (
        [hb.io.read(path) for path in hb.io.find(Path(DATA_DIRECTORY, name))[::10]]
        for name in ("bsd400", "bsd_colour")
    )
    cases = (draw_case(seed, grey, colour) for seed in range(options.case_count))
    print_fit([solve_grid(case, options.grid_size, options.device) for case in cases])


if __name__ == "__main__":
    main()

"""PSNR that the default loses against the best fixed weight, on random mixtures of degradations.

The `report` set shares no image, seed or blur kernel with `development` or with the training of
the noise network. The `held-out` set adds to each mixture a kind that neither of them contains.
"""

import argparse
import json
import math
import statistics
import time
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from degradations import HELD_OUT_KINDS, Sampler, degrade_measurement, resize_image, select_kinds
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb

IMAGE_SIZE = 128
#: A PSNR above this many dB counts as exact.
MAX_PSNR = 45.0
#: The first seed and the number of cases.
SPLITS = {"development": (10**6, 200), "report": (2 * 10**6, 300), "held-out": (3 * 10**6, 60)}


class Case(NamedTuple):
    y: Tensor
    operator: hb.Operator
    truth: Tensor
    labels: list[str]

    def compute_psnr(self, x: Tensor) -> float:
        peak = float(self.truth.max() - self.truth.min())
        return min(hb.metrics.psnr(x, self.truth, peak, batched=False), MAX_PSNR)


@cache
def list_images(split: str, colour: bool) -> list[Path]:
    """`development` uses every tenth training crop, which the noise network's training omits."""
    if split == "development":
        return list(hb.io.find("data:bsd_colour" if colour else "data:bsd400"))[::10]
    names = ["set3c"] if colour else ["bsd68", "set11"]
    return [path for name in names for path in hb.io.find(f"data:{name}")]


def create_kernel(family: str, width: float, angle: float) -> Tensor:
    """Return a 17×17 kernel with a standard deviation of about `width`."""
    rows, columns = torch.meshgrid(*[torch.arange(-8.0, 9)] * 2, indexing="ij")
    along = rows * math.cos(angle) + columns * math.sin(angle)
    across = columns * math.cos(angle) - rows * math.sin(angle)
    radius = torch.hypot(rows, columns)
    kernels = {
        "Gaussian": torch.exp(-0.5 * (radius / width) ** 2),
        "box": (1.7 * width + 0.5 - rows.abs().maximum(columns.abs())).clamp(0, 1),
        "disc": (2 * width + 0.5 - radius).clamp(0, 1),
        "Moffat": (1 + (radius / (1.5 * width)) ** 2) ** -3,
        "elliptical": torch.exp(-0.5 * ((along / 1.3) ** 2 + (1.4 * across) ** 2) / width**2),
    }
    return kernels[family]


def draw_blur(sampler: Sampler, split: str) -> tuple[hb.Operator, hb.Operator, list[str]]:
    """Return the true operator, the assumed one and their labels."""
    families = ["Gaussian", "box"] if split == "development" else ["disc", "Moffat", "elliptical"]
    family, width = sampler.choice(families), sampler.uniform(0.8, 2.2)
    angle, labels, assumed_width, boundary = sampler.uniform(0, math.pi), ["blur"], width, "reflect"
    if sampler.draw_flag(0.25):
        assumed_width, labels = width * sampler.uniform(0.85, 1.3), [*labels, "wrong kernel"]
    if sampler.draw_flag(0.15):
        boundary, labels = "circular", [*labels, "wrong boundary"]
    true = hb.Blur(create_kernel(family, width, angle), "reflect")
    return true, hb.Blur(create_kernel(family, assumed_width, angle), boundary), labels


def create_case(split: str, index: int) -> Case:
    sampler = Sampler(SPLITS[split][0] + index)
    task = sampler.choices(["denoising", "blur", "CT", "inpainting"], [58, 32, 5, 5])[0]
    extra_kinds = {HELD_OUT_KINDS[index % len(HELD_OUT_KINDS)]} if split == "held-out" else set()
    task = "denoising" if extra_kinds & {"sharpened", "rotated"} else task
    path = sampler.choice(list_images(split, task == "denoising" and sampler.draw_flag(0.3)))
    truth = sampler.draw_crop(hb.io.read(path)[None].float() / 255, IMAGE_SIZE)
    if truth.shape[1] == 1 and sampler.draw_flag(0.2):  # a dark background, as in fluorescence
        truth = truth**2.5 / truth.max() ** 2.5
    operator: hb.Operator = hb.Identity()
    clean, labels, scale, sigma = truth, [task], 1.0, sampler.draw_log_uniform(0.012, 0.18)
    if task == "blur":
        true_operator, operator, labels = draw_blur(sampler, split)
        clean, sigma = true_operator(truth), sampler.draw_log_uniform(0.003, 0.04)
    elif task == "CT":  # the measurement comes from a grid that is twice as fine
        view_count = sampler.randint(20, 60)
        angles, offsets = torch.arange(view_count) * 180 / view_count, torch.arange(128) - 63.5
        fine = truth * (torch.hypot(offsets[:, None], offsets) < 58)
        truth, operator = resize_image(fine, (64, 64)), hb.Radon(64, angles)
        # The shift by half a fine pixel aligns the two rotation axes.
        clean = hb.Radon(128, angles)(
            functional.avg_pool2d(functional.pad(fine, (0, 1, 0, 1)), 2, 1)
        )
        clean = (clean + (clean.roll(1, 3) + clean.roll(-1, 3)) / 2)[..., ::2] / 4
        scale, sigma = float(clean.max()), sampler.draw_log_uniform(0.001, 0.02)
    elif task == "inpainting":
        operator = hb.Inpainting(sampler.draw_uniform(*truth.shape[2:]) < sampler.uniform(0.4, 0.9))
        sigma /= 2
    kinds = select_kinds(sampler, truth, task == "denoising") | extra_kinds
    clean, _, y = degrade_measurement(sampler, clean / scale, kinds, sigma)
    truth = clean if task == "denoising" else truth
    return Case(255 * scale * y, operator, 255 * truth, labels + sorted(kinds))


def search_fixed_weight(case: Case) -> tuple[float, float]:
    """Return the best PSNR and its weight, by a pattern search that uses no rule."""
    unit = float(case.y.diff().abs().mean())

    @cache
    def compute_score(exponent: float) -> float:
        return case.compute_psnr(
            hb.reconstruct(case.y, case.operator, 1.0, rule=unit * 2**exponent).x
        )

    best = -1.0
    for step in (2, 1, 0.5, 0.25):
        while abs(best) < 12:
            neighbour = max(best - step, best + step, key=compute_score)
            if compute_score(neighbour) <= compute_score(best) + 1e-3:
                break
            best = neighbour
    return compute_score(best), unit * 2**best


def format_row(name: str, losses: list[float]) -> str:
    within = statistics.fmean(loss <= 0.5 for loss in losses)
    means = statistics.fmean(losses), statistics.fmean(max(loss, 0) for loss in losses)
    return (
        f"| {name} | {len(losses)} | {means[0]:.2f} | {means[1]:.2f} | {within:.0%} | "
        f"{sum(loss > 2 for loss in losses)} | {max(losses):.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SPLITS)
    parser.add_argument("--cache", type=Path, help="a JSON file that stores the best fixed weights")
    parser.add_argument("--only", default="", help="a label that each case must have")
    parser.add_argument("--list-above", type=float, default=math.inf, help="a loss in dB")
    options = parser.parse_args()
    warnings.simplefilter("ignore", hb.ConvergenceWarning)  # unconverged results are scored too
    stored = options.cache and options.cache.exists()
    oracles = json.loads(options.cache.read_text()) if stored else {}
    losses, seconds = defaultdict(list), 0.0
    for index in range(SPLITS[options.split][1]):
        case, key = create_case(options.split, index), f"{options.split} {index}"
        if options.only and options.only not in case.labels:
            continue
        if key not in oracles:
            oracles[key] = search_fixed_weight(case)
            if options.cache:
                options.cache.write_text(json.dumps(oracles))
        (best_psnr, best_weight), start = oracles[key], time.process_time()
        result = hb.reconstruct(case.y, case.operator)
        seconds += time.process_time() - start
        loss = best_psnr - case.compute_psnr(result.x)
        for label in ("all", *case.labels):
            losses[label].append(loss)
        if loss > options.list_above:
            ratio = result.weight.item() / best_weight
            print(f"{key}: {loss:.2f} of {best_psnr:.1f} dB, weight × {ratio:.2f}, {case.labels}")
    print("| Cases with | Count | Mean loss | Gains as 0 | Within 0.5 dB | Over 2 dB | Worst |")
    print("|---" * 7 + "|")
    for label, values in sorted(losses.items(), key=lambda item: -len(item[1])):
        print(format_row(label, values))
    print(f"The default took {seconds:.1f} s of CPU time.")


if __name__ == "__main__":
    main()

"""Random inverse problems with imperfect data and operators, for training the weight correction."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import imperfect_operators as operators
import torch
from degradations import Sampler, blur_image, degrade_measurement, select_training_kinds
from scenes import SCENE_KINDS, SceneLibrary, draw_phantom
from torch import Tensor

import torch_hbmap as hb

type Shapes = dict[tuple[int, ...], int]

# Each table maps a choice to its relative frequency.
SHAPES: Shapes = {
    (32, 32): 5,
    (64, 64): 45,
    (80, 80): 25,
    (112, 112): 18,
    (4096,): 3,
    (16, 32, 32): 4,
}
DENOISING_SHAPES = SHAPES | {(64, 64): 15, (80, 80): 15, (112, 112): 35, (128, 128): 20}
SMALL_PLANES: Shapes = {(64, 64): 45, (80, 80): 20, (112, 112): 35}
LARGE_PLANES: Shapes = {(112, 112): 60, (128, 128): 40}
PHOTOGRAPHS = {"photo": 80, "detailed": 20}
SPECIMENS = {"photo": 15, "field": 10, "spots": 25, "filaments": 25, "phantom": 25}
PRIORS: dict[Callable[[], hb.Prior], int] = {
    hb.TotalVariation: 83,
    lambda: hb.L1(hb.FiniteDifference()): 3,
    lambda: hb.L1(hb.Wavelet()): 8,
    lambda: hb.L1(hb.UndecimatedWavelet()): 2,
    lambda: hb.SquaredL2(hb.FiniteDifference()): 3,
    hb.TGV: 1,
}


class Task(NamedTuple):
    create_setup: Callable[[Sampler, tuple[int, ...]], operators.Setup]
    sigma_range: tuple[float, float]
    shapes: Shapes = SHAPES
    scene_kinds: dict[str, int] = SCENE_KINDS
    #: Degradations that are added to the mixture, each with its probability.
    extra_kinds: tuple[tuple[str, float], ...] = ()
    ideal_rate: float = 0.3  #: the probability of no other degradation than those
    noiseless_rate: float = 0.03
    colour_rate: float | None = None  #: by default, 0.2 for denoising and otherwise 0.04
    phantom_rate: float = 0.0  #: above 0 for tomography
    #: The range of the width of a blur that belongs to the true image, as that of a lens does.
    softness: tuple[float, float] | None = None


TASKS = {
    "denoising": Task(operators.create_denoising, (0.005, 0.3), DENOISING_SHAPES, ideal_rate=0.15),
    "blur": Task(operators.create_blur, (0.0015, 0.06)),
    "CT": Task(operators.create_tomography, (0.0005, 0.04), noiseless_rate=0.12, phantom_rate=0.35),
    "inpainting": Task(operators.create_inpainting, (0.004, 0.12)),
    "downsampling": Task(operators.create_downsampling, (0.002, 0.08)),
    "photograph": Task(
        operators.create_denoising,
        (0.005, 0.2),
        LARGE_PLANES,
        PHOTOGRAPHS,
        (("correlated", 0.25), ("enlarged", 0.15)),
        0.25,
    ),
    "fluorescence": Task(
        partial(operators.create_denoising, blur_rate=0.8),
        (0.015, 0.2),
        LARGE_PLANES,
        SPECIMENS,
        (("photons", 0.8), ("photomultiplier", 0.3), ("colour camera", 0.6)),
        0.9,
    ),
    "defocus": Task(
        partial(operators.create_blur, error_rate=0.6),
        (0.002, 0.03),
        SMALL_PLANES,
        PHOTOGRAPHS,
        ideal_rate=0.6,
    ),
    "camera shake": Task(
        operators.create_camera_shake,
        (0.0008, 0.015),
        SMALL_PLANES,
        PHOTOGRAPHS,
        (("correlated", 0.4), ("photons", 0.3), ("8 bits", 0.6)),
        0.85,
    ),
    "scanner": Task(
        operators.create_scanner,
        (0.0005, 0.015),
        extra_kinds=(("stripes", 0.15),),
        ideal_rate=0.7,
        noiseless_rate=0.35,
        phantom_rate=0.6,
    ),
    "hand-held camera": Task(
        operators.create_camera_shake,
        (0.0015, 0.015),
        SMALL_PLANES,
        PHOTOGRAPHS,
        (("photons", 0.7), ("colour camera", 0.75), ("8 bits", 0.7)),
        0.9,
        softness=(0.5, 1.3),
    ),
    "simulated scan": Task(
        partial(operators.create_scanner, factors=(1,)),
        (0.0005, 0.01),
        SMALL_PLANES,
        {"head": 1},
        ideal_rate=0.9,
        noiseless_rate=0.6,
        phantom_rate=0.2,
    ),
    "soft defocus": Task(
        partial(operators.create_blur, error_rate=0.65),
        (0.002, 0.012),
        SMALL_PLANES,
        {"photo": 70, "phantom": 15, "texture": 15},
        ideal_rate=0.85,
        softness=(0.1, 0.8),
    ),
    "enlargement": Task(
        operators.create_denoising,
        (0.025, 0.16),
        {(128, 128): 1},
        {"photo": 1},
        (("enlarged", 1.0),),
        0.85,
    ),
    "colour camera": Task(
        operators.create_denoising,
        (0.01, 0.12),
        LARGE_PLANES,
        {"photo": 1},
        (("colour camera", 0.6), ("photons", 0.3)),
        0.7,
        colour_rate=0.5,
    ),
}
DENOISING_TASKS = {"denoising", "photograph", "fluorescence", "enlargement", "colour camera"}
#: The tasks of a "mixed" batch. The others stress cases that are common in measured data.
MIXED_TASKS = {"denoising": 38, "blur": 42, "CT": 9, "inpainting": 8, "downsampling": 3}


class Batch(NamedTuple):
    y: Tensor
    operator: hb.Operator
    truth: Tensor
    sigma: Tensor | None
    prior: hb.Prior
    likelihood: hb.Likelihood
    nonnegative: bool
    labels: list[list[str]]


def draw_batch(sampler: Sampler, scenes: SceneLibrary, name: str, count: int) -> Batch:
    """Draw samples that share an operator and a model, each with its own image and degradations."""
    name = sampler.draw_key(MIXED_TASKS) if name == "mixed" else name
    task = TASKS[name]
    is_ct = task.phantom_rate > 0
    denoising = name in DENOISING_TASKS
    shape, scenes = sampler.draw_key(task.shapes), scenes._replace(kinds=task.scene_kinds)
    shape = shape if len(shape) == 2 or name in ("denoising", "blur") else (64, 64)
    shape = (min(shape[0], sampler.choice([40, 48, 64])),) * 2 if is_ct else shape
    colour_rate = task.colour_rate or (0.2 if denoising else 0.04)
    colour = len(shape) == 2 and not is_ct and sampler.draw_flag(colour_rate)
    prior = sampler.draw_key(PRIORS)() if len(shape) == 2 else hb.TotalVariation()
    operator, draw_measure, margin = task.create_setup(sampler, shape)
    gain = sampler.draw_log_uniform(1e-4, 3e-2) if not denoising and sampler.draw_flag(0.04) else 0

    samples, labels = [], []
    for _ in range(count // (1 + colour)):
        x = scenes.draw_image(sampler, tuple(length + 2 * margin for length in shape), colour)
        x = blur_image(x, sampler.uniform(*task.softness)) if task.softness else x
        if is_ct:
            x = draw_phantom(sampler, shape[0]) if sampler.draw_flag(task.phantom_rate) else x
            offsets = torch.arange(shape[0]) - (shape[0] - 1) / 2
            x = x * (torch.hypot(offsets[:, None], offsets) < 0.46 * shape[0])
        measure, errors = draw_measure()
        clean = measure(x)
        scale = float(clean.max()) + 1e-6 if is_ct else 1.0
        sigma = sampler.draw_log_uniform(*task.sigma_range)
        sigma *= 1e-4 if sampler.draw_flag(task.noiseless_rate) else 1
        is_ideal = gain or sampler.draw_flag(task.ideal_rate)
        kinds = set() if is_ideal else select_training_kinds(sampler, x, denoising)
        kinds |= {kind for kind, chance in task.extra_kinds if sampler.draw_flag(chance)}
        if name == "colour camera" and colour and "colour camera" not in kinds:
            kinds.add("demosaiced")
        clean, noisy, y = degrade_measurement(sampler, clean / scale, kinds, sigma)
        if gain:
            y = gain * torch.poisson(clean.relu() / gain, sampler.generator) / scale
        elif sampler.draw_flag(0.1) or "8 bits" in kinds:
            noisy, y = (255 * noisy).round() / 255, (255 * y).round() / 255
        given_sigma = (noisy - clean).std() * sampler.draw_log_uniform(0.85, 1.15)
        truth = clean if denoising else operators.crop_margin(x, margin)
        samples.append((scale * y, truth, scale * given_sigma[None]))
        labels.append([name, *errors, *sorted(kinds)])
    y, truth, sigmas = map(torch.cat, zip(*samples, strict=True))
    likelihood = hb.Poisson(gain) if gain else hb.Gaussian(adaptive=sampler.draw_flag(0.93))
    is_known = not denoising and sampler.draw_flag(0.15)
    nonnegative = bool(gain) or sampler.draw_flag(0.04)
    return Batch(
        y, operator, truth, sigmas if is_known else None, prior, likelihood, nonnegative, labels
    )

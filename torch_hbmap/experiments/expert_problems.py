"""The random inverse problems that the field of experts is trained on.

Each has AᴴA = S·F⁻¹·diag(power)·F·S + diag(mask), with signs S and the Fourier transform F, and
only one of the two terms is non-zero. A batch therefore mixes operators, each with an exact prox.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_hbmap.operators.gram import LinearMap

#: The largest noise level, in grey levels of 255.
MAX_SIGMA = 55
_TV_ITERATION_COUNT = 50
# The fractions of images that are made smoother than photographs, and piecewise constant.
_MAGNIFIED_FRACTION, _QUANTISED_FRACTION = 0.1, 0.06


class _Task(Enum):
    DENOISING = auto()
    DEBLURRING = auto()
    FOURIER_SAMPLING = auto()
    RANDOM_PROJECTION = auto()
    INPAINTING = auto()
    DEMOSAICING = auto()


class _TaskSettings(NamedTuple):
    """How often a task is drawn, and its scale s = scale·(σ/4)^exponent·exp(slope·severity).

    σ and s are in grey levels of 255, and the severity is uniform in [-½, ½].
    """

    grey_frequency: float
    colour_frequency: float
    scale: float
    exponent: float
    slope: float


# The scales were learned together with a smaller model. In denoising, s = σ.
_TASKS = {
    _Task.DENOISING: _TaskSettings(8, 8, 4.0, 1.0, 0.0),
    _Task.DEBLURRING: _TaskSettings(2, 2, 12.0, 0.4, 0.7),
    _Task.FOURIER_SAMPLING: _TaskSettings(2, 0, 23.0, 0.1, 1.0),
    _Task.RANDOM_PROJECTION: _TaskSettings(3, 1, 19.0, 0.12, 0.8),
    _Task.INPAINTING: _TaskSettings(1, 1, 26.0, 0.1, 0.9),
    _Task.DEMOSAICING: _TaskSettings(0, 4, 14.0, 0.35, 0.0),
}


class TrainingProblems(NamedTuple):
    """A batch of RGB problems. A grey one has three equal channels, whose luma is the image."""

    truth: Tensor
    back_projection: Tensor  #: Aᴴy
    start: Tensor  #: the total-variation solution
    power: Tensor
    signs: Tensor
    mask: Tensor
    sigma: Tensor
    scale: Tensor
    is_grey: Tensor

    def extract_luma(self) -> "TrainingProblems":
        """Return the equivalent one-channel problems of a grey batch."""
        truth, back_projection, start = (math.sqrt(3) * image[:, :1] for image in self[:3])
        return self._replace(
            truth=truth, back_projection=back_projection, start=start, mask=self.mask[:, :1]
        )

    def create_resolvent(self, step: Tensor) -> LinearMap:
        """Return the map (I + step·AᴴA)⁻¹."""
        gains, factors = 1 / (1 + step * self.power), self.signs / (1 + step * self.mask)
        return lambda x: factors * _apply_filter(self.signs * x, gains)


def draw_problems(images: Tensor, seeds: Sequence[int]) -> TrainingProblems:
    """Draw one problem for each grey or RGB image with peak 1. It depends on its seed alone."""
    rows = [_draw_problem(image.cpu(), seed) for image, seed in zip(images, seeds, strict=True)]
    columns = (torch.stack(column).to(images.device) for column in zip(*rows, strict=True))
    problems = TrainingProblems(*columns)
    return problems._replace(start=_solve_total_variation(problems))


def _draw_problem(image: Tensor, seed: int) -> TrainingProblems:
    generator, shape = torch.Generator().manual_seed(seed), image.shape[1:]

    def draw_uniform() -> float:
        return torch.rand((), generator=generator).item()

    is_grey = bool((image == image[:1]).all())
    frequencies = [s.grey_frequency if is_grey else s.colour_frequency for s in _TASKS.values()]
    index = torch.multinomial(torch.tensor(frequencies).float(), 1, generator=generator)
    task, severity = list(_TASKS)[int(index)], draw_uniform()
    if task is _Task.DENOISING:
        sigma = 4 + (MAX_SIGMA - 4) * draw_uniform()
    else:
        sigma = 0.5 * 24 ** draw_uniform()
    settings = _TASKS[task]
    scale = settings.scale * (sigma / 4) ** settings.exponent
    scale *= math.exp(settings.slope * (severity - 0.5))
    if not is_grey and task not in (_Task.DENOISING, _Task.DEMOSAICING):
        scale *= 1.3  # luma has √3 times the contrast of one channel

    truth = image.mT if shape[0] == shape[1] and draw_uniform() < 0.5 else image
    truth = _augment_image(truth, generator, draw_uniform)
    truth = (truth - truth.mean((1, 2), keepdim=True)).expand(3, -1, -1)
    noise = sigma / 255 * torch.randn(truth.shape, generator=generator)
    if is_grey:
        truth, noise = truth / math.sqrt(3), noise[:1] / math.sqrt(3)
    power, signs, mask = _draw_operator(task, shape, severity, generator, draw_uniform)
    # Aᴴy = AᴴAx + Aᴴn, and Aᴴn is distributed as (AᴴA)^½·n.
    back_projection = mask * (truth + noise) + signs * (
        _apply_filter(signs * truth, power) + _apply_filter(signs * noise, power.sqrt())
    )
    start = torch.zeros_like(truth) if task is _Task.RANDOM_PROJECTION else back_projection
    scalars = (torch.full((1, 1, 1), value) for value in (sigma / 255, scale / 255, is_grey))
    return TrainingProblems(truth, back_projection, start, power, signs, mask, *scalars)


def _augment_image(
    image: Tensor, generator: torch.Generator, draw_uniform: Callable[[], float]
) -> Tensor:
    """Give some images the statistics of micrographs, or of phantoms and drawings."""
    choice, (height, width) = draw_uniform(), image.shape[1:]
    if choice >= _MAGNIFIED_FRACTION + _QUANTISED_FRACTION:
        return image
    is_quantised = choice >= _MAGNIFIED_FRACTION
    # Quantising on a finer grid gives anti-aliased edges.
    oversampling = 2 if is_quantised and draw_uniform() < 0.5 else 1
    factor = oversampling * (1.3 + 1.2 * draw_uniform())
    if is_quantised:
        image, factor = functional.avg_pool2d(image, 2, ceil_mode=True), 3 * factor
    image = functional.interpolate(image[None], scale_factor=factor, mode="bicubic")[0]
    image = image[:, : oversampling * height, : oversampling * width]
    if not is_quantised:
        return image
    luma, level_count = image.mean(0), 2 + int(4 * draw_uniform())
    labels = torch.bucketize(luma, torch.linspace(*luma.aminmax(), level_count + 1)[1:-1])
    palette = image.flatten(1)[:, torch.randint(luma.numel(), (level_count,), generator=generator)]
    palette = palette + 0.8 * draw_uniform() * torch.rand(level_count, generator=generator)
    return functional.avg_pool2d(palette[:, labels], oversampling)


def _draw_operator(
    task: _Task,
    shape: torch.Size,
    severity: float,
    generator: torch.Generator,
    draw_uniform: Callable[[], float],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the power spectrum, the signs and the mask."""
    rows, columns = torch.fft.fftfreq(shape[0])[:, None], torch.fft.rfftfreq(shape[1])[None]
    squared_radius = rows**2 + columns**2
    power, signs, mask = torch.zeros_like(squared_radius), torch.ones(shape), torch.zeros(3, *shape)
    sampling_ratio, uniform = 0.5 * 0.16**severity, torch.rand(2, *shape, generator=generator)
    # Uniform, and equal at opposite frequencies, so that a real image has a real projection.
    symmetric = (uniform[0] + uniform[0].flip(0, 1).roll((1, 1), (0, 1))).frac()
    symmetric = symmetric[:, : columns.shape[1]]
    match task:
        case _Task.DENOISING:
            mask += 1
        case _Task.DEBLURRING if draw_uniform() < 0.5:
            power = torch.exp(-((2 * math.pi * (0.6 + 1.4 * severity)) ** 2) * squared_radius)
        case _Task.DEBLURRING:  # camera shake: a path with random acceleration
            path = torch.randn(12, 2, 1, 1, generator=generator).cumsum(0).cumsum(0)
            path = path - path.mean(0)
            path = path * (1 + 2 * severity) / path.std()
            response = torch.exp(2j * math.pi * (path[:, 0] * rows + path[:, 1] * columns)).mean(0)
            power = response.abs().square() * torch.exp(-6 * squared_radius)
        case _Task.FOURIER_SAMPLING:
            power = (symmetric < sampling_ratio * (0.5 + 0.03 / (squared_radius + 1e-3))).float()
        case _Task.RANDOM_PROJECTION:
            power, signs = (symmetric < sampling_ratio).float(), (uniform[1] < 0.5) * 2.0 - 1
        case _Task.INPAINTING:
            mask += uniform[1] < 1.5 * sampling_ratio
        case _Task.DEMOSAICING:
            row, column = (int(2 * draw_uniform()) for _ in range(2))
            colours = ((torch.arange(shape[0]) + row) % 2)[:, None]
            colours = colours + (torch.arange(shape[1]) + column) % 2
            mask += colours == torch.arange(3)[:, None, None]
    return power[None], signs[None], mask


def _solve_total_variation(problems: TrainingProblems) -> Tensor:
    """Over-relaxed primal-dual iterations (Chambolle and Pock 2011) at a typical weight."""
    is_denoising = problems.mask.amin((1, 2, 3), keepdim=True) == 1
    weight = problems.sigma.square() / (0.07 + problems.sigma) * torch.where(is_denoising, 1.2, 0.5)
    weight = weight * torch.where(problems.is_grey, 1.0, 1.3)
    step = torch.where(is_denoising, 0.2, 0.03 / weight)
    apply_resolvent, offset = problems.create_resolvent(step), step * problems.back_projection
    x = estimate = problems.start
    dual = x.new_zeros(2, *x.shape)
    for _ in range(_TV_ITERATION_COUNT):
        divergence = dual[0] - dual[0].roll(1, 2) + dual[1] - dual[1].roll(1, 3)
        estimate = apply_resolvent(x + offset + divergence)
        point = 2 * estimate - x
        ascent = dual + (torch.stack([point.roll(-1, 2), point.roll(-1, 3)]) - point) / 8
        length = ascent.square().sum((0, 2))[:, None].sqrt()
        projected = ascent / (length / (step * weight)).clamp_min(1)
        x, dual = x.lerp(estimate, 1.8), dual.lerp(projected, 1.8)
    return estimate


def _apply_filter(x: Tensor, gains: Tensor) -> Tensor:
    filtered: Tensor = torch.fft.irfft2(gains * torch.fft.rfft2(x), x.shape[-2:])
    return filtered

"""Seeded simulation of what cameras, microscopes and file formats do to a measurement.

Images are `(1, C, *spatial)` with values near [0, 1].
"""

import io
import math
import random
from collections.abc import Callable, Collection

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

#: Each kind with its probability in a mixture. The noise network is trained on these.
TRAINING_KINDS = {
    "photons": 0.3,
    "varying": 0.08,
    "unequal channels": 0.25,
    "correlated": 0.25,
    "stripes": 0.06,
    "enlarged": 0.12,
    "demosaiced": 0.3,
    "grey as colour": 0.08,
    "clipped": 0.15,
    "JPEG": 0.15,
    "impulses": 0.12,
    "masked": 0.06,
}
#: These are used only to report generalisation.
HELD_OUT_KINDS = ("speckle", "heavy tails", "sharpened", "rotated", "WebP")
_COLOUR_KINDS = {"unequal channels", "demosaiced", "grey as colour"}
#: These change the ground truth, which is only possible for denoising.
_RESAMPLING_KINDS = {"enlarged", "demosaiced", "grey as colour", "masked", "sharpened", "rotated"}


class Sampler(random.Random):
    """A seeded source of random parameters and tensors."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def draw_flag(self, probability: float) -> bool:
        return self.random() < probability

    def draw_key[T](self, frequencies: dict[T, int]) -> T:
        return self.choices(list(frequencies), list(frequencies.values()))[0]

    def draw_log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def draw_crop(self, image: Tensor, size: int) -> Tensor:
        top, left = (self.randint(0, length - size) for length in image.shape[2:])
        return image[..., top : top + size, left : left + size]


def select_kinds(sampler: Sampler, x: Tensor, denoising: bool) -> set[str]:
    """Draw a mixture of the training kinds that apply to `x`."""
    kinds = {kind for kind, chance in TRAINING_KINDS.items() if sampler.draw_flag(chance)}
    kinds -= set() if x.shape[1] == 3 else _COLOUR_KINDS
    kinds -= set() if denoising else _RESAMPLING_KINDS
    return kinds if x.ndim == 4 else kinds - {"JPEG", "stripes"}


def select_training_kinds(sampler: Sampler, x: Tensor, denoising: bool) -> set[str]:
    """Draw a mixture, and add the variations of its kinds that the benchmark does not contain."""
    kinds = select_kinds(sampler, x, denoising)
    if sampler.draw_flag(0.35 if kinds & {"correlated", "demosaiced", "enlarged"} else 0.02):
        kinds.add("second scale")
    if "photons" in kinds and sampler.draw_flag(0.3):
        kinds.add("photomultiplier")
    return kinds


def filter_radially(x: Tensor, compute_gain: Callable[[Tensor], Tensor], aspect: float) -> Tensor:
    """Filter periodically, with a gain that depends on the frequency in cycles per pixel."""
    radius = torch.fft.rfftfreq(x.shape[-1]) * aspect
    if x.ndim == 4:
        radius = torch.hypot(torch.fft.fftfreq(x.shape[2])[:, None] / aspect, radius)
    axes = tuple(range(2, x.ndim))
    return torch.fft.irfftn(torch.fft.rfftn(x, dim=axes) * compute_gain(radius), x.shape[2:])


def blur_image(x: Tensor, width: float) -> Tensor:
    """Convolve with a Gaussian of standard deviation `width`, with mirrored boundaries."""
    margin = min(math.ceil(3 * width), min(x.shape[2:]) - 1)
    taps = torch.exp(-0.5 * (torch.arange(-margin, margin + 1) / width) ** 2)
    x = functional.pad(x, [margin] * 2 * (x.ndim - 2), mode="reflect")
    for axis in range(2, x.ndim):
        x = x.unfold(axis, len(taps), 1) @ (taps / taps.sum())
    return x


def resize_image(x: Tensor, shape: Collection[int], mode: str = "bilinear") -> Tensor:
    mode = mode if x.ndim == 4 or mode == "nearest" else "linear" if x.ndim == 3 else "trilinear"
    return functional.interpolate(x, tuple(shape), mode=mode)


def compress_image(x: Tensor, file_format: str, quality: int) -> Tensor:
    pixels = (255 * x[0]).round().clamp(0, 255).byte().movedim(0, -1).squeeze(-1)
    file, image = io.BytesIO(), Image.fromarray(pixels.numpy())
    image.save(file, file_format, quality=quality)
    decoded = np.atleast_3d(np.array(Image.open(file).convert(image.mode), np.float32))
    return torch.from_numpy(decoded).movedim(-1, 0)[None] / 255


def demosaic_image(x: Tensor) -> Tensor:
    """Sample an RGGB mosaic, and interpolate it bilinearly."""
    sites = torch.zeros_like(x)
    for channel, row, column in ((0, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 1)):
        sites[:, channel, row::2, column::2] = 1
    return x.where(sites > 0, blur_image(x * sites, 0.4) / blur_image(sites, 0.4))


def simulate_colour_camera(sampler: Sampler, pair: Tensor) -> Tensor:
    """Demosaic the noise of a clean and a noisy image, and smooth its chroma, as cameras do.

    A grey image becomes one channel of the result, and the other channels contribute noise only.
    """
    clean, noise = pair[:1], pair[1:] - pair[:1]
    is_grey, channel = clean.shape[1] == 1, sampler.randrange(3)
    if is_grey:
        levels = noise.std() * (0.4 * sampler.draw_normal(1, 3, 1, 1)).exp()
        others = levels * sampler.draw_normal(1, 3, *clean.shape[2:])
        noise = others.index_copy(1, torch.tensor([channel]), noise)
    noise = demosaic_image(noise)
    luma = (noise * torch.tensor([0.3, 0.59, 0.11])[:, None, None]).sum(1, keepdim=True)
    chroma = blur_image(noise - luma, sampler.draw_log_uniform(0.4, 2.5))
    luma = luma + sampler.uniform(-0.8, 0.8) * (luma - blur_image(luma, 0.8))
    noise = blur_image(luma + sampler.uniform(0.8, 2.5) * chroma, sampler.uniform(0.2, 0.6))
    return torch.cat([clean, clean + 1.5 * (noise[:, [channel]] if is_grey else noise)])


def rotate_image(x: Tensor, angle: float) -> Tensor:
    cosine, sine = math.cos(angle), math.sin(angle)
    matrix = torch.tensor([[[cosine, -sine, 0], [sine, cosine, 0]]])
    grid = functional.affine_grid(matrix.expand(len(x), 2, 3), list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def draw_noise(sampler: Sampler, x: Tensor, kinds: Collection[str], sigma: float) -> Tensor:
    """Draw the sensor's noise for the clean measurement `x`, with a level of about `sigma`."""
    noise, mean = sigma * sampler.draw_normal(*x.shape), x.relu().mean() + 1e-3
    if "heavy tails" in kinds:
        noise = noise * (-(1 - sampler.draw_uniform(*x.shape)).log()).sqrt()
    if "speckle" in kinds:
        noise = noise * x / mean
    if "photons" in kinds:
        gain = (sigma * sampler.draw_log_uniform(1, 4)) ** 2 / mean
        counts = torch.poisson(x.relu() / gain, sampler.generator)
        read_noise = sampler.draw_log_uniform(0.05, 1) if sampler.draw_flag(0.5) else 0
        if "photomultiplier" in kinds:  # each photon has a random gain, and the detector a lag
            spread = (sampler.uniform(0.1, 0.7) / counts.clamp_min(1)).log1p().sqrt()
            counts = counts * (spread * (sampler.draw_normal(*x.shape) - spread / 2)).exp()
        photon_noise = gain * counts - x.relu()
        if "photomultiplier" in kinds:
            photon_noise = photon_noise.lerp(photon_noise.roll(1, -1), 0.4 * sampler.random() ** 2)
        noise = photon_noise + read_noise * noise
    if "varying" in kinds:
        field = sampler.draw_normal(1, 1, *[sampler.randint(2, 4)] * (x.ndim - 2))
        noise = noise * resize_image(0.6 * field, x.shape[2:], "bicubic").exp()
    if "unequal channels" in kinds:
        noise = noise * (0.7 * sampler.draw_normal(1, 3, 1, 1)).exp()
    if "correlated" in kinds:
        width, floor = sampler.draw_log_uniform(0.3, 1.5), sampler.draw_log_uniform(0.03, 0.7)
        floor, power = floor * sampler.draw_flag(0.7), sampler.choice([2, 2, 1.5, 3])
        aspect = sampler.draw_log_uniform(0.5, 2) if sampler.draw_flag(0.25) else 1.0
        filtered = filter_radially(
            noise, lambda radius: floor + torch.exp(-((4.44 * width * radius) ** power)), aspect
        )
        noise = filtered * noise.std() / (filtered.std() + 1e-12)
    if "second scale" in kinds:
        width, power = sampler.draw_log_uniform(0.8, 3.5), sampler.uniform(0.5, 2)
        other = filter_radially(
            sampler.draw_normal(*x.shape),
            lambda radius: (1 + (6 * width * radius) ** 2) ** -power,
            1.0,
        )
        noise = noise + sampler.draw_log_uniform(0.2, 0.8) * noise.std() * other / other.std()
    if "stripes" in kinds:
        shape = sampler.choice([(x.shape[2], 1), (1, x.shape[3])])
        noise = noise + sigma * sampler.draw_log_uniform(0.2, 1.5) * sampler.draw_normal(*shape)
    return noise


def degrade_measurement(
    sampler: Sampler, x: Tensor, kinds: Collection[str], sigma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clean measurement after any resampling, and y before and after impulses."""
    shape = x.shape[2:]
    if "enlarged" in kinds:
        factor = sampler.choice([2, sampler.uniform(1.2, 3)])
        x = x[(..., *(slice(round(length / factor)) for length in shape))]
    pair = torch.cat([x, x + draw_noise(sampler, x, kinds, sigma)])
    if "colour camera" in kinds:
        pair = simulate_colour_camera(sampler, pair)
    if "demosaiced" in kinds:
        pair = demosaic_image(pair)
    if "grey as colour" in kinds:
        pair = pair[:, 1:2].repeat(1, 3, 1, 1)
    if "clipped" in kinds:
        pair = pair.clamp(0, float(x.flatten().quantile(sampler.uniform(0.6, 0.98))))
    if "enlarged" in kinds:
        pair = resize_image(pair, shape, sampler.choice(["nearest", "bilinear", "bicubic"]))
    if "rotated" in kinds:
        pair = rotate_image(pair, sampler.uniform(0.05, 0.7))
    if "sharpened" in kinds:
        pair = pair + sampler.uniform(0.5, 1.5) * (pair - blur_image(pair, 1.0))
    clean, noisy = pair.split(1)
    for file_format in ("JPEG", "WebP"):
        if file_format in kinds:
            quality = sampler.randint(50, 95)
            clean, noisy = clean.clamp(0, 1), compress_image(noisy, file_format, quality)
    y = noisy
    if "impulses" in kinds:
        is_impulse = sampler.draw_uniform(1, 1, *shape) < sampler.draw_log_uniform(3e-4, 0.06)
        uniform, peak = sampler.draw_uniform(1, 1, *shape), max(float(noisy.max()), 1.0)
        hot = sampler.draw_log_uniform(1, 4) * (0.5 + uniform)
        values = sampler.choice([uniform, uniform.round(), torch.ones(()), hot])
        y = noisy.where(~is_impulse, peak * values)
    if "masked" in kinds:
        mask = torch.zeros(shape)
        starts = [sampler.randint(0, length // 3) for length in shape]
        ends = [sampler.randint(2 * length // 3, length) for length in shape]
        mask[tuple(map(slice, starts, ends))] = 1
        clean, noisy, y = clean * mask, noisy * mask, y * mask
    return clean, noisy, y

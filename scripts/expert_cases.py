"""Random problems on held-out training images, to which the default parameters are fitted."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb
from torch_hbmap.operators.algebra import Diagonal

SIZE = 64
KINDS = (
    *("denoising", "denoising", "correlated noise", "photon noise", "blur", "blur", "wrong kernel"),
    *("sensing", "sensing", "sensing", "inpainting", "Fourier lines", "Radon", "downsampling"),
    *("RGB denoising", "RGB blur", "RGB sensing", "demosaicing", "channels", "complex"),
    *("signal", "volume"),
)


class Case(NamedTuple):
    kind: str
    truth: Tensor
    operator: hb.Operator
    y: Tensor


def draw_log_uniform(low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def draw_image(images: Sequence[Tensor]) -> Tensor:
    """Crop an 8-bit image. Some crops are smoother or darker than photographs."""
    image = random.choice(images)[None] / 255
    if random.random() < 0.3:
        image = functional.interpolate(image, scale_factor=random.uniform(1.2, 2), mode="bicubic")
    row, column = (random.randrange(size - SIZE) for size in image.shape[2:])
    image = image[..., row : row + SIZE, column : column + SIZE].clamp(0, 1)
    if random.random() < 0.25:
        squares = torch.linspace(-1, 1, SIZE).square()
        image = image * torch.sigmoid(40 * (random.uniform(0.4, 1) - squares[:, None] - squares))
    return image


def draw_volume(images: Sequence[Tensor], size: int = 16) -> Tensor:
    """Return nested random regions, each filled with an obliquely extruded image."""
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, size)] * 3, indexing="ij"), -1)
    volume = torch.zeros(1, 1, size, size, size)
    for threshold in (-math.inf, 0.0, 0.5):
        coordinates = (grid @ torch.linalg.qr(torch.randn(3, 2)).Q).flatten(0, 1)[None] / 3
        texture = functional.grid_sample(draw_image(images), coordinates, align_corners=True)
        field = functional.interpolate(torch.randn(1, 1, 4, 4, 4), size, mode="trilinear")
        volume = texture.view_as(volume).where(field > threshold, volume)
    return volume


def create_gaussian_kernel(width: float) -> Tensor:
    radius = math.ceil(3 * width)
    profile = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / width) ** 2)
    return profile[:, None] * profile


def draw_kernel() -> Tensor:
    if (choice := random.random()) < 0.3:
        return create_gaussian_kernel(random.uniform(0.8, 3))
    if choice < 0.45:
        return torch.ones(2 * [random.choice((5, 7, 9))])
    path = torch.randn(60, 2).cumsum(0).cumsum(0)
    path = path - path.mean(0)
    path = path * random.uniform(4, 9) / path.abs().max()
    profiles = torch.exp(-2 * (path[..., None] - torch.arange(-10, 11)) ** 2)
    return profiles[:, 0].T @ profiles[:, 1]


def draw_case(seed: int, grey: Sequence[Tensor], colour: Sequence[Tensor]) -> Case:
    random.seed(seed)
    torch.manual_seed(seed)
    kind, shape = KINDS[seed % len(KINDS)], (SIZE, SIZE)
    is_colour = kind.startswith("RGB") or kind in ("demosaicing", "channels")
    truth = draw_image(colour if is_colour else grey)
    operator: hb.Operator = hb.Identity()
    sigma = draw_log_uniform(0.7, 12) / 255
    match kind.removeprefix("RGB "):
        case "blur" | "wrong kernel":
            kernel = draw_kernel()
            operator = hb.Blur(kernel, "circular")
        case "sensing":
            operator = hb.CompressiveSensing(shape, draw_log_uniform(0.07, 0.6), seed)
            sigma *= random.random() < 0.6
        case "inpainting":
            operator = hb.Inpainting(torch.rand(shape) < random.uniform(0.15, 0.8))
        case "demosaicing":
            parity = torch.arange(SIZE) % 2
            mask = parity[:, None] + parity == torch.arange(3).view(1, 3, 1, 1)
            operator = Diagonal(mask.float())
        case "Fourier lines":
            distance = (torch.arange(SIZE) - SIZE // 2).abs()
            lines = torch.rand(SIZE) < random.uniform(0.1, 0.35) + torch.exp(-(distance**2) / 100)
            operator = hb.MRI(lines[:, None].expand(shape))
        case "Radon":
            operator = hb.Radon(SIZE, torch.linspace(0, 180, random.randint(16, 70))[:-1])
            sigma *= 15
        case "downsampling":
            operator = hb.Downsample(2)
        case _:
            sigma = draw_log_uniform(4, 60) / 255
    if kind in ("complex", "Fourier lines"):
        phase = functional.interpolate(torch.randn(1, 1, 3, 3), SIZE, mode="bicubic")
        truth = torch.polar(truth, phase)
    elif kind == "channels":
        truth = torch.cat([truth[:, : random.choice((1, 3))], truth[:, 2:] + draw_image(grey)], 1)
    elif kind == "signal":
        truth = truth[:, :, ::16].flatten(2)
    elif kind == "volume":
        truth = draw_volume(grey)

    clean = operator(truth)
    noise = torch.randn_like(clean) * (math.sqrt(2) if clean.is_complex() else 1)
    if kind == "correlated noise":
        noise = hb.Blur(create_gaussian_kernel(random.uniform(0.45, 0.9)), "circular")(noise)
        noise = 0.5 * noise / noise.std()
    elif kind == "photon noise":
        truth = clean = truth ** random.uniform(1, 2.5)
        noise = noise * (truth / truth.mean()).sqrt()
    elif kind == "wrong kernel":
        clean = hb.Blur(kernel * (1 + 0.25 * torch.randn_like(kernel)).relu(), "circular")(truth)
        sigma /= 2
    return Case(kind, truth, operator, clean + sigma * noise)

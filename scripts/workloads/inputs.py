"""Inputs in 0-255 from images that ship in scikit-image, and one operator of each class."""

from functools import cache

import torch
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.cli.operators import RandomInpainting, RandomLinesMRI

BATCH, COLOUR, ODD, LARGE, VOLUME = "256×32×32", "321×481 RGB", "509×509", "2048×2048", "32×96×96"
SMALL_INPUTS = (BATCH, COLOUR, ODD, VOLUME)
ALL_INPUTS = (*SMALL_INPUTS, LARGE)


@cache
def load_input(name: str) -> Tensor:
    if name == COLOUR:
        return hb.io.read("skimage:rocket")[None, :, 50:371, 80:561].contiguous()
    camera = hb.io.read("skimage:camera")[0]
    if name == BATCH:
        return camera.unfold(0, 32, 32).unfold(1, 32, 32).reshape(256, 1, 32, 32)
    if name == VOLUME:  # a crop that moves by one row for each plane
        return torch.stack([camera[90 + k : 186 + k, 180:276] for k in range(32)])[None, None]
    if name == ODD:
        return camera[None, None, :509, :509].contiguous()
    tiles = [hb.io.read(f"skimage:{tile}")[0] for tile in ("camera", "brick", "moon", "gravel")]
    rows = [torch.cat([tile.rot90(turns) for tile in tiles], 1) for turns in range(4)]
    return torch.cat(rows)[None, None]


def draw_noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def simulate_measurement(operator: hb.Operator, x: Tensor, sigma: float, seed: int = 1) -> Tensor:
    """Return Ax plus white noise of standard deviation `sigma` in each real component."""
    clean = operator(x)
    if clean.is_complex():
        return clean + sigma * torch.view_as_complex(draw_noise(*clean.shape, 2, seed=seed))
    return clean + sigma * draw_noise(*clean.shape, seed=seed)


def create_kernel(x: Tensor) -> Tensor:
    """Return a random blur kernel of width 9 for images and 5 for volumes."""
    kernel = draw_noise(*[9 if x.ndim == 4 else 5] * (x.ndim - 2)).square()
    return kernel / kernel.sum()


def create_coil_maps(x: Tensor, coil_count: int = 8) -> Tensor:
    """Return smooth sensitivities over the last two axes, with unit power at each pixel."""
    rows, columns = (torch.linspace(-1, 1, size) for size in x.shape[-2:])
    centres = 1.5 * torch.exp(2j * torch.pi * torch.arange(coil_count) / coil_count)
    maps = 1 / (rows[:, None] + 1j * columns - centres[:, None, None])
    return maps / maps.norm(dim=0)


def get_sigma(operator_name: str, x: Tensor) -> float:
    """Return the noise level. For line integrals it is about 1% of their mean."""
    return {"Identity": 20.0, "Radon": 1.2 * x.shape[-1]}.get(operator_name, 4.0)


#: For each operator, its factory from x and the names of its inputs.
OPERATORS = {
    "Identity": (lambda x: hb.Identity(), ALL_INPUTS),
    "CompressiveSensing": (lambda x: hb.CompressiveSensing(x.shape[2:]), ALL_INPUTS),
    "Inpainting": (lambda x: RandomInpainting(x.shape[2:]), SMALL_INPUTS),
    "Blur": (lambda x: hb.Blur(create_kernel(x)), ALL_INPUTS),
    "Blur circular": (lambda x: hb.Blur(create_kernel(x), "circular"), (BATCH, ODD)),
    "Blur reflect": (lambda x: hb.Blur(create_kernel(x), "reflect"), (BATCH, COLOUR)),
    "Downsample": (lambda x: hb.Downsample(2, shape=x.shape[2:]), (BATCH, COLOUR)),
    "BlockSensing": (lambda x: hb.BlockSensing(draw_noise(272, 1089) / 33, x.shape[2:]), (ODD,)),
    "Matrix": (lambda x: hb.Matrix(draw_noise(400, 1024) / 32, x.shape[2:]), (BATCH,)),
    "MRI": (lambda x: RandomLinesMRI(x.shape[2:]), (BATCH, VOLUME)),
    "MRI 8 coils": (
        lambda x: hb.MRI(RandomLinesMRI(x.shape[2:]).mask, create_coil_maps(x)),
        (BATCH, ODD),
    ),
    "Radon": (lambda x: hb.Radon(x.shape[2], torch.arange(0.0, 180, 4)), (BATCH, ODD)),
}


def create_operator(name: str, x: Tensor) -> hb.Operator:
    return OPERATORS[name][0](x)

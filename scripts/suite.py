"""The 19 simulated settings on which rules for λ are compared. Images are in 0-255."""

from collections.abc import Iterator

import torch
from torch import Tensor

import torch_hbmap as hb
from torch_hbmap.cli.operators import RandomInpainting, RandomLinesMRI


def create_gaussian_kernel(width: float) -> Tensor:
    radius = round(3 * width)
    profile = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / width) ** 2)
    return profile[:, None] * profile


def list_settings(
    shape: tuple[int, int], boundary: str = "circular", seed: int = 0
) -> Iterator[tuple[str, hb.Operator, float]]:
    """Yield the name, operator and σ of each setting."""
    for sigma in (5, 25, 50):
        yield "denoising", hb.Identity(), sigma
    for ratio, sigma in ((0.5, 3.16), (0.5, 10), (0.25, 1), (0.25, 10), (0.1, 1), (0.1, 5)):
        yield f"sensing {ratio}", hb.CompressiveSensing(shape, ratio, seed), sigma
    for sigma in (0.56, 2, 6):
        yield "box blur", hb.Blur(torch.ones(9, 9), boundary), sigma
    for width, sigma in ((1.6, 2), (3, 2), (1.6, 10)):
        yield f"Gaussian blur {width}", hb.Blur(create_gaussian_kernel(width), boundary), sigma
    for fraction, sigma in ((0.5, 2), (0.2, 5)):
        yield f"inpainting {fraction}", RandomInpainting(shape, fraction, seed), sigma
    for sigma in (2, 10):
        yield "Fourier lines", RandomLinesMRI(shape, 0.25, seed), sigma

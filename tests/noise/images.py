"""Test images in 0-255, none of which the noise network was trained on, and their degradations."""

import torch

import torch_hbmap as hb
from tests.catalogue import draw_normal


def load_image(name="camera", size=128):
    return hb.io.read(f"skimage:{name}")[None, :, 60 : 60 + size, 160 : 160 + size].float()


def draw_noise(like, seed=0):
    return draw_normal(*like.shape, seed=seed).float()


def draw_counts(mean):
    return torch.poisson(mean.relu(), torch.Generator().manual_seed(0))


def draw_mask(like, fraction):
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(5)) < fraction


def create_blur(width, boundary="reflect"):
    radius = round(3 * width)
    taps = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / width) ** 2)
    return hb.Blur(taps[:, None] * taps, boundary)

"""Clean signals, images and volumes for training: photographs and synthetic scenes near [0, 1]."""

import math
from typing import NamedTuple, Self

import torch
from degradations import Sampler, blur_image, filter_radially, resize_image
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb

#: Each kind of grey scene, with its relative frequency.
SCENE_KINDS = {
    "photo": 46,
    "detailed": 16,
    "texture": 12,
    "field": 8,
    "spots": 6,
    "filaments": 5,
    "phantom": 7,
}


class SceneLibrary(NamedTuple):
    photos: list[Tensor]  #: grey or RGB, at least 144 pixels wide and high
    textures: list[Tensor]
    kinds: dict[str, int] = SCENE_KINDS

    @classmethod
    def load(cls, directories: list[str], sampler: Sampler) -> Self:
        """Read 8-bit photographs. Every tenth is omitted, so that it can be used for validation."""
        paths = [
            path
            for directory in directories
            for index, path in enumerate(hb.io.find(directory))
            if index % 10
        ]
        photos = [hb.io.read(path)[None].float() / 255 for path in paths]
        return cls(photos, [create_dead_leaves(sampler) for _ in range(24)])

    def draw_image(self, sampler: Sampler, shape: tuple[int, ...], colour: bool = False) -> Tensor:
        """Draw a signal, a square image or a volume of square planes, with a random tone curve."""
        if len(shape) == 1:
            x = self._draw_signal(sampler, shape[0])
        elif len(shape) == 3:
            x = self._draw_volume(sampler, shape[0], shape[1])
        else:
            x = (self._draw_colour if colour else self._draw_grey)(sampler, shape[0])
        x = 1 - x.clamp_max(1) if sampler.draw_flag(0.2) else x
        x = x.relu() ** sampler.uniform(1, 3.5) if sampler.draw_flag(0.3) else x
        return (x / (x.max() + 1e-3) if sampler.draw_flag(0.5) else x).contiguous()

    def _draw_grey(self, sampler: Sampler, size: int) -> Tensor:
        kind = sampler.draw_key(self.kinds)
        if kind == "field":
            x = draw_field(sampler, size)
            return sampler.choice([x, (4 * x).floor() / 4, (2 * x - 1).abs(), (2 * x - 1).relu()])
        if kind in ("phantom", "head"):
            return (draw_phantom if kind == "phantom" else draw_head_phantom)(sampler, size)
        if kind in ("spots", "filaments"):
            x = (draw_spots if kind == "spots" else draw_filaments)(sampler, size)
            x = blur_image(x, sampler.draw_log_uniform(0.6, 3))
            background = blur_image(self._draw_crop(sampler, size), sampler.uniform(0.3, 4))
            return x / (x.max() + 1e-6) + sampler.uniform(0, 0.4) * background
        if kind == "detailed":  # the crop with the fewest flat regions, tiled by mirroring
            stride = sampler.choice([1, 1, 2]) if size <= 128 else 1
            crops = [
                self._draw_crop(sampler, stride * (size // 2 + 1))[..., ::stride, ::stride]
                for _ in range(6)
            ]
            x = max(crops, key=lambda crop: float((crop.diff().abs() + 0.004).log().mean()))
            return functional.pad(x, [0, size - x.shape[3]] * 2, mode="reflect")
        source = sampler.choice(self.textures if kind == "texture" else self.photos)
        zoom = sampler.uniform(0.4, 1.85) if kind == "texture" or sampler.draw_flag(0.3) else 1
        x = sampler.draw_crop(source, min(round(size * zoom), *source.shape[2:])).mean(1, True)
        if zoom != 1:
            mode, antialias = ("bicubic", True) if sampler.draw_flag(0.7) else ("bilinear", False)
            x = functional.interpolate(x, size, mode=mode, antialias=antialias).clamp(0, 1)
        if kind == "texture" and sampler.draw_flag(0.6):  # shading and grain belong to the scene
            grain = blur_image(sampler.draw_normal(*x.shape), sampler.uniform(0.3, 1.2))
            strength = sampler.draw_log_uniform(0.01, 0.1) * (3 * math.pi * x).sin().square()
            x = (0.8 * x + 0.2 * self._draw_crop(sampler, size) + strength * grain).relu()
        return x.rot90(sampler.randrange(4), (2, 3))

    def _draw_crop(self, sampler: Sampler, size: int) -> Tensor:
        return sampler.draw_crop(sampler.choice(self.photos), size).mean(1, keepdim=True)

    def _draw_colour(self, sampler: Sampler, size: int) -> Tensor:
        photos = [photo for photo in self.photos if photo.shape[1] == 3]
        if photos and sampler.draw_flag(0.5):
            x = sampler.draw_crop(sampler.choice(photos), round(size * sampler.uniform(0.5, 1)))
            x = resize_image(x, (size, size), "bicubic").clamp(0, 1)
            return x if sampler.draw_flag(0.5) else sampler.draw_crop(sampler.choice(photos), size)
        x, *tints = (self._draw_grey(sampler, size) for _ in range(4))
        tinted = blur_image(torch.cat(tints, 1), 0.8) * (0.5 + x)
        return torch.lerp(x, tinted, sampler.draw_log_uniform(0.05, 1))

    def _draw_signal(self, sampler: Sampler, length: int) -> Tensor:
        """Follow a path through a scene, at a random magnification."""
        x = self._draw_grey(sampler, 96)
        x = torch.stack([x[..., ::2, :], x[..., 1::2, :].flip(3)], 3).flatten(2)
        count = round(length / sampler.choice([1, 1, sampler.draw_log_uniform(1, 60)]))
        return resize_image(x[..., :count], (length,), sampler.choice(["linear", "nearest"]))

    def _draw_volume(self, sampler: Sampler, depth: int, size: int) -> Tensor:
        """Multiply three scenes, each of which is constant along a different axis."""
        first, second, third = (self._draw_grey(sampler, size) for _ in range(3))
        x = (0.3 + second[..., :depth, :, None]) * (0.3 + third[..., :depth, None, :])
        return (x * first[:, :, None]) ** sampler.uniform(0.5, 1) / 1.3


def create_dead_leaves(sampler: Sampler) -> Tensor:
    """Return a texture of overlapping ellipses."""
    image, largest = torch.full((384, 384), 0.5), sampler.draw_log_uniform(4, 40)
    aspect = sampler.draw_log_uniform(1, 6)
    for _ in range(round(30_000 * aspect**0.5 / largest**1.3)):
        inside = draw_ellipse(sampler, largest * sampler.draw_log_uniform(0.2, 1), aspect)
        (top, left), size = (sampler.randrange(288) for _ in range(2)), len(inside)
        image[top : top + size, left : left + size].masked_fill_(inside, sampler.random())
    return image[None, None, 32:288, 32:288]


def draw_ellipse(sampler: Sampler, radius: float, aspect: float) -> Tensor:
    """Return the mask of an ellipse at a random angle, in its bounding square."""
    offsets, angle = (
        torch.arange(-math.ceil(radius), math.ceil(radius)),
        sampler.uniform(0, math.pi),
    )
    along = offsets[:, None] * math.cos(angle) + offsets * math.sin(angle)
    across = offsets * math.cos(angle) - offsets[:, None] * math.sin(angle)
    return torch.hypot(along, aspect * across) < radius


def draw_phantom(sampler: Sampler, size: int) -> Tensor:
    """Draw a few constant ellipses and rectangles on black, with or without antialiasing."""
    factor = sampler.choice([1, 3])
    side = factor * size
    x = torch.zeros(side, side)
    for index in range(sampler.randint(2, 12)):
        radius = side * (sampler.uniform(0.3, 0.45) if index < 2 else sampler.uniform(0.04, 0.25))
        inside = draw_ellipse(sampler, radius, sampler.draw_log_uniform(1, 1.4 + index / 2))
        inside = inside | sampler.draw_flag(0.15)
        top, left = (round((side - len(inside)) * sampler.triangular()) for _ in range(2))
        x[top : top + len(inside), left : left + len(inside)].masked_fill_(inside, sampler.random())
    return functional.avg_pool2d(x[None, None], factor)


def draw_head_phantom(sampler: Sampler, size: int) -> Tensor:
    """Draw a phantom of low contrast inside a thin, bright elliptical shell."""
    offsets = torch.linspace(-1, 1, 3 * size)
    axes, thickness = [sampler.uniform(0.6, 0.92) for _ in range(2)], sampler.uniform(0.03, 0.12)
    outer, inner = (
        torch.hypot(offsets[:, None] / (axes[0] - margin), offsets / (axes[1] - margin)) < 1
        for margin in (0, thickness)
    )
    outer, inner = (functional.avg_pool2d(mask[None, None].float(), 3) for mask in (outer, inner))
    interior = sampler.uniform(0.1, 0.5) * (0.5 + draw_phantom(sampler, size))
    return outer - inner * (1 - interior)


def draw_field(sampler: Sampler, size: int) -> Tensor:
    """Draw a smooth Gaussian field, scaled to [0, 1]."""
    slope, cutoff = sampler.uniform(1, 2.5), sampler.draw_log_uniform(1.5 / size, 0.5)
    x = filter_radially(
        sampler.draw_normal(1, 1, size, size),
        lambda radius: (radius + 0.01) ** -slope * torch.exp(-((radius / cutoff) ** 2)) + 1e-9,
        sampler.draw_log_uniform(0.6, 1.6),
    )
    return (x - x.min()) / (x.max() - x.min())


def draw_spots(sampler: Sampler, size: int) -> Tensor:
    is_spot = sampler.draw_uniform(1, 1, size, size) < sampler.draw_log_uniform(0.001, 0.05)
    return is_spot * sampler.draw_normal(size, size).exp()


def draw_filaments(sampler: Sampler, size: int) -> Tensor:
    """Draw the level lines of one field, with the brightness of another."""
    phase = sampler.draw_log_uniform(5, 30) * draw_field(sampler, size)
    return phase.sin() ** 16 * draw_field(sampler, size) ** 2

"""Random operators for training, each with simulated true operators that differ from it."""

import math
import warnings
from collections.abc import Callable
from functools import cache

import torch
from degradations import Sampler, blur_image, resize_image
from skimage.transform import radon
from torch import Tensor
from torch.nn import functional

import torch_hbmap as hb

#: Maps a clean image to the clean measurement, by an operator that may differ from the assumed one.
Measure = Callable[[Tensor], Tensor]
#: The assumed operator, a function that draws a true one with the names of its differences, and the
#: margin by which the scene exceeds the scored image.
Setup = tuple[hb.Operator, Callable[[], tuple[Measure, list[str]]], int]


def crop_margin(x: Tensor, margin: int) -> Tensor:
    return x[(..., *(slice(margin, length - margin) for length in x.shape[2:]))]


def create_denoising(sampler: Sampler, shape: tuple[int, ...], blur_rate: float = 0.12) -> Setup:
    def draw_measure() -> tuple[Measure, list[str]]:
        width = sampler.draw_log_uniform(0.5, 2.5) if sampler.draw_flag(blur_rate) else 0.01
        return lambda x: blur_image(x, width), []

    return hb.Identity(), draw_measure, 0


def create_inpainting(sampler: Sampler, shape: tuple[int, ...]) -> Setup:
    mask = sampler.draw_uniform(*shape) < sampler.uniform(0.15, 0.95)
    if sampler.draw_flag(0.25):  # holes instead of single pixels
        field = blur_image(sampler.draw_normal(1, 1, *shape), sampler.uniform(1, 3))[0, 0]
        mask = field > field.quantile(sampler.uniform(0.02, 0.4))
    return hb.Inpainting(mask), lambda: (lambda x: x, []), 0


def create_downsampling(sampler: Sampler, shape: tuple[int, ...]) -> Setup:
    operator = hb.Downsample(2)

    def draw_measure() -> tuple[Measure, list[str]]:
        if sampler.draw_flag(0.5):
            return operator, []
        mode = sampler.choice(["area", "bicubic"])
        return lambda x: resize_image(x, [n // 2 for n in shape], mode), ["wrong kernel"]

    return operator, draw_measure, 0


@cache
def create_projector(size: int, view_count: int) -> hb.Radon:
    return hb.Radon(size, torch.arange(view_count) * 180 / view_count)


def create_tomography(sampler: Sampler, shape: tuple[int, ...]) -> Setup:
    operator = create_projector(shape[0], sampler.choice([16, 20, 24, 32, 45, 60, 90]))

    def draw_measure() -> tuple[Measure, list[str]]:
        if sampler.draw_flag(0.35):
            return operator, []
        hardening, sharpening = (
            sampler.draw_flag(0.3) * sampler.uniform(0, 0.1),
            sampler.gauss(0, 0.3),
        )
        # The interpolation of another projector differs by angle, in its width and in its centre.
        strength = sampler.draw_log_uniform(0.01, 0.2)
        shifts = strength * sampler.draw_normal(len(operator.angles), 1) * sampler.random() ** 2
        widths = sharpening + strength * sampler.draw_normal(len(operator.angles), 1)
        aliasing = sampler.draw_flag(0.5) * sampler.uniform(0, 0.6)

        def measure(x: Tensor) -> Tensor:
            # Detail within a pixel reaches the detector, but x cannot represent it.
            detail = (x - blur_image(x, 0.5)) * sampler.draw_normal(*x.shape)
            y = operator(x)
            y = y + aliasing * operator(detail).roll(1, 2) / 2
            left, right = y.roll(1, 3), y.roll(-1, 3)
            y = y + shifts * (left - right) / 2 + widths * (left + right - 2 * y) / 6
            return y - hardening * y.square() / (y.max() + 1e-6)

        return measure, ["wrong projector"]

    return operator, draw_measure, 0


def create_blur(sampler: Sampler, shape: tuple[int, ...], error_rate: float = 0.42) -> Setup:
    radius = min(min(shape) // 4 - 1, 8)
    family = sampler.choice(["Gaussian", "Gaussian", "Gaussian", "box", "exponential", "motion"])
    family = family if len(shape) == 2 else "Gaussian"
    width = sampler.draw_log_uniform(0.7, 0.4 * radius)
    path = draw_motion_path(sampler) if family == "motion" else None
    kernel = create_kernel(family, width, radius, len(shape), path)
    boundary = sampler.choices(["reflect", "circular", "unknown"], [42, 38, 20])[0]
    boundary = "unknown" if family == "motion" and boundary == "reflect" else boundary

    def draw_measure() -> tuple[Measure, list[str]]:
        errors, kernels = [], [kernel, kernel]
        if sampler.draw_flag(error_rate):
            errors, factor = ["wrong kernel"], sampler.choice([1, sampler.uniform(0.7, 1.2)])
            factor = sampler.uniform(0.68, 1.2) if path is None else factor**0.3
            variation = sampler.draw_flag(0.25) * sampler.uniform(-0.2, 0.2)
            for index, scale in enumerate((1 - variation, 1 + variation)):
                moved = path if path is None else perturb_path(sampler, path)
                true_family = "Gaussian" if path is None and sampler.draw_flag(0.15) else family
                kernels[index] = create_kernel(
                    true_family, width * factor * scale, radius, len(shape), moved
                )
        true_boundary = boundary
        if boundary != "unknown" and sampler.draw_flag(0.35 if boundary == "circular" else 0.2):
            true_boundary, errors = "unknown", [*errors, "wrong boundary"]

        def measure(x: Tensor) -> Tensor:
            x = x if true_boundary == "unknown" else crop_margin(x, radius)
            first, second = (hb.Blur(k, true_boundary)(x) for k in kernels)
            return first.lerp(second, torch.linspace(0, 1, shape[-1]))

        return measure, errors

    return hb.Blur(kernel, boundary), draw_measure, radius


def draw_motion_path(sampler: Sampler) -> Tensor:
    """Return `(64, 2)` points on a smooth curve, with a mean of 0 and a deviation of 1."""
    path = (sampler.draw_normal(64, 2).cumsum(0) + 4 * sampler.draw_normal(2)).cumsum(0)
    return (path - path.mean(0)) / path.var(0).mean().sqrt()


def perturb_path(sampler: Sampler, path: Tensor) -> Tensor:
    offsets = resize_image(sampler.draw_normal(1, 2, 6), (len(path),))[0].T
    return path + sampler.draw_log_uniform(0.03, 0.3) * offsets


def create_kernel(family: str, width: float, radius: int, ndim: int, path: Tensor | None) -> Tensor:
    """Return a kernel with a standard deviation of about `width`."""
    grid = torch.stack(
        torch.meshgrid(*[torch.arange(-radius, radius + 1.0)] * ndim, indexing="ij"), -1
    )
    if path is not None:
        points = (width * path).clamp(-radius, radius)
        return torch.exp(-(grid[..., None, :] - points).square().sum(-1) / 0.5).sum(-1)
    if family == "box":
        return (math.sqrt(3) * width + 0.5 - grid.abs()).clamp(0, 1).prod(-1)
    distance = grid.norm(dim=-1) / width
    return torch.exp(-1.7 * distance if family == "exponential" else -0.5 * distance**2)


def create_scanner(
    sampler: Sampler, shape: tuple[int, ...], factors: tuple[int, ...] = (1, 3, 3)
) -> Setup:
    """Measure with scikit-image's projector, from an object that is `factors` finer than x."""
    size, view_count = shape[0], sampler.choice([16, 20, 24, 32, 45, 60])
    angles = (torch.arange(view_count) * 180 / view_count).numpy()

    def draw_measure() -> tuple[Measure, list[str]]:
        factor, sharpening = sampler.choice(factors), sampler.draw_flag(0.3) * sampler.random()

        def measure(x: Tensor) -> Tensor:
            if factor > 1:  # sharpen the edges within each pixel, and keep its mean
                fine = resize_image(x, (factor * size,) * 2, "bicubic")
                fine = fine + 3 * sampler.random() * (fine - blur_image(fine, 1.5))
                excess = functional.avg_pool2d(fine, factor) - x
                x = fine - resize_image(excess, fine.shape[2:], "nearest")
                x = functional.pad(x, (0, 2, 0, 2))  # the axis is then at the centre of a pixel
            with warnings.catch_warnings(action="ignore"):  # x may exceed the inscribed circle
                y = torch.from_numpy(radon(x[0, 0].numpy(), angles).T.copy())[None, None]
            y = functional.avg_pool2d(y, (1, factor)) / factor
            return y + 0.1 * sharpening * (2 * y - y.roll(1, 3) - y.roll(-1, 3))

        return measure, ["wrong projector"]

    return create_projector(size, view_count), draw_measure, 0


def create_camera_shake(sampler: Sampler, shape: tuple[int, ...]) -> Setup:
    """Assume a kernel with the errors of one that was measured or estimated."""
    radius, width, path = 9, sampler.uniform(1.2, 4), draw_motion_path(sampler)
    kernel = create_kernel("motion", width, radius, 2, path)
    kernel = blur_image(kernel[None, None], sampler.uniform(0.1, 0.7))[0, 0]
    boundary = "unknown" if shape[0] <= 64 and sampler.draw_flag(0.6) else "circular"

    def draw_true_kernel(error: float) -> Tensor:
        grid = kernel[None, None] / kernel.sum()
        for axis in (2, 3):  # a shift by a fraction of a pixel
            grid = grid + 0.3 * error * sampler.gauss() * (grid.roll(1, axis) - grid.roll(-1, axis))
        grid = grid + error * sampler.gauss() * (blur_image(grid, 0.8) - grid)
        noise = blur_image(sampler.draw_normal(*grid.shape), sampler.uniform(0.1, 0.8))
        return (grid * (error * noise / noise.std()).exp()).relu()[0, 0]

    def draw_measure() -> tuple[Measure, list[str]]:
        error = sampler.draw_flag(0.85) * sampler.draw_log_uniform(0.04, 0.5)
        kernels, optics = [draw_true_kernel(error) for _ in range(2)], sampler.uniform(0, 0.1)

        def measure(x: Tensor) -> Tensor:
            x = x if boundary == "unknown" else crop_margin(x, radius)
            first, second = (hb.Blur(k, boundary)(x) for k in kernels)
            y = first.lerp(second, torch.linspace(0, 1, shape[-1]))
            return y + error * optics * y * (1 - y)  # the sensor is not exactly linear

        return measure, ["wrong kernel"] * (error > 0)

    return hb.Blur(kernel, boundary), draw_measure, radius

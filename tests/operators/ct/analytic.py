"""Gaussian blobs, whose line integrals have a closed form."""

import math

import torch

# The amplitude, and the width and (z, row, column) position as fractions of the image width.
BLOBS = [
    (1.0, 0.09, (0.0, -0.12, 0.05)),
    (0.7, 0.05, (0.08, 0.2, -0.15)),
    (-0.4, 0.045, (-0.05, -0.1, 0.1)),
]


def create_blobs(shape):
    """Return `(1, 1, *shape)`."""
    axes = [torch.arange(size, dtype=torch.float64) - size // 2 for size in shape]
    points = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
    return sum(
        amplitude * torch.exp(-(points - position).square().sum(-1) / (2 * width**2))
        for amplitude, width, position in scale_blobs(shape)
    )[None, None]


def scale_blobs(shape):
    for amplitude, width, position in BLOBS:
        yield amplitude, width * shape[-1], shape[-1] * torch.tensor(position[-len(shape) :])


def integrate_blobs(shape, angles, source_distance, detector_distance, offsets, heights=None):
    """Return the integrals from the source to the detector pixels at `offsets` and `heights`."""
    radians = torch.as_tensor(angles, dtype=torch.float64).deg2rad()[:, None, None, None]
    zero, cos, sin = 0 * radians, radians.cos(), radians.sin()
    radial, tangent = torch.cat([zero, cos, sin], -1), torch.cat([zero, -sin, cos], -1)
    vertical = 0 if heights is None else heights[:, None, None] * torch.tensor([1.0, 0, 0])
    sources = (source_distance * radial)[..., -len(shape) :]
    pixels = (offsets[:, None] * tangent - detector_distance * radial + vertical)[
        ..., -len(shape) :
    ]
    directions = torch.nn.functional.normalize(pixels - sources, dim=-1)
    y = 0
    for amplitude, width, position in scale_blobs(shape):
        displacements = position - sources
        normals = displacements - (displacements * directions).sum(-1, keepdim=True) * directions
        gain = amplitude * width * math.sqrt(math.tau)
        y = y + gain * torch.exp(-normals.square().sum(-1) / (2 * width**2))
    return (y[:, 0] if heights is None else y)[None, None]

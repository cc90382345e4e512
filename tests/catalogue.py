"""Test data, and one instance of every class for the parametrised suites."""

import sys
from functools import partial

import torch

import torch_hbmap as hb

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "torch_hbmap"),
]


def draw_normal(*shape, dtype=torch.float64, seed=0):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def compute_relative_error(x, reference):
    return ((x - reference).norm() / reference.norm()).item()


def compute_psnr(x, truth, peak=255):
    return (10 * torch.log10(peak**2 / (x - truth).abs().square().mean())).item()


def create_phantom(*shape, dtype=torch.float64):
    """Return a piecewise-constant image in 0-255, of shape (1, 1, *shape)."""
    x = torch.full(shape, 60.0, dtype=dtype)
    x[tuple(slice(size // 4, 3 * size // 4) for size in shape)] = 200.0
    x[tuple(slice(size // 2, None) for size in shape)] -= 45.0
    return x[None, None]


def create_colour_phantom(*shape):
    return create_phantom(*shape) * torch.tensor([1.0, 0.8, 0.5]).view(3, *[1] * len(shape))


def simulate_measurement(x, operator, sigma, seed=1):
    clean = operator(x)
    return clean + sigma * draw_normal(*clean.shape, dtype=clean.dtype, seed=seed)


def build_dense_matrix(linear, like):
    """Return the matrix of a map on one sample, column by column."""
    n = like[0].numel()
    basis = torch.eye(n, dtype=like.dtype).view(n, *like.shape[1:])
    return linear(basis).flatten(1).T


def add_shifted_copy(x):
    return x + 0.5 * x.roll(1, -1)


def create_random_matrix(shape, dtype=torch.float64):
    n = torch.Size(shape).numel()
    return hb.Matrix(draw_normal(min(2 * n // 3, 60), n, dtype=dtype) / n**0.5, shape)


def create_kernel(shape, sizes=(3, 4, 2)):
    """Return an asymmetric kernel with odd and even sizes."""
    return (
        0.2 + draw_normal(*(min(k, n // 2 + 1) for k, n in zip(sizes, shape, strict=False))).abs()
    )


def create_symmetric_kernel(shape):
    return torch.tensor([1.0, 4, 1], dtype=torch.float64).view(3, *[1] * (len(shape) - 1))


def create_mask(shape):
    is_measured = draw_normal(*shape) > -0.3
    is_measured[tuple(size // 2 for size in shape)] = True
    return is_measured


def create_trajectory(shape):
    """Return 6×9 random frequencies that are denser at the centre, and exact in float32."""
    cycles_per_pixel = draw_normal(6, 9, len(shape), seed=4).mul(0.8).tanh() / 2
    return (cycles_per_pixel * torch.tensor(shape)).float().double()


def create_coil_maps(shape):
    return (1 + 0.5 * draw_normal(3, *shape, dtype=torch.complex128)) / 3**0.5


# Each takes the spatial shape of x.
MEASUREMENTS = {
    "identity": lambda shape: hb.Identity(),
    "sensing": hb.CompressiveSensing,
    "matrix": create_random_matrix,
    "function": partial(hb.FunctionOperator, add_shifted_copy),
    "blur": lambda shape: hb.Blur(create_kernel(shape)),
    "blur-circular": lambda shape: hb.Blur(create_kernel(shape), "circular"),
    "blur-reflect": lambda shape: hb.Blur(create_kernel(shape), "reflect"),
    "blur-symmetric": lambda shape: hb.Blur(create_symmetric_kernel(shape), "reflect"),
    "inpainting": lambda shape: hb.Inpainting(create_mask(shape)),
    "downsample": lambda shape: hb.Downsample(2, shape=shape),
    "downsample-blur": lambda shape: hb.Downsample(2, create_kernel(shape), shape=shape),
    "downsample-bicubic": lambda shape: hb.Downsample(
        (1.5, 2, 1.25)[: len(shape)], "bicubic", shape=shape
    ),
    "inpainting@blur": lambda shape: (
        hb.Inpainting(create_mask(shape)) @ hb.Blur(create_kernel(shape), "circular")
    ),
    "sensing@wavelet": lambda shape: hb.CompressiveSensing(shape) @ hb.Wavelet("haar", 1),
    "sensing@function": lambda shape: (
        hb.CompressiveSensing(shape, 0.7) @ hb.FunctionOperator(add_shifted_copy, shape)
    ),
}
TRANSFORMS = {
    "difference": lambda shape: hb.FiniteDifference(),
    "directional": lambda shape: hb.DirectionalWavelet(),
    "directional3": lambda shape: hb.DirectionalWavelet(3),
    "filters": lambda shape: hb.FilterBank(5, 4, len(shape)).requires_grad_(False),
    "undecimated": lambda shape: hb.UndecimatedWavelet("db2", 2),
    "dct": lambda shape: hb.LocalDCT(3),
    "spaced": lambda shape: hb.FiniteDifference((3.0, 0.5, 1.0)[: len(shape)]),
    "haar": lambda shape: hb.Wavelet("haar", 2),
    "db4": lambda shape: hb.Wavelet("db4", 3),
    "db2-reflect": lambda shape: hb.Wavelet("db2", 2, "reflect"),
    "db4-symmetric": lambda shape: hb.Wavelet("db4", 1, "symmetric"),
    "sym4-zero": lambda shape: hb.Wavelet("sym4", 1, "zero"),
}
OPERATORS = MEASUREMENTS | TRANSFORMS
# These accept only one shape or dtype. Each factory also returns a valid x.
FIXED_SHAPE_CASES = {
    "mri": lambda: (hb.MRI(create_mask((9, 8))), create_phantom(9, 8) * (1 + 0.5j)),
    "mri-coils": lambda: (
        hb.MRI(create_mask((9, 8)), create_coil_maps((9, 8))),
        create_phantom(9, 8) * (1 + 0.5j),
    ),
    "mri-weighted": lambda: (
        hb.MRI(2 * draw_normal(9, 8).relu(), create_coil_maps((9, 8))),
        create_phantom(9, 8) * 1j,
    ),
    "mri-3d": lambda: (
        hb.MRI(create_mask((3, 4, 5)), create_coil_maps((3, 4, 5))),
        create_phantom(3, 4, 5) * 1j,
    ),
    "mri-non-cartesian": lambda: (
        hb.NonCartesianMRI(create_trajectory((9, 8)), (9, 8), create_coil_maps((9, 8))),
        create_phantom(9, 8) * (1 + 0.5j),
    ),
    "mri-non-cartesian-3d": lambda: (
        hb.NonCartesianMRI(create_trajectory((3, 4, 5)), (3, 4, 5)),
        create_phantom(3, 4, 5) * 1j,
    ),
    "inpainting-weighted": lambda: (
        hb.Inpainting(create_mask((9, 8)) * torch.linspace(0.5, 1.5, 8).double()),
        create_phantom(9, 8),
    ),
    "demosaic": lambda: (hb.Demosaic("GRBG"), create_colour_phantom(7, 6)),
    "radon": lambda: (hb.Radon(9, [0, 30, 75, 100, 140], 4.3), create_phantom(9, 9)),
    "fan-beam": lambda: (hb.FanBeam(5, range(0, 360, 40), 12, 4), create_phantom(5, 5)),
    "cone-beam": lambda: (
        hb.ConeBeam((3, 5, 4), range(0, 360, 40), 9, 4, (4, 6), 1.3, 2.6),
        create_phantom(3, 5, 4),
    ),
    "blocks": lambda: (hb.BlockSensing(draw_normal(9, 16) / 4, (9, 10)), create_phantom(9, 10)),
    "blocks-whole": lambda: (hb.BlockSensing(draw_normal(9, 16) / 4, (8, 8)), create_phantom(8, 8)),
}

PRIORS = {
    "l1": hb.L1,
    "l1-wavelet": lambda: hb.L1(hb.Wavelet("db2", 2)),
    "l1-directional": lambda: hb.L1(hb.DirectionalWavelet()),
    "group": hb.GroupL2,
    "group-directional": lambda: hb.GroupL2(hb.DirectionalWavelet(2)),
    "tv": hb.TotalVariation,
    "tv-chroma": lambda: hb.TotalVariation(chroma_weight=3),
    "tgv": hb.TGV,
    "nuclear": hb.Nuclear,
    "sum": lambda: hb.TotalVariation() + 0.3 * hb.L1(hb.UndecimatedWavelet()),
    "squared": hb.SquaredL2,
    "squared-difference": lambda: hb.SquaredL2(hb.FiniteDifference()),
}
SOLVERS = {"primal-dual": hb.PrimalDual, "forward-backward": hb.GeneralizedForwardBackward}

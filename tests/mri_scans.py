"""Simulated MRI scans, made without the package's transforms."""

import math

import sigpy
import sigpy.mri
import torch
from skimage import data, transform

from tests.catalogue import compute_psnr, draw_normal


def create_anatomy(name="coins", size=32):
    """Return a photograph inside a disc, from 0 to 1."""
    image = torch.from_numpy(transform.resize(getattr(data, name)(), (size, size))).float()
    offsets = torch.linspace(-1, 1, size)
    return (0.3 + 0.7 * image) * (offsets[:, None].hypot(offsets) < 0.85)


def create_birdcage_maps(coil_count, *shape):
    return torch.from_numpy(sigpy.mri.birdcage_maps((coil_count, *shape))).cfloat()


def create_line_mask(size, centre_width):
    mask = torch.zeros(size, size, dtype=torch.bool)
    mask[::2] = mask[size // 2 - centre_width // 2 :][:centre_width] = True
    return mask


def create_spokes(spoke_count, size, first_spoke=0):
    """Return a golden-angle radial trajectory with twofold oversampled readouts."""
    angles = (first_spoke + torch.arange(spoke_count)) * math.pi * (5**0.5 - 1) / 2
    return torch.view_as_real(torch.exp(1j * angles)[:, None] * torch.arange(-size, size) / 2)


def build_dft_matrix(trajectory, shape):
    """Return the dense non-uniform DFT, in double precision."""
    offsets = [(torch.arange(size).double() - size // 2) / size for size in shape]
    positions = torch.cartesian_prod(*offsets).view(-1, len(shape))
    turns = trajectory.double().flatten(0, -2) @ positions.T
    return torch.exp(-2j * math.pi * turns) / math.sqrt(math.prod(shape))


def simulate_cartesian(coil_images, mask, sigma, seed=0):
    kspace = torch.from_numpy(sigpy.fft(coil_images.cfloat().numpy(), axes=range(-mask.ndim, 0)))
    return (
        kspace + sigma * 2**0.5 * draw_normal(*kspace.shape, dtype=kspace.dtype, seed=seed)
    ) * mask


def simulate_trajectory(coil_images, trajectory, sigma, seed=0):
    matrix = build_dft_matrix(trajectory, coil_images.shape[1:]).cfloat()
    kspace = (coil_images.cfloat().flatten(1) @ matrix.T).view(-1, *trajectory.shape[:-1])
    return kspace + sigma * 2**0.5 * draw_normal(*kspace.shape, dtype=kspace.dtype, seed=seed)


def score_magnitude(x, truth):
    return compute_psnr(torch.as_tensor(x).abs().reshape(truth.shape), truth, 1.0)

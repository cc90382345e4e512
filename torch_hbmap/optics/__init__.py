"""Kernels for `Blur`: computed from a microscope's optics, measured, or estimated from y."""

from torch_hbmap.optics.computed_psf import choose_psf_shape, compute_psf
from torch_hbmap.optics.kernel_estimation import estimate_kernel
from torch_hbmap.optics.measured_psf import prepare_psf

__all__ = ["choose_psf_shape", "compute_psf", "estimate_kernel", "prepare_psf"]

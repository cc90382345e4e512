"""Estimation of the noise from y alone."""

from torch_hbmap.noise.estimation import estimate_noise
from torch_hbmap.noise.model import NoiseModel
from torch_hbmap.noise.sigma import estimate_sigma

__all__ = ["NoiseModel", "estimate_noise", "estimate_sigma"]

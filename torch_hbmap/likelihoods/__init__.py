"""Data terms g(Ax; y). They hold no λ, operator or measurement."""

from torch_hbmap.likelihoods.base import Likelihood
from torch_hbmap.likelihoods.gaussian import Gaussian
from torch_hbmap.likelihoods.poisson import Poisson

__all__ = ["Gaussian", "Likelihood", "Poisson"]

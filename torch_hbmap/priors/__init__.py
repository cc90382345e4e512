"""Priors h(x), as prox layers. They hold no λ, operator or measurement."""

from torch_hbmap.priors.base import Prior
from torch_hbmap.priors.denoiser import Denoiser
from torch_hbmap.priors.experts import FieldOfExperts
from torch_hbmap.priors.norms import L1, GroupL2, SquaredL2, TotalVariation
from torch_hbmap.priors.nuclear import Nuclear
from torch_hbmap.priors.smooth import SmoothPrior
from torch_hbmap.priors.sum import Sum
from torch_hbmap.priors.tgv import TGV

#: The priors that start from the total-variation reconstruction, and derive their scale from it.
LearnedPrior = SmoothPrior | Denoiser

__all__ = [
    "L1",
    "TGV",
    "Denoiser",
    "FieldOfExperts",
    "GroupL2",
    "LearnedPrior",
    "Nuclear",
    "Prior",
    "SmoothPrior",
    "SquaredL2",
    "Sum",
    "TotalVariation",
]

"""The learned prior: its energy, its shipped weights, and the choice of its parameters."""

from torch_hbmap.priors.experts.prior import FieldOfExperts

__all__ = ["FieldOfExperts"]

"""Rules that choose λ. A rule receives a `Solve`, and is independent of the solver."""

from torch_hbmap.rules.auto import AutoLambda
from torch_hbmap.rules.base import Rule
from torch_hbmap.rules.discrepancy import Discrepancy
from torch_hbmap.rules.empirical_bayes import EmpiricalBayes
from torch_hbmap.rules.fixed import FixedLambda
from torch_hbmap.rules.gcv import GCV
from torch_hbmap.rules.hierarchical import HierarchicalLambda
from torch_hbmap.rules.least_squares import LeastSquares
from torch_hbmap.rules.oracle import Oracle
from torch_hbmap.rules.sugar import SUGAR

__all__ = [
    "GCV",
    "SUGAR",
    "AutoLambda",
    "Discrepancy",
    "EmpiricalBayes",
    "FixedLambda",
    "HierarchicalLambda",
    "LeastSquares",
    "Oracle",
    "Rule",
]

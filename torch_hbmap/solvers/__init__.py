"""Algorithms for a given λ, and the driver that runs them."""

from torch_hbmap.solvers.base import Solver
from torch_hbmap.solvers.forward_backward import GeneralizedForwardBackward
from torch_hbmap.solvers.primal_dual import PrimalDual
from torch_hbmap.solvers.quasi_newton import QuasiNewton

__all__ = ["GeneralizedForwardBackward", "PrimalDual", "QuasiNewton", "Solver"]

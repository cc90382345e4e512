"""The batch to solve, its factorisations, and the protocols between rules and solvers."""

from torch_hbmap.problem.batch import Problem

__all__ = ["Problem"]

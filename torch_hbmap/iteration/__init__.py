"""The iteration loop that solvers, gradients and inner solves share."""

"""Langevin kernels and the statistics of their chains."""

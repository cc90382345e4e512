"""Tensor utilities, validation and result types, on which every other layer builds."""

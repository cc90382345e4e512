"""MRI operators and coil sensitivity estimation."""

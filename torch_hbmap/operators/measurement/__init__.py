"""Blur, mask and sensing operators."""

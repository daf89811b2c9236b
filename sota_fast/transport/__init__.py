"""Optimal transport on the back ends' kernels."""

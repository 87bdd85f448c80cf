"""Numba kernels that take and return plain arrays. All distance computations are in this package."""

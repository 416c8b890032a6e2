"""Numba kernels on plain arrays. They release the GIL, so threads can run them in parallel."""

"""Drives NumPy, PyTorch or JAX from outside, chosen by name: for the checker and for timings."""

"""One attention implementation for NumPy, PyTorch and JAX."""

__version__ = "0.1.0"

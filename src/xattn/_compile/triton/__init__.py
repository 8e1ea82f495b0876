"""The code generator for CUDA: it writes the IR as Triton kernels, and launches them."""

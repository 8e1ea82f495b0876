"""The code generator for CUDA. Start at `launch.run`, then `kernels`, `walk` and `source`."""

"""PyTorch's settings for CUDA. Imported on demand, since the decorator loads the whole compiler."""

import torch


@torch.compiler.assume_constant_result
def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@torch.compiler.assume_constant_result
def has_kernels(device_index: int) -> bool:
    """Whether SDPA has a linear-memory kernel for every tile, and is allowed to use it."""
    cuda = torch.backends.cuda
    enabled = cuda.mem_efficient_sdp_enabled() and cuda.flash_sdp_enabled()
    return enabled and torch.cuda.get_device_capability(device_index)[0] >= 8

"""What PyTorch's attention functions have in common."""

import torch
from torch import Tensor

from xattn._api.types import Layout
from xattn._frameworks.torch.modes import autocasting


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In autocast's dtype if it is on, which leaves float64 alone."""
    if not autocasting(q):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
    return q, k, v


def check_heads(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if not enable_gqa and heads != kv_heads:
        raise ValueError(
            f"query and key have {heads} and {kv_heads} heads. For grouped heads "
            "pass enable_gqa=True"
        )


def in_memory_order(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Layout]:
    """The output is to follow the order of q in memory, since callers view it with joined heads."""
    if q.ndim == k.ndim == v.ndim == 4 and not q.is_contiguous() and q.stride(1) < q.stride(2):
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), "bshd"
    return q, k, v, "bhsd"


def heads_first(out: Tensor, layout: Layout) -> Tensor:
    return out.transpose(1, 2) if layout == "bshd" else out

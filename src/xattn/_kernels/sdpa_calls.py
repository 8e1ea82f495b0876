"""Calls SDPA, with no mask, on arrays that have the axes of a `Call`."""

from math import prod

import torch
from torch import Tensor

# Not by way of torch.nn.functional, where a user may have put xattn's drop-in function.
from torch._C._nn import scaled_dot_product_attention

from xattn._core.array import Shape

# Below this many rows a kernel is bound by reading the keys, so a group's heads read them together.
_FOLD_BELOW = 128


def _four_axes(x: Tensor, batch: Shape, fold: bool) -> Tensor:
    """``(items, heads, rows, n)``, with the groups joined to the heads or else to the rows."""
    *own, kv_heads, groups, rows, n = x.shape
    if tuple(own) != batch:
        x = x.expand(*batch, kv_heads, groups, rows, n)
    if fold:
        return x.reshape(prod(batch), kv_heads, groups * rows, n)
    return x.reshape(prod(batch), kv_heads * groups, rows, n)


def _is_readable(x: Tensor) -> bool:
    """The kernels take rows of adjacent numbers that do not overlap, and check neither.

    A GPU's also need every row to start on 16 bytes. A compiler sees to the first row itself.
    """
    *strides, last = x.stride()
    overlaps = strides[-1] == 0 or any(0 < stride < x.shape[-1] for stride in strides)
    if last != 1 or overlaps:
        return False
    if x.is_cpu:
        return True
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()
    return all(n * x.element_size() % 16 == 0 for n in (offset, *strides))


def nan_flags(x: Tensor) -> Tensor:
    """A column that is 0 for each finite row, and NaN for the others."""
    return (x.detach() * 0).sum(-1, keepdim=True)


def sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    """``out`` by the public function. With ``causal``, row i sees keys 0 to i."""
    shape, (*_, groups, rows, _) = q.shape, q.shape
    fold = groups > 1 and rows < _FOLD_BELOW and not causal
    is_flash = q.dtype != torch.float32 and (rows == k.shape[-2] or not causal)
    if groups > 1 and not (fold or is_flash or q.is_cpu):
        # A GPU's other kernel leaves grouped heads to a quadratic path, so each gets its own keys.
        k, v = (x.repeat_interleave(groups, dim=-3) for x in (k, v))
    if 0 in q.stride():  # the output is laid out like q
        q = q.contiguous()
    q, k, v = (
        x if _is_readable(x) else x.clone(memory_format=torch.contiguous_format)
        for x in [_four_axes(x, tuple(shape[:-4]), fold) for x in (q, k, v)]
    )
    grouped = bool(q.shape[1] != k.shape[1])
    return scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
    ).reshape(shape)

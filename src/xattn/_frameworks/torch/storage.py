"""The buffers of a `KVCache` on PyTorch: written in place, unless a derivative forbids it."""

from typing import Any

import torch

from xattn._core.call import Array, Shape
from xattn._frameworks.storage import Storage
from xattn._frameworks.torch.modes import transformed


class TorchStorage(Storage):
    def zeros(self, shape: Shape, dtype: Any, like: Array) -> Array:
        return like.new_zeros(shape, dtype=dtype)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def is_traced(self, x: Array) -> bool:
        return torch.compiler.is_compiling() or transformed()

    def may_reuse(self, *arrays: Array) -> bool:
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        return not (recorded or transformed())

    def write(
        self, buffer: Array, new: Array, starts: int | Array, counts: int | Array, reuse: bool
    ) -> Array:
        # Autograd may hold the buffer for the gradient of an earlier query. That query did not see
        # the rows written here, so the write goes through `.data`, which autograd does not count.
        target = buffer.data if reuse and not torch.compiler.is_compiling() else buffer
        if isinstance(starts, int):
            if not reuse:
                return buffer.slice_scatter(new, -2, starts, starts + counts)
            super().write(target, new, starts, counts, reuse)
            return buffer
        # A scatter cannot leave rows out, so those past the count get their own contents back.
        *axes, capacity, _ = buffer.shape
        new, column = new[..., :capacity, :], (*starts.shape, *[1] * (len(axes) + 1 - starts.ndim))
        rows = torch.arange(new.shape[-2], device=buffer.device)
        heads = [
            torch.arange(n, device=buffer.device).reshape(n, *[1] * (len(axes) - axis))
            for axis, n in enumerate(axes)
        ]
        index = (*heads, (starts.reshape(column) + rows) % max(capacity, 1))
        wanted = rows < counts.reshape(column)  # type: ignore[union-attr]
        new = torch.where(wanted[..., None], new, target[index])
        if not reuse:
            return buffer.index_put(index, new)
        target.index_put_(index, new)
        return buffer

"""The buffers of a `KVCache` on PyTorch: written in place, unless a derivative forbids it."""

import threading
from typing import Any

import torch
from array_api_compat import torch as xp
from torch.utils import _pytree as pytree

from xattn._core.call import Array, Shape
from xattn._frameworks.storage import Storage
from xattn._frameworks.torch.modes import constant, transformed

_LOCK = threading.Lock()


def _register(container: Any) -> None:
    def flatten(x: Any) -> tuple[list[Array], Any]:
        arrays, static = x._flatten()
        return list(arrays.values()), static

    def flatten_with_keys(x: Any) -> tuple[list[tuple[Any, Array]], Any]:
        arrays, static = x._flatten()
        return [(pytree.GetAttrKey(name), a) for name, a in arrays.items()], static

    with _LOCK:
        if container not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                container,
                flatten,
                lambda arrays, static: container._unflatten(static, arrays),
                serialized_type_name=f"xattn.{container.__name__}",
                flatten_with_keys_fn=flatten_with_keys,
            )


class TorchStorage(Storage):
    def register(self, container: Any) -> None:
        constant(_register, container)

    def namespace(self, x: Array) -> Any:
        return xp  # torch.compile warns of the cache behind `array_namespace`

    def zeros(self, shape: Shape, dtype: Any, like: Array) -> Array:
        return like.new_zeros(shape, dtype=dtype)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def is_traced(self, x: Array) -> bool:
        return torch.compiler.is_compiling() or transformed()

    def may_reuse(self, *arrays: Array) -> bool:
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        return not (recorded or transformed())

    def is_recorded(self, result: Array) -> bool:
        return result.requires_grad

    def write(
        self, buffer: Array, new: Array, starts: int | Array, counts: int | Array, reuse: bool
    ) -> Array:
        # Autograd may hold the buffer for the gradient of an earlier query. The cache then reuses
        # it only for rows that the query did not see, so the write goes through `.data`, which
        # autograd does not count.
        target = buffer.data if reuse and not torch.compiler.is_compiling() else buffer
        if isinstance(starts, int):
            if reuse:
                super().write(target, new, starts, counts, reuse)
                return buffer
            if starts + counts <= buffer.shape[-2]:
                return buffer.slice_scatter(new, -2, starts, starts + counts)
        *axes, capacity, _ = buffer.shape
        starts, counts = (torch.as_tensor(x, device=buffer.device) for x in (starts, counts))
        column = (*starts.shape, *[1] * (len(axes) + 1 - starts.ndim))
        starts, counts = starts.reshape(column), counts.reshape(column)
        heads = [
            torch.arange(n, device=buffer.device).reshape(n, *[1] * (len(axes) - axis))
            for axis, n in enumerate(axes)
        ]
        rows = torch.arange(min(new.shape[-2], capacity), device=buffer.device)
        if new.shape[-2] > capacity:  # no slot may be written twice
            rows = rows + (counts - capacity).clamp(min=0)
            new = new[(*heads, rows)]
        # A scatter cannot leave rows out, so those past the count get their own contents back.
        index = (*heads, (starts + rows) % capacity)
        new = torch.where((rows < counts)[..., None], new, target[index])
        if not reuse:
            return buffer.index_put(index, new)
        target.index_put_(index, new)
        return buffer

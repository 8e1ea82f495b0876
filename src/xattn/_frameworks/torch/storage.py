"""The buffers of a `KVCache` on PyTorch: written in place, unless a derivative forbids it."""

import threading
from collections.abc import Hashable

import torch
from array_api_compat import torch as xp
from torch import Tensor
from torch.utils import _pytree as pytree

from xattn._core.array import Index, Namespace, Shape
from xattn._frameworks.storage import Container, Storage
from xattn._frameworks.torch.modes import constant, transformed

_LOCK = threading.Lock()


def _register(container: type[Container]) -> None:
    def flatten(x: Container) -> tuple[list[Tensor], Hashable]:
        arrays, static = x._flatten()
        return list(arrays.values()), static

    def flatten_with_keys(x: Container) -> tuple[list[tuple[pytree.GetAttrKey, Tensor]], Hashable]:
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
    def register(self, container: type[Container]) -> None:
        constant(_register, container)

    def namespace(self, x: Tensor) -> Namespace:
        return xp  # torch.compile warns of the cache behind `array_namespace`

    def zeros(self, shape: Shape, dtype: torch.dtype, like: Tensor) -> Tensor:
        return like.new_zeros(shape, dtype=dtype)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def is_traced(self, x: Tensor) -> bool:
        return torch.compiler.is_compiling() or transformed()

    def may_reuse(self, *arrays: Tensor) -> bool:
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in arrays)
        return not (recorded or transformed())

    def is_recorded(self, result: Tensor) -> bool:
        return result.requires_grad

    def write(
        self, buffer: Tensor, new: Tensor, starts: Index, counts: Index, reuse: bool
    ) -> Tensor:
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
        leading = [
            torch.arange(n, device=buffer.device).reshape(n, *[1] * (len(axes) - axis))
            for axis, n in enumerate(axes)
        ]
        rows = torch.arange(min(new.shape[-2], capacity), device=buffer.device)
        if new.shape[-2] > capacity:  # no slot may be written twice
            rows = rows + (counts - capacity).clamp(min=0)
            new = new[(*leading, rows)]
        # A scatter cannot leave rows out, so those past the count get their own contents back.
        index = (*leading, (starts + rows) % capacity)
        new = torch.where((rows < counts)[..., None], new, target[index])
        if not reuse:
            return buffer.index_put(index, new)
        target.index_put_(index, new)
        return buffer

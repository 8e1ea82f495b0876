"""The buffers of a `KVCache`, for any namespace whose arrays can be written to."""

from collections.abc import Hashable, Iterable
from math import prod
from typing import Any, Protocol, Self

import numpy as np
from array_api_compat import array_namespace, device

from xattn._core.array import Array, Arrays, DType, Index, Namespace, Shape


class Container(Protocol):
    """A class whose instances are arrays and a static part."""

    def _flatten(self) -> tuple[Arrays, Hashable]: ...
    @classmethod
    def _unflatten(cls, static: Any, arrays: Iterable[Array], /) -> Self: ...


class Storage:
    def register(self, container: type[Container]) -> None:
        """Let the framework's transformations take instances of this class apart."""

    def namespace(self, x: Array) -> Namespace:
        return array_namespace(x)

    def held_as(self, dtype: DType) -> DType:
        """The dtype of a buffer for numbers of this one."""
        return dtype

    def zeros(self, shape: Shape, dtype: DType, like: Array) -> Array:
        return array_namespace(like).zeros(shape, dtype=dtype, device=device(like))

    def copy(self, x: Array) -> Array:
        return array_namespace(x).asarray(x, copy=True)

    def is_traced(self, x: Array) -> bool:
        return False

    def may_reuse(self, *arrays: Array) -> bool:
        """Whether a write that involves these arrays may take over its buffer's memory."""
        return True

    def is_recorded(self, result: Array) -> bool:
        """Whether a backward pass may yet read the buffers that this was computed from."""
        return False

    def write(self, buffer: Array, new: Array, starts: Index, counts: Index, reuse: bool) -> Array:
        """``buffer``, with the first ``counts[b]`` rows of ``new[b]`` written from ``starts[b]``.

        The arrays are ``(*batch, heads, rows, n)`` or ``(rows, n)``. ``starts`` and ``counts`` are
        both ints or both have the batch shape. Rows wrap round the buffer's end, and later win.
        """
        if isinstance(starts, int):
            _write_rows(buffer, new, (), starts, counts)
        else:
            for item in np.ndindex(starts.shape):
                _write_rows(buffer, new, item, int(starts[item]), int(counts[item]))
        return buffer

    def read(self, buffer: Array, starts: Index, count: int) -> Array:
        """``count`` rows from ``starts[b]``, wrapping round the buffer's end. It may be a view."""
        xp, capacity = self.namespace(buffer), buffer.shape[-2]
        if not isinstance(starts, int):
            rows = xp.arange(count, dtype=starts.dtype, device=buffer.device)
            return self.gather(buffer, (starts[..., None] + rows) % capacity)
        start = starts % capacity
        if start + count <= capacity:
            return buffer[..., start : start + count, :]
        ends = buffer[..., start:, :], buffer[..., : start + count - capacity, :]
        return xp.concat(ends, axis=-2)

    def gather(self, buffer: Array, slots: Array) -> Array:
        """A copy of the rows ``slots[b]``, which are ``(*batch, count)``, of each head."""
        xp, (*heads, capacity, n) = self.namespace(buffer), buffer.shape
        # As one list of rows, since `take_along_axis` would look up each number by itself.
        firsts = xp.arange(prod(heads), dtype=slots.dtype, device=buffer.device) * capacity
        rows = xp.reshape(firsts, (*heads, 1)) + (slots[..., None, :] if heads else slots)
        all_rows = xp.reshape(buffer, (prod(heads) * capacity, n))
        return xp.reshape(xp.take(all_rows, xp.reshape(rows, (-1,)), axis=0), (*rows.shape, n))


def _write_rows(buffer: Array, new: Array, item: Shape, start: int, count: int) -> None:
    capacity = buffer.shape[-2]
    row = count - capacity if count > capacity else 0
    while row < count:
        slot = (start + row) % capacity
        size = min(count - row, capacity - slot)
        buffer[*item, ..., slot : slot + size, :] = new[*item, ..., row : row + size, :]
        row += size

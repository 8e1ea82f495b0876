"""The buffers of a `KVCache`, for any namespace whose arrays can be written to."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from xattn._core.call import Array, Shape


class Storage:
    def register(self, container: Any) -> None:
        """Let the framework's transformations take instances of this class apart."""

    def held_as(self, dtype: Any) -> Any:
        """The dtype of a buffer for numbers of this one."""
        return dtype

    def zeros(self, shape: Shape, dtype: Any, like: Array) -> Array:
        return array_namespace(like).zeros(shape, dtype=dtype, device=device(like))

    def copy(self, x: Array) -> Array:
        return array_namespace(x).asarray(x, copy=True)

    def is_traced(self, x: Array) -> bool:
        return False

    def may_reuse(self, *arrays: Array) -> bool:
        """Whether a write that involves these arrays may take over its buffer's memory."""
        return True

    def write(
        self, buffer: Array, new: Array, starts: int | Array, counts: int | Array, reuse: bool
    ) -> Array:
        """``buffer``, with the first ``counts[b]`` rows of ``new[b]`` written from ``starts[b]``.

        The arrays are ``(*batch, heads, rows, n)`` or ``(rows, n)``. ``starts`` and ``counts`` are
        both ints or both have the batch shape, and the rows that they name fit.
        """
        if isinstance(starts, int):
            buffer[..., starts : starts + counts, :] = new[..., :counts, :]
            return buffer
        for item in np.ndindex(starts.shape):
            start, count = int(starts[item]), int(counts[item])  # type: ignore[index]
            buffer[*item, ..., start : start + count, :] = new[*item, ..., :count, :]
        return buffer

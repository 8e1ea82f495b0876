"""Arrays that are lazy or cannot be written, such as those of Dask and ndonnx.

No value is read, so tiles are skipped by position only. Results are joined instead of stored.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from xattn._core.call import Array, Call, Result
from xattn._core.ops import Block, Box, Ops, Span
from xattn._frameworks.base import Framework
from xattn._frameworks.eager import EagerOps
from xattn._frameworks.execution import Execution
from xattn._frameworks.plan import plan_blocks
from xattn._kernels import tiling

# Each operation is a node of a graph, so tiles are large, and span every item and head.
_BUDGET = tiling.Budget(queries=1024, keys=1024, scores=2**62, fewest_queries=512, grain=512)


class LazyDenseOps(Ops):
    def transpose(self, x: Array) -> Array:
        return self.xp.matrix_transpose(x)  # Dask's arrays have no mT


class LazyOps(EagerOps, LazyDenseOps):
    def blocks(self, call: Call) -> list[Block]:
        spec = call.spec._replace(mask_mod=None)
        by_position = Call(spec, call.q, call.k, call.v, offsets=call.offsets, lengths=call.lengths)
        blocks = plan_blocks(by_position, self.tiles, self, self.to_host, on_cpu=False)
        if not call.has_patterns():
            return blocks
        return [x._replace(plan=[(keys, True) for keys, _ in x.plan]) for x in blocks]

    def map_rows(self, call: Call, body: Callable[[Block], Result]) -> Result:
        parts = [body(block) for block in self.blocks(call)]
        if not parts:
            rows, widths = call.q.shape[:-1], (call.v.shape[-1], 1, 1)
            return Result(*(self.full((*rows, n), 0.0) for n in widths))
        return Result(
            *(self.xp.concat(list(column), axis=-2) for column in zip(*parts, strict=True))
        )

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        update = self.sum_like(update, x)
        for axis in (-2, -1):
            update = self._padded(update, box[axis], axis, x.shape[axis])
        return x + update

    def _padded(self, x: Array, span: Span | None, axis: int, length: int) -> Array:
        if span is None or length in (1, span.size):
            return x

        def zeros(count: int) -> list[Array]:
            shape = list(x.shape)
            shape[axis] = count
            return [self.full(tuple(shape), 0.0)] if count else []

        parts = [*zeros(span.start), x, *zeros(length - span.start - span.size)]
        return self.xp.concat(parts, axis=axis)


class LazyExecution(Execution):
    def dense_ops(self, like: Array) -> Ops:
        framework = self.framework
        return LazyDenseOps(framework.xp, framework.work_dtype(like), framework.device(like))

    def tiled_ops(self, call: Call, platform: str | None) -> Ops:
        framework, q = self.framework, call.q
        heads = tuple(n or 1 for n in q.shape[:-2])
        tiles = tiling.choose_tiles(call, _BUDGET)._replace(heads=heads)
        dtype, device = framework.work_dtype(q), framework.device(q)
        return LazyOps(framework.xp, dtype, device, tiles, framework.to_host, on_cpu=False)


class LazyFramework(Framework):
    def __init__(self, xp: Any) -> None:
        super().__init__(xp, LazyExecution)

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        for name, x in arrays.items():
            if not all(isinstance(n, (int, np.integer)) for n in x.shape):
                raise ValueError(f"every size of {name} must be known; got the shape {x.shape}")
        return arrays

    def platform(self, x: Array) -> str:
        return "a device of their library's choice"

    def to_host(self, x: Array) -> None:
        return None

"""Arrays that are lazy or cannot be written, such as those of Dask and ndonnx.

No value is read, so tiles are skipped by position only. Results are joined instead of stored.
"""

from collections.abc import Iterable

import numpy as np

from xattn._core.array import Array, Arrays, Namespace, Shapes
from xattn._core.call import Call
from xattn._core.ops import Box, MapBody, Ops, Span
from xattn._frameworks.base import Framework
from xattn._frameworks.eager import EagerOps
from xattn._frameworks.execution import Execution
from xattn._frameworks.plan import StripKeys
from xattn._kernels import tiling

# Each operation is a node of a graph, so tiles are large, and span every item and head.
_BUDGET = tiling.Budget(queries=1024, keys=1024, scores=2**62, fewest_queries=512, grain=512)


class LazyDenseOps(Ops):
    def transpose(self, x: Array) -> Array:
        return self.xp.matrix_transpose(x)  # Dask's arrays have no mT


class LazyOps(EagerOps, LazyDenseOps):
    def read_visibility(self, call: Call, strips: list[StripKeys]) -> Iterable[None]:
        return [None] * len(strips)

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        parts = [body(block) for block in self.blocks(call)]
        if not parts:
            return self.zeros(outputs)
        return {name: self.xp.concat([part[name] for part in parts], axis=-2) for name in outputs}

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
    def __init__(self, xp: Namespace) -> None:
        super().__init__(xp, LazyExecution)

    def unify(self, arrays: Arrays) -> Arrays:
        for name, x in arrays.items():
            if not all(isinstance(n, (int, np.integer)) for n in x.shape):
                raise ValueError(f"every size of {name} must be known; got the shape {x.shape}")
        return arrays

    def platform(self, x: Array) -> str:
        return "a device of their library's choice"

    def to_host(self, x: Array) -> None:
        return None

    def fetch(self, x: Array) -> np.ndarray:
        return np.asarray(x)

"""NumPy: cache-sized tiles, worked in place, on every core."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xattn._backends.base import Backend
from xattn._backends.eager import EagerOps
from xattn._backends.threads import borrowed_cores, run_all
from xattn._call import Array, Call
from xattn._core.backward import Gradients
from xattn._core.ops import Block, Ops
from xattn._tiling import Budget, choose_tiles

_BUDGET = Budget(queries=256, keys=1024, scores=2**19, fewest_queries=64, grain=256)
_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")
_LOWEST = {dtype: np.finfo(dtype).min for dtype in (_FLOAT32, _FLOAT64)}
_MOST_LANES = 8


def _cost(block: Block) -> int:
    return block.rows.size * sum(keys.size for keys, _ in block.plan)


class NumpyOps(EagerOps):
    masks = {}  # noqa: RUF012 - kept between calls: making one is a tenth of a tiny call

    def each(self, blocks: list[Block], work: Callable[[Block], None]) -> None:
        # Head by head, so that its keys stay in cache; its cheap blocks last, to end together.
        in_order = sorted(blocks, key=lambda block: (block.heads, -_cost(block)))
        with borrowed_cores() as threads:
            run_all(work, in_order, threads)

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], sums: Gradients
    ) -> Gradients:
        """Blocks that add to the same numbers run in one thread, so the sums are repeatable."""
        blocks = self.blocks(call)
        if len(blocks) < 2:
            return body(sums, blocks[0]) if blocks else sums
        shared = {name: x for name, x in sums.items() if name != "q"}
        apart = [a for a in range(call.q.ndim - 2) if all(x.shape[a] > 1 for x in shared.values())]
        teams: dict[tuple, list[Block]] = {}
        for block in blocks:
            teams.setdefault(tuple(block.heads[axis] for axis in apart), []).append(block)
        with borrowed_cores() as threads:
            # With fewer teams than threads, each is split into lanes that have their own sums.
            lanes = min(-(-threads // len(teams)), _MOST_LANES)
            copies = [sums] + [
                sums | {name: np.zeros_like(x) for name, x in shared.items()}
                for _ in range(lanes - 1)
            ]
            jobs = [(copies[n], team[n::lanes]) for team in teams.values() for n in range(lanes)]
            run_all(lambda job: [body(job[0], block) for block in job[1]], jobs, threads)
        for copy in copies[1:]:
            for name, x in shared.items():
                x += copy[name]
        return sums

    def exp(self, x: Array) -> Array:
        return np.exp(x, out=x)

    def tanh(self, x: Array) -> Array:
        return np.tanh(x, out=x)

    def fill(self, x: Array, where: Array, value: float) -> Array:
        np.copyto(x, value, where=where)
        return x

    def row_peak(self, x: Array) -> Array:
        return np.maximum.reduce(x, axis=-1, keepdims=True, initial=_LOWEST[self.dtype])

    def row_sum(self, x: Array) -> Array:
        if x.size < 4096:
            return np.add.reduce(x, axis=-1, keepdims=True)
        return x @ np.ones((x.shape[-1], 1), x.dtype)  # BLAS sums three times as fast

    def maybe_any(self, flags: Array) -> bool:
        return bool(np.count_nonzero(flags))

    def scrub(self, x: Array) -> tuple[Array, Array]:
        # Both ways give the same memory order, so that BLAS rounds them alike.
        x = np.ascontiguousarray(x)
        return (x, None) if np.count_nonzero(np.isfinite(x)) == x.size else super().scrub(x)


class NumpyBackend(Backend):
    def owns(self, x: Any) -> bool:
        return isinstance(x, np.ndarray)

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        for name, x in arrays.items():
            if type(x) is not np.ndarray:
                if isinstance(x, np.ma.MaskedArray):
                    raise TypeError(
                        f"{name} is a masked array; pass its data, and hide keys by mask="
                    )
                arrays = arrays | {name: np.asarray(x)}
        return arrays

    def device(self, x: Array) -> Any:
        return None

    def same_device(self, first: Array, others: list[Array]) -> bool:
        return True

    def is_float(self, dtype: Any) -> bool:
        return dtype.char in "fde" or dtype.name == "bfloat16"

    def work_dtype(self, x: Array) -> Any:
        return _FLOAT64 if x.dtype.char == "d" else _FLOAT32

    def cast(self, x: Array, dtype: Any) -> Array:
        if x.dtype == dtype:
            return x
        with self.exact(x):  # float16 underflows on ordinary input
            return x.astype(dtype)

    def beside(self, x: Array, like: Array) -> Array:
        return np.asarray(x)

    def tiled_ops(self, call: Call) -> Ops:
        tiles = choose_tiles(call, _BUDGET)
        return NumpyOps(np, self.work_dtype(call.q), None, tiles, np.asarray, True)


BACKEND = NumpyBackend(np)

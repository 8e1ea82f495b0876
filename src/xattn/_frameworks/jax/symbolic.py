"""The core's loops for sizes that ``jax.export`` leaves open until the program is called."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from xattn._core.array import Arrays, Index, Shapes
from xattn._core.call import Call
from xattn._core.ops import Block, FoldBody, Join, KeyStep, Span, State
from xattn._frameworks.jax.loops import LoopOps

_QUERIES, _KEYS = 256, 512


def has_symbolic_size(call: Call) -> bool:
    return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(call) for n in x.shape)


def _fold_tiles(
    start: Index,
    stop: Index,
    most: int,
    length: Index,
    body: Callable[[State, Span], State],
    state: State,
) -> State:
    """Cover ``[start, stop)`` of an axis. A tile that would pass its ``length`` is moved back."""
    start, size = jnp.int32(start), jax.core.min_dim(length, most)

    def step(n: Array, state: State) -> State:
        fresh = start + n * most
        return body(state, Span(jnp.minimum(fresh, jnp.int32(length - size)), size, fresh))

    return lax.fori_loop(jnp.int32(0), (jnp.int32(stop) - start + most - 1) // most, step, state)


class SymbolicOps(LoopOps):
    """A tile spans every item and head, and is an edge. Tiles are skipped by position only."""

    differentiable = False

    def __init__(self, call: Call) -> None:
        if call.block_table is not None:
            raise ValueError("paged_attention cannot be exported with symbolic sizes: fix them")
        super().__init__(call.q)
        self.call = call

    def fold_rows(self, call: Call, body: FoldBody, outputs: Shapes) -> Arrays:
        *heads, length, _ = call.q.shape
        if 0 in (*heads, length):
            return self.zeros(outputs)

        def visit(sums: Arrays, rows: Span) -> Arrays:
            return body(sums, Block((None,) * len(heads), rows))

        return _fold_tiles(0, length, _QUERIES, length, visit, self.zeros(outputs))

    def fold_keys(
        self, block: Block, step: KeyStep[State], state: State, merge: Join[State] | None = None
    ) -> State:
        length = self.call.k.shape[-2]
        if length == 0:
            return state

        def visit(so_far: State, keys: Span) -> State:
            return step(so_far, keys, True)

        bounds = self.bounds(self.call, block)
        return _fold_tiles(bounds.start, bounds.stop, _KEYS, length, visit, state)

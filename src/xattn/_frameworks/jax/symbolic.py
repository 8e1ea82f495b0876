"""The core's loops for sizes that ``jax.export`` leaves open until the program is called."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xattn._core.call import Array, Call, Gradients, Result
from xattn._core.ops import Block, Box, Span, State
from xattn._core.visibility import key_interval, positions
from xattn._frameworks.jax.loops import DenseOps

_QUERIES, _KEYS = 256, 512


def has_symbolic_size(call: Call) -> bool:
    return any(jax.export.is_symbolic_dim(n) for x in jax.tree.leaves(call) for n in x.shape)


def _tile(start: Array, most: int, length: Any) -> Span:
    """The tile from ``start``, moved back if it would pass the end of its axis."""
    size = jax.core.min_dim(length, most)
    return Span(jnp.minimum(start, jnp.int32(length - size)), size, start)


def _count(length: Array, most: int) -> Array:
    return (jnp.int32(length) + (most - 1)) // most


class SymbolicOps(DenseOps):
    """A tile spans every item and head, and is an edge. Tiles are skipped by position only."""

    differentiable = False

    def map_rows(self, call: Call, body: Callable[[Block], Result]) -> Result:
        def store(results: Result, block: Block) -> Result:
            parts = zip(results, body(block), strict=True)
            return Result(*(self._put(x, block.at_rows(), part) for x, part in parts))

        rows, widths = call.q.shape[:-1], (call.v.shape[-1], 1, 1)
        return self._fold_blocks(call, store, Result(*(self.full((*rows, n), 0.0) for n in widths)))

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], wanted: Any
    ) -> Gradients:
        return self._fold_blocks(call, body, self.zero_gradients(call, wanted))

    def _fold_blocks(self, call: Call, body: Callable[[State, Block], State], sums: State) -> State:
        rows, keys = call.q.shape[-2], call.k.shape[-2]

        def step(n: Array, sums: State) -> State:
            block = Block((), _tile(n * _QUERIES, _QUERIES, rows))
            p = positions(call, block, self)
            limit = jnp.int32(keys) if call.lengths is None else call.lengths.max()
            limit = jnp.minimum(limit, jnp.int32(keys))
            start, stop = key_interval(call.spec, p.min(), p.max(), limit, jnp.where)
            return body(sums, block._replace(plan=keys != 0 and (jnp.int32(start), stop, keys)))

        if 0 in call.q.shape[:-1]:
            return sums
        return lax.fori_loop(jnp.int32(0), _count(rows, _QUERIES), step, sums)

    def fold_keys(
        self,
        block: Block,
        step: Callable[[State, Span, bool], State],
        state: State,
        merge: Callable[[State, State], State] | None = None,
    ) -> State:
        if not block.plan:
            return state
        start, stop, keys = block.plan

        def visit(n: Array, so_far: State) -> State:
            return step(so_far, _tile(start + n * _KEYS, _KEYS, keys), True)

        return lax.fori_loop(jnp.int32(0), _count(stop - start, _KEYS), visit, state)

    def take(self, x: Array, box: Box) -> Array:
        for axis, span in enumerate(box, x.ndim - len(box)):
            if span is not None and x.shape[axis] != 1:
                x = lax.dynamic_slice_in_dim(x, span.start, span.size, axis)
        return x

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        return self._put(x, box, self.take(x, box) + self.sum_like(update, x))

    def _put(self, x: Array, box: Box, part: Array) -> Array:
        # An axis of size 1 is broadcast, and a start beyond its end is moved back to 0.
        spans = (None,) * (x.ndim - len(box)) + box
        return lax.dynamic_update_slice(x, part, [jnp.int32(s.start if s else 0) for s in spans])

"""The loop over rows for packed sequences, in which no block spans two of them."""

from functools import partial
from math import prod

import jax.numpy as jnp

from xattn._core.array import Array, Arrays, Index, Shapes
from xattn._core.call import Call
from xattn._core.ops import Block, Box, FoldBody, MapBody, Span
from xattn._frameworks.jax.loops import StagedOps
from xattn._kernels.memory import pool_order


def _as_held(pool: Array) -> Array:
    """Outside a loop, this cancels the steps that made the call's axes, so XLA copies nothing."""
    held = jnp.transpose(pool, pool_order(pool.ndim))
    return held[..., 0] if pool.shape[-1] == 1 else held


class SequenceOps(StagedOps):
    """A block has one height for all its steps, so there are two loops: one over the sequences that
    have a single query, and one over the blocks of the others.

    A block's own rows are those from ``rows.fresh`` to ``rows.end``, and only they are stored.
    """

    def __init__(self, call: Call, platform: str | None) -> None:
        super().__init__(call, platform)
        self.by_sequence = False
        pools = [x for name, x in call.arrays().items() if name in call.pools()]
        self.as_held = {id(x): _as_held(x) for x in pools}

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        assert call.cu_seqlens is not None
        sequences = call.cu_seqlens.shape[-1] - 1
        in_one_item = prod(call.cu_seqlens.shape[:-1]) == 1
        # Sequences with less than a tile of keys each are better off sharing blocks.
        are_long = call.capacity() >= sequences * self.tiles.keys and in_one_item
        self.by_sequence = are_long or call.block_table is not None
        return super().map_rows(call, body, outputs)

    def _fold_strips(self, axes: list[int], whole: Block, body: FoldBody, sums: Arrays) -> Arrays:
        if not self.by_sequence:
            return super()._fold_strips(axes, whole, body, sums)
        return self._fold_along(axes[:-1], whole, partial(self._fold_sequences, body), sums)

    def _fold_sequences(self, body: FoldBody, sums: Arrays, strip: Block) -> Arrays:
        bounds = jnp.ravel(self.take(self.call.cu_seqlens, (*strip.heads, None, None)))
        counts, rows, height = bounds[1:] - bounds[:-1], strip.rows.size, self.tiles.queries

        def fold_blocks(sums: Arrays, blocks: Array, height: int) -> Arrays:
            ends = jnp.cumsum(blocks, dtype=jnp.int32)

            def step(n: Index, sums: Arrays) -> Arrays:
                sequence = jnp.sum(ends <= n, dtype=jnp.int32)
                first = bounds[sequence] + (n - (ends[sequence] - blocks[sequence])) * height
                span = Span(jnp.minimum(first, rows - height), height, first, bounds[sequence + 1])
                return body(sums, strip._replace(rows=span))

            return self._repeat(0, ends[-1], rows, step, sums)

        sums = fold_blocks(sums, jnp.where(counts == 1, 1, 0).astype(jnp.int32), height=1)
        if rows == 1:
            return sums
        return fold_blocks(sums, jnp.where(counts > 1, (counts - 1) // height + 1, 0), height)

    def own_rows(self, block: Block) -> Box:
        if not self.by_sequence:
            return super().own_rows(block)
        return block._replace(rows=Span(block.rows.fresh, 1)).at_rows()  # one speaks for them all

    def put_rows(self, x: Array, block: Block, rows: Array) -> Array:
        if self.by_sequence:
            row = self.indices(block.rows)[:, None]
            is_own = (block.rows.fresh <= row) & (row < block.rows.end)
            rows = jnp.where(is_own, rows, self.take(x, block.at_rows()))
        return super().put_rows(x, block, rows)

    def take_slots(self, pool: Array, block: Block, page: Array, slot: Array) -> Array:
        index = self.slot_index(pool, block, page, slot)
        tile = self.as_held[id(pool)][tuple(index[axis] for axis in pool_order(pool.ndim)[:-1])]
        return tile[..., None] if pool.shape[-1] == 1 else tile

"""What the core asks of a framework or a compiler, beyond the array API: loops, slices, products.

The defaults here treat the whole call as one tile, which is the "dense" kernel.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xattn._core.array import Array, Arrays, Device, DType, Index, Namespace, Shape, Shapes
from xattn._core.call import Call

State = TypeVar("State")


class Span(NamedTuple):
    """Consecutive indices of one axis. ``start`` may be traced; ``size`` never is.

    Where all tiles must have one size, the last is moved back to fit, and so repeats the end of
    the one before. ``fresh`` is then the first index that is not a repeat. Or the last is padded,
    and ``end`` is the length of the axis.
    """

    start: Index
    size: Any  # an int, or a symbol for one
    fresh: Index | None = None
    end: Index | None = None


Box: TypeAlias = tuple[Span | None, ...]  # the trailing axes of an array; None is a whole axis


class KeyTile(NamedTuple):
    keys: Span
    is_edge: bool  # it has hidden pairs


class Block(NamedTuple):
    """The queries that are worked on together: some items and heads, and a span of rows."""

    heads: Box  # over (*batch, Hkv, G)
    rows: Span
    visits: Any = None  # a list of `KeyTile`, or whatever else this `Ops.fold_keys` reads

    def at_rows(self) -> Box:
        return (*self.heads, self.rows, None)

    def at_keys(self, keys: Span) -> Box:
        return (*self.heads, keys, None)

    def at_pairs(self, keys: Span) -> Box:
        return (*self.heads, self.rows, keys)


# What the core hands to the loops of `Ops`
MapBody: TypeAlias = Callable[[Block], Arrays]  # it gives a block's rows of each output
FoldBody: TypeAlias = Callable[[Arrays, Block], Arrays]  # it adds a block's share to each
KeyStep: TypeAlias = Callable[[State, Span, bool], State]  # the flag says that the tile is an edge
Join: TypeAlias = Callable[[State, State], State]


class Ops:
    differentiable = True  # the framework may differentiate straight through these operations
    repeats_products = True  # both passes get the same bits from the same product

    def __init__(self, xp: Namespace, dtype: DType, device: Device) -> None:
        self.xp = xp
        self.dtype = dtype  # the working precision, of scores and sums: float32 or float64
        self.operand_dtype = dtype  # of the factors of a product: 16 bits where that is faster
        self.device = device

    # Loops

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        """Assemble the ``outputs`` from the rows that ``body`` gives for each block."""
        return body(whole(call))

    def fold_rows(self, call: Call, body: FoldBody, outputs: Shapes) -> Arrays:
        """Pass ``outputs`` that start at zero through ``body``, which adds a block's share."""
        return body(self.zeros(outputs), whole(call))

    def fold_keys(
        self, block: Block, step: KeyStep[State], state: State, merge: Join[State] | None = None
    ) -> State:
        """Run ``step(state, keys, is_edge)`` over the key tiles that some query of ``block`` sees.

        An edge tile has hidden pairs. With ``merge``, a kernel may fold chunks of keys apart,
        each from the first ``state``, and join them.
        """
        for keys, edge in block.visits:
            state = step(state, keys, edge)
        return state

    # Slices. An axis of size 1 is broadcast, so it is never sliced.

    def take(self, x: Array, box: Box) -> Array:
        return x

    def load(self, x: Array, box: Box) -> Array:
        """A slice in the working precision."""
        return self.cast(self.take(x, box), self.dtype)

    def operand(self, x: Array, box: Box) -> Array:
        """A slice of q, k, v or the output's gradient, as `matmul` takes it."""
        return self.cast(self.take(x, box), self.operand_dtype)

    def take_from_pages(self, call: Call, block: Block, keys: Span) -> Arrays:
        """A tile of each pool, for the one sequence that the block's rows belong to.

        An entry of the table that no row needs may hold anything, so each is cut to the pool.
        """
        assert call.block_table is not None and call.cu_seqlens is not None
        xp, (pages, page_size), rows = self.xp, call.k.shape[-3:-1], block.rows
        table, bounds = (
            self.take(x, (*block.heads, None, None)) for x in (call.block_table, call.cu_seqlens)
        )
        first_row = rows.start if rows.fresh is None else rows.fresh
        has_ended = xp.astype(bounds[..., 1:] <= first_row, xp.int32)
        sequence = xp.reshape(xp.sum(has_ended), (1,))  # PyTorch reads a 0-d index on the host
        j = self.indices(keys)
        page = xp.clip(table[..., sequence, j // page_size], 0, pages - 1)
        pools = {name: x for name in call.pools() if (x := getattr(call, name)) is not None}
        return {name: self.take_slots(x, block, page, j % page_size) for name, x in pools.items()}

    def take_slots(self, pool: Array, block: Block, page: Array, slot: Array) -> Array:
        return pool[self.slot_index(pool, block, page, slot)]

    def slot_index(self, pool: Array, block: Block, page: Array, slot: Array) -> tuple[Array, ...]:
        """An array for each axis but the last. They broadcast to ``(*batch, Hkv, 1, keys)``."""
        index = []
        for axis, (span, size) in enumerate(zip(block.heads[:-1], pool.shape, strict=False)):
            heads = self.indices(Span(0, size) if span is None or size == 1 else span)
            index.append(self.xp.reshape(heads, (-1, *[1] * (pool.ndim - 2 - axis))))
        # A scale may be broadcast along the pages or their slots.
        pages, slots = pool.shape[-3:-1]
        return *index, page * int(pages > 1), slot * int(slots > 1)

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        """``x`` with ``update`` added to the box. It may overwrite ``x``."""
        return x + self.sum_like(update, x)

    def put_at(self, x: Array, box: Box, update: Array) -> Array:
        """`add_at`, for a box that still holds zeros. So a kernel need not read it."""
        return self.add_at(x, box, update)

    # Arrays of one axis, ``(..., 1, n)``, of which every block reads any part

    def gather(self, x: Array, block: Block, index: Array) -> Array:
        xp, places = self.xp, self._places(x, block, index)
        return xp.reshape(xp.take(xp.reshape(x, (-1,)), xp.reshape(places, (-1,))), places.shape)

    def scatter_add(self, x: Array, block: Block, index: Array, update: Array) -> Array:
        """``x`` with the tile ``update`` added at ``index``. It may overwrite ``x``."""
        xp, size, rows = self.xp, prod(x.shape), update.shape[-2]
        places = xp.broadcast_to(self._places(x, block, index), update.shape)
        if size > update.shape[-1] * 8:
            return xp.reshape(self.index_add(xp.reshape(x, (-1,)), places, update), x.shape)
        # Many terms meet in each number, so each row is summed apart, which rounds less.
        places = places + self.indices(Span(0, rows))[:, None] * size
        sums = self.index_add(self.full((rows * size,), 0.0), places, update)
        return x + xp.sum(xp.reshape(sums, (rows, *x.shape)), axis=0)

    def index_add(self, x: Array, index: Array, update: Array) -> Array:
        """``x[index] += update``, with repeats. Only frameworks that learn arrays need it."""
        raise NotImplementedError

    def _places(self, x: Array, block: Block, index: Array) -> Array:
        """Where ``index`` lies in all of ``x``, which under ``vmap`` has a copy for each item."""
        copies = prod(x.shape[:-1])
        if copies == 1:
            return index
        starts = self.xp.reshape(self.indices(Span(0, copies)) * x.shape[-1], (*x.shape[:-1], 1))
        return index + self.take(starts, block.at_rows())

    # Arithmetic

    def matmul(self, x: Array, y: Array) -> Array:
        """Factors in `operand_dtype`, summed in the working precision. Never TF32."""
        return x @ y

    def transpose(self, x: Array) -> Array:
        return x.mT

    def stop_gradient(self, x: Array) -> Array:
        return x

    def sum_like(self, x: Array, like: Array) -> Array:
        return self.sum_to(x, like.shape)

    def sum_to(self, x: Array, shape: Shape) -> Array:
        """Sum over the axes along which an array of this shape is broadcast."""
        axes = tuple(a for a in range(x.ndim) if shape[a] == 1 and x.shape[a] != 1)
        return self.xp.sum(x, axis=axes, keepdims=True) if axes else x

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    # New arrays

    def full(self, shape: Shape, value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.dtype, device=self.device)

    def number(self, value: float, dtype: DType) -> Array:
        return self.xp.full((), value, dtype=dtype, device=self.device)

    def zeros(self, shapes: Shapes) -> Arrays:
        return {name: self.full(shape, 0.0) for name, shape in shapes.items()}

    def indices(self, span: Span, shift: int = 0) -> Array:
        start = span.start + shift
        return self.xp.arange(start, start + span.size, dtype=self.xp.int32, device=self.device)


def whole(call: Call) -> Block:
    """Every query against every key."""
    count = call.capacity()
    visits = [KeyTile(Span(0, count), call.hides_keys())] if count else []
    return Block((), Span(0, call.q.shape[-2]), visits)

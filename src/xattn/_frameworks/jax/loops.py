"""The core's loops as ``lax`` loops, so that a program's size does not depend on the length."""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from xattn._core.array import Arrays, Index, Shape, Shapes, ceil_div
from xattn._core.call import Call
from xattn._core.intervals import Interval
from xattn._core.ops import Block, Box, FoldBody, Join, KeyStep, MapBody, Ops, Span, State
from xattn._core.visibility import BlockBounds, block_bounds, hidden_pairs, key_visibility
from xattn._kernels import tiling

Tree = TypeVar("Tree")

# XLA runs a batch of small products at a third of the rate of one large one, so tiles are one
# head wherever the length allows.
_CPU = tiling.Budget(queries=512, keys=512, scores=2**17, fewest_queries=256, grain=1)


def _varying_axes(x: Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(tree: Tree) -> Tree:
    """Inside ``shard_map``, mark each array as varying along every mesh axis that one of them does.

    A loop's state must have that type from the start.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(tree)))

    def widen(x: Array) -> Array:
        missing = tuple(axes - _varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(widen, tree) if axes else tree


class DenseOps(Ops):
    def __init__(self, like: Array) -> None:
        super().__init__(jnp, jnp.float64 if like.dtype == jnp.float64 else jnp.float32, None)
        self.axes = tuple(_varying_axes(like))

    def full(self, shape: Shape, value: float) -> Array:
        x = lax.full(shape, value, self.dtype)
        return lax.pcast(x, self.axes, to="varying") if self.axes else x

    def indices(self, span: Span, shift: int = 0) -> Array:
        return lax.iota(jnp.int32, span.size) + (span.start + shift)

    def matmul(self, x: Array, y: Array) -> Array:
        x, y = self.cast(x, self.operand_dtype), self.cast(y, self.operand_dtype)
        precision = lax.Precision.HIGHEST if self.operand_dtype == self.dtype else None
        return jnp.matmul(x, y, precision=precision, preferred_element_type=self.dtype)

    def index_add(self, x: Array, index: Array, update: Array) -> Array:
        return x.at[index].add(update)

    def stop_gradient(self, x: Array) -> Array:
        return lax.stop_gradient(x)


class LoopOps(DenseOps):
    """Slices at traced places. A subclass supplies `fold_rows` and `fold_keys`."""

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        def store(results: Arrays, block: Block) -> Arrays:
            rows = body(block)
            return {name: self.put_rows(results[name], block, rows[name]) for name in outputs}

        return self.fold_rows(call, store, outputs)

    def put_rows(self, x: Array, block: Block, rows: Array) -> Array:
        return _put(x, block.at_rows(), rows)

    def own_rows(self, block: Block) -> Box:
        """Those that decide which keys the block visits."""
        return block.at_rows()

    def bounds(self, call: Call, block: Block) -> BlockBounds:
        parts = {name: self.take(x, self.own_rows(block)) for name, x in call.bounds().items()}
        ranges = {name: Interval(jnp.min(x), jnp.max(x)) for name, x in parts.items()}
        return block_bounds(call, block.rows, ranges, jnp.where)

    def take(self, x: Array, box: Box) -> Array:
        starts, sizes = _window(x, box)
        if sizes == x.shape:
            return x
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        return _put(x, box, self.take(x, box) + self.sum_like(update, x))


class _KeyLoop(NamedTuple):
    """Step ``n``, from ``start`` to ``stop``, visits the tile ``keys(n)``."""

    start: Index
    stop: Index
    most: int  # ``stop`` never exceeds it
    keys: Callable[[Index], Span]
    is_edge: bool


class StagedOps(LoopOps):
    """Every tile has one shape, and the key loops have traced bounds.

    Reverse mode cannot pass through such a loop. With ``reversible``, each one runs over every
    tile instead, and skips the unwanted ones by a branch.
    """

    def __init__(
        self,
        call: Call,
        platform: str | None,
        *,
        differentiable: bool = False,
        reversible: bool = False,
    ) -> None:
        super().__init__(call.q)
        on_cpu = platform == "cpu"
        self.tiles = tiling.choose_tiles(call, _CPU if on_cpu else tiling.ACCELERATOR, uniform=True)
        self.call, self.differentiable, self.reversible = call, differentiable, reversible
        if not (on_cpu or differentiable or reversible):
            self.operand_dtype = call.q.dtype  # an accelerator multiplies 16 bits the faster
        self.squeezed: dict[int, Array] = {}

    def fold_rows(self, call: Call, body: FoldBody, outputs: Shapes) -> Arrays:
        """The outer loop makes a plan, and the inner one is over the heads that share it."""
        if 0 in call.q.shape[:-1]:
            return self.zeros(outputs)
        # XLA copies an array into a loop just to reorder its axes of size 1, so loops get none.
        self.squeezed = {id(x): jnp.squeeze(x) for x in call.arrays().values()}
        axes, rules = range(call.q.ndim - 1), call.rules()
        inner = [axis for axis in axes[:-1] if all(x.shape[axis] == 1 for x in rules)]
        outer = [axis for axis in axes if axis not in inner]

        def share_a_plan(sums: Arrays, strip: Block) -> Arrays:
            strip = strip._replace(visits=self._plan(call, strip))
            return self._fold_along(inner, strip, body, sums)

        everything = Block((None,) * (call.q.ndim - 2), Span(0, call.q.shape[-2]))
        return self._fold_strips(outer, everything, share_a_plan, self.zeros(outputs))

    def _fold_strips(self, axes: list[int], whole: Block, body: FoldBody, sums: Arrays) -> Arrays:
        """The last of the ``axes`` is that of the rows."""
        return self._fold_along(axes, whole, body, sums)

    def _fold_along(self, axes: list[int], whole: Block, body: FoldBody, sums: Arrays) -> Arrays:
        """One loop over the blocks that come of cutting ``whole`` along these axes of q."""
        shape, sizes = self.call.q.shape, (*self.tiles.heads, self.tiles.queries)
        counts = {axis: ceil_div(shape[axis], sizes[axis]) for axis in axes}

        def step(n: Index, sums: Arrays) -> Arrays:
            spans: dict[int, Span] = {}
            for axis in reversed(axes):
                place = 0
                if counts[axis] > 1:
                    count = jnp.int32(counts[axis])
                    n, place = lax.div(n, count), lax.rem(n, count)
                spans[axis] = _tile(place * sizes[axis], sizes[axis], shape[axis])
            heads = tuple(spans.get(axis, span) for axis, span in enumerate(whole.heads))
            return body(sums, Block(heads, spans.get(len(heads), whole.rows), whole.visits))

        total = prod(counts.values())
        return self._repeat(0, total, total, step, sums)

    def _plan(self, call: Call, strip: Block) -> list[_KeyLoop]:
        """A loop over the full tiles, and one over the edges."""
        spec, width, count = call.spec, self.tiles.keys, call.capacity()
        most, has_edges = ceil_div(count, width), call.hides_keys() or count % width != 0
        if most <= 1 or not has_edges:
            return [_KeyLoop(0, most, most, lambda n: _tile(n * width, width, count), has_edges)]

        bounds = self.bounds(call, strip)
        if spec.left is not None and spec.right is not None and call.offsets is None:
            most = min(most, ceil_div(spec.left + spec.right + strip.rows.size, width))
        if most == 1:  # one tile holds the whole window
            window = Span(jnp.minimum(bounds.start, count - width), width)
            return [_KeyLoop(0, 1, 1, lambda n: window, is_edge=True)]

        starts = jnp.asarray(bounds.start, jnp.int32) + width * lax.iota(jnp.int32, most)
        seen = starts < bounds.stop
        full = (bounds.full_start <= starts) & (starts + width <= bounds.full_stop)
        if call.has_patterns() and call.is_packed() and call.origin is not None:
            full = jnp.zeros_like(full)  # asking about every key would cost all the sequences
        elif call.has_patterns():
            some, every = key_visibility(call, strip, Span(0, count), self)
            seen = seen & (_count_within(some, starts, width) > 0)
            full = full & (_count_within(every, starts, width) == width)
        # The full tiles come first, then the edges, and the empty ones last.
        _, starts = lax.sort((jnp.where(full, 0, jnp.where(seen, 1, 2)), starts), num_keys=1)
        first_edge, first_empty = jnp.sum(full), jnp.sum(seen)
        aligned = spec.left is None and call.origin is None  # the tiles start at key 0

        def edge(n: Index) -> Span:
            return _tile(starts[n], width, count, aligned)

        return [
            _KeyLoop(0, first_edge, most, lambda n: Span(starts[n], width), is_edge=False),
            _KeyLoop(first_edge, first_empty, most, edge, is_edge=True),
        ]

    def fold_keys(
        self, block: Block, step: KeyStep[State], state: State, merge: Join[State] | None = None
    ) -> State:
        def visit(loop: _KeyLoop, n: Index, so_far: State) -> State:
            keys = loop.keys(n)
            if not loop.is_edge or self.call.spec.mask_mod is None:
                return step(so_far, keys, loop.is_edge)
            # Intervals could not tell whether this tile is empty.
            is_empty = jnp.all(hidden_pairs(self.call, block, keys, self))
            return lax.cond(is_empty, lambda x: x, lambda x: step(x, keys, True), so_far)

        for loop in block.visits:
            state = self._repeat(loop.start, loop.stop, loop.most, partial(visit, loop), state)
        return state

    def _repeat(
        self,
        start: Index,
        stop: Index,
        most: int,
        body: Callable[[Index, State], State],
        state: State,
    ) -> State:
        """``body(n, state)`` for n from ``start`` to ``stop``, which is at most ``most``."""
        is_fixed = isinstance(start, int) and isinstance(stop, int)
        if is_fixed and stop - start <= 1:
            return body(start, state) if stop > start else state
        if not self.reversible:
            return lax.fori_loop(jnp.int32(start), jnp.int32(stop), body, state)

        @jax.checkpoint
        def step(state: State, n: Array) -> tuple[State, None]:
            if is_fixed:
                return body(n, state), None
            return lax.cond((start <= n) & (n < stop), body, lambda _, x: x, n, state), None

        return lax.scan(step, state, lax.iota(jnp.int32, most))[0]

    def take(self, x: Array, box: Box) -> Array:
        if id(x) not in self.squeezed:
            return super().take(x, box)
        kept = tuple(span for span, n in zip(box, x.shape, strict=True) if n != 1)
        _, sizes = _window(x, box)
        if sizes == x.shape:
            return x
        return jnp.reshape(super().take(self.squeezed[id(x)], kept), sizes)


def _tile(start: Index, size: int, length: int, aligned: bool = True) -> Span:
    """The tile from ``start``, moved back if it could pass the end of its axis."""
    if isinstance(start, int) or (aligned and length % size == 0):
        return Span(start, size)
    return Span(jnp.minimum(start, length - size), size, fresh=start)


def _window(x: Array, box: Box) -> tuple[list[Array], Shape]:
    """The starts and sizes of a slice, with all of each broadcast axis."""
    spans = [
        Span(0, n) if span is None or n == 1 else span for span, n in zip(box, x.shape, strict=True)
    ]
    return [jnp.int32(span.start) for span in spans], tuple(span.size for span in spans)


def _put(x: Array, box: Box, part: Array) -> Array:
    if part.shape == x.shape:
        return part
    starts, _ = _window(x, box)
    return lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)


def _count_within(flags: Array, starts: Array, width: int) -> Array:
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    return jnp.take(before, starts + width, mode="clip") - jnp.take(before, starts, mode="clip")

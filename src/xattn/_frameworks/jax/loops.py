"""The core's loops as ``lax`` loops, so that a program's size does not depend on the length."""

from collections.abc import Callable, Collection
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xattn._core.call import Array, Call, Gradients, Result, Shape
from xattn._core.ops import Block, Box, Ops, Span, State
from xattn._core.visibility import hidden_pairs, key_interval, key_visibility, positions
from xattn._kernels import tiling

# XLA runs a batch of small products at a third of the rate of one large one, so tiles are one
# head wherever the length allows.
_CPU = tiling.Budget(queries=512, keys=512, scores=2**17, fewest_queries=256, grain=1)


def _varying_axes(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(tree: Any) -> Any:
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


class StagedOps(DenseOps):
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
        self.differentiable, self.reversible = differentiable, reversible
        if not (on_cpu or differentiable or reversible):
            self.operand_dtype = call.q.dtype  # an accelerator multiplies 16 bits the faster
        self.call, self.key_count = call, call.k.shape[-2]
        self.squeezed: dict[int, Array] = {}

    def read_in_place(self, *arrays: Array) -> None:
        # XLA copies an array into a loop just to reorder its axes of size 1, so loops get none.
        self.squeezed = {id(x): jnp.squeeze(x) for x in arrays if x is not None}

    def _repeat(self, start: Any, stop: Any, most: int, body: Callable, state: State) -> State:
        """``body(n, state)`` for n from ``start`` to ``stop``, which is at most ``most``."""
        fixed = isinstance(start, int) and isinstance(stop, int)
        if fixed and stop - start <= 1:
            return body(start, state) if stop > start else state
        if not self.reversible:
            return lax.fori_loop(jnp.int32(start), jnp.int32(stop), body, state)

        @jax.checkpoint
        def step(state: State, n: Array) -> tuple[State, None]:
            if fixed:
                return body(n, state), None
            return lax.cond((start <= n) & (n < stop), body, lambda _, x: x, n, state), None

        return lax.scan(step, state, lax.iota(jnp.int32, most))[0]

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], wanted: Collection[str]
    ) -> Gradients:
        return self._fold_blocks(call, body, self.zero_gradients(call, wanted))

    def _fold_blocks(self, call: Call, body: Callable[[Any, Block], Any], sums: Any) -> Any:
        """The outer loop is over blocks that need their own plan, the inner over other heads."""
        shape, sizes = call.q.shape[:-1], (*self.tiles.heads, self.tiles.queries)
        if 0 in shape:
            return sums
        self.read_in_place(*call[1:])
        counts = [-(-n // size) for n, size in zip(shape, sizes, strict=True)]
        rules, axes = call.rules(), range(len(shape))
        outer = [a for a in axes if a == axes[-1] or any(x.shape[a] != 1 for x in rules)]
        inner = [a for a in axes if a not in outer]

        def loop(over: list[int], spans: dict[int, Span], then: Callable, sums: Any) -> Any:
            def step(n: Any, sums: Any) -> Any:
                found = dict(spans)
                for axis in reversed(over):
                    at: Any = 0
                    if counts[axis] > 1:
                        n, at = (
                            lax.div(n, jnp.int32(counts[axis])),
                            lax.rem(n, jnp.int32(counts[axis])),
                        )
                    found[axis] = _span(at * sizes[axis], sizes[axis], shape[axis], True)
                return then(found, sums)

            total = prod(counts[axis] for axis in over)
            return self._repeat(0, total, total, step, sums)

        def block(spans: dict[int, Span], plan: Any = None) -> Block:
            return Block(tuple(spans.get(axis) for axis in axes[:-1]), spans[axes[-1]], plan)

        def strip(spans: dict[int, Span], sums: Any) -> Any:
            plan = self._plan(call, block(spans))
            return loop(inner, spans, lambda spans, sums: body(sums, block(spans, plan)), sums)

        return loop(outer, {}, strip, sums)

    def map_rows(self, call: Call, body: Callable[[Block], Result]) -> Result:
        def store(results: Result, block: Block) -> Result:
            box = block.at_rows()
            return Result(*(_put(x, box, y) for x, y in zip(results, body(block), strict=True)))

        rows, widths = call.q.shape[:-1], (call.v.shape[-1], 1, 1)
        return self._fold_blocks(call, store, Result(*(self.full((*rows, n), 0.0) for n in widths)))

    def _plan(self, call: Call, strip: Block) -> list[tuple[Any, Any, int, Callable, bool]]:
        """A loop over the full tiles and one over the edges: bounds, most steps, span, is_edge."""
        spec, width, count = call.spec, self.tiles.keys, self.key_count
        most, edges = -(-count // width), call.hides_keys() or count % width != 0
        if count == 0:
            return []
        if most == 1 or not edges:
            return [(0, most, most, lambda n: _span(n * width, width, count, True), edges)]

        p = positions(call, strip, self)
        first, last = jnp.min(p), jnp.max(p)
        lengths = count if call.lengths is None else self.take(call.lengths, strip.at_rows())
        shortest, longest = (jnp.minimum(extreme(lengths), count) for extreme in (jnp.min, jnp.max))
        start, stop = key_interval(spec, first, last, longest, jnp.where)
        low, high = key_interval(spec, last, first, shortest, jnp.where)
        if call.origin is not None:
            firsts = -self.take(call.origin, strip.at_rows())
            start, low = jnp.maximum(start, jnp.min(firsts)), jnp.maximum(low, jnp.max(firsts))
        aligned = spec.left is None and call.origin is None  # the tiles start at key 0
        if spec.left is not None and spec.right is not None and call.offsets is None:
            most = min(most, -(-(spec.left + spec.right + strip.rows.size) // width))
        if most == 1:  # one tile holds the whole window
            return [(0, 1, 1, lambda n: Span(jnp.minimum(start, count - width), width), True)]

        begins = jnp.asarray(start, jnp.int32) + width * lax.iota(jnp.int32, most)
        seen, full = begins < stop, (low <= begins) & (begins + width <= high)
        if call.has_patterns() and call.is_packed():
            full = jnp.zeros_like(full)  # asking about every key would cost all the sequences
        elif call.has_patterns():
            some, every = (
                _count_within(flags, begins, width)
                for flags in key_visibility(call, strip, Span(0, count), self)
            )
            seen, full = seen & (some > 0), full & (every == width)
        _, ordered = lax.sort((jnp.where(full, 0, jnp.where(seen, 1, 2)), begins), num_keys=1)
        fulls, total = jnp.sum(full), jnp.sum(seen)
        return [
            (0, fulls, most, lambda n: Span(ordered[n], width), False),
            (fulls, total, most, lambda n: _span(ordered[n], width, count, aligned), True),
        ]

    def fold_keys(
        self,
        block: Block,
        step: Callable[[State, Span, bool], State],
        state: State,
        merge: Callable[[State, State], State] | None = None,
    ) -> State:
        for start, stop, most, span, edge in block.plan:

            def visit(n: Any, so_far: State, span: Callable = span, edge: bool = edge) -> State:
                keys = span(n)
                if not edge or self.call.spec.mask_mod is None:
                    return step(so_far, keys, edge)
                # Intervals could not tell whether this tile is empty.
                unseen = jnp.all(hidden_pairs(self.call, block, keys, self))
                return lax.cond(unseen, lambda x: x, lambda x: step(x, keys, edge), so_far)

            state = self._repeat(start, stop, most, visit, state)
        return state

    def take(self, x: Array, box: Box) -> Array:
        starts, sizes = _window(x, box)
        if sizes == x.shape:
            return x
        kept = [axis for axis, n in enumerate(x.shape) if n != 1]
        source = self.squeezed.get(id(x))
        if source is None:
            return lax.dynamic_slice(x, starts, sizes, **_NOT_NEGATIVE)
        part = lax.dynamic_slice(
            source, [starts[a] for a in kept], [sizes[a] for a in kept], **_NOT_NEGATIVE
        )
        return part.reshape(sizes)

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        return _put(x, box, self.take(x, box) + self.sum_like(update, x))


_NOT_NEGATIVE = {"allow_negative_indices": False}


def _span(start: Any, size: int, length: int, aligned: bool) -> Span:
    """The tile from ``start``, moved back if it could pass the end of its axis."""
    if isinstance(start, int) or (aligned and length % size == 0):
        return Span(start, size)
    return Span(jnp.minimum(start, length - size), size, start)


def _window(x: Array, box: Box) -> tuple[list[Array], Shape]:
    spans = [
        Span(0, n) if span is None or n == 1 else span for span, n in zip(box, x.shape, strict=True)
    ]
    return [jnp.int32(span.start) for span in spans], tuple(span.size for span in spans)


def _put(x: Array, box: Box, part: Array) -> Array:
    if part.shape == x.shape:
        return part
    return lax.dynamic_update_slice(x, part, _window(x, box)[0], **_NOT_NEGATIVE)


def _count_within(flags: Array, begins: Array, width: int) -> Array:
    before = jnp.cumulative_sum(flags, dtype=jnp.int32, include_initial=True)
    return jnp.take(before, begins + width, mode="clip") - jnp.take(before, begins, mode="clip")

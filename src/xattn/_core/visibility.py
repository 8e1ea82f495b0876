"""Which keys a query sees: the reach of a block of queries, and the mask of an edge tile."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from xattn._core.array import Array, Index, Namespace
from xattn._core.call import MAX_INDEX, Call, Spec
from xattn._core.functions import Evaluator, function_inputs
from xattn._core.intervals import Interval, mask_bounds
from xattn._core.ops import Block, Ops, Span

Where: TypeAlias = Callable[[Index, Index, Index], Index]


class BlockBounds(NamedTuple):
    """The keys that a block's queries reach by position. Either interval may be empty. ::

    some query:    start                              stop
    every query:         full_start        full_stop
    tiles:         | edge |      full      |   edge   |
    """

    start: Index
    stop: Index
    full_start: Index
    full_stop: Index


def positions(call: Call, block: Block, ops: Ops) -> Array:
    """Where the block's queries stand among the keys, as a column."""
    p = ops.indices(block.rows, call.spec.offset)[:, None]
    return p if call.offsets is None else p + ops.take(call.offsets, block.at_rows())


def once_per_row(x: Array, block: Block, ops: Ops) -> Array:
    """Zero the rows that an earlier block has counted."""
    if block.rows.fresh is None:
        return x
    return ops.xp.where(ops.indices(block.rows)[:, None] < block.rows.fresh, 0.0, x)


def key_limit(call: Call, block: Block, ops: Ops) -> Index:
    """The index at which each item's keys end."""
    return call.key_limit() if call.lengths is None else ops.take(call.lengths, block.at_rows())


def _choose(flag: bool, x: int, y: int) -> int:
    return x if flag else y


def key_interval(
    spec: Spec, first: Index, last: Index, limit: Index, where: Where = _choose
) -> tuple[Index, Index]:
    """The keys ``[start, stop)`` that some query in positions ``first`` to ``last`` reaches.

    Swap ``first`` and ``last`` for the keys that all of them reach. No step overflows int32.
    """
    start, stop = 0, limit
    if spec.left is not None:
        start = where(first > spec.left, first, spec.left) - spec.left
    if spec.right is not None:
        room = MAX_INDEX - spec.right
        end = where(last < room, last, room) + spec.right
        stop = where(end < limit, end + 1, limit)
    return start, stop


def row_intervals(call: Call, block: Block, ops: Ops) -> tuple[Index, Index]:
    """``[start, stop)`` for each query, by causality, the window and its sequence's ends."""
    p = positions(call, block, ops)
    start, stop = key_interval(call.spec, p, p, key_limit(call, block, ops), ops.xp.where)
    if call.origin is not None:
        first = -ops.take(call.origin, block.at_rows())
        start = ops.xp.where(first > start, first, start)
    return start, stop


def block_bounds(
    call: Call, rows: Span, ranges: Mapping[str, Interval], where: Where = _choose
) -> BlockBounds:
    """What the `row_intervals` of a block come to, on the host or traced.

    ``ranges`` has the least and greatest value, within the block, of each of `Call.bounds`.
    """
    first = call.spec.offset + rows.start
    last = first + (rows.size - 1)
    if "offsets" in ranges:
        first, last = first + ranges["offsets"].low, last + ranges["offsets"].high
    shortest = longest = count = call.key_count()
    if "lengths" in ranges:
        shortest, longest = (where(n < count, n, count) for n in ranges["lengths"])
    start, stop = key_interval(call.spec, first, last, longest, where)
    full_start, full_stop = key_interval(call.spec, last, first, shortest, where)
    if "origin" in ranges:
        earliest, latest = -ranges["origin"].high, -ranges["origin"].low
        start = where(earliest > start, earliest, start)
        full_start = where(latest > full_start, latest, full_start)
    return BlockBounds(start, stop, full_start, full_stop)


def hidden_pairs(call: Call, block: Block, keys: Span, ops: Ops) -> Array | None:
    """True where a query of the block does not see a key of the span; None if there is no rule."""
    spec, pairs = call.spec, block.at_pairs(keys)
    j = ops.indices(keys)[None, :]
    start, stop = row_intervals(call, block, ops)
    reasons = []
    if keys.fresh is not None:
        reasons.append(j < keys.fresh)
    if keys.end is not None:
        reasons.append(j >= keys.end)
    if block.rows.end is not None:
        reasons.append(ops.indices(block.rows)[:, None] >= block.rows.end)
    if spec.left is not None or call.origin is not None:
        reasons.append(j < start)
    if spec.right is not None or spec.length is not None or call.lengths is not None:
        reasons.append(j >= stop)
    if call.q_ids is not None and call.k_ids is not None:
        reasons.append(ops.take(call.q_ids, pairs) != ops.take(call.k_ids, pairs))
    reasons += masked_pairs(call, block, keys, ops)
    if spec.mask_mod is not None:
        p = positions(call, block, ops)
        inputs = function_inputs(call, block, p, j, ops)
        seen = Evaluator(call, block, inputs, ops).run(spec.mask_mod)
        reasons.append(ops.xp.broadcast_arrays(~seen, p, j)[0])
    return reduce(operator.or_, reasons) if reasons else None


def masked_pairs(call: Call, block: Block, keys: Span, ops: Ops) -> list[Array]:
    """Where the mask hides a pair, and where the bias does: the rules that follow no interval."""
    pairs, reasons = block.at_pairs(keys), []
    if call.mask is not None:
        reasons.append(~ops.take(call.mask, pairs))
    if call.bias is not None:
        reasons.append(ops.take(call.bias, pairs) == -ops.xp.inf)
    return reasons


def mask_mod_bounds(
    call: Call, block: Block, p: tuple[Array, Array], j: tuple[Array, Array], ops: Ops
) -> Interval:
    """Whether `mask_mod` is surely true, and possibly, for these ranges of positions and keys."""
    assert call.spec.mask_mod is not None
    (p_low, p_high), (j_low, j_high) = p, j
    low = function_inputs(call, block, p_low, j_low, ops)
    high = function_inputs(call, block, p_high, j_high, ops)
    varies = {"q_idx": p_low is not p_high, "kv_idx": j_low is not j_high}
    high_inputs = {name: high[name] for name in varies if varies[name]}
    return mask_bounds(call.spec.mask_mod, Evaluator(call, block, low, ops), high_inputs)


def segment_intervals(q_ids: Array, k_ids: Array, xp: Namespace) -> tuple[Array, Array, Array]:
    """``(start, stop, unbroken_stop)`` for each query of one item, from ids of one axis.

    The keys with the query's id lie within ``[start, stop)``, and all of ``[start, unbroken_stop)``
    have it. For ids in runs the two are the same, so packed documents skip tiles as a window does.
    """
    count, order = k_ids.shape[-1], xp.argsort(k_ids, stable=True)
    in_order = xp.take(k_ids, order)
    low, high = (xp.searchsorted(in_order, q_ids, side=side) for side in ("left", "right"))
    found = low < high
    start = xp.where(found, xp.take(order, xp.where(found, low, 0)), count)
    stop = xp.where(found, xp.take(order, xp.where(found, high - 1, 0)) + 1, 0)
    unbroken_stop = xp.where(stop - start == high - low, stop, 0)
    return xp.astype(start, xp.int32), xp.astype(stop, xp.int32), xp.astype(unbroken_stop, xp.int32)


def key_visibility(call: Call, block: Block, keys: Span, ops: Ops) -> tuple[Array, Array]:
    """Two flags a key, by the patterns: some query may see it; every query does."""
    xp, pairs = ops.xp, block.at_pairs(keys)
    others = tuple(range(call.q.ndim - 1))
    some = every = xp.ones((keys.size,), dtype=xp.bool, device=ops.device)

    def by_key(extreme: Callable[..., Array], x: Array) -> Array:
        # Rows first, and extremes for `any` and `all`: only that is vectorised everywhere.
        return extreme(extreme(x, axis=-2, keepdims=True), axis=others)

    if call.mask is not None:
        x = xp.astype(ops.take(call.mask, pairs), xp.uint8)
        some, every = some & (by_key(xp.max, x) > 0), every & (by_key(xp.min, x) > 0)
    if call.bias is not None:
        x = ops.stop_gradient(ops.take(call.bias, pairs))
        some = some & (by_key(xp.max, x) != -xp.inf)
        every = every & (by_key(xp.min, x) > -xp.inf)
    if call.spec.mask_mod is not None:
        p, j = positions(call, block, ops), ops.indices(keys)[None, :]
        ends = xp.min(p, axis=-2, keepdims=True), xp.max(p, axis=-2, keepdims=True)
        ones = xp.ones((*[1] * len(others), keys.size), dtype=xp.bool, device=ops.device)
        surely, possibly = mask_mod_bounds(call, block, ends, (j, j), ops)
        some = some & xp.any(possibly & ones, axis=others)
        every = every & xp.all(surely & ones, axis=others)
    if call.q_ids is not None and call.k_ids is not None:
        # Looking each key's id up among the queries' avoids comparing every pair.
        q_ids, k_ids = ops.take(call.q_ids, pairs), ops.take(call.k_ids, pairs)
        known = xp.sort(xp.reshape(q_ids, (-1,)))
        wanted = xp.reshape(k_ids, (-1,), copy=True)  # PyTorch warns of a strided search
        nearest = known
        if known.shape[0] > 1:
            nearest = xp.take(known, xp.searchsorted(known[:-1], wanted))
        some = some & xp.any(xp.reshape(nearest == wanted, k_ids.shape), axis=others)
        low, high = (extreme(q_ids, axis=-2, keepdims=True) for extreme in (xp.min, xp.max))
        every = every & xp.all((k_ids == low) & (k_ids == high), axis=others)
    return some, every

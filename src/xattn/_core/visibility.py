"""Which keys a query sees: the reach of a block of queries, and the mask of an edge tile."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from xattn._call import Array, Call, Spec
from xattn._core.ops import Block, Ops, Span

_MASKS_KEPT = 8


def positions(call: Call, block: Block, ops: Ops) -> Array:
    """Where the block's queries stand among the keys, as a column."""
    p = ops.indices(block.rows, call.spec.offset)[:, None]
    return p if call.offsets is None else p + ops.take(call.offsets, block.at_rows())


def key_interval(
    spec: Spec,
    first: Any,
    last: Any,
    length: Any,
    maximum: Callable[[Any, Any], Any] = max,
    minimum: Callable[[Any, Any], Any] = min,
) -> tuple[Any, Any]:
    """The keys ``[start, stop)`` that some query in positions ``first`` to ``last`` reaches.

    Swap ``first`` and ``last`` for the keys that all of them reach.
    """
    start = 0 if spec.left is None else maximum(first - spec.left, 0)
    stop = length if spec.right is None else minimum(last + spec.right + 1, length)
    return start, stop


def hidden_pairs(call: Call, block: Block, keys: Span, ops: Ops) -> Array:
    """True where a query of the block does not see a key of the span; None if there is no rule."""
    if ops.masks is None or call.rules():
        return _hidden_pairs(call, block, keys, ops)
    geometry = tile_geometry(call.spec, block, keys)
    hidden = ops.masks.get(geometry)
    if hidden is None:
        if len(ops.masks) >= _MASKS_KEPT:
            ops.masks.clear()
        hidden = ops.masks[geometry] = _hidden_pairs(call, block, keys, ops)
    return hidden


def tile_geometry(spec: Spec, block: Block, keys: Span) -> tuple:
    """What the mask of a tile within the keys' length depends on, if no rule is an array."""
    lead = spec.offset + block.rows.start - keys.start
    return spec.left, spec.right, lead, block.rows.size, keys.size


def _hidden_pairs(call: Call, block: Block, keys: Span, ops: Ops) -> Array:
    spec, pairs = call.spec, block.at_pairs(keys)
    j = ops.indices(keys)[None, :]
    reasons = []
    if keys.fresh is not None:
        reasons.append(j < keys.fresh)
    if spec.length is not None:
        reasons.append(j >= spec.length)
    if call.lengths is not None:
        reasons.append(j >= ops.take(call.lengths, pairs))
    if spec.left is not None or spec.right is not None:
        p = positions(call, block, ops)
        if spec.left is not None:
            reasons.append(j < p - spec.left)
        if spec.right is not None:
            reasons.append(j > (p + spec.right if spec.right else p))
    if call.q_ids is not None:
        reasons.append(ops.take(call.q_ids, pairs) != ops.take(call.k_ids, pairs))
    if call.mask is not None:
        reasons.append(~ops.take(call.mask, pairs))
    if call.bias is not None:
        reasons.append(ops.take(call.bias, pairs) == -ops.xp.inf)
    return reduce(operator.or_, reasons) if reasons else None


def survey(call: Call, block: Block, keys: Span, ops: Ops) -> tuple[Array, Array]:
    """Two flags a key, by segments, mask and bias: some query may see it; every query does."""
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
    if call.q_ids is not None:
        # Looking each key's id up among the queries' avoids comparing every pair.
        q_ids, k_ids = ops.take(call.q_ids, pairs), ops.take(call.k_ids, pairs)
        known = xp.sort(xp.reshape(q_ids, (-1,)))
        wanted = xp.reshape(k_ids, (-1,), copy=True)  # PyTorch warns of a strided search
        nearest = (
            xp.take(known, xp.searchsorted(known[:-1], wanted)) if known.shape[0] > 1 else known
        )
        some = some & xp.any(xp.reshape(nearest == wanted, k_ids.shape), axis=others)
        low, high = (extreme(q_ids, axis=-2, keepdims=True) for extreme in (xp.min, xp.max))
        every = every & xp.all((k_ids == low) & (k_ids == high), axis=others)
    return some, every

"""The weights, and their sums over the queries."""

from xattn._core.array import Array, Arrays
from xattn._core.call import Call
from xattn._core.dropout import dropout_factors
from xattn._core.fields import KEYS, ROWS, field
from xattn._core.forward import finish
from xattn._core.ops import Block, Ops, Span, whole
from xattn._core.scores import Scores, load_kv, load_queries, tile_scores
from xattn._core.softmax import Partial, no_keys
from xattn._core.tape import Tape
from xattn._core.visibility import once_per_row

WEIGHTS_FIELDS = {
    "weights": field(ROWS, KEYS, "input"),
    "key_mass": field(None, KEYS, "work"),  # the sum of a key's weights
    "key_viewers": field(None, KEYS, "work"),  # how many queries see it
}


def weights_by_tiles(call: Call, given: Arrays, outputs: tuple[str, ...], ops: Ops) -> Arrays:
    """Those of `WEIGHTS_FIELDS` that are named. ``given`` comes from `row_statistics`."""
    xp = ops.xp

    def weigh(found: Arrays, block: Block) -> Arrays:
        q = load_queries(call, block, ops)
        row_max = ops.load(given["row_max"], block.at_rows())
        reciprocal = 1.0 / ops.load(given["row_sum"], block.at_rows())

        def step(state: tuple[Arrays], keys: Span, edge: bool) -> tuple[Arrays]:
            kv = load_kv(call, block, keys, ops)
            tile = tile_scores(call, block, keys, edge, q, kv, ops, Tape(xp))
            gaps = tile.values - row_max
            if not ops.repeats_products:  # a large score that is rounded up would overflow
                gaps = xp.minimum(gaps, 0.0)
            weights = _as_used(xp.exp(gaps) * reciprocal, call, block, keys, tile, ops)
            weights = once_per_row(weights, block, ops)

            found, at_pairs = dict(state[0]), block.at_pairs(keys)
            by_key = (*block.heads, None, keys)
            if "weights" in found:
                found["weights"] = ops.put_at(found["weights"], at_pairs, weights)
            if "key_mass" in found:
                mass = xp.sum(weights, axis=-2, keepdims=True)
                found["key_mass"] = ops.add_at(found["key_mass"], by_key, mass)
            if "key_viewers" in found:
                seen = once_per_row(tile.hide(ops.full(weights.shape, 1.0), ops), block, ops)
                viewers = xp.sum(seen, axis=-2, keepdims=True)
                found["key_viewers"] = ops.add_at(found["key_viewers"], by_key, viewers)
            return (found,)

        return ops.fold_keys(block, step, (found,))[0]

    shapes = {name: call.shape_of(WEIGHTS_FIELDS[name]) for name in outputs}
    return ops.fold_rows(call, weigh, shapes)


def weights_at_once(call: Call, ops: Ops) -> Array:
    """The matrix ``(..., L, S)`` as one tile, which a framework can differentiate."""
    xp, block, keys = ops.xp, whole(call), Span(0, call.k.shape[-2])
    q, kv = load_queries(call, block, ops), load_kv(call, block, keys, ops)
    tile = tile_scores(call, block, keys, True, q, kv, ops, Tape(xp))
    scores = tile.masked(ops)
    if keys.size == 0:
        return scores
    row_max = xp.max(ops.stop_gradient(scores), axis=-1, keepdims=True)
    row_max = xp.maximum(no_keys(scores.shape[:-1], 1, ops).row_max, row_max)
    terms = xp.exp(scores - row_max)
    total = Partial(row_max, xp.sum(terms, axis=-1, keepdims=True), terms)
    return _as_used(finish(call, block, total, ops).out, call, block, keys, tile, ops)


def _as_used(softmax: Array, call: Call, block: Block, keys: Span, tile: Scores, ops: Ops) -> Array:
    """With dropout, and exactly 0 where hidden, even in a row of NaN."""
    if call.streams is not None:
        softmax = softmax * dropout_factors(call, block, keys, ops)
    return tile.hide(softmax, ops)

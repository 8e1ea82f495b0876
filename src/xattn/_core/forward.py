"""The forward pass: softmax(q k^T) v, one tile of scores at a time."""

from xattn._call import Array, Call
from xattn._core.dropout import dropout_factors
from xattn._core.ops import Block, Ops, Span, whole
from xattn._core.scores import alibi_shift, grouped_matmul, scaled_queries, tile_scores
from xattn._core.softmax import Partial, combine, exponentiate, no_keys, normalise, with_sinks
from xattn._core.visibility import hidden_pairs


def forward(call: Call, ops: Ops) -> tuple[Array, ...]:
    """``out`` ``(..., L, Dv)`` and ``lse`` ``(..., L, 1)``, both in the working precision."""
    width = call.v.shape[-1]

    def attend(block: Block) -> tuple[Array, Array]:
        q = scaled_queries(call, block, ops)

        def step(so_far: Partial | None, keys: Span, edge: bool) -> Partial:
            box = block.at_keys(keys)
            k, v = ops.load(call.k, box), ops.load(call.v, box)
            hidden = hidden_pairs(call, block, keys, ops) if edge else None
            v, taint = (v, None) if hidden is None else _guard(v, hidden, ops)

            scores = tile_scores(call, block, keys, q, k, hidden, ops, taint=taint).values
            peak, total, weights = exponentiate(scores, ops)
            if call.streams is not None:
                weights = ops.multiply(weights, dropout_factors(call, block, keys, ops))
            tile = Partial(peak, total, grouped_matmul(weights, v, ops))
            return tile if so_far is None else combine(so_far, tile, ops)

        part = ops.fold_keys(block, step, None, lambda: no_keys(q.shape[:-1], width, ops))
        return _finish(call, block, part, ops)

    return ops.map_rows(call, attend, (width, 1))


def weights(call: Call, ops: Ops) -> Array:
    """The matrix ``(..., L, S)`` that multiplies ``v``."""
    block, keys = whole(call), Span(0, call.k.shape[-2])
    q, k = scaled_queries(call, block, ops), ops.load(call.k, block.at_keys(keys))
    hidden = hidden_pairs(call, block, keys, ops)
    scores = tile_scores(call, block, keys, q, k, hidden, ops).values
    if keys.size == 0:
        return scores
    result, _ = _finish(call, block, Partial(*exponentiate(scores, ops)), ops)
    if call.streams is not None:
        result = ops.multiply(result, dropout_factors(call, block, keys, ops))
    return result if hidden is None else ops.fill(result, hidden, 0.0)


def _guard(v: Array, hidden: Array, ops: Ops) -> tuple[Array, Array]:
    """Zero times NaN is NaN, so a bad value is zeroed, and spoils its key's scores instead."""
    v, taint = ops.scrub(v)
    if ops.differentiable:
        # This also keeps one row's NaN out of the gradient of a value that no query sees.
        shared_by = (-3, -2) if hidden.ndim > 2 else -2
        v = ops.xp.where(ops.xp.all(hidden, axis=shared_by, keepdims=True).mT, 0.0, v)
    return v, taint


def _finish(call: Call, block: Block, part: Partial, ops: Ops) -> tuple[Array, Array]:
    shift = None if call.alibi is None else alibi_shift(call, block, ops)
    if call.sinks is not None:
        sinks = ops.load(call.sinks, block.at_rows())
        part = with_sinks(part, sinks if shift is None else sinks - shift, ops)
    out, lse = normalise(part, ops)
    if shift is None:
        return out, lse
    # A row with no key sends the slopes no gradient.
    return out, lse + ops.xp.where(lse == -ops.xp.inf, 0.0, shift)

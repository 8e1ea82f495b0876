"""The backward pass. It stores no weights: each tile's are ``exp(scores - lse)`` again."""

from collections.abc import Collection

from xattn._call import Array, Call
from xattn._core.dropout import dropout_factors
from xattn._core.ops import Block, Ops, Span
from xattn._core.scores import (
    alibi_anchor,
    alibi_shift,
    fold_groups,
    grouped_matmul,
    scaled_queries,
    tile_scores,
)
from xattn._core.visibility import hidden_pairs

Gradients = dict[str, Array]


def backward(
    call: Call,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array,
    wanted: Collection[str],
    ops: Ops,
) -> Gradients:
    """Gradients by field name of `Call`, in the working precision. ``d_lse`` may be None.

    With weights ``w``, the gradient of a score is ``w * (d_out . v - baseline)``, where
    ``baseline = d_out . out - d_lse`` is the same for the whole row. ``out`` and ``lse`` may come
    from more keys than ``call`` holds: the result is then these keys' share.
    """
    xp, spec = ops.xp, call.spec

    def pull_back(grads: Gradients, block: Block) -> Gradients:
        rows = block.at_rows()
        q = scaled_queries(call, block, ops)
        d_rows = _once(ops.load(d_out, rows), block, ops)
        d_norm = None if d_lse is None else _once(ops.load(d_lse, rows), block, ops)
        baseline = xp.sum(d_rows * ops.load(out, rows), axis=-1, keepdims=True)
        if d_norm is not None:
            baseline = baseline - d_norm
        norm = ops.load(lse, rows)
        empty = norm == -xp.inf
        norm = xp.where(empty, 0.0, norm)

        def add(grads: Gradients, name: str, box: tuple, update: Array) -> Gradients:
            return {**grads, name: ops.add_at(grads[name], box, update)}

        sink_weight = 0.0 if call.sinks is None else xp.exp(ops.load(call.sinks, rows) - norm)
        if call.alibi is not None:
            norm = norm - alibi_shift(call, block, ops)
        if call.bias is not None:
            # A bias such as -1e9 on a whole row rounds the log of the sum out of lse, and the
            # weights then add up to more than 1.
            excess = ops.where_needed(
                is_coarse(norm), lambda: _sum_weights(call, block, q, norm, ops) + sink_weight, 1.0
            )
            excess = xp.where(excess > 0, excess, 1.0)
            d_rows, baseline = d_rows / excess, baseline / excess
        if "sinks" in wanted:
            grads = add(grads, "sinks", rows, xp.where(empty, 0.0, -sink_weight * baseline))

        # A hidden pair's zero must not meet a NaN in a product. A bad q already has a NaN lse,
        # and a bad d_out gets one, so the keys that the row does see are still spoilt.
        (sound_q, _), (sound_d_rows, taint) = ops.scrub(q), ops.scrub(d_rows)
        if taint is not None:
            norm = norm + taint

        def step(state: tuple[Gradients, Array], keys: Span, edge: bool) -> tuple[Gradients, Array]:
            grads, dq = state
            box, pairs = block.at_keys(keys), block.at_pairs(keys)
            k, v = ops.load(call.k, box), ops.load(call.v, box)
            hidden = hidden_pairs(call, block, keys, ops) if edge else None

            def hide(x: Array) -> Array:
                return x if hidden is None else ops.fill(x, hidden, 0.0)

            scores = tile_scores(call, block, keys, q, k, hidden, ops, keep_squashed=True)
            w = hide(ops.exp(ops.subtract(scores.values, norm)))
            kept, dw = w, grouped_matmul(d_rows, v.mT, ops)
            if call.streams is not None:
                factors = dropout_factors(call, block, keys, ops)
                kept, dw = w * factors, ops.multiply(dw, factors)
            ds = hide(ops.multiply(ops.subtract(dw, baseline), w))

            if "v" in wanted:
                grads = add(grads, "v", box, _over_rows(kept, sound_d_rows, ops))
            if "bias" in wanted:
                grads = add(grads, "bias", pairs, ds)
            if "alibi" in wanted:
                distance = scores.distance + alibi_anchor(call, block, ops)[1]
                grads = add(grads, "alibi", rows, -ops.row_sum(ds * distance))
            if spec.softcap is not None:
                slope = ops.subtract(ops.multiply(scores.squashed, scores.squashed), 1.0)
                ds = hide(ops.multiply(ds, ops.multiply(slope, -spec.softcap)))
            if "k" in wanted:
                grads = add(grads, "k", box, _over_rows(ds, sound_q, ops))
            if "q" in wanted:
                sound_k = k if hidden is None else ops.scrub(k)[0]
                dq = ops.add(dq, grouped_matmul(ds, sound_k, ops))
            return grads, dq

        grads, dq = ops.fold_keys(block, step, (grads, ops.full(q.shape, 0.0)))
        if "q" in wanted:
            grads = add(grads, "q", rows, ops.multiply(dq, spec.scale / (spec.softcap or 1.0)))
        return grads

    zeros = {name: ops.full(getattr(call, name).shape, 0.0) for name in wanted}
    return ops.fold_rows(call, pull_back, zeros)


def is_coarse(lse: Array) -> Array:
    """Where float32 holds lse to worse than about 1e-5."""
    return abs(lse) > 256


def _sum_weights(call: Call, block: Block, q: Array, lse: Array, ops: Ops) -> Array:
    def step(total: Array, keys: Span, edge: bool) -> Array:
        k = ops.load(call.k, block.at_keys(keys))
        hidden = hidden_pairs(call, block, keys, ops) if edge else None
        scores = tile_scores(call, block, keys, q, k, hidden, ops).values
        return total + ops.row_sum(ops.exp(ops.subtract(scores, lse)))

    return ops.fold_keys(block, step, ops.full(lse.shape, 0.0))


def _over_rows(x: Array, y: Array, ops: Ops) -> Array:
    """``x^T y``, summed over the query heads of each group too, without transposing a tile."""
    return ops.matmul(fold_groups(y, ops).mT, fold_groups(x, ops)).mT


def _once(x: Array, block: Block, ops: Ops) -> Array:
    """Zero the rows that an earlier block has counted."""
    if block.rows.fresh is None:
        return x
    return ops.xp.where(ops.indices(block.rows)[:, None] < block.rows.fresh, 0.0, x)

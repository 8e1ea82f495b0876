"""The backward pass. It stores no weights: each tile's are computed again from `Result`.

With weights ``w``, the gradient of a score is ``ds = w * (d_out . v - delta)``, where
``delta = d_out . out - d_log_sum`` is the same for the whole row. `prepare_rows` finds what
belongs to a row and `tile_gradients` what belongs to a tile, so a kernel can swap the loops.
"""

from collections.abc import Collection
from typing import NamedTuple

from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Gradients
from xattn._core.dropout import dropout_factors
from xattn._core.nonfinite import nan_flags, zero_nonfinite
from xattn._core.ops import Block, Box, Ops, Span
from xattn._core.scores import (
    Queries,
    alibi_anchor,
    fold_groups,
    grouped_matmul,
    load_kv,
    load_queries,
    query_scale,
    sink_scores,
    tile_scores,
)
from xattn._core.tape import Tape
from xattn._core.visibility import once_per_row


class Rows(NamedTuple):
    """Three columns over a block's queries."""

    row_max: Array
    log_sum: Array  # 0 in a row with no key, and NaN where d_out is not finite
    delta: Array


def backward(call: Call, given: Arrays, outputs: tuple[str, ...], ops: Ops) -> Arrays:
    """The ``outputs``, such as "d_q", in the working precision.

    ``given`` holds the fields of the forward pass's `Result`, ``d_out``, and perhaps ``d_log_sum``,
    which is also lse's gradient. That result may come from more keys than ``call`` holds: these
    keys' share is then returned.
    """
    wanted = [name.removeprefix("d_") for name in outputs]

    def pull_back(grads: Gradients, block: Block) -> Gradients:
        at_rows = block.at_rows()

        def add(grads: Gradients, terms: Gradients, boxes: dict[str, Box]) -> Gradients:
            grads = dict(grads)
            for name, term in terms.items():
                grads[f"d_{name}"] = ops.add_at(grads[f"d_{name}"], boxes.get(name, at_rows), term)
            return grads

        q = load_queries(call, block, ops)
        d_rows = once_per_row(ops.operand(given["d_out"], at_rows), block, ops)
        rows = prepare_rows(block, given, d_rows, ops)

        def step(state: tuple[Gradients, Array], keys: Span, edge: bool) -> tuple[Gradients, Array]:
            grads, dq = state
            terms, by_index = tile_gradients(call, block, keys, edge, q, d_rows, rows, wanted, ops)
            if "q" in terms:
                dq = dq + terms.pop("q")
            for index, term in by_index:
                d_floats = ops.scatter_add(grads["d_floats"], block, index, term)
                grads = {**grads, "d_floats": d_floats}
            at_keys = block.at_keys(keys)
            return add(grads, terms, {"k": at_keys, "v": at_keys, "bias": block.at_pairs(keys)}), dq

        grads, dq = ops.fold_keys(block, step, (grads, ops.full(q.values.shape, 0.0)))
        grads = add(grads, query_gradients(call, block, dq, wanted, ops), {})
        return add(grads, sink_gradients(call, block, rows, wanted, ops), {})

    shapes = {f"d_{name}": getattr(call, name).shape for name in wanted}
    return ops.fold_rows(call, pull_back, shapes)


def prepare_rows(block: Block, given: Arrays, d_rows: Array, ops: Ops) -> Rows:
    xp, box = ops.xp, block.at_rows()
    terms = ops.cast(d_rows, ops.dtype) * ops.load(given["out"], box)
    delta = xp.sum(terms, axis=-1, keepdims=True)
    if "d_log_sum" in given:
        delta = delta - once_per_row(ops.load(given["d_log_sum"], box), block, ops)
    log_sum = ops.load(given["log_sum"], box)
    empty = log_sum == -xp.inf
    # An edge tile zeroes a bad d_out, so its NaN goes by the weights to the keys that the row sees.
    log_sum = xp.where(empty, 0.0, log_sum + nan_flags(d_rows, ops))
    return Rows(ops.load(given["row_max"], box), log_sum, xp.where(empty, 0.0, delta))


def tile_gradients(
    call: Call,
    block: Block,
    keys: Span,
    edge: bool,
    q: Queries,
    d_rows: Array,
    rows: Rows,
    wanted: Collection[str],
    ops: Ops,
) -> tuple[Gradients, list[tuple[Array, Array]]]:
    """One tile's terms of each gradient. That of q is not yet scaled: see `query_gradients`.

    Those of ``floats`` come apart: ``(index, term)`` for each read of them by the score function.
    """
    xp, tape = ops.xp, Tape(ops.xp, ("product", *wanted))
    kv = load_kv(call, block, keys, ops)
    tile = tile_scores(call, block, keys, edge, q, kv, ops, tape)

    def finite(x: Array) -> Array:  # a hidden pair's zero must not meet a NaN in a product
        return x if tile.hidden is None else zero_nonfinite(x, ops)

    scores = tile.masked(ops) if ops.differentiable else tile.values
    log_weights = (scores - rows.row_max) - rows.log_sum
    if not ops.repeats_products:  # a large score that is rounded up would overflow its weight
        log_weights = xp.minimum(log_weights, 0.0)
    weights = tile.hide(xp.exp(log_weights), ops)
    v = finite(kv.v) if ops.differentiable else kv.v
    d_weights = grouped_matmul(d_rows, ops.transpose(v), ops)
    kept = weights
    if call.streams is not None:
        factors = dropout_factors(call, block, keys, ops)
        kept, d_weights = weights * factors, d_weights * factors
    d_scores = weights * (d_weights - rows.delta)

    terms = {"v": _sum_over_rows(kept, finite(d_rows), ops)} if "v" in wanted else {}
    by_index = []
    for name, gradient, index in tape.pull_back(tile.values, d_scores):
        term = tile.hide(gradient, ops)
        if name == "product":
            cap = call.spec.softcap
            if cap is not None and q.pending_scale is not None:
                # The cap could overflow a 16-bit factor, so it waits with the scale.
                term, q = term * (1.0 / cap), q._replace(pending_scale=q.pending_scale * cap)
            if "k" in wanted:
                terms["k"] = q.scaled(_sum_over_rows(term, finite(q.values), ops))
            if "q" in wanted or "scale" in wanted:
                terms["q"] = grouped_matmul(term, finite(kv.k), ops)
        elif index is not None:
            by_index.append((index, term))
        else:
            by_key = getattr(call, name).shape[-1] != 1
            terms[name] = term if by_key else xp.sum(term, axis=-1, keepdims=True)
    return terms, by_index


def query_gradients(
    call: Call, block: Block, dq: Array, wanted: Collection[str], ops: Ops
) -> Gradients:
    """The gradients of q and of a learnt scale, from ``dq``, that of their product."""
    terms = {}
    if call.spec.softcap is not None and ops.operand_dtype != ops.dtype:
        dq = dq * call.spec.softcap
    if "q" in wanted:
        terms["q"] = dq * query_scale(call, block, ops)
    if "scale" in wanted:
        q = zero_nonfinite(ops.load(call.q, block.at_rows()), ops)
        terms["scale"] = ops.xp.sum(dq * q, axis=-1, keepdims=True) * call.spec.query_scale
    return terms


def sink_gradients(
    call: Call, block: Block, rows: Rows, wanted: Collection[str], ops: Ops
) -> Gradients:
    """A sink is a key whose value is zero. The slopes move its score too: see `sink_scores`."""
    if call.sinks is None:
        return {}
    weight = ops.xp.exp((sink_scores(call, block, ops) - rows.row_max) - rows.log_sum)
    ds = -weight * rows.delta
    terms = {"sinks": ds} if "sinks" in wanted else {}
    if "alibi" in wanted:
        terms["alibi"] = ds * alibi_anchor(call, block, ops)[1]
    return terms


def _sum_over_rows(x: Array, y: Array, ops: Ops) -> Array:
    """``x^T y``, summed over the query heads of each group too, without transposing a tile."""
    return ops.transpose(ops.matmul(ops.transpose(fold_groups(y, ops)), fold_groups(x, ops)))

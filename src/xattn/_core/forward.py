"""The forward pass: softmax(q k^T) v, one tile of scores at a time."""

from xattn._core.array import Array, Arrays
from xattn._core.call import RESULT_FIELDS, Call, Result
from xattn._core.dropout import dropout_factors
from xattn._core.nonfinite import guard_values
from xattn._core.ops import Block, Ops, Span, whole
from xattn._core.scores import (
    alibi_shift,
    load_kv,
    load_queries,
    sink_scores,
    tile_scores,
    weighted_values,
)
from xattn._core.softmax import Partial, combine, no_keys, normalise, with_sinks
from xattn._core.tape import Tape


def forward(call: Call, ops: Ops) -> Result:
    """The online softmax: each tile of keys updates a row's maximum, sum and output."""
    xp = ops.xp

    def attend(block: Block) -> Arrays:
        q = load_queries(call, block, ops)

        def step(so_far: Partial, keys: Span, edge: bool) -> Partial:
            kv = load_kv(call, block, keys, ops)
            tile = tile_scores(call, block, keys, edge, q, kv, ops, Tape(xp))
            v, nan_flags = guard_values(kv.v, tile.hidden, ops)
            scores = tile.masked(ops, nan_flags)

            tile_max = xp.max(ops.stop_gradient(scores), axis=-1, keepdims=True)
            row_max = xp.maximum(so_far.row_max, tile_max)
            rescale, weights = xp.exp(so_far.row_max - row_max), xp.exp(scores - row_max)
            row_sum = so_far.row_sum * rescale + xp.sum(weights, axis=-1, keepdims=True)
            if call.streams is not None:
                weights = weights * dropout_factors(call, block, keys, ops)
            values = weighted_values(weights, kv._replace(v=v), tile.hidden, ops)
            return Partial(row_max, row_sum, so_far.acc * rescale + values)

        start = no_keys(q.values.shape[:-1], call.v.shape[-1], ops)
        total = ops.fold_keys(block, step, start, lambda a, b: combine(a, b, ops))
        return finish(call, block, total, ops)._asdict()

    outputs = {name: call.shape_of(field) for name, field in RESULT_FIELDS.items()}
    return Result(**ops.map_rows(call, attend, outputs))


def finish(call: Call, block: Block, total: Partial, ops: Ops) -> Result:
    """Add the sinks to the sums over all keys, and divide."""
    if call.sinks is not None:
        total = with_sinks(total, sink_scores(call, block, ops), ops)
    return normalise(total, ops)


def log_sum_exp(call: Call, result: Result, ops: Ops) -> Array:
    """lse ``(..., L, 1)``: the log of each row's denominator."""
    if call.alibi is None:
        return result.row_max + result.log_sum
    # A row with no key sends the slopes no gradient.
    empty = result.log_sum == -ops.xp.inf
    shift = ops.xp.where(empty, 0.0, alibi_shift(call, whole(call), ops))
    return (result.row_max + shift) + result.log_sum

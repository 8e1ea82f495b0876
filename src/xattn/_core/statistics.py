"""Each row's lse, largest score and entropy, from one walk over the keys.

With the gaps ``g = s - row_max`` and ``Z = sum(exp(g))``::

    entropy = log(Z) + sum(exp(g) * -g) / Z

Both terms are at least 0 and hold only differences of scores, so nothing cancels, however large a
score the keys have in common.
"""

from typing import NamedTuple

from xattn._core.array import Array, Arrays
from xattn._core.call import Call
from xattn._core.fields import ROWS, field
from xattn._core.ops import Block, Ops, Span
from xattn._core.scores import alibi_shift, load_kv, load_queries, sink_scores, tile_scores
from xattn._core.softmax import no_keys
from xattn._core.tape import Tape

# The last two are the softmax's denominator, as in `Partial`. `weights` divides by it.
STATISTICS_FIELDS = dict.fromkeys(
    ("lse", "max_score", "entropy", "row_max", "row_sum"), field(ROWS, None, "work")
)

_WIDEST_GAP = -1000.0  # its exponential is 0, in float64 too


class Sums(NamedTuple):
    """Three columns, over some of the keys."""

    row_max: Array  # finite
    row_sum: Array  # sum of exp(g)
    gap_sum: Array  # sum of exp(g) * g


def row_statistics(call: Call, ops: Ops) -> Arrays:
    xp = ops.xp

    def measure(block: Block) -> Arrays:
        q = load_queries(call, block, ops)

        def step(so_far: Sums, keys: Span, edge: bool) -> Sums:
            kv = load_kv(call, block, keys, ops)
            scores = tile_scores(call, block, keys, edge, q, kv, ops, Tape(xp)).masked(ops)
            row_max = xp.maximum(so_far.row_max, xp.max(scores, axis=-1, keepdims=True))
            so_far, gaps = _measured_from(row_max, so_far, ops), _gaps(scores, row_max, ops)
            terms = xp.exp(gaps)
            row_sum = so_far.row_sum + xp.sum(terms, axis=-1, keepdims=True)
            gap_sum = so_far.gap_sum + xp.sum(terms * gaps, axis=-1, keepdims=True)
            return Sums(row_max, row_sum, gap_sum)

        start = Sums(*no_keys(q.values.shape[:-1], 1, ops))
        total = ops.fold_keys(block, step, start, lambda a, b: _combine(a, b, ops))
        return _finish(call, block, total, ops)

    outputs = {name: call.shape_of(x) for name, x in STATISTICS_FIELDS.items()}
    return ops.map_rows(call, measure, outputs)


def _gaps(scores: Array, row_max: Array, ops: Ops) -> Array:
    """Finite, since a hidden pair's ``exp(-inf) * -inf`` would be NaN."""
    return ops.xp.maximum(ops.full((), _WIDEST_GAP), scores - row_max)


def _measured_from(row_max: Array, sums: Sums, ops: Ops) -> Sums:
    """The same sums for a larger ``row_max``, which widens every gap alike."""
    shift = _gaps(sums.row_max, row_max, ops)
    rescale = ops.xp.exp(shift)
    return Sums(row_max, sums.row_sum * rescale, (sums.gap_sum + sums.row_sum * shift) * rescale)


def _combine(a: Sums, b: Sums, ops: Ops) -> Sums:
    row_max = ops.xp.maximum(a.row_max, b.row_max)
    a, b = _measured_from(row_max, a, ops), _measured_from(row_max, b, ops)
    return Sums(row_max, a.row_sum + b.row_sum, a.gap_sum + b.gap_sum)


def _finish(call: Call, block: Block, keys: Sums, ops: Ops) -> Arrays:
    """A sink joins the denominator, but has no score and no term in the entropy."""
    xp = ops.xp
    # A compiled maximum may drop a NaN, which the sum keeps.
    max_score = xp.where(keys.row_sum == keys.row_sum, keys.row_max, xp.nan)
    max_score = xp.where(keys.row_sum == 0, -xp.inf, max_score)
    row_sum = keys.row_sum
    if call.sinks is not None:
        sinks = sink_scores(call, block, ops)
        keys = _measured_from(xp.maximum(keys.row_max, sinks), keys, ops)
        row_sum = keys.row_sum + xp.exp(sinks - keys.row_max)
    empty = row_sum == 0
    row_sum = xp.where(empty, 1.0, row_sum)
    log_sum, true_max = xp.log(row_sum), keys.row_max
    if call.alibi is not None:
        shift = alibi_shift(call, block, ops)
        max_score, true_max = max_score + shift, true_max + shift
    return {
        "lse": xp.where(empty, -xp.inf, true_max + log_sum),
        "max_score": max_score,
        "entropy": (keys.row_sum * log_sum - keys.gap_sum) / row_sum,
        "row_max": keys.row_max,
        "row_sum": row_sum,
    }

"""One tile's scores, shared by the forward pass, the backward pass and the weights."""

from typing import Any, NamedTuple

from xattn._core.call import Array, Call
from xattn._core.nonfinite import nan_flags, zero_nonfinite
from xattn._core.ops import Block, Ops, Span
from xattn._core.visibility import key_limit, positions


class Queries(NamedTuple):
    """A block of q. In the working precision it is scaled once, rather than each tile of scores.

    16-bit operands stay as they are, since scaling would round them or overflow.
    """

    values: Array
    pending_scale: Any = None

    def scaled(self, product: Array) -> Array:
        """A product of `values`, with the scale applied."""
        return product if self.pending_scale is None else product * self.pending_scale


class Scores(NamedTuple):
    values: Array  # (..., Hkv, G, rows, keys), -inf where hidden
    tanh: Array  # of the scaled products, with softcap
    distance: Array  # what the slopes multiply, with alibi


def query_scale(call: Call, block: Block, ops: Ops) -> Any:
    scale = call.spec.query_scale
    return scale if call.scale is None else ops.load(call.scale, block.at_rows()) * scale


def load_queries(call: Call, block: Block, ops: Ops) -> Queries:
    q, scale = ops.operand(call.q, block.at_rows()), query_scale(call, block, ops)
    if q.dtype != ops.dtype:
        return Queries(q, scale)
    if call.scale is not None and ops.differentiable:
        # The scale's gradient sums over all rows, so a bad row that sees no key must add 0.
        return Queries(zero_nonfinite(q, ops) * scale + nan_flags(q, ops))
    return Queries(q * scale)


def tile_scores(
    call: Call,
    block: Block,
    keys: Span,
    q: Queries,
    k: Array,
    hidden: Array,
    ops: Ops,
    value_flags: Array = None,
) -> Scores:
    """Scale, softcap, bias, alibi and mask, in that order.

    ``value_flags`` is a row over the keys: NaN for each that must spoil the rows that see it.
    """
    xp, softcap, pairs = ops.xp, call.spec.softcap, block.at_pairs(keys)
    flags = [] if value_flags is None else [value_flags]
    # Automatic differentiation multiplies hidden numbers by zero, so they must all be finite.
    guarded = hidden is not None and ops.differentiable
    if guarded:
        flags += [nan_flags(q.values, ops), nan_flags(k, ops).mT]
        q, k = q._replace(values=zero_nonfinite(q.values, ops)), zero_nonfinite(k, ops)

    s = q.scaled(grouped_matmul(q.values, k.mT, ops))
    tanh = distance = None
    if softcap is not None:
        tanh = xp.tanh(xp.where(hidden, 0.0, s) if guarded else s)
        s = tanh * softcap
    if call.bias is not None:
        s = s + ops.load(call.bias, pairs)
    if call.alibi is not None:
        anchor, _ = alibi_anchor(call, block, ops)
        distance = xp.astype(xp.abs(anchor - ops.indices(keys)), ops.dtype)
        s = s - ops.load(call.alibi, pairs) * distance
    for flag in flags:
        s = s + flag
    if hidden is not None:
        s = xp.where(hidden, -xp.inf, s)
    return Scores(s, tanh, distance)


def alibi_anchor(call: Call, block: Block, ops: Ops) -> tuple[Array, Array]:
    """The key of the sequence that is nearest to each query, and how far away it is.

    `tile_scores` measures distances from that key. The rest of the distance is the same for the
    whole row, so it belongs in lse alone, where it cannot round the scores away.
    """
    xp, p = ops.xp, positions(call, block, ops)
    first = 0 if call.origin is None else -ops.take(call.origin, block.at_rows())
    last = key_limit(call, block, ops) - 1
    anchor = xp.where(p < first, first, xp.where(p > last, last, p))
    return anchor, xp.astype(xp.abs(p - anchor), ops.dtype)


def alibi_shift(call: Call, block: Block, ops: Ops) -> Array:
    """A row's true scores minus those that `tile_scores` gives."""
    return -ops.load(call.alibi, block.at_rows()) * alibi_anchor(call, block, ops)[1]


def sink_scores(call: Call, block: Block, ops: Ops) -> Array:
    """The sinks, shifted like the scores of `tile_scores`."""
    sinks = ops.load(call.sinks, block.at_rows())
    return sinks if call.alibi is None else sinks - alibi_shift(call, block, ops)


def fold_groups(x: Array, ops: Ops) -> Array:
    """``(..., G, rows, n)`` to ``(..., 1, G * rows, n)``, so that a matmul reads each key once."""
    *heads, groups, rows, n = x.shape
    return x if groups == 1 else ops.xp.reshape(x, (*heads, 1, groups * rows, n))


def grouped_matmul(x: Array, y: Array, ops: Ops) -> Array:
    """``x @ y``, where the ``G`` heads of ``x`` share the one of ``y``."""
    if x.shape[-3] == 1:
        return ops.matmul(x, y)
    return ops.xp.reshape(ops.matmul(fold_groups(x, ops), y), (*x.shape[:-1], y.shape[-1]))

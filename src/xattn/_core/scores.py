"""One tile's scores, shared by the forward pass, the backward pass and the weights."""

from typing import NamedTuple

from xattn._call import Array, Call
from xattn._core.ops import Block, Ops, Span
from xattn._core.visibility import positions


class Scores(NamedTuple):
    values: Array  # (..., Hkv, G, rows, keys), -inf where hidden
    squashed: Array  # tanh(s / softcap), if asked for
    distance: Array  # what alibi's slopes multiply


def fold_groups(x: Array, ops: Ops) -> Array:
    """``(..., G, rows, n)`` to ``(..., 1, G * rows, n)``, so that a matmul reads each key once."""
    *heads, groups, rows, n = x.shape
    return x if groups == 1 else ops.xp.reshape(x, (*heads, 1, groups * rows, n))


def grouped_matmul(x: Array, y: Array, ops: Ops) -> Array:
    """``x @ y``, where the ``G`` heads of ``x`` share the one of ``y``."""
    if x.shape[-3] == 1:
        return ops.matmul(x, y)
    return ops.xp.reshape(ops.matmul(fold_groups(x, ops), y), (*x.shape[:-1], y.shape[-1]))


def scaled_queries(call: Call, block: Block, ops: Ops) -> Array:
    """The block's queries, times the factors that would otherwise cost a pass over each tile."""
    spec = call.spec
    return ops.load(call.q, block.at_rows()) * (spec.scale / (spec.softcap or 1.0))


def alibi_anchor(call: Call, block: Block, ops: Ops) -> tuple[Array, Array]:
    """The nearest real key to each query, and how far away it is.

    Distances are measured from that key. The rest is the same for the whole row, so it belongs in
    lse alone, where it cannot round the scores away.
    """
    xp, p = ops.xp, positions(call, block, ops)
    last = call.key_count() - 1
    if call.lengths is not None:
        last = ops.take(call.lengths, block.at_rows()) - 1
    anchor = xp.where(p < 0, 0, xp.where(p > last, last, p))
    return anchor, xp.astype(xp.abs(p - anchor), ops.dtype)


def alibi_shift(call: Call, block: Block, ops: Ops) -> Array:
    """What a row's true scores have over those that `tile_scores` gives."""
    return -ops.load(call.alibi, block.at_rows()) * alibi_anchor(call, block, ops)[1]


def tile_scores(
    call: Call,
    block: Block,
    keys: Span,
    q: Array,
    k: Array,
    hidden: Array,
    ops: Ops,
    *,
    taint: Array = None,
    keep_squashed: bool = False,
) -> Scores:
    """Scale, softcap, bias, alibi and mask, in that order.

    ``q`` comes from `scaled_queries`. ``taint`` is a column over the keys, NaN for each key that
    must spoil the rows that see it.
    """
    xp, softcap, pairs = ops.xp, call.spec.softcap, block.at_pairs(keys)
    taints = [] if taint is None else [taint.mT]
    # Automatic differentiation multiplies hidden numbers by zero, so they must all be finite.
    guarded = hidden is not None and ops.differentiable
    if guarded:
        (q, q_taint), (k, k_taint) = ops.scrub(q), ops.scrub(k)
        taints += [q_taint, k_taint.mT]

    s = grouped_matmul(q, k.mT, ops)
    squashed = distance = None
    if softcap is not None:
        s = ops.tanh(ops.fill(s, hidden, 0.0) if guarded else s)
        squashed, s = (s, s * softcap) if keep_squashed else (None, ops.multiply(s, softcap))
    if call.bias is not None:
        s = ops.add(s, ops.load(call.bias, pairs))
    if call.alibi is not None:
        anchor, _ = alibi_anchor(call, block, ops)
        distance = xp.astype(xp.abs(anchor - ops.indices(keys)), ops.dtype)
        s = ops.subtract(s, ops.load(call.alibi, pairs) * distance)
    for nan in taints:
        s = ops.add(s, nan)
    if hidden is not None:
        s = ops.fill(s, hidden, -xp.inf)
    return Scores(s, squashed, distance)

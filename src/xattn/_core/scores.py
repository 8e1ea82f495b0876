"""One tile's scores, shared by the forward pass, the backward pass and the weights."""

from functools import partial
from typing import NamedTuple

from xattn._core.array import Array, Operand
from xattn._core.call import Call
from xattn._core.functions import Evaluator, function_inputs
from xattn._core.nonfinite import nan_flags, zero_nonfinite
from xattn._core.ops import Block, Ops, Span
from xattn._core.tape import Tape
from xattn._core.visibility import hidden_pairs, key_limit, positions


class Queries(NamedTuple):
    """A block of q. In the working precision it is scaled once, rather than each tile of scores.

    16-bit operands stay as they are, since scaling would round them or overflow.
    """

    values: Array
    pending_scale: Operand | None = None

    def scaled(self, product: Array) -> Array:
        """A product of `values`, with the scale applied."""
        return product if self.pending_scale is None else product * self.pending_scale


class KeyValues(NamedTuple):
    """A tile of k and of v. Scales wait for the products, since 8-bit numbers are exact factors."""

    k: Array
    v: Array
    k_scale: Array | None = None  # a row over the keys
    v_scale: Array | None = None


class Scores(NamedTuple):
    values: Array  # (..., Hkv, G, rows, keys)
    hidden: Array | None  # the pairs that the rules or the score function hide, if there are any

    def masked(self, ops: Ops, flags: Array | None = None) -> Array:
        """-inf where hidden. ``flags`` is NaN for each key that must spoil the rows that see it."""
        values = self.values if flags is None else self.values + flags
        return values if self.hidden is None else ops.xp.where(self.hidden, -ops.xp.inf, values)

    def hide(self, x: Array, ops: Ops) -> Array:
        """A tile like the scores, with 0 where they are hidden."""
        return x if self.hidden is None else ops.xp.where(self.hidden, 0.0, x)


def query_scale(call: Call, block: Block, ops: Ops) -> Operand:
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


def load_kv(call: Call, block: Block, keys: Span, ops: Ops) -> KeyValues:
    """No pass reads k and v anywhere else, so pages and scales enter here alone."""
    box = block.at_keys(keys)
    if call.block_table is None:
        return KeyValues(ops.operand(call.k, box), ops.operand(call.v, box))
    tiles, all_of_it = ops.take_from_pages(call, block, keys), (None,) * len(box)
    k, v = (ops.operand(tiles.pop(name), all_of_it) for name in ("k", "v"))
    scales = {name: ops.transpose(ops.load(x, all_of_it)) for name, x in tiles.items()}
    return KeyValues(k, v, **scales)


def weighted_values(weights: Array, kv: KeyValues, hidden: Array | None, ops: Ops) -> Array:
    """``weights @ v``, with v's scale."""
    if kv.v_scale is None:
        return grouped_matmul(weights, kv.v, ops)
    xp, weights = ops.xp, weights * kv.v_scale
    if hidden is not None:  # a hidden key's scale may be NaN
        weights = xp.where(hidden, 0.0, weights)
    if ops.operand_dtype != xp.float16:
        return grouped_matmul(weights, kv.v, ops)
    # Small scales would underflow a float16 factor.
    largest = xp.max(xp.abs(weights), axis=-1, keepdims=True) + 1e-30
    return grouped_matmul(weights * (1.0 / largest), kv.v, ops) * largest


def tile_scores(
    call: Call,
    block: Block,
    keys: Span,
    edge: bool,
    q: Queries,
    kv: KeyValues,
    ops: Ops,
    tape: Tape,
) -> Scores:
    """Scale, softcap, bias, alibi and the score function, in that order."""
    xp, spec, pairs, k, flags = ops.xp, call.spec, block.at_pairs(keys), kv.k, None
    hidden = hidden_pairs(call, block, keys, ops) if edge else None
    # Automatic differentiation multiplies hidden numbers by zero, so they must all be finite.
    if ops.differentiable and (hidden is not None or spec.score_mod is not None):
        flags = nan_flags(q.values, ops) + ops.transpose(nan_flags(k, ops))
        q, k = q._replace(values=zero_nonfinite(q.values, ops)), zero_nonfinite(k, ops)

    product = grouped_matmul(q.values, ops.transpose(k), ops)
    s = tape.watch("product", q.scaled(product if kv.k_scale is None else product * kv.k_scale))
    if ops.differentiable and hidden is not None:
        s = tape.apply("where", hidden, ops.full((), 0.0), s)
    if spec.softcap is not None:
        s = tape.apply("multiply", tape.apply("tanh", s), spec.softcap)
    if call.bias is not None:
        s = tape.apply("add", s, tape.watch("bias", ops.load(call.bias, pairs)))
    if call.alibi is not None:
        anchor, _ = alibi_anchor(call, block, ops)
        distance = xp.astype(xp.abs(anchor - ops.indices(keys)), ops.dtype)
        slopes = tape.watch("alibi", ops.load(call.alibi, pairs))
        s = tape.apply("subtract", s, tape.apply("multiply", slopes, distance))
    if spec.score_mod is not None:
        s, hidden = _modified(call, block, keys, s, hidden, ops, tape)
    return Scores(s if flags is None else tape.apply("add", s, flags), hidden)


def _modified(
    call: Call, block: Block, keys: Span, s: Array, hidden: Array | None, ops: Ops, tape: Tape
) -> Scores:
    """The user's score function, which hides a pair by giving -inf."""
    xp, j = ops.xp, ops.indices(keys)[None, :]
    indices = function_inputs(call, block, positions(call, block, ops), j, ops)

    def run(score: Array, tape: Tape | None, on_read: partial[Array] | None = None) -> Array:
        evaluator = Evaluator(call, block, indices | {"score": score}, ops, tape, on_read)
        return evaluator.run(call.spec.score_mod or "")

    def with_more_hidden(modified: Array) -> Array:
        more = xp.broadcast_to(modified == -xp.inf, s.shape)
        return more if hidden is None else hidden | more

    if ops.differentiable:
        # The function's derivative may be NaN at a hidden pair, so none flows back from there.
        hidden = with_more_hidden(run(s, None))
        frozen = partial(_without_gradient, hidden, ops)
        modified = run(tape.apply("where", hidden, ops.stop_gradient(s), s), tape, frozen)
    else:
        modified = run(s, tape)
        hidden = with_more_hidden(modified)
    # Whatever the function makes of NaN, a row that sees it must show it.
    return Scores(tape.apply("where", s == s, modified, s), hidden)


def _without_gradient(hidden: Array, ops: Ops, x: Array) -> Array:
    return ops.xp.where(hidden, ops.stop_gradient(x), x)


def alibi_anchor(call: Call, block: Block, ops: Ops) -> tuple[Array, Array]:
    """The key of the sequence that is nearest to each query, and how far away it is.

    `tile_scores` measures distances from that key. The rest of the distance is the same for the
    whole row, so it belongs in lse alone, where it cannot round the scores away.
    """
    xp, p = ops.xp, positions(call, block, ops)
    first = 0 if call.origin is None else -ops.take(call.origin, block.at_rows())
    last = key_limit(call, block, ops) - 1
    nearest = xp.where(p < first, first, xp.where(p > last, last, p))
    anchor = nearest if call.spec.score_mod is None else p  # a score function sees true scores
    return anchor, xp.astype(xp.abs(p - anchor), ops.dtype)


def alibi_shift(call: Call, block: Block, ops: Ops) -> Array:
    """A row's true scores minus those that `tile_scores` gives."""
    assert call.alibi is not None
    return -ops.load(call.alibi, block.at_rows()) * alibi_anchor(call, block, ops)[1]


def sink_scores(call: Call, block: Block, ops: Ops) -> Array:
    """The sinks, shifted like the scores of `tile_scores`."""
    assert call.sinks is not None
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

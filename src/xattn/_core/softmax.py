"""A softmax in pieces. Key tiles, sinks, `xattn.merge` and the ring all join through `combine`."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xattn._call import Array, Shape
from xattn._core.ops import Ops


class Partial(NamedTuple):
    """Sums over some keys, each term divided by ``exp(peak)`` so that none overflows."""

    peak: Array  # (..., rows, 1): finite, and a constant to differentiation
    total: Array  # (..., rows, 1): sum of exp(s - peak)
    weighted: Array  # (..., rows, Dv): sum of exp(s - peak) * v


def no_keys(rows: Shape, width: int, ops: Ops) -> Partial:
    lowest = float(ops.xp.finfo(ops.dtype).min)
    column = (*rows, 1)
    return Partial(ops.full(column, lowest), ops.full(column, 0.0), ops.full((*rows, width), 0.0))


def exponentiate(scores: Array, ops: Ops) -> tuple[Array, Array, Array]:
    """``(peak, total, exp(scores - peak))``. It may overwrite ``scores``."""
    peak = ops.row_peak(scores)
    terms = ops.exp(ops.subtract(scores, peak))
    return peak, ops.row_sum(terms), terms


def combine(a: Partial, b: Partial, ops: Ops) -> Partial:
    """The sums over the keys of both. It may overwrite either's ``weighted``."""
    xp = ops.xp
    peak = xp.maximum(a.peak, b.peak)
    share_a, share_b = xp.exp(a.peak - peak), xp.exp(b.peak - peak)
    weighted = ops.add(ops.multiply(a.weighted, share_a), ops.multiply(b.weighted, share_b))
    return Partial(peak, a.total * share_a + b.total * share_b, weighted)


def with_sinks(part: Partial, sinks: Array, ops: Ops) -> Partial:
    """A sink is one more key, whose score is the sink and whose value is zero."""
    sinks = ops.xp.broadcast_to(sinks, part.peak.shape)
    peak = ops.row_peak(sinks)
    return combine(part, Partial(peak, ops.xp.exp(sinks - peak), ops.full(peak.shape, 0.0)), ops)


def normalise(part: Partial, ops: Ops) -> tuple[Array, Array]:
    """``(out, lse)``, which are ``(0, -inf)`` in a row with no key. It may overwrite ``part``."""
    xp = ops.xp
    empty = part.total == 0
    some_empty = ops.maybe_any(empty)
    total = xp.where(empty, 1.0, part.total) if some_empty else part.total
    out, lse = ops.divide(part.weighted, total), part.peak + xp.log(total)
    if some_empty:
        return ops.fill(out, empty, 0.0), xp.where(empty, -xp.inf, lse)
    return out, lse


def reopen(out: Array, lse: Array, ops: Ops) -> Partial:
    """The inverse of `normalise`. Whatever ``out`` holds in a row with no key is ignored."""
    xp = ops.xp
    peak = ops.row_peak(lse)
    total = xp.exp(lse - peak)
    empty = lse == -xp.inf
    return Partial(
        peak, total, (xp.where(empty, 0.0, out) if ops.maybe_any(empty) else out) * total
    )


def merge(parts: Sequence[tuple[Array, Array]], ops: Ops) -> tuple[Array, Array]:
    """``(out, lse)`` over the union of the parts' keys; each lse is ``(..., rows, 1)``."""
    partials = (reopen(out, lse, ops) for out, lse in parts)
    return normalise(reduce(lambda a, b: combine(a, b, ops), partials), ops)

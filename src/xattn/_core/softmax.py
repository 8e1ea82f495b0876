"""A softmax in pieces. Split keys, sinks, `xattn.merge` and the ring all join through `combine`."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xattn._core.array import Array, Shape
from xattn._core.call import Result
from xattn._core.ops import Ops


class Partial(NamedTuple):
    """Sums over some keys, each term divided by ``exp(row_max)`` so that none overflows."""

    row_max: Array  # (..., rows, 1): finite, and a constant to differentiation
    row_sum: Array  # (..., rows, 1): sum of exp(s - row_max)
    acc: Array  # (..., rows, Dv): sum of exp(s - row_max) * v


def no_keys(rows: Shape, width: int, ops: Ops) -> Partial:
    """``row_max`` starts at the lowest finite number, since ``-inf - -inf`` is NaN."""
    column, lowest = (*rows, 1), float(ops.xp.finfo(ops.dtype).min)
    return Partial(ops.full(column, lowest), ops.full(column, 0.0), ops.full((*rows, width), 0.0))


def combine(a: Partial, b: Partial, ops: Ops) -> Partial:
    """The sums over the keys of both."""
    xp = ops.xp
    row_max = xp.maximum(a.row_max, b.row_max)
    share_a, share_b = xp.exp(a.row_max - row_max), xp.exp(b.row_max - row_max)
    row_sum = a.row_sum * share_a + b.row_sum * share_b
    return Partial(row_max, row_sum, a.acc * share_a + b.acc * share_b)


def with_sinks(part: Partial, sinks: Array, ops: Ops) -> Partial:
    """A sink is one more key, whose score is the sink and whose value is zero."""
    xp = ops.xp
    row_max = xp.maximum(part.row_max, ops.stop_gradient(sinks))
    rescale = xp.exp(part.row_max - row_max)
    return Partial(row_max, part.row_sum * rescale + xp.exp(sinks - row_max), part.acc * rescale)


def normalise(part: Partial, ops: Ops) -> Result:
    """A row with no key gets an output of 0 and a ``log_sum`` of -inf."""
    xp = ops.xp
    empty = part.row_sum == 0
    row_sum = xp.where(empty, 1.0, part.row_sum)
    # Adding zero turns -0 into 0: the sign of a zero sum could come from a hidden value.
    out = xp.where(empty, 0.0, part.acc / row_sum) + 0.0
    return Result(out, part.row_max, xp.where(empty, -xp.inf, xp.log(row_sum)))


def from_result(result: Result, ops: Ops) -> Partial:
    """The inverse of `normalise`. Whatever ``out`` holds in a row with no key is ignored."""
    xp = ops.xp
    row_sum = xp.exp(result.log_sum)
    out = xp.where(result.log_sum == -xp.inf, 0.0, result.out)
    return Partial(result.row_max, row_sum, out * row_sum)


def from_lse(out: Array, lse: Array, ops: Ops) -> Partial:
    row_max = ops.xp.maximum(no_keys(lse.shape[:-1], 1, ops).row_max, ops.stop_gradient(lse))
    return from_result(Result(out, row_max, lse - row_max), ops)


def merge(parts: Sequence[tuple[Array, Array]], ops: Ops) -> tuple[Array, Array]:
    """``(out, lse)`` over the union of the parts' keys; each lse is ``(..., rows, 1)``."""
    partials = (from_lse(out, lse, ops) for out, lse in parts)
    result = normalise(reduce(lambda a, b: combine(a, b, ops), partials), ops)
    return result.out, result.row_max + result.log_sum

"""Interval arithmetic over a mask function, which proves most tiles empty or full at little cost.

Each value becomes ``(low, high)``. For booleans that is "surely true" and "possibly true". Where
no rule applies, or a step could overflow, the interval is the whole range, which is always right.
"""

from functools import reduce
from typing import NamedTuple

from xattn._core.array import Array, Arrays, Index
from xattn._core.call import MAX_INDEX
from xattn._core.functions import WITHOUT_OPERANDS, Evaluator, steps


class Interval(NamedTuple):
    """Both ends are included. For a single value they are the same object."""

    low: Index
    high: Index


def mask_bounds(text: str, low: Evaluator, high_inputs: Arrays) -> Interval:
    """``(surely, possibly)`` true, for all indices from ``low.inputs`` up to ``high_inputs``."""
    rules = _Rules(low)
    bounded: dict[int, Interval] = {}  # by step. A float that varies is left out.
    for number, (op, kind, *words) in enumerate(steps(text)):
        operands = [] if op in WITHOUT_OPERANDS else [int(word) for word in words]
        args = [bounded[n] for n in operands if n in bounded]
        are_bounded = len(args) == len(operands)
        if op == "input":
            x = low.inputs[words[0]]
            bounded[number] = Interval(x, high_inputs.get(words[0], x))
        elif are_bounded and all(a.low is a.high for a in args):
            x = low.step(op, kind, *([a.low for a in args] if operands else words))
            bounded[number] = Interval(x, x)
        elif kind != "float":
            has_rule = are_bounded and op in _Rules.KNOWN
            bounded[number] = getattr(rules, op)(kind, *args) if has_rule else rules.anything(kind)
    return bounded[number]


class _Rules:
    KNOWN = (
        "add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "floor_divide",
        "remainder", "bitwise_right_shift", "bitwise_and", "bitwise_or", "bitwise_invert", "less",
        "less_equal", "equal", "not_equal", "where", "astype", "index", "offset",
        "gather",
    )  # fmt: skip

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.ops, self.xp = evaluator, evaluator.ops, evaluator.ops.xp

    def anything(self, kind: str) -> Interval:
        low, high = (False, True) if kind == "bool" else (-MAX_INDEX - 1, MAX_INDEX)
        return Interval(self.evaluator.number(low, kind), self.evaluator.number(high, kind))

    def _if(self, holds: Array, low: Array, high: Array) -> Interval:
        least, most = self.anything("int")
        return Interval(self.xp.where(holds, low, least), self.xp.where(holds, high, most))

    def _size(self, x: Interval) -> Array:
        low, high = (self.xp.abs(self.xp.astype(end, self.ops.dtype)) for end in x)
        return self.xp.maximum(low, high)

    def _unless_overflow(self, size: Array, low: Array, high: Array) -> Interval:
        return self._if(size < 0.999 * MAX_INDEX, low, high)

    def add(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self._unless_overflow(self._size(a) + self._size(b), a.low + b.low, a.high + b.high)

    def subtract(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self._unless_overflow(self._size(a) + self._size(b), a.low - b.high, a.high - b.low)

    def multiply(self, kind: str, a: Interval, b: Interval) -> Interval:
        corners = [x * y for x in a for y in b]
        low, high = reduce(self.xp.minimum, corners), reduce(self.xp.maximum, corners)
        return self._unless_overflow(self._size(a) * self._size(b), low, high)

    def negative(self, kind: str, a: Interval) -> Interval:
        return self._if(a.low >= -MAX_INDEX, -a.high, -a.low)

    def abs(self, kind: str, a: Interval) -> Interval:
        low = self.xp.where(a.low > 0, a.low, self.xp.where(a.high < 0, -a.high, 0))
        return self._if(a.low >= -MAX_INDEX, low, self.xp.maximum(-a.low, a.high))

    def maximum(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(self.xp.maximum(a.low, b.low), self.xp.maximum(a.high, b.high))

    def minimum(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(self.xp.minimum(a.low, b.low), self.xp.minimum(a.high, b.high))

    def _divisor(self, b: Interval) -> tuple[Array, Array]:
        """Whether ``b`` is one positive number, and a divisor that is safe either way."""
        is_plain = (b.low == b.high) & (b.low > 0)
        return is_plain, self.xp.where(is_plain, b.low, 1)

    def floor_divide(self, kind: str, a: Interval, b: Interval) -> Interval:
        is_plain, divisor = self._divisor(b)
        return self._if(is_plain, *(self.xp.floor_divide(end, divisor) for end in a))

    def remainder(self, kind: str, a: Interval, b: Interval) -> Interval:
        xp, (is_plain, divisor) = self.xp, self._divisor(b)
        wraps = xp.floor_divide(a.low, divisor) != xp.floor_divide(a.high, divisor)
        low, high = (xp.remainder(end, divisor) for end in a)
        return self._if(is_plain, xp.where(wraps, 0, low), xp.where(wraps, divisor - 1, high))

    def bitwise_right_shift(self, kind: str, a: Interval, b: Interval) -> Interval:
        is_plain = b.low == b.high
        return self._if(is_plain, *(end >> self.xp.where(is_plain, b.low, 0) for end in a))

    def bitwise_and(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(a.low & b.low, a.high & b.high) if kind == "bool" else self.anything(kind)

    def bitwise_or(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(a.low | b.low, a.high | b.high) if kind == "bool" else self.anything(kind)

    def bitwise_invert(self, kind: str, a: Interval) -> Interval:
        return Interval(~a.high, ~a.low)

    def less(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(a.high < b.low, a.low < b.high)

    def less_equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        return Interval(a.high <= b.low, a.low <= b.high)

    def equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        surely = (a.low == b.high) & (a.high == b.low)
        return Interval(surely, (a.low <= b.high) & (b.low <= a.high))

    def not_equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self.bitwise_invert(kind, self.equal(kind, a, b))

    def where(self, kind: str, flag: Interval, a: Interval, b: Interval) -> Interval:
        xp, (surely, possibly) = self.xp, flag
        if kind == "bool":
            either = Interval(a.low & b.low, a.high | b.high)
        else:
            either = Interval(xp.minimum(a.low, b.low), xp.maximum(a.high, b.high))
        low = xp.where(surely, a.low, xp.where(possibly, either.low, b.low))
        high = xp.where(surely, a.high, xp.where(possibly, either.high, b.high))
        return Interval(low, high)

    def astype(self, kind: str, a: Interval) -> Interval:
        return Interval(*(self.evaluator.step("astype", kind, end) for end in a))  # from booleans

    def index(self, kind: str, n: Interval, size: Interval) -> Interval:
        """It rises with ``n``, but for a jump from the end of the axis back to 0."""
        xp, jumps = self.xp, (n.low < 0) & (n.high >= 0)
        low, high = (self.evaluator.step("index", kind, end, size.low) for end in n)
        return Interval(xp.where(jumps, 0, low), xp.where(jumps, size.low - 1, high))

    def offset(self, kind: str, start: Interval, index: Interval, stride: Interval) -> Interval:
        """All three are within an array, so none is negative and nothing overflows."""
        return Interval(start.low + index.low * stride.low, start.high + index.high * stride.high)

    def gather(self, kind: str, index: Interval) -> Interval:
        """The two ends are all that is read, so this serves a tile that meets up to two blocks."""
        xp, is_near = self.xp, index.high - 1 <= index.low
        x, y = (self.evaluator.step("gather", kind, xp.where(is_near, end, 0)) for end in index)
        return self._if(is_near, xp.minimum(x, y), xp.maximum(x, y))

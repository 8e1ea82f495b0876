"""Interval arithmetic over a mask function, which proves most tiles empty or full at little cost.

Each value becomes ``(low, high)``. For booleans that is "surely true" and "possibly true". Where
no rule applies, or a step could overflow, the interval is the whole range, which is always right.
"""

from functools import reduce
from typing import Any

from xattn._core.call import MAX_INDEX, Array
from xattn._core.functions import WITHOUT_OPERANDS, Evaluator, steps

Interval = tuple[Array, Array]


def mask_bounds(text: str, low: Evaluator, high_inputs: dict[str, Array]) -> Interval:
    """``(surely, possibly)`` true, for all indices from ``low.inputs`` up to ``high_inputs``."""
    rules = _Rules(low)
    values: list[Any] = []
    found: Interval | None  # floats are not bounded
    for op, kind, *words in steps(text):
        args = [] if op in WITHOUT_OPERANDS else [values[int(n)] for n in words]
        if op == "input":
            x = low.inputs[words[0]]
            found = x, high_inputs.get(words[0], x)
        elif all(a is not None and a[0] is a[1] for a in args):  # one value
            x = low.step(op, kind, *([a[0] for a in args if a] or words))
            found = x, x
        elif kind == "float":
            found = None
        elif op in _Rules.KNOWN and all(a is not None for a in args):
            found = getattr(rules, op)(kind, *args)
        else:
            found = rules.anything(kind)
        values.append(found)
    return values[-1]


class _Rules:
    KNOWN = (
        "add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "floor_divide",
        "remainder", "bitwise_right_shift", "bitwise_and", "bitwise_or", "bitwise_invert", "less",
        "less_equal", "equal", "not_equal", "where", "astype", "gather",
    )  # fmt: skip

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.ops, self.xp = evaluator, evaluator.ops, evaluator.ops.xp

    def anything(self, kind: str) -> Interval:
        low, high = (False, True) if kind == "bool" else (-MAX_INDEX - 1, MAX_INDEX)
        return self.evaluator.number(low, kind), self.evaluator.number(high, kind)

    def _if(self, holds: Array, low: Array, high: Array) -> Interval:
        least, most = self.anything("int")
        return self.xp.where(holds, low, least), self.xp.where(holds, high, most)

    def _size(self, x: Interval) -> Array:
        low, high = (self.xp.abs(self.xp.astype(end, self.ops.dtype)) for end in x)
        return self.xp.maximum(low, high)

    def _unless_overflow(self, size: Array, low: Array, high: Array) -> Interval:
        return self._if(size < 0.999 * MAX_INDEX, low, high)

    def add(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self._unless_overflow(self._size(a) + self._size(b), a[0] + b[0], a[1] + b[1])

    def subtract(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self._unless_overflow(self._size(a) + self._size(b), a[0] - b[1], a[1] - b[0])

    def multiply(self, kind: str, a: Interval, b: Interval) -> Interval:
        corners = [x * y for x in a for y in b]
        ends = (reduce(extreme, corners) for extreme in (self.xp.minimum, self.xp.maximum))
        return self._unless_overflow(self._size(a) * self._size(b), *ends)

    def negative(self, kind: str, a: Interval) -> Interval:
        return self._if(a[0] >= -MAX_INDEX, -a[1], -a[0])

    def abs(self, kind: str, a: Interval) -> Interval:
        low = self.xp.where(a[0] > 0, a[0], self.xp.where(a[1] < 0, -a[1], 0))
        return self._if(a[0] >= -MAX_INDEX, low, self.xp.maximum(-a[0], a[1]))

    def maximum(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self.xp.maximum(a[0], b[0]), self.xp.maximum(a[1], b[1])

    def minimum(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self.xp.minimum(a[0], b[0]), self.xp.minimum(a[1], b[1])

    def _divisor(self, b: Interval) -> tuple[Array, Array]:
        """Whether ``b`` is one positive number, and a divisor that is safe either way."""
        is_plain = (b[0] == b[1]) & (b[0] > 0)
        return is_plain, self.xp.where(is_plain, b[0], 1)

    def floor_divide(self, kind: str, a: Interval, b: Interval) -> Interval:
        is_plain, divisor = self._divisor(b)
        return self._if(is_plain, *(self.xp.floor_divide(end, divisor) for end in a))

    def remainder(self, kind: str, a: Interval, b: Interval) -> Interval:
        xp, (is_plain, divisor) = self.xp, self._divisor(b)
        wraps = xp.floor_divide(a[0], divisor) != xp.floor_divide(a[1], divisor)
        low, high = (xp.remainder(end, divisor) for end in a)
        return self._if(is_plain, xp.where(wraps, 0, low), xp.where(wraps, divisor - 1, high))

    def bitwise_right_shift(self, kind: str, a: Interval, b: Interval) -> Interval:
        is_plain = b[0] == b[1]
        return self._if(is_plain, *(end >> self.xp.where(is_plain, b[0], 0) for end in a))

    def bitwise_and(self, kind: str, a: Interval, b: Interval) -> Interval:
        return (a[0] & b[0], a[1] & b[1]) if kind == "bool" else self.anything(kind)

    def bitwise_or(self, kind: str, a: Interval, b: Interval) -> Interval:
        return (a[0] | b[0], a[1] | b[1]) if kind == "bool" else self.anything(kind)

    def bitwise_invert(self, kind: str, a: Interval) -> Interval:
        return ~a[1], ~a[0]

    def less(self, kind: str, a: Interval, b: Interval) -> Interval:
        return a[1] < b[0], a[0] < b[1]

    def less_equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        return a[1] <= b[0], a[0] <= b[1]

    def equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])

    def not_equal(self, kind: str, a: Interval, b: Interval) -> Interval:
        return self.bitwise_invert(kind, self.equal(kind, a, b))

    def where(self, kind: str, flag: Interval, a: Interval, b: Interval) -> Interval:
        xp = self.xp
        hull = (
            (a[0] & b[0], a[1] | b[1])
            if kind == "bool"
            else (xp.minimum(a[0], b[0]), xp.maximum(a[1], b[1]))
        )
        low, high = (xp.where(flag[0], a[n], xp.where(flag[1], hull[n], b[n])) for n in (0, 1))
        return low, high

    def astype(self, kind: str, a: Interval) -> Any:
        return tuple(self.evaluator.step("astype", kind, end) for end in a)  # from booleans

    def gather(self, kind: str, index: Interval) -> Interval:
        """The two ends are all that is read, so this serves a tile that meets up to two blocks."""
        xp, is_near = self.xp, index[1] - 1 <= index[0]
        x, y = (self.evaluator.step("gather", kind, xp.where(is_near, end, 0)) for end in index)
        return self._if(is_near, xp.minimum(x, y), xp.maximum(x, y))

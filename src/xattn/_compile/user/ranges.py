"""The least and the greatest value of a step, where the lengths and the arrays tell them.

Kernels compute in int32. Where a function asks for int64, these show whether that is the same.
"""

import math
from collections.abc import Callable

from xattn._compile.user.host import Range
from xattn._core.call import MAX_INDEX


def fits_int32(x: Range) -> bool:
    return x[0] >= -MAX_INDEX - 1 and x[1] <= MAX_INDEX


def _hull(values: list[float]) -> Range:
    return min(values), max(values)


def _size(x: Range) -> float:
    return max(-x[0], x[1])


def _multiply(a: Range, b: Range) -> Range:
    return _hull([x * y for x in a for y in b])


def _divide(a: Range, b: Range) -> Range | None:
    return _hull([x / y for x in a for y in b]) if b[0] > 0 else None


def _floor_divide(a: Range, b: Range) -> Range:
    return _hull([x // y for x in a for y in b]) if b[0] > 0 else (-_size(a), _size(a))


def _or(a: Range, b: Range) -> Range:
    """No bit is set above the highest of either."""
    top = 2 ** int(max(_size(a), _size(b))).bit_length()
    return (0 if min(a[0], b[0]) >= 0 else -top), top - 1


def _and(a: Range, b: Range) -> Range:
    tops = [x[1] for x in (a, b) if x[0] >= 0]
    return (0, min(tops)) if tops else _or(a, b)


def _powers_of_two(counts: Range) -> Range:
    return 2 ** min(max(counts[0], 0), 64), 2 ** min(max(counts[1], 0), 64)


def _pow(a: Range, b: Range) -> Range:
    top = max(_size(a), 1) ** min(max(b[1], 0), 64)
    return (0 if a[0] >= 0 else -top), top


_RULES: dict[str, Callable[..., Range | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _multiply,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: (min(b[0], 0), max(b[1], 0)),
    "negative": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (0, _size(a)),
    "floor": lambda a: (a[0] // 1, a[1] // 1),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "where": lambda flag, a, b: _hull([*a, *b]),
    "astype": lambda a: a,
    "bitwise_and": _and,
    "bitwise_or": _or,
    "bitwise_xor": _or,
    "bitwise_invert": lambda a: (-a[1] - 1, -a[0] - 1),
    "bitwise_left_shift": lambda a, b: _multiply(a, _powers_of_two(b)),
    "bitwise_right_shift": lambda a, b: _floor_divide(a, _powers_of_two(b)),
    "integer_pow": _pow,
}
_VAST = 2.0**100  # ranges end here, so that their own arithmetic cannot overflow


def range_of(op: str, operands: list[Range | None]) -> Range | None:
    """None if it is not known."""
    found = _RULES[op](*operands) if op in _RULES and None not in operands else None
    if found is None or (found[0] >= -_VAST and found[1] <= _VAST):
        return found
    return max(found[0], -_VAST), min(found[1], _VAST)


def range_of_number(x: float) -> Range | None:
    return (x, x) if isinstance(x, int) or (math.isfinite(x) and abs(x) < _VAST) else None

"""The elementwise functions of the array API, on symbols.

They settle all that libraries do differently, such as promotion and division by zero, so the steps
that they record mean the same on every one. Floats are in the working precision; integers, int32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from xattn._compile.user.host import Kind
from xattn._compile.user.ranges import range_of
from xattn._compile.user.symbols import Symbol, Traced

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions

KINDS: tuple[Kind, ...] = ("bool", "int", "float")
_ON_FLOATS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "divide", "exp",
    "expm1", "hypot", "log", "log1p", "logaddexp", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_ON_NUMBERS = ("abs", "add", "maximum", "minimum", "multiply", "negative", "subtract")
_COMPARISONS = ("equal", "less", "less_equal", "not_equal")
_ON_BITS = ("bitwise_and", "bitwise_invert", "bitwise_or", "bitwise_xor")
_SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")
# Of two booleans these give a boolean in NumPy, PyTorch and JAX, so masks may be multiplied.
_AS_LOGIC = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}
_LEAST_KINDS: dict[str, Kind] = {
    **dict.fromkeys(_ON_FLOATS, "float"),
    **dict.fromkeys((*_ON_NUMBERS, *_COMPARISONS, *_SHIFTS), "int"),
    **dict.fromkeys(_ON_BITS, "bool"),
}
_SHALLOW = 16  # a chain of & or | that is deeper than this is regrouped


def step(op: str, kind: Kind, *operands: Symbol) -> Symbol:
    found = (0, 1) if kind == "bool" else range_of(op, [x.range for x in operands])
    return Symbol(operands[0].xp, op, kind, operands, range=found)


def widen(x: Symbol, kind: Kind) -> Symbol:
    if x.kind == kind:
        return x
    if x.op in ("constant", "number") and x.range is not None:
        return x.xp.leaf(x.op, float(x.value) if kind == "float" else int(x.value))
    return step("astype", kind, x)


def _promote(least: Kind, *operands: Symbol) -> Sequence[Symbol]:
    """Of one operand or two."""
    kinds = least, operands[0].kind, operands[-1].kind
    if kinds[1] == kinds[2] and (least == kinds[1] or least == "bool"):
        return operands
    kind: Kind = "float" if "float" in kinds else "int" if "int" in kinds else "bool"
    return [widen(x, kind) for x in operands]


def _primitive(op: str, xp: "Functions", *operands: Symbol) -> Symbol:
    """Of one operand or two."""
    if op in _AS_LOGIC and operands[0].kind == operands[-1].kind == "bool":
        op = _AS_LOGIC[op]
    promoted = _promote(_LEAST_KINDS[op], *operands)
    kind = promoted[0].kind
    if kind == "float" and op.startswith("bitwise"):
        xp.refuse("applies a bitwise operator to floats. Put comparisons in brackets")
    if kind == "bool" and op in ("bitwise_and", "bitwise_or"):
        return _join(op, *promoted)
    return step(op, "bool" if op in _COMPARISONS else kind, *promoted)


def _join(op: str, a: Symbol, b: Symbol) -> Symbol:
    """``a | b | c | ...`` as a balanced tree, since the code generators recurse over the depth."""
    if a.op == op and a.depth > _SHALLOW:
        left, right = a.operands
        if max(right.depth, b.depth) < left.depth or _has_room(op, right, left.depth):
            return step(op, "bool", left, _join(op, right, b))
    return step(op, "bool", a, b)


def _has_room(op: str, tree: Symbol, depth: int) -> bool:
    """Whether one more operand fits along the right edge of a tree of this ``depth``."""
    return tree.depth < depth or (tree.op == op and _has_room(op, tree.operands[1], depth - 1))


def _to_bool(x: Symbol) -> Any:
    return x if x.kind == "bool" else x != 0


def cast(kind: Kind, xp: "Functions", x: Symbol) -> Symbol:
    if kind == "bool":
        return _to_bool(x)
    if kind == "int" and x.kind == "float":  # NaN gives 0, and the rest saturates
        whole = step("astype", kind, xp.where(x == x, xp.clip(x, -(2.0**31), 2.0**31 - 128), 0.0))
        whole.range = x.range and (math.floor(x.range[0]), math.ceil(x.range[1]))
        return whole
    if kind == x.kind == "int":  # a symbol of its own, since only one may be marked as int64
        return Symbol(xp, "same", kind, (x,), range=x.range)
    return widen(x, kind)


def _where(xp: "Functions", flag: Symbol, a: Symbol, b: Symbol) -> Symbol:
    a, b = _promote("bool", a, b)
    return step("where", a.kind, _to_bool(flag), a, b)


def _logarithm(base: int, most: int, xp: "Functions", x: Symbol) -> Traced:
    """Exact at the powers up to ``base**most``, where a bucket ``floor(log2(n))`` begins."""
    whole = xp.clip(cast("int", xp, xp.log(x) / math.log(base) + 0.5), 0, most)
    return whole + xp.log(x / xp.pow(base, whole)) / math.log(base)


def _round(xp: "Functions", x: Symbol) -> Traced:
    """Halves go to the even neighbour."""
    low = xp.floor(x)
    goes_up = (x - low > 0.5) | ((x - low == 0.5) & (low % 2 != 0))
    return xp.where(goes_up, low + 1, low)


def _sign(xp: "Functions", x: Symbol) -> Traced:
    return xp.where(x != x, x, xp.where(x > 0, 1, xp.where(x < 0, -1, 0)))


def _nextafter(xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    a, b = _promote("float", a, b)
    is_single = xp.host.precision == "float32"
    half_ulp, tiny = (2.0**-24, 2.0**-126) if is_single else (2.0**-53, 2.0**-1022)
    gap = xp.where(a == 0, tiny, abs(a) * (half_ulp + 2 * half_ulp * half_ulp))
    return xp.where(a == b, b, xp.where(a < b, a + gap, a - gap))


def _known(x: Symbol) -> float | None:
    """The value of a Python number."""
    return x.value if x.op in ("constant", "number") and x.range is not None else None


def _divide_integers(op: str, xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    """Dividing by 0 gives 0, as in NumPy. A CPU traps on that, and on -2**31 // -1."""
    if (_known(b) or 0) > 0:
        return step(op, "int", a, b)
    result = step(op, "int", a, xp.where((b == 0) | (b == -1), 1, b))
    by_minus_one = -a if op == "floor_divide" else 0
    return xp.where(b == 0, 0, xp.where(b == -1, by_minus_one, result))


def _floor_divide(xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    a, b = _promote("int", a, b)
    if a.kind == "int":
        return _divide_integers("floor_divide", xp, a, b)
    # a / b alone may round up to a whole number: 3 // 0.1 is 29.
    return xp.floor(xp.where(b == 0, a, a - a % b) / b + 0.5)


def _remainder(xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    a, b = _promote("int", a, b)
    if a.kind == "int":
        return _divide_integers("remainder", xp, a, b)
    return step("remainder", "float", a, b)


def _left_shift(xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    """A negative count shifts every bit out, as a large one does."""
    shifted = _primitive("bitwise_left_shift", xp, a, xp.clip(b, 0, 31))
    return xp.where((b < 0) | (b > 31), 0, shifted)


def _right_shift(xp: "Functions", a: Symbol, b: Symbol) -> Traced:
    return _primitive("bitwise_right_shift", xp, a, xp.where(b < 0, 31, xp.clip(b, 0, 31)))


def _pow(xp: "Functions", base: Symbol, exponent: Symbol) -> Traced:
    """Small whole powers are products, and a half is a root. Both are exact and fast."""
    base, exponent = _promote("int", base, exponent)
    count = _known(exponent)
    if count == 0.5:
        return xp.sqrt(base)
    if count is not None and count in (1, 2, 3, 4):
        product: Traced = base
        for _ in range(int(count) - 1):
            product = product * base
        return product
    if base.kind == "float":
        return step("pow", "float", base, exponent)
    result = _integer_pow(xp, base, exponent)
    result.range = range_of("integer_pow", [base.range, exponent.range])
    return result


def _integer_pow(xp: "Functions", base: Symbol, exponent: Symbol) -> Symbol:
    """By squaring. Beyond 31 only a base of size 1 or less fits, and then the parity decides."""
    bits = xp.where((exponent < 0) | (exponent > 31), 30 + (exponent & 1), exponent)
    power: Traced = base
    result = xp.where((bits & 1) != 0, power, 1)
    for bit in (2, 4, 8, 16):
        power = power * power
        result = result * xp.where((bits & bit) != 0, power, 1)
    return xp.where((exponent < 0) & (abs(base) != 1), 0, result)


# Each takes the namespace, and then symbols.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: partial(_primitive, op) for op in (*_ON_FLOATS, *_ON_NUMBERS, *_COMPARISONS, *_ON_BITS)},
    "where": _where,
    "greater": lambda xp, a, b: _primitive("less", xp, b, a),
    "greater_equal": lambda xp, a, b: _primitive("less_equal", xp, b, a),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _pow,
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
    "logical_and": lambda xp, a, b: _to_bool(a) & _to_bool(b),
    "logical_or": lambda xp, a, b: _to_bool(a) | _to_bool(b),
    "logical_xor": lambda xp, a, b: _to_bool(a) ^ _to_bool(b),
    "logical_not": lambda xp, a: ~_to_bool(a),
    "positive": lambda xp, a: a,
    "real": lambda xp, a: a,
    "conj": lambda xp, a: a,
    "square": lambda xp, a: a * a,
    "reciprocal": lambda xp, a: 1.0 / a,
    "log2": partial(_logarithm, 2, 30),
    "log10": partial(_logarithm, 10, 9),
    "isnan": lambda xp, a: a != a,
    "isinf": lambda xp, a: abs(a) == math.inf,
    "isfinite": lambda xp, a: abs(a) < math.inf,
    "sign": _sign,
    "signbit": lambda xp, a: (a < 0) | (1.0 / a < 0),
    "copysign": lambda xp, a, b: xp.where(xp.signbit(b), -abs(a), abs(a)),
    "nextafter": _nextafter,
    "floor": lambda xp, a: step("floor", "float", a) if a.kind == "float" else a,
    "ceil": lambda xp, a: -xp.floor(-a),
    "trunc": lambda xp, a: xp.where(a < 0, xp.ceil(a), xp.floor(a)),
    "round": _round,
}

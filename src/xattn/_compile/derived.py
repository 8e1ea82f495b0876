"""Elementwise functions in terms of the few that every code generator has."""

import math
from collections.abc import Callable
from typing import Any

from xattn._core.array import Array, Namespace, Operand


def _with_sign(xp: Namespace, size: Array, like: Array) -> Array:
    return xp.where(like < 0.0, -size, size)


def _expm1(xp: Namespace, x: Array) -> Array:
    t = xp.tanh(x * 0.5)
    return xp.where(xp.abs(x) < 1.0, 2.0 * t / (1.0 - t), xp.exp(x) - 1.0)


def _log1p(xp: Namespace, x: Array) -> Array:
    """The quotient undoes the rounding of ``1 + x``."""
    u = 1.0 + x
    return xp.where((u == 1.0) | (x == math.inf), x, xp.log(u) * (x / (u - 1.0)))


def _atan(xp: Namespace, x: Array) -> Array:
    """Halve the angle twice, which leaves a short series."""
    size = xp.abs(x)
    t = xp.where(size > 1.0, 1.0 / size, size)
    for _ in range(2):
        t = t / (1.0 + xp.sqrt(1.0 + t * t))
    series: Operand = 0.0
    for n in reversed(range(5 if x.dtype == "float32" else 12)):
        series = 4 / (2 * n + 1) - t * t * series
    return _with_sign(xp, xp.where(size > 1.0, math.pi / 2 - t * series, t * series), x)


def _atan2(xp: Namespace, y: Array, x: Array) -> Array:
    size_y, size_x = xp.abs(y), xp.abs(x)
    ratio = xp.where(size_y == size_x, xp.where(y == 0.0, y, 1.0), size_y / size_x)
    angle = xp.where(x < 0.0, math.pi - xp.atan(ratio), xp.atan(ratio))
    return _with_sign(xp, angle, y)


def _sinh(xp: Namespace, x: Array) -> Array:
    e = xp.expm1(xp.abs(x))
    return _with_sign(xp, 0.5 * xp.where(e == math.inf, e, e + e / (e + 1.0)), x)


def _asinh(xp: Namespace, x: Array) -> Array:
    size = xp.abs(x)
    near = xp.log1p(size + size * size / (1.0 + xp.sqrt(1.0 + size * size)))
    return _with_sign(xp, xp.where(size > 1e9, xp.log(size) + math.log(2), near), x)


def _acosh(xp: Namespace, x: Array) -> Array:
    near = xp.log1p((x - 1.0) + xp.sqrt(x - 1.0) * xp.sqrt(x + 1.0))
    return xp.where(x > 1e9, xp.log(x) + math.log(2), near)


def _hypot(xp: Namespace, a: Array, b: Array) -> Array:
    large, small = xp.maximum(xp.abs(a), xp.abs(b)), xp.minimum(xp.abs(a), xp.abs(b))
    ratio = xp.where(small == large, 1.0, small / large)
    return large * xp.sqrt(1.0 + ratio * ratio)


def _logaddexp(xp: Namespace, a: Array, b: Array) -> Array:
    gap = xp.where(a == b, 0.0, xp.abs(a - b))
    return xp.maximum(a, b) + xp.log1p(xp.exp(-gap))


def _by_squaring(xp: Namespace, base: Array, count: Array) -> Array:
    """``base**count``, for an int32 from 0 to 31."""
    power = xp.where((count & 1) != 0, base, 1.0)
    for bit in (2, 4, 8, 16):
        base = base * base
        power = power * xp.where((count & bit) != 0, base, 1.0)
    return power


def _pow(xp: Namespace, a: Array, b: Array) -> Array:
    """Products make ``3.0**h`` exact. For a base near 1 they would round more than a logarithm."""
    base, is_whole = xp.abs(a), (xp.floor(b) == b) & (xp.abs(b) < 32.0)
    count = xp.astype(xp.where(is_whole, xp.abs(b), 0.0), xp.int32)
    power = _by_squaring(xp, base, count)
    size = xp.where(
        is_whole & (xp.abs(base - 1.0) >= 0.5),
        xp.where(b < 0.0, 1.0 / power, power),
        xp.where((b == 0.0) | (base == 1.0), 1.0, xp.exp(b * xp.log(base))),
    )
    signed = xp.where(xp.floor(b * 0.5) == b * 0.5, size, -size)
    return xp.where(a < 0.0, xp.where(xp.floor(b) == b, signed, math.nan), size)


def _remainder(xp: Namespace, a: Array, b: Array) -> Array:
    """With the sign of ``b``, as in Python."""
    if a.dtype == "int32":
        return a - xp.floor_divide(a, b) * b
    rest = xp.fmod(a, b)
    return xp.where((rest != 0.0) & ((rest < 0.0) ^ (b < 0.0)), rest + b, rest)


DERIVED: dict[str, Callable[..., Any]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "tan": lambda xp, x: xp.sin(x) / xp.cos(x),
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda xp, x: xp.atan(x / xp.sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda xp, x: 2.0 * xp.atan(xp.sqrt((1.0 - x) / (1.0 + x))),
    "sinh": _sinh,
    "cosh": lambda xp, x: 0.5 * (xp.exp(x) + xp.exp(-x)),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda xp, x: _with_sign(xp, 0.5 * xp.log1p(2.0 * xp.abs(x) / (1.0 - xp.abs(x))), x),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "pow": _pow,
    "remainder": _remainder,
}

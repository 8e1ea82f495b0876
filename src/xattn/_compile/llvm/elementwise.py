"""The IR's elementwise functions on vectors, and conversions between dtypes.

Each gives the same bits in every lane and loop: only `fma` fuses a product with a sum.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from xattn._compile.llvm.builder import Value

# The LLVM type of a dtype in registers, and in an array.
TYPES = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64", "bool": "i1"}
PACKED = "packed"  # the bits of a bfloat16, for a matrix unit. Other bfloat16s are held widened.
TYPES |= {"bfloat16": "float", PACKED: "i16"}
STORED_AS = TYPES | {"float16": "half", "bfloat16": "i16", "bool": "i8"}
STORED_AS |= {"int8": "i8", "float8_e4m3fn": "i8"}
SIZES = {"i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int


_FORMATS = {"float": _Format("i32", 23, 127), "double": _Format("i64", 52, 1023)}
# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.693145751953125, 1.4286068203094173e-06
# The quartic through (0, 1) with the least relative error from 2**x on [0, 1].
_POWER_OF_2 = 1.0, 0.69304484, 0.24128021, 0.05224247, 0.01342669
# In x**2, the two quartics whose ratio is nearest to tanh(x) / x on [0, 9], by relative error.
_TANH_NUMERATOR = 1.0, 0.133839804, 0.00349899617, 2.06612643e-05, 1.34198246e-08
_TANH_DENOMINATOR = 1.0, 0.467173018, 0.0258902067, 0.000329103854, 7.80473042e-07
_TANH_IS_1 = 8.019179  # the least float32 at which that, with its roundings, reaches 1


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    return x.intrinsic("fmuladd", y, z)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    y = x.like(highest)
    for coefficient in reversed(lower):
        y = fma(y, x, coefficient)
    return y


@cache
def _expm1_series(degree: int) -> list[float]:
    """A polynomial for ``(exp(r) - 1) / r`` within ``|r| <= log(2) / 2``.

    It is the Taylor series, less the Chebyshev terms above ``degree``, which matter least.
    """
    reach, series = math.log(2) / 2, np.polynomial.chebyshev
    taylor = [reach**n / math.factorial(n + 1) for n in range(degree + 4)]
    shortened = series.cheb2poly(series.poly2cheb(taylor)[: degree + 1])
    return [float(c / reach**n) for n, c in enumerate(shortened)]


def _exp_parts(x: Value, degree: int) -> tuple[Value, Value, Value]:
    """``(2**n, r, (exp(r) - 1) / r)``, where ``x = n * log(2) + r``. Underflow gives exactly 0."""
    integer, fraction_bits, bias = _FORMATS[x.element]
    x = x.max(-bias * math.log(2)).min((bias + 1) * math.log(2))
    # Beside this number there is no room for a fraction, so the low bits become n's exponent.
    rounder = 1.5 * 2**fraction_bits + bias
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    if x.element == "float":
        r = fma(n, -math.log(2), x)
    else:
        r = fma(n, -_LOG2_LOW, fma(n, -_LOG2_HIGH, x))
    power = (rounded.cast("bitcast", integer) << fraction_bits).cast("bitcast", x.element)
    return power, r, _polynomial(r, _expm1_series(degree))


def _exp(x: Value) -> Value:
    power, r, series = _exp_parts(x, 4 if x.element == "float" else 10)
    return fma(series, r, 1.0) * power


def _rough_exp(x: Value) -> Value:
    """Within 3e-6, in seven instructions of AVX-512. It is exact at 0 and at -inf."""
    f, power = x.function, x * (1 / math.log(2))
    every_lane = x, f.constant("i16", -1), f.constant("i32", 4)  # and the usual rounding
    minus_floor = f.constant("i32", 9)
    fraction = f.call(x.type, "llvm.x86.avx512.mask.reduce.ps.512", power, minus_floor, *every_lane)
    y = _polynomial(fraction, _POWER_OF_2)
    return f.call(x.type, "llvm.x86.avx512.mask.scalef.ps.512", y, power, *every_lane)


def _tanh(x: Value) -> Value:
    """By way of ``exp(-2 |x|) - 1``, which keeps its relative accuracy near 0."""
    power, r, series = _exp_parts(x.intrinsic("fabs") * -2.0, 5 if x.element == "float" else 11)
    expm1 = fma(series * r, power, power - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", x)


def _rough_tanh(x: Value) -> Value:
    """Its relative error is under 4e-7, in two thirds of the steps. With FMAs it never passes 1."""
    x = x.max(-_TANH_IS_1).min(_TANH_IS_1)
    square = x * x
    return x * _polynomial(square, _TANH_NUMERATOR) / _polynomial(square, _TANH_DENOMINATOR)


def _log(x: Value) -> Value:
    """``n * log(2) + 2 * atanh((m - 1) / (m + 1))``, where ``x = m * 2**n`` and m is near 1."""
    integer, fraction_bits, _ = _FORMATS[x.element]
    bits = x.cast("bitcast", integer)
    n = (bits - x.like(math.sqrt(0.5)).cast("bitcast", integer)) >> fraction_bits
    m = (bits - (n << fraction_bits)).cast("bitcast", x.element)
    t = (m - 1.0) / (m + 1.0)
    series = _polynomial(t * t, [2 / (2 * k + 1) for k in range(5 if x.element == "float" else 11)])
    y = fma(n.cast("sitofp", x.element), math.log(2), t * series)
    return (x > 0.0).select(
        (x < math.inf).select(y, x), x.equals(0.0).select(-math.inf, x.like(math.nan))
    )


def _negative(x: Value) -> Value:
    return x.function.emit(x.type, f"fneg {x}") if x.is_real else x.like(0) - x


def _keeping_nan(result: Value, y: Value) -> Value:
    return y.equals(y).select(result, y) if y.is_real else result


def _floor_divide(x: Value, y: Value) -> Value:
    """Of int32, by way of float64, which is exact, has vector instructions and never traps."""
    return convert((convert(x, "float64") / convert(y, "float64")).intrinsic("floor"), "int32")


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": _negative,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_right_shift": lambda x, y: x >> (y & 31),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "where": Value.select,
    "maximum": lambda x, y: _keeping_nan(x.max(y), y),
    "minimum": lambda x, y: _keeping_nan(x.min(y), y),
    "floor_divide": _floor_divide,
    "fmod": lambda x, y: x.function.emit(x.type, f"frem {x}, {y.name}"),
    "bitwise_left_shift": lambda x, y: x << (y & 31),
    **{name: operator.methodcaller("intrinsic", name) for name in ("cos", "floor", "sin", "sqrt")},
    "abs": lambda x: x.intrinsic("fabs") if x.is_real else x.max(_negative(x)),
    "isfinite": lambda x: x.intrinsic("fabs") < math.inf,
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
}
# For float32 beside a matrix unit, where these take as long as the products.
ROUGH_FUNCTIONS: dict[str, Callable[[Value], Value]] = {"exp": _rough_exp, "tanh": _rough_tanh}


def convert(x: Value, dtype: str) -> Value:
    """``astype``, between types of registers."""
    element = TYPES[dtype]
    if x.element == element:
        return x
    if dtype == "int32":
        if x.element == "i1":
            return x.cast("zext", element)
        return x.cast("fptosi", element).frozen()  # in the spare lanes it may be out of range
    if x.element in ("half", "float", "double"):
        return x.cast("fpext" if SIZES[x.element] < SIZES[element] else "fptrunc", element)
    return x.cast("uitofp" if x.element == "i1" else "sitofp", element)


def from_stored(x: Value, stored: str, dtype: str) -> Value:
    """What was read from an array of dtype ``stored``, as ``dtype``."""
    if stored == "bool":
        return x.differs(0)
    if dtype in (PACKED, "bfloat16") and stored != "bfloat16":
        x, stored = to_stored(from_stored(x, stored, "float32"), "bfloat16"), "bfloat16"
    if dtype == PACKED:
        return x
    if stored == "bfloat16":
        x = (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    if stored == "float8_e4m3fn":
        # Its bits are those of a float16 that is 256 times as small, but for NaN.
        bits = (x.cast("sext", "i16") << 7) & ~0x4000
        half = (bits | ((bits + 0x80) & 0x4000)).cast("bitcast", "half")
        return convert(half, dtype) * 256.0
    return convert(x, dtype)


def from_words(words: Value, stored: str) -> Iterator[Value]:
    """As float32, each of the bfloat16s or int8s that an int32 holds, the lowest first."""
    if stored == "bfloat16":
        yield from (x.cast("bitcast", "float") for x in (words << 16, words & -(2**16)))
        return
    for shift in 24, 16, 8, 0:
        yield convert((words << shift) >> 24, "float32")


def to_stored(x: Value, stored: str) -> Value:
    """A float as an array of dtype ``stored`` holds it, rounded to the nearest even."""
    if stored != "bfloat16":
        return x if x.element == STORED_AS[stored] else x.cast("fptrunc", STORED_AS[stored])
    bits = x.cast("bitcast", "i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.equals(x).select(rounded, 0x7FC0).cast("trunc", "i16")

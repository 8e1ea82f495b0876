"""The array-API namespace that a user's function sees.

It settles all that libraries do differently, such as promotion and division by zero, so the steps
that it records mean the same on every one. Floats are in the working precision; integers, int32.
"""

import builtins
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from xattn._compile.user.symbols import CAPTURED, REDUCTIONS, Symbol, Table, fixed
from xattn._core.call import MAX_INDEX, Shape

_KINDS = ("bool", "int", "float")
_ON_FLOATS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "divide", "exp",
    "expm1", "hypot", "log", "log1p", "logaddexp", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_ON_NUMBERS = ("abs", "add", "maximum", "minimum", "multiply", "negative", "subtract")
_COMPARISONS = ("equal", "less", "less_equal", "not_equal")
_ON_BITS = ("bitwise_and", "bitwise_invert", "bitwise_or", "bitwise_xor")
# Of two booleans these give a boolean in NumPy, PyTorch and JAX, so masks may be multiplied.
_AS_LOGIC = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}

# The functions that are a line of others.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "logical_and": lambda xp, a, b: xp.astype(a, "bool") & xp.astype(b, "bool"),
    "logical_or": lambda xp, a, b: xp.astype(a, "bool") | xp.astype(b, "bool"),
    "logical_xor": lambda xp, a, b: xp.astype(a, "bool") ^ xp.astype(b, "bool"),
    "logical_not": lambda xp, a: ~xp.astype(a, "bool"),
    "positive": lambda xp, a: a,
    "real": lambda xp, a: a,
    "conj": lambda xp, a: a,
    "square": lambda xp, a: a * a,
    "reciprocal": lambda xp, a: 1.0 / a,
    "log2": lambda xp, a: xp._logarithm(a, 2, 30),
    "log10": lambda xp, a: xp._logarithm(a, 10, 9),
    "isnan": lambda xp, a: a != a,
    "isinf": lambda xp, a: abs(a) == math.inf,
    "isfinite": lambda xp, a: abs(a) < math.inf,
    "sign": lambda xp, a: xp.where(
        a != a, a, xp.astype(a > 0, a.dtype) - xp.astype(a < 0, a.dtype)
    ),
    "signbit": lambda xp, a: (a < 0) | (1.0 / a < 0),
    "copysign": lambda xp, a, b: xp.where(xp.signbit(b), -abs(a), abs(a)),
    "floor": lambda xp, a: Symbol(xp, "floor", "float", (a,)) if a.kind == "float" else a,
    "ceil": lambda xp, a: -xp.floor(-a),
    "trunc": lambda xp, a: xp.where(a < 0, xp.ceil(a), xp.floor(a)),
    "zeros_like": lambda xp, a: xp.full_like(a, 0),
    "ones_like": lambda xp, a: xp.full_like(a, 1),
}


class Functions:
    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
    float32, float64, int32, int64, bool = "float32", "float64", "int32", "int64", "bool"

    def __init__(
        self, name: str, precision: str, batch_and_heads: Shape, in_dynamo: builtins.bool
    ) -> None:
        self.name, self.precision, self.in_dynamo = name, precision, in_dynamo
        self.batch_and_heads = batch_and_heads  # of the call, by which `mods` checks its arrays
        self.__name__ = __name__  # array_api_compat takes a namespace for a module

    def refuse(self, cause: str) -> NoReturn:
        raise TypeError(f"{self.name} {cause}")

    def lift(self, x: Any, kind: str | None = None) -> Symbol:
        """``x`` as a symbol, of ``kind`` if that is at least as wide as its own."""
        if isinstance(x, Table):
            if x.ndim:
                self.refuse(
                    f"uses a whole array of shape {x.whole_shape}. Give an index for each axis"
                )
            x = x.read()
        if isinstance(x, Symbol):
            return x if kind in (None, x.kind) else Symbol(self, "astype", kind or "", (x,))
        x = x.item() if isinstance(x, np.generic) else x
        if self.in_dynamo and (x is True or x is False):
            # It takes `kv_idx == n` for False, without asking the symbol, if n is a dynamic size.
            self.refuse(
                "meets a Python bool under torch.compile, where comparing with a number that "
                "varies gives one by mistake. Pass that number by functools.partial, and write a "
                "constant as xp.asarray(True)"
            )
        kind = kind or self._kind(x)
        if kind == "float":
            overflows = self.precision == "float32" and abs(x) > 3.4028235e38
            return Symbol(self, "constant", kind, (f"{x * math.inf if overflows else float(x)}",))
        if not -MAX_INDEX - 1 <= x <= MAX_INDEX:
            raise ValueError(f"{self.name} uses the integer {x}, and its integers are int32")
        return Symbol(self, "constant", kind, (f"{fixed(x) + 0}",))

    def _kind(self, x: Any) -> str:
        if isinstance(x, (Symbol, Table)):
            return x.kind
        x = x.item() if isinstance(x, np.generic) else x
        if not isinstance(x, (int, float)):
            self.refuse(CAPTURED if hasattr(x, "shape") else f"computes with a {type(x).__name__}")
        return "bool" if x is True or x is False else "int" if isinstance(x, int) else "float"

    def _promote(self, least: str, *args: Any) -> tuple[Symbol, ...]:
        kind = _KINDS[max([_KINDS.index(kind) for kind in (least, *[self._kind(x) for x in args])])]
        return tuple([self.lift(x, kind) for x in args])

    def _record(self, op: str, *args: Any) -> Symbol:
        if op in _AS_LOGIC and all(self._kind(x) == "bool" for x in args):
            op = _AS_LOGIC[op]
        args = self._promote(
            "float" if op in _ON_FLOATS else "bool" if op in _ON_BITS else "int", *args
        )
        if args[0].kind == "float" and op.startswith("bitwise"):
            self.refuse("applies a bitwise operator to floats. Put comparisons in brackets")
        return Symbol(self, op, "bool" if op in _COMPARISONS else args[0].kind, args)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op in (*_ON_FLOATS, *_ON_NUMBERS, *_COMPARISONS, *_ON_BITS):
            return lambda *args: self._record(op, *args)
        if op in _COMPOSED:
            return lambda *args: _COMPOSED[op](self, *[self.lift(x) for x in args])
        if op.startswith("_"):
            raise AttributeError(op)
        what = "a reduction" if op in REDUCTIONS else "not an elementwise function"
        self.refuse(
            f"calls {op}, which is {what}. It sees one query and one key at a time, so compute "
            "that beforehand and pass the result by functools.partial"
        )

    def finfo(self, dtype: Any) -> Any:
        return np.finfo(self.precision)

    def iinfo(self, dtype: Any) -> Any:
        return np.iinfo(np.int32)

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Symbol:
        if x is True or x is False:
            x = Symbol(self, "constant", "bool", ("1" if x else "0",))
        return self.lift(x) if dtype is None else self.astype(x, dtype)

    def full_like(self, x: Any, fill_value: Any, dtype: Any = None) -> Symbol:
        return self.asarray(fill_value, self.lift(x).dtype if dtype is None else dtype)

    def astype(self, x: Any, dtype: Any, copy: Any = True) -> Symbol:
        kinds = [kind for kind in _KINDS if kind in str(dtype)]
        if not kinds:
            self.refuse(f"casts to {dtype}. Use xp.bool, xp.int32 or the score's dtype")
        x = self.lift(x)
        if kinds[0] == "bool" and x.kind != "bool":
            return x != 0
        if kinds[0] == "int" and x.kind == "float":  # NaN gives 0, and the rest saturates
            x = self.where(x == x, self.clip(x, -(2.0**31), 2.0**31 - 128), 0.0)
        return self.lift(x, kinds[0])

    def where(self, flag: Any, a: Any, b: Any) -> Symbol:
        a, b = self._promote("bool", a, b)
        return Symbol(self, "where", a.kind, (self.astype(flag, "bool"), a, b))

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Symbol:
        x = self.lift(x) if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def greater(self, a: Any, b: Any) -> Symbol:
        return self.less(b, a)

    def greater_equal(self, a: Any, b: Any) -> Symbol:
        return self.less_equal(b, a)

    def _logarithm(self, x: Symbol, base: int, most: int) -> Symbol:
        """Exact at the powers up to ``base**most``, where a bucket ``floor(log2(n))`` begins."""
        whole = self.clip(self.astype(self.log(x) / math.log(base) + 0.5, "int32"), 0, most)
        return whole + self.log(x / self.pow(base, whole)) / math.log(base)

    def round(self, x: Any) -> Symbol:
        """Halves go to the even neighbour."""
        low = self.floor(x)
        return self.where((x - low > 0.5) | ((x - low == 0.5) & (low % 2 != 0)), low + 1, low)

    def nextafter(self, a: Any, b: Any) -> Symbol:
        a, b = self._promote("float", a, b)
        half, tiny = (
            (2.0**-24, 2.0**-126) if self.precision == "float32" else (2.0**-53, 2.0**-1022)
        )
        step = self.where(a == 0, tiny, abs(a) * (half + 2 * half * half))
        return self.where(a == b, b, self.where(a < b, a + step, a - step))

    def _divide_integers(self, op: str, a: Symbol, b: Symbol, by_minus_one: Any) -> Symbol:
        """Dividing by 0 gives 0, as in NumPy. A CPU traps on that, and on -2**31 // -1."""
        if b.op == "constant" and int(b.args[0]) > 0:
            return Symbol(self, op, "int", (a, b))
        result = Symbol(self, op, "int", (a, self.where((b == 0) | (b == -1), 1, b)))
        return self.where(b == 0, 0, self.where(b == -1, by_minus_one, result))

    def floor_divide(self, a: Any, b: Any) -> Symbol:
        a, b = self._promote("int", a, b)
        if a.kind == "int":
            return self._divide_integers("floor_divide", a, b, -a)
        # a / b alone may round up to a whole number: 3 // 0.1 is 29.
        return self.floor(self.where(b == 0, a, a - a % b) / b + 0.5)

    def remainder(self, a: Any, b: Any) -> Symbol:
        a, b = self._promote("int", a, b)
        if a.kind == "int":
            return self._divide_integers("remainder", a, b, 0)
        return Symbol(self, "remainder", "float", (a, b))

    def bitwise_left_shift(self, a: Any, b: Any) -> Symbol:
        return self.where(
            self.lift(b) > 31, 0, self._record("bitwise_left_shift", a, self.clip(b, 0, 31))
        )

    def bitwise_right_shift(self, a: Any, b: Any) -> Symbol:
        return self._record("bitwise_right_shift", a, self.clip(b, 0, 31))

    def pow(self, a: Any, b: Any) -> Symbol:
        """Small whole powers are products, which are exact and fast."""
        (a, exponent), result = self._promote("int", a, b), None
        if exponent.op == "constant" and float(exponent.args[0]) in (1, 2, 3, 4):
            for _ in range(int(float(exponent.args[0]))):
                result = a if result is None else result * a
            return self.lift(result)
        if a.kind == "float":
            return Symbol(self, "pow", "float", (a, exponent))
        # A higher power overflows, unless its base is 1 or less in size: then its parity counts.
        bits, power = self.where((exponent < 0) | (exponent > 31), 30 + (exponent & 1), exponent), a
        for bit in range(5):
            factor = self.where((bits & (1 << bit)) != 0, power, 1)
            result, power = factor if result is None else result * factor, power * power
        return self.where((exponent < 0) & (abs(a) != 1), 0, result)

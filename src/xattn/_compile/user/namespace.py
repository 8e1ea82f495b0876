"""The array-API namespace that a user's function sees, through which every operation goes."""

import builtins
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from xattn._compile.user import pytorch, tables
from xattn._compile.user.elementwise import ELEMENTWISE, KINDS, cast
from xattn._compile.user.host import Host, Kind
from xattn._compile.user.ranges import fits_int32, range_of_number
from xattn._compile.user.symbols import BEFOREHAND, CAPTURED, Symbol, Table, Traced, fixed
from xattn._core.array import Device, DType

Axis = int | Sequence[int] | None

_OTHER_REDUCTIONS = ("argmax", "argmin", "cumsum", "cumulative_sum", "std", "var")
_NARROW_INTEGERS = ("int8", "int16", "uint32", "uint64")
_MOST_FLOAT32 = 3.4028235e38


class Functions:
    """``name`` is "score_mod" or "mask_mod". For ``is_flex``, see `trace.AsInFlexAttention`.

    A method that gives `Any` gives a `Symbol` for symbols, and otherwise a `Table`.
    """

    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi

    def __init__(self, name: str, host: Host, is_flex: builtins.bool = False) -> None:
        self.name, self.host, self.is_flex = name, host, is_flex
        self.__name__ = __name__  # array_api_compat takes a namespace for a module
        # torch.compile takes `kv_idx == n` for False, without asking the symbol, if n varies.
        self.distrusts_bools = host.in_dynamo and not is_flex
        records_gradients = host.torch is not None and host.torch.is_grad_enabled()
        self.had_gradients = records_gradients and name == "score_mod"
        self._is_inside = False  # one of our own functions, whose numbers never change
        self._arrays: list[tuple[object, Traced]] = []

    def refuse(self, cause: str) -> NoReturn:
        raise TypeError(f"{self.name} {cause}")

    # Operands

    def lift(self, x: object) -> Traced:
        if isinstance(x, Traced):
            return x
        if type(x) in (int, float):
            return self.leaf("constant" if self._is_inside else "number", x)
        x = x.item() if isinstance(x, np.generic) else x
        if x is True or x is False:
            if self.distrusts_bools:
                self.refuse(
                    "meets a Python bool under torch.compile, where comparing with a number that "
                    "varies gives one by mistake. Pass that number by functools.partial, and write "
                    "a constant as xp.asarray(True)"
                )
            return self.leaf("constant", x)
        torch = self.host.torch
        if isinstance(x, (int, float)):  # of a subclass, such as an IntEnum
            return self.lift(int(x) if isinstance(x, int) else float(x))
        if torch is not None and isinstance(x, torch.SymInt):
            return self.leaf("number", x)
        if torch is not None and isinstance(x, torch.Tensor):
            return self.array(x)
        self.refuse(CAPTURED if hasattr(x, "shape") else f"computes with a {type(x).__name__}")

    def leaf(self, op: str, x: Any) -> Symbol:
        """A "constant" is part of the kernel, and a "number" is read at run time."""
        if x is True or x is False:
            return Symbol(self, "constant", "bool", value=int(x), range=(0, 1))
        if not isinstance(x, float):
            known = (x, x) if op == "constant" or self.host.is_static(x) else None
            return Symbol(self, op, "int", value=x, range=known)
        x = fixed(x) if self.host.in_dynamo else x
        if self.host.precision == "float32" and abs(x) > _MOST_FLOAT32:
            x = x * math.inf
        # Calls are told apart by ==, which tells neither -0.0 from 0.0 nor NaN from itself.
        is_plain = math.isfinite(x) and (x != 0 or math.copysign(1, x) > 0)
        op = op if is_plain else "constant"
        return Symbol(self, op, "float", value=x, range=range_of_number(x))

    def array(self, value: object) -> Traced:
        """One of the user's arrays, or a list. However often it is met, it is one table."""
        if isinstance(value, Traced):
            return value
        for known, traced in self._arrays:
            if known is value:
                return traced
        traced = tables.from_source(self, self.host.source(value, self.name), value)
        self._arrays.append((value, traced))
        return traced

    # Elementwise functions

    def apply(self, function: Callable[..., Any], *args: object) -> Any:
        """``function(self, *symbols)``, for each element of the operands that have axes."""
        operands, has_axes, has_int64 = [], False, False
        for given in args:
            x = given if isinstance(given, Traced) else self.lift(given)
            operands.append(x)
            if not isinstance(x, Symbol):
                has_axes = True
            elif x.is_int64:
                has_int64 = True
        if has_axes:
            return tables.elementwise(self, function, operands)
        if self._is_inside:
            return function(self, *operands)
        self._is_inside = True
        try:
            result = function(self, *operands)
        finally:
            self._is_inside = False
        if result.kind == "int":
            self._check_integer(result, has_int64 and function is not _to_int32)
        elif result.kind == "float" and self.had_gradients:
            pytorch.check_gradients_flow(self, function)
        return result

    def _check_integer(self, x: Symbol, is_int64: builtins.bool) -> None:
        x.is_int64 = x.is_int64 or is_int64
        if x.range is None or fits_int32(x.range):
            return
        if x.is_int64:
            raise ValueError(
                f"{self.name} computes int64 values that may reach from {int(x.range[0])} to "
                f"{int(x.range[1])}, and its integers are int32. Use floats, or cast to int32 to "
                "let them wrap"
            )
        x.range = None

    def call(self, name: str, *args: object) -> Any:
        return self.apply(ELEMENTWISE[name], *args)

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE:
            return partial(self.call, name)
        if name in tables.REDUCTIONS:
            return partial(self.reduce, name)
        if name in ("float32", "float64", "int32", "int64", "bool"):
            return name if self.host.torch is None else getattr(self.host.torch, name)
        if name.startswith("_"):
            raise AttributeError(name)
        what = "a reduction" if name in _OTHER_REDUCTIONS else "not an elementwise function"
        self.refuse(f"calls {name}, which is {what}. {BEFOREHAND}")

    def where(self, flag: object, a: object, b: object) -> Any:
        return self.apply(ELEMENTWISE["where"], flag, a, b)

    def clip(self, x: object, min: object = None, max: object = None) -> Any:
        x = self.lift(x) if min is None else self.call("maximum", x, min)
        return x if max is None else self.call("minimum", x, max)

    # Dtypes

    def dtype_of(self, kind: Kind) -> DType:
        integer = "int64" if self.is_flex else "int32"
        return getattr(self, {"float": self.host.precision, "int": integer, "bool": "bool"}[kind])

    def finfo(self, dtype: DType) -> "np.finfo[Any]":
        return np.finfo(self.host.precision)

    def iinfo(self, dtype: DType) -> "np.iinfo[np.int32]":
        return np.iinfo(np.int32)

    def astype(self, x: object, dtype: DType, copy: builtins.bool = True) -> Any:
        name = str(dtype)
        kinds = [kind for kind in KINDS if kind in name]
        if not kinds or any(narrow in name for narrow in _NARROW_INTEGERS):
            self.refuse(f"casts to {dtype}. Use bool, int32, int64 or the score's dtype")
        if kinds[0] != "int":
            return self.apply(partial(cast, kinds[0]), x)
        return self.apply(_to_int32 if "int32" in name else _to_int64, x)

    def asarray(self, x: object, dtype: DType = None, device: Device = None) -> Any:
        x = self.leaf("constant", x) if x is True or x is False else self.lift(x)
        return x if dtype is None else self.astype(x, dtype)

    def full_like(self, x: object, fill_value: object, dtype: DType = None) -> Any:
        x = self.lift(x)
        value = self.asarray(fill_value, x.dtype if dtype is None else dtype)
        return self.apply(lambda xp, like, value: value, x, value) if x.ndim else value

    def zeros_like(self, x: object, dtype: DType = None) -> Any:
        return self.full_like(x, self.leaf("constant", 0), dtype)

    def ones_like(self, x: object, dtype: DType = None) -> Any:
        return self.full_like(x, self.leaf("constant", 1), dtype)

    # Arrays with axes

    def index(self, x: object, index: object) -> Any:
        x = self.lift(x)
        if self.had_gradients and isinstance(x, Table) and self._is_learnt(x.given):
            pytorch.check_gradients_flow(self, tables.index)
        return tables.index(x, index)

    def _is_learnt(self, x: Any) -> bool:
        torch = self.host.torch
        return torch is not None and isinstance(x, torch.Tensor) and x.requires_grad

    def stack(self, arrays: Sequence[object], axis: int = 0) -> Any:
        return tables.stack(self, [self.lift(x) for x in arrays], axis)

    def reduce(
        self, name: str, x: object, axis: Axis = None, keepdims: builtins.bool = False
    ) -> Any:
        return tables.reduce(name, self.lift(x), axis, keepdims)

    def mean(self, x: object, axis: Axis = None, keepdims: builtins.bool = False) -> Any:
        x = self.lift(x)
        total = self.reduce("sum", x, axis, keepdims)
        return total / (math.prod(x.shape) // max(math.prod(total.shape), 1))

    def matmul(self, a: object, b: object) -> Any:
        a, b = self.lift(a), self.lift(b)
        if a.ndim != 1 or b.shape != a.shape:
            self.refuse(
                f"calls matmul on the shapes {a.shape} and {b.shape}, which is not an elementwise "
                f"function or the product of two vectors. {BEFOREHAND}"
            )
        return self.reduce("sum", a * b)

    # PyTorch's names

    def method(self, x: Traced, name: str) -> object:
        return pytorch.method(self, x, name)

    def call_torch(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        return pytorch.call(self, function, pytorch.name_of(function), args, kwargs)


def _to_int32(xp: Functions, x: Symbol) -> Symbol:
    return cast("int", xp, x)


def _to_int64(xp: Functions, x: Symbol) -> Symbol:
    whole = cast("int", xp, x)
    whole.is_int64 = True
    return whole

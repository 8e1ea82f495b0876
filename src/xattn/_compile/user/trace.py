"""Calls a user's function on symbols, and writes down its steps."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from xattn._compile.user.host import Host, Source
from xattn._compile.user.namespace import Functions
from xattn._compile.user.ranges import fits_int32
from xattn._compile.user.symbols import CAPTURED, USE_XP, Symbol, fixed
from xattn._compile.user.tables import element_of
from xattn._core.call import MAX_INDEX

_INDICES = ("b", "h", "q_idx", "kv_idx")

MOST_DEPTH = 150  # the code generators recurse over a chain of steps
_MOST_NUMBERS = 128  # each is an argument of a GPU's kernel; any more are compiled in


class AsInFlexAttention(NamedTuple):
    """A function whose integers are int64, and whose scores may be of any real dtype.

    Under ``torch.compile`` it must call the user's own through `dynamo.call_on_tensors`.
    """

    function: Callable[..., object]

    def __call__(self, *symbols: Symbol) -> object:
        return self.function(*symbols)


class Recording:
    """What the steps of a call's functions read at run time."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.sizes: list[int] = []  # `Spec.sizes`
        self.numbers: list[float] = []  # `Spec.numbers`
        self.arrays: dict[str, list[Source]] = {"floats": [], "ints": []}  # by field of `Call`
        self.inputs: list[str] = []

    def trace(self, name: str, function: Callable[..., object]) -> str:
        """``name`` is "score_mod" or "mask_mod"."""
        xp = Functions(name, self.host, isinstance(function, AsInFlexAttention))
        result = _result(xp, _run(xp, function))
        if result.depth > MOST_DEPTH:
            raise ValueError(
                f"{name} has a chain of {result.depth} steps, each on the result of the one "
                f"before, and the limit is {MOST_DEPTH}. Join long sums by halves, or look the "
                "result up in an array"
            )
        return self._text(result)

    def _text(self, result: Symbol) -> str:
        """Equal steps are one, and unused ones are left out."""
        steps: dict[str, int] = {}
        # No recursion, since under torch.compile each call takes dozens of Python's frames.
        pending = [result]
        while pending:
            symbol, words = pending[-1], ""
            for x in symbol.operands:
                if x.place < 0:
                    pending.append(x)
                    break
                words = f"{words} {x.place}"
            else:  # every operand has its place
                pending.pop()
                if symbol.op == "same":
                    symbol.place = symbol.operands[0].place
                    continue
                step = f"{symbol.op} {symbol.kind}{words}" if words else self._leaf(symbol)
                symbol.place = steps.setdefault(step, len(steps))
        return ";".join(steps)

    def _leaf(self, symbol: Symbol) -> str:
        op, kind, value = symbol.op, symbol.kind, symbol.value
        if op == "input":
            self.inputs.append(value)
            return f"input {kind} {value}"
        if op == "start":
            value = self._start(value, symbol.xp.name)
        elif op != "size" and kind == "int":
            self._check_integer(value, symbol.xp.name)
        is_full = len(self.sizes) + len(self.numbers) >= _MOST_NUMBERS
        if op == "constant" or (op == "number" and is_full):
            return f"constant {kind} {fixed(value) + 0 if kind == 'int' else value}"
        if kind == "float":
            self.numbers.append(value)
            return f"number float {len(self.numbers) - 1}"
        self.sizes.append(value)
        return f"size int {len(self.sizes) - 1}"

    def _check_integer(self, value: int, name: str) -> None:
        can_compare = type(value) is int  # as is one that varies under torch.compile
        if can_compare and not -MAX_INDEX - 1 <= value <= MAX_INDEX:
            raise ValueError(f"{name} uses the integer {value}, and its integers are int32")

    def _start(self, source: Source, name: str) -> int:
        """Where the array lies among those of its field, which it joins if it is new."""
        sources, start = self.arrays["floats" if source.kind == "float" else "ints"], 0
        for earlier in sources:
            if earlier is source:
                return start
            start += prod(earlier.array.shape)
        if start + prod(source.array.shape) > MAX_INDEX:
            raise ValueError(
                f"the arrays of {name} may hold {MAX_INDEX} numbers; one has shape {source.shape}"
            )
        if source.range is not None and not fits_int32(source.range):
            raise ValueError(
                f"an array of {name} holds integers from {source.range[0]} to {source.range[1]}, "
                "and a function's integers are int32. Subtract the least, or number the distinct "
                "values in order"
            )
        sources.append(source)
        return start


def _run(xp: Functions, function: Callable[..., object]) -> object:
    inputs = [Symbol(xp, "input", "int", value=x, range=xp.host.index_range(x)) for x in _INDICES]
    for index in inputs:
        index.is_int64 = xp.is_flex
    if xp.name == "score_mod":
        inputs.insert(0, Symbol(xp, "input", "float", value="score"))
    try:
        function = _with_tables(function, xp)
        if xp.host.in_dynamo and not xp.is_flex:
            from xattn._compile.user.dynamo import call_on_symbols

            return call_on_symbols(function, *inputs)
        return function(*inputs)
    except RecursionError:
        raise ValueError(
            f"{xp.name} nests its functions deeper than Python's recursion limit allows. Join "
            "many masks by one call of all_of or any_of"
        ) from None
    except (TypeError, IndexError) as error:
        message = str(error)  # torch.compile cannot leave a handler whose error a closure holds
        if not any(word in message for word in ("Symbol", "'Table'", Symbol.__module__)):
            raise
        # Another library has met a symbol, and its message would name only our class.
        raise TypeError(
            f"{xp.name} gives an argument to another library. {USE_XP}. Or it {CAPTURED}"
        ) from error


def _result(xp: Functions, returned: object) -> Symbol:
    is_score = xp.name == "score_mod"
    expected = "float" if is_score else "bool"
    if returned is None or isinstance(returned, (tuple, list)):
        xp.refuse(
            f"must return one {expected} for a query and a key; got {type(returned).__name__}"
        )
    result = xp.lift(returned)
    if any(size != 1 for size in result.sizes):
        xp.refuse(f"gives a whole array of shape {result.shape}. Give an index for each axis")
    if is_score and xp.is_flex:
        result = xp.astype(result, "float")
    if result.kind != expected:
        fix = "Use xp.astype" if is_score else "Compare, as in kv_idx <= q_idx"
        xp.refuse(f"must return {expected}s, and returns {result.kind}s. {fix}")
    return element_of(result, [xp.leaf("constant", 0)] * result.ndim)


def _with_tables(x: Any, xp: Functions) -> Any:
    """``x``, with a table for each array in its partials, tuples, lists and dicts."""
    if isinstance(x, partial):
        args, keywords = _with_tables((x.args, x.keywords), xp)
        return partial(_with_tables(x.func, xp), *args, **keywords)
    if type(x) in (tuple, list):
        return type(x)([_with_tables(part, xp) for part in x])
    if isinstance(x, dict):
        return {key: _with_tables(part, xp) for key, part in x.items()}
    if type(x) in (int, float):
        return fixed(x) if xp.host.in_dynamo else x
    if isinstance(x, (type, np.generic)):
        return x
    is_array = isinstance(x, np.ndarray) or (hasattr(x, "dtype") and hasattr(x, "shape"))
    return xp.array(x) if is_array else x

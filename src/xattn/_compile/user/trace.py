"""Calls a user's function on symbols, and writes down its steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xattn._compile.user.namespace import Functions
from xattn._compile.user.symbols import CAPTURED, USE_XP, Symbol, Table, fixed

_INDICES = ("b", "h", "q_idx", "kv_idx")

# Takes note of an array, and gives its kind, shape and place in `Spec.sizes`; None for all else.
AddArray = Callable[[Any], tuple[str, tuple[int, ...], int] | None]


def trace_function(function: Any, xp: Functions, add_array: AddArray) -> str:
    """``xp.name`` is "score_mod" or "mask_mod"."""
    name, is_score = xp.name, xp.name == "score_mod"
    inputs = [Symbol(xp, "input", "int", (index,)) for index in _INDICES]
    if is_score:
        inputs.insert(0, Symbol(xp, "input", "float", ("score",)))
    traced = _with_tables(function, xp, add_array)
    try:
        result = traced(*inputs)
    except (TypeError, IndexError) as error:
        if not any(word in str(error) for word in ("Symbol", "'Table'", Symbol.__module__)):
            raise
        # Another library has met a symbol, and its message would name only our class.
        raise TypeError(
            f"{name} gives an argument to another library. {USE_XP}. Or it {CAPTURED}"
        ) from error

    expected, fix = (
        ("float", "Use xp.astype") if is_score else ("bool", "Compare, as in kv_idx <= q_idx")
    )
    if result is None or isinstance(result, (tuple, list)):
        xp.refuse(f"must return one {expected} for a query and a key; got {type(result).__name__}")
    result = xp.lift(result)
    if result.kind != expected:
        xp.refuse(f"must return {expected}s, and returns {result.kind}s. {fix}")
    steps: dict[str, int] = {}
    _write(result, steps)
    return ";".join(steps)


def _with_tables(x: Any, xp: Functions, add_array: AddArray) -> Any:
    """``x``, with a table for each array in its partials, tuples, lists and dicts."""
    if isinstance(x, partial):
        args, keywords = _with_tables((x.args, x.keywords), xp, add_array)
        return partial(_with_tables(x.func, xp, add_array), *args, **keywords)
    if type(x) in (tuple, list):
        return type(x)([_with_tables(part, xp, add_array) for part in x])
    if isinstance(x, dict):
        return {key: _with_tables(part, xp, add_array) for key, part in x.items()}
    if type(x) in (int, float):
        return fixed(x)
    found = add_array(x)
    return x if found is None else Table(xp, *found)


def _write(symbol: Symbol, steps: dict[str, int]) -> int:
    """The number of the symbol's step. Equal steps are one, and unused ones are left out."""
    if symbol.number < 0:
        words = [x if isinstance(x, str) else str(_write(x, steps)) for x in symbol.args]
        step = " ".join([symbol.op, symbol.kind, *words])
        if step not in steps:
            steps[step] = len(steps)
        symbol.number = steps[step]
    return symbol.number

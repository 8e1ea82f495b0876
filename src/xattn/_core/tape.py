"""Reverse-mode differentiation of the elementwise steps between a product and its scores.

Softcap, bias, alibi and a user's score function all run on a `Tape`, so the backward pass needs
no derivative of its own for any of them.
"""

import operator
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

from xattn._core.array import Array, Namespace

# Every library takes Python numbers beside an operator, and not every one beside its function.
_OPERATORS: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_RUN = 64


def _share(xp: Namespace, g: Array, wins: Array, ties: Array) -> Array:
    return xp.where(ties, g * 0.5, xp.where(wins, g, 0.0))


# For each argument, its gradient from the result's gradient g, the result y and the arguments.
_RULES: dict[str, tuple[Callable[..., Array] | None, ...]] = {
    "add": (lambda xp, g, y, a, b: g, lambda xp, g, y, a, b: g),
    "subtract": (lambda xp, g, y, a, b: g, lambda xp, g, y, a, b: -g),
    "multiply": (lambda xp, g, y, a, b: g * b, lambda xp, g, y, a, b: g * a),
    "divide": (lambda xp, g, y, a, b: g / b, lambda xp, g, y, a, b: -g * (y / b)),
    "remainder": (
        lambda xp, g, y, a, b: g,
        lambda xp, g, y, a, b: -g * xp.floor((a - y) / b + 0.5),
    ),
    "negative": (lambda xp, g, y, a: -g,),
    "abs": (lambda xp, g, y, a: xp.where(a < 0.0, -g, xp.where(a > 0.0, g, 0.0)),),
    "where": (
        None,
        lambda xp, g, y, flag, a, b: xp.where(flag, g, 0.0),
        lambda xp, g, y, flag, a, b: xp.where(flag, 0.0, g),
    ),
    "maximum": (
        lambda xp, g, y, a, b: _share(xp, g, a > b, a == b),
        lambda xp, g, y, a, b: _share(xp, g, a < b, a == b),
    ),
    "minimum": (
        lambda xp, g, y, a, b: _share(xp, g, a < b, a == b),
        lambda xp, g, y, a, b: _share(xp, g, a > b, a == b),
    ),
    "sqrt": (lambda xp, g, y, a: g * 0.5 / y,),
    "exp": (lambda xp, g, y, a: g * y,),
    "expm1": (lambda xp, g, y, a: g * (y + 1.0),),
    "log": (lambda xp, g, y, a: g / a,),
    "log1p": (lambda xp, g, y, a: g / (a + 1.0),),
    "sin": (lambda xp, g, y, a: g * xp.cos(a),),
    "cos": (lambda xp, g, y, a: -g * xp.sin(a),),
    "tan": (lambda xp, g, y, a: g * (1.0 + y * y),),
    "asin": (lambda xp, g, y, a: g / xp.sqrt(1.0 - a * a),),
    "acos": (lambda xp, g, y, a: -g / xp.sqrt(1.0 - a * a),),
    "atan": (lambda xp, g, y, a: g / (1.0 + a * a),),
    "sinh": (lambda xp, g, y, a: g * xp.cosh(a),),
    "cosh": (lambda xp, g, y, a: g * xp.sinh(a),),
    "tanh": (lambda xp, g, y, a: g * (1.0 - y * y),),
    "asinh": (lambda xp, g, y, a: g / xp.sqrt(a * a + 1.0),),
    "acosh": (lambda xp, g, y, a: g / xp.sqrt(a * a - 1.0),),
    "atanh": (lambda xp, g, y, a: g / (1.0 - a * a),),
    "atan2": (
        lambda xp, g, y, a, b: g * b / (a * a + b * b),
        lambda xp, g, y, a, b: -g * a / (a * a + b * b),
    ),
    "hypot": (lambda xp, g, y, a, b: g * a / y, lambda xp, g, y, a, b: g * b / y),
    "logaddexp": (
        lambda xp, g, y, a, b: g * xp.exp(a - y),
        lambda xp, g, y, a, b: g * xp.exp(b - y),
    ),
    "pow": (
        lambda xp, g, y, a, b: xp.where(b == 0.0, 0.0, g * b * xp.pow(a, b - 1.0)),
        lambda xp, g, y, a, b: xp.where(a == 0.0, 0.0, g * y * xp.log(a)),
    ),
}


class Tape:
    """Runs elementwise functions, and keeps the steps that depend on a ``wanted`` input."""

    def __init__(self, xp: Namespace, wanted: Collection[str] = ()) -> None:
        self.xp, self.wanted = xp, wanted
        self.inputs: list[tuple[str, Array, Array | None]] = []
        self.steps: list[tuple[str, Array, tuple[Array, ...]]] = []
        self.moving: set[int] = set()  # the ids of those inputs and of those steps' results

    def watch(self, name: str, x: Array, index: Array | None = None) -> Array:
        """``x`` is a tile of the input ``name``, or the numbers at ``index`` of it."""
        if name in self.wanted:
            self.inputs.append((name, x, index))
            self.moving.add(id(x))
        return x

    def apply(self, op: str, *args: Any) -> Array:
        y = (_OPERATORS.get(op) or getattr(self.xp, op))(*args)
        if self.moving and op in _RULES and any(id(x) in self.moving for x in args):
            self.steps.append((op, y, args))
            self.moving.add(id(y))
        return y

    def pull_back(self, y: Array, g: Array) -> list[tuple[str, Array, Array | None]]:
        """``(name, gradient, index)`` for each input that ``y`` depends on, shaped like ``g``."""
        terms = {id(y): [g]}  # of each value's gradient, one for each step that reads it
        for op, result, args in reversed(self.steps):
            if id(result) not in terms:
                continue
            g = _total(terms.pop(id(result)))
            for rule, x in zip(_RULES[op], args, strict=True):
                if rule is not None and id(x) in self.moving:
                    terms.setdefault(id(x), []).append(rule(self.xp, g, result, *args))
        return [(name, _total(terms[id(x)]), at) for name, x, at in self.inputs if id(x) in terms]


def _total(terms: list[Array]) -> Array:
    """Many terms are summed in runs, since the code generators recurse over a chain of sums."""
    sums = [reduce(operator.add, terms[n : n + _RUN]) for n in range(0, len(terms), _RUN)]
    return sums[0] if len(sums) == 1 else _total(sums)

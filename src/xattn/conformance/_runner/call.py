"""One call of the function under test, as data, and the ways in which it can go wrong."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from xattn.conformance._report import Example, Keyword
from xattn.conformance._runner.options import Options
from xattn.conformance._runner.storage import Dense

Inputs: TypeAlias = tuple[np.ndarray, ...]  # q, k and v, `(B, H, n, D)` in float64
Outputs: TypeAlias = dict[str, np.ndarray]  # "out" and "lse", or a gradient by its input's name


@dataclass(frozen=True, eq=False)
class Backward:
    """The backward pass of a call, and what training code may do around it."""

    d_out: np.ndarray
    d_lse: np.ndarray
    between: Call | None = None  # A forward pass that runs between this call's two passes
    twice: bool = False  # Whether the gradients are those of a second backward pass
    only: str | None = None  # The one input that asks for a gradient


@dataclass(frozen=True, eq=False)
class Call:
    """All that the function is given. The same call can be made again, or shown to the user."""

    storage: Dense
    inputs: Inputs
    options: Options | None = None
    backward: Backward | None = None
    after: Call | None = None  # A call that runs first, in arrays that this one then overwrites

    def __str__(self) -> str:
        shape = self.storage.shape
        paging = [f"pages of {shape.paging.size}", shape.paging.placement] if shape.paging else []
        extras = ", ".join(filter(None, [shape.view, *shape.sequences, *paging, *shape.features]))
        which = "backward" if self.backward else "forward"
        return f"a {which} call at {shape}" + (f" ({extras})" if extras else "")

    def arguments(self) -> dict[str, np.ndarray]:
        """The positional arguments by name, and d_out for a backward pass."""
        found = self.storage.arguments(*self.inputs)
        if self.backward:
            found["d_out"] = self.storage.store_rows(self.backward.d_out)
        return found

    def keywords(self) -> dict[str, Keyword]:
        return self.options.in_layout(self.storage.layout) if self.options else {}

    def example(self, seed: int, recipe: str, changed: Call | None = None) -> Example:
        def copies(call: Call) -> dict[str, np.ndarray]:
            return {name: np.ascontiguousarray(x) for name, x in call.arguments().items()}

        other = copies(changed) if changed else None
        return Example(seed, recipe, copies(self), other, self.keywords())


@dataclass(eq=False)
class Failure(Exception):
    """A verdict on the function. `call` shows it, or if two outputs differ, it and `changed` do."""

    cause: str
    message: str
    recipe: str = ""
    call: Call | None = None
    changed: Call | None = None
    picture: str | None = None
    form: str | None = None


class Refusal(Exception):
    """A call gave no result. Whether that is a failure depends on what was declared."""

    def __init__(self, message: str, call: Call) -> None:
        super().__init__(message)
        self.call = call


class CallError(Refusal):
    """The function raised."""


class OutputError(Refusal, ValueError):
    """The function returned something other than an array of the output's shape."""


class NoRoom(Refusal):
    """The machine has too little memory for the arguments."""

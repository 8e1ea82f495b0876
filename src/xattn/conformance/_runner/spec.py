"""What a function is declared to compute, and the shapes that it is probed with."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

# The axes that each layout has, in its order: batch, heads, sequence and head dimension.
LAYOUTS = ("bhsd", "bshd", "bsd", "sd")
ALIGNMENTS = ("bottom-right", "top-left")
GROUPINGS = ("grouped", "cycled")
FEATURES = ("mask", "kv_lengths", "segment_ids", "bias", "alibi", "sinks", "dropout", "lse")
REQUIREMENTS = ("gradients", "grouped", "decode", "chunks", "dv")


@dataclass(frozen=True)
class Shape:
    """One call: its sizes, the kind of view that its arrays are, and the features it passes."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    view: str | None = None
    features: tuple[str, ...] = ()
    broadcast: tuple[int, ...] = ()  # The axes of a mask or bias that have size 1

    @property
    def q(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.head_dim

    @property
    def k(self) -> tuple[int, ...]:
        return self.batch, self.kv_heads, self.keys, self.head_dim

    @property
    def v(self) -> tuple[int, ...]:
        return self.batch, self.kv_heads, self.keys, self.value_dim

    @property
    def out(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.value_dim

    @property
    def scores(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.keys

    def __str__(self) -> str:
        heads = str(self.heads) + (f" over {self.kv_heads}" if self.kv_heads != self.heads else "")
        square = self.queries == self.keys
        length = f"length {self.keys}" if square else f"L {self.queries}, S {self.keys}"
        dv = f", Dv {self.value_dim}" if self.value_dim != self.head_dim else ""
        return f"batch {self.batch}, heads {heads}, {length}, D {self.head_dim}{dv}"


@dataclass(frozen=True)
class Spec:
    """The keywords of `check` that describe the function. `check` documents them."""

    layout: str = "bhsd"
    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    softcap: float | None = None
    alignment: str | None = None
    grouping: str = "grouped"
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    max_length: int | None = None
    length_multiple: int = 1
    gradients: bool = True
    features: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, allowed in (
            ("layout", LAYOUTS),
            ("alignment", (None, *ALIGNMENTS)),
            ("grouping", GROUPINGS),
            ("causal", (True, False)),
            ("gradients", (True, False)),
        ):
            if getattr(self, name) not in allowed:
                choices = ", ".join(map(repr, allowed))
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        for name in ("scale", "softcap"):
            value = getattr(self, name)
            if value is None:
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, Real)
                or not 0 < float(value) < math.inf
            ):
                raise ValueError(
                    f"{name} must be a positive, finite number or None, got {value!r}"
                    + ("; unscaled is scale=1.0" if name == "scale" else "")
                )
            object.__setattr__(self, name, float(value))
        for name, least in (("heads", 1), ("kv_heads", 1), ("head_dim", 2), ("max_length", 2)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least)
        require_integer("length_multiple", self.length_multiple, 1)
        self._check_window()
        if self.kv_heads and (self.heads is None or self.heads % self.kv_heads):
            raise ValueError(
                f"kv_heads={self.kv_heads} needs heads to be a multiple of it, got {self.heads}"
            )
        if "h" not in self.layout and self.heads not in (None, 1):
            raise ValueError(f"layout {self.layout!r} has one head, got heads={self.heads}")
        if self.max_length and self.max_length < self.length_multiple:
            raise ValueError(
                f"max_length must be at least length_multiple={self.length_multiple}, "
                f"got {self.max_length}"
            )

    def _check_window(self) -> None:
        if self.window is None:
            return
        if not isinstance(self.window, tuple | list) or len(self.window) != 2:
            raise ValueError(
                f"window must be a pair (left, right), got {self.window!r}; "
                "the last 128 tokens are (127, 0)"
            )
        for side in self.window:
            if side is not None:
                require_integer("each side of window", side, 0)
        sides = tuple(None if side is None else int(side) for side in self.window)
        object.__setattr__(self, "window", sides)

    @property
    def band(self) -> tuple[int | None, int | None]:
        """How far back and ahead a query sees, None being all the way."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    def scale_for(self, head_dim: int) -> float:
        return self.scale or 1 / math.sqrt(head_dim)

    def key_heads(self, shape: Shape, grouping: str | None = None) -> np.ndarray:
        """The key head that each query head reads."""
        heads = np.arange(shape.heads)
        if (grouping or self.grouping) == "cycled":
            return heads % shape.kv_heads
        return heads // (shape.heads // shape.kv_heads)

    def shape(
        self, batch: int, heads: int, length: int, head_dim: int, *, queries: int | None = None
    ) -> Shape:
        """The nearest shape that the function's fixed sizes allow."""
        heads = self.heads or (heads if "h" in self.layout else 1)
        batch = 1 if "b" not in self.layout else batch + (batch == heads > 1)
        head_dim = self.head_dim or head_dim
        keys = self.nearest_length(length)
        queries = keys if queries is None else self.nearest_length(queries)
        return Shape(batch, heads, self.kv_heads or heads, queries, keys, head_dim, head_dim)

    def nearest_length(self, length: int) -> int:
        step = self.length_multiple
        count = -(-length // step)
        return step * min(count, self.max_length // step if self.max_length else count)


def chosen_names(keyword: str, given: Any, known: Sequence[str]) -> tuple[str, ...]:
    """One name or several, in the order of `known`."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise ValueError(f"{keyword} does not take {name!r}: {fix}")
    return tuple(name for name in known if name in names)


def require_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


@dataclass(frozen=True)
class Mask:
    """Query `i` sees the keys from `first[i]` up to, and not including, `stop[i]`."""

    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def band(cls, shape: Shape, left: int | None, right: int | None, offset: int = 0) -> Mask:
        position = np.arange(shape.queries) + offset
        everything = shape.queries + shape.keys
        first = position - (everything if left is None else left)
        stop = position + (everything if right is None else right) + 1
        return cls(np.clip(first, 0, shape.keys), np.clip(stop, 0, shape.keys))

    @property
    def count(self) -> np.ndarray:
        return np.maximum(self.stop - self.first, 0)

    @property
    def live(self) -> np.ndarray:
        """The queries that see a key. What the others give is a convention, not a fault."""
        return self.count > 0

    def at(self, keys: np.ndarray) -> np.ndarray:
        """Booleans `(L, len(keys))`."""
        return (self.first[:, None] <= keys) & (keys < self.stop[:, None])

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values`, `(S, ...)`, over each query's keys: `(L, ...)`."""
        running = np.concatenate([np.zeros_like(values[:1]), np.cumsum(values, axis=0)])
        return np.asarray(running[np.maximum(self.stop, self.first)] - running[self.first])

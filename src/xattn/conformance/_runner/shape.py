"""The sizes and arrangement of one call, and the keys that a band leaves each query."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

SHORT = 12  # The length of the base call
LONG = 1091  # A prime past the usual tile sizes, so that the last tile is ragged.


def tile_edge(length: int) -> int:
    """The largest power of two below `length`."""
    return 1 << max((length - 1).bit_length() - 1, 0)


@dataclass(frozen=True)
class Paging:
    """The pages of a call, and what lies in the slots and table entries that it does not use."""

    size: int
    placement: str | None = None
    spare_slot: float = 0.0
    spare_entry: int | None = None  # None is a page that no sequence has
    frees_window: bool = False  # Whether what lies behind every query's window is spare too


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
    sequences: tuple[str, ...] = ()
    paging: Paging | None = None
    mirrored: bool = False  # Arrays of the same sizes, with the sequences and pages elsewhere

    @property
    def is_plain(self) -> bool:
        """Whether `causal` and `window` alone decide what each query sees."""
        return not (self.features or self.sequences)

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

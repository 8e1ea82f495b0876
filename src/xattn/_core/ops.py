"""What the core asks of a backend, beyond the array API: slices, loops and in-place arithmetic.

The defaults here are pure functions over a single tile, which is the "dense" implementation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xattn._call import Array, Call, Shape

State = TypeVar("State")


class Span(NamedTuple):
    """A stretch of one axis. ``start`` may be traced; ``size`` never is.

    Where all tiles must have one size, the last is moved back to fit, and so repeats the end of
    the one before. ``fresh`` is then the first index that is not a repeat.
    """

    start: Any
    size: int
    fresh: Any = None


Box: TypeAlias = tuple[Span | None, ...]  # the trailing axes of an array; None is a whole axis


class Block(NamedTuple):
    """The queries that are worked on together: some items and heads, and a span of rows."""

    heads: Box  # over (*batch, Hkv, G)
    rows: Span
    plan: Any = None  # the key tiles to visit, in whatever form `Ops.fold_keys` reads

    def at_rows(self) -> Box:
        return (*self.heads, self.rows, None)

    def at_keys(self, keys: Span) -> Box:
        return (*self.heads, keys, None)

    def at_pairs(self, keys: Span) -> Box:
        return (*self.heads, self.rows, keys)


class Ops:
    differentiable = True  # the framework may differentiate straight through these operations
    masks: dict[tuple, Array] | None = None  # where masks that depend on position alone are kept

    def __init__(self, xp: Any, dtype: Any, device: Any) -> None:
        self.xp = xp
        self.dtype = dtype  # of scores and sums: float32 or float64
        self.device = device

    # Loops

    def map_rows(
        self, call: Call, body: Callable[[Block], tuple[Array, ...]], widths: Shape
    ) -> tuple[Array, ...]:
        """Assemble arrays of shape ``(..., L, width)`` from what ``body`` gives for each block."""
        return body(whole(call))

    def fold_rows(
        self, call: Call, body: Callable[[dict[str, Array], Block], dict[str, Array]], sums: Any
    ) -> dict[str, Array]:
        """Pass the arrays in ``sums`` through ``body``, which adds to them, for each block."""
        return body(sums, whole(call))

    def fold_keys(
        self,
        block: Block,
        step: Callable[[Any, Span, bool], State],
        state: State | None,
        nothing: Callable[[], State] | None = None,
    ) -> State:
        """Run ``step(state, keys, is_edge)`` over the key tiles that some query of ``block`` sees.

        A ``state`` of None stands for ``nothing()``, which is made only where it is needed.
        """
        for keys, edge in block.plan:
            state = step(state, keys, edge)
        if state is None:
            assert nothing is not None
            return nothing()
        return state

    def where_needed(self, flags: Array, make: Callable[[], Array], otherwise: float) -> Array:
        """``where(flags, make(), otherwise)``, which may skip ``make`` if no flag is set."""
        if not self.maybe_any(flags):
            return self.full(flags.shape, otherwise)
        return self.xp.where(flags, make(), otherwise)

    # Slices. An axis of size 1 is broadcast, so it is never sliced.

    def take(self, x: Array, box: Box) -> Array:
        return x

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        """``x`` with ``update`` added to the box. It may overwrite ``x``."""
        return x + self.sum_like(update, x)

    def sum_like(self, x: Array, like: Array) -> Array:
        """Sum over the axes along which ``like`` is broadcast."""
        axes = tuple(a for a in range(x.ndim) if like.shape[a] == 1 and x.shape[a] != 1)
        return self.xp.sum(x, axis=axes, keepdims=True) if axes else x

    def load(self, x: Array, box: Box) -> Array:
        """A slice in the working precision."""
        x = self.take(x, box)
        return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)

    def full(self, shape: Shape, value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.dtype, device=self.device)

    def indices(self, span: Span, shift: int = 0) -> Array:
        start = span.start + shift
        return self.xp.arange(start, start + span.size, dtype=self.xp.int32, device=self.device)

    # Arithmetic on tiles. Each of these may overwrite its first argument.

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def subtract(self, x: Array, y: Array) -> Array:
        return x - y

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y

    def divide(self, x: Array, y: Array) -> Array:
        return x / y

    def exp(self, x: Array) -> Array:
        return self.xp.exp(x)

    def tanh(self, x: Array) -> Array:
        return self.xp.tanh(x)

    def fill(self, x: Array, where: Array, value: float) -> Array:
        return self.xp.where(where, value, x)

    # Arithmetic that leaves its arguments alone

    def matmul(self, x: Array, y: Array) -> Array:
        """At full precision, whatever the framework's default is."""
        return x @ y

    def row_peak(self, x: Array) -> Array:
        """Each row's maximum as a constant, raised to a finite number so that ``x - peak`` is."""
        peak = self.xp.max(self.stop_gradient(x), axis=-1, keepdims=True)
        return self.xp.clip(peak, min=float(self.xp.finfo(self.dtype).min))

    def row_sum(self, x: Array) -> Array:
        return self.xp.sum(x, axis=-1, keepdims=True)

    def stop_gradient(self, x: Array) -> Array:
        return x

    def maybe_any(self, flags: Array) -> bool:
        """False only if it is cheap to see that no flag is set."""
        return True

    def scrub(self, x: Array) -> tuple[Array, Array]:
        """Zero what is not finite. Also give a column that is NaN in those rows and 0 in the rest.

        The column is None where it is cheap to see that every number is finite.
        """
        xp = self.xp
        finite = xp.isfinite(x)
        sound = xp.all(finite, axis=-1, keepdims=True)
        return xp.where(finite, x, 0.0), xp.where(sound, self.full((), 0.0), xp.nan)


def whole(call: Call) -> Block:
    """Every query against every key."""
    count = call.k.shape[-2]
    plan = [(Span(0, count), call.hides_keys())] if count else []
    return Block((), Span(0, call.q.shape[-2]), plan)

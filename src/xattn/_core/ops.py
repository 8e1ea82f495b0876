"""What the core asks of a framework or a compiler, beyond the array API: loops, slices, products.

The defaults here treat the whole call as one tile, which is the "dense" kernel.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xattn._core.call import Array, Call, Gradients, Result, Shape

State = TypeVar("State")


class Span(NamedTuple):
    """A stretch of one axis. ``start`` may be traced; ``size`` never is.

    Where all tiles must have one size, the last is moved back to fit, and so repeats the end of
    the one before. ``fresh`` is then the first index that is not a repeat.
    """

    start: Any
    size: Any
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

    def __init__(self, xp: Any, dtype: Any, device: Any) -> None:
        self.xp = xp
        self.dtype = dtype  # the working precision, of scores and sums: float32 or float64
        self.operand_dtype = dtype  # of the factors of a product: 16 bits where that is faster
        self.device = device

    # Loops

    def map_rows(self, call: Call, body: Callable[[Block], Result]) -> Result:
        """Assemble the result from what ``body`` gives for each block."""
        return body(whole(call))

    def fold_rows(
        self, call: Call, body: Callable[[Gradients, Block], Gradients], wanted: Collection[str]
    ) -> Gradients:
        """Pass gradients that start at zero through ``body``, which adds a block's share."""
        return body(self.zero_gradients(call, wanted), whole(call))

    def fold_keys(
        self,
        block: Block,
        step: Callable[[State, Span, bool], State],
        state: State,
        merge: Callable[[State, State], State] | None = None,
    ) -> State:
        """Run ``step(state, keys, is_edge)`` over the key tiles that some query of ``block`` sees.

        An edge tile has hidden pairs. With ``merge``, a kernel may fold stretches of keys apart,
        each from the first ``state``, and join them.
        """
        for keys, edge in block.plan:
            state = step(state, keys, edge)
        return state

    # Slices. An axis of size 1 is broadcast, so it is never sliced.

    def take(self, x: Array, box: Box) -> Array:
        return x

    def load(self, x: Array, box: Box) -> Array:
        """A slice in the working precision."""
        return self.cast(self.take(x, box), self.dtype)

    def operand(self, x: Array, box: Box) -> Array:
        """A slice of q, k, v or the output's gradient, as `matmul` takes it."""
        return self.cast(self.take(x, box), self.operand_dtype)

    def add_at(self, x: Array, box: Box, update: Array) -> Array:
        """``x`` with ``update`` added to the box. It may overwrite ``x``."""
        return x + self.sum_like(update, x)

    # Arithmetic

    def matmul(self, x: Array, y: Array) -> Array:
        """Factors in `operand_dtype`, summed in the working precision. Never TF32."""
        return x @ y

    def stop_gradient(self, x: Array) -> Array:
        return x

    def sum_like(self, x: Array, like: Array) -> Array:
        """Sum over the axes along which ``like`` is broadcast."""
        axes = tuple(a for a in range(x.ndim) if like.shape[a] == 1 and x.shape[a] != 1)
        return self.xp.sum(x, axis=axes, keepdims=True) if axes else x

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    # New arrays

    def full(self, shape: Shape, value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.dtype, device=self.device)

    def zero_gradients(self, call: Call, wanted: Collection[str]) -> Gradients:
        return {name: self.full(getattr(call, name).shape, 0.0) for name in wanted}

    def indices(self, span: Span, shift: int = 0) -> Array:
        start = span.start + shift
        return self.xp.arange(start, start + span.size, dtype=self.xp.int32, device=self.device)


def whole(call: Call) -> Block:
    """Every query against every key."""
    count = call.k.shape[-2]
    plan = [(Span(0, count), call.hides_keys())] if count else []
    return Block((), Span(0, call.q.shape[-2]), plan)

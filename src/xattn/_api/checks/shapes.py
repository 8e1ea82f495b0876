"""Checks of the shapes of q, k and v."""

from collections.abc import Hashable
from typing import NamedTuple

from xattn._compile.user.host import Limit
from xattn._core.call import Array, Growing, Shape

_AXES = {"bhsd": "(..., heads, length, D)", "bshd": "(..., length, heads, D)"}


class Sizes(NamedTuple):
    batch: Shape
    kv_heads: int
    groups: int  # query heads for each key head
    queries: int
    keys: int
    layout: str
    headless: bool  # q, k and v were all two-dimensional
    broadcasts_q: bool  # along a batch axis
    limits: tuple[Limit, ...] = ()  # of the arrays of `xattn.mods`
    # Equal for calls whose settings and arrays let them share a `Replay`. None if none is kept
    kind: Hashable | None = None
    growing: Growing = ()  # as `arrange` will give them. Empty if they stay the same within a kind

    def scores(self) -> Shape:
        """``(..., Hq, L, S)``"""
        return (*self.batch, self.kv_heads * self.groups, self.queries, self.keys)


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(m != n and m != 1 and n != 1 for m, n in zip(a, b, strict=True)):
        return None
    return tuple(n if m == 1 else m for m, n in zip(a, b, strict=True))


def fits(shape: Shape, target: Shape) -> bool:
    """Whether ``shape`` broadcasts to ``target``."""
    return broadcast_shapes(tuple(shape), target) == target


def _split(shape: Shape, layout: str) -> tuple[Shape, int, int]:
    """``(batch, heads, length)``"""
    if len(shape) == 2:
        return (), 1, shape[0]
    if layout == "bhsd":
        return shape[:-3], shape[-3], shape[-2]
    return shape[:-3], shape[-2], shape[-3]


def _measure(q: Shape, k: Shape, v: Shape, layout: str) -> Sizes | str:
    """The sizes, or what is wrong."""
    q_batch, heads, queries = _split(q, layout)
    k_batch, kv_heads, keys = _split(k, layout)
    v_batch, v_heads, values = _split(v, layout)
    if q[-1] != k[-1]:
        return f"q and k must have the same head size D; got {q[-1]} and {k[-1]}"
    if keys != values:
        return f"k and v must have the same length; got {keys} and {values}"
    if kv_heads != v_heads:
        return f"k and v must have the same number of heads; got {kv_heads} and {v_heads}"
    if (heads % kv_heads if kv_heads else heads) != 0:
        return f"the {heads} query heads must be a multiple of the {kv_heads} key heads"
    batch = broadcast_shapes(q_batch, k_batch)
    batch = None if batch is None else broadcast_shapes(batch, v_batch)
    if batch is None:
        return f"the batch shapes must broadcast together; got {q_batch}, {k_batch} and {v_batch}"
    headless = len(q) == len(k) == len(v) == 2
    groups = heads // kv_heads if kv_heads else 1
    return Sizes(batch, kv_heads, groups, queries, keys, layout, headless, q_batch != batch)


def check_shapes(arrays: dict[str, Array], layout: str) -> Sizes:
    """``arrays`` holds q, k and, unless only the weights are wanted, v."""
    shapes = [tuple(x.shape) for x in arrays.values()]
    q, k, v = shapes[0], shapes[1], shapes[-1]
    hint = ""
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        problem = "each input must have at least the two axes (length, D)"
    else:
        found = _measure(q, k, v, layout)
        if not isinstance(found, str):
            return found
        problem, other = found, "bshd" if layout == "bhsd" else "bhsd"
        if not isinstance(_measure(q, k, v, other), str):
            hint = f'. These shapes would fit layout="{other}"'
    given = ", ".join(f"{name} {shape}" for name, shape in zip(arrays, shapes, strict=True))
    raise ValueError(f"{problem}. The shapes are {given}, read as {_AXES[layout]}{hint}")

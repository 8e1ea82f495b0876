"""An array-API namespace whose arrays record what is done to them, as `ir` nodes."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xattn._compile.derived import DERIVED
from xattn._compile.ir import Graph, Node

# The elementwise functions that a code generator must have, named as in the array API or in C.
PRIMITIVES = (
    "abs", "add", "astype", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "cos", "divide", "equal", "exp", "floor", "floor_divide",
    "fmod", "isfinite", "less", "less_equal", "log", "maximum", "minimum", "multiply", "negative",
    "not_equal", "sin", "sqrt", "subtract", "tanh", "where",
)  # fmt: skip
_GIVE_BOOL = ("less", "less_equal", "equal", "not_equal", "isfinite")


def _operator(op: str, *, swapped: bool = False) -> Callable[["Tile", Any], "Tile"]:
    return lambda x, y: x.xp.apply(op, *((y, x) if swapped else (x, y)))


class Tile:
    """A node, seen with its axes in some order. ``shape`` holds axis names, and 1s."""

    def __init__(self, xp: "Namespace", node: Node, shape: tuple[Any, ...]) -> None:
        self.xp, self.node, self.dtype = xp, node, node.dtype
        self.shape, self.ndim = (1,) * (3 - len(shape)) + tuple(shape), 3

    @property
    def mT(self) -> "Tile":
        return Tile(self.xp, self.node, (self.shape[2], self.shape[1]))

    def __getitem__(self, index: tuple[Any, Any]) -> "Tile":
        """``[None, :]`` and ``[:, None]``, of a vector, which is held as a row."""
        return self if index[0] is None else self.mT

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot steer an if: use where")

    def __neg__(self) -> "Tile":
        return self.xp.apply("negative", self)

    def __invert__(self) -> "Tile":
        return self.xp.apply("bitwise_invert", self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rshift__ = _operator("divide"), _operator("bitwise_right_shift")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __rtruediv__ = _operator("bitwise_xor"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]


def _common_shape(tiles: Sequence[Tile]) -> tuple[Any, ...]:
    shape = []
    for sizes in zip(*(x.shape for x in tiles), strict=True):
        (axis,) = set(sizes) - {1} or {1}
        shape.append(axis)
    return tuple(shape)


class Namespace:
    inf, nan, int32, float16, bool = math.inf, math.nan, "int32", "float16", "bool"
    finfo = staticmethod(np.finfo)

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def make(self, op: str, dtype: str, shape: Any, *args: Tile, detail: Any = None) -> Tile:
        axes = [axis for axis in shape if axis != 1]
        node = self.graph.node(op, dtype, axes, *(x.node for x in args), detail=detail)
        return Tile(self, node, shape)

    def full(self, shape: Any, value: Any, dtype: str, device: None = None) -> Tile:
        number = float(value) if "float" in dtype else int(value)
        return self.make("constant", dtype, shape, detail=number)

    def apply(self, op: str, *operands: Any) -> Tile:
        """An elementwise function. Python numbers take the dtype of the arrays beside them."""
        flags, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
        dtypes = {x.dtype for x in values if isinstance(x, Tile)}
        if not dtypes:
            dtypes = {self.graph.dtype if any(isinstance(x, float) for x in values) else "int32"}
        (dtype,) = dtypes
        args = [*flags, *(x if isinstance(x, Tile) else self.full((), x, dtype) for x in values)]
        return self.make(op, "bool" if op in _GIVE_BOOL else dtype, _common_shape(args), *args)

    def matmul(self, x: Tile, y: Tile) -> Tile:
        (_, rows, inner), (_, same, columns) = x.shape, y.shape
        assert inner == same != 1
        return self.make("matmul", self.graph.dtype, (rows, columns), x, y, detail=inner)

    def astype(self, x: Tile, dtype: str) -> Tile:
        return x if x.dtype == dtype else self.make("astype", dtype, x.shape, x)

    def broadcast_to(self, x: Tile, shape: tuple[Any, ...]) -> Tile:
        assert x.dtype in ("bool", "int32")
        return x if x.shape == shape else x | self.full(shape, 0, x.dtype)

    def broadcast_arrays(self, *tiles: Tile) -> list[Tile]:
        return [self.broadcast_to(x, _common_shape(tiles)) for x in tiles]

    def _reduce(self, op: str, x: Tile, axis: int, keepdims: builtins.bool) -> Tile:
        assert axis in (-1, -2) and keepdims
        if axis == -2:
            return self._reduce(op, x.mT, -1, keepdims).mT
        return self.make(op, x.dtype, (x.shape[1], 1), x, detail=x.shape[2])

    def sum(self, x: Tile, *, axis: int, keepdims: builtins.bool) -> Tile:
        return self._reduce("sum", x, axis, keepdims)

    def max(self, x: Tile, *, axis: int, keepdims: builtins.bool) -> Tile:
        return self._reduce("max", x, axis, keepdims)

    def all(self, x: Tile, *, axis: int, keepdims: builtins.bool) -> Tile:
        return self._reduce("all", x, axis, keepdims)

    def __getattr__(self, op: str) -> Callable[..., Tile]:
        if op in DERIVED:
            return lambda *operands: DERIVED[op](self, *operands)
        if op not in PRIMITIVES:
            raise AttributeError(f"the compiler has no function {op}")
        return lambda *operands: self.apply(op, *operands)

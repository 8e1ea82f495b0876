"""Writes the IR's values as lines of Triton: elementwise steps, products and reductions."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from xattn._compile.ir import KEYS, ROWS, Node, Ref, Write
from xattn._compile.triton import elementwise
from xattn._compile.triton.elementwise import LOG2_E, constant, convert
from xattn._compile.triton.function import Function, Place


@cache
def changes(node: Node, axis: str) -> bool:
    """Whether a value differs from step to step of a loop along ``axis``."""
    is_moving = node.op in ("state", "probe") or axis in node.axes
    return is_moving or any(changes(x, axis) for x in node.args)


def _has(key: Any, axis: str) -> bool:
    """Whether an entry of `Source.known` is of a value with this axis."""
    node = key[1] if isinstance(key, tuple) else key
    return isinstance(node, Node) and axis in node.axes


class Source(Function):
    def value(self, node: Node) -> str:
        if node not in self.known:
            self.known[node] = self.let(self._expression(node), node.op)
        return self.known[node]

    def spread(self, node: Node, axes: Iterable[str | None]) -> str:
        x = self.value(node)
        return self.along(x, node.axes[0], axes) if len(node.axes) == 1 else x

    def _expression(self, node: Node) -> str:
        if node.op == "constant":
            return constant(node.detail, node.dtype, self.shape(node.axes))
        if node.op == "parameter":
            return f"tl.cast({self.number(node.detail, node.dtype)}, tl.{node.dtype})"
        if node.op == "index":
            first, within, _ = self.place(node.axes[0])
            return f"({first} + {within})" + f" // {self.variant.groups}" * (ROWS in node.axes)
        if node.op == "load":
            return self.load(node.detail, node.dtype)
        if node.op == "gather":
            return f"tl.load({self._at(node.detail, node.args[0], node.axes)})"
        if node.op == "probe":
            return self.known["probe", node.detail]
        if node.op == "matmul":
            return self.plus(constant(0.0, node.dtype, self.shape(node.axes)), node)
        if node.op in elementwise.REDUCTIONS:
            return self._reduction(node)
        if node.op == "astype":
            return convert(self.value(node.args[0]), node.args[0].dtype, node.dtype)
        if node.op == "add" and node.args[1].op == "matmul" and node.args[0].axes == node.axes:
            return self.plus(self.value(node.args[0]), node.args[1])
        if node.op == "exp" and (shorter := self._exp_of_scaled(node.args[0])):
            return shorter
        x = elementwise.FUNCTIONS[node.op].format(*(self.spread(x, node.axes) for x in node.args))
        if node.dtype == "bool" and not node.axes:  # the interpreter would spread it as a number
            return "tl.where({}, {}, {})".format(x, *(constant(n, "bool", []) for n in (1, 0)))
        return x

    def plus(self, total: str, node: Node) -> str:
        """``total + node``. A product is summed straight into ``total``."""
        if node.op != "matmul":
            return f"{total} + {self.value(node)}"
        size = self.variant.head_size(node.detail)
        if size <= self.tiles.part:
            return self._dot(total, node)
        total = self.let(total, "product")
        with self._each_part(node.detail, size):
            self.line(f"{total} = {self._dot(total, node)}")
        return total

    @contextmanager
    def _each_part(self, axis: str, size: int) -> Iterator[None]:
        """A loop along a head, in which what has that axis is loaded anew, a part at a time."""
        whole, first, part = self.sizes, self.fresh("part"), self.tiles.part
        with self.block(f"for {first} in range(0, {size}, {part})"):
            inner, self.sizes = self.known, self.sizes | {axis: part}
            self.known = ChainMap({key: x for key, x in inner.items() if not _has(key, axis)})
            within = self.let(f"tl.arange(0, {part})", axis)
            inside = self.let(f"{within} < {size} - {first}") if size % part else None
            self.known[axis] = Place(first, within, inside)
            yield
            self.known, self.sizes = inner, whole

    def _dot(self, total: str, node: Node) -> str:
        rows = self.ordered(node.axes)[0]
        x, y = node.args if rows in node.args[0].axes else node.args[::-1]
        return f"dot({self._factor(x, rows)}, {self._factor(y, node.detail)}, {total})"

    def _factor(self, node: Node, first_axis: str) -> str:
        dtype = self.variant.signature.operand_dtype or node.dtype
        if ("factor", node) not in self.known:
            x = convert(self.value(node), node.dtype, dtype)
            is_reworked = node.op != "load" and node.axes != (ROWS, KEYS)
            self.known["factor", node] = self.let(f"pin({x})" if is_reworked else x, "factor")
        x = self.known["factor", node]
        return x if self.ordered(node.axes)[0] == first_axis else f"tl.trans({x})"

    def _reduction(self, node: Node) -> str:
        (x,), template = node.args, elementwise.REDUCTIONS[node.op]
        axis = self.ordered(x.axes).index(node.detail)
        if node.op == "max" and x.op == "multiply":
            factor = x.args[1]
            if factor.op == "parameter" and factor.detail in self.variant.positive:
                peak = self.let(template.format(self.value(x.args[0]), axis), "peak")
                self.known["peak", x] = peak, node
                return f"{peak} * {self.value(factor)}"
        return template.format(self.value(x), axis)

    def _exp_of_scaled(self, power: Node) -> str | None:
        """``exp(x * c - m)`` as ``exp((x - max(x)) * c + (max(x * c) - m))``, if that max is known.

        ``c`` and the change to base 2 then cost one instruction together. Subtracting first keeps
        the largest term exact however large ``x`` is.
        """
        if power.op != "subtract" or ("peak", power.args[0]) not in self.known:
            return None
        (scaled, m), axes = power.args, power.axes
        (x, c), (peak, scaled_peak) = scaled.args, self.known["peak", scaled]
        if m.axes != scaled_peak.axes:
            return None
        rest = self.let(f"({self.value(scaled_peak)} - {self.value(m)}) * {LOG2_E}")
        peak = self.let(f"tl.where({peak} == float('-inf'), 0.0, {peak})")
        peak, rest = (self.along(column, m.axes[0], axes) for column in (peak, rest))
        return f"tl.exp2(tl.fma({self.value(x)} - {peak}, {self.value(c)} * {LOG2_E}, {rest}))"

    def _at(self, ref: Ref, places: Node, axes: Iterable[str]) -> str:
        return f"{self.address(ref)} + {self.spread(places, axes)} * {self.stride(ref, -1)}"

    def add_atomically(self, write: Write) -> None:
        ref, node, _, places = write
        at = self.address(ref) if places is None else self._at(ref, places, node.axes)
        x = self.value(node)
        wanted = " & ".join(filter(None, [f"({x} != 0)", self.inside(node.axes)]))
        x = convert(x, node.dtype, ref.dtype)
        self.line(f'tl.atomic_add({at}, {x}, {wanted}, sem="relaxed")')

"""Writes the IR's values as lines of Triton: elementwise steps, products and reductions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from xattn._compile.ir import KEYS, ROWS, Node, Ref, Write
from xattn._compile.triton.elementwise import FUNCTIONS, LOG2_E, REDUCTIONS, constant, convert
from xattn._compile.triton.function import Function, Place, TileAxes

# Low by low is below the error of the split itself. The small products are added first.
_HIGH, _LOW = 0, 1
_SPLIT_PRODUCTS = [(_LOW, _HIGH), (_HIGH, _LOW), (_HIGH, _HIGH)]


class Source(Function):
    probes: dict[str, str]  # the keys that `Walk.bounds` is being asked about

    def value(self, node: Node) -> str:
        """The variable that holds a value. It is computed where it is first asked for."""
        if node not in self.values:
            rewritten = next(filter(None, (rule(self, node) for rule in REWRITE_RULES)), None)
            self.values[node] = self.let(rewritten or self._expression(node), node.op)
        return self.values[node]

    def spread(self, node: Node, axes: TileAxes) -> str:
        x = self.value(node)
        return self.along(x, node.axes[0], axes) if len(node.axes) == 1 else x

    def _expression(self, node: Node) -> str:
        if node.op == "constant":
            return constant(node.detail, node.dtype, self.shape(node.axes))
        if node.op == "parameter":
            return f"tl.cast({self.number(node.detail, node.dtype)}, tl.{node.dtype})"
        if node.op == "index":
            place = self.places[node.axes[0]]
            index = f"({place.first} + {place.within})"
            return f"{index} // {self.variant.groups}" if ROWS in node.axes else index
        if node.op == "load":
            return self.load(node.detail, node.dtype)
        if node.op == "gather":
            return f"tl.load({self._in_table(node.detail, node.args[0], node.axes)})"
        if node.op == "probe":
            return self.probes[node.detail]
        if node.op == "matmul":
            return self.plus(constant(0.0, node.dtype, self.shape(node.axes)), node)
        if node.op in REDUCTIONS:
            axis = self.ordered(node.args[0].axes).index(node.detail)
            return REDUCTIONS[node.op].format(self.value(node.args[0]), axis)
        if node.op == "astype":
            return convert(self.value(node.args[0]), node.args[0].dtype, node.dtype)
        x = FUNCTIONS[node.op].format(*(self.spread(x, node.axes) for x in node.args))
        if node.dtype == "bool" and not node.axes:  # the interpreter would spread it as a number
            return f"tl.where({x}, {constant(1, 'bool', [])}, {constant(0, 'bool', [])})"
        return x

    def plus(self, total: str, node: Node) -> str:
        """``total + node``. A product is summed straight into ``total``."""
        if node.op != "matmul":
            return f"{total} + {self.value(node)}"
        size = self.variant.head_size(node.detail)
        if size <= self.config.part:
            return self._dot(total, node)
        total = self.let(total, "product")
        with self._each_part(node.detail, size):
            self.line(f"{total} = {self._dot(total, node)}")
        return total

    @contextmanager
    def _each_part(self, axis: str, size: int) -> Iterator[None]:
        """A loop along a head, in which what has that axis is loaded anew, a part at a time."""
        first, part = self.fresh("part"), self.config.part
        with self.block(f"for {first} in range(0, {size}, {part})"):
            self.values = {node: x for node, x in self.values.items() if axis not in node.axes}
            self.factors = {node: x for node, x in self.factors.items() if axis not in node.axes}
            within = self.let(f"tl.arange(0, {part})", axis)
            inside = self.let(f"{within} < {size} - {first}") if size % part else None
            self.sizes[axis], self.places[axis] = part, Place(first, within, inside)
            yield

    def _dot(self, total: str, node: Node) -> str:
        rows = self.ordered(node.axes)[0]
        is_swapped = rows not in node.args[0].axes
        x, y = node.args[::-1] if is_swapped else node.args
        left, right = self._factor(x, rows), self._factor(y, node.detail)
        for terms in _SPLIT_PRODUCTS if self.variant.splits_factors() else [(0, 0)]:
            # Every kernel adds the products in one order, whichever way round its tiles lie.
            i, j = terms[::-1] if is_swapped else terms
            total = f"dot({left[i]}, {right[j]}, {total})"
        return total

    def _factor(self, node: Node, first_axis: str) -> list[str]:
        is_transposed = self.ordered(node.axes)[0] != first_axis
        return [f"tl.trans({x})" if is_transposed else x for x in self.terms_of(node)]

    def terms_of(self, node: Node) -> list[str]:
        """A value as a product takes it: whole, or as a high and a low bfloat16."""
        if node not in self.factors:
            if self.variant.splits_factors():
                terms = [self.fresh("high"), self.fresh("low")]
                self.line(f"{', '.join(terms)} = split({self.value(node)})")
            else:
                dtype = self.variant.signature.operand_dtype or node.dtype
                terms = [convert(self.value(node), node.dtype, dtype)]
            is_reworked = (node.op != "load" or len(terms) > 1) and node.axes != (ROWS, KEYS)
            self.factors[node] = [
                self.let(f"pin({x})" if is_reworked else x, "factor") for x in terms
            ]
        return self.factors[node]

    def _in_table(self, ref: Ref, index: Node, axes: TileAxes) -> str:
        return f"{self.address(ref)} + {self.spread(index, axes)} * {self.stride(ref, -1)}"

    def add_atomically(self, write: Write) -> None:
        ref, node, index = write.ref, write.value, write.places
        at = self.address(ref) if index is None else self._in_table(ref, index, node.axes)
        x = self.value(node)
        wanted = " & ".join(filter(None, [f"({x} != 0)", self.inside(node.axes)]))
        x = convert(x, node.dtype, ref.dtype)
        self.line(f'tl.atomic_add({at}, {x}, {wanted}, sem="relaxed")')


# Rewrite rules. Each gives a cheaper expression for a node, or None if it does not match.


def accumulate_product(s: Source, node: Node) -> str | None:
    """``a + x @ y`` is one product, whose sum starts at ``a``. Scores have other readers."""
    if node.axes == (ROWS, KEYS):
        return None
    if node.op == "add" and node.args[1].op == "matmul" and node.args[0].axes == node.axes:
        return s.plus(s.value(node.args[0]), node.args[1])
    return None


def scale_after_max(s: Source, node: Node) -> str | None:
    """``max(x * c)`` is ``max(x) * c``, for a parameter ``c`` above 0."""
    if not _is_max_of_scaled(s, node):
        return None
    return f"{s.value(_without_scale(node))} * {s.value(node.args[0].args[1])}"


def scale_inside_exp(s: Source, node: Node) -> str | None:
    """``exp(x * c - m)`` is ``exp((x - max(x)) * c + (max(x * c) - m))``, if ``m`` has that max.

    This is the online softmax's shape. ``c`` and the change to base 2 then cost one instruction
    together. Subtracting first keeps the largest term exact however large ``x`` is.
    """
    if node.op != "exp" or node.args[0].op != "subtract":
        return None
    scaled, m = node.args[0].args
    maxima = [n for n in m.args if _is_max_of_scaled(s, n) and n.args == (scaled,)]
    if not maxima or maxima[0].axes != m.axes:
        return None
    x, c = scaled.args
    rest = s.let(f"({s.value(maxima[0])} - {s.value(m)}) * {LOG2_E}", "rest")
    x_max = s.value(_without_scale(maxima[0]))
    x_max = s.let(f"tl.where({x_max} == float('-inf'), 0.0, {x_max})", "max")
    x_max, rest = s.along(x_max, m.axes[0], node.axes), s.along(rest, m.axes[0], node.axes)
    return f"tl.exp2(tl.fma({s.value(x)} - {x_max}, {s.value(c)} * {LOG2_E}, {rest}))"


REWRITE_RULES = accumulate_product, scale_after_max, scale_inside_exp


def _is_max_of_scaled(s: Source, node: Node) -> bool:
    if node.op != "max" or node.args[0].op != "multiply":
        return False
    c = node.args[0].args[1]
    return c.op == "parameter" and c.detail in s.variant.positive


@cache
def _without_scale(max_of_scaled: Node) -> Node:
    return replace(max_of_scaled, args=max_of_scaled.args[0].args[:1])

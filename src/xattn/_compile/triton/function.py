"""One Triton function as text: its lines, its arguments, and where its tiles lie in memory.

A tile's sides are powers of two, and whatever overhangs an array reads as zero. A block's rows
run over the queries and, within a query, over the heads of its group, which so share their keys.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Ref
from xattn._compile.trace import Signature
from xattn._compile.triton.elementwise import convert
from xattn._compile.triton.tiles import Tiles, padded


class Variant(NamedTuple):
    """All that a kernel's text depends on. No length is part of it."""

    signature: Signature
    rank: int  # of the arrays
    groups: int
    depth: int
    width: int
    positive: tuple[str, ...]  # the parameters that are above 0
    contiguous: tuple[str, ...] = ()  # the arrays whose last stride is 1
    one_row: tuple[str, ...] = ()  # the inputs of rows by keys whose rows are all the same

    def head_size(self, axis: str | None) -> int:
        return {DEPTH: self.depth, WIDTH: self.width}.get(axis or "", 1)

    def unit(self, ref: Ref) -> int:
        """What an array's other strides are multiples of, so that its loads can be wide."""
        size = self.head_size(ref.axes[1])
        return min(size & -size, 8) or 1


class Argument(NamedTuple):
    """A number or an array by its name, or with ``axis`` an array's stride in ``unit``s."""

    name: str
    axis: int | None = None
    unit: int = 1


class Place(NamedTuple):
    """Where a tile lies along one axis."""

    first: str
    within: str  # 0, 1, 2...
    inside: str | None  # which of its indices exist; None if all do


class Function:
    def __init__(self, variant: Variant, tiles: Tiles, outer: str) -> None:
        """``outer`` is the axis along which a program stays put. It comes first in each tile."""
        self.variant, self.tiles = variant, tiles
        self.order = (outer, KEYS if outer == ROWS else ROWS, DEPTH, WIDTH)
        self.sizes = {ROWS: tiles.rows, KEYS: tiles.keys}
        self.arguments: dict[str, Argument] = {}
        self.annotations: dict[str, str] = {}
        self.aligned: set[str] = set()  # the pointers that always lie on 16 bytes
        self.known: ChainMap[Any, Any] = ChainMap()
        self.lines: list[str] = []
        self.item: list[str] = []  # an index for each axis before the groups
        self._names, self._depth = count(), 1
        for axis, size in ((DEPTH, variant.depth), (WIDTH, variant.width)):
            self.sizes[axis] = padded(size)
            within = self.let(f"tl.arange(0, {padded(size)})", axis)
            inside = None if size == padded(size) else self.let(f"{within} < {size}")
            self.known[axis] = Place("0", within, inside)

    # Text

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._names)}"

    def let(self, expression: str, stem: str = "x") -> str:
        """A new variable. No name comes twice, since Triton would carry it through a loop."""
        name = self.fresh(stem)
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The places and values that are found within are forgotten afterwards."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        with self.scope():
            yield
        self._depth -= 1

    def text(self, name: str) -> str:
        # Left to itself, Triton compiles anew for integers that are 1 or a multiple of 16.
        numbers = list(self.annotations)
        anywhere = [x for x in self.arguments if x not in numbers and x not in self.aligned]
        parameters = ", ".join(x + self.annotations.get(x, "") for x in self.arguments)
        head = (
            f"@triton.jit(do_not_specialize={numbers}, do_not_specialize_on_alignment={anywhere})"
        )
        return "\n".join([head, f"def {name}({parameters}):", *self.lines, ""])

    # Arguments

    def number(self, name: str, dtype: str = "int32") -> str:
        word = name.replace(".", "_")
        self.arguments[word], self.annotations[word] = Argument(name), f": tl.{dtype}"
        return word

    def pointer(self, name: str, aligned: bool = True) -> str:
        self.arguments[f"{name}_at"] = Argument(name)
        if aligned:
            self.aligned.add(f"{name}_at")
        return f"{name}_at"

    def stride(self, ref: Ref, axis: int) -> str:
        if axis == -1 and ref.name in self.variant.contiguous:
            return "1"
        axis, unit = axis % self.variant.rank, self.variant.unit(ref)
        name = self.number(f"{ref.name}_stride_{axis}", "int64")
        self.arguments[name] = Argument(ref.name, axis, unit)
        return f"(tl.cast({name}, tl.int64) * {unit})"

    # Places

    def go_to_item(self, item: str) -> None:
        for axis in range(self.variant.rank - 4, 0, -1):
            size = self.number(f"size_{axis}")
            self.item.insert(0, self.let(f"{item} % {size}", "item"))
            item = self.let(f"{item} // {size}")
        self.item.insert(0, item)

    def length(self, axis: str) -> str:
        rows = axis == ROWS
        return (
            f"({self.number('queries')} * {self.variant.groups})" if rows else self.number("keys")
        )

    def go_to(self, axis: str, tile: str, *, whole: bool = False) -> None:
        """For the rest of this scope. A ``whole`` tile does not overhang."""
        assert axis not in self.known, "values of the tile before would be taken for this one's"
        first = self.let(f"{tile} * {self.sizes[axis]}", "first")
        within = self.let(f"tl.arange(0, {self.sizes[axis]})", axis)
        inside = None if whole else self.let(f"{within} < {self.length(axis)} - {first}", "inside")
        self.known[axis] = Place(first, within, inside)

    def place(self, axis: str) -> Place:
        return self.known[axis]

    def ordered(self, axes: Iterable[str | None]) -> list[str]:
        return [axis for axis in self.order if axis in axes]

    def shape(self, axes: Iterable[str | None]) -> list[int]:
        return [self.sizes[axis] for axis in self.ordered(axes)]

    def along(self, x: str, axis: str, axes: Iterable[str | None]) -> str:
        """A vector along ``axis``, such that it broadcasts in a tile of ``axes``."""
        both = self.ordered(axes)
        return x if len(both) < 2 else x + ("[:, None]" if both[0] == axis else "[None, :]")

    def inside(self, axes: Iterable[str | None]) -> str | None:
        flags = [(self.place(axis).inside, axis) for axis in self.ordered(axes)]
        return " & ".join(self.along(x, axis, axes) for x, axis in flags if x) or None

    # Memory

    def address(self, ref: Ref) -> str:
        start = [self.pointer(ref.name, aligned=ref.axes[1] in (DEPTH, WIDTH))]
        start += [f"{index} * {self.stride(ref, n)}" for n, index in enumerate(self.item)]
        offsets, groups = [], self.variant.groups
        for n, axis in zip((-2, -1), ref.axes, strict=True):
            if axis is None:
                continue
            (first, within, _), stride = self.place(axis), self.stride(ref, n)
            if axis != ROWS or groups == 1:
                start.append(f"{first} * {stride}")
                offset = f"{within} * {stride}"
            else:
                if self.sizes[ROWS] % groups == 0:  # the offsets are then the same in every block
                    start.append(f"{first} // {groups} * {stride}")
                else:
                    within = f"({first} + {within})"
                offset = f"{within} // {groups} * {stride}"
                offset += f" + {within} % {groups} * {self.stride(ref, -3)}"
            offsets.append(self.along(f"({offset})", axis, ref.axes))
        return " + ".join(start) + (f" + ({' + '.join(offsets)})" if offsets else "")

    def load(self, ref: Ref, dtype: str) -> str:
        if ref.name in self.variant.one_row and ROWS in ref.axes:
            row = self.along(self.load(ref._replace(axes=(None, KEYS)), dtype), KEYS, ref.axes)
            return f"tl.broadcast_to({row}, {self.shape(ref.axes)})"
        inside = self.inside(ref.axes)
        loaded = f"tl.load({self.address(ref)}{f', {inside}, 0' if inside else ''})"
        return convert(loaded, "uint8" if ref.dtype == "bool" else ref.dtype, dtype)

    def store(self, ref: Ref, x: str, dtype: str) -> None:
        x = convert(x, dtype, ref.dtype)
        self.line(f"tl.store({self.address(ref)}, {x}, {self.inside(ref.axes)})")

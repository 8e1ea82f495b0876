"""One Triton function as text: its lines, its arguments, and where its tiles lie in memory.

A tile's sides are powers of two, and whatever overhangs an array reads as zero. A block's rows
run over the queries and, within a query, over the heads of its group, which so share their keys.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Node, Ref
from xattn._compile.trace import Signature
from xattn._compile.triton.elementwise import convert
from xattn._compile.triton.tiles import Config, padded

TileAxes: TypeAlias = Collection[str | None]  # in any order


class Variant(NamedTuple):
    """All that a kernel's text depends on, beside its `Config`. No length is part of it."""

    signature: Signature
    rank: int  # of the arrays
    groups: int
    depth: int
    width: int
    positive: frozenset[str]  # the parameters that are above 0
    contiguous: frozenset[str]  # the arrays whose last stride is 1
    one_row: frozenset[str]  # the inputs of rows by keys whose rows are all the same
    page_size: int | None = None
    unaligned: frozenset[str] = frozenset()  # the pools whose heads' vectors may start anywhere

    def splits_factors(self) -> bool:
        """Whether a float32 product is three products of bfloat16s."""
        return self.signature.precision == "high"

    def head_size(self, axis: str | None) -> int:
        return {DEPTH: self.depth, WIDTH: self.width}.get(axis or "", 1)

    def stride_unit(self, ref: Ref) -> int:
        """What an array's other strides are multiples of, so that its loads can be wide."""
        size = 1 if ref.name in self.unaligned else self.head_size(ref.axes[1])
        return min(size & -size, 8) or 1


class Argument(NamedTuple):
    """A number or an array by its name, or with ``axis`` an array's stride in ``unit``s."""

    name: str
    dtype: str | None = None  # None for an array
    is_aligned: bool = False  # an array that always lies on 16 bytes
    axis: int | None = None
    unit: int = 1


class Place(NamedTuple):
    """Where a tile lies along one axis."""

    first: str
    within: str  # 0, 1, 2...
    inside: str | None  # which of its indices exist; None if all do
    pages: str | None = None  # the page of each key, if they lie in a pool


class Function:
    def __init__(self, variant: Variant, config: Config, outer: str) -> None:
        """A program stays put along ``outer``, which comes first in each tile."""
        self.variant, self.config = variant, config
        self.outer, self.inner = outer, KEYS if outer == ROWS else ROWS
        self.arguments: dict[str, Argument] = {}
        self.item: list[str] = []  # an index for each axis before the groups
        self.table_row: str | None = None  # the address of this sequence's row of the block table
        self.table_stride = "0"
        self._lines: list[str] = []
        self._names, self._indent = count(), 1
        # These four belong to the current `scope`.
        self.sizes = {ROWS: config.rows, KEYS: config.keys}
        self.places: dict[str, Place] = {}
        self.values: dict[Node, str] = {}
        self.factors: dict[Node, list[str]] = {}  # values as a product takes them
        for axis, size in ((DEPTH, variant.depth), (WIDTH, variant.width)):
            self.sizes[axis] = padded(size)
            within = self.let(f"tl.arange(0, {padded(size)})", axis)
            inside = None if size == padded(size) else self.let(f"{within} < {size}")
            self.places[axis] = Place("0", within, inside)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def fresh(self, stem: str) -> str:
        """No name comes twice, since Triton would carry it through a loop."""
        return f"{stem}_{next(self._names)}"

    def let(self, expression: str, stem: str = "x") -> str:
        name = self.fresh(stem)
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The places and values that are found within are forgotten afterwards."""
        before = self.sizes.copy(), self.places.copy(), self.values.copy(), self.factors.copy()
        yield
        self.sizes, self.places, self.values, self.factors = before

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += 1
        with self.scope():
            yield
        self._indent -= 1

    def text(self, name: str) -> str:
        # Left to itself, Triton compiles anew for integers that are 1 or a multiple of 16.
        arguments = self.arguments.items()
        numbers = [word for word, x in arguments if x.dtype]
        unaligned = [word for word, x in arguments if not x.dtype and not x.is_aligned]
        options = f"do_not_specialize={numbers}, do_not_specialize_on_alignment={unaligned}"
        parameters = ", ".join(
            f"{word}: tl.{x.dtype}" if x.dtype else word for word, x in arguments
        )
        return "\n".join(
            [f"@triton.jit({options})", f"def {name}({parameters}):", *self._lines, ""]
        )

    # Arguments

    def number(self, name: str, dtype: str = "int32") -> str:
        word = name.replace(".", "_")
        self.arguments[word] = Argument(name, dtype)
        return word

    def pointer(self, name: str, is_aligned: bool = True) -> str:
        self.arguments[f"{name}_at"] = Argument(name, is_aligned=is_aligned)
        return f"{name}_at"

    def stride(self, ref: Ref, axis: int) -> str:
        if axis == -1 and ref.name in self.variant.contiguous:
            return "1"
        axis, unit = axis % self.variant.rank, self.variant.stride_unit(ref)
        word = f"{ref.name}_stride_{axis}"
        self.arguments[word] = Argument(ref.name, "int64", axis=axis, unit=unit)
        return f"(tl.cast({word}, tl.int64) * {unit})"

    # Places

    def go_to_item(self, item: str) -> None:
        for axis in range(self.variant.rank - 4, 0, -1):
            size = self.number(f"size_{axis}")
            self.item.insert(0, self.let(f"{item} % {size}", "item"))
            item = self.let(f"{item} // {size}")
        self.item.insert(0, item)

    def length(self, axis: str) -> str:
        if axis == KEYS:
            return self.number("keys")
        return f"({self.number('queries')} * {self.variant.groups})"

    def go_to(self, axis: str, tile: str, *, whole: bool = False) -> None:
        """For the rest of this scope. A ``whole`` tile does not overhang."""
        assert axis not in self.places, "values of the tile before would be taken for this one's"
        first = self.let(f"{tile} * {self.sizes[axis]}", "first")
        within = self.let(f"tl.arange(0, {self.sizes[axis]})", axis)
        inside = None if whole else self.let(f"{within} < {self.length(axis)} - {first}", "inside")
        pages = self._look_up(f"({first} + {within})", inside) if axis == KEYS else None
        self.places[axis] = Place(first, within, inside, pages)

    def _look_up(self, keys: str, inside: str | None) -> str | None:
        """An entry of the table that no row needs may hold anything, so each is cut to the pool."""
        if self.table_row is None:
            return None
        at = f"{self.table_row} + {keys} // {self.variant.page_size} * {self.table_stride}"
        entries = f"tl.load({at}, {inside}, 0)" if inside else f"tl.load({at})"
        return self.let(
            f"tl.minimum(tl.maximum({entries}, 0), {self.number('pages')} - 1)", "pages"
        )

    def ordered(self, axes: TileAxes) -> list[str]:
        return [axis for axis in (self.outer, self.inner, DEPTH, WIDTH) if axis in axes]

    def shape(self, axes: TileAxes) -> list[int]:
        return [self.sizes[axis] for axis in self.ordered(axes)]

    def along(self, x: str, axis: str, axes: TileAxes) -> str:
        """A vector along ``axis``, such that it broadcasts in a tile of ``axes``."""
        both = self.ordered(axes)
        return x if len(both) < 2 else x + ("[:, None]" if both[0] == axis else "[None, :]")

    def inside(self, axes: TileAxes) -> str | None:
        flags = {axis: self.places[axis].inside for axis in self.ordered(axes)}
        return " & ".join(self.along(x, axis, axes) for axis, x in flags.items() if x) or None

    # Memory

    def address(self, ref: Ref) -> str:
        is_aligned = ref.axes[1] in (DEPTH, WIDTH) and ref.name not in self.variant.unaligned
        start = [self.pointer(ref.name, is_aligned)]
        start += [f"{index} * {self.stride(ref, n)}" for n, index in enumerate(self.item)]
        offsets, groups = [], self.variant.groups
        for n, axis in zip((-2, -1), ref.axes, strict=True):
            if axis is None:
                continue
            place, stride = self.places[axis], self.stride(ref, n)
            if axis == KEYS and ref.paged:
                slots = f"({place.first} + {place.within}) % {self.variant.page_size}"
                offset = f"{place.pages} * {self.stride(ref, -3)} + {slots} * {stride}"
            elif axis != ROWS or groups == 1:
                start.append(f"{place.first} * {stride}")
                offset = f"{place.within} * {stride}"
            else:
                row = f"({place.first} + {place.within})"
                if self.sizes[ROWS] % groups == 0:  # the offsets are then the same in every block
                    start.append(f"{place.first} // {groups} * {stride}")
                    row = place.within
                offset = f"{row} // {groups} * {stride} + {row} % {groups} * {self.stride(ref, -3)}"
            offsets.append(self.along(f"({offset})", axis, ref.axes))
        return " + ".join(start) + (f" + ({' + '.join(offsets)})" if offsets else "")

    def load(self, ref: Ref, dtype: str) -> str:
        if ref.name in self.variant.one_row and ROWS in ref.axes:
            row = self.along(self.load(ref._replace(axes=(None, KEYS)), dtype), KEYS, ref.axes)
            return f"tl.broadcast_to({row}, {self.shape(ref.axes)})"
        inside, at = self.inside(ref.axes), self.address(ref)
        loaded = f"tl.load({at}, {inside}, 0)" if inside else f"tl.load({at})"
        return convert(loaded, "uint8" if ref.dtype == "bool" else ref.dtype, dtype)

    def store(self, ref: Ref, x: str, dtype: str) -> None:
        x = convert(x, dtype, ref.dtype)
        self.line(f"tl.store({self.address(ref)}, {x}, {self.inside(ref.axes)})")

"""The routines that multiply tiles: ``c[j, i] = start[j, i] + sum over t of a[t, i] * b[t, j]``.

In ``a`` and ``c``, which are scratch memory, ``i`` runs along memory. ``b`` is read from wherever
it lies, so k and v are never packed. Every routine makes each sum as one chain in the order of
``t``, so they all give the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from xattn._compile.llvm.builder import Function, Value, Variable, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, fma, from_stored
from xattn._compile.llvm.routines import call_routine, transposed
from xattn._compile.llvm.target import Target

# The columns of a block that is one vector tall. Scratch memory has this many lines to spare.
NARROW_COLUMNS = 8
FEW_ROWS = 4  # up to this many, lanes are better spent on the columns
FROM_ZERO, FROM_OLD, FROM_SCALED = range(3)


class Operands(NamedTuple):
    """Pitches, steps and strides are in bytes."""

    c: Any
    a: Any
    b: Any
    factors: Any  # for FROM_SCALED: what multiplies each ``c[:, i]``
    c_pitch: Any
    a_pitch: Any
    b_step: Any  # along t
    b_stride: Any  # along j
    ahead: Any  # how far beyond what it reads of b to prefetch
    count: Any  # of i
    columns: Any
    depth: Any
    start: Any


def _prefetch(address: Value) -> None:
    read, into_level_2, data = (address.function.constant("i32", n) for n in (0, 2, 1))
    address.function.call("void", "llvm.prefetch.p0", address, read, into_level_2, data)


def product(f: Function, target: Target, dtype: str, operands: Operands) -> None:
    """With ``i`` in the lanes, and each number of ``b`` broadcast. ``b`` may have any strides."""
    lanes = target.lanes(dtype)

    def define(g: Function, *arguments: Value) -> None:
        p = Operands(*arguments)
        block, group = partial(_register_block, g, p, TYPES[dtype]), target.vectors * lanes
        grouped = (p.count + (lanes - 1)) // group * group
        with g.loop(0, grouped, group) as i:
            block(i, lanes, target.vectors, target.columns)
        # Some CPUs run half of a 64-byte vector twice as fast as a whole one.
        half = lanes // 2 if target.vector_bytes == 64 else 0
        with g.loop(grouped, p.count - half, lanes) as i:
            block(i, lanes, 1, NARROW_COLUMNS)
        if half:
            last = (p.count - 1) & -lanes
            with g.when((last >= grouped) & (p.count - last <= half)):
                block(last, half, 1, NARROW_COLUMNS)

    call_routine(f, "product", define, *operands)


def _register_block(
    g: Function, p: Operands, element: str, i: Value, lanes: int, vectors: int, side: int
) -> None:
    """``vectors`` by ``side`` sums in registers, for each stretch of columns."""
    kind, size = vector(element, lanes), SIZES[element]
    places = [(i + n * lanes) * size for n in range(vectors)]
    with g.loop(0, p.columns, side) as j:
        # Past the last column, that column is read again, into the scratch's spare lines.
        offsets = [(j + n).min(p.columns - 1) * p.b_stride for n in range(side)]
        homes = [[p.c.at((j + n) * p.c_pitch + at) for at in places] for n in range(side)]
        sums = [[Variable(g.constant(kind, 0.0)) for _ in places] for _ in range(side)]
        with g.when(p.start.differs(FROM_ZERO)):
            for m, at in enumerate(places):
                factor = _factor(p, at, kind)
                for n in range(side):
                    sums[n][m].set(homes[n][m].load(kind) * factor)
        a_row, b_row = Variable(p.a.at(places[0])), Variable(p.b)
        with g.loop(0, p.depth) as t:
            if vectors == 1:  # so little arithmetic for each number that memory sets the pace
                _prefetch(b_row.get().at((j + (t & (side - 1))) * p.b_stride + p.ahead))
            xs = [a_row.get().at(m * lanes * size).load(kind) for m in range(vectors)]
            for offset, cells in zip(offsets, sums, strict=True):
                y = b_row.get().at(offset).load(element).splat(lanes)
                for x, cell in zip(xs, cells, strict=True):
                    cell.set(fma(x, y, cell.get()))
            a_row.set(a_row.get().at(p.a_pitch))
            b_row.set(b_row.get().at(p.b_step))
        for row, cells in zip(homes, sums, strict=True):
            for home, cell in zip(row, cells, strict=True):
                home.store(cell.get())


def _factor(p: Operands, offset: Any, kind: str) -> Value:
    return p.start.equals(FROM_SCALED).select(p.factors.at(offset).load(kind), 1.0)


class FewRows:
    """Products with ``j`` in the lanes, for decoding. ``b`` has the dtype ``stored``."""

    def __init__(self, target: Target, dtype: str, stored: str, *, along_depth: bool) -> None:
        self.target, self.dtype, self.stored, self.along_depth = target, dtype, stored, along_depth
        self.lanes, self.element = target.lanes(dtype), TYPES[dtype]
        self.kind, self.size = vector(self.element, self.lanes), SIZES[self.element]
        self.stored_size = SIZES[STORED_AS[stored]]

    def fits(self, p: Operands) -> Value:
        """Whether ``b`` lies in whole vectors along ``t`` (`along_depth`), or else along ``j``."""
        stride, count = (p.b_step, p.depth) if self.along_depth else (p.b_stride, p.columns)
        whole = (count & (self.lanes - 1)).equals(0) & p.c.function.word(stride).equals(
            self.stored_size
        )
        return whole & (p.count <= FEW_ROWS) & (p.columns >= self.lanes)

    def call(self, f: Function, operands: Operands) -> None:
        emit = self._along_depth if self.along_depth else self._along_columns

        def define(g: Function, *arguments: Value) -> None:
            p = Operands(*arguments)
            with g.when(p.count.equals(1)):
                emit(g, p, 1)
            with g.when(p.count > 1):
                emit(g, p, FEW_ROWS)

        call_routine(f, f"few_rows_{emit.__name__}_{self.stored}", define, *operands)

    def _read(self, address: Value, lanes: int) -> Value:
        x = address.load(vector(STORED_AS[self.stored], lanes))
        return from_stored(x, self.stored, self.dtype)

    def _broadcasts(self, p: Operands, t: Value, rows: int) -> list[Value]:
        line = p.a.at(t * p.a_pitch)
        return [line.at(i * self.size).load(self.element).splat(self.lanes) for i in range(rows)]

    def _restage(
        self, g: Function, p: Operands, j: Value, count: Any, move: Callable[..., None], rows: int
    ) -> None:
        """``move(address in c, i, n)`` for each number of ``count`` columns from ``j`` on."""
        with g.loop(0, count) as n:
            line = p.c.at((j + n) * p.c_pitch)
            for i in range(rows):
                move(line.at(i * self.size), i, n)

    def _along_depth(self, g: Function, p: Operands, rows: int) -> None:
        """Squares of ``b`` are transposed in registers. The sums start from zero."""
        lanes, half, staging = self.lanes, self.lanes // 2, g.stack(f"[{rows} x {self.kind}]")

        def to_c(home: Value, i: int, n: Value) -> None:
            home.store(staging.at((n + i * lanes) * self.size).load(self.element))

        with g.loop(0, p.columns, lanes) as unclamped:
            j = unclamped.min(p.columns - lanes)  # the last square repeats some columns
            sums = [Variable(g.constant(self.kind, 0.0)) for _ in range(rows)]
            with g.loop(0, p.depth, lanes) as t:
                lines = [p.b.at(j * p.b_stride + t * self.stored_size)]
                while len(lines) < lanes:
                    lines.append(lines[-1].at(p.b_stride))
                for line in lines:
                    _prefetch(line.at(p.ahead))
                # Loading by halves does the first swap of the transposition.
                square = [
                    self._read(top.at(at), half).shuffle(
                        self._read(bottom.at(at), half), [*range(lanes)]
                    )
                    for at in (0, half * self.stored_size)
                    for top, bottom in zip(lines[:half], lines[half:], strict=True)
                ]
                for n, y in enumerate(transposed(square, half)):
                    for x, cell in zip(self._broadcasts(p, t + n, rows), sums, strict=True):
                        cell.set(fma(x, y, cell.get()))
            for i, cell in enumerate(sums):
                staging.at(i * lanes * self.size).store(cell.get())
            self._restage(g, p, j, lanes, to_c, rows)

    def _along_columns(self, g: Function, p: Operands, rows: int) -> None:
        lanes, vectors = self.lanes, self.target.vectors if rows > 1 else 4
        staging, span = g.stack(f"[{rows * vectors} x {self.kind}]"), vectors * self.lanes

        def staged(i: int, n: Any) -> Value:
            return staging.at((g.word(n) + i * span) * self.size)

        def from_c(home: Value, i: int, n: Value) -> None:
            staged(i, n).store(home.load(self.element) * _factor(p, i * self.size, self.element))

        def to_c(home: Value, i: int, n: Value) -> None:
            home.store(staged(i, n).load(self.element))

        with g.loop(0, p.columns, span) as j:
            count = (p.columns - j).min(span)
            # Past the last vector, that vector is read again, and its sums are dropped.
            offsets = [
                (j + m * lanes).min(p.columns - lanes) * self.stored_size for m in range(vectors)
            ]
            self._restage(g, p, j, count, from_c, rows)
            sums = [
                [Variable(staged(i, m * lanes).load(self.kind)) for m in range(vectors)]
                for i in range(rows)
            ]
            with g.loop(0, p.depth) as t:
                lines = [p.b.at(t * p.b_step).at(offset) for offset in offsets]
                for line in lines:
                    _prefetch(line.at(p.ahead))
                ys = [self._read(line, lanes) for line in lines]
                for x, cells in zip(self._broadcasts(p, t, rows), sums, strict=True):
                    for y, cell in zip(ys, cells, strict=True):
                        cell.set(fma(x, y, cell.get()))
            for i, cells in enumerate(sums):
                for m, cell in enumerate(cells):
                    staged(i, m * lanes).store(cell.get())
            self._restage(g, p, j, count, to_c, rows)

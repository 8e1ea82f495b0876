"""The microkernels that keep their sums in vector registers. `products` explains the letters."""

from collections.abc import Iterator

from xattn._compile.llvm.builder import Function, Value, Variable, Word, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, fma, from_stored
from xattn._compile.llvm.products import (
    SPARE_LINES,
    Block,
    Microkernel,
    Operands,
    ReadTerm,
    Start,
    start_factor,
)
from xattn._compile.llvm.routines import prefetch, transposed
from xattn._compile.llvm.target import Unit


def multiply_add(x: Value, y: Value, total: Value, unit: Unit) -> Value:
    return fma(x, y, total)


def dot(zero: Value, count: Value, read: ReadTerm, unit: Unit) -> Value:
    """A sum of products as one chain."""
    total = Variable(zero)
    with zero.function.loop(0, count) as t:
        total.set(fma(*read(t), total.get()))
    return total.get()


def _add_product(microkernel: Microkernel, total: Variable, x: Value, y: Value) -> None:
    total.set(microkernel.multiply_add(x, y, total.get(), microkernel.unit))


def by_broadcasts(g: Function, p: Operands[Value], microkernel: Microkernel, stored: str) -> None:
    """``i`` is in the lanes, and each number of ``b`` is broadcast, so it may have any strides."""
    block, element = microkernel.block, TYPES[microkernel.dtype]
    lanes, span = block.lanes, block.lanes * block.vectors
    in_spans = (p.length + (lanes - 1)) // span * span
    with g.loop(0, in_spans, span) as i:
        _register_block(g, p, microkernel, i, block)
    # Some CPUs run half of a 64-byte vector twice as fast as a whole one.
    half = lanes // 2 if lanes * SIZES[element] == 64 else 0
    with g.loop(in_spans, p.length - half, lanes) as i:
        _register_block(g, p, microkernel, i, Block(lanes, 1, SPARE_LINES))
    if half:
        last = (p.length - 1) & -lanes
        with g.when((last >= in_spans) & (p.length - last <= half)):
            _register_block(g, p, microkernel, last, Block(half, 1, SPARE_LINES))


def _register_block(
    g: Function, p: Operands[Value], microkernel: Microkernel, i: Value, block: Block
) -> None:
    (lanes, vectors, lines), element = block, TYPES[microkernel.dtype]
    kind, size = vector(element, lanes), SIZES[element]
    places = [(i + m * lanes) * size for m in range(vectors)]
    with g.loop(0, p.columns, lines) as j:
        # Past the last column, that column is read again, into the scratch's spare lines.
        offsets = [(j + n).min(p.columns - 1) * p.b_stride for n in range(lines)]
        addresses = [[p.c.at((j + n) * p.c_pitch + at) for at in places] for n in range(lines)]
        sums = [[Variable(g.constant(kind, 0.0)) for _ in places] for _ in range(lines)]
        with g.when(p.start.differs(Start.ZERO.value)):
            for m, at in enumerate(places):
                factor = start_factor(p, at, kind)
                for n in range(lines):
                    sums[n][m].set(addresses[n][m].load(kind) * factor)
        a_row, b_row = Variable(p.a.at(places[0])), Variable(p.b)
        with g.loop(0, p.depth) as t:
            if vectors == 1:  # so little arithmetic for each number that memory sets the pace
                prefetch(b_row.get().at((j + (t & (lines - 1))) * p.b_stride + p.ahead))
            xs = [a_row.get().at(m * lanes * size).load(kind) for m in range(vectors)]
            for offset, line in zip(offsets, sums, strict=True):
                y = b_row.get().at(offset).load(element).splat(lanes)
                for x, total in zip(xs, line, strict=True):
                    _add_product(microkernel, total, x, y)
            a_row.set(a_row.get().at(p.a_pitch))
            b_row.set(b_row.get().at(p.b_step))
        for n in range(lines):
            for m in range(vectors):
                addresses[n][m].store(sums[n][m].get())


def by_squares(g: Function, p: Operands[Value], microkernel: Microkernel, stored: str) -> None:
    """Few rows against k: squares of ``b`` are transposed in registers. Sums start from zero."""
    with g.when(p.length.equals(1)):
        _FewRows(g, p, microkernel, stored, rows=1).by_squares()
    with g.when(p.length > 1):
        _FewRows(g, p, microkernel, stored, microkernel.block.lines).by_squares()


def by_lines(g: Function, p: Operands[Value], microkernel: Microkernel, stored: str) -> None:
    """Few rows against v, whose lines are vectors as they lie."""
    with g.when(p.length.equals(1)):
        _FewRows(g, p, microkernel, stored, rows=1).by_lines(vectors=4)
    with g.when(p.length > 1):
        _, vectors, rows = microkernel.block
        _FewRows(g, p, microkernel, stored, rows).by_lines(vectors)


def _listed(addresses: Value, key: Value) -> Value:
    return addresses.at(key * 8).load("ptr")


class _FewRows:
    """``j`` is in the lanes. The sums pass through the stack, since ``c`` has ``i`` there."""

    def __init__(
        self, g: Function, p: Operands[Value], microkernel: Microkernel, stored: str, rows: int
    ) -> None:
        self.g, self.p, self.stored, self.rows = g, p, stored, rows
        self.microkernel = microkernel
        self.dtype, self.element = microkernel.dtype, TYPES[microkernel.dtype]
        self.lanes, self.kind = (
            microkernel.block.lanes,
            vector(self.element, microkernel.block.lanes),
        )
        self.size, self.stored_size = SIZES[self.element], SIZES[STORED_AS[stored]]

    def _read(self, address: Value, lanes: int) -> Value:
        x = address.load(vector(STORED_AS[self.stored], lanes))
        return from_stored(x, self.stored, self.dtype)

    def _broadcasts(self, t: Value) -> list[Value]:
        line = self.p.a.at(t * self.p.a_pitch)
        numbers = [line.at(i * self.size).load(self.element) for i in range(self.rows)]
        return [x.splat(self.lanes) for x in numbers]

    def _staging(self, vectors: int) -> list[Value]:
        """Room for each row's sums."""
        return [self.g.stack(f"[{vectors} x {self.kind}]") for _ in range(self.rows)]

    def _each_sum(
        self, staging: list[Value], j: Value, count: Word
    ) -> Iterator[tuple[int, Value, Value]]:
        """Loop over ``count`` columns from ``j``. Give a row, and its sum in ``c`` and staged."""
        with self.g.loop(0, count) as n:
            line = self.p.c.at((j + n) * self.p.c_pitch)
            for i, row in enumerate(staging):
                yield i, line.at(i * self.size), row.at(n * self.size)

    def by_squares(self) -> None:
        g, p, lanes, staging = self.g, self.p, self.lanes, self._staging(1)
        with g.loop(0, p.columns, lanes) as unclamped:
            j = unclamped.min(p.columns - lanes)  # the last square repeats some columns
            sums = [Variable(g.constant(self.kind, 0.0)) for _ in staging]
            with g.loop(0, p.depth, lanes) as t:
                for n, y in enumerate(self._transposed_square(j, t * self.stored_size)):
                    for x, total in zip(self._broadcasts(t + n), sums, strict=True):
                        _add_product(self.microkernel, total, x, y)
            for row, total in zip(staging, sums, strict=True):
                row.store(total.get())
            for _, in_c, staged in self._each_sum(staging, j, lanes):
                in_c.store(staged.load(self.element))

    def _transposed_square(self, j: Value, offset: Value) -> list[Value]:
        keys, half = [j + n for n in range(self.lanes)], self.lanes // 2
        lines = [_listed(self.p.b, key).at(offset) for key in keys]
        for key in keys:
            prefetch(_listed(self.p.ahead, key).at(offset))
        # Loading by halves does the first swap of the transposition.
        square = [
            self._read(top.at(at), half).join(self._read(bottom.at(at), half))
            for at in (0, half * self.stored_size)
            for top, bottom in zip(lines[:half], lines[half:], strict=True)
        ]
        return transposed(square, half)

    def by_lines(self, vectors: int) -> None:
        g, p, lanes, staging = self.g, self.p, self.lanes, self._staging(vectors)
        with g.loop(0, p.columns, vectors * lanes) as j:
            count = (p.columns - j).min(vectors * lanes)
            # Past the last vector, that vector is read again, and its sums are dropped.
            columns = [(j + m * lanes).min(p.columns - lanes) for m in range(vectors)]
            offsets = [column * self.stored_size for column in columns]
            for i, in_c, staged in self._each_sum(staging, j, count):
                staged.store(in_c.load(self.element) * start_factor(p, i * self.size, self.element))
            places = [[row.at(m * lanes * self.size) for m in range(vectors)] for row in staging]
            sums = [[Variable(place.load(self.kind)) for place in row] for row in places]
            with g.loop(0, p.depth) as t:
                line, ahead = _listed(p.b, t), _listed(p.ahead, t)
                for offset in offsets:
                    prefetch(ahead.at(offset))
                ys = [self._read(line.at(offset), lanes) for offset in offsets]
                for x, row in zip(self._broadcasts(t), sums, strict=True):
                    for y, total in zip(ys, row, strict=True):
                        _add_product(self.microkernel, total, x, y)
            for i in range(self.rows):
                for m in range(vectors):
                    places[i][m].store(sums[i][m].get())
            for _, in_c, staged in self._each_sum(staging, j, count):
                in_c.store(staged.load(self.element))

"""The microkernels for the few rows of decoding, which spend the lanes on keys or on values.

They read k and v where they lie, through a list of addresses. `products` explains the letters.
"""

from collections.abc import Iterator
from math import ceil

from xattn._compile.llvm.builder import Function, Value, Variable, Word, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, from_stored, from_words
from xattn._compile.llvm.products import Microkernel, Operands, start_factor
from xattn._compile.llvm.routines import CACHE_LINE, prefetch, transposed
from xattn._compile.llvm.vector_products import add_product

_IN_WORDS = "bfloat16", "int8"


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


class _Prefetcher:
    """Asks for the listed keys line by line, in order, at the pace at which others are read."""

    def __init__(self, addresses: Value, keys: Value, key_bytes: Value) -> None:
        self.addresses, self.keys, self.key_bytes = addresses, keys, key_bytes
        self.key, self.byte = (Variable(addresses.function.word(0)) for _ in range(2))
        self.read = 0  # bytes, in the code that has been emitted

    def advance(self, size: int) -> None:
        """``size`` more bytes are being read."""
        before, self.read = self.read, self.read + size
        for _ in range(ceil(self.read / CACHE_LINE) - ceil(before / CACHE_LINE)):
            key, byte = self.key.get(), self.byte.get()
            prefetch(_listed(self.addresses, key).at(byte))
            is_last = byte + CACHE_LINE >= self.key_bytes
            self.byte.set(is_last.select(0, byte + CACHE_LINE))
            self.key.set((key + is_last.cast("zext", "i64")).min(self.keys - 1))


class _FewRows:
    """``j`` is in the lanes. The sums pass through the stack, since ``c`` has ``i`` there."""

    def __init__(
        self, g: Function, p: Operands[Value], microkernel: Microkernel, stored: str, rows: int
    ) -> None:
        self.g, self.p, self.stored, self.rows = g, p, stored, rows
        self.microkernel = microkernel
        self.dtype, self.element = microkernel.dtype, TYPES[microkernel.dtype]
        self.lanes = microkernel.block.lanes
        self.kind = vector(self.element, self.lanes)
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
        ahead = _Prefetcher(p.ahead, p.columns, p.depth * self.stored_size)
        # Narrow numbers are transposed several to a lane, and only then taken apart.
        per_word = 4 // self.stored_size if self.size == 4 and self.stored in _IN_WORDS else 1
        in_words = p.depth & -(lanes * per_word)
        with g.loop(0, p.columns, lanes) as unclamped:
            j = unclamped.min(p.columns - lanes)  # the last square repeats some columns
            sums = [Variable(g.constant(self.kind, 0.0)) for _ in staging]
            parts = [(g.word(0), in_words, per_word)]
            if per_word > 1:  # what fills no vector of words is read one number to a lane
                parts.append((in_words, p.depth, 1))
            for start, stop, numbers in parts:
                with g.loop(start, stop, lanes * numbers) as t:
                    for n, y in enumerate(self._transposed_square(j, t, numbers)):
                        ahead.advance(lanes * self.stored_size)
                        for x, total in zip(self._broadcasts(t + n), sums, strict=True):
                            add_product(self.microkernel, total, x, y)
            for row, total in zip(staging, sums, strict=True):
                row.store(total.get())
            for _, in_c, staged in self._each_sum(staging, j, lanes):
                in_c.store(staged.load(self.element))

    def _transposed_square(self, j: Value, t: Value, numbers: int) -> Iterator[Value]:
        """A vector over the keys from ``j``, for each of ``lanes * numbers`` places from ``t``."""
        lines = [_listed(self.p.b, j + n).at(t * self.stored_size) for n in range(self.lanes)]
        half = self.lanes // 2
        kind = vector(STORED_AS[self.stored] if numbers == 1 else "i32", half)
        # Loading by halves does the first swap of the transposition.
        square = [
            top.at(at).load(kind).join(bottom.at(at).load(kind))
            for at in (0, half * numbers * self.stored_size)
            for top, bottom in zip(lines[:half], lines[half:], strict=True)
        ]
        if numbers == 1:
            yield from transposed([from_stored(x, self.stored, self.dtype) for x in square], half)
        else:
            for words in transposed(square, half):
                yield from from_words(words, self.stored)

    def by_lines(self, vectors: int) -> None:
        g, p, lanes, staging = self.g, self.p, self.lanes, self._staging(vectors)
        ahead = _Prefetcher(p.ahead, p.depth, p.columns * self.stored_size)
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
                line = _listed(p.b, t)
                ahead.advance(vectors * lanes * self.stored_size)
                ys = [self._read(line.at(offset), lanes) for offset in offsets]
                for x, row in zip(self._broadcasts(t), sums, strict=True):
                    for y, total in zip(ys, row, strict=True):
                        add_product(self.microkernel, total, x, y)
            for i in range(self.rows):
                for m in range(vectors):
                    places[i][m].store(sums[i][m].get())
            for _, in_c, staged in self._each_sum(staging, j, count):
                in_c.store(staged.load(self.element))

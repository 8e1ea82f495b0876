"""The microkernels for the few rows of decoding, which spend the lanes on keys or on values.

They read k and v through a list of addresses, so they need no copy of them, and multiply by FMAs on
every unit. `sums` gives each unit's order, and `products` explains the letters.
"""

from collections.abc import Iterator
from math import ceil

from xattn._compile.llvm import packing
from xattn._compile.llvm.builder import Function, Value, Variable, Word, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, from_stored, from_words
from xattn._compile.llvm.products import Microkernel, Operands, start_factor
from xattn._compile.llvm.routines import CACHE_LINE, prefetch, transposed
from xattn._compile.llvm.sums import BY_UNIT, Term

_IN_WORDS = "bfloat16", "int8"


def by_squares(g: Function, p: Operands[Value], microkernel: Microkernel, stored: str) -> None:
    """Few rows against k, which is transposed in registers by half squares. Sums start at zero."""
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

    def __init__(self, addresses: Value, keys: Value, key_bytes: Value, readings: Value) -> None:
        """Each key is read ``readings`` times."""
        self.addresses, self.keys, self.key_bytes = addresses, keys, key_bytes
        self.step = readings.like(CACHE_LINE) // readings
        self.key, self.byte = (Variable(addresses.function.word(0)) for _ in range(2))
        self.read = 0  # bytes, in the code that has been emitted

    def advance(self, size: int) -> None:
        """``size`` more bytes are being read."""
        before, self.read = self.read, self.read + size
        for _ in range(ceil(self.read / CACHE_LINE) - ceil(before / CACHE_LINE)):
            key, byte = self.key.get(), self.byte.get()
            prefetch(_listed(self.addresses, key).at(byte))
            is_last = byte + self.step >= self.key_bytes
            self.byte.set(is_last.select(0, byte + self.step))
            self.key.set((key + is_last.cast("zext", "i64")).min(self.keys - 1))


class _FewRows:
    """``j`` is in the lanes. The sums pass through the stack, since ``c`` has ``i`` there.

    It takes ``rows`` of ``i`` at a time, and reads ``b`` again, from the cache, for any more.
    """

    def __init__(
        self, g: Function, p: Operands[Value], microkernel: Microkernel, stored: str, rows: int
    ) -> None:
        self.g, self.p, self.stored, self.rows = g, p, stored, rows
        self.new_sums, self.is_packed = BY_UNIT[microkernel.unit.name], microkernel.on_matrix_unit
        self.dtype, self.element = microkernel.dtype, TYPES[microkernel.dtype]
        self.lanes = microkernel.block.lanes
        self.kind = vector(self.element, self.lanes)
        self.readings = p.length.divide_up(rows)
        self.size, self.stored_size = SIZES[self.element], SIZES[STORED_AS[stored]]

    def _read(self, address: Value, lanes: int) -> Value:
        x = address.load(vector(STORED_AS[self.stored], lanes))
        return from_stored(x, self.stored, self.dtype)

    def _broadcasts(self, i: Value, term: Term) -> Iterator[Value]:
        """This term's number of ``a``, for each row from ``i``. It is lazy, to spare registers."""
        start, offset = term
        line = (start >> 1) + offset // 2 if self.is_packed else start + offset
        first = self.p.a.at(line * self.p.a_pitch + i * self.size)
        for m in range(self.rows):
            x = first.at(m * self.size).load(self.element).splat(self.lanes)
            yield packing.halves(x)[offset % 2] if self.is_packed else x

    def _staging(self, vectors: int) -> list[Value]:
        """Room for each row's sums."""
        return [self.g.stack(f"[{vectors} x {self.kind}]") for _ in range(self.rows)]

    def _each_sum(
        self, staging: list[Value], i: Value, j: Value, count: Word
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over ``count`` columns from ``j``. Give a row, and its sum in ``c`` and staged."""
        with self.g.loop(0, count) as n:
            line = self.p.c.at((j + n) * self.p.c_pitch)
            for m, row in enumerate(staging):
                yield i + m, line.at((i + m) * self.size), row.at(n * self.size)

    def by_squares(self) -> None:
        g, p, lanes, staging = self.g, self.p, self.lanes, self._staging(1)
        ahead = _Prefetcher(p.ahead, p.columns, p.depth * self.stored_size, self.readings)
        # Narrow numbers are transposed several to a lane, and only then taken apart.
        per_word = 4 // self.stored_size if self.size == 4 and self.stored in _IN_WORDS else 1
        in_words = p.depth & -(lanes * per_word)
        with g.loop(0, p.columns, lanes) as unclamped, g.loop(0, p.length, self.rows) as i:
            j = unclamped.min(p.columns - lanes)  # the last square repeats some columns
            sums = self.new_sums(g, [Variable(g.constant(self.kind, 0.0)) for _ in staging])
            parts = [(g.word(0), in_words, per_word)]
            if per_word > 1:  # what fills no vector of words is read one number to a lane
                parts.append((in_words, p.depth, 1))
            for start, stop, per_lane in parts:
                with g.loop(start, stop, lanes // 2 * per_lane) as t:
                    for term, y in sums.unrolled(t, self._half_square(j, t, per_lane)):
                        ahead.advance(lanes * self.stored_size)
                        sums.add(term, ((x, y) for x in self._broadcasts(i, term)))
            for row, total in zip(staging, sums.finish(), strict=True):
                row.store(total)
            for _, in_c, staged in self._each_sum(staging, i, j, lanes):
                in_c.store(staged.load(self.element))

    def _half_square(self, j: Value, t: Value, per_lane: int) -> list[Value]:
        """For each of ``lanes / 2 * per_lane`` places from ``t``, a vector of the keys from ``j``.

        A whole square would not leave AVX2 enough registers.
        """
        half, lines = self.lanes // 2, [_listed(self.p.b, j + n) for n in range(self.lanes)]
        kind = vector(STORED_AS[self.stored] if per_lane == 1 else "i32", half)
        parts = [line.at(t * self.stored_size).load(kind) for line in lines]
        # A vector holds the parts of two keys, which does the first swap of the transposition.
        ys = [parts[n].join(parts[n + half]) for n in range(half)]
        if per_lane == 1:
            return transposed([from_stored(y, self.stored, self.dtype) for y in ys])
        return [y for words in transposed(ys) for y in from_words(words, self.stored)]

    def by_lines(self, vectors: int) -> None:
        g, p, lanes, staging = self.g, self.p, self.lanes, self._staging(vectors)
        ahead = _Prefetcher(p.ahead, p.depth, p.columns * self.stored_size, self.readings)
        with g.loop(0, p.columns, vectors * lanes) as j, g.loop(0, p.length, self.rows) as i:
            count = (p.columns - j).min(vectors * lanes)
            # Past the last vector, that vector is read again, and its sums are dropped.
            columns = [(j + m * lanes).min(p.columns - lanes) for m in range(vectors)]
            offsets = [column * self.stored_size for column in columns]
            for row, in_c, staged in self._each_sum(staging, i, j, count):
                factor = start_factor(p, row * self.size, self.element)
                staged.store(in_c.load(self.element) * factor)
            places = [row.at(m * lanes * self.size) for row in staging for m in range(vectors)]
            sums = self.new_sums(g, [Variable(place.load(self.kind)) for place in places])
            for term in sums.loop(p.depth):
                line = _listed(p.b, term.start + term.offset)
                ahead.advance(vectors * lanes * self.stored_size)
                ys = [self._read(line.at(offset), lanes) for offset in offsets]
                sums.add(term, ((x, y) for x in self._broadcasts(i, term) for y in ys))
            for place, total in zip(places, sums.finish(), strict=True):
                place.store(total)
            for _, in_c, staged in self._each_sum(staging, i, j, count):
                in_c.store(staged.load(self.element))

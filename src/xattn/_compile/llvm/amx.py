"""Intel's AMX: its instructions, the same in software, and the microkernel that uses either.

There are eight tile registers, each of 16 lines of 64 bytes. A product of two tiles adds 32 terms
to each of 16 by 16 sums. `products` explains the letters.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from xattn._compile.llvm import packing
from xattn._compile.llvm.builder import Function, Value, Variable, Word, vector
from xattn._compile.llvm.products import Microkernel, Operands, Start
from xattn._compile.llvm.routines import call_routine
from xattn._compile.llvm.target import Unit

SIDE = 16
_LINE_BYTES = 64
_FLOATS, _WORDS = vector("float", SIDE), vector("i32", SIDE)
_SUMS, _B, _A = 0, 4, 6  # the first of four registers, of two, and of two


@contextmanager
def configured(f: Function, unit: Unit) -> Iterator[None]:
    """For each call on each thread, since other libraries change or release the tiles."""
    if unit.name != "amx" or unit.in_software:
        yield
        return
    palette, widths, heights = [1], [_LINE_BYTES, 0] * 8, [SIDE] * 8
    fields = [
        bytes(x).ljust(size, b"\0") for x, size in ((palette, 16), (widths, 32), (heights, 16))
    ]
    config, text = f.stack("[64 x i8]"), b"".join(fields)
    for at in range(0, len(text), 8):
        config.at(at).store(f.word(int.from_bytes(text[at : at + 8], "little")))
    f.call("void", "llvm.x86.ldtilecfg", config)
    yield
    f.call("void", "llvm.x86.tilerelease")


class Tiles:
    """The hardware."""

    def __init__(self, f: Function) -> None:
        self.f = f

    def _instruction(self, name: str, tiles: list[int], *memory: Word) -> None:
        self.f.call("void", f"llvm.x86.{name}", *(self.f.constant("i8", n) for n in tiles), *memory)

    def zero(self, tile: int) -> None:
        self._instruction("tilezero", [tile])

    def load(self, tile: int, address: Value, pitch: Value) -> None:
        self._instruction("tileloadd64", [tile], address, pitch)

    def stream(self, tile: int, address: Value, pitch: Value) -> None:
        """A load whose lines are the first to leave the L1 cache."""
        self._instruction("tileloaddt164", [tile], address, pitch)

    def store(self, tile: int, address: Value, pitch: Value) -> None:
        self._instruction("tilestored64", [tile], address, pitch)

    def multiply(self, sums: int, left: int, right: int) -> None:
        self._instruction("tdpbf16ps", [sums, left, right])


class SoftwareTiles(Tiles):
    """The same bits on any CPU, where denormal numbers count as zero. It is for tests."""

    def __init__(self, f: Function) -> None:
        super().__init__(f)
        self.registers = [f.stack(f"[{SIDE} x {_WORDS}]") for _ in range(8)]

    def _instruction(self, name: str, tiles: list[int], *memory: Word) -> None:
        registers = [self.registers[n] for n in tiles]
        call_routine(self.f, f"software_{name}", getattr(self, f"_{name}"), *registers, *memory)

    @staticmethod
    def _tilezero(g: Function, tile: Value) -> None:
        with g.loop(0, SIDE) as line:
            tile.at(line * _LINE_BYTES).store(g.constant(_WORDS, 0))

    @staticmethod
    def _tileloadd64(g: Function, tile: Value, address: Value, pitch: Value) -> None:
        with g.loop(0, SIDE) as line:
            tile.at(line * _LINE_BYTES).store(address.at(line * pitch).load(_WORDS))

    _tileloaddt164 = _tileloadd64

    @staticmethod
    def _tilestored64(g: Function, tile: Value, address: Value, pitch: Value) -> None:
        with g.loop(0, SIDE) as line:
            address.at(line * pitch).store(tile.at(line * _LINE_BYTES).load(_WORDS))

    @staticmethod
    def _tdpbf16ps(g: Function, sums: Value, left: Value, right: Value) -> None:
        """The even terms make one chain from zero, and the odd another. Their sum is added."""
        with g.loop(0, SIDE * _LINE_BYTES, _LINE_BYTES) as line:
            even, odd = chains = [Variable(g.constant(_FLOATS, 0.0)) for _ in range(2)]
            with g.loop(0, SIDE) as t:
                xs = packing.halves(left.at(line + t * 4).load("i32").splat(SIDE))
                ys = packing.halves(right.at(t * _LINE_BYTES).load(_WORDS))
                for x, y, chain in zip(xs, ys, chains, strict=True):
                    chain.set(x.intrinsic("fma", y, chain.get()))
            sums.at(line).store(sums.at(line).load(_FLOATS) + (even.get() + odd.get()))


def by_tiles(g: Function, p: Operands[Value], microkernel: Microkernel, stored: str) -> None:
    """Four tiles of sums at a time, or two for the last 16 of ``i``."""
    tiles = SoftwareTiles(g) if microkernel.unit.in_software else Tiles(g)
    with g.when(p.start.equals(Start.SCALED.value)):
        _rescale(g, p)
    with g.loop(0, p.columns, 2 * SIDE) as j, g.loop(0, p.length, 2 * SIDE) as i:
        is_wide = p.length - i > SIDE
        with g.when(is_wide):
            _tile_block(g, p, tiles, microkernel, i, j, across=2)
        with g.when(~is_wide):
            _tile_block(g, p, tiles, microkernel, i, j, across=1)


def _rescale(g: Function, p: Operands[Value]) -> None:
    """Late in a long row the factors are mostly 1, which changes nothing."""
    with g.loop(0, p.length * 4, 2 * _LINE_BYTES) as at:
        factors = p.factors.at(at).load(vector("float", 2 * SIDE))
        with g.when(factors.differs(1.0).intrinsic("vector.reduce.or")), g.loop(0, p.columns) as j:
            sums = p.c.at(j * p.c_pitch + at)
            sums.store(sums.load(factors.type) * factors)


def _tile_block(
    g: Function,
    p: Operands[Value],
    tiles: Tiles,
    microkernel: Microkernel,
    i: Value,
    j: Value,
    across: int,
) -> None:
    """Two tiles of sums along ``j``, by ``across`` along ``i``."""
    sums = {
        _SUMS + 2 * m + n: p.c.at((j + m * SIDE) * p.c_pitch + (i + n * SIDE) * 4)
        for m, n in product(range(2), range(across))
    }
    from_zero = p.start.equals(Start.ZERO.value)
    with g.when(from_zero):
        for tile in sums:
            tiles.zero(tile)
    with g.when(~from_zero):
        for tile, address in sums.items():
            tiles.load(tile, address, p.c_pitch)

    loaded: dict[int, int] = {}  # the term that each register holds

    def load(tile: int, term: int, address: Value, pitch: Value) -> int:
        if loaded.get(tile) != term:
            loaded[tile] = term
            streams = microkernel.streams_b and tile < _A
            (tiles.stream if streams else tiles.load)(tile, address, pitch)
        return tile

    term_pairs = packing.TERM_PAIRS[microkernel.unit.terms]
    with g.loop(0, p.depth, SIDE) as t:
        for (b_term, a_term), n, m in product(term_pairs, range(across), range(2)):
            b = p.b.at(p.b_term * b_term + (j + m * SIDE) * p.b_stride + t * 4)
            a = p.a.at(p.a_term * a_term + t * p.a_pitch + (i + n * SIDE) * 4)
            left, right = load(_B + m, b_term, b, p.b_stride), load(_A + n, a_term, a, p.a_pitch)
            tiles.multiply(_SUMS + 2 * m + n, left, right)
    for tile, address in sums.items():
        tiles.store(tile, address, p.c_pitch)

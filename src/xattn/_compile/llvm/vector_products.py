"""The microkernels that keep their sums in vector registers. `products` explains the letters."""

from xattn._compile.llvm.builder import Function, Value, Variable, vector
from xattn._compile.llvm.elementwise import SIZES, TYPES, fma
from xattn._compile.llvm.products import (
    SPARE_LINES,
    Microkernel,
    Operands,
    RegisterBlock,
    Start,
    start_factor,
)
from xattn._compile.llvm.routines import prefetch
from xattn._compile.llvm.target import Unit


def multiply_add(x: Value, y: Value, total: Value, unit: Unit) -> Value:
    return fma(x, y, total)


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
        _register_block(g, p, microkernel, i, RegisterBlock(lanes, 1, SPARE_LINES))
    if half:
        last = (p.length - 1) & -lanes
        with g.when((last >= in_spans) & (p.length - last <= half)):
            _register_block(g, p, microkernel, last, RegisterBlock(half, 1, SPARE_LINES))


def _register_block(
    g: Function, p: Operands[Value], microkernel: Microkernel, i: Value, block: RegisterBlock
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
                    total.set(microkernel.multiply_add(x, y, total.get(), microkernel.unit))
            a_row.set(a_row.get().at(p.a_pitch))
            b_row.set(b_row.get().at(p.b_step))
        for n in range(lines):
            for m in range(vectors):
                addresses[n][m].store(sums[n][m].get())

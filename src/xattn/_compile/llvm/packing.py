"""Packs the factors of a matrix unit: two bfloat16s that are next in a sum make a 32-bit word.

A buffer pairs either the neighbours along a line, or two lines. Transposing the words of the one
gives the other. Sums run in groups of `GROUP` terms, so the paired axis is padded to that with
zeros, in both factors: zero times what the memory held could be NaN.
"""

import math

from xattn._compile.llvm.builder import Function, Value, vector
from xattn._compile.llvm.elementwise import from_stored, to_stored
from xattn._compile.llvm.routines import Lines, call_routine
from xattn._compile.llvm.target import Unit

GROUP = 32
# The terms of b and of a that are multiplied, by the number of terms. Low times low is dropped.
TERM_PAIRS = {1: [(0, 0)], 2: [(0, 1), (0, 0), (1, 0)]}
_LARGEST = (2 - 2**-7) * 2.0**127  # bfloat16


def words(count: Value) -> Value:
    """Along a paired axis, with the padding."""
    return count.round_up(GROUP) >> 1


def halves(pairs: Value) -> tuple[Value, Value]:
    """The first and the second number of each word, as floats."""
    pairs = pairs.bitcast(vector("i32", pairs.bits // 32))
    return (pairs << 16).cast("bitcast", "float"), (pairs & -(2**16)).cast("bitcast", "float")


def _rounded(x: Value, y: Value, unit: Unit) -> Value:
    """The lanes of ``x`` and then those of ``y``, as the bits of the nearest bfloat16s."""
    if unit.in_software:
        return to_stored(x.join(y), "bfloat16")
    # The instruction's last operand gives the first lanes.
    both = x.function.call("<32 x bfloat>", "llvm.x86.avx512bf16.cvtne2ps2bf16.512", y, x)
    return both.cast("bitcast", "i16")


def _woven(x: Value, y: Value, lanes: int) -> Value:
    """Lane ``n`` beside lane ``lanes + n``, of ``x`` and ``y`` end to end."""
    return x.shuffle(y, [n + half for n in range(lanes) for half in (0, lanes)])


def pack(x: Value, y: Value, unit: Unit, *, pairs_lines: bool) -> list[Value]:
    """A vector of words for each term. ``y`` is the next line's vector, or the next in the line."""

    def term(x: Value, y: Value) -> Value:
        both = _rounded(x, y, unit)
        return _woven(both, both, x.lanes) if pairs_lines else both

    if unit.terms == 1:
        return [term(x, y)]
    high = term(_bounded(x), _bounded(y))
    if pairs_lines:
        high_x, high_y = halves(high)
    else:
        high_x, high_y = (from_stored(half, "bfloat16", "float32") for half in high.split())
    low = _low_term(x - high_x).join(_low_term(y - high_y))
    upper_halves = low.bitcast(vector("i16", 2 * low.lanes))
    low = upper_halves.shuffle(upper_halves, list(range(1, upper_halves.lanes, 2)))
    return [high, _woven(low, low, x.lanes) if pairs_lines else low]


def terms(x: Value, unit: Unit) -> list[Value]:
    """The floats whose sum stands for ``x`` in a product."""
    if unit.terms == 1:
        return [x]
    return [halves(term)[0] for term in pack(x, x, unit, pairs_lines=True)]


def _bounded(x: Value) -> Value:
    """What the high term is rounded from. It is never infinite.

    The other factor's low term may be zero, or of the opposite sign, which would turn inf into
    NaN. So an infinity goes into the low term, which meets only the other's high term.
    """
    is_infinite = x.intrinsic("fabs").equals(math.inf)
    return is_infinite.select(x.like(1.0).intrinsic("copysign", x), x.max(-_LARGEST).min(_LARGEST))


def _low_term(rest: Value) -> Value:
    """In the upper half of each word. It is rounded, but never up to a power of two.

    So the two terms add up to no more than a float32 holds, and that sum splits the same way.
    """
    bits = rest.cast("bitcast", "i32")
    return bits.intrinsic("umin", (bits & -(2**23)) | 0x7F7FFF) + 0x8000


def interleave(f: Function, lanes: int, source: Lines, result: Lines, *shape: Value) -> None:
    """Pair the lines of a matrix of bfloat16s. ``shape`` is its lines, and their length."""
    kind = vector("i16", lanes)

    def define(g: Function, *arguments: Value) -> None:
        source, source_pitch, result, result_pitch, lines, length = arguments
        with g.loop(0, lines.divide_up(2)) as pair, g.loop(0, length, lanes) as at:
            first = source.at(pair * source_pitch * 2 + at * 2)
            woven = _woven(first.load(kind), first.at(source_pitch).load(kind), lanes)
            result.at(pair * result_pitch + at * 4).store(woven)

    call_routine(f, "interleave", define, *source, *result, *shape)


def pad_each_line(f: Function, matrix: Lines, lines: Value, length: Value) -> None:
    """Of a matrix that pairs the neighbours along a line."""

    def define(g: Function, address: Value, pitch: Value, lines: Value, length: Value) -> None:
        kept = g.lane_numbers(GROUP) < (length % GROUP).cast("trunc", "i32").splat(GROUP)
        with g.loop(0, lines) as line:
            last = address.at(line * pitch + (length & -GROUP) * 2)
            last.store(kept.select(last.load(vector("i16", GROUP)), 0))

    with f.when((length % GROUP).differs(0)):
        call_routine(f, "pad_each_line", define, *matrix, lines, length)


def pad_with_lines(f: Function, matrix: Lines, lines: Value, length: Value) -> None:
    """Of a matrix that pairs lines. ``lines`` counts them singly."""

    def define(g: Function, address: Value, pitch: Value, lines: Value, length: Value) -> None:
        with g.loop(lines >> 1, words(lines)) as pair, g.loop(0, length, 16) as at:
            kept = (pair * 2 < lines).select(g.constant("i32", 0xFFFF), 0).splat(16)
            place = address.at(pair * pitch + at * 4)
            place.store(place.load(kept.type) & kept)

    with f.when((lines % GROUP).differs(0)):
        call_routine(f, "pad_with_lines", define, *matrix, lines, length)

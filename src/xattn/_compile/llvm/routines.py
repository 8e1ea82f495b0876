"""Routines, and moves within scratch memory. A module holds a routine once, to compile sooner."""

from collections.abc import Callable
from typing import NamedTuple

from xattn._compile.llvm.builder import Function, Value, Word, vector
from xattn._compile.llvm.elementwise import SIZES, TYPES

CACHE_LINE = 64  # bytes


class Lines(NamedTuple):
    """A matrix in scratch memory. ``pitch`` is the distance between its lines, in bytes."""

    address: Value
    pitch: Value


def scratch_type(dtype: str) -> str:
    return "i32" if dtype == "bool" else TYPES[dtype]


def read_scratch(address: Value, dtype: str, lanes: int) -> Value:
    """A vector, or with no lanes a scalar."""
    x = address.load(vector(scratch_type(dtype), lanes))
    return x < 0 if dtype == "bool" else x


def write_scratch(address: Value, x: Value) -> None:
    address.store(x.cast("sext", "i32") if x.element == "i1" else x)


def call_routine(f: Function, name: str, define: Callable[..., None], *args: Word) -> None:
    """Call the routine ``name``. On first use, ``define(function, *arguments)`` emits it."""
    values = [f.word(x) for x in args]
    if name not in f.module.declared:
        routine = f.module.function("void", name, [x.type for x in values])
        define(routine, *routine.args)
        routine.finish()
    f.call("void", name, *values)


def prefetch(address: Value) -> None:
    read, into_level_2, data = (address.function.constant("i32", n) for n in (0, 2, 1))
    address.function.call("void", "llvm.prefetch.p0", address, read, into_level_2, data)


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose each square of numbers, of which wide vectors hold several side by side.

    It swaps a square's off-diagonal quarters, then those of each quarter, down to single numbers.
    """
    square, side, lanes = list(rows), len(rows), rows[0].lanes
    for half in (2**n for n in range(side.bit_length() - 1)):
        order = [n - half + lanes if n & half else n for n in range(lanes)]
        for top in (n for n in range(side) if not n & half):
            x, y = square[top], square[top + half]
            square[top] = x.shuffle(y, order)
            square[top + half] = x.shuffle(y, [n + half for n in order])
    return square


def transpose(
    f: Function, lanes: int, dtype: str, source: Lines, result: Lines, shape: tuple[Value, Value]
) -> None:
    """In squares of one vector a side. ``shape`` is the source's: its lines, and their length."""
    element = scratch_type(dtype)
    kind, size = vector(element, lanes), SIZES[element]

    def define(g: Function, *arguments: Value) -> None:
        source, source_pitch, result, result_pitch, rows, columns = arguments
        with g.loop(0, rows, lanes) as r, g.loop(0, columns, lanes) as c:
            corner = source.at(r * source_pitch + c * size)
            square = [corner.at(source_pitch * n).load(kind) for n in range(lanes)]
            corner = result.at(c * result_pitch + r * size)
            for n, x in enumerate(transposed(square)):
                corner.at(result_pitch * n).store(x)

    call_routine(f, f"transpose_{element}", define, *source, *result, *shape)

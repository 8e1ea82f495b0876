"""The routines that move tiles. A module holds each once, which keeps compiling short.

Only `copy` and the second factor of a product touch the caller's arrays, and only within the
counts that they are given. All else works on scratch memory, which is padded to whole vectors.
"""

from collections.abc import Callable
from typing import Any

from xattn._compile.llvm.builder import Function, Value, Variable, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, from_stored, to_stored


def scratch_type(dtype: str) -> str:
    return "i32" if dtype == "bool" else TYPES[dtype]


def read_scratch(address: Value, dtype: str, lanes: int) -> Value:
    """A vector, or with no lanes a scalar."""
    kind = scratch_type(dtype)
    x = address.load(vector(kind, lanes) if lanes else kind)
    return x < 0 if dtype == "bool" else x


def write_scratch(address: Value, x: Value) -> None:
    address.store(x.cast("sext", "i32") if x.element == "i1" else x)


def call_routine(f: Function, name: str, define: Callable[..., None], *args: Any) -> None:
    """Call the routine ``name``. On first use, ``define(function, *arguments)`` emits it."""
    values = [f.word(x) for x in args]
    if name not in f.module.declared:
        routine = f.module.function("void", name, [x.type for x in values])
        define(routine, *routine.args)
        routine.finish()
    f.call("void", name, *values)


def copy(f: Function, lanes: int, mode: str, stored: str, dtype: str, *args: Any) -> None:
    """Read, write or add rows between an array and scratch memory, as ``mode`` says.

    Row ``r`` is number ``first + r`` of the array's (position, head of the group) pairs.
    """
    size, scratch_size = SIZES[STORED_AS[stored]], SIZES[scratch_type(dtype)]

    def move(outside: Value, inside: Value, count: int) -> None:
        kind = vector(STORED_AS[stored], count) if count else STORED_AS[stored]
        if mode == "read":
            write_scratch(inside, from_stored(outside.load(kind), stored, dtype))
        else:
            x = read_scratch(inside, dtype, count)
            outside.store(outside.load(kind) + x if mode == "add" else to_stored(x, stored))

    def define(g: Function, array: Value, scratch: Value, *numbers: Value) -> None:
        group_stride, row_stride, stride, groups, first, rows, columns, pitch = numbers
        position, head = Variable(first // groups), Variable(first % groups)
        in_vectors = stride.equals(size).select(columns & -lanes, 0)
        with g.loop(0, rows) as r:
            outside = array.at(position.get() * row_stride + head.get() * group_stride)
            inside = scratch.at(r * pitch)
            with g.loop(0, in_vectors, lanes) as c:
                move(outside.at(c * size), inside.at(c * scratch_size), lanes)
            with g.loop(in_vectors, columns) as c:
                move(outside.at(c * stride), inside.at(c * scratch_size), 0)
            wraps = (head.get() + 1).equals(groups)
            head.set(wraps.select(0, head.get() + 1))
            position.set(position.get() + wraps.cast("zext", "i64"))

    call_routine(f, f"{mode}_{stored}_{dtype}", define, *args)


def transposed(square: list[Value], side: int) -> list[Value]:
    """Transpose each block of ``side`` by ``side`` numbers, where each vector is a row.

    It swaps a block's off-diagonal quarters, then those of each quarter, down to single numbers.
    """
    square, lanes = list(square), len(square)
    for half in (2**n for n in range(side.bit_length() - 1)):
        order = [n - half + lanes if n & half else n for n in range(lanes)]
        for top in (n for n in range(lanes) if not n & half):
            x, y = square[top], square[top + half]
            square[top] = x.shuffle(y, order)
            square[top + half] = x.shuffle(y, [n + half for n in order])
    return square


def transpose(f: Function, lanes: int, dtype: str, *args: Any) -> None:
    """From scratch memory to scratch memory, in squares of one vector a side."""
    element = scratch_type(dtype)
    size = SIZES[element]

    def define(g: Function, source: Value, result: Value, *numbers: Value) -> None:
        source_pitch, result_pitch, rows, columns = numbers
        with g.loop(0, rows, lanes) as r, g.loop(0, columns, lanes) as c:
            corner = source.at(r * source_pitch + c * size)
            square = [
                corner.at(source_pitch * n).load(vector(element, lanes)) for n in range(lanes)
            ]
            corner = result.at(c * result_pitch + r * size)
            for n, x in enumerate(transposed(square, lanes)):
                corner.at(result_pitch * n).store(x)

    call_routine(f, f"transpose_{element}", define, *args)

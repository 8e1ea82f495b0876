"""The routines that move and multiply tiles. A module holds each once, which keeps compiling short.

Only `copy` and the second factor of `product` touch the caller's arrays, and only within the
counts that they are given. All else works on scratch memory, which is padded to whole vectors.
"""

from collections.abc import Callable
from typing import Any

from xattn._compile.llvm.builder import Function, Value, Variable, vector
from xattn._compile.llvm.elementwise import SIZES, STORED_AS, TYPES, fma, from_stored, to_stored
from xattn._compile.llvm.target import Target

# How many rows past a tile's end `product` may write, and so the room that scratch memory has.
THIN_COLUMNS = 8
# What `product` adds to.
FROM_ZERO, FROM_OLD, FROM_SCALED = range(3)


def scratch_type(dtype: str) -> str:
    return "i32" if dtype == "bool" else TYPES[dtype]


def read_scratch(address: Value, dtype: str, lanes: int) -> Value:
    """A vector, or with no lanes a scalar."""
    kind = scratch_type(dtype)
    x = address.load(vector(kind, lanes) if lanes else kind)
    return x < 0 if dtype == "bool" else x


def write_scratch(address: Value, x: Value) -> None:
    address.store(x.cast("sext", "i32") if x.element == "i1" else x)


def _call(f: Function, name: str, define: Callable[..., None], *args: Any) -> None:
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

    _call(f, f"{mode}_{stored}_{dtype}", define, *args)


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
            # Swap the off-diagonal quarters, then those of each quarter, down to single numbers.
            for half in (2**n for n in range(lanes.bit_length() - 1)):
                order = [n - half + lanes if n & half else n for n in range(lanes)]
                for top in (n for n in range(lanes) if not n & half):
                    x, y = square[top], square[top + half]
                    square[top] = x.shuffle(y, order)
                    square[top + half] = x.shuffle(y, [n + half for n in order])
            corner = result.at(c * result_pitch + r * size)
            for n, x in enumerate(square):
                corner.at(result_pitch * n).store(x)

    _call(f, f"transpose_{element}", define, *args)


def product(f: Function, target: Target, dtype: str, *args: Any) -> None:
    """``c[j, i] = start[j, i] + sum(a[t, i] * b[t, j] for t in range(depth))``, with i in lanes.

    ``b`` is broadcast from wherever it lies, with any strides, so k and v are never packed. Each
    sum is one chain in the order of ``t``, so its bits do not depend on the register block.
    """
    element, lanes = TYPES[dtype], target.lanes(dtype)
    size = SIZES[element]

    def define(g: Function, c: Value, a: Value, b: Value, factors: Value, *numbers: Value) -> None:
        c_pitch, a_pitch, b_step, b_stride, count, columns, depth, start = numbers

        def block(i: Value, width: int, vectors: int, side: int) -> None:
            """``vectors`` by ``side`` sums in registers, for each stretch of columns."""
            kind, places = vector(element, width), [(i + n * width) * size for n in range(vectors)]
            with g.loop(0, columns, side) as j:
                # Past the last column, that column is read again, into the scratch's padding.
                offsets = [(j + n).min(columns - 1) * b_stride for n in range(side)]
                homes = [[c.at((j + n) * c_pitch + at) for at in places] for n in range(side)]
                sums = [[Variable(g.constant(kind, 0.0)) for _ in places] for _ in range(side)]
                for mode in FROM_OLD, FROM_SCALED:
                    with g.when(start.equals(mode)):
                        for m, at in enumerate(places):
                            factor = factors.at(at).load(kind) if mode == FROM_SCALED else None
                            for n in range(side):
                                old = homes[n][m].load(kind)
                                sums[n][m].set(old if factor is None else old * factor)
                a_row, b_row = Variable(a.at(places[0])), Variable(b)
                with g.loop(0, depth):
                    xs = [a_row.get().at(m * width * size).load(kind) for m in range(vectors)]
                    for offset, cells in zip(offsets, sums, strict=True):
                        y = b_row.get().at(offset).load(element).splat(width)
                        for x, cell in zip(xs, cells, strict=True):
                            cell.set(fma(x, y, cell.get()))
                    a_row.set(a_row.get().at(a_pitch))
                    b_row.set(b_row.get().at(b_step))
                for row, cells in zip(homes, sums, strict=True):
                    for home, cell in zip(row, cells, strict=True):
                        home.store(cell.get())

        group = target.vectors * lanes
        grouped = (count + (lanes - 1)) // group * group
        with g.loop(0, grouped, group) as i:
            block(i, lanes, target.vectors, target.columns)
        # Decoding has few rows. Some CPUs run half of a 64-byte vector twice as fast.
        spare = lanes // 2 if target.vector_bytes == 64 else 0
        with g.loop(grouped, count - spare, lanes) as i:
            block(i, lanes, 1, THIN_COLUMNS)
        if spare:
            last = (count - 1) & -lanes
            with g.when((last >= grouped) & (count - last <= spare)):
                block(last, spare, 1, THIN_COLUMNS)

    _call(f, "product", define, *args)

"""Reads from a user's array by a vector of indices, and adds to its gradient.

Indices are cut to the array here too, since the spare lanes of a vector hold anything. Along a
tile they are often all equal, as a relative bias's are far from the diagonal, and that is fast.
"""

from typing import NamedTuple

from xattn._compile.llvm.builder import Function, Value, Variable, vector
from xattn._compile.llvm.elementwise import SIZES, TYPES, convert
from xattn._compile.llvm.routines import Lines, call_routine

_SLOTS = 128  # of sums that wait to be added; each is an index and a float64


class Flat(NamedTuple):
    """An array of one axis."""

    address: Value
    stride: Value
    last: Value  # its last index, as an int32

    def at(self, index: Value) -> Value:
        """The address of one number, or a vector of them."""
        f, spread = index.function, index.lanes
        last, stride = (x.splat(spread) if spread else x for x in (self.last, self.stride))
        offset = index.intrinsic("umin", last).cast("zext", "i64") * stride
        return f.emit(index.of("ptr"), f"getelementptr i8, {self.address}, {offset}")


def _is_uniform(index: Value) -> Value:
    return index.equals(index.shuffle(index, [0] * index.lanes)).intrinsic("vector.reduce.and")


def gather_one(table: Flat, index: Value, dtype: str) -> Value:
    """For indices that are all equal."""
    return table.at(index.lane(0)).load(TYPES[dtype]).splat(index.lanes)


def gather(table: Flat, index: Value, dtype: str) -> Value:
    f, element = index.function, TYPES[dtype]
    result = Variable(gather_one(table, index, dtype))
    with f.when(~_is_uniform(index)):
        addresses, x = table.at(index), result.get()
        for n in range(index.lanes):
            x = f.emit(x.type, f"insertelement {x}, {addresses.lane(n).load(element)}, i32 {n}")
        result.set(x)
    return result.get()


def scatter_add(
    f: Function,
    lanes: int,
    dtype: str,
    table: Flat,
    indices: Lines,
    values: Lines,
    shape: tuple[Value, Value],
) -> None:
    """Add a tile of values at a tile of indices.

    Other threads add to the same array, so terms are first summed in a small table of this
    thread's own, and each sum is added atomically.
    """
    element = TYPES[dtype]

    def flush(g: Function, slot: Value, flat: Flat) -> None:
        total = slot.at(8).load("double")
        with g.when(total.differs(0.0)):
            address = flat.at(slot.load("i32"))
            g.emit(element, f"atomicrmw fadd {address}, {convert(total, dtype)} monotonic")

    def define_add(g: Function, slots: Value, index: Value, x: Value, *flat: Value) -> None:
        slot = slots.at(((index ^ (index >> 7)) & (_SLOTS - 1)).cast("zext", "i64") * 16)
        with g.when(slot.load("i32").differs(index)):
            flush(g, slot, Flat(*flat))
            slot.store(index)
            slot.at(8).store(g.constant("double", 0.0))
        slot.at(8).store(slot.at(8).load("double") + convert(x, "float64"))

    def define(g: Function, address: Value, stride: Value, last: Value, *numbers: Value) -> None:
        indices, index_pitch, values, value_pitch, lines, count = numbers
        flat, slots = Flat(address, stride, last), g.stack(f"[{2 * _SLOTS} x i64]")
        g.call("ptr", "memset", slots, g.constant("i32", 0), 16 * _SLOTS)
        zeros = g.constant(vector(element, lanes), 0.0)
        run_index, run_sum = Variable(g.constant("i32", 0)), Variable(zeros)

        def add(index: Value, x: Value) -> None:
            call_routine(g, "add_to_slot", define_add, slots, index, x, *flat)

        with g.loop(0, lines) as line, g.loop(0, count, lanes) as first:
            at_index = indices.at(line * index_pitch + first * 4)
            at_value = values.at(line * value_pitch + first * SIZES[element])
            index = at_index.load(vector("i32", lanes))
            is_run = _is_uniform(index) & (first + lanes <= count)
            with g.when(is_run):
                with g.when(index.lane(0).differs(run_index.get())):
                    add(run_index.get(), run_sum.get().sum())
                    run_index.set(index.lane(0))
                    run_sum.set(zeros)
                run_sum.set(run_sum.get() + at_value.load(zeros.type))
            with g.when(~is_run), g.loop(0, (count - first).min(lanes)) as n:
                add(at_index.at(n * 4).load("i32"), at_value.at(n * SIZES[element]).load(element))
        add(run_index.get(), run_sum.get().sum())
        with g.loop(0, _SLOTS) as n:
            flush(g, slots.at(n * 16), flat)

    call_routine(f, "scatter_add", define, *table, *indices, *values, *shape)

"""A job: the 64-bit words by which a kernel learns of one call. `launch` writes them.

They are the `Header`, the parameters, one address for each array, and then for each array
``(fill, unit, *shape, *strides)``. Strides count ``unit`` bytes. An array at address 0 is absent:
it reads as ``fill`` everywhere, and is not written.
`JobReader` is the generated code's view of the same words.
"""

from typing import Generic, NamedTuple, TypeVar

from xattn._compile.ir import Node, Program, Ref
from xattn._compile.llvm.builder import Function, Value, Variable
from xattn._compile.llvm.elementwise import convert

# The room in scratch memory is rounded up to this many numbers, the most in any vector.
MOST_LANES = 16

N = TypeVar("N")  # an int where Python writes a job, and a `Value` where the kernel reads it


class Header(NamedTuple, Generic[N]):
    next_task: N  # the threads share the first three
    tasks_done: N
    cancelled: N
    workspace: N  # an address: zeroed memory, through which split tasks are merged
    workspace_bytes: N
    threads: N
    tasks: N
    rank: N  # of every array
    # A set holds the items that add to the same numbers (backward), or that panels are cut from.
    shared_axes: N  # a bit for each leading axis that lies within a set
    item_sets: N
    set_size: N  # the items in each set
    splits: N  # the tasks that share a block's keys (forward), or a set's work (backward)
    block_rows: N
    panel_rows: N  # of the blocks that share each tile: see `walk`
    panel_items: N  # or the items, of one block each, that take turns at each tile
    item_axis: N  # along which those lie
    tile_keys: N
    chunk_tiles: N  # the tiles that are folded before a merge
    groups: N
    queries: N
    keys: N
    depth: N
    width: N


def header_field(job: Value, name: str) -> Value:
    """The address of a field."""
    return job.at(8 * Header._fields.index(name))


def first_address(program: Program) -> int:
    """The number of the word that holds the first array's address."""
    return len(Header._fields) + len(program.parameters)


class Place(NamedTuple):
    """Where the current item and key head of an array lie. Strides are in bytes."""

    address: Value
    item_stride: Value  # along `Header.item_axis`
    group_stride: Value
    row_stride: Value
    column_stride: Value


class JobReader:
    def __init__(self, f: Function, job: Value, program: Program) -> None:
        self.f, self.job, self.program = f, job, program
        self.header = Header(*(header_field(job, name).load("i64") for name in Header._fields))
        self.parameters = {
            node: self._parameter(n, node) for n, node in enumerate(program.parameters)
        }
        self.addresses = job.at(8 * first_address(program))
        self.places = f.stack(f"[{len(Place._fields) * len(program.refs)} x i64]")
        with f.loop(0, len(program.refs)) as n:
            axes = self.header.item_axis, *[self.header.rank - last for last in (3, 2, 1)]
            for word, axis in enumerate(axes, start=1):
                self._place(n).at(8 * word).store(self._stride(n, axis))
        self.item = f.word(0)  # within the panel, for the code that is being emitted

    def _parameter(self, n: int, node: Node) -> Value:
        word = self.job.at(8 * (len(Header._fields) + n))
        if node.dtype == "int32":
            return word.load("i64").cast("trunc", "i32")
        return convert(word.load("double"), node.dtype)

    def _description(self, n: Value) -> Value:
        return self.addresses.at((n * (self.header.rank * 2 + 2) + len(self.program.refs)) * 8)

    def _size(self, n: Value, axis: Value) -> Value:
        return self._description(n).at((axis + 2) * 8).load("i64")

    def _stride(self, n: Value, axis: Value) -> Value:
        words = self._description(n)
        stride = words.at((axis + self.header.rank + 2) * 8).load("i64") * words.at(8).load("i64")
        present = self.addresses.at(n * 8).load("i64").differs(0)
        return (present & (self._size(n, axis) > 1)).select(stride, 0)

    def _place(self, n: Value) -> Value:
        return self.places.at(n * (8 * len(Place._fields)))

    def go_to(self, item_set: Value, member: Value) -> None:
        """Make `place` point to one item and key head.

        ``member`` counts along the shared axes, and ``item_set`` along the others.
        """
        f, count, leading = self.f, len(self.program.refs), self.header.rank - 3
        with f.loop(0, count) as n:
            address = self.addresses.at(n * 8).load("ptr")
            self._place(n).store(address.equals(0).select(self._description(n), address))
        set_rest, member_rest = Variable(item_set), Variable(member)
        with f.loop(0, leading) as step:
            axis = leading - 1 - step
            size, shared = self._size(f.word(0), axis), ((self.header.shared_axes >> axis) & 1) > 0
            rest = shared.select(member_rest.get(), set_rest.get())
            set_rest.set(shared.select(set_rest.get(), rest // size))
            member_rest.set(shared.select(rest // size, member_rest.get()))
            with f.loop(0, count) as n:
                moved = self._place(n).load("ptr").at(rest % size * self._stride(n, axis))
                self._place(n).store(moved)

    def size(self, ref: Ref, axis: int) -> Value:
        """``axis`` counts from the end, and is negative."""
        return self._size(self.f.word(self.program.refs.index(ref)), self.header.rank + axis)

    def last_index(self, ref: Ref) -> Value:
        """Along the last axis."""
        return (self.size(ref, -1) - 1).cast("trunc", "i32")

    def is_present(self, ref: Ref) -> Value:
        return self.addresses.at(8 * self.program.refs.index(ref)).load("i64").differs(0)

    def place(self, ref: Ref) -> Place:
        words = self._place(self.f.word(self.program.refs.index(ref)))
        strides = [words.at(8 * n).load("i64") for n in range(1, len(Place._fields))]
        return Place(words.load("ptr").at(self.item * strides[0]), *strides)

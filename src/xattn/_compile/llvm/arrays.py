"""The caller's arrays, at the current block and tile. Nothing else computes an address in them."""

from typing import Generic, Literal, NamedTuple

from xattn._compile.ir import KEYS, ROWS, Ref
from xattn._compile.llvm.builder import Function, Value, Variable, W, Word, vector
from xattn._compile.llvm.elementwise import PACKED, SIZES, STORED_AS, from_stored, to_stored
from xattn._compile.llvm.job import JobReader
from xattn._compile.llvm.routines import call_routine, read_scratch, scratch_type, write_scratch
from xattn._compile.llvm.scratch import Cursor, View
from xattn._compile.llvm.tables import Flat

Direction = Literal["read", "write", "add"]


class Strided(NamedTuple):
    """A matrix in memory. Strides are in bytes, by axis."""

    address: Value
    strides: dict[str | None, Value]
    dtype: str


class Arrays:
    def __init__(self, f: Function, job: JobReader, cursor: Cursor, lanes: int) -> None:
        self.f, self.job, self.cursor, self.lanes = f, job, cursor, lanes

    def scalar(self, ref: Ref, dtype: str) -> Value:
        stored = self.job.place(ref).address.load(STORED_AS[ref.dtype])
        return from_stored(stored, ref.dtype, dtype)

    def table(self, ref: Ref) -> Flat:
        place = self.job.place(ref)
        return Flat(place.address, place.column_stride, self.job.last_index(ref))

    def in_place(self, ref: Ref) -> Strided:
        """The tile of k or v, for a product that reads it where it lies."""
        place = self.job.place(ref)
        address = place.address.at(self.cursor.first[KEYS] * place.row_stride)
        strides = {KEYS: place.row_stride, ref.axes[1]: place.column_stride}
        return Strided(address, strides, ref.dtype)

    def copy(self, direction: Direction, ref: Ref, view: View, dtype: str) -> None:
        """Read, write or add to the block or tile of ``ref``. ``view`` holds it as ``dtype``."""
        (rows, columns), place = ref.axes, self.job.place(ref)
        first, count = self.cursor.first, self.cursor.count
        first_column = first[KEYS] if columns == KEYS else self.f.word(0)
        arguments: _Copy[Word] = _Copy(
            array=place.address.at(first_column * place.column_stride),
            group_stride=place.group_stride,
            row_stride=place.row_stride,
            column_stride=place.column_stride,
            groups=self.job.header.groups if rows == ROWS else 1,
            first_row=first[rows] if rows else 0,
            rows=count[rows] if rows else 1,
            columns=count[columns] if columns else 1,
            scratch=view.address,
            pitch=view.pitch if columns else view.itemsize,
        )

        def define(g: Function, *values: Value) -> None:
            lanes = self.lanes * (2 if dtype == PACKED else 1)
            _copy_rows(g, _Copy(*values), lanes, direction, ref.dtype, dtype)

        call_routine(self.f, f"{direction}_{ref.dtype}_{dtype}", define, *arguments)


class _Copy(NamedTuple, Generic[W]):
    """Row ``r`` is number ``first_row + r`` of the array's pairs (position, head of the group)."""

    array: W
    group_stride: W
    row_stride: W
    column_stride: W
    groups: W
    first_row: W
    rows: W
    columns: W
    scratch: W
    pitch: W


def _copy_rows(
    g: Function, p: _Copy[Value], lanes: int, direction: Direction, stored: str, dtype: str
) -> None:
    size, scratch_size = SIZES[STORED_AS[stored]], SIZES[scratch_type(dtype)]

    def move(outside: Value, inside: Value, count: int) -> None:
        kind = vector(STORED_AS[stored], count)
        if direction == "read":
            write_scratch(inside, from_stored(outside.load(kind), stored, dtype))
        else:
            x = read_scratch(inside, dtype, count)
            outside.store(outside.load(kind) + x if direction == "add" else to_stored(x, stored))

    position, head = Variable(p.first_row // p.groups), Variable(p.first_row % p.groups)
    in_vectors = p.column_stride.equals(size).select(p.columns & -lanes, 0)
    with g.loop(0, p.rows) as r:
        outside = p.array.at(position.get() * p.row_stride + head.get() * p.group_stride)
        inside = p.scratch.at(r * p.pitch)
        with g.loop(0, in_vectors, lanes) as c:
            move(outside.at(c * size), inside.at(c * scratch_size), lanes)
        with g.loop(in_vectors, p.columns) as c:
            move(outside.at(c * p.column_stride), inside.at(c * scratch_size), 0)
        wraps = (head.get() + 1).equals(p.groups)
        head.set(wraps.select(0, head.get() + 1))
        position.set(position.get() + wraps.cast("zext", "i64"))

"""The caller's arrays, at the current block and tile. Nothing else computes an address in them."""

from collections.abc import Iterator
from typing import Generic, Literal, NamedTuple

from xattn._compile.ir import KEYS, ROWS, Ref
from xattn._compile.llvm.builder import Function, Value, Variable, W, Word, vector
from xattn._compile.llvm.elementwise import PACKED, SIZES, STORED_AS, from_stored, to_stored
from xattn._compile.llvm.job import JobReader
from xattn._compile.llvm.pages import list_paged_keys, list_strided_keys, spread_over_items
from xattn._compile.llvm.routines import (
    CACHE_LINE,
    call_routine,
    prefetch,
    read_scratch,
    scratch_type,
    write_scratch,
)
from xattn._compile.llvm.scratch import Cursor, Keys, View
from xattn._compile.llvm.tables import Flat

Direction = Literal["read", "write", "add"]

KEYS_AHEAD = 64  # how far a reader of k or v prefetches
_MOST_PREFETCHED = 1024  # bytes of one key


class Strided(NamedTuple):
    """A matrix in memory. Strides are in bytes, by axis."""

    address: Value
    strides: dict[str | None, Value]
    dtype: str


class KeyList(NamedTuple):
    """Scratch memory with an address for each key of a tile, and one to prefetch beside it."""

    keys: Value
    ahead: Value


class CallerArrays:
    def __init__(
        self, f: Function, job: JobReader, cursor: Cursor, lanes: int, key_list: KeyList
    ) -> None:
        self.f, self.job, self.cursor, self.lanes = f, job, cursor, lanes
        self._key_list = key_list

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

    def list_keys(self, matrix: Ref | Strided, count: Value) -> KeyList:
        """Where each key lies. The list holds until the next is made."""
        f, header, found = self.f, self.job.header, self._key_list
        items = header.panel_items
        if isinstance(matrix, Strided):  # it is in the cache already
            list_strided_keys(f, matrix.address, matrix.strides[KEYS], count, found.keys)
            return KeyList(found.keys, found.keys)

        def list_from(skipped: Word, keys: Value, result: Value) -> None:
            first, place = self.cursor.first[KEYS] + skipped, self.job.place(matrix)
            if matrix.paged:
                assert self.cursor.sequence is not None
                list_paged_keys(self.job, matrix, self.cursor.sequence, first, keys, result)
            else:
                start = place.address.at(first * place.row_stride)
                list_strided_keys(f, start, place.row_stride, keys, result)

        with f.when(items.equals(1)):
            list_from(KEYS_AHEAD, count, found.ahead)
        with f.when(items > 1):
            # Each of a panel's items prefetches its share of the next tile for all of them, in the
            # order of memory.
            share, stride = count.divide_up(items), self.job.place(matrix).item_stride
            list_from(self.job.item * share + header.tile_keys, share, found.keys)
            spread_over_items(
                f, found.keys, stride * self.job.item, stride, items, count, found.ahead
            )
        list_from(0, count, found.keys)
        return found

    def prefetch(self, keys: Keys) -> None:
        """These rows of k, v and their gradients. Pages are fetched as they are read."""
        for ref in self.job.program.refs:
            if ref.axes[0] == KEYS and (columns := ref.axes[1]) and not ref.paged:
                place, size = self.job.place(ref), SIZES[STORED_AS[ref.dtype]]
                first = place.address.at(keys.start * place.row_stride)
                shape = keys.stop - keys.start, self.cursor.count[columns] * size
                call_routine(
                    self.f, "prefetch_rows", _prefetch_rows, first, place.row_stride, *shape
                )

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

        key_list = self.list_keys(ref, count[KEYS]) if ref.paged else ()

        def define(g: Function, *values: Value) -> None:
            p, listed = _Copy(*values[: len(arguments)]), values[len(arguments) :]
            rows = _listed_rows(g, p, KeyList(*listed)) if listed else _rows(g, p)
            lanes = self.lanes * (2 if dtype == PACKED else 1)
            _copy_rows(g, p, rows, lanes, direction, ref.dtype, dtype)

        name = f"{direction}_{'pages_' if ref.paged else ''}{ref.dtype}_{dtype}"
        call_routine(self.f, name, define, *arguments, *key_list)


def _prefetch_rows(g: Function, first: Value, stride: Value, rows: Value, size: Value) -> None:
    with g.loop(0, rows) as row, g.loop(0, size, CACHE_LINE) as at:
        prefetch(first.at(row * stride + at))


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


def _rows(g: Function, p: _Copy[Value]) -> Iterator[tuple[Value, Value]]:
    """Loop over the rows. Give each one's number, and its address in the array."""
    position, head = Variable(p.first_row // p.groups), Variable(p.first_row % p.groups)
    with g.loop(0, p.rows) as r:
        yield r, p.array.at(position.get() * p.row_stride + head.get() * p.group_stride)
        wraps = (head.get() + 1).equals(p.groups)
        head.set(wraps.select(0, head.get() + 1))
        position.set(position.get() + wraps.cast("zext", "i64"))


def _listed_rows(g: Function, p: _Copy[Value], key_list: KeyList) -> Iterator[tuple[Value, Value]]:
    """The same for keys in pages. The CPU cannot guess where the next page lies, so it is told."""
    row_bytes = (p.columns * p.column_stride).max(1).min(_MOST_PREFETCHED)
    with g.loop(0, p.rows) as r:
        ahead = key_list.ahead.at(r * 8).load("ptr")
        with g.loop(0, row_bytes, CACHE_LINE) as offset:
            prefetch(ahead.at(offset))
        yield r, key_list.keys.at(r * 8).load("ptr")


def _copy_rows(
    g: Function,
    p: _Copy[Value],
    rows: Iterator[tuple[Value, Value]],
    lanes: int,
    direction: Direction,
    stored: str,
    dtype: str,
) -> None:
    size, scratch_size = SIZES[STORED_AS[stored]], SIZES[scratch_type(dtype)]

    def move(outside: Value, inside: Value, count: int) -> None:
        kind = vector(STORED_AS[stored], count)
        if direction == "read":
            write_scratch(inside, from_stored(outside.load(kind), stored, dtype))
        else:
            x = read_scratch(inside, dtype, count)
            outside.store(outside.load(kind) + x if direction == "add" else to_stored(x, stored))

    in_vectors = p.column_stride.equals(size).select(p.columns & -lanes, 0)
    for r, outside in rows:
        inside = p.scratch.at(r * p.pitch)
        with g.loop(0, in_vectors, lanes) as c:
            move(outside.at(c * size), inside.at(c * scratch_size), lanes)
        with g.loop(in_vectors, p.columns) as c:
            move(outside.at(c * p.column_stride), inside.at(c * scratch_size), 0)

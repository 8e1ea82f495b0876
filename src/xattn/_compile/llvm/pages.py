"""Lists the addresses of a tile's keys, which in a pool have no one stride."""

from typing import Generic, NamedTuple

from xattn._compile.ir import Ref
from xattn._compile.llvm.builder import Function, Value, Variable, W, Word
from xattn._compile.llvm.elementwise import STORED_AS
from xattn._compile.llvm.job import JobReader
from xattn._compile.llvm.routines import call_routine


class _Lookup(NamedTuple, Generic[W]):
    result: W
    first_key: W
    keys: W
    pool: W
    page_stride: W
    slot_stride: W
    pages: W
    page_size: W
    entries: W  # the sequence's row of the block table
    entry_stride: W
    width: W


def list_paged_keys(
    job: JobReader, pool: Ref, sequence: Value, first_key: Value, keys: Value, result: Value
) -> None:
    """Every address lies in the pool, whatever the table holds, and for keys beyond it too."""
    table, k = job.program.ref("block_table"), job.program.ref("k")
    assert table and k
    place, row = job.place(pool), job.place(table)
    arguments: _Lookup[Word] = _Lookup(
        result=result,
        first_key=first_key,
        keys=keys,
        pool=place.address,
        page_stride=place.group_stride,
        slot_stride=place.row_stride,
        pages=job.size(k, -3),  # a scale may be broadcast
        page_size=job.size(k, -2),
        entries=row.address.at(sequence * row.row_stride),
        entry_stride=row.column_stride,
        width=job.size(table, -1),
    )

    def define(g: Function, *values: Value) -> None:
        _look_up(g, _Lookup(*values), STORED_AS[table.dtype])

    call_routine(job.f, "list_paged_keys", define, *arguments)


def _look_up(g: Function, p: _Lookup[Value], entry_type: str) -> None:
    stop = p.first_key + p.keys
    with g.loop(p.first_key // p.page_size, stop.divide_up(p.page_size)) as column:
        entry = p.entries.at(column.min(p.width - 1) * p.entry_stride).load(entry_type)
        page = entry if entry_type == "i64" else entry.cast("sext", "i64")
        page_start = column * p.page_size
        start = page_start.max(p.first_key)
        in_pool = page.intrinsic("umin", p.pages - 1) * p.page_stride
        address = Variable(p.pool.at(in_pool + (start - page_start) * p.slot_stride))
        with g.loop(start - p.first_key, (page_start + p.page_size).min(stop) - p.first_key) as n:
            p.result.at(n * 8).store(address.get())
            address.set(address.get().at(p.slot_stride))


def list_strided_keys(f: Function, first: Value, stride: Value, keys: Value, result: Value) -> None:
    def define(g: Function, first: Value, stride: Value, keys: Value, result: Value) -> None:
        with g.loop(0, keys) as n:
            result.at(n * 8).store(first.at(n * stride))

    call_routine(f, "list_strided_keys", define, first, stride, keys, result)


def spread_over_items(
    f: Function, keys: Value, back: Value, stride: Value, items: Value, count: Value, result: Value
) -> None:
    """List ``count`` addresses: for each of ``keys``, each item's, from ``back`` bytes back."""

    def define(g: Function, *arguments: Value) -> None:
        keys, back, stride, items, count, result = arguments
        with g.loop(0, count.divide_up(items)) as key:
            first, start = keys.at(key * 8).load("ptr").at(g.word(0) - back), key * items
            with g.loop(0, items.min(count - start)) as item:
                result.at((start + item) * 8).store(first.at(item * stride))

    call_routine(f, "spread_over_items", define, keys, back, stride, items, count, result)

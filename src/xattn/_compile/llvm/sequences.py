"""Cuts an item's rows into panels. Where sequences are packed, no panel spans two of them.

Sequence ``b``'s panels are numbered from ``its first row // height + b``. That leaves room for all
of them and takes no table, at the price of some numbers whose panels are empty::

    row       0 1 2 3 4 5 6 7 8 9      height 4
    sequence  0 1 1 1 1 1 1 1 1 2
    panel     0 1 1 1 1 2 2 2 2 4      panel 3 is empty
"""

from typing import NamedTuple

from xattn._compile.llvm.builder import Value, Variable
from xattn._compile.llvm.job import JobReader


class Panel(NamedTuple):
    first_row: Value
    end_row: Value
    sequence: Value
    first_key: Value  # of the sequence


def count_panels(job: JobReader) -> Value:
    """Of one item. `tasks` counts them in the same way."""
    header, cu_seqlens = job.header, job.program.sequences()
    panels = (header.queries * header.groups).divide_up(header.panel_rows)
    return panels if cu_seqlens is None else panels + job.size(cu_seqlens, -1) - 2


def find_panel(job: JobReader, number: Value) -> Panel:
    """Bounds come from the caller, so they are cut to the arrays here."""
    f, header, cu_seqlens = job.f, job.header, job.program.sequences()
    height, zero = header.panel_rows, f.word(0)
    if cu_seqlens is None:
        first = number * height
        return Panel(first, (first + height).min(header.queries * header.groups), zero, zero)
    bounds = job.place(cu_seqlens)

    def first_row(sequence: Value) -> Value:
        query = _load(bounds.address.at(sequence * bounds.column_stride))
        return query.max(0).min(header.queries) * header.groups

    low, high = Variable(zero), Variable(job.size(cu_seqlens, -1) - 1)
    with f.repeat() as found:
        f.leave(high.get() - low.get() <= 1, found)
        middle = (low.get() + high.get()) >> 1
        has_begun = first_row(middle) // height + middle <= number
        low.set(has_begun.select(middle, low.get()))
        high.set(has_begun.select(high.get(), middle))
    sequence = low.get()
    start, stop = first_row(sequence), first_row(sequence + 1)
    first = start + (number - start // height - sequence).max(0) * height
    return Panel(first, (first + height).min(stop), sequence, _first_key(job, start))


def _first_key(job: JobReader, row: Value) -> Value:
    origin, header = job.program.ref("origin"), job.header
    assert origin
    place, query = job.place(origin), (row // header.groups).min(header.queries - 1)
    first = job.f.word(0) - _load(place.address.at(query * place.row_stride))
    return first.max(0).min(header.keys)


def _load(address: Value) -> Value:
    return address.load("i32").cast("sext", "i64")

"""Finds a program's block of rows among packed sequences, on the device."""

from xattn._compile.ir import ROWS, Program
from xattn._compile.triton.function import Place
from xattn._compile.triton.source import Source


def go_to_sequence(s: Source, program: Program, block: str) -> None:
    """Go to a block that lies within one sequence, and to that sequence's row of the table.

    Sequence ``b``'s blocks are numbered from ``its first row // height + b``. That leaves room for
    all of them and takes no table, at the price of some numbers whose blocks are empty.
    """
    cu_seqlens, table, height = program.sequences(), program.ref("block_table"), s.config.rows
    assert cu_seqlens is not None
    block, bounds = s.let(block, "block"), s.let(s.address(cu_seqlens), "bounds")

    def first_row(sequence: str) -> str:
        query = f"tl.load({bounds} + ({sequence}) * {s.stride(cu_seqlens, -1)})"
        return f"tl.minimum(tl.maximum({query}, 0), {s.number('queries')}) * {s.variant.groups}"

    low = s.let(f"{block} * 0", "sequence")
    high = s.let(f"{low} + tl.cast({s.number('sequences')}, tl.int32)", "high")
    with s.block(f"while {high} - {low} > 1"):
        middle = s.let(f"({low} + {high}) // 2", "middle")
        has_begun = s.let(f"{first_row(middle)} // {height} + {middle} <= {block}")
        s.line(f"{low} = tl.where({has_begun}, {middle}, {low})")
        s.line(f"{high} = tl.where({has_begun}, {high}, {middle})")

    start, stop = s.let(first_row(low), "start"), s.let(first_row(f"{low} + 1"), "stop")
    first = s.let(f"{start} + tl.maximum({block} - {start} // {height} - {low}, 0) * {height}")
    within = s.let(f"tl.arange(0, {height})", ROWS)
    s.places[ROWS] = Place(first, within, s.let(f"{within} < {stop} - {first}", "inside"))
    if table is not None:
        s.table_row = s.let(f"{s.address(table)} + {low} * {s.stride(table, -2)}", "table_row")
        s.table_stride = s.stride(table, -1)

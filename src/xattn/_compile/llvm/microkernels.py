"""The table of microkernels, by unit.

Those of one unit make each sum in one order, so a decoded row has the bits of its prefill row.
"""

from functools import partial

from xattn._compile.llvm import amx, avx512_bf16, few_rows, vector_products
from xattn._compile.llvm.products import Microkernel, Microkernels, RegisterBlock
from xattn._compile.llvm.target import Target

_STORED = "float64", "float32", "float16", "bfloat16", "int8", "float8_e4m3fn"
_FEW = 4  # rows


def microkernels(target: Target, dtype: str) -> Microkernels:
    lanes, unit = target.lanes(dtype), target.unit
    general = Microkernel(
        "by_broadcasts",
        vector_products.by_broadcasts,
        unit,
        dtype,
        RegisterBlock(lanes, target.vectors, target.columns),
        b_lane="t",
        reads=[dtype],
        multiply_add=vector_products.multiply_add,
        dot=vector_products.dot,
    )
    if unit.name == "amx":
        block = RegisterBlock(amx.SIDE, vectors=2, lines=2 * amx.SIDE)
        tiles = general._replace(name="by_tiles", define=amx.by_tiles, block=block, dot=amx.dot)
        return Microkernels([], tiles)
    if unit.name == "avx512-bf16":
        # Lines past a block's last group of keys belong to other blocks, so these divide a group.
        block = general.block._replace(lines=4)
        general = general._replace(
            block=block, multiply_add=avx512_bf16.multiply_add, dot=avx512_bf16.dot
        )
    for_few = partial(general._replace, reads=_STORED, most_rows=_FEW)
    for_few_rows = [
        for_few(
            name="few_rows_by_squares",
            define=few_rows.by_squares,
            block=RegisterBlock(lanes, vectors=1, lines=_FEW),
            b_lane="t",
        ),
        for_few(
            name="few_rows_by_lines",
            define=few_rows.by_lines,
            block=RegisterBlock(lanes, target.vectors, lines=_FEW),
            b_lane="j",
        ),
    ]
    return Microkernels(for_few_rows, general)

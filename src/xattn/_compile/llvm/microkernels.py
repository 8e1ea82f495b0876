"""The table of microkernels, by unit. A product takes the first that it fits.

Those of one unit make each sum in one order, so a decoded row has the bits of its prefill row.
"""

from functools import partial

from xattn._compile.llvm import amx, avx512_bf16, few_rows, vector_products
from xattn._compile.llvm.products import Block, Microkernel
from xattn._compile.llvm.target import Target

_STORED = "float64", "float32", "float16", "bfloat16", "int8", "float8_e4m3fn"
_FEW = 4  # rows


def microkernels(target: Target, dtype: str) -> list[Microkernel]:
    lanes, unit = target.lanes(dtype), target.unit
    general = Microkernel(
        "product",
        vector_products.by_broadcasts,
        unit,
        dtype,
        Block(lanes, target.vectors, target.columns),
        b_lane="t",
        reads=[dtype],
        multiply_add=vector_products.multiply_add,
        dot=vector_products.dot,
    )
    if unit.name == "amx":
        block = Block(amx.SIDE, vectors=2, lines=2 * amx.SIDE)
        return [general._replace(define=amx.by_tiles, block=block, dot=amx.dot)]
    if unit.name == "avx512-bf16":
        general = general._replace(multiply_add=avx512_bf16.multiply_add, dot=avx512_bf16.dot)
    for_few = partial(general._replace, reads=_STORED, most_rows=_FEW)
    return [
        for_few(
            name="few_rows_by_squares",
            define=few_rows.by_squares,
            block=Block(lanes, vectors=1, lines=_FEW),
            b_lane="t",
        ),
        for_few(
            name="few_rows_by_lines",
            define=few_rows.by_lines,
            block=Block(lanes, target.vectors, lines=_FEW),
            b_lane="j",
        ),
        general,
    ]

"""The table of microkernels, by unit.

Those of one unit make each sum in one order, so a decoded row has the bits of its prefill row.
"""

from xattn._compile.llvm import amx, avx512_bf16, few_rows, vector_products
from xattn._compile.llvm.products import Microkernel, Microkernels, RegisterBlock
from xattn._compile.llvm.target import Target

_EXACT_IN_BFLOAT16 = "bfloat16", "int8", "float8_e4m3fn"
_STORED = "float64", "float32", "float16", *_EXACT_IN_BFLOAT16
_FEW = 4  # rows at a time


def microkernels(target: Target, dtype: str) -> Microkernels:
    general = _general(target, dtype)
    if target.unit.terms > 1:  # to split k and v as they are read would cost more than it saves
        return Microkernels([], general)
    lanes = target.lanes(dtype)
    for_few = general._replace(
        reads=_EXACT_IN_BFLOAT16 if general.on_matrix_unit else _STORED,
        # Beyond this many, the general one is the faster, though it leaves lanes idle.
        most_rows=_FEW if target.unit.name == "amx" else max(_FEW, lanes // 2),
    )
    by_squares = for_few._replace(
        name="few_rows_by_squares",
        define=few_rows.by_squares,
        block=RegisterBlock(lanes, vectors=1, lines=_FEW),
        b_lane="t",
    )
    by_lines = for_few._replace(
        name="few_rows_by_lines",
        define=few_rows.by_lines,
        block=RegisterBlock(lanes, target.vectors, lines=_FEW),
        b_lane="j",
    )
    return Microkernels([by_squares, by_lines], general)


def _general(target: Target, dtype: str) -> Microkernel:
    block = RegisterBlock(target.lanes(dtype), target.vectors, target.columns)
    plain = Microkernel(
        "by_broadcasts",
        vector_products.by_broadcasts,
        target.unit,
        dtype,
        block,
        reads=[dtype],
        multiply_add=vector_products.multiply_add,
    )
    if target.unit.name == "amx":
        return plain._replace(
            name="by_tiles",
            define=amx.by_tiles,
            block=RegisterBlock(amx.SIDE, vectors=2, lines=2 * amx.SIDE),
            reads=(),
            streams_b=True,
        )
    if target.unit.name == "avx512-bf16":
        return plain._replace(
            # The lines must divide a group of keys: those past a block's last are another block's.
            block=block._replace(lines=4),
            reads=(),
            multiply_add=avx512_bf16.multiply_add,
        )
    return plain

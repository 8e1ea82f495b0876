"""The table of microkernels. A product takes the first that it fits."""

from xattn._compile.llvm import vector_products
from xattn._compile.llvm.products import Block, FewRows, Microkernel
from xattn._compile.llvm.target import Target

_FLOATS = "float64", "float32", "float16", "bfloat16"
_FEW = 4  # rows


def microkernels(target: Target, dtype: str) -> list[Microkernel]:
    """Each makes a sum as one chain in the order of ``t``, so they all give the same bits."""
    lanes = target.lanes(dtype)
    return [
        Microkernel(
            "few_rows_by_squares",
            vector_products.by_squares,
            dtype,
            Block(lanes, vectors=1, lines=_FEW),
            reads=_FLOATS,
            few_rows=FewRows(_FEW, contiguous="t"),
        ),
        Microkernel(
            "few_rows_by_lines",
            vector_products.by_lines,
            dtype,
            Block(lanes, target.vectors, lines=_FEW),
            reads=_FLOATS,
            few_rows=FewRows(_FEW, contiguous="j"),
        ),
        Microkernel(
            "product",
            vector_products.by_broadcasts,
            dtype,
            Block(lanes, target.vectors, target.columns),
            reads=[dtype],
        ),
    ]

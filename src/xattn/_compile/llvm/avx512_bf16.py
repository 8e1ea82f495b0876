"""AVX512-BF16: one instruction adds a word's two products to each lane, as two FMAs would."""

from xattn._compile.llvm import packing
from xattn._compile.llvm.builder import Value, vector
from xattn._compile.llvm.target import Unit


def multiply_add(x: Value, y: Value, total: Value, unit: Unit) -> Value:
    """``x`` and ``y`` hold packed words. The second of each pair is added first."""
    if unit.in_software:
        (first_x, second_x), (first_y, second_y) = packing.halves(x), packing.halves(y)
        return first_x.intrinsic("fma", first_y, second_x.intrinsic("fma", second_y, total))
    pairs = [z.bitcast(vector("bfloat", 2 * z.lanes)) for z in (x, y)]
    return x.function.call(total.type, f"llvm.x86.avx512bf16.dpbf16ps.{x.bits}", total, *pairs)

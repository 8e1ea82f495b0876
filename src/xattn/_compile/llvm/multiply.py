"""Emits the IR's products: finds each one's factors in memory, and picks its routine."""

from typing import TYPE_CHECKING, Any

from xattn._compile.ir import KEYS, ROWS, Node
from xattn._compile.llvm import products
from xattn._compile.llvm.builder import Value
from xattn._compile.llvm.scratch import Buffer

if TYPE_CHECKING:
    from xattn._compile.llvm.tiles import Tiles

_KEYS_AHEAD = 64  # how far a product with few rows prefetches


def multiply(tiles: "Tiles", node: Node, result: Buffer, start: int, factors: Buffer) -> None:
    f, inner, lane, other = tiles.f, node.detail, result.lane, result.other
    assert other
    in_lanes, broadcast = node.args if lane in node.args[0].axes else node.args[::-1]
    a = tiles.buffer(in_lanes, lane)

    def operands(b: Value, strides: dict[Any, Any]) -> products.Operands:
        return products.Operands(
            result.address, a.address, b, factors.address, result.pitch, a.pitch,
            strides[inner], strides[other], f.word(strides.get(KEYS, 0)) * _KEYS_AHEAD,
            tiles.count[lane], tiles.count[other], tiles.count[inner], start,
        )  # fmt: skip

    def from_scratch() -> products.Operands:
        b = tiles.buffer(broadcast)
        return operands(b.address, {b.lane: b.itemsize, b.other: b.pitch})

    ref = broadcast.detail if broadcast.op == "load" and broadcast.varies else None
    if ref is None:
        stored, direct = tiles.dtype, from_scratch()
    else:
        place = tiles.scratch.job.place(ref)
        b = place.address.at(tiles.scratch.first[KEYS] * place.row_stride)
        stored = ref.dtype
        direct = operands(b, {KEYS: place.row_stride, ref.axes[1]: place.column_stride})

    def in_general() -> None:
        given = direct if stored == tiles.dtype else from_scratch()
        products.product(f, tiles.target, tiles.dtype, given)

    along_depth = inner != KEYS
    if not (tiles.decodes and lane == ROWS and along_depth == (start == products.FROM_ZERO)):
        return in_general()
    few_rows = products.FewRows(tiles.target, tiles.dtype, stored, along_depth=along_depth)
    fits = few_rows.fits(direct)
    with f.when(fits):
        few_rows.call(f, direct)
    with f.when(~fits), tiles.scope():
        in_general()


def accumulate(tiles: "Tiles", state: Node, update: Node, home: Buffer) -> bool:
    """If ``update`` is ``state + x @ y`` or ``state * column + x @ y``, do that in place."""
    if update.op != "add" or update.args[1].op != "matmul":
        return False
    old, product = update.args
    if old is state:
        multiply(tiles, product, home, products.FROM_OLD, home)
    elif old.op == "multiply" and old.args[0] is state and old.args[1].axes == (home.lane,):
        multiply(tiles, product, home, products.FROM_SCALED, tiles.buffer(old.args[1]))
    else:
        return False
    return True

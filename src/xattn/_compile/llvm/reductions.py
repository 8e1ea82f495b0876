"""Emits the IR's reductions, each fused with the elementwise steps that feed it."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xattn._compile.ir import ROWS, Node
from xattn._compile.llvm import fusion, routines
from xattn._compile.llvm.builder import Value, Variable, vector
from xattn._compile.llvm.elementwise import TYPES, fma
from xattn._compile.llvm.scratch import Buffer

if TYPE_CHECKING:
    from xattn._compile.llvm.tiles import Evaluate, Index, Tiles

# For each reduction: its first value, its step, and LLVM's name for that step across lanes.
_FOLDS: dict[str, tuple[Any, Callable[[Value, Value], Value], str]] = {
    "sum": (0.0, operator.add, "fadd"),
    "max": (-math.inf, Value.max, "fmax"),
    "all": (1, operator.and_, "and"),
    "any": (0, operator.or_, "or"),
    "least": (2**31 - 1, Value.min, "smin"),
    "greatest": (-(2**31), Value.max, "smax"),
}


def reduce(tiles: "Tiles", node: Node) -> Buffer:
    f, (x,), (kept,), axis = tiles.f, node.args, node.axes, node.detail
    if node.op == "sum" and x.op == "multiply" and all(y.op == "load" for y in x.args):
        return _dot(tiles, node)
    lane = next(iter(tiles.buffers.get(x, {})), None) or fusion.natural_lane(x) or kept
    evaluate = tiles.prepare(x, lane, node, {})
    result = tiles.scratch.new(node.dtype, node.axes, kept)
    if lane == axis:
        with f.loop(0, tiles.count[kept]) as n:
            total = _running(tiles, node.op, node.dtype)
            _fold_lanes(tiles, evaluate, {kept: n}, lane, {node.op: total})
            routines.write_scratch(result.at({kept: n}), _across_lanes(node.op, total.get()))
        return result

    def fold(first: Value, vectors: int) -> None:
        """Several vectors at once, since each total waits for its own last step."""
        totals = [
            (first + n * tiles.lanes, _running(tiles, node.op, x.dtype)) for n in range(vectors)
        ]
        with f.loop(0, tiles.count[axis]) as across:
            for along, total in totals:
                total.set(_FOLDS[node.op][1](total.get(), evaluate({lane: along, axis: across})))
        for along, total in totals:
            routines.write_scratch(result.at({lane: along}), total.get())

    group = tiles.target.vectors * tiles.lanes
    grouped = (tiles.count[lane] + (tiles.lanes - 1)) // group * group
    with f.loop(0, grouped, group) as first:
        fold(first, tiles.target.vectors)
    with f.loop(grouped, tiles.count[lane], tiles.lanes) as first:
        fold(first, 1)
    return result


def _dot(tiles: "Tiles", node: Node) -> Buffer:
    """A sum of products, in the order of a matrix product's, so that equal ones cancel."""
    f, (lane,), axis = tiles.f, node.axes, node.detail
    factors = [tiles.buffer(x, lane) for x in node.args[0].args]
    result = tiles.scratch.new(node.dtype, node.axes, lane)
    with f.loop(0, tiles.count[lane], tiles.lanes) as along:
        total = _running(tiles, "sum", node.dtype)
        with f.loop(0, tiles.count[axis]) as across:
            x, y = (tiles.read(buffer, lane, {lane: along, axis: across}) for buffer in factors)
            total.set(fma(x, y, total.get()))
        routines.write_scratch(result.at({lane: along}), total.get())
    return result


def _running(tiles: "Tiles", op: str, dtype: str) -> Variable:
    return Variable(tiles.f.constant(vector(TYPES[dtype], tiles.lanes), _FOLDS[op][0]))


def _fold_lanes(
    tiles: "Tiles", evaluate: "Evaluate", index: "Index", lane: str, totals: dict[str, Variable]
) -> None:
    count = tiles.count[lane]
    with tiles.f.loop(0, count, tiles.lanes) as along:
        left = (count - along).min(tiles.lanes).cast("trunc", "i32").splat(tiles.lanes)
        inside, x = tiles.f.lane_numbers(tiles.lanes) < left, evaluate(index | {lane: along})
        for op, total in totals.items():
            total.set(_FOLDS[op][1](total.get(), inside.select(x, _FOLDS[op][0])))


def reduce_all(tiles: "Tiles", node: Node, *ops: str) -> list[Value]:
    """Reductions over every axis, as scalars."""
    lane = fusion.natural_lane(node) or ROWS
    other = next((axis for axis in node.axes if axis != lane), "")
    evaluate = tiles.prepare(node, lane, node, {})
    totals = {op: _running(tiles, op, node.dtype) for op in ops}
    with tiles.f.loop(0, tiles.count[other] if other else 1) as across:
        _fold_lanes(tiles, evaluate, {other: across}, lane, totals)
    return [_across_lanes(op, total.get()) for op, total in totals.items()]


def _across_lanes(op: str, x: Value) -> Value:
    return x.sum() if op == "sum" else x.intrinsic(f"vector.reduce.{_FOLDS[op][2]}")

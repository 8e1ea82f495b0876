"""Emits the fused elementwise loops, and the reductions that end them."""

import math
import operator
from collections.abc import Callable, Container
from typing import NamedTuple

from xattn._compile.ir import KEYS, Node
from xattn._compile.llvm import packing, sums, tables
from xattn._compile.llvm.arrays import CallerArrays
from xattn._compile.llvm.builder import Value, Variable, vector
from xattn._compile.llvm.elementwise import FUNCTIONS, ROUGH_FUNCTIONS, TYPES, convert
from xattn._compile.llvm.instructions import Body, Buffer, Dot, Query, Reduce
from xattn._compile.llvm.routines import read_scratch, write_scratch
from xattn._compile.llvm.scratch import Position, Scratch


class _Fold(NamedTuple):
    first: float
    step: Callable[[Value, Value], Value]
    across_lanes: Callable[[Value], Value]


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(f"vector.reduce.{name}")


_FOLDS = {
    "sum": _Fold(0.0, operator.add, Value.sum),
    "max": _Fold(-math.inf, Value.max, _intrinsic("fmax")),
    "all": _Fold(1, operator.and_, _intrinsic("and")),
    "any": _Fold(0, operator.or_, _intrinsic("or")),
    "least": _Fold(2**31 - 1, Value.min, _intrinsic("smin")),
    "greatest": _Fold(-(2**31), Value.max, _intrinsic("smax")),
}


class Loops:
    def __init__(self, arrays: CallerArrays, scratch: Scratch, rough: Container[Node]) -> None:
        self.arrays, self.scratch, self.rough = arrays, scratch, rough
        self.f, self.lanes, self.count = arrays.f, arrays.lanes, arrays.cursor.count
        self.microkernel = scratch.microkernel

    def map(self, body: Body) -> None:
        # Two lines or two vectors go at a time, if an output pairs them.
        paired = [buffer.layout for _, buffer in body.outputs if buffer.layout.paired]
        lines = 2 if any(layout.pairs_lines for layout in paired) else 1
        vectors = 2 if any(not layout.pairs_lines for layout in paired) else 1
        with (
            self.f.loop(0, self._lines(body), lines) as line,
            self.f.loop(0, self.count[body.layout.lane], vectors * self.lanes) as at,
        ):
            self._run(body, line, at, lines, vectors)

    def reduce(self, reduction: Reduce) -> None:
        body, result = reduction.body, self.scratch[reduction.result]
        f, kept = self.f, result.layout.lane
        if body.layout.lane != kept:
            with f.loop(0, self.count[kept]) as line:
                total = self._total(reduction.op, reduction.value.dtype)
                self._fold_line(body, reduction.value, line, {reduction.op: total})
                write_scratch(
                    result.at({kept: line}), _FOLDS[reduction.op].across_lanes(total.get())
                )
            return
        vectors = self.microkernel.block.vectors
        span = vectors * self.lanes
        in_spans = (self.count[kept] + (self.lanes - 1)) // span * span
        with f.loop(0, in_spans, span) as first:
            self._fold_lines(reduction, first, vectors)
        with f.loop(in_spans, self.count[kept], self.lanes) as first:
            self._fold_lines(reduction, first, 1)

    def query(self, query: Query) -> list[Value]:
        totals = {op: self._total(op, query.value.dtype) for op in query.ops}
        with self.f.loop(0, self._lines(query.body)) as line:
            self._fold_line(query.body, query.value, line, totals)
        return [_FOLDS[op].across_lanes(total.get()) for op, total in totals.items()]

    def dot(self, dot: Dot) -> None:
        f, (lane, summed, _) = self.f, dot.x.layout
        assert summed
        zero = f.constant(vector(TYPES[dot.result.dtype], self.lanes), 0.0)
        with f.loop(0, self.count[lane], self.lanes) as at:

            def read(line: Value) -> tuple[Value, Value]:
                index: Position = {lane: at, summed: line}
                return self._read(dot.x, lane, index), self._read(dot.y, lane, index)

            total = sums.dot(zero, self.count[summed], read, self.microkernel.unit)
            write_scratch(self.scratch[dot.result].at({lane: at}), total)

    def _lines(self, body: Body) -> Value:
        return self.count[body.layout.other] if body.layout.other else self.f.word(1)

    def _total(self, op: str, dtype: str) -> Variable:
        return Variable(self.f.constant(vector(TYPES[dtype], self.lanes), _FOLDS[op].first))

    def _fold_lines(self, reduction: Reduce, first: Value, vectors: int) -> None:
        """Each lane has a total. Several vectors go at once, since each waits for its last step.

        A matrix unit has narrow blocks and pairs lines, so even and odd lines are folded apart.
        """
        body, value, op, result = reduction
        step, count = _FOLDS[op].step, self._lines(body)
        lines = 2 if self.microkernel.on_matrix_unit else 1
        starts = [first + n * self.lanes for n in range(vectors)]
        totals = {at: [self._total(op, value.dtype) for _ in range(lines)] for at in starts}
        before_last = {at: self._total(op, value.dtype) for at in starts}
        with self.f.loop(0, count, lines) as line:
            for at in starts:
                before_last[at].set(totals[at][-1].get())
                for total, values in zip(totals[at], self._run(body, line, at, lines), strict=True):
                    total.set(step(total.get(), values[value]))
        for at in starts:
            x = totals[at][0].get()
            if lines == 2:  # the last odd line may be past the end
                is_whole = (count & 1).equals(0)
                x = step(x, is_whole.select(totals[at][1].get(), before_last[at].get()))
            write_scratch(self.scratch[result].at({body.layout.lane: at}), x)

    def _fold_line(self, body: Body, value: Node, line: Value, totals: dict[str, Variable]) -> None:
        """Fold a line's vectors into each total, without the spare lanes of the last."""
        lane = body.layout.lane
        with self.f.loop(0, self.count[lane], self.lanes) as at:
            left = self._int32s((self.count[lane] - at).min(self.lanes))
            inside = self.f.lane_numbers(self.lanes) < left
            x = self._run(body, line, at)[0][value]
            for op, total in totals.items():
                total.set(_FOLDS[op].step(total.get(), inside.select(x, _FOLDS[op].first)))

    def _run(
        self, body: Body, line: Value, at: Value, lines: int = 1, vectors: int = 1
    ) -> list[dict[Node, Value]]:
        """Do a patch of vectors. Give the values of the first of each line."""
        lane, other, _ = body.layout
        places: dict[tuple[int, int], Position] = {
            (m, n): {other: line + m, lane: at + n * self.lanes}
            for m in range(lines)
            for n in range(vectors)
        }
        patch = {place: self._compute(body, index) for place, index in places.items()}
        for node, buffer in body.outputs:
            view, pairs_lines = self.scratch[buffer], buffer.layout.pairs_lines
            for (m, n), index in places.items():
                x, partner = patch[m, n][node], (m + 1, n) if pairs_lines else (m, n + 1)
                if not buffer.layout.paired:
                    write_scratch(view.at(index), x)
                elif partner in patch:
                    y, unit = patch[partner][node], self.microkernel.unit
                    for term, words in enumerate(packing.pack(x, y, unit, pairs_lines=pairs_lines)):
                        view.at(index).at(view.term_size * term).store(words)
        return [patch[m, 0] for m in range(lines)]

    # One vector

    def _compute(self, body: Body, index: Position) -> dict[Node, Value]:
        lane = body.layout.lane
        values = {x: self._read(buffer, lane, index) for x, buffer in body.inputs.items()}
        for node in body.computed:
            values[node] = self._evaluate(node, [values[x] for x in node.args], lane, index)
        return values

    def _read(self, buffer: Buffer, lane: str, index: Position) -> Value:
        address = self.scratch[buffer].at(index)
        if buffer.layout.lane == lane:
            return read_scratch(address, buffer.dtype, self.lanes)
        return read_scratch(address, buffer.dtype, 0).splat(self.lanes)

    def _evaluate(self, node: Node, args: list[Value], lane: str, index: Position) -> Value:
        match node.op:
            case "constant":
                return self.f.constant(vector(TYPES[node.dtype], self.lanes), node.detail)
            case "parameter":
                return self.arrays.job.parameters[node].splat(self.lanes)
            case "load":
                return self.arrays.scalar(node.detail, node.dtype).splat(self.lanes)
            case "probe":
                return self._int32s(self.arrays.cursor.probes[node.detail])
            case "gather":
                gather = tables.gather if lane in node.axes else tables.gather_one
                return gather(self.arrays.table(node.detail), args[0], node.dtype)
            case "index":
                return self._indices(node.axes[0], lane, index)
            case "astype":
                return convert(args[0], node.dtype)
        return (ROUGH_FUNCTIONS if node in self.rough else FUNCTIONS)[node.op](*args)

    def _int32s(self, word: Value) -> Value:
        return word.cast("trunc", "i32").splat(self.lanes)

    def _indices(self, axis: str, lane: str, index: Position) -> Value:
        first = self.arrays.cursor.first[axis] + index[axis]
        steps = self.f.lane_numbers(self.lanes) * int(axis == lane)
        if axis == KEYS:
            return self._int32s(first) + steps
        # Rows run through the heads of a group before they move to the next position. Vectors
        # divide only floats.
        groups = self.arrays.job.header.groups
        heads = (self._int32s(first % groups) + steps).cast("sitofp", "double")
        passed = heads / self._int32s(groups).cast("sitofp", "double")
        return self._int32s(first // groups) + passed.cast("fptosi", "i32")

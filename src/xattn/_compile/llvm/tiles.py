"""Emits the code for the IR's values: fused elementwise loops, reductions and products.

A value is computed when something asks for it. One that does not depend on the tile of keys is
computed once for the block, ahead of the loop over the tiles.
"""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from xattn._compile.ir import KEYS, REDUCTIONS, ROWS, Node, Ref, Step, Write
from xattn._compile.llvm import fusion, products, routines, tables
from xattn._compile.llvm.builder import Section, Value, Variable, vector
from xattn._compile.llvm.elementwise import FUNCTIONS, STORED_AS, TYPES, convert, fma, from_stored
from xattn._compile.llvm.scratch import Buffer, Scratch
from xattn._compile.llvm.target import Target

Index = dict[str, Value]
Evaluate = Callable[[Index], Value]

_KEYS_AHEAD = 64  # how far a product with few rows prefetches

# For each reduction: its first value, its step, and LLVM's name for that step across lanes.
_FOLDS: dict[str, tuple[Any, Callable[[Value, Value], Value], str]] = {
    "sum": (0.0, operator.add, "fadd"),
    "max": (-math.inf, Value.max, "fmax"),
    "all": (1, operator.and_, "and"),
    "any": (0, operator.or_, "or"),
    "least": (2**31 - 1, Value.min, "smin"),
    "greatest": (-(2**31), Value.max, "smax"),
}


class Tiles:
    def __init__(self, scratch: Scratch, target: Target, dtype: str, *, decodes: bool) -> None:
        self.decodes = decodes  # blocks of a few rows are common enough to get their own products
        self.scratch, self.target, self.dtype = scratch, target, dtype
        self.f, self.lanes, self.count = scratch.f, scratch.lanes, scratch.count
        # A node's buffers, one for each axis in lanes. The last map holds the block's.
        self.buffers: ChainMap[Node, dict[str, Buffer]] = ChainMap()
        self.before_loop: Section | None = None  # where the block's values go, while inside a scope
        self.pending: list[Node] = []  # what the current step has yet to compute
        self.probes: dict[str, Value] = {}

    @contextmanager
    def scope(self, homes: dict[Node, Buffer] | None = None) -> Iterator[None]:
        """Values computed inside are forgotten outside. ``homes`` says where the states lie."""
        outer = self.buffers
        self.buffers = outer.new_child({x: {home.lane: home} for x, home in (homes or {}).items()})
        yield
        self.buffers = outer

    def buffer(self, node: Node, lane: str | None = None) -> Buffer:
        """``node`` in scratch memory, with ``lane`` along it, or else whichever axis is at hand."""
        known = self.buffers.get(node, {})
        natural = next(iter(known), None) or fusion.natural_lane(node) or lane or ROWS
        lane = natural if lane is None or len(node.axes) == 1 else lane
        if lane in known:
            return known[lane]
        if self.before_loop is not None and not node.varies:
            return self._hoisted(node, lane, self.before_loop)
        if lane == natural:
            made = self._compute(node, lane)
        else:
            made = self.scratch.transposed(self.buffer(node, natural))
        self.buffers[node] = self.buffers.get(node, {}) | {lane: made}
        return made

    def _hoisted(self, node: Node, lane: str, before_loop: Section) -> Buffer:
        state = self.buffers, self.pending
        self.buffers, self.pending, self.before_loop = ChainMap(self.buffers.maps[-1]), [], None
        with self.f.inside(before_loop):
            made = self.buffer(node, lane)
        (self.buffers, self.pending), self.before_loop = state, before_loop
        return made

    def _compute(self, node: Node, lane: str) -> Buffer:
        if node.op in REDUCTIONS:
            return self._reduce(node)
        if node.op not in ("load", "matmul"):
            return self._map(node, lane)
        result = self.scratch.new(node.dtype, node.axes, lane)
        if node.op == "load":
            self.scratch.copy("read", node.detail, result)
        else:
            self._multiply(node, result, products.FROM_ZERO, result)
        return result

    # Elementwise loops

    def _prepare(self, root: Node, lane: str, result: Node, outputs: dict[Node, Any]) -> Evaluate:
        """Put in memory what a loop over ``root`` reads, and give the loop's body.

        The body stores ``outputs``, and what else ``result``'s loop should keep for later. An
        output of None is given a buffer: that of an input that nothing else needs, if one is.
        """
        while True:  # computing an input may store more, and so shorten this loop
            computed, read = fusion.fuse(root, lane, self.buffers)
            missing = [x for x in read if not self._has(x, lane)]
            if not missing:
                break
            self.buffer(missing[0], lane)
        inputs = {x: self.buffer(x, lane) for x in read}
        kept, needed = fusion.plan_storage(computed, result, self.pending, self.buffers)
        free = [
            buffer
            for x, buffer in inputs.items()
            if self.pending and x.varies and x.op != "state" and x.axes == root.axes
            if x not in needed and x in self.buffers.maps[0]
        ]
        outputs.update(dict.fromkeys(kept))
        for node in [x for x, buffer in outputs.items() if buffer is None]:
            reusable = next(
                (n for n, buffer in enumerate(free) if buffer.dtype == node.dtype), None
            )
            made = (
                self.scratch.new(node.dtype, node.axes, lane)
                if reusable is None
                else free.pop(reusable)
            )
            outputs[node] = made
        self.buffers.update({node: {lane: outputs[node]} for node in kept})

        def evaluate(index: Index) -> Value:
            values = {x: self._read(buffer, lane, index) for x, buffer in inputs.items()}
            for node in computed:
                values[node] = self._evaluate(node, [values[x] for x in node.args], lane, index)
            for node, buffer in outputs.items():
                routines.write_scratch(buffer.at(index), values[node])
            return values[root]

        return evaluate

    def _has(self, node: Node, lane: str) -> bool:
        return node in self.buffers and (len(node.axes) == 1 or lane in self.buffers[node])

    def _read(self, buffer: Buffer, lane: str, index: Index) -> Value:
        if buffer.lane == lane:
            return routines.read_scratch(buffer.at(index), buffer.dtype, self.lanes)
        return routines.read_scratch(buffer.at(index), buffer.dtype, 0).splat(self.lanes)

    def _evaluate(self, node: Node, args: list[Value], lane: str, index: Index) -> Value:
        job = self.scratch.job
        if node.op == "constant":
            return self.f.constant(vector(TYPES[node.dtype], self.lanes), node.detail)
        if node.op == "parameter":
            return job.parameters[node].splat(self.lanes)
        if node.op == "load":
            x = job.place(node.detail).address.load(STORED_AS[node.detail.dtype])
            return from_stored(x, node.detail.dtype, node.dtype).splat(self.lanes)
        if node.op == "probe":
            return self.probes[node.detail].cast("trunc", "i32").splat(self.lanes)
        if node.op == "gather":
            return tables.gather(self._flat(node.detail), args[0], node.dtype)
        if node.op == "index":
            return self._index(node.axes[0], lane, index)
        return convert(args[0], node.dtype) if node.op == "astype" else FUNCTIONS[node.op](*args)

    def _flat(self, ref: Ref) -> tables.Flat:
        place = self.scratch.job.place(ref)
        return tables.Flat(place.address, place.column_stride, self.scratch.job.last_index(ref))

    def _index(self, axis: str, lane: str, index: Index) -> Value:
        def splat(x: Value) -> Value:
            return x.cast("trunc", "i32").splat(self.lanes)

        first = self.scratch.first[axis] + index[axis]
        steps = self.f.lane_numbers(self.lanes) * int(axis == lane)
        if axis == KEYS:
            return splat(first) + steps
        # Rows run through the heads of a group before they move to the next position.
        groups = self.scratch.job.header.groups
        within, fraction = splat(first % groups) + steps, splat(groups).cast("sitofp", "double")
        passed = (within.cast("sitofp", "double") / fraction).cast("fptosi", "i32")
        return splat(first // groups) + passed

    def _map(self, node: Node, lane: str, home: Buffer | None = None) -> Buffer:
        outputs = {node: home}
        evaluate = self._prepare(node, lane, node, outputs)
        result = outputs[node]
        assert result is not None
        lines = self.count[result.other] if result.other else 1
        with self.f.loop(0, lines) as across, self.f.loop(0, self.count[lane], self.lanes) as along:
            evaluate({result.other or "": across, lane: along})
        return result

    # Reductions

    def _reduce(self, node: Node) -> Buffer:
        f, (x,), (kept,), axis = self.f, node.args, node.axes, node.detail
        if node.op == "sum" and x.op == "multiply" and all(y.op == "load" for y in x.args):
            return self._dot(node)
        lane = next(iter(self.buffers.get(x, {})), None) or fusion.natural_lane(x) or kept
        evaluate = self._prepare(x, lane, node, {})
        result = self.scratch.new(node.dtype, node.axes, kept)
        if lane == axis:
            with f.loop(0, self.count[kept]) as n:
                total = self._running(node.op, node.dtype)
                self._fold_lanes(evaluate, {kept: n}, lane, {node.op: total})
                routines.write_scratch(result.at({kept: n}), _across_lanes(node.op, total.get()))
            return result

        def fold(first: Value, vectors: int) -> None:
            """Several vectors at once, since each total waits for its own last step."""
            totals = [
                (first + n * self.lanes, self._running(node.op, x.dtype)) for n in range(vectors)
            ]
            with f.loop(0, self.count[axis]) as across:
                for along, total in totals:
                    total.set(
                        _FOLDS[node.op][1](total.get(), evaluate({lane: along, axis: across}))
                    )
            for along, total in totals:
                routines.write_scratch(result.at({lane: along}), total.get())

        group = self.target.vectors * self.lanes
        grouped = (self.count[lane] + (self.lanes - 1)) // group * group
        with f.loop(0, grouped, group) as first:
            fold(first, self.target.vectors)
        with f.loop(grouped, self.count[lane], self.lanes) as first:
            fold(first, 1)
        return result

    def _dot(self, node: Node) -> Buffer:
        """A sum of products, in the order of a matrix product's, so that equal ones cancel."""
        f, (lane,), axis = self.f, node.axes, node.detail
        factors = [self.buffer(x, lane) for x in node.args[0].args]
        result = self.scratch.new(node.dtype, node.axes, lane)
        with f.loop(0, self.count[lane], self.lanes) as along:
            total = self._running("sum", node.dtype)
            with f.loop(0, self.count[axis]) as across:
                x, y = (self._read(buffer, lane, {lane: along, axis: across}) for buffer in factors)
                total.set(fma(x, y, total.get()))
            routines.write_scratch(result.at({lane: along}), total.get())
        return result

    def _running(self, op: str, dtype: str) -> Variable:
        return Variable(self.f.constant(vector(TYPES[dtype], self.lanes), _FOLDS[op][0]))

    def _fold_lanes(
        self, evaluate: Evaluate, index: Index, lane: str, totals: dict[str, Variable]
    ) -> None:
        count = self.count[lane]
        with self.f.loop(0, count, self.lanes) as along:
            left = (count - along).min(self.lanes).cast("trunc", "i32").splat(self.lanes)
            inside, x = self.f.lane_numbers(self.lanes) < left, evaluate(index | {lane: along})
            for op, total in totals.items():
                total.set(_FOLDS[op][1](total.get(), inside.select(x, _FOLDS[op][0])))

    def reduce_all(self, node: Node, *ops: str) -> list[Value]:
        """Reductions over every axis, as scalars."""
        lane = fusion.natural_lane(node) or ROWS
        other = next((axis for axis in node.axes if axis != lane), "")
        evaluate = self._prepare(node, lane, node, {})
        totals = {op: self._running(op, node.dtype) for op in ops}
        with self.f.loop(0, self.count[other] if other else 1) as across:
            self._fold_lanes(evaluate, {other: across}, lane, totals)
        return [_across_lanes(op, total.get()) for op, total in totals.items()]

    # Products

    def _multiply(self, node: Node, result: Buffer, start: int, factors: Buffer) -> None:
        f, inner, lane, other = self.f, node.detail, result.lane, result.other
        assert other
        in_lanes, broadcast = node.args if lane in node.args[0].axes else node.args[::-1]
        a = self.buffer(in_lanes, lane)

        def operands(b: Value, strides: dict[Any, Any]) -> products.Operands:
            return products.Operands(
                result.address, a.address, b, factors.address, result.pitch, a.pitch,
                strides[inner], strides[other], f.word(strides.get(KEYS, 0)) * _KEYS_AHEAD,
                self.count[lane], self.count[other], self.count[inner], start,
            )  # fmt: skip

        def from_scratch() -> products.Operands:
            b = self.buffer(broadcast)
            return operands(b.address, {b.lane: b.itemsize, b.other: b.pitch})

        ref = broadcast.detail if broadcast.op == "load" and broadcast.varies else None
        if ref is None:
            stored, direct = self.dtype, from_scratch()
        else:
            place = self.scratch.job.place(ref)
            b = place.address.at(self.scratch.first[KEYS] * place.row_stride)
            stored = ref.dtype
            direct = operands(b, {KEYS: place.row_stride, ref.axes[1]: place.column_stride})

        def multiply() -> None:
            given = direct if stored == self.dtype else from_scratch()
            products.product(f, self.target, self.dtype, given)

        along_depth = inner != KEYS
        if not (self.decodes and lane == ROWS and along_depth == (start == products.FROM_ZERO)):
            return multiply()
        few_rows = products.FewRows(self.target, self.dtype, stored, along_depth=along_depth)
        fits = few_rows.fits(direct)
        with f.when(fits):
            few_rows.call(f, direct)
        with f.when(~fits), self.scope():
            multiply()

    def _accumulate(self, state: Node, update: Node, home: Buffer) -> bool:
        """If ``update`` is ``state + x @ y`` or ``state * column + x @ y``, do that in place."""
        if update.op != "add" or update.args[1].op != "matmul":
            return False
        old, product = update.args
        if old is state:
            self._multiply(product, home, products.FROM_OLD, home)
        elif old.op == "multiply" and old.args[0] is state and old.args[1].axes == (home.lane,):
            self._multiply(product, home, products.FROM_SCALED, self.buffer(old.args[1]))
        else:
            return False
        return True

    # Statements

    def write(self, write: Write) -> None:
        if write.places is not None:
            values, indices = self.buffer(write.value, ROWS), self.buffer(write.places, ROWS)
            tiles = indices.address, indices.pitch, values.address, values.pitch
            counts = self.count[KEYS], self.count[ROWS]
            tables.scatter_add(
                self.f, self.lanes, self.dtype, self._flat(write.ref), *tiles, *counts
            )
            return
        rows, columns = write.ref.axes
        buffer = self.buffer(write.value, columns or rows)
        with self.f.when(self.scratch.job.is_present(write.ref)):
            self.scratch.copy("add" if write.adds else "write", write.ref, buffer)

    def step(self, step: Step, states: Iterable[Node], homes: dict[Node, Buffer]) -> None:
        """Do the writes, and move each of ``states`` on. ``homes`` holds all that are read."""
        updates = [(x, new) for x, new in zip(states, step.updates, strict=True) if new is not x]
        columns = [(x, new) for x, new in updates if len(x.axes) == 1]
        # A column's old value is read to the last, while the one matrix is updated in place.
        matrices = [(x, new) for x, new in updates if len(x.axes) == 2]
        assert len(matrices) <= 1
        with self.scope(homes):
            needs = [[x for x in (write.value, write.places) if x] for write in step.writes]
            self.pending = [x for nodes in needs for x in nodes] + [new for _, new in updates]
            for write, nodes in zip(step.writes, needs, strict=True):
                self.write(write)
                del self.pending[: len(nodes)]
            for _, new in columns:
                if new.op != "constant":
                    self.buffer(new)
            for state, new in matrices + columns:
                if not self._accumulate(state, new, homes[state]):
                    self._map(new, ROWS, homes[state])
            self.pending = []


def _across_lanes(op: str, x: Value) -> Value:
    return x.sum() if op == "sum" else x.intrinsic(f"vector.reduce.{_FOLDS[op][2]}")

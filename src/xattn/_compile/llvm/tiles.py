"""Emits the code for the IR's values, in fused elementwise loops, and for its statements.

A value is computed when something asks for it. One that does not depend on the tile of keys is
computed once for the block, ahead of the loop over the tiles.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from xattn._compile.ir import KEYS, REDUCTIONS, ROWS, Node, Ref, Step, Write
from xattn._compile.llvm import fusion, products, reductions, routines, tables
from xattn._compile.llvm.builder import Section, Value, vector
from xattn._compile.llvm.elementwise import FUNCTIONS, STORED_AS, TYPES, convert, from_stored
from xattn._compile.llvm.multiply import accumulate, multiply
from xattn._compile.llvm.scratch import Buffer, Scratch
from xattn._compile.llvm.target import Target

Index = dict[str, Value]
Evaluate = Callable[[Index], Value]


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
            return reductions.reduce(self, node)
        if node.op not in ("load", "matmul"):
            return self._map(node, lane)
        result = self.scratch.new(node.dtype, node.axes, lane)
        if node.op == "load":
            self.scratch.copy("read", node.detail, result)
        else:
            multiply(self, node, result, products.FROM_ZERO, result)
        return result

    # Elementwise loops

    def prepare(self, root: Node, lane: str, result: Node, outputs: dict[Node, Any]) -> Evaluate:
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
            values = {x: self.read(buffer, lane, index) for x, buffer in inputs.items()}
            for node in computed:
                values[node] = self._evaluate(node, [values[x] for x in node.args], lane, index)
            for node, buffer in outputs.items():
                routines.write_scratch(buffer.at(index), values[node])
            return values[root]

        return evaluate

    def _has(self, node: Node, lane: str) -> bool:
        return node in self.buffers and (len(node.axes) == 1 or lane in self.buffers[node])

    def read(self, buffer: Buffer, lane: str, index: Index) -> Value:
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
        evaluate = self.prepare(node, lane, node, outputs)
        result = outputs[node]
        assert result is not None
        lines = self.count[result.other] if result.other else 1
        with self.f.loop(0, lines) as across, self.f.loop(0, self.count[lane], self.lanes) as along:
            evaluate({result.other or "": across, lane: along})
        return result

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
                if not accumulate(self, state, new, homes[state]):
                    self._map(new, ROWS, homes[state])
            self.pending = []

"""Plans a `Program`: which values lie in memory, in which layout, and which loops make them.

A value is computed when something asks for it. One that does not depend on the tile of keys is
computed once for the block, ahead of the loop over the tiles.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from xattn._compile.ir import REDUCTIONS, ROWS, Node, Program, Ref, Step, Write
from xattn._compile.llvm import fusion
from xattn._compile.llvm.instructions import (
    Body,
    Buffer,
    Choice,
    Code,
    Dot,
    Layout,
    Map,
    Plan,
    Product,
    Query,
    Read,
    Reduce,
    Scatter,
    Store,
    Transpose,
    WalkPlan,
)
from xattn._compile.llvm.products import Microkernel, Start
from xattn._core.passes import Schedule

States: TypeAlias = dict[Node, Buffer]  # where each state lies


def plan(program: Program, microkernels: Sequence[Microkernel]) -> Plan:
    planner, walk = _Planner(program, microkernels), program.walk
    starts, stops, full_stops = (
        [planner.query(x, "least", "greatest") for x in columns]
        for columns in (walk.starts, walk.stops, walk.full_stops)
    )
    all_see_all = planner.query(walk.bounds[0], "all") if walk.bounds else None
    some_see_some = planner.query(walk.bounds[1], "any") if walk.bounds else None
    before_queries = planner.take_block_code()

    totals = planner.new_states()
    states = planner.new_states() if program.merge else totals
    with planner.scope():  # of one tile
        masked = planner.query(walk.masked, "any", "all", keep=True) if walk.masked else None
        full = planner.step(program.full, states)
        all_hidden = planner.query(walk.hidden, "all", store=True) if walk.hidden else None
        edge = planner.step(program.edge, states)

    begin_chunk, merge = [], []
    if program.merge:
        begin_chunk = planner.step(program.initial, states)
        later = dict(zip(program.merge.others, states.values(), strict=True))
        merge = planner.step(program.merge.step, totals | later)
    write_sums = planner.writes([x for x in program.writes if x.value.varies], totals)
    write_rest = planner.writes([x for x in program.writes if not x.value.varies], totals)
    clear_totals = planner.step(program.initial, totals)
    return Plan(
        buffers=planner.buffers,
        walk=WalkPlan(
            before_queries,
            starts,
            stops,
            full_stops,
            all_see_all,
            some_see_some,
            masked,
            all_hidden,
        ),
        begin_block=planner.take_block_code() + clear_totals,
        full=full,
        edge=edge,
        chunk_states=list(states.values()),
        begin_chunk=begin_chunk,
        merge=merge,
        write_sums=write_sums,
        write_rest=write_rest,
    )


class _Planner:
    def __init__(self, program: Program, microkernels: Sequence[Microkernel]) -> None:
        self.program = program
        # Only decoding has blocks of a few rows often enough to pay for their compilation.
        decodes = program.schedule is Schedule.MERGE
        self.microkernels = [x for x in microkernels if decodes or x.few_rows is None]
        self.buffers: list[Buffer] = []
        self.block_code: Code = []
        self.code = self.block_code  # where instructions go
        # The buffers that hold each value, by scope. The last map is the block's.
        self.stored: ChainMap[Node, dict[Layout, Buffer]] = ChainMap()
        self.pending: list[Node] = []  # what the current step has yet to compute

    def new(self, dtype: str, layout: Layout) -> Buffer:
        self.buffers.append(Buffer(dtype, layout))
        return self.buffers[-1]

    def new_states(self) -> States:
        return {x: self.new(x.dtype, Layout.of(x, ROWS)) for x in self.program.states}

    def take_block_code(self) -> Code:
        code = self.block_code.copy()
        self.block_code.clear()
        return code

    @contextmanager
    def scope(self, states: States | None = None) -> Iterator[Code]:
        """Give the code of a branch. What is computed inside is forgotten outside."""
        outer = self.code, self.stored
        self.code = []
        self.stored = self.stored.new_child({x: {b.layout: b} for x, b in (states or {}).items()})
        yield self.code
        self.code, self.stored = outer

    @contextmanager
    def _once_for_the_block(self) -> Iterator[None]:
        inner = self.code, self.stored, self.pending
        self.code, self.stored, self.pending = self.block_code, ChainMap(self.stored.maps[-1]), []
        yield
        self.code, self.stored, self.pending = inner

    # Statements

    def query(self, node: Node, *ops: str, keep: bool = False, store: bool = False) -> Query:
        """Later code may read its inputs if they are to ``keep``, and with ``store`` its value."""
        with self.scope() as code:
            if store:
                self.buffer(node)
            body = self._body(node, fusion.natural_lane(node) or ROWS, node)
            made = self.stored.maps[0]
        if keep or store:
            self.stored.update(made)
        return Query(code, body, node, ops)

    def writes(self, writes: list[Write], states: States) -> Code:
        with self.scope(states) as code:
            for write in writes:
                self._write(write)
        return code

    def _write(self, write: Write) -> None:
        if write.places is None:
            rows, columns = write.ref.axes
            self.code.append(
                Store(write.ref, self.buffer(write.value, columns or rows), write.adds)
            )
        else:
            values, places = self.buffer(write.value, ROWS), self.buffer(write.places, ROWS)
            self.code.append(Scatter(write.ref, values, places))

    def step(self, step: Step, states: States) -> Code:
        """Do the writes, and move each state on."""
        moves = zip(self.program.states, step.updates, strict=True)
        updates = {state: new for state, new in moves if new is not state}
        columns = [state for state in updates if len(state.axes) == 1]
        matrices = [state for state in updates if len(state.axes) == 2]
        assert len(matrices) <= 1
        with self.scope(states) as code:
            for n, write in enumerate(step.writes):
                unwritten = [x for w in step.writes[n:] for x in (w.value, w.places) if x]
                self.pending = [*unwritten, *updates.values()]
                self._write(write)
            self.pending = list(updates.values())
            # A column's old value is read to the last, while the matrix is updated in place.
            for state in columns:
                if updates[state].op != "constant":
                    self.buffer(updates[state])
            for state in matrices + columns:
                self._update(state, updates[state], states[state])
            self.pending = []
        return code

    def _update(self, state: Node, new: Node, buffer: Buffer) -> None:
        if accumulation := fusion.accumulation(state, new):
            product, column = accumulation
            factors = self.buffer(column) if column else None
            self._product(product, buffer, Start.SCALED if column else Start.OLD, factors)
        else:
            self.code.append(Map(self._body(new, ROWS, new, into=buffer)))

    # Values

    def buffer(self, node: Node, lane: str | None = None) -> Buffer:
        """``node`` in scratch memory, with ``lane`` along it, or else whichever axis is at hand."""
        natural = self._lane_at_hand(node) or lane or ROWS
        layout = Layout.of(node, natural if lane is None or len(node.axes) == 1 else lane)
        if found := self.stored.get(node, {}).get(layout):
            return found
        if not node.varies and self.code is not self.block_code:
            with self._once_for_the_block():
                return self.buffer(node, layout.lane)
        if layout.lane == natural:
            made = self._compute(node, layout)
        else:
            made = self.new(node.dtype, layout)
            self.code.append(Transpose(self.buffer(node, natural), made))
        self._remember(node, made)
        return made

    def _lane_at_hand(self, node: Node) -> str | None:
        layouts = list(self.stored.get(node, {}))
        return layouts[0].lane if layouts else fusion.natural_lane(node)

    def _remember(self, node: Node, buffer: Buffer) -> None:
        self.stored[node] = self.stored.get(node, {}) | {buffer.layout: buffer}

    def _compute(self, node: Node, layout: Layout) -> Buffer:
        if node.op not in ("load", "matmul", *REDUCTIONS):
            body = self._body(node, layout.lane, node, stores_root=True)
            self.code.append(Map(body))
            return dict(body.outputs)[node]
        result = self.new(node.dtype, layout)
        if node.op == "load":
            self.code.append(Read(node.detail, result))
        elif node.op == "matmul":
            self._product(node, result, Start.ZERO)
        elif factors := fusion.dot_factors(node):
            x, y = (self.buffer(factor, layout.lane) for factor in factors)
            self.code.append(Dot(x, y, result))
        else:
            (value,) = node.args
            body = self._body(value, self._lane_at_hand(value) or layout.lane, node)
            self.code.append(Reduce(body, value, node.op, result))
        return result

    # Fused loops

    def _body(
        self,
        root: Node,
        lane: str,
        result: Node,
        *,
        stores_root: bool = False,
        into: Buffer | None = None,
    ) -> Body:
        """The loop over ``root`` that makes ``result``. It also keeps what later loops need."""
        computed, inputs = self._inputs(root, lane)
        kept, needed = fusion.plan_storage(computed, result, self.pending, self.stored)
        # An output takes the place of an input that nothing needs any more, which is in the cache.
        spent = [
            buffer
            for x, buffer in inputs.items()
            if self.pending and x.varies and x.op != "state" and x.axes == root.axes
            if x not in needed and x in self.stored.maps[0]
        ]
        outputs = [(root, into)] if into else []
        for node in dict.fromkeys([root, *kept] if stores_root else kept):
            buffer = next((x for x in spent if x.dtype == node.dtype), None)
            if buffer:
                spent.remove(buffer)
            outputs.append((node, buffer or self.new(node.dtype, Layout.of(node, lane))))
            self._remember(*outputs[-1])
        return Body(Layout.of(root, lane), inputs, computed, outputs)

    def _inputs(self, root: Node, lane: str) -> tuple[list[Node], dict[Node, Buffer]]:
        """Put in memory what a loop over ``root`` reads. Give what it computes, and those."""
        while True:
            computed, read = fusion.fuse(root, lane, self.stored)
            missing = [x for x in read if not self._is_stored(x, lane)]
            if not missing:
                return computed, {x: self.buffer(x, lane) for x in read}
            self.buffer(missing[0], lane)  # this may store more, and so shorten the loop

    def _is_stored(self, node: Node, lane: str) -> bool:
        layouts = self.stored.get(node, {})
        return bool(layouts) if len(node.axes) == 1 else Layout.of(node, lane) in layouts

    # Products

    def _product(self, node: Node, c: Buffer, start: Start, factors: Buffer | None = None) -> None:
        """With the first microkernel that the call fits. The last fits all."""
        lane, summed = c.layout.lane, node.detail
        in_lanes, broadcast = node.args if lane in node.args[0].axes else node.args[::-1]

        def product(microkernel: Microkernel) -> Product:
            a, b = self.buffer(in_lanes, lane), self._factor(broadcast, microkernel)
            return Product(microkernel, a, b, c, summed, start, factors)

        *special, general = [x for x in self.microkernels if x.takes(lane, summed, start)]
        if not special:
            self.code.append(product(general))
            return
        first = product(special[0])
        with self.scope() as otherwise:
            otherwise.append(product(general))
        self.code.append(Choice(first, otherwise))

    def _factor(self, node: Node, microkernel: Microkernel) -> Buffer | Ref:
        """A tile of k or v is read where it lies, unless the microkernel needs it converted."""
        if node.op == "load" and node.varies and node.detail.dtype in microkernel.reads:
            return node.detail
        return self.buffer(node)

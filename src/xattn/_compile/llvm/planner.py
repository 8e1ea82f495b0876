"""Plans a `Program`: the code that runs for each block, for each tile, and for both.

A value is computed when something asks for it, and no more often than it changes.
"""

from xattn._compile.ir import ROWS, Node, Program, Ref, Step, Write
from xattn._compile.llvm import fusion
from xattn._compile.llvm.fusion import Level
from xattn._compile.llvm.instructions import (
    Buffer,
    BufferLayout,
    Clear,
    Code,
    Map,
    Plan,
    Query,
    Scatter,
    Store,
    WalkPlan,
)
from xattn._compile.llvm.products import Microkernels, Start
from xattn._compile.llvm.scopes import Scopes, States
from xattn._compile.llvm.values import Values
from xattn._core.passes import Schedule


def plan(program: Program, microkernels: Microkernels) -> Plan:
    # Only decoding has blocks of a few rows often enough to pay for their microkernels. And in the
    # backward pass, ``b`` is often a tile of scores, which is in the L1 cache already.
    if program.schedule is not Schedule.MERGE:
        microkernels = Microkernels([], microkernels.general._replace(streams_b=False))
    return _Planner(program, microkernels).plan()


class _Planner:
    def __init__(self, program: Program, microkernels: Microkernels) -> None:
        self.program = program
        self.scopes = Scopes(shares_tiles=microkernels.general.on_matrix_unit)
        self.values = Values(self.scopes, microkernels)
        self.panel_sums: dict[Ref, Buffer] = {}
        self.end_tile: Code = []

    def plan(self) -> Plan:
        program, scopes, walk = self.program, self.scopes, self.program.walk
        starts, stops, full_stops = (
            [self._query(x, "least", "greatest") for x in columns]
            for columns in (walk.starts, walk.stops, walk.full_stops)
        )
        all_see_all = self._query(walk.bounds[0], "all") if walk.bounds else None
        some_see_some = self._query(walk.bounds[1], "any") if walk.bounds else None
        before_queries = scopes.take_block_code()

        # Where chunks are merged, tiles are folded into a chunk's states, and those into totals.
        totals = self._new_states()
        states = self._new_states() if program.merge else totals
        with scopes.branch():  # of one tile
            masked = self._query(walk.masked, "any", "all", keep=True) if walk.masked else None
            full = self._step(program.full, states)
            all_hidden = self._query(walk.hidden, "all", store=True) if walk.hidden else None
            edge = self._step(program.edge, states)

        begin_chunk, merge = [], []
        if program.merge:
            begin_chunk = self._step(program.initial, states)
            later = dict(zip(program.merge.others, states.values(), strict=True))
            merge = self._step(program.merge.step, totals | later)
        write_sums = self._writes([x for x in program.writes if x.value.varies], totals)
        write_rest = self._writes([x for x in program.writes if not x.value.varies], totals)
        clear_totals = self._step(program.initial, totals)
        probes = all_see_all, some_see_some
        return Plan(
            buffers=scopes.buffers,
            shared_values=scopes.shared_values,
            rough=fusion.may_be_rough(program) if self.values.packs else set(),
            walk=WalkPlan(before_queries, starts, stops, full_stops, *probes, masked, all_hidden),
            begin_thread=[Clear(x) for x in self.panel_sums.values()],
            begin_block=scopes.take_block_code() + clear_totals,
            full=full,
            edge=edge,
            end_tile=self.end_tile,
            chunk_states=list(states.values()),
            begin_chunk=begin_chunk,
            merge=merge,
            write_sums=write_sums,
            write_rest=write_rest,
        )

    def _new_states(self) -> States:
        new = self.scopes.new
        return {x: new(x.dtype, BufferLayout.of(x, ROWS), Level.BLOCK) for x in self.program.states}

    def _query(self, node: Node, *ops: str, keep: bool = False, store: bool = False) -> Query:
        """Later code may read its inputs if they are to ``keep``, and with ``store`` its value."""
        with self.scopes.branch() as code:
            if store:
                self.values.buffer(node)
            body = self.values.body(node, fusion.natural_lane(node) or ROWS, node, [])
            made = self.scopes.current.stored.maps[0]
        if keep or store:
            self.scopes.current.stored.update(made)
        return Query(code, body, node, ops)

    def _step(self, step: Step, states: States) -> Code:
        """Do the writes, and move each state on."""
        moves = zip(self.program.states, step.updates, strict=True)
        updates = {state: new for state, new in moves if new is not state}
        columns = [state for state in updates if len(state.axes) == 1]
        matrices = [state for state in updates if len(state.axes) == 2]
        assert len(matrices) <= 1
        with self.scopes.branch(states) as code:
            pending = self.scopes.current.pending
            for n, write in enumerate(step.writes):
                unwritten = [x for w in step.writes[n:] for x in (w.value, w.places) if x]
                pending[:] = [*unwritten, *updates.values()]
                self._write(write)
            pending[:] = updates.values()
            # A column's old value is read to the last, while the matrix is updated in place.
            for state in columns:
                if updates[state].op != "constant":
                    self.values.buffer(updates[state])
            for state in matrices + columns:
                self._update(state, updates[state], states[state])
        return code

    def _update(self, state: Node, new: Node, buffer: Buffer) -> None:
        if accumulation := fusion.accumulation(state, new):
            product, column = accumulation
            factors = self.values.buffer(column) if column else None
            self.values.product(product, buffer, Start.SCALED if column else Start.OLD, factors)
        else:
            body = self.values.body(new, ROWS, new, [])
            self.values.add(Map(body._replace(outputs=[(new, buffer), *body.outputs])))

    def _writes(self, writes: list[Write], states: States) -> Code:
        with self.scopes.branch(states) as code:
            for write in writes:
                self._write(write)
        return code

    def _write(self, write: Write) -> None:
        values = self.values
        if write.places is not None:
            terms, places = values.buffer(write.value, ROWS), values.buffer(write.places, ROWS)
            values.add(Scatter(write.ref, terms, places))
        elif self.scopes.shares_tiles and (product := fusion.sum_over_rows(write)):
            values.product(product, self._panel_sum(write, product), Start.OLD)
        else:
            self._store(write)

    def _store(self, write: Write) -> None:
        rows, columns = write.ref.axes
        buffer = self.values.buffer(write.value, columns or rows)
        self.values.add(Store(write.ref, buffer, write.adds))

    def _panel_sum(self, write: Write, product: Node) -> Buffer:
        """Where a panel's blocks add up ``product``, so that they write once between them."""
        if write.ref not in self.panel_sums:
            layout = BufferLayout.of(product, product.axes[1])
            total = self.panel_sums[write.ref] = self.scopes.new(product.dtype, layout, Level.TILE)
            with self.scopes.branch({product: total}) as code:
                self.scopes.current.pending.clear()
                self._store(write)
            self.end_tile += [*code, Clear(total)]
        return self.panel_sums[write.ref]

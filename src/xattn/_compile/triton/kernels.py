"""The kernels of a pass. One program of the grid stays on one block of rows or tile of keys.

`Schedule.MERGE` is `by_rows`, or `split_keys` and then `merge_splits`. `Schedule.ADD` is `by_rows`
for what is indexed by row, and `prepare_rows` and then `by_keys` for what is indexed by key alone.
Only a sum that is indexed by both, or by computed places, needs atomics.
"""

from collections.abc import Iterable
from functools import cache

from xattn._compile.ir import KEYS, ROWS, Node, Program, Ref, Step, Write
from xattn._compile.triton.elementwise import constant
from xattn._compile.triton.reach import blocks_in_reach, keys_in_reach, nested, tiles_in_reach
from xattn._compile.triton.sequences import go_to_sequence
from xattn._compile.triton.source import Source
from xattn._compile.triton.walk import PAIRS, changes, invariants, walk_tiles


def is_by_key(ref: Ref) -> bool:
    return KEYS in ref.axes and ROWS not in ref.axes


def by_rows(s: Source, program: Program) -> None:
    _begin(s, program, last_first=True)
    tiles = tiles_in_reach(s, program.walk)
    _start_states(s, program)
    body = _OverKeys(s, program)
    walk_tiles(s, program, tiles, body)
    _finish(s, program.writes, body.totals())


def split_keys(s: Source, program: Program) -> None:
    """Each program folds its share of a block's tiles, and leaves its states in the workspace."""
    _begin(s, program, last_first=True)
    tiles, splits = tiles_in_reach(s, program.walk), s.number("splits")
    each = s.let(f"({tiles.stop} - {tiles.start} + {splits} - 1) // {splits}", "each")
    start = s.let(f"tl.minimum({tiles.start} + tl.program_id(1) * {each}, {tiles.stop})", "start")
    share = nested(
        s, tiles._replace(start=start, stop=f"tl.minimum({start} + {each}, {tiles.stop})")
    )
    _start_states(s, program)
    walk_tiles(s, program, share, _OverKeys(s, program))
    for n, state in enumerate(program.states):
        s.line(f"tl.store({_state_at(s, n, state, 'tl.program_id(1)')}, {s.value(state)})")


def merge_splits(s: Source, program: Program) -> None:
    assert program.merge is not None
    _begin(s, program, last_first=True)
    _start_states(s, program)
    with s.block(f"for split in range({s.number('splits')})"):
        for n, other in enumerate(program.merge.others):
            s.values[other] = s.let(f"tl.load({_state_at(s, n, other, 'split')})", "other")
        _update_states(s, program, program.merge.step)
    _finish(s, program.writes, {})


def prepare_rows(s: Source, program: Program) -> None:
    """Keep each block's reach and columns, which `by_keys` would work out again for every tile."""
    item, tile = _begin(s, program)
    block = s.let(f"{item}.to(tl.int64) * {s.number('row_tiles')} + {tile}", "block")
    keys = keys_in_reach(s, program.walk)
    overhangs = f"{s.length(ROWS)} - {s.places[ROWS].first} < {s.config.rows}"
    for n, x in enumerate(keys._replace(full_stop=f"tl.where({overhangs}, 0, {keys.full_stop})")):
        s.line(f"tl.store({s.pointer('reaches')} + {block} * 4 + {n}, {x})")
    for n, node in enumerate(prepared_columns(program)):
        at = _column_at(s, program, n, block)
        s.line(f"tl.store({at}, {s.value(node)}.to(tl.int32, bitcast=True))")


def by_keys(s: Source, program: Program) -> None:
    (item, _), blocks = _begin(s, program), s.number("row_tiles")
    first_block = s.let(f"{item}.to(tl.int64) * {blocks}", "first_block")
    reach = blocks_in_reach(s, first_block, blocks)
    body = _OverRows(s, program, first_block)
    walk_tiles(s, program, reach, body)
    _finish(s, (), body.totals())


def _begin(s: Source, program: Program, last_first: bool = False) -> tuple[str, str]:
    """Go to this program's tile, and give its item and its number.

    Programs start in order, and the longest should start first: under causality those of the last
    rows, or of the first keys. So a band of items takes its tiles together. See `items_in_band`.
    """
    tiles, band = s.number("row_tiles" if s.outer == ROWS else "key_tiles"), s.number("band")
    first_item = s.let(f"tl.program_id(0) // ({band} * {tiles}) * {band}", "first_item")
    within = s.let(f"tl.program_id(0) - {first_item} * {tiles}", "within")
    band = s.let(f"tl.minimum({band}, tl.num_programs(0) // {tiles} - {first_item})", "band")
    item, turn = s.let(f"{first_item} + {within} % {band}", "item"), f"{within} // {band}"
    tile = s.let(f"{tiles} - 1 - {turn}" if last_first else turn, "tile")
    s.go_to_item(item)
    if program.sequences():
        go_to_sequence(s, program, tile)
    else:
        s.go_to(s.outer, tile)
    return item, tile


def _finish(s: Source, writes: Iterable[Write], totals: dict[Ref, str]) -> None:
    for write in writes:
        x = s.value(write.value)
        totals[write.ref] = f"{totals[write.ref]} + {x}" if write.ref in totals else x
    for ref, total in totals.items():
        s.store(ref, s.let(total, "total"), s.variant.signature.dtype)


def _start_states(s: Source, program: Program) -> None:
    for state, start in zip(program.states, program.initial.updates, strict=True):
        s.values[state] = s.let(s.value(start), "state")


def _update_states(s: Source, program: Program, step: Step) -> None:
    updates = [s.value(x) for x in step.updates]
    for state, update in zip(program.states, updates, strict=True):
        s.line(f"{s.value(state)} = {update}")


# The bodies of the loops


class _Accumulators:
    """What the steps add to the arrays that do not have the loop's axis, kept in registers."""

    def __init__(self, s: Source, program: Program) -> None:
        self.s, self.program = s, program
        self.sums: dict[Ref, str] = {}
        self.scales: dict[Ref, Node] = {}  # one that is the same in every step waits until the end
        for full, edge in zip(self._own(program.full), self._own(program.edge), strict=True):
            self.sums[full.ref] = s.let(constant(0.0, program.dtype, s.shape(full.ref.axes)), "sum")
            if full.value.op == edge.value.op == "multiply":
                scale = full.value.args[1]
                if scale is edge.value.args[1] and not changes(scale, s.inner):
                    self.scales[full.ref] = scale

    def _own(self, step: Step) -> list[Write]:
        return [x for x in step.writes if x.places is None and self.s.inner not in x.ref.axes]

    def terms(self, step: Step) -> list[Node]:
        return [x.value.args[0] if x.ref in self.scales else x.value for x in self._own(step)]

    def accumulate(self, step: Step) -> None:
        for name, term in zip(self.sums.values(), self.terms(step), strict=True):
            self.s.line(f"{name} = {self.s.plus(name, term)}")

    def totals(self) -> dict[Ref, str]:
        scales = {ref: self.s.spread(x, ref.axes) for ref, x in self.scales.items()}
        return self.sums | {ref: f"{self.sums[ref]} * {x}" for ref, x in scales.items()}


class _OverKeys(_Accumulators):
    def results(self, step: Step) -> list[Node]:
        return [*step.updates, *self.terms(step), *(write.value for write in _writes_by_tile(step))]

    def visit(self, step: Step, tile: str) -> None:
        for write in _writes_by_tile(step):
            if write.adds:
                self.s.add_atomically(write)
            else:
                self.s.store(write.ref, self.s.value(write.value), write.value.dtype)
        self.accumulate(step)
        _update_states(self.s, self.program, step)


class _OverRows(_Accumulators):
    def __init__(self, s: Source, program: Program, first_block: str) -> None:
        super().__init__(s, program)
        self.first_block = first_block

    def results(self, step: Step) -> list[Node]:
        return self.terms(step)

    def visit(self, step: Step, tile: str) -> None:
        s, block = self.s, f"({self.first_block} + {tile})"
        for n, node in enumerate(prepared_columns(self.program)):
            if node not in s.values:
                loaded = f"tl.load({_column_at(s, self.program, n, block)})"
                s.values[node] = s.let(f"{loaded}.to(tl.{node.dtype}, bitcast=True)", "column")
        self.accumulate(step)
        # A product that is left running across steps makes Triton 3.6 serialize them all.
        *_, last = self.sums.values()
        s.line(f"{last} = pin({last})")


def _writes_by_tile(step: Step) -> list[Write]:
    return [write for write in step.writes if write.places or write.ref.axes == PAIRS]


# The workspace


@cache
def prepared_columns(program: Program) -> list[Node]:
    terms = [x.value for x in program.full.writes + program.edge.writes if is_by_key(x.ref)]
    parts = invariants(terms, KEYS)
    return [x for x in parts if x.axes == (ROWS,) and x.dtype in ("float32", "int32")]


def _column_at(s: Source, program: Program, n: int, block: str) -> str:
    first = f"({block} * {len(prepared_columns(program))} + {n}) * {s.config.rows}"
    return f"{s.pointer('columns')} + {first} + {s.places[ROWS].within}"


def _state_at(s: Source, n: int, state: Node, split: str) -> str:
    slot = f"(tl.program_id(0).to(tl.int64) * {s.number('splits')} + {split})"
    for axis in s.ordered(state.axes):
        slot = f"({slot} * {s.sizes[axis]} + {s.along(s.places[axis].within, axis, state.axes)})"
    return f"{s.pointer(f'states_{n}')} + {slot}"

"""The kernels of a pass. One program of the grid stays on one block of rows or tile of keys.

A pass that merges its states is `by_rows`, or `split_keys` and then `merge_splits`. A pass that
adds is `by_rows` for what is indexed by row, and `prepare_rows` and then `by_keys` for what is
indexed by key alone. Only a sum that is indexed by both, or by computed places, needs atomics.
"""

from collections.abc import Iterable
from functools import cache

from xattn._compile.ir import KEYS, ROWS, Node, Program, Ref, Step, Write
from xattn._compile.triton.elementwise import constant
from xattn._compile.triton.source import Source, changes
from xattn._compile.triton.walk import (
    PAIRS,
    Range,
    blocks_in_reach,
    fixed_parts,
    in_tiles,
    nested,
    reach_of_block,
    walk_tiles,
)


def is_by_key(ref: Ref) -> bool:
    return KEYS in ref.axes and ROWS not in ref.axes


def by_rows(s: Source, program: Program) -> None:
    _begin(s, ROWS)
    sums = _fold_keys(s, program, in_tiles(s, reach_of_block(s, program)))
    _finish(s, program.writes, sums)


def split_keys(s: Source, program: Program) -> None:
    """Each program folds its share of a block's tiles, and leaves its states in the workspace."""
    _begin(s, ROWS)
    tiles, splits = in_tiles(s, reach_of_block(s, program)), s.number("splits")
    each = s.let(f"({tiles.stop} - {tiles.start} + {splits} - 1) // {splits}", "each")
    start = s.let(f"tl.minimum({tiles.start} + tl.program_id(1) * {each}, {tiles.stop})", "start")
    stop = f"tl.minimum({start} + {each}, {tiles.stop})"
    _fold_keys(s, program, nested(s, tiles._replace(start=start, stop=stop)))
    for n, state in enumerate(program.states):
        s.line(f"tl.store({_slot(s, n, state, 'tl.program_id(1)')}, {s.value(state)})")


def merge_splits(s: Source, program: Program) -> None:
    assert program.merge is not None
    _begin(s, ROWS)
    _start_states(s, program)
    with s.block(f"for split in range({s.number('splits')})"):
        for n, other in enumerate(program.merge.others):
            s.known[other] = s.let(f"tl.load({_slot(s, n, other, 'split')})", "other")
        _update_states(s, program, program.merge.step)
    _finish(s, program.writes, {})


def prepare_rows(s: Source, program: Program) -> None:
    """Keep each block's reach and columns, which `by_keys` would work out again for every tile."""
    _begin(s, ROWS, backwards=False)
    reach, program_id = reach_of_block(s, program), "tl.program_id(0).to(tl.int64)"
    overhangs = f"{s.length(ROWS)} - {s.place(ROWS).first} < {s.tiles.rows}"
    for n, x in enumerate(reach._replace(high=f"tl.where({overhangs}, 0, {reach.high})")):
        s.line(f"tl.store({s.pointer('reaches')} + {program_id} * 4 + {n}, {x})")
    for n, node in enumerate(prepared_columns(program)):
        at = _column(s, program, n, program_id)
        s.line(f"tl.store({at}, {s.value(node)}.to(tl.int32, bitcast=True))")


def by_keys(s: Source, program: Program) -> None:
    item, blocks = _begin(s, KEYS, backwards=False), s.number("row_tiles")
    first_block = s.let(f"{item}.to(tl.int64) * {blocks}", "first_block")
    blocks_seen, sums = blocks_in_reach(s, first_block, blocks), _Sums(s, program, ROWS)

    def visit(step: Step, block: str) -> None:
        for n, node in enumerate(prepared_columns(program)):
            if node not in s.known:
                loaded = f"tl.load({_column(s, program, n, f'({first_block} + {block})')})"
                s.known[node] = s.let(f"{loaded}.to(tl.{node.dtype}, bitcast=True)", "column")
        sums.add(step)

    walk_tiles(s, program, ROWS, blocks_seen, sums.terms, visit)
    _finish(s, (), sums.totals())


def _begin(s: Source, axis: str, backwards: bool = True) -> str:
    """Later rows see more keys, so they go first, and the programs end together."""
    tiles = s.number("row_tiles" if axis == ROWS else "key_tiles")
    item, tile = s.let(f"tl.program_id(0) // {tiles}", "item"), f"tl.program_id(0) % {tiles}"
    s.go_to_item(item)
    s.go_to(axis, f"({tiles} - 1 - {tile})" if backwards else f"({tile})")
    return item


# Sums and states


class _Sums:
    """What the steps of a loop along ``axis`` add to arrays that do not have that axis."""

    def __init__(self, s: Source, program: Program, axis: str) -> None:
        self.s, self.axis = s, axis
        self.names, self.factors = {}, {}
        for full, edge in zip(*map(self._own, (program.full, program.edge)), strict=True):
            self.names[full.ref] = s.let(
                constant(0.0, program.dtype, s.shape(full.ref.axes)), "sum"
            )
            # A factor that is the same in every step waits until the end.
            if full.value.op == edge.value.op == "multiply":
                factor = full.value.args[1]
                if factor is edge.value.args[1] and not changes(factor, axis):
                    self.factors[full.ref] = factor

    def _own(self, step: Step) -> list[Write]:
        return [
            write
            for write in step.writes
            if write.places is None and self.axis not in write.ref.axes
        ]

    def terms(self, step: Step) -> list[Node]:
        return [x.args[0] if ref in self.factors else x for ref, x, *_ in self._own(step)]

    def add(self, step: Step) -> None:
        for name, term in zip(self.names.values(), self.terms(step), strict=True):
            self.s.line(f"{name} = {self.s.plus(name, term)}")
        if self.axis == ROWS and self.names:
            # A product that is left running across steps makes Triton 3.6 serialize them all.
            self.s.line(f"{name} = pin({name})")

    def totals(self) -> dict[Ref, str]:
        s = self.s
        scaled = {r: f"{self.names[r]} * {s.spread(x, r.axes)}" for r, x in self.factors.items()}
        return self.names | scaled


def _start_states(s: Source, program: Program) -> None:
    for state, start in zip(program.states, program.initial.updates, strict=True):
        s.known[state] = s.let(s.value(start), "state")


def _update_states(s: Source, program: Program, step: Step) -> None:
    updates = [s.value(x) for x in step.updates]
    for state, update in zip(program.states, updates, strict=True):
        s.line(f"{s.value(state)} = {update}")


def _fold_keys(s: Source, program: Program, tiles: Range) -> dict[Ref, str]:
    _start_states(s, program)
    sums = _Sums(s, program, KEYS)

    def by_pair(step: Step) -> list[Write]:
        return [write for write in step.writes if write.places or write.ref.axes == PAIRS]

    def results(step: Step) -> list[Node]:
        return [*step.updates, *sums.terms(step), *(write.value for write in by_pair(step))]

    def visit(step: Step, tile: str) -> None:
        for write in by_pair(step):
            s.add_atomically(write)
        sums.add(step)
        _update_states(s, program, step)

    walk_tiles(s, program, KEYS, tiles, results, visit)
    return sums.totals()


def _finish(s: Source, writes: Iterable[Write], totals: dict[Ref, str]) -> None:
    for ref, value, *_ in writes:
        totals[ref] = f"{totals[ref]} + {s.value(value)}" if ref in totals else s.value(value)
    for ref, total in totals.items():
        s.store(ref, s.let(total, "total"), s.variant.signature.dtype)


# The workspace


@cache
def prepared_columns(program: Program) -> list[Node]:
    steps = program.full, program.edge
    terms = [write.value for step in steps for write in step.writes if is_by_key(write.ref)]
    parts = fixed_parts(terms, KEYS)
    return [x for x in parts if x.axes == (ROWS,) and x.dtype in ("float32", "int32")]


def _column(s: Source, program: Program, n: int, block: str) -> str:
    first = f"({block} * {len(prepared_columns(program))} + {n}) * {s.tiles.rows}"
    return f"{s.pointer('columns')} + {first} + {s.place(ROWS).within}"


def _slot(s: Source, n: int, state: Node, split: str) -> str:
    slot = f"(tl.program_id(0).to(tl.int64) * {s.number('splits')} + {split})"
    for axis in s.ordered(state.axes):
        slot = f"({slot} * {s.sizes[axis]} + {s.along(s.place(axis).within, axis, state.axes)})"
    return f"{s.pointer(f'states_{n}')} + {slot}"

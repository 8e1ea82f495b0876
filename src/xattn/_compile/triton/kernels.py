"""The loops of each kernel. One program of the grid stays on one block of rows or tile of keys.

A pass that merges its states is `by_rows`, or `split_keys` and then `merge_splits`. A pass that
adds is `by_rows` for what is indexed by row, and `prepare_rows` and then `by_keys` for what is
indexed by key alone. Only a sum that is indexed by both, or by computed places, needs atomics.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from typing import NamedTuple

from xattn._compile.ir import KEYS, ROWS, Node, Program, Ref, Step, Write
from xattn._compile.triton.elementwise import constant
from xattn._compile.triton.source import Source, changes

_PAIRS = ROWS, KEYS
_MOST = 2**31 - 1
_SCAN = 256  # how many blocks' reaches `by_keys` reads at once


class _Range(NamedTuple):
    """Tiles ``[start, stop)`` may hold work, and ``[low, high)`` of them are full but for holes."""

    start: str
    stop: str
    low: str
    high: str


def is_by_key(ref: Ref) -> bool:
    return KEYS in ref.axes and ROWS not in ref.axes


def by_rows(s: Source, program: Program) -> None:
    _begin(s, ROWS)
    sums = _fold_keys(s, program, _in_tiles(s, _reach(s, program)))
    _finish(s, program.writes, sums)


def split_keys(s: Source, program: Program) -> None:
    """Each program folds its share of a block's tiles, and leaves its states in the workspace."""
    _begin(s, ROWS)
    tiles, splits = _in_tiles(s, _reach(s, program)), s.number("splits")
    each = s.let(f"({tiles.stop} - {tiles.start} + {splits} - 1) // {splits}", "each")
    start = s.let(f"tl.minimum({tiles.start} + tl.program_id(1) * {each}, {tiles.stop})", "start")
    stop = f"tl.minimum({start} + {each}, {tiles.stop})"
    _fold_keys(s, program, _nested(s, tiles._replace(start=start, stop=stop)))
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
    reach, program_id = _reach(s, program), "tl.program_id(0).to(tl.int64)"
    overhangs = f"{s.length(ROWS)} - {s.place(ROWS).first} < {s.tiles.rows}"
    for n, x in enumerate(reach._replace(high=f"tl.where({overhangs}, 0, {reach.high})")):
        s.line(f"tl.store({s.pointer('reaches')} + {program_id} * 4 + {n}, {x})")
    for n, node in enumerate(prepared_columns(program)):
        at = _column(s, program, n, program_id)
        s.line(f"tl.store({at}, {s.value(node)}.to(tl.int32, bitcast=True))")


def by_keys(s: Source, program: Program) -> None:
    item, blocks = _begin(s, KEYS, backwards=False), s.number("row_tiles")
    first_block = s.let(f"{item}.to(tl.int64) * {blocks}", "first_block")
    blocks_seen, sums = _blocks_in_reach(s, first_block, blocks), _Sums(s, program, ROWS)

    def visit(step: Step, block: str) -> None:
        for n, node in enumerate(prepared_columns(program)):
            if node not in s.known:
                loaded = f"tl.load({_column(s, program, n, f'({first_block} + {block})')})"
                s.known[node] = s.let(f"{loaded}.to(tl.{node.dtype}, bitcast=True)", "column")
        sums.add(step)

    _walk(s, program, ROWS, blocks_seen, sums.terms, visit)
    _finish(s, (), sums.totals())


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


def _fold_keys(s: Source, program: Program, tiles: _Range) -> dict[Ref, str]:
    _start_states(s, program)
    sums = _Sums(s, program, KEYS)

    def by_pair(step: Step) -> list[Write]:
        return [write for write in step.writes if write.places or write.ref.axes == _PAIRS]

    def results(step: Step) -> list[Node]:
        return [*step.updates, *sums.terms(step), *(write.value for write in by_pair(step))]

    def visit(step: Step, tile: str) -> None:
        for write in by_pair(step):
            s.add_atomically(write)
        sums.add(step)
        _update_states(s, program, step)

    _walk(s, program, KEYS, tiles, results, visit)
    return sums.totals()


def _finish(s: Source, writes: Iterable[Write], totals: dict[Ref, str]) -> None:
    for ref, value, *_ in writes:
        totals[ref] = f"{totals[ref]} + {s.value(value)}" if ref in totals else s.value(value)
    for ref, total in totals.items():
        s.store(ref, s.let(total, "total"), s.variant.signature.dtype)


# Which tiles to visit


def _begin(s: Source, axis: str, backwards: bool = True) -> str:
    """Later rows see more keys, so they go first, and the programs end together."""
    tiles = s.number("row_tiles" if axis == ROWS else "key_tiles")
    item, tile = s.let(f"tl.program_id(0) // {tiles}", "item"), f"tl.program_id(0) % {tiles}"
    s.go_to_item(item)
    s.go_to(axis, f"({tiles} - 1 - {tile})" if backwards else f"({tile})")
    return item


def _reach(s: Source, program: Program) -> _Range:
    """The block's range, in keys. It comes from the caller's numbers, so it is cut to the array."""
    walk, inside = program.walk, s.place(ROWS).inside

    def over_rows(extreme: str, join: str, columns: Iterable[Node]) -> str:
        column = reduce(f"tl.{join}({{}}, {{}})".format, map(s.value, columns))
        found = f"tl.{extreme}(tl.where({inside}, {column}, {_MOST if extreme == 'min' else 0}))"
        return s.let(f"tl.minimum(tl.maximum({found}, 0), {s.length(KEYS)})", "reach")

    start, stop = over_rows("min", "maximum", walk.starts), over_rows("max", "minimum", walk.stops)
    if walk.bounds is not None:
        for end in (start, stop):
            _trim(s, walk.bounds[1], start, stop, end)
    low = over_rows("max", "maximum", walk.starts)
    return _Range(start, stop, low, over_rows("min", "minimum", walk.stops + walk.full_stops))


def _some_row(s: Source, column: Node, start: str, stop: str, negated: bool = False) -> str:
    """Whether one of the walk's bounds is set in some row, for the keys ``[start, stop)``."""
    s.known["probe", "first"], s.known["probe", "last"] = start, f"{stop} - 1"
    flags = "~" * negated + s.value(column)
    if inside := s.place(ROWS).inside:
        flags = f"{flags} & {inside}"
    return s.let(f"tl.max(({flags}).to(tl.int32), 0) != 0", "some")


def _trim(s: Source, possibly: Node, start: str, stop: str, end: str) -> None:
    """Move ``end`` in, past the keys that no row can see, by ever shorter steps."""
    step = s.let(f"{stop} - {start}", "step")
    with s.block(f"while {step} > 0"):
        moved = s.let(f"{start} + {step}" if end is start else f"{stop} - {step}", "moved")
        seen = _some_row(s, possibly, *((start, moved) if end is start else (moved, stop)))
        s.line(f"{end} = tl.where({seen}, {end}, {moved})")
        s.line(f"{step} = tl.minimum(tl.where({seen}, {step} >> 1, {step}), {stop} - {start})")


def _in_tiles(s: Source, reach: _Range) -> _Range:
    (start, stop, low, high), size = reach, s.tiles.keys
    stop = f"tl.where({start} < {stop}, ({stop} - 1) // {size} + 1, 0)"
    low = f"({low} + {size - 1}) // {size}"
    return _nested(s, _Range(f"{start} // {size}", stop, low, f"{high} // {size}"))


def _nested(s: Source, tiles: _Range) -> _Range:
    """The same range, with ``start <= low <= high <= stop``."""
    start = s.let(tiles.start, "start")
    stop = s.let(f"tl.maximum({tiles.stop}, {start})", "stop")
    low = s.let(f"tl.minimum(tl.maximum({tiles.low}, {start}), {stop})", "low")
    return _Range(start, stop, low, s.let(f"tl.minimum(tl.maximum({tiles.high}, {low}), {stop})"))


def _blocks_in_reach(s: Source, first_block: str, blocks: str) -> _Range:
    """The blocks of rows whose reach meets this tile of keys."""
    first = s.place(KEYS).first
    start, stop, low, high, fulls = (
        s.let(constant(x, "int32", [_SCAN]), "scan") for x in (_MOST, 0, _MOST, 0, 0)
    )
    with s.block(f"for scanned in range(0, {blocks}, {_SCAN})"):
        n = s.let(f"scanned + tl.arange(0, {_SCAN})", "block")
        at = s.let(f"{s.pointer('reaches')} + ({first_block} + {n}) * 4")
        reach = _Range(*(s.let(f"tl.load({at} + {i}, {n} < {blocks}, 0)") for i in range(4)))
        seen = s.let(f"({reach.start} - {first} < {s.tiles.keys}) & ({first} < {reach.stop})")
        full = s.let(f"({reach.low} <= {first}) & ({reach.high} - {first} >= {s.tiles.keys})")
        for flags, least, beyond in ((seen, start, stop), (full, low, high)):
            s.line(f"{least} = tl.minimum({least}, tl.where({flags}, {n}, {_MOST}))")
            s.line(f"{beyond} = tl.where({flags}, {n} + 1, {beyond})")
        s.line(f"{fulls} += {full}.to(tl.int32)")
    low, high = s.let(f"tl.min({low})", "low"), s.let(f"tl.max({high})", "high")
    # Full blocks that are not in one run are all taken as edges.
    high = f"tl.where(tl.sum({fulls}) == {high} - {low}, {high}, 0)"
    return _nested(
        s, _Range(f"tl.minimum(tl.min({start}), {blocks})", f"tl.max({stop})", low, high)
    )


def _walk(
    s: Source,
    program: Program,
    axis: str,
    tiles: _Range,
    results: Callable[[Step], list[Node]],
    visit: Callable[[Step, str], None],
) -> None:
    """Full tiles go in loops with no branch, where Triton loads ahead of the products."""
    (start, stop, low, high), walk = tiles, program.walk

    def hoist(step: Step) -> None:
        for node in _fixed_parts(results(step), axis):
            s.value(node)

    def some(flags: str) -> str:
        if inside := s.inside(_PAIRS):
            flags = f"{flags} & {inside}"
        return f"(tl.max(tl.max(({flags}).to(tl.int32), 1), 0) != 0)"

    def full_tiles(first: str, last: str) -> None:
        with s.block(f"for full in range({first}, {last})"):
            s.go_to(axis, "full", whole=True)
            visit(program.full, "full")

    def these_keys() -> tuple[str, str]:
        first = s.place(KEYS).first
        return first, f"tl.minimum({first} + {s.tiles.keys}, {s.length(KEYS)})"

    def has_holes() -> str:
        found = [] if walk.holes is None else [some(s.spread(walk.holes, _PAIRS))]
        if walk.bounds is not None:
            found.append(_some_row(s, walk.bounds[0], *these_keys(), negated=True))
        return " | ".join(found)

    def is_seen() -> str:
        hidden = walk.hidden or walk.holes
        assert hidden is not None
        if walk.bounds is None:
            return s.let(some("~" + s.spread(hidden, _PAIRS)), "seen")
        seen = _some_row(s, walk.bounds[1], *these_keys())
        with s.block(f"if {seen}"):
            s.line(f"{seen} = {some('~' + s.spread(hidden, _PAIRS))}")
        return seen

    def edge_at(n: str) -> str:
        tile = s.let(f"tl.where({n} < {low}, {n}, {n} + ({high} - {low}))", "tile")
        s.go_to(axis, tile)
        return tile

    def skip_empty(n: str, count: str) -> None:
        more = s.let(f"{n} < {count}", "more")
        with s.block(f"while {more}"):
            edge_at(n)
            is_empty = s.let(f"~{is_seen()}", "is_empty")
            s.line(f"{n} += {is_empty}.to(tl.int32)")
            s.line(f"{more} = {is_empty} & ({n} < {count})")

    hoist(program.full)
    if walk.holes is None and walk.bounds is None:
        full_tiles(low, high)
        hoist(program.edge)
        count = s.let(f"{stop} - ({high} - {low})", "count")
        if walk.hidden is None:
            with s.block(f"for edge in tl.range({start}, {count}, num_stages=1)"):
                visit(program.edge, edge_at("edge"))
            return
        n = s.let(start, "edge")
        skip_empty(n, count)
        with s.block(f"while {n} < {count}"):
            visit(program.edge, edge_at(n))
            s.line(f"{n} += 1")
            skip_empty(n, count)
        return

    # A run of tiles with no hole, then the tile that ended it, and so on.
    tile = s.let(start, "tile")
    with s.block(f"while {tile} < {stop}"):
        end, more = s.let(tile, "end"), s.let(f"({low} <= {tile}) & ({tile} < {high})", "more")
        with s.block(f"while {more}"):
            s.go_to(axis, end, whole=True)
            is_full = s.let(f"~({has_holes()})", "is_full")
            s.line(f"{end} += {is_full}.to(tl.int32)")
            s.line(f"{more} = {is_full} & ({end} < {high})")
        full_tiles(tile, end)
        with s.block(f"if {end} < {stop}"):
            s.go_to(axis, end)
            with s.block(f"if {is_seen()}"):
                visit(program.edge, end)
        s.line(f"{tile} = {end} + 1")


def _fixed_parts(results: Iterable[Node], axis: str) -> Iterator[Node]:
    """The largest expressions within ``results`` that a loop along ``axis`` leaves unchanged."""
    pending, seen = list(results), set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if changes(node, axis):
                pending += node.args
            else:
                yield node


# The workspace


@cache
def prepared_columns(program: Program) -> list[Node]:
    steps = program.full, program.edge
    terms = [write.value for step in steps for write in step.writes if is_by_key(write.ref)]
    parts = _fixed_parts(terms, KEYS)
    return [x for x in parts if x.axes == (ROWS,) and x.dtype in ("float32", "int32")]


def _column(s: Source, program: Program, n: int, block: str) -> str:
    first = f"({block} * {len(prepared_columns(program))} + {n}) * {s.tiles.rows}"
    return f"{s.pointer('columns')} + {first} + {s.place(ROWS).within}"


def _slot(s: Source, n: int, state: Node, split: str) -> str:
    slot = f"(tl.program_id(0).to(tl.int64) * {s.number('splits')} + {split})"
    for axis in s.ordered(state.axes):
        slot = f"({slot} * {s.sizes[axis]} + {s.along(s.place(axis).within, axis, state.axes)})"
    return f"{s.pointer(f'states_{n}')} + {slot}"

"""Which tiles a program visits, and the loops over them. All of it is decided on the device."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from xattn._compile.ir import KEYS, ROWS, Node, Program, Step
from xattn._compile.triton.elementwise import constant
from xattn._compile.triton.source import Source, changes

PAIRS = ROWS, KEYS
_MOST = 2**31 - 1
_SCAN = 256  # how many blocks' reaches `blocks_in_reach` reads at once


class Range(NamedTuple):
    """Tiles ``[start, stop)`` may hold work, and ``[low, high)`` of them are full but for holes."""

    start: str
    stop: str
    low: str
    high: str


def reach_of_block(s: Source, program: Program) -> Range:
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
    return Range(start, stop, low, over_rows("min", "minimum", walk.stops + walk.full_stops))


def _some_row(s: Source, column: Node, start: str, stop: str, negated: bool = False) -> str:
    """Whether one of the walk's bounds is set in some row, for the keys ``[start, stop)``."""
    s.known["probe", "first"], s.known["probe", "last"] = start, f"{stop} - 1"
    flags = "~" * negated + s.value(column)
    if inside := s.place(ROWS).inside:
        flags = f"{flags} & {inside}"
    return s.let(f"tl.max(({flags}).to(tl.int32), 0) != 0", "some")


def _trim(s: Source, possibly: Node, start: str, stop: str, end: str) -> None:
    """Move ``end`` in, past the tiles that no row can see, by ever fewer tiles at a time."""
    size = s.tiles.keys
    left = f"tl.where({start} < {stop}, ({stop} - 1) // {size} + 1 - {start} // {size}, 0)"
    step = s.let(left, "step")
    with s.block(f"while {step} > 0"):
        if end is start:
            moved = s.let(f"{start} // {size} * {size} + ({step} - 1) * {size}", "moved")
            s.line(f"{moved} += tl.minimum({stop} - {moved}, {size})")
        else:
            moved = s.let(f"tl.maximum((({stop} - 1) // {size} + 1 - {step}) * {size}, {start})")
        seen = _some_row(s, possibly, *((start, moved) if end is start else (moved, stop)))
        s.line(f"{end} = tl.where({seen}, {end}, {moved})")
        s.line(f"{step} = tl.minimum(tl.where({seen}, {step} >> 1, {step}), {left})")


def in_tiles(s: Source, reach: Range) -> Range:
    (start, stop, low, high), size = reach, s.tiles.keys
    stop = f"tl.where({start} < {stop}, ({stop} - 1) // {size} + 1, 0)"
    low = f"({low} + {size - 1}) // {size}"
    return nested(s, Range(f"{start} // {size}", stop, low, f"{high} // {size}"))


def nested(s: Source, tiles: Range) -> Range:
    """The same range, with ``start <= low <= high <= stop``."""
    start = s.let(tiles.start, "start")
    stop = s.let(f"tl.maximum({tiles.stop}, {start})", "stop")
    low = s.let(f"tl.minimum(tl.maximum({tiles.low}, {start}), {stop})", "low")
    return Range(start, stop, low, s.let(f"tl.minimum(tl.maximum({tiles.high}, {low}), {stop})"))


def blocks_in_reach(s: Source, first_block: str, blocks: str) -> Range:
    """The blocks of rows whose reach meets this tile of keys."""
    first = s.place(KEYS).first
    start, stop, low, high, fulls = (
        s.let(constant(x, "int32", [_SCAN]), "scan") for x in (_MOST, 0, _MOST, 0, 0)
    )
    with s.block(f"for scanned in range(0, {blocks}, {_SCAN})"):
        n = s.let(f"scanned + tl.arange(0, {_SCAN})", "block")
        at = s.let(f"{s.pointer('reaches')} + ({first_block} + {n}) * 4")
        reach = Range(*(s.let(f"tl.load({at} + {i}, {n} < {blocks}, 0)") for i in range(4)))
        seen = s.let(f"({reach.start} - {first} < {s.tiles.keys}) & ({first} < {reach.stop})")
        full = s.let(f"({reach.low} <= {first}) & ({reach.high} - {first} >= {s.tiles.keys})")
        for flags, least, beyond in ((seen, start, stop), (full, low, high)):
            s.line(f"{least} = tl.minimum({least}, tl.where({flags}, {n}, {_MOST}))")
            s.line(f"{beyond} = tl.where({flags}, {n} + 1, {beyond})")
        s.line(f"{fulls} += {full}.to(tl.int32)")
    low, high = s.let(f"tl.min({low})", "low"), s.let(f"tl.max({high})", "high")
    # Full blocks that are not in one run are all taken as edges.
    high = f"tl.where(tl.sum({fulls}) == {high} - {low}, {high}, 0)"
    return nested(s, Range(f"tl.minimum(tl.min({start}), {blocks})", f"tl.max({stop})", low, high))


def walk_tiles(
    s: Source,
    program: Program,
    axis: str,
    tiles: Range,
    results: Callable[[Step], list[Node]],
    visit: Callable[[Step, str], None],
) -> None:
    """Full tiles go in loops with no branch, where Triton loads ahead of the products."""
    (start, stop, low, high), walk = tiles, program.walk

    def hoist(step: Step) -> None:
        for node in fixed_parts(results(step), axis):
            s.value(node)

    def some(flags: str) -> str:
        if inside := s.inside(PAIRS):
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
        found = [] if walk.masked is None else [some(s.spread(walk.masked, PAIRS))]
        if walk.bounds is not None:
            found.append(_some_row(s, walk.bounds[0], *these_keys(), negated=True))
        return " | ".join(found)

    def is_seen() -> str:
        hidden = walk.hidden or walk.masked
        assert hidden is not None
        if walk.bounds is None:
            return s.let(some("~" + s.spread(hidden, PAIRS)), "seen")
        seen = _some_row(s, walk.bounds[1], *these_keys())
        with s.block(f"if {seen}"):
            s.line(f"{seen} = {some('~' + s.spread(hidden, PAIRS))}")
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
    if walk.masked is None and walk.bounds is None:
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
            with s.scope():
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


def fixed_parts(results: Iterable[Node], axis: str) -> Iterator[Node]:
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

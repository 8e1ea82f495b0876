"""The loop over a program's tiles, in three forms, by how much the rules leave to find out.

In each, full tiles go in a loop with no branch, where Triton loads ahead of the products.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Protocol

from xattn._compile.ir import DEPTH, KEYS, ROWS, WIDTH, Node, Program, Step, Walk
from xattn._compile.triton.reach import Reach, in_any_row
from xattn._compile.triton.source import Source

PAIRS = ROWS, KEYS


class Body(Protocol):
    """What a kernel does with a step of the program, on the tile where the loop stands."""

    def results(self, step: Step) -> list[Node]: ...
    def visit(self, step: Step, tile: str) -> None: ...


def walk_tiles(s: Source, program: Program, tiles: Reach, body: Body) -> None:
    walk = program.walk
    if walk.masked is not None or walk.bounds is not None:
        runs_of_full_tiles(s, program, tiles, body)
    elif walk.hidden is not None:
        full_then_visible_edges(s, program, tiles, body)
    else:
        full_then_edges(s, program, tiles, body)


def full_then_edges(s: Source, program: Program, tiles: Reach, body: Body) -> None:
    """Each row sees one interval of keys, as under causality, a window or lengths::

    for tile in range(full_start, full_stop): full(tile)
    for tile in the rest of range(start, stop): edge(tile)
    """
    _hoist(s, body.results(program.full))
    _full_tiles(s, program, tiles.full_start, tiles.full_stop, body)
    _hoist(s, body.results(program.edge))
    with s.block(f"for edge in tl.range({tiles.start}, {_edges_stop(s, tiles)}, num_stages=1)"):
        body.visit(program.edge, _go_to_edge(s, tiles, "edge"))


def full_then_visible_edges(s: Source, program: Program, tiles: Reach, body: Body) -> None:
    """A segment may come in pieces, so an edge may be empty::

    for tile in range(full_start, full_stop): full(tile)
    while (tile := the next of the rest that has a visible pair): edge(tile)
    """
    _hoist(s, body.results(program.full))
    _full_tiles(s, program, tiles.full_start, tiles.full_stop, body)
    _hoist(s, body.results(program.edge))
    stop, edge = _edges_stop(s, tiles), s.let(tiles.start, "edge")
    _skip_empty_edges(s, program.walk, tiles, edge, stop)
    with s.block(f"while {edge} < {stop}"):
        with s.scope():
            body.visit(program.edge, _go_to_edge(s, tiles, edge))
        s.line(f"{edge} += 1")
        _skip_empty_edges(s, program.walk, tiles, edge, stop)


def runs_of_full_tiles(s: Source, program: Program, tiles: Reach, body: Body) -> None:
    """A mask, a bias or a `mask_mod` can make any tile an edge::

    while tile < stop:
        end = the first from tile on that is not full
        for n in range(tile, end): full(n)
        if end < stop and it has a visible pair: edge(end)
        tile = end + 1
    """
    _hoist(s, body.results(program.full))
    tile = s.let(tiles.start, "tile")
    with s.block(f"while {tile} < {tiles.stop}"):
        end = s.let(tile, "end")
        more = s.let(f"({tiles.full_start} <= {tile}) & ({tile} < {tiles.full_stop})", "more")
        with s.block(f"while {more}"):
            s.go_to(s.inner, end, whole=True)
            is_full = s.let(f"~({_has_masked_pair(s, program.walk)})", "is_full")
            s.line(f"{end} += {is_full}.to(tl.int32)")
            s.line(f"{more} = {is_full} & ({end} < {tiles.full_stop})")
        _full_tiles(s, program, tile, end, body)
        with s.block(f"if {end} < {tiles.stop}"):
            s.go_to(s.inner, end)
            with s.block(f"if {_has_visible_pair(s, program.walk)}"):
                body.visit(program.edge, end)
        s.line(f"{tile} = {end} + 1")


def _full_tiles(s: Source, program: Program, start: str, stop: str, body: Body) -> None:
    with s.block(f"for full in range({start}, {stop})"):
        s.go_to(s.inner, "full", whole=True)
        body.visit(program.full, "full")


def _edges_stop(s: Source, tiles: Reach) -> str:
    """Edges are numbered from ``tiles.start``, as if the full tiles were not there."""
    return s.let(f"{tiles.stop} - ({tiles.full_stop} - {tiles.full_start})", "edges_stop")


def _go_to_edge(s: Source, tiles: Reach, edge: str) -> str:
    after_full = f"{edge} + ({tiles.full_stop} - {tiles.full_start})"
    tile = s.let(f"tl.where({edge} < {tiles.full_start}, {edge}, {after_full})", "tile")
    s.go_to(s.inner, tile)
    return tile


def _skip_empty_edges(s: Source, walk: Walk, tiles: Reach, edge: str, stop: str) -> None:
    more = s.let(f"{edge} < {stop}", "more")
    with s.block(f"while {more}"):
        _go_to_edge(s, tiles, edge)
        is_empty = s.let(f"~{_has_visible_pair(s, walk)}", "is_empty")
        s.line(f"{edge} += {is_empty}.to(tl.int32)")
        s.line(f"{more} = {is_empty} & ({edge} < {stop})")


def _has_masked_pair(s: Source, walk: Walk) -> str:
    reasons = [] if walk.masked is None else [_any_pair(s, s.spread(walk.masked, PAIRS))]
    if walk.bounds is not None:
        surely, _ = walk.bounds
        reasons.append(in_any_row(s, surely, s.places[KEYS].first, _keys_stop(s), negated=True))
    return " | ".join(reasons)


def _has_visible_pair(s: Source, walk: Walk) -> str:
    hidden = walk.hidden or walk.masked
    assert hidden is not None
    if walk.bounds is None:
        return s.let(_any_pair(s, f"~{s.spread(hidden, PAIRS)}"), "seen")
    _, possibly = walk.bounds  # a column, so it is asked before the pairs are
    seen = in_any_row(s, possibly, s.places[KEYS].first, _keys_stop(s))
    with s.block(f"if {seen}"):
        s.line(f"{seen} = {_any_pair(s, f'~{s.spread(hidden, PAIRS)}')}")
    return seen


def _any_pair(s: Source, flags: str) -> str:
    flags = " & ".join(filter(None, [flags, s.inside(PAIRS)]))
    return f"(tl.max(tl.max(({flags}).to(tl.int32), 1), 0) != 0)"


def _keys_stop(s: Source) -> str:
    return f"tl.minimum({s.places[KEYS].first} + {s.config.keys}, {s.length(KEYS)})"


def _hoist(s: Source, results: Iterable[Node]) -> None:
    for node in invariants(results, s.inner):
        s.value(node)
        if s.variant.splits_factors() and _is_whole_factor(s, node):
            s.terms_of(node)


def _is_whole_factor(s: Source, node: Node) -> bool:
    """Whether it is a tile of head vectors that products take at once, not a part at a time."""
    heads = [axis for axis in node.axes if axis in (DEPTH, WIDTH)]
    return bool(heads) and s.variant.head_size(heads[0]) <= s.config.part


def invariants(results: Iterable[Node], axis: str) -> Iterator[Node]:
    """The largest expressions within ``results`` that a loop along ``axis`` leaves unchanged."""
    pending, seen = list(results), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if changes(node, axis):
                pending += node.args
            else:
                yield node


@cache
def changes(node: Node, axis: str) -> bool:
    """Whether a value differs from step to step of a loop along ``axis``."""
    is_moving = node.op in ("state", "probe") or axis in node.axes
    return is_moving or any(changes(x, axis) for x in node.args)

"""The range of tiles that a program visits. All of it is decided on the device."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from xattn._compile.ir import KEYS, ROWS, Node, Walk
from xattn._compile.triton.elementwise import constant
from xattn._compile.triton.source import Source
from xattn._core.call import MAX_INDEX

_SCAN = 256  # how many blocks' reaches `blocks_in_reach` reads at once


class Reach(NamedTuple):
    """``[start, stop)`` may hold work. Only a mask hides pairs in ``[full_start, full_stop)``."""

    start: str
    stop: str
    full_start: str
    full_stop: str


def keys_in_reach(s: Source, walk: Walk) -> Reach:
    """Of this block of rows, in keys."""
    starts = _by_row(s, "tl.maximum", walk.starts)
    start = _over_rows(s, "tl.min", starts)
    stop = _over_rows(s, "tl.max", _by_row(s, "tl.minimum", walk.stops))
    if walk.bounds is not None:
        _, possibly = walk.bounds
        _skip_first_tiles(s, possibly, start, stop)
        _skip_last_tiles(s, possibly, start, stop)
    full_start = _over_rows(s, "tl.max", starts)
    full_stop = _over_rows(s, "tl.min", _by_row(s, "tl.minimum", walk.stops + walk.full_stops))
    return Reach(start, stop, full_start, full_stop)


def _by_row(s: Source, join: str, columns: Iterable[Node]) -> str:
    return reduce(lambda x, y: f"{join}({x}, {y})", map(s.value, columns))


def _over_rows(s: Source, extreme: str, column: str) -> str:
    """The column comes from the caller's numbers, so the result is cut to the array."""
    padding = MAX_INDEX if extreme == "tl.min" else 0
    found = f"{extreme}(tl.where({s.places[ROWS].inside}, {column}, {padding}))"
    return s.let(f"tl.minimum(tl.maximum({found}, 0), {s.length(KEYS)})", "reach")


def in_any_row(s: Source, bound: Node, start: str, stop: str, *, negated: bool = False) -> str:
    """Whether one of `Walk.bounds` holds in some row, for the keys ``[start, stop)``."""
    s.probes = {"first": start, "last": f"{stop} - 1"}
    flags = f"~{s.value(bound)}" if negated else s.value(bound)
    flags = " & ".join(filter(None, [flags, s.places[ROWS].inside]))
    return s.let(f"tl.max(({flags}).to(tl.int32), 0) != 0", "any")


def _skip_first_tiles(s: Source, possibly: Node, start: str, stop: str) -> None:
    """Move ``start`` on by ``step`` tiles if no row can see them, and else halve ``step``."""
    size, remaining = s.config.keys, _count_tiles(s, start, stop)
    step = s.let(remaining, "step")
    with s.block(f"while {step} > 0"):
        moved = s.let(f"{start} // {size} * {size} + ({step} - 1) * {size}", "moved")
        s.line(f"{moved} += tl.minimum({stop} - {moved}, {size})")
        seen = in_any_row(s, possibly, start, moved)
        s.line(f"{start} = tl.where({seen}, {start}, {moved})")
        s.line(f"{step} = tl.minimum(tl.where({seen}, {step} >> 1, {step}), {remaining})")


def _skip_last_tiles(s: Source, possibly: Node, start: str, stop: str) -> None:
    """Likewise, move ``stop`` back."""
    size, remaining = s.config.keys, _count_tiles(s, start, stop)
    step = s.let(remaining, "step")
    with s.block(f"while {step} > 0"):
        moved = s.let(f"tl.maximum((({stop} - 1) // {size} + 1 - {step}) * {size}, {start})")
        seen = in_any_row(s, possibly, moved, stop)
        s.line(f"{stop} = tl.where({seen}, {stop}, {moved})")
        s.line(f"{step} = tl.minimum(tl.where({seen}, {step} >> 1, {step}), {remaining})")


def _count_tiles(s: Source, start: str, stop: str) -> str:
    size = s.config.keys
    return f"tl.where({start} < {stop}, ({stop} - 1) // {size} + 1 - {start} // {size}, 0)"


def tiles_in_reach(s: Source, walk: Walk) -> Reach:
    """Of this block of rows, in tiles of keys."""
    keys, size = keys_in_reach(s, walk), s.config.keys
    stop = f"tl.where({keys.start} < {keys.stop}, ({keys.stop} - 1) // {size} + 1, 0)"
    full_start = f"({keys.full_start} + {size - 1}) // {size}"
    return nested(
        s, Reach(f"{keys.start} // {size}", stop, full_start, f"{keys.full_stop} // {size}")
    )


def nested(s: Source, tiles: Reach) -> Reach:
    """The same range, with ``start <= full_start <= full_stop <= stop``."""
    start = s.let(tiles.start, "start")
    stop = s.let(f"tl.maximum({tiles.stop}, {start})", "stop")
    full_start = s.let(f"tl.minimum(tl.maximum({tiles.full_start}, {start}), {stop})", "full_start")
    full_stop = s.let(
        f"tl.minimum(tl.maximum({tiles.full_stop}, {full_start}), {stop})", "full_stop"
    )
    return Reach(start, stop, full_start, full_stop)


def blocks_in_reach(s: Source, first_block: str, blocks: str) -> Reach:
    """Of this tile of keys, in blocks of rows. It scans the `keys_in_reach` of every block."""
    first, size = s.places[KEYS].first, s.config.keys
    least, zero = constant(MAX_INDEX, "int32", [_SCAN]), constant(0, "int32", [_SCAN])
    start, stop = s.let(least, "start"), s.let(zero, "stop")
    full_start, full_stop = s.let(least, "full_start"), s.let(zero, "full_stop")
    full_count = s.let(zero, "full_count")
    with s.block(f"for scanned in range(0, {blocks}, {_SCAN})"):
        n = s.let(f"scanned + tl.arange(0, {_SCAN})", "block")
        at = s.let(f"{s.pointer('reaches')} + ({first_block} + {n}) * 4")
        keys = Reach._make(s.let(f"tl.load({at} + {i}, {n} < {blocks}, 0)") for i in range(4))
        seen = s.let(f"({keys.start} - {first} < {size}) & ({first} < {keys.stop})")
        full = s.let(f"({keys.full_start} <= {first}) & ({keys.full_stop} - {first} >= {size})")
        s.line(f"{start} = tl.minimum({start}, tl.where({seen}, {n}, {MAX_INDEX}))")
        s.line(f"{stop} = tl.where({seen}, {n} + 1, {stop})")
        s.line(f"{full_start} = tl.minimum({full_start}, tl.where({full}, {n}, {MAX_INDEX}))")
        s.line(f"{full_stop} = tl.where({full}, {n} + 1, {full_stop})")
        s.line(f"{full_count} += {full}.to(tl.int32)")
    full_start, full_stop = s.let(f"tl.min({full_start})"), s.let(f"tl.max({full_stop})")
    # Full blocks that are not in one run are all taken as edges.
    full_stop = f"tl.where(tl.sum({full_count}) == {full_stop} - {full_start}, {full_stop}, 0)"
    start, stop = f"tl.minimum(tl.min({start}), {blocks})", f"tl.max({stop})"
    return nested(s, Reach(start, stop, full_start, full_stop))

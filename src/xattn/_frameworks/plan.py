"""Plans, on the host, which key tiles each block of queries visits.

A strip is a span of rows, over all the heads that share their rules and so can share a plan. Its
keys are sorted into runs, first by position and then by the patterns, and runs are cut into tiles.
"""

from collections.abc import Callable, Iterable
from itertools import groupby, pairwise, product
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from xattn._core.array import Array, Shape
from xattn._core.call import Call
from xattn._core.intervals import Interval
from xattn._core.ops import Block, Box, KeyTile, Span
from xattn._core.visibility import BlockBounds, block_bounds
from xattn._kernels.tiling import TileShape, even_split

_EMPTY, _EDGE, _FULL = range(3)
_WHOLE = slice(None)


class _Run(NamedTuple):
    start: int
    stop: int
    kind: int  # the strip sees none of these keys, some of their pairs, or all


class StripKeys(NamedTuple):
    """A strip, and the keys that it sees by position."""

    strip: Block
    keys: Span


# Both give None where values cannot be read. The second stacks the flags of `key_visibility`.
ToHost: TypeAlias = Callable[[Array], np.ndarray | None]
ReadVisibility: TypeAlias = Callable[[Call, list[StripKeys]], Iterable[np.ndarray | None]]


def index(box: Box, shape: Shape) -> tuple[EllipsisType | slice, ...]:
    """The subscript that takes ``box`` from an array, leaving its broadcast axes alone."""
    slices = [
        _WHOLE if span is None or size == 1 else slice(span.start, span.start + span.size)
        for span, size in zip(box, shape[-len(box) :], strict=True)
    ]
    return ..., *slices


def plan_blocks(
    call: Call, tiles: TileShape, to_host: ToHost, read_visibility: ReadVisibility
) -> list[Block]:
    """Every block of the call, with a list of `KeyTile` as its `Block.visits`."""
    *heads, rows, _ = call.q.shape
    if 0 in heads or rows == 0:
        return []
    rules = call.rules()
    cuts = [_spans(0, n, size) for n, size in zip(heads, tiles.heads, strict=True)]
    varies = [any(x.shape[axis] != 1 for x in rules) for axis in range(len(heads))]
    outer = [spans if apart else [None] for spans, apart in zip(cuts, varies, strict=True)]
    on_host = {name: to_host(x) for name, x in call.bounds().items()}
    cu_seqlens = None if call.cu_seqlens is None else to_host(call.cu_seqlens)
    strips = [
        Block(box, span)
        for box in product(*outer)
        for start, stop in pairwise(_row_cuts(call, box, cu_seqlens, on_host, tiles.grain))
        for span in _spans(start, stop, tiles.queries)
    ]

    runs_by_strip = []
    for strip in strips:
        ranges = {name: _range_within(strip, values) for name, values in on_host.items()}
        runs_by_strip.append(_runs_by_position(block_bounds(call, strip.rows, ranges)))
    if call.has_patterns():
        pairs = zip(strips, runs_by_strip, strict=True)
        with_keys = [StripKeys(strip, _hull(runs)) for strip, runs in pairs if runs]
        flags = iter(read_visibility(call, with_keys))
        runs_by_strip = [_narrow(runs, next(flags)) if runs else [] for runs in runs_by_strip]

    blocks = []
    for strip, runs in zip(strips, runs_by_strip, strict=True):
        visits = _cut(runs, tiles)
        inner = [spans if at is None else [at] for spans, at in zip(cuts, strip.heads, strict=True)]
        blocks += [Block(box, strip.rows, visits) for box in product(*inner)]
    return blocks


def _row_cuts(
    call: Call,
    heads: Box,
    cu_seqlens: np.ndarray | None,
    bounds: dict[str, np.ndarray | None],
    grain: int,
) -> list[int]:
    """The rows across which no strip goes, from the first to the end.

    A strip visits the keys of all its sequences, so only those with few keys share one. In pages
    none can, and if it is not known where they start, each row stands alone.
    """
    rows, is_paged = call.q.shape[-2], call.block_table is not None
    if cu_seqlens is None:
        return list(range(rows + 1)) if is_paged else [0, rows]

    def in_these_heads(x: np.ndarray) -> np.ndarray:
        return x[index((*heads, None, None), x.shape)]

    cuts = np.union1d(in_these_heads(cu_seqlens), [0, rows]).clip(0, rows)
    lengths, origin = bounds.get("lengths"), bounds.get("origin")
    if is_paged or lengths is None:
        return cuts.tolist()
    keys = in_these_heads(lengths if origin is None else lengths + origin)
    by_row = np.broadcast_to(keys.reshape(-1, keys.shape[-2]).max(0), rows)
    is_long = by_row[cuts[:-1]] >= grain
    return [0, *cuts[1:-1][is_long[:-1] | is_long[1:]].tolist(), rows]


def visited_keys(block: Block) -> Span:
    """One span over all the tiles that a block visits."""
    if not block.visits:
        return Span(0, 0)
    first, last = block.visits[0].keys, block.visits[-1].keys
    return Span(first.start, last.start + last.size - first.start)


def _spans(start: int, stop: int, size: int) -> list[Span]:
    return [Span(at, min(size, stop - at)) for at in range(start, stop, size)]


def _hull(runs: list[_Run]) -> Span:
    return Span(runs[0].start, runs[-1].stop - runs[0].start)


def _range_within(strip: Block, values: np.ndarray | None) -> Interval:
    if values is None:
        return Interval(-(2**31), 2**31)
    part = values[index(strip.at_rows(), values.shape)]
    return Interval(int(part.min()), int(part.max()))


def _runs_by_position(bounds: BlockBounds) -> list[_Run]:
    start, stop, full_start, full_stop = bounds
    if full_stop < stop:
        full_stop -= 1  # the edge then starts on the diagonal, and is as wide as it is tall
    if full_start >= full_stop:
        return [_Run(start, stop, _EDGE)] if start < stop else []
    runs = (
        _Run(start, full_start, _EDGE),
        _Run(full_start, full_stop, _FULL),
        _Run(full_stop, stop, _EDGE),
    )
    return [run for run in runs if run.start < run.stop]


def _narrow(runs: list[_Run], flags: np.ndarray | None) -> list[_Run]:
    """Split the runs where the patterns hide keys."""
    start, stop = runs[0].start, runs[-1].stop
    if flags is None:
        return [_Run(start, stop, _EDGE)]
    some, every = flags
    kinds = np.repeat([run.kind for run in runs], [run.stop - run.start for run in runs])
    kinds = np.where(some, np.where(every, kinds, _EDGE), _EMPTY)
    changes = np.flatnonzero(np.diff(kinds, prepend=-1))
    starts = (start + changes).tolist()
    runs = list(map(_Run, starts, [*starts[1:], stop], kinds[changes].tolist()))
    # No edge may absorb the empty keys at either end.
    if runs[-1].kind == _EMPTY:
        runs.pop()
    return runs[1:] if runs and runs[0].kind == _EMPTY else runs


def _cut(runs: list[_Run], tiles: TileShape) -> list[KeyTile]:
    """Let edges absorb the runs that are too short to stand alone, and cut runs into tiles."""

    def treated_as(run: _Run) -> int:
        return run.kind if len(runs) == 1 or run.stop - run.start >= tiles.grain else _EDGE

    visits = []
    for kind, group in groupby(runs, treated_as):
        if kind != _EMPTY:
            keys = _hull(list(group))
            spans = _spans(keys.start, keys.start + keys.size, even_split(keys.size, tiles.keys))
            visits += [KeyTile(span, is_edge=kind == _EDGE) for span in spans]
    return visits

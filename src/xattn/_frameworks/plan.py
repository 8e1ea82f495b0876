"""Plans, on the host, which key tiles each block of queries visits."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, product
from typing import Any

import numpy as np

from xattn._core.call import Array, Call, Spec
from xattn._core.ops import Block, Box, Ops, Span
from xattn._core.visibility import key_interval, key_visibility
from xattn._kernels.tiling import Tiles, even_split

ToHost = Callable[[Array], np.ndarray | None]
Run = tuple[int, int, int]  # start, stop and one of the kinds below
_EMPTY, _EDGE, _FULL = range(3)


def index(box: Box, shape: tuple[int, ...]) -> tuple:
    """The subscript that takes ``box`` from an array, leaving its broadcast axes alone."""
    return (
        ...,
        *[
            _WHOLE if span is None or size == 1 else slice(span[0], span[0] + span[1])
            for span, size in zip(box, shape[-len(box) :], strict=True)
        ],
    )


_WHOLE = slice(None)


def plan_blocks(call: Call, tiles: Tiles, ops: Ops, to_host: ToHost, on_cpu: bool) -> list[Block]:
    """Every block of the call, with its plan: a list of ``(keys, is_edge)``."""
    *heads, rows, _ = call.q.shape
    rules, count = call.rules(), call.key_count()
    if 0 in heads or rows == 0:
        return []

    # Heads that share their rules share a plan. A strip is the blocks that do.
    cuts = [_spans(0, n, size) for n, size in zip(heads, tiles.heads, strict=True)]
    varies = [any(x.shape[axis] != 1 for x in rules) for axis in range(len(heads))]
    outer = [spans if apart else [None] for spans, apart in zip(cuts, varies, strict=True)]
    strips = [
        Block(box, span) for box in product(*outer) for span in _spans(0, rows, tiles.queries)
    ]

    offsets = _extremes(call.offsets, (0, 0), (-(2**31), 2**31), to_host)
    lengths = _extremes(call.lengths, (count, count), (0, count), to_host)
    origins = _extremes(call.origin, (0, 0), (-count, 0), to_host)
    all_runs = []
    for strip in strips:
        (low, high), first = offsets(strip), call.spec.offset + strip.rows.start
        last = first + strip.rows.size - 1
        shortest, longest = (min(n, count) for n in lengths(strip))
        latest, earliest = (-origin for origin in origins(strip))
        ends = (earliest, longest), (latest, shortest)
        all_runs.append(_runs_by_position(call.spec, first + low, last + high, *ends))
    if call.has_patterns():
        all_runs = _narrow(call, strips, all_runs, ops, to_host, on_cpu)

    blocks = []
    for strip, runs in zip(strips, all_runs, strict=True):
        plan = _cut(runs, tiles)
        inner = [spans if at is None else [at] for spans, at in zip(cuts, strip.heads, strict=True)]
        blocks += [Block(box, strip.rows, plan) for box in product(*inner)]
    return blocks


def reach(block: Block) -> Span:
    """One span over all the tiles of a block's plan."""
    if not block.plan:
        return Span(0, 0)
    (first, _), (last, _) = block.plan[0], block.plan[-1]
    return Span(first.start, last.start + last.size - first.start)


def _spans(start: int, stop: int, size: int) -> list[Span]:
    return [Span(at, min(size, stop - at)) for at in range(start, stop, size)]


def _extremes(
    x: Array, absent: tuple[int, int], unknown: tuple[int, int], to_host: ToHost
) -> Callable[[Block], tuple[int, int]]:
    """Read ``x`` once, and give a function from a strip to its least and greatest value."""
    values = None if x is None else to_host(x)
    if values is None:
        return lambda strip: absent if x is None else unknown

    def within(strip: Block) -> tuple[int, int]:
        part = values[index(strip.at_rows(), values.shape)]
        return int(part.min()), int(part.max())

    return within


def _runs_by_position(
    spec: Spec, first: int, last: int, of_some: tuple[int, int], of_all: tuple[int, int]
) -> list[Run]:
    """The two pairs bound the keys that are in the sequence of some query, and of every one."""
    start, stop = key_interval(spec, first, last, of_some[1])
    low, high = key_interval(spec, last, first, of_all[1])
    start, low = max(start, of_some[0]), max(low, of_all[0])
    if high < stop:
        high -= 1  # the edge then starts on the diagonal, and is as wide as it is tall
    if low >= high:
        return [(start, stop, _EDGE)] if start < stop else []
    runs = (start, low, _EDGE), (low, high, _FULL), (high, stop, _EDGE)
    return [run for run in runs if run[0] < run[1]]


def _narrow(
    call: Call,
    strips: list[Block],
    all_runs: list[list[Run]],
    ops: Ops,
    to_host: ToHost,
    on_cpu: bool,
) -> list[list[Run]]:
    """Split each strip's runs where segments, the mask or the bias hide keys."""
    xp = ops.xp
    reaches = [Span(runs[0][0], runs[-1][1] - runs[0][0]) if runs else None for runs in all_runs]
    flags_by_strip = (
        xp.stack(key_visibility(call, strip, keys, ops))
        for strip, keys in zip(strips, reaches, strict=True)
        if keys is not None
    )
    flags = map(to_host, flags_by_strip) if on_cpu else _read_together(flags_by_strip, xp, to_host)
    return [_split(runs, next(flags)) if runs else [] for runs in all_runs]


def _read_together(
    flags_by_strip: Iterable[Array], xp: Any, to_host: ToHost
) -> Iterator[np.ndarray | None]:
    """One transfer for all of them, since each makes the host wait for the device."""
    parts = list(flags_by_strip)
    joined, at = to_host(xp.concat(parts, axis=1)), 0
    for part in parts:
        yield None if joined is None else joined[:, at : at + part.shape[1]]
        at += part.shape[1]


def _split(runs: list[Run], flags: np.ndarray | None) -> list[Run]:
    origin, end = runs[0][0], runs[-1][1]
    if flags is None:
        return [(origin, end, _EDGE)]
    kinds = np.repeat([kind for _, _, kind in runs], [stop - start for start, stop, _ in runs])
    kinds = np.where(flags[0], np.where(flags[1], kinds, _EDGE), _EMPTY)
    bounds = np.concatenate([[0], np.flatnonzero(np.diff(kinds)) + 1, [end - origin]])
    starts, stops = (origin + bounds[:-1]).tolist(), (origin + bounds[1:]).tolist()
    runs = list(zip(starts, stops, kinds[bounds[:-1]].tolist(), strict=True))
    return runs[runs[0][2] == _EMPTY : len(runs) - (runs[-1][2] == _EMPTY)]


def _cut(runs: list[Run], tiles: Tiles) -> list[tuple[Span, bool]]:
    """Let edges absorb the runs that are too short to stand alone, and cut runs into tiles."""
    if len(runs) > 1:
        joined = []
        for kind, group in groupby(runs, lambda r: r[2] if r[1] - r[0] >= tiles.grain else _EDGE):
            members = list(group)
            joined.append((members[0][0], members[-1][1], kind))
        runs = joined
    return [
        (keys, kind == _EDGE)
        for start, stop, kind in runs
        if kind != _EMPTY
        for keys in _spans(start, stop, even_split(stop - start, tiles.keys))
    ]

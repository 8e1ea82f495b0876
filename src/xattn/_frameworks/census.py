"""Counts a call's skipped, full and edge tiles on the host, without computing a score."""

from math import prod
from typing import NamedTuple

import numpy as np

from xattn._core.array import ceil_div
from xattn._core.call import Call
from xattn._core.intervals import Interval
from xattn._core.ops import Block, Ops, Span
from xattn._core.visibility import block_bounds, key_visibility
from xattn._frameworks.base import Framework
from xattn._frameworks.eager import EagerOps
from xattn._kernels.tiling import TileShape

# These bound the work, at any length. Evenly spaced blocks then stand for the others.
_MOST_BLOCKS, _MOST_KEYS_IN_ALL = 256, 2**24


class TileShares(NamedTuple):
    skipped: float  # the three add up to 1
    full: float
    edge: float
    shape: tuple[int, int]  # a tile's queries and keys

    def __str__(self) -> str:
        shares = f"{self.skipped:.1%} skipped, {self.full:.1%} full, {self.edge:.1%} edge"
        return f"tiles of {self.shape[0]} x {self.shape[1]}: {shares}"


def tile_shares(call: Call, framework: Framework, shape: tuple[int, int]) -> TileShares | None:
    """None if the call has no tiles, or if one of its rules cannot be read."""
    *heads, rows, _ = call.q.shape
    count, (queries, keys) = call.k.shape[-2], shape
    if framework.execution.rewrites_python():
        return None
    if not all(type(n) is int and n > 0 for n in (*heads, rows, count)):
        return None
    if call.has_patterns() and count > _MOST_KEYS_IN_ALL:
        return None
    ids = set(map(id, call.rules()))
    rules = {name: framework.peek(x) for name, x in call.arrays().items() if id(x) in ids}
    if any(x is None for x in rules.values()):
        return None

    call, tiles = call.with_arrays(rules), TileShape(tuple(heads), queries, keys, grain=1)
    ops = EagerOps(np, framework.work_name(call.q), None, tiles, np.asarray, on_cpu=True)
    with np.errstate(all="ignore"):
        counts = [_full_and_edge(call, block, keys, ops) for block in _blocks(call, queries)]
    full, edge = np.sum(counts, axis=0).tolist()
    total = len(counts) * ceil_div(count, keys)
    return TileShares((total - full - edge) / total, full / total, edge / total, shape)


def _blocks(call: Call, queries: int) -> list[Block]:
    """Items and key heads that share their rules count as one. A group's heads share a block."""
    rows, count = call.q.shape[-2], call.k.shape[-2]
    items = np.broadcast_shapes((1,) * (call.q.ndim - 3), *[x.shape[:-3] for x in call.rules()])
    strips = ceil_div(rows, queries)
    sample = min(prod(items) * strips, _MOST_BLOCKS, ceil_div(_MOST_KEYS_IN_ALL, count))
    blocks = []
    for n in range(sample):
        start = (2 * n + 1) * strips // (2 * sample) * queries
        item = np.unravel_index(n % prod(items), items)
        heads = (*[Span(int(at), 1) for at in item], None)
        blocks.append(Block(heads, Span(start, min(queries, rows - start))))
    return blocks


def _full_and_edge(call: Call, block: Block, keys: int, ops: Ops) -> tuple[int, int]:
    """Tiles lie on a grid from key 0, and are trimmed to the keys that the block reaches."""
    parts = {name: np.asarray(ops.take(x, block.at_rows())) for name, x in call.bounds().items()}
    ranges = {name: Interval(int(x.min()), int(x.max())) for name, x in parts.items()}
    start, stop, full_start, full_stop = block_bounds(call, block.rows, ranges)
    if start >= stop:
        return 0, 0
    if not call.has_patterns():
        firsts, ends = _grid(start, stop, keys)
        full = np.sum((full_start <= firsts) & (ends <= full_stop))
        return int(full), int(len(firsts) - full)

    some, every = map(np.asarray, key_visibility(call, block, Span(start, stop - start), ops))
    seen = np.flatnonzero(some)
    if not seen.size:
        return 0, 0
    firsts, ends = _grid(start + seen[0], start + seen[-1] + 1, keys)
    is_visited = np.logical_or.reduceat(some, firsts - start)
    is_whole = np.logical_and.reduceat(every[: seen[-1] + 1], firsts - start)
    full = np.sum(is_whole & (full_start <= firsts) & (ends <= full_stop))
    return int(full), int(is_visited.sum() - full)


def _grid(start: int, stop: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each tile of ``[start, stop)`` begins and ends."""
    lines = np.arange(start // size, ceil_div(stop, size) + 1) * size
    lines = lines.clip(start, stop)
    return lines[:-1], lines[1:]

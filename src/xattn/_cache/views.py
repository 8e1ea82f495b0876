"""Which stored keys a step's queries are given, and where the queries stand among them."""

from typing import Any, NamedTuple

import numpy as np

from xattn._cache.edits import count_up
from xattn._cache.state import MOST_TOKENS, Shared, State, read
from xattn._core.call import Array
from xattn._frameworks.base import Framework
from xattn._text import describe


class View(NamedTuple):
    """The numbers are ints, or arrays of the batch shape."""

    keys: Array
    values: Array
    lengths: Any  # kv_lengths
    offsets: Any  # q_offset
    first: Any = 0  # the token that key 0 is
    failed: Array | None = None  # (..., L or 1): the rows whose result must be NaN


def prefix(
    framework: Framework, state: State, shared: Shared | None, queries: int, count: int
) -> View:
    """The first ``count`` slots of a cache that does not roll."""
    keys, values = state.keys, state.values
    if count < state.capacity():
        keys, values = keys[..., :count, :], values[..., :count, :]
    if shared is not None:
        return View(keys, values, shared.length, shared.length - queries)
    place = framework.execution.jit(_place, static=3)
    return View(keys, values, *place(framework, count, queries, state.lengths, state.padding))


def _place(
    framework: Framework, count: int, queries: int, lengths: Array, padding: Array
) -> tuple[Array, Array, None, Array]:
    failed = lengths > count
    lengths = framework.xp.where(failed, 0, lengths)
    return lengths, lengths + padding - queries, None, failed[..., None]


class RollingReach(NamedTuple):
    """What the queries of a rolling cache may read."""

    queries: int
    left: int  # of the window
    right: int
    capacity: int
    covered: int  # the keys that the mask, the bias and the ids all have a column for
    in_place: bool  # no option asks which key is which, so the buffers serve as they lie

    def is_whole(self) -> bool:
        """Whether one query sees every slot in place, which needs no mask."""
        return self.in_place and self.queries == 1 and self.left + 1 >= self.capacity


def newest(framework: Framework, state: State, shared: Shared | None, reach: RollingReach) -> View:
    """The keys of a rolling cache that the window reaches: oldest first, unless in place."""
    queries, left, _, capacity, _, in_place = reach
    if shared is not None:
        position = shared.length - queries
        if queries and max(position - left, 0) < shared.dropped:
            raise _needs_dropped_keys(reach, shared.dropped)
        first: Any = max(position - left, shared.dropped)
        lengths, offsets, failed = shared.length - first, position - first, None
    else:
        place = framework.execution.jit(_place_in_ring, static=2)
        lengths, offsets, first, failed, is_refused = place(
            framework, reach, state.lengths, state.padding, state.dropped
        )
        if state.dropped is not None and read(is_refused, framework):
            raise _needs_dropped_keys(reach, np.asarray(read(state.dropped, framework)).tolist())
    keys, values = state.keys, state.values
    if not in_place:
        count = min(capacity, left + queries)
        keys, values = (framework.storage.read(x, first, count) for x in (keys, values))
    return View(keys, values, lengths, offsets, first, failed)


def _place_in_ring(
    framework: Framework, reach: RollingReach, lengths: Array, padding: Array, dropped: Array
) -> tuple[Array, ...]:
    xp, (queries, left, _, capacity, covered, _) = framework.xp, reach
    failed = lengths > (MOST_TOKENS if covered >= capacity else covered)
    lengths, dropped = (xp.where(failed, 0, x) for x in (lengths, dropped))
    position = lengths + padding - queries
    rows, gone = position[..., None] + count_up(framework, lengths, queries), dropped[..., None]
    is_real = rows < lengths[..., None]  # a row of padding needs nothing
    lacks_keys = is_real & (gone > 0) & (rows - left < gone)
    first = xp.minimum(xp.maximum(position - left, dropped), lengths)
    seen = lengths - first
    if reach.is_whole():  # then a slot that holds a truncated token cannot be hidden by itself
        seen = xp.where((first == 0) | (seen == capacity), seen, 0)
    failed = lacks_keys | failed[..., None]
    return seen, position - first, xp.asarray(first), failed, xp.asarray(xp.any(lacks_keys))


def slot_mask(
    framework: Framework, reach: RollingReach, first: Array, lengths: Array, offsets: Array
) -> Array:
    """The window as a mask over the slots, from a `View`'s numbers with the axes of a `Call`."""
    j = (count_up(framework, first[..., 0], reach.capacity) - first) % reach.capacity
    p = offsets + count_up(framework, first[..., 0, 0], reach.queries)[..., None]
    return (j < lengths) & (j >= p - reach.left) & (j <= p + reach.right)


def _needs_dropped_keys(reach: RollingReach, dropped: object) -> ValueError:
    advice = "Give a window that fits in it"
    if reach.left < MOST_TOKENS:
        advice = (
            f"{reach.queries} queries that each see {reach.left} keys back need a capacity of "
            f"{reach.queries + reach.left}, plus the tokens that a truncate takes back. "
            "Attend in shorter chunks, or make the cache larger"
        )
    return ValueError(
        f"a query needs a key that the rolling cache has dropped: with its capacity of "
        f"{reach.capacity}, it has lost its first {describe(dropped)} tokens. {advice}"
    )

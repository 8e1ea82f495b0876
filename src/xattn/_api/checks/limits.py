"""Whether the arrays of `xattn.mods` cover a call's positions and keys.

An index beyond an array is clamped, so a table that is too short would give another mask.
"""

import numpy as np

from xattn._api.checks.shapes import Sizes
from xattn._core.array import Array
from xattn._core.call import Call
from xattn._frameworks.base import Framework


def check_limits(framework: Framework, sizes: Sizes, call: Call) -> None:
    """For a call whose queries have their places. What cannot be read is not checked."""
    if not sizes.limits:
        return
    spec = call.spec
    numbers = sizes.queries, sizes.keys, spec.offset, spec.length or 0
    if any(type(n) is not int for n in numbers) or 0 in sizes.scores():
        return
    keys = sizes.keys if spec.length is None else spec.length
    if call.offsets is None and call.origin is None and call.lengths is None:
        check_reach(sizes, spec.right, (spec.offset, spec.offset + sizes.queries - 1), keys)
        return

    def read(x: Array | None, default: int) -> np.ndarray | None:
        return np.asarray(default) if x is None else framework.peek(x)

    if framework.execution.rewrites_python():
        return
    origin, offsets, lengths = read(call.origin, 0), read(call.offsets, 0), read(call.lengths, keys)
    if origin is None:
        return
    positions = None
    if offsets is not None:
        rows = np.arange(sizes.queries)[:, None] + spec.offset + offsets + origin
        positions = int(rows.min()), int(rows.max())
    check_reach(
        sizes, spec.right, positions, 0 if lengths is None else int((lengths + origin).max())
    )


def check_reach(
    sizes: Sizes, right: int | None, positions: tuple[int, int] | None, keys: int
) -> None:
    """``positions`` holds the first and the last, and ``right`` is that side of the window."""
    first, last = positions or (0, -1)
    if right is not None:
        keys = min(keys, last + right + 1)
    if right == 0:  # a query before the first key sees none
        first = max(first, 0)
    for limit in sizes.limits:
        if limit.argument == "kv_idx" and keys > limit.size:
            raise ValueError(f"{limit.array} covers {limit.size} keys, and the call has {keys}")
        if limit.argument == "q_idx" and (first < 0 or last >= limit.size):
            raise ValueError(
                f"{limit.array} covers the positions 0 to {limit.size - 1}, and the queries stand "
                f"at {first} to {last}. By default the last query stands at the last key: to "
                "count the queries from 0, pass q_offset=0"
            )


def check_shards(sizes: Sizes, right: int | None, ranks: int) -> None:
    """For a ring, where ``sizes`` are those of one shard."""
    queries, keys = sizes.queries * ranks, sizes.keys * ranks
    if queries and keys:
        check_reach(sizes, right, (keys - queries, keys - 1), keys)

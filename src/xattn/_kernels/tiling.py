"""How large a tile is, where the core runs as array operations."""

from math import prod
from typing import NamedTuple

from xattn._core.array import Shape, ceil_div
from xattn._core.call import Call


class Budget(NamedTuple):
    """What suits one framework on one kind of device."""

    queries: int  # most rows in a tile
    keys: int  # most columns in a tile of that many rows
    scores: int  # most scores in a tile; short sequences fill it with more heads
    fewest_queries: int  # below this, a tile's fixed cost outweighs the hidden pairs it avoids
    grain: int  # a shorter run of keys is not worth a tile of its own


class TileShape(NamedTuple):
    heads: Shape  # over (*batch, Hkv, G)
    queries: int
    keys: int
    grain: int  # as in `Budget`


# A launch costs more than a cache miss on an accelerator, so memory alone bounds the tile:
# 256 MiB of float32 scores.
ACCELERATOR = Budget(queries=1024, keys=4096, scores=2**26, fewest_queries=512, grain=1024)


def choose_tiles(call: Call, budget: Budget, *, uniform: bool = False) -> TileShape:
    """With ``uniform``, the head counts divide their axes, for loops that need one tile shape."""
    spec, count = call.spec, call.key_count()
    *heads, rows, depth = call.q.shape
    if rows <= budget.fewest_queries and count <= budget.keys:
        queries, keys = rows or 1, count or 1
    else:
        band = count
        if spec.left is not None and spec.right is not None:
            band = min(count, spec.left + spec.right + 1)
        queries = budget.queries
        if spec.left is not None or spec.right is not None or call.q_ids is not None:
            # In a block that is a quarter of the band, few of the scores are hidden.
            while queries > budget.fewest_queries and 4 * queries > band:
                queries //= 2
        queries = even_split(rows, queries)
        reach = min(count, band + queries)
        keys = even_split(reach, budget.keys) if uniform else max(1, min(reach, budget.keys))
    # With few rows, the keys and values take more room than the scores.
    height = max(queries, depth // (2 * heads[-1] or 1))
    room = budget.scores // (height * keys)
    if call.block_table is not None and call.cu_seqlens is not None:
        # Under vmap, items whose sequences differ cannot share a block.
        heads = [n if m == 1 else 1 for n, m in zip(heads, call.cu_seqlens.shape, strict=False)]
    return TileShape(_fill(heads, room, uniform), queries, keys, budget.grain)


def even_split(length: int, most: int) -> int:
    """The size of the fewest near-equal tiles that cover ``length``, in whole SIMD vectors."""
    if length <= most:
        return length or 1
    size = ceil_div(length, ceil_div(length, most))
    return min(most, ceil_div(size, 16) * 16)


def _fill(axes: list[int], room: int, uniform: bool) -> Shape:
    """Take up to ``room`` heads, from the innermost axis out."""
    if 0 < prod(axes) <= room:
        return tuple(axes)
    sizes = []
    for length in reversed(axes):
        size = ceil_div(length, ceil_div(length, room or 1)) if length else 1
        while uniform and length % size:
            size -= 1
        sizes.append(size)
        room //= size
    return tuple(reversed(sizes))

"""Tile sizes. They are chosen by what compiles within a card's registers and shared memory.

None has been timed.
"""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # how many tiles of the inner loop are in shared memory at once


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int


# A call with no more rows than this for each key head cannot fill a card, so its keys are split.
FEW_ROWS = 64


def padded(size: int) -> int:
    """A tile's side along a head: a power of two, and at least what a product needs."""
    return max(16, 1 << (size - 1).bit_length())


# By kind of kernel, for heads of up to 64, 128 and 256.
_HOPPER = {
    "forward": ((128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 4, 2)),
    "decode": ((16, 64, 4, 3), (16, 64, 4, 3), (16, 32, 4, 3)),
    "rows": ((128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 8, 2)),
    "keys": ((64, 128, 8, 2), (32, 128, 8, 2), (32, 32, 8, 2)),
}
# These fit the 99 KiB of shared memory that every card since Ampere has.
_OTHERS = {
    "forward": ((128, 64, 8, 3), (128, 32, 8, 3), (64, 16, 4, 2)),
    "decode": ((16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 2)),
    "rows": ((128, 32, 8, 3), (64, 32, 4, 2), (32, 32, 8, 2)),
    "keys": ((32, 128, 8, 2), (32, 64, 8, 2), (32, 32, 8, 2)),
}
# Products in float32 use no tensor cores, and hold their factors in registers.
_FLOAT32 = {
    "forward": ((64, 32, 8, 2), (32, 32, 8, 2), (16, 16, 8, 2)),
    "decode": ((16, 32, 4, 2), (16, 32, 8, 2), (16, 16, 8, 2)),
    "rows": ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 1)),
    "keys": ((32, 32, 8, 2), (16, 32, 8, 2), (16, 16, 8, 1)),
}


def choose_tiles(kind: str, capability: int, dtype: str, head_size: int, pairs: bool) -> Tiles:
    """``pairs`` tells whether the kernel also loads tiles of rows by keys, such as a bias."""
    table = _FLOAT32 if dtype == "float32" else _HOPPER if capability == 90 else _OTHERS
    tiles = Tiles(*table[kind][(head_size > 64) + (head_size > 128)])
    if pairs:
        tiles = tiles._replace(stages=min(tiles.stages, 2))
    return tiles


def count_splits(card: Card, blocks: int, key_tiles: int) -> int:
    """Enough to give each processor two programs, while each still has a few tiles."""
    return max(1, min(-(-2 * card.processors // blocks), key_tiles // 4, 64))

"""The lengths of the sequences in a packed or paged call."""

from typing import NamedTuple

import numpy as np

from xattn.conformance._runner.shape import Shape, tile_edge
from xattn.conformance._runner.tags import BALANCED, COMMON_PREFIX, EMPTY, KEYLESS, UNEQUAL


class Lengths(NamedTuple):
    """How many queries and keys each item has. The rest of a probe's arrays is never passed."""

    queries: np.ndarray
    keys: np.ndarray

    def has_query(self, shape: Shape) -> np.ndarray:
        """Booleans `(B, L)`."""
        return np.arange(shape.queries) < self.queries[:, None]

    def has_key(self, shape: Shape) -> np.ndarray:
        """Booleans `(B, S)`."""
        return np.arange(shape.keys) < self.keys[:, None]


def draw_lengths(shape: Shape, multiple: int, rng: np.random.Generator) -> Lengths:
    """Lengths up to the shape's. A square shape has only prefills, and `L = 1` only decoding."""
    empty = _empty_items(shape)
    real = np.setdiff1d(np.arange(shape.batch), empty)
    queries, keys = np.full(shape.batch, shape.queries), np.full(shape.batch, shape.keys)
    if UNEQUAL in shape.sequences:
        keys[real] = _rounded_up(_key_counts(shape, len(real), rng), multiple, shape.keys)
        counts = _query_counts(shape, keys[real], rng)
        queries[real] = _rounded_up(counts, multiple, shape.queries)
        # Unshuffled, the longest sequence would be first, where a kernel may assume it to be.
        order = rng.permutation(real)
        queries[real], keys[real] = queries[order], keys[order]
    queries[empty] = keys[empty] = 0
    if shape.queries < shape.keys:
        keys[empty[::2]] = shape.keys  # A request that is cached, and has no turn in this step
    if KEYLESS in shape.sequences:
        keys[real[1::3]] = 0
    if BALANCED in shape.sequences and shape.queries > 1 and shape.batch > 1:
        queries[:] = 1
        longest = np.argmax(keys)
        queries[longest], queries[longest - 1] = 2, 0
    return Lengths(queries[::-1], keys[::-1]) if shape.mirrored else Lengths(queries, keys)


def _empty_items(shape: Shape) -> list[int]:
    """If there is room: the first, the last, and two together."""
    if EMPTY not in shape.sequences or shape.batch < 3:
        return []
    return [1] if shape.batch < 9 else [3, 0, shape.batch - 1, 4]


def _rounded_up(counts: np.ndarray, multiple: int, most: int) -> np.ndarray:
    return np.minimum(-(-counts // multiple) * multiple, most)


def _key_counts(shape: Shape, count: int, rng: np.random.Generator) -> np.ndarray:
    """The longest, and those that end on or beside the edge of a tile or a page."""
    page, edge = shape.paging.size if shape.paging else 16, tile_edge(shape.keys)
    whole_pages = page * int(rng.integers(1, max(shape.keys // page, 1) + 1))
    few = int(rng.integers(2, max(shape.keys // 8, 4)))
    others = rng.integers(1, shape.keys + 1, count)
    counts = np.array([shape.keys, few, edge + 1, whole_pages, 1, edge, *others])[:count]
    has_prefix = shape.paging and shape.paging.placement == COMMON_PREFIX
    return np.clip(counts, max(shape.keys * 3 // 4, 1) if has_prefix else 1, shape.keys)


def _query_counts(shape: Shape, keys: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if shape.queries == shape.keys:
        return keys
    if shape.queries > shape.keys:
        return np.roll(keys, 1)  # The totals agree, as in self-attention, and the bounds do not.
    # Chunks, a whole prefill and a decoding step share the batch.
    most, edge = shape.queries, tile_edge(shape.queries)
    others = rng.integers(1, most + 1, len(keys))
    counts = np.array([others[0], most, most, 1, 1, edge + 1, edge, *others])[: len(keys)]
    return np.minimum(counts, np.minimum(keys, most))

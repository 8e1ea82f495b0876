"""Values for the features of a call, and the keys that they leave each query."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from xattn.conformance._report import Keyword
from xattn.conformance._runner.arrays import round_to, without_missing_axes
from xattn.conformance._runner.sequences import Lengths
from xattn.conformance._runner.shape import Shape, tile_edge

# Where `L != S` queries stand beside `kv_lengths`. Libraries disagree, and xattn has no default.
AS_UNPADDED, AT_OFFSET = "stand as without it", "need q_offset"
OFFSET_RULES = ("end at each item's length", AS_UNPADDED, AT_OFFSET)
DROPOUT = 0.25  # Not a half, where the rates of keeping and dropping look alike.


@dataclass(frozen=True, eq=False)
class Options:
    """Keywords in xattn's conventions, as NumPy arrays that have every batch and head axis."""

    arrays: dict[str, np.ndarray]  # A pair of segment ids is `query_ids` and `segment_ids`
    numbers: dict[str, float]
    offsets: np.ndarray  # (B,): the position of each item's first query
    visible: np.ndarray  # (B, H, L, S)
    keep: np.ndarray | None = None  # The dropout pattern, once it has been read from the function

    def with_arrays(self, **arrays: np.ndarray) -> Options:
        return replace(self, arrays=self.arrays | arrays)

    def with_numbers(self, **numbers: float) -> Options:
        return replace(self, numbers=self.numbers | numbers)

    def scaled(self, factor: float) -> Options:
        """With the bias, slopes and sinks times `factor`. A bias of -inf stays."""
        arrays = dict(self.arrays)
        for name in arrays.keys() & {"bias", "alibi", "sinks"}:
            arrays[name] = np.where(np.isinf(arrays[name]), arrays[name], factor * arrays[name])
        return replace(self, arrays=arrays)

    def in_layout(self, layout: str) -> dict[str, Keyword]:
        """The keywords as the function gets them."""

        def lay_out(name: str, x: np.ndarray) -> np.ndarray:
            if name in ("mask", "bias"):
                return without_missing_axes(x, layout)
            per_item = name in ("kv_lengths", "q_offset", "query_ids", "segment_ids")
            return x[0, ...] if per_item and "b" not in layout else x

        arrays = {name: lay_out(name, x) for name, x in self.arrays.items()}
        pair = {}
        if "query_ids" in arrays:
            pair["segment_ids"] = arrays.pop("query_ids"), arrays["segment_ids"]
        return {**arrays, **pair, **self.numbers}


def draw_options(
    shape: Shape,
    rng: np.random.Generator,
    *,
    band: tuple[int | None, int | None],
    sequences: Lengths,
    offsets: np.ndarray,
    offset_rule: str,
    dtype: str,
    empty_rows: bool,
) -> Options:
    """Values for `shape.features`. Each query keeps a key, unless `empty_rows` is asked for."""
    features, (left, right) = shape.features, band
    arrays: dict[str, np.ndarray] = {}
    numbers: dict[str, float] = {}
    key, lengths = np.arange(shape.keys), sequences.keys
    if "kv_lengths" in features:
        follows = shape.queries != shape.keys and offset_rule != AS_UNPADDED
        # The last query's window must still reach a real key.
        reach = 1 if left is None else int(offsets[0]) + shape.queries - left
        lengths = _lengths(shape, shape.queries if follows else max(reach, 1), rng)
        offsets = lengths - shape.queries if follows else offsets
        if empty_rows:
            lengths[-1] = 0
        arrays["kv_lengths"] = lengths.astype(np.int32)
        if follows and offset_rule == AT_OFFSET:
            arrays["q_offset"] = offsets.astype(np.int32)

    position = offsets[:, None] + np.arange(shape.queries)
    ahead = key - position[:, None, :, None]
    visible = np.broadcast_to(key < lengths[:, None, None, None], shape.scores)
    visible = visible & (left is None or ahead >= -left) & (right is None or ahead <= right)
    if shape.sequences:
        visible &= sequences.has_query(shape)[:, None, :, None]

    if "segment_ids" in features:
        key_ids = _segments(shape, lengths, rng)
        # A query has the id of its own key, or if it is padding, of the last real one.
        own = np.clip(position, 0, np.maximum(lengths - 1, 0)[:, None])
        query_ids = np.take_along_axis(key_ids, own, axis=1)
        if empty_rows and shape.queries != shape.keys:
            query_ids[0, 0] = key_ids.max() + 1
        arrays["segment_ids"] = key_ids
        if shape.queries != shape.keys:
            arrays["query_ids"] = query_ids
        visible &= query_ids[:, None, :, None] == key_ids[:, None, None, :]

    def random_mask(density: float) -> np.ndarray:
        size = [1 if axis in shape.broadcast else n for axis, n in enumerate(shape.scores)]
        mask = rng.random(size) < density
        # Left padding, so that the first tiles of an online softmax are hidden whole.
        mask[0, ..., : shape.keys * 3 // 5] = False
        if empty_rows:
            mask[0, :, 0] = False
            return mask
        item, head, query = np.nonzero(~(visible & mask).any(axis=-1))
        b, h, i, _ = mask.shape
        mask[item % b, head % h, query % i, visible.argmax(axis=-1)[item, head, query]] = True
        return mask

    if "mask" in features:
        arrays["mask"] = random_mask(0.7)
        visible &= arrays["mask"]
    if "bias" in features:
        finite = random_mask(0.9)
        bias = round_to(rng.uniform(-2, 2, finite.shape), dtype)
        arrays["bias"] = np.where(finite, bias, -np.inf)
        visible &= finite
    if "alibi" in features:
        # The farthest key loses up to 4, which every dtype can add without much rounding.
        slopes = rng.permutation(np.linspace(4, 1, shape.heads)) / shape.keys
        arrays["alibi"] = round_to(slopes, dtype)
    if "sinks" in features:
        # A sink of log(S) takes about as much weight as all the keys.
        sinks = rng.permutation(np.linspace(0.5, -2, shape.heads)) + np.log(shape.keys)
        arrays["sinks"] = round_to(sinks, dtype)
    if "dropout" in features:
        numbers |= {"dropout": DROPOUT, "seed": int(rng.integers(1, 2**30))}
    if "lse" in features:
        numbers["return_lse"] = True
    return Options(arrays, numbers, offsets, visible)


def _lengths(shape: Shape, least: int, rng: np.random.Generator) -> np.ndarray:
    """A ragged length, the full one, the least one, and one that ends on the edge of a tile."""
    ragged = int(rng.integers(shape.keys // 2, max(shape.keys - 1, 1)))
    lengths = [ragged, shape.keys, least, tile_edge(shape.keys)]
    return np.clip(np.resize(lengths, shape.batch), least, shape.keys)


def _segments(shape: Shape, lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Runs of ids `(B, S)`. Odd items use an id twice, and padding joins the last real run."""
    ids = np.empty((shape.batch, shape.keys), dtype=np.int32)
    for item, length in enumerate(np.maximum(lengths, 1)):
        # The last cut lies among the newest keys, so that it splits a chunk of queries too.
        cuts = np.sort([*rng.integers(1, max(length, 2), 2), max(length - 2, 1)])
        runs = np.searchsorted(cuts, np.minimum(np.arange(shape.keys), length - 1), side="right")
        ids[item] = np.array([5, 0, 2, 5] if item % 2 else [0, 1, 2, 3])[runs]
    return ids

"""Ready-made score and mask functions, for ``score_mod=`` and ``mask_mod=``.

>>> import numpy as np, xattn
>>> x = np.zeros((4, 1))
>>> xattn.attention_weights(x, x, mask_mod=xattn.mods.prefix_lm(2)) > 0
array([[ True,  True, False, False],
       [ True,  True, False, False],
       [ True,  True,  True, False],
       [ True,  True,  True,  True]])

Their arrays may be of the call's framework, NumPy arrays or lists. They are read at each call, so
a learnt table may change between calls. Called on plain arrays of indices, a function gives the
mask itself:

>>> xattn.mods.prefix_lm(2)(0, 0, np.arange(2)[:, None], np.arange(3))
array([[ True,  True, False],
       [ True,  True, False]])
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from xattn._api.checks.options import check_flag, check_window, is_integer
from xattn._api.indices import Count, Held, Index, Indices, hold, unravel
from xattn._api.types import AnyArray, ArrayLike, Integer, MaskMod, ScoreMod, Window
from xattn._core.array import Array, Shape
from xattn._frameworks.lookup import framework_of
from xattn._text import describe

__all__ = [
    "all_of",
    "any_of",
    "block_sparse",
    "global_window",
    "neighborhood",
    "prefix_lm",
    "relative_bias",
]


def prefix_lm(lengths: Integer | ArrayLike) -> MaskMod:
    """Causal, but every query of item ``b`` also sees its first ``lengths[b]`` keys.

    ``lengths`` is an int, or integers of the batch shape.
    """
    return partial(_prefix_lm, lengths=hold(lengths))


def _prefix_lm(b: Index, h: Index, q_idx: Index, kv_idx: Index, *, lengths: Held) -> Index:
    at = Indices(b, h, q_idx, kv_idx)
    table = at.table("lengths", lengths, "int")
    return (kv_idx <= q_idx) | (kv_idx < table.read(*at.item("lengths", table.shape)))


def neighborhood(shape: Sequence[int], radius: int | Sequence[int]) -> MaskMod:
    """Tokens fill a grid of ``shape`` row by row, and see those within ``radius`` along each axis.

    ``radius`` is one int, or one for each axis. At the border the neighbourhood is cut short.
    """
    sizes = _integers("shape", shape, None, least=1)
    return partial(
        _neighborhood, shape=sizes, radii=_integers("radius", radius, len(sizes), least=0)
    )


def _neighborhood(
    b: Index, h: Index, q_idx: Index, kv_idx: Index, *, shape: Shape, radii: Shape
) -> Index:
    near = Indices(b, h, q_idx, kv_idx).constant(True)
    for i, j, radius in zip(unravel(q_idx, shape), unravel(kv_idx, shape), radii, strict=True):
        near = near & (i - radius <= j) & (j <= i + radius)
    return near


def block_sparse(blocks: ArrayLike, block_size: int | Sequence[int]) -> MaskMod:
    """A query sees a key if ``blocks[q_idx // block_size, kv_idx // block_size]``.

    ``blocks`` holds booleans, and may have an axis of heads in front, and batch axes before that.
    ``block_size`` is an int, or ``(queries, keys)``. The blocks must cover every position.
    """
    blocks = _array(blocks)
    if blocks.ndim < 2:
        raise ValueError(
            f"blocks must have shape (..., query blocks, key blocks); got {describe(blocks)}"
        )
    return partial(
        _block_sparse, blocks=blocks, sizes=_integers("block_size", block_size, 2, least=1)
    )


def _block_sparse(
    b: Index, h: Index, q_idx: Index, kv_idx: Index, *, blocks: Held, sizes: Shape
) -> Index:
    at = Indices(b, h, q_idx, kv_idx)
    table = at.table("blocks", blocks, "bool")
    *leading, rows, columns = table.shape
    at.must_cover("blocks", q_idx, rows, sizes[0])
    at.must_cover("blocks", kv_idx, columns, sizes[1])
    item = at.item("blocks", tuple(leading[:-1]))
    head = [at.head("blocks", leading[-1])] if leading else []
    return table.read(*item, *head, q_idx // sizes[0], kv_idx // sizes[1])


def global_window(global_tokens: Integer | ArrayLike, window: int | Window) -> MaskMod:
    """A sliding window, and global tokens, which see every key and which every query sees.

    ``global_tokens`` is how many of the first tokens are global, a list of their positions, or
    booleans ``(..., S)``. ``window`` is ``(left, right)``, or one int for both sides.
    Each position in a list is one more step of the kernel, so give many of them as booleans.
    """
    sides = check_window((window, window) if is_integer(window) else window, False)
    return partial(_global_window, tokens=hold(global_tokens), sides=sides)


def _global_window(
    b: Index, h: Index, q_idx: Index, kv_idx: Index, *, tokens: Held, sides: Sequence[int | None]
) -> Index:
    at = Indices(b, h, q_idx, kv_idx)
    kinds = ("bool",) if getattr(tokens, "ndim", 0) > 1 else ("int", "bool")
    table = at.table("global_tokens", tokens, *kinds)

    def is_global(index: Index) -> Index:
        if not table.shape:
            return table.read() if table.kind == "bool" else index < table.read()
        if table.kind == "bool":
            at.must_cover("global_tokens", index, table.shape[-1])
            return table.read(*at.item("global_tokens", table.shape[:-1]), index)
        found = at.constant(False)
        for position in table.numbers():
            found = found | (index == position)
        return found

    (left, right), near = sides, at.constant(True)
    if left is not None:
        near = near & (q_idx - kv_idx <= left)
    if right is not None:
        near = near & (kv_idx - q_idx <= right)
    return near | is_global(q_idx) | is_global(kv_idx)


def relative_bias(table: AnyArray, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """T5's learnt bias: ``table`` ``(buckets, Hq)`` by the distance from the query to the key.

    Half of the buckets hold one distance each, and the others grow up to ``max_distance``. If
    ``bidirectional``, later keys have buckets of their own.
    """
    weights = _array(table)
    check_flag("bidirectional", bidirectional)
    least = 4 if bidirectional else 2
    if weights.ndim != 2 or weights.shape[0] < least:
        raise ValueError(
            f"table must have shape (buckets, Hq), with buckets >= {least}; got {describe(weights)}"
        )
    count = weights.shape[0] // 2 if bidirectional else weights.shape[0]
    (reach,) = _integers("max_distance", max_distance, 1, least=count // 2 + 1)

    earlier = _t5_buckets(count, reach)
    later = earlier[1:] + count if bidirectional else earlier[1:] * 0
    buckets = np.concatenate([np.flip(earlier), later])
    framework = framework_of(weights)
    kept = buckets if framework is None else framework.keep_on_device(buckets, weights)
    return partial(_relative_bias, table=weights, buckets=kept, reach=reach)


def _t5_buckets(count: int, reach: int) -> np.ndarray:
    """The bucket of each distance from 0 to ``reach``."""
    exact, distances = count // 2, np.arange(reach + 1)
    # In float32, as T5 rounds it, since some distances fall on the border between two buckets.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios.astype(np.float64)).astype(np.float32)
    shares = logarithms / np.float32(math.log(reach / exact))
    grown = np.minimum(exact + (shares * np.float32(count - exact)).astype(np.int64), count - 1)
    return np.where(distances < exact, distances, grown)


def _relative_bias(
    score: Index,
    b: Index,
    h: Index,
    q_idx: Index,
    kv_idx: Index,
    *,
    table: Held,
    buckets: Held,
    reach: int,
) -> Index:
    at = Indices(b, h, q_idx, kv_idx)
    weights = at.table("table", table, "float")
    bucket = at.table("buckets", buckets, "int").read(at.clip(kv_idx - q_idx, reach) + reach)
    return score + weights.read(bucket, at.head("table", weights.shape[1]))


def all_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if every one of ``masks`` lets it."""
    return partial(_join, masks=_flattened(masks, every=True), every=True)


def any_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if one of ``masks`` lets it."""
    return partial(_join, masks=_flattened(masks, every=False), every=False)


def _flattened(masks: Sequence[MaskMod], *, every: bool) -> tuple[MaskMod, ...]:
    """A join of the same kind gives up its parts, so that a loop builds no tower of calls."""
    parts: list[MaskMod] = []
    for mask in masks:
        if not callable(mask):
            raise TypeError(
                f"each mask must be a function of (b, h, q_idx, kv_idx); got {describe(mask)}"
            )
        if isinstance(mask, partial) and mask.func is _join and mask.keywords["every"] == every:
            parts += mask.keywords["masks"]
        else:
            parts.append(mask)
    return tuple(parts)


def _join(
    b: Index, h: Index, q_idx: Index, kv_idx: Index, *, masks: Sequence[MaskMod], every: bool
) -> Index:
    seen = Indices(b, h, q_idx, kv_idx).constant(every)
    for mask in masks:
        part = mask(b, h, q_idx, kv_idx)
        seen = seen & part if every else seen | part
    return seen


def _array(value: ArrayLike) -> Array:
    held = hold(value)
    return np.asarray(value) if isinstance(held, Count) else held


def _integers(
    name: str, value: int | Sequence[int], count: int | None, *, least: int
) -> tuple[int, ...]:
    numbers = tuple(value) if isinstance(value, Sequence) else (value,) * (count or 1)
    expected = f"{name} must be {'an int' if count == 1 else 'ints'} >= {least}"
    if not all(is_integer(n) for n in numbers):
        raise TypeError(f"{expected}; got {describe(value)}")
    if not numbers or len(numbers) != (count or len(numbers)) or min(numbers) < least:
        raise ValueError(f"{expected}, one for each axis; got {describe(value)}")
    return tuple(int(n) for n in numbers)

"""Ready-made score and mask functions, for ``score_mod=`` and ``mask_mod=``.

>>> import numpy as np, xattn
>>> x = np.zeros((4, 1))
>>> xattn.attention_weights(x, x, mask_mod=xattn.mods.prefix_lm(2)) > 0
array([[ True,  True, False, False],
       [ True,  True, False, False],
       [ True,  True,  True, False],
       [ True,  True,  True,  True]])

Their arrays may be of the call's framework, NumPy arrays or lists. They are read at each call, so
a learnt table may change between calls.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from xattn._api.checks.options import check_flag, check_window, is_integer
from xattn._api.types import AnyArray, ArrayLike, Integer, MaskMod, ScoreMod, Window
from xattn._compile.user.symbols import Table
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
    return partial(_prefix_lm, lengths=_array(lengths))


def _prefix_lm(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, lengths: Any) -> Any:
    _expect("lengths", lengths, "int")
    return (kv_idx <= q_idx) | (kv_idx < lengths[_item("lengths", b, lengths.whole_shape)])


def neighborhood(shape: Sequence[int], radius: int | Sequence[int]) -> MaskMod:
    """Tokens fill a grid of ``shape`` row by row, and see those within ``radius`` along each axis.

    ``radius`` is one int, or one for each axis. At the border the neighbourhood is cut short.
    """
    sizes = _integers("shape", shape, None, least=1)
    return partial(
        _neighborhood, shape=sizes, radii=_integers("radius", radius, len(sizes), least=0)
    )


def _neighborhood(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, shape: Any, radii: Any) -> Any:
    near = _constant(q_idx, True)
    for i, j, radius in zip(_unravel(q_idx, shape), _unravel(kv_idx, shape), radii, strict=True):
        near = near & (i - radius <= j) & (j <= i + radius)
    return near


def block_sparse(blocks: ArrayLike, block_size: int | Sequence[int]) -> MaskMod:
    """A query sees a key if ``blocks[q_idx // block_size, kv_idx // block_size]``.

    ``blocks`` holds booleans, and may have an axis of heads in front, and batch axes before that.
    ``block_size`` is an int, or ``(queries, keys)``.
    """
    blocks = _array(blocks)
    if blocks.ndim < 2:
        raise ValueError(
            f"blocks must have shape (..., query blocks, key blocks); got {describe(blocks)}"
        )
    return partial(
        _block_sparse, blocks=blocks, sizes=_integers("block_size", block_size, 2, least=1)
    )


def _block_sparse(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, blocks: Any, sizes: Any) -> Any:
    _expect("blocks", blocks, "bool")
    shape = blocks.whole_shape[:-2]
    leading = (*_item("blocks", b, shape[:-1]), _head("blocks", h, shape[-1])) if shape else ()
    return blocks[(*leading, q_idx // sizes[0], kv_idx // sizes[1])]


def global_window(global_tokens: Integer | ArrayLike, window: int | Window) -> MaskMod:
    """A sliding window, and global tokens, which see every key and which every query sees.

    ``global_tokens`` is how many of the first tokens are global, a list of their positions, or
    booleans ``(..., S)``. ``window`` is ``(left, right)``, or one int for both sides.
    Each position in a list is one more step of the kernel, so give many of them as booleans.
    """
    sides: Any = (window, window) if is_integer(window) else window
    tokens = _array(global_tokens)
    return partial(_global_window, tokens=tokens, sides=check_window(sides, False))


def _global_window(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, tokens: Any, sides: Any) -> Any:
    _expect("global_tokens", tokens, *(("bool",) if tokens.ndim > 1 else ("int", "bool")))

    def is_global(index: Any) -> Any:
        if tokens.kind == "bool":
            item = _item("global_tokens", b, tokens.whole_shape[:-1])
            return tokens[(*item, index)] if tokens.ndim else tokens
        if tokens.ndim == 0:
            return index < tokens
        return _either([_constant(index, False), *[index == position for position in tokens]])

    near = _constant(q_idx, True)
    for distance, side in zip((q_idx - kv_idx, kv_idx - q_idx), sides, strict=True):
        near = near if side is None else near & (distance <= side)
    return near | is_global(q_idx) | is_global(kv_idx)


def relative_bias(table: AnyArray, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """T5's learnt bias: ``table`` ``(buckets, Hq)`` by the distance from the query to the key.

    Half of the buckets hold one distance each, and the others grow up to ``max_distance``. If
    ``bidirectional``, later keys have buckets of their own.
    """
    table = _array(table)
    check_flag("bidirectional", bidirectional)
    least = 4 if bidirectional else 2
    if table.ndim != 2 or table.shape[0] < least:
        raise ValueError(
            f"table must have shape (buckets, Hq), with buckets >= {least}; got {describe(table)}"
        )
    count = table.shape[0] // 2 if bidirectional else table.shape[0]
    exact = count // 2
    (reach,) = _integers("max_distance", max_distance, 1, least=exact + 1)

    # In float32, as T5 rounds it, since some distances fall on the border between two buckets.
    distances = np.arange(reach + 1)
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    shares = np.log(ratios.astype(np.float64)).astype(np.float32) / np.float32(
        math.log(reach / exact)
    )
    grown = np.minimum(exact + (shares * np.float32(count - exact)).astype(np.int64), count - 1)
    earlier = np.where(distances < exact, distances, grown)
    later = earlier[1:] + count if bidirectional else earlier[1:] * 0
    buckets = np.concatenate([np.flip(earlier), later])
    if framework := framework_of(table):
        buckets = framework.keep_on_device(buckets, table)
    return partial(_relative_bias, table=table, buckets=buckets, reach=reach)


def _relative_bias(
    score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, table: Any, buckets: Any, reach: int
) -> Any:
    _expect("table", table, "float")
    xp = score.__array_namespace__()
    bucket = buckets[xp.clip(kv_idx - q_idx, -reach, reach) + reach]
    return score + table[bucket, _head("table", h, table.whole_shape[1])]


def all_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if every one of ``masks`` lets it."""
    return partial(_join, masks=_functions(masks), every=True)


def any_of(*masks: MaskMod) -> MaskMod:
    """A query sees a key if one of ``masks`` lets it."""
    return partial(_join, masks=_functions(masks), every=False)


def _join(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, masks: Any, every: bool) -> Any:
    seen = _constant(q_idx, every)
    for mask in masks:
        seen = seen & mask(b, h, q_idx, kv_idx) if every else seen | mask(b, h, q_idx, kv_idx)
    return seen


def _either(flags: list[Any]) -> Any:
    """Joined by halves, since a long chain is too deep for the compiler's recursion."""
    half = len(flags) // 2
    return _either(flags[:half]) | _either(flags[half:]) if half else flags[0]


def _item(name: str, b: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Item ``b``'s indices in batch axes of ``shape``. Clamping broadcasts an axis of size 1."""
    batch = b.xp.batch_and_heads[:-1]
    extra = len(batch) - len(shape)
    if extra < 0 or any(n != 1 and n != batch[extra + axis] for axis, n in enumerate(shape)):
        raise ValueError(f"the batch axes of {name} must broadcast to {batch}; got {shape}")
    return _unravel(b, batch)[extra:] if shape else ()


def _head(name: str, h: Any, size: int) -> Any:
    heads = h.xp.batch_and_heads[-1]
    if size != 1 and size != heads:
        raise ValueError(f"{name} must have {heads} heads, as q has, or 1; got {size}")
    return h


def _unravel(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The coordinates of a flat index. Along the first axis they go on past its end."""
    coordinates: list[Any] = []
    for size in reversed(shape[1:]):
        index, coordinates = index // size, [index % size, *coordinates]
    return (index, *coordinates) if shape else ()


def _array(value: Any) -> Any:
    return (
        value
        if hasattr(value, "shape") and not isinstance(value, np.generic)
        else np.asarray(value)
    )


def _expect(name: str, table: Any, *kinds: str) -> None:
    """Checked while tracing, since ``torch.compile`` cannot read a NumPy array's dtype."""
    if not isinstance(table, Table):
        raise TypeError(
            f"a function calls one of xattn.mods that it captured, so {name} cannot be traced. "
            "Join masks by all_of or any_of, or pass the inner function by functools.partial"
        )
    if table.kind not in kinds and 0 not in table.whole_shape:
        raise TypeError(f"{name} must hold {'s or '.join(kinds)}s; got {table.kind}s")


def _constant(index: Any, value: bool) -> Any:
    return index.__array_namespace__().asarray(value)


def _integers(name: str, value: Any, count: int | None, *, least: int) -> tuple[int, ...]:
    numbers = tuple(value) if isinstance(value, (tuple, list)) else (value,) * (count or 1)
    expected = f"{name} must be {'an int' if count == 1 else 'ints'} >= {least}"
    if not all(is_integer(n) for n in numbers):
        raise TypeError(f"{expected}; got {describe(value)}")
    if not numbers or len(numbers) != (count or len(numbers)) or min(numbers) < least:
        raise ValueError(f"{expected}, one for each axis; got {describe(value)}")
    return tuple(int(n) for n in numbers)


def _functions(masks: tuple[Any, ...]) -> tuple[Any, ...]:
    for mask in masks:
        if not callable(mask):
            raise TypeError(
                f"each mask must be a function of (b, h, q_idx, kv_idx); got {describe(mask)}"
            )
    return masks

"""Checks of a paged cache: the pools, their scales and the block table."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from xattn._api.checks.sequences import check_bounds, check_integers
from xattn._api.checks.shapes import Sizes, fits
from xattn._core.array import Array, Arrays
from xattn._core.call import MAX_INDEX, check_lengths
from xattn._core.ops import Span
from xattn._frameworks.base import Framework
from xattn._frameworks.numpy import NUMPY
from xattn._text import describe, type_name

_EIGHT_BITS = "int8", "float8_e4m3fn"


class Pool(NamedTuple):
    pages: int
    page_size: int


class Table(NamedTuple):
    """Integers of q's framework or of NumPy, of which only those that could be read are checked."""

    entries: Array  # (n, width)
    lengths: Array  # (n,)
    q_bounds: Array | None  # (n + 1,), or None if each sequence has one query
    left: Array | None  # of the window


class Known(NamedTuple):
    q_bounds: np.ndarray | None
    lengths: np.ndarray


def check_pools(framework: Framework, q: Array, given: Arrays, scales: dict[str, Any]) -> Arrays:
    """k and v, and the scales that there are, each with the axes ``(pages, page_size, Hkv, n)``."""
    if framework.native is None:
        raise TypeError(f"paged_attention takes NumPy, PyTorch and JAX arrays; got {type_name(q)}")
    for name, x in given.items():
        if not framework.owns(x):
            raise TypeError(f"{name} must be an array of q's framework; got {type_name(x)}")
        if not framework.same_device(q, [x]):
            raise ValueError(
                f"{name} must be on q's device, {framework.device(q)}; got {framework.device(x)}"
            )
    k, v = (framework.unify({name: x})[name] for name, x in given.items())
    _check_shapes(q.shape, k.shape, v.shape)

    pools = {"k": k, "v": v}
    for name, pool in ("k", k), ("v", v):
        scale = scales[f"{name}_scale"]
        if pool.dtype != q.dtype:
            if str(pool.dtype).removeprefix("torch.") not in _EIGHT_BITS:
                raise TypeError(
                    f"{name}_pages must have q's dtype, {q.dtype}, or int8 or float8_e4m3fn; "
                    f"got {pool.dtype}"
                )
            if scale is None:
                raise ValueError(
                    f"{name}_scale is required, since {name}_pages holds {pool.dtype}. "
                    f"If its numbers are not scaled, pass {name}_scale=1.0"
                )
        if scale is not None:
            pools[f"{name}_scale"] = _check_scale(framework, f"{name}_scale", scale, pool)
    return pools


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if len(q) != 3:
        problem = "q must have the axes (tokens, Hq, D), with no batch axis"
    elif len(k) != 4 or len(v) != 4:
        problem = "k_pages and v_pages must have the axes (pages, page_size, Hkv, D)"
    elif k[:3] != v[:3]:
        problem = "k_pages and v_pages must have the same pages, page_size and Hkv"
    elif q[2] != k[3]:
        problem = "q and k_pages must have the same head size D"
    elif k[1] == 0:
        problem = "a page must hold at least one token"
    elif (q[1] % k[2] if k[2] else q[1]) != 0:
        problem = (
            f"the {q[1]} query heads must be a multiple of the {k[2]} key heads. A pool that is "
            "(pages, Hkv, page_size, D) goes in as a view, with those two axes swapped"
        )
    else:
        return
    raise ValueError(
        f"{problem}. The shapes are q {tuple(q)}, k_pages {tuple(k)} and v_pages {tuple(v)}"
    )


def _check_scale(framework: Framework, name: str, value: Any, pool: Array) -> Array:
    x = framework.accept(name, float(value) if type(value) is int else value)
    if framework.kind(x) != "float":
        raise TypeError(f"{name} must be floats; got {describe(x)}")
    shape, whole = tuple(x.shape), tuple(pool.shape[:3])
    if not fits(shape, whole):
        raise ValueError(
            f"{name} must broadcast to (pages, page_size, Hkv) = {whole}; got shape {shape}"
        )
    return framework.reshape(framework.to_device(x, pool), (*[1] * (3 - len(shape)), *shape, 1))


def paged_sizes(
    framework: Framework, q: Array, pools: Arrays, table: Table, kind: Hashable | None
) -> Sizes:
    (queries, heads, _), (_, page_size, kv_heads, _) = q.shape, pools["k"].shape
    keys = table.entries.shape[1] * page_size
    if not framework.execution.rewrites_python():  # there a limit would bound a dynamic size
        check_lengths(queries, keys)
    return Sizes(
        batch=(),
        kv_heads=kv_heads,
        groups=heads // kv_heads if kv_heads else 1,
        queries=queries,
        keys=keys,
        layout="bshd",
        headless=False,
        broadcasts_q=False,
        kind=kind,
    )


def check_table(
    framework: Framework, q: Array, pool: Pool, given: Table
) -> tuple[Table, Known | None]:
    """The arguments as arrays, and the values of some if all are known to be good."""
    entries = check_integers(framework, "block_table", given.entries)
    if entries.ndim != 2:
        raise ValueError(
            f"block_table must have shape (sequences, width); got shape {tuple(entries.shape)}"
        )
    (count, width), queries = entries.shape, q.shape[0]
    lengths = check_integers(framework, "kv_lengths", given.lengths)
    if tuple(lengths.shape) != (count,):
        raise ValueError(
            f"kv_lengths must have one integer for each row of block_table, shape ({count},); "
            f"got shape {tuple(lengths.shape)}"
        )
    known_lengths, known_entries = framework.peek(lengths), framework.peek(entries)
    counts: np.ndarray | int | None
    if given.q_bounds is not None:
        q_bounds, counts = check_bounds(framework, "cu_seqlens_q", given.q_bounds, "q", queries)
        if q_bounds.shape[0] != count + 1:
            raise ValueError(
                f"cu_seqlens_q must mark the {count} sequences of block_table, so have shape "
                f"({count + 1},); got shape {tuple(q_bounds.shape)}"
            )
    elif queries == count:
        q_bounds, counts = None, 1
    else:
        raise ValueError(
            f"without cu_seqlens_q, q must have one token for each of the {count} sequences of "
            f"block_table; got {queries}"
        )

    table = Table(entries, lengths, q_bounds, given.left)
    if known_lengths is None:
        return table, None
    _check_lengths(known_lengths, width, pool.page_size)
    left = None if given.left is None else framework.peek(given.left)
    if known_entries is None or counts is None or (left is None and given.left is not None):
        return table, None
    _check_entries(
        Table(known_entries, known_lengths.astype(np.int64), q_bounds, left), counts, pool
    )
    return table, Known(None if q_bounds is None else framework.peek(q_bounds), known_lengths)


def _check_lengths(lengths: np.ndarray, width: int, page_size: int) -> None:
    is_bad = (lengths < 0) | (lengths > width * page_size)
    if is_bad.any():
        at = int(is_bad.argmax())
        raise ValueError(
            f"kv_lengths must lie in [0, {width * page_size}], since a row of block_table has "
            f"{width} pages of {page_size} tokens; got {lengths[at]} for sequence {at}"
        )


def _check_entries(table: Table, counts: Any, pool: Pool) -> None:
    widest = -(-int(np.asarray(table.lengths).max(initial=0)) // pool.page_size)
    entries = np.asarray(table.entries)[:, :widest]
    if entries.size == 0 or (entries.min() >= 0 and entries.max() < pool.pages):
        return
    is_bad = np.asarray(bad_entries(NUMPY, table._replace(entries=entries), counts, pool))
    if is_bad.any():
        sequence, column = map(int, np.argwhere(is_bad)[0])
        raise ValueError(
            f"block_table[{sequence}, {column}] must be one of the pool's {pool.pages} pages, "
            f"since sequence {sequence} has {table.lengths[sequence]} tokens in pages of "
            f"{pool.page_size}; got {entries[sequence, column]}"
        )


def bad_entries(framework: Framework, table: Table, counts: Array | int, pool: Pool) -> Array:
    """True for each entry that is out of range, and whose page some query would see.

    ``counts`` holds each sequence's number of queries, or is 1. The lengths are within the table.
    """
    xp, entries = framework.xp, table.entries
    columns = framework.execution.dense_ops(entries).indices(Span(0, entries.shape[1]))[None, :]
    stops = table.lengths if isinstance(counts, int) else xp.where(counts > 0, table.lengths, 0)
    is_needed = columns * pool.page_size < stops[:, None]
    if table.left is not None:
        first = framework.clamp(table.lengths - counts, 0, MAX_INDEX)
        starts = first - framework.clamp(table.left, 0, MAX_INDEX)
        is_needed = is_needed & (columns >= (starts // pool.page_size)[:, None])
    if entries.dtype not in (xp.int32, xp.int64):  # a narrow one would wrap the number of pages
        entries = framework.clamp(entries, -1, pool.pages)
    return is_needed & ((entries < 0) | (entries >= pool.pages))

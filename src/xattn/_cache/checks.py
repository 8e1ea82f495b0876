"""Checks of the arguments of a cache's methods."""

from typing import Any

import numpy as np

from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import is_integer
from xattn._api.checks.shapes import fits
from xattn._api.types import Layout
from xattn._cache.state import MOST_TOKENS, State, read, swap
from xattn._core.call import Array
from xattn._frameworks.base import Framework
from xattn._text import describe


def check_capacity(capacity: Any) -> int:
    if not is_integer(capacity):
        raise TypeError(f"capacity must be an int; got {describe(capacity)}")
    if not 0 < capacity <= MOST_TOKENS:
        raise ValueError(f"capacity must lie in [1, {MOST_TOKENS}]; got {capacity}")
    return int(capacity)


def check_alike(k_like: Array, v_like: Array) -> None:
    if k_like.ndim < 2 or k_like.shape[:-1] != v_like.shape[:-1]:
        raise ValueError(
            "k_like and v_like must have at least the axes (length, D), and differ only in the "
            f"last; got shapes {tuple(k_like.shape)} and {tuple(v_like.shape)}"
        )


def _expected(buffer: Array, layout: Layout, heads: object, length: str) -> str:
    """The shape of an argument, in the cache's layout."""
    middle = [heads, length] if layout == "bhsd" else [length, heads]
    axes = [*buffer.shape[:-3], *(middle if buffer.ndim > 2 else [length]), buffer.shape[-1]]
    return f'({", ".join(map(str, axes))}) in a cache with layout="{layout}"'


def check_tokens(state: State, layout: Layout, k: Any, v: Any) -> list[Array]:
    """k and v as they are stored."""
    framework, given = check_arrays({"the cache": state.like, "k": k, "v": v})
    found = [swap(given[name], layout, framework) for name in "kv"]
    for name, x, buffer in zip("kv", found, state[:2], strict=True):
        if x.ndim < 2 or (x.shape[:-2], x.shape[-1]) != (buffer.shape[:-2], buffer.shape[-1]):
            heads = buffer.shape[-3] if buffer.ndim > 2 else None
            raise ValueError(
                f"{name} must have shape {_expected(buffer, layout, heads, 'T')}; "
                f"got {tuple(given[name].shape)}"
            )
    if found[0].shape[-2] != found[1].shape[-2]:
        raise ValueError(
            f"k and v must have the same length; got shapes {tuple(k.shape)} and {tuple(v.shape)}"
        )
    return [framework.cast(x, state.keys.dtype) for x in found]


def check_queries(
    framework: Framework, state: State, layout: Layout, q: Any, given_layout: Layout | None
) -> Array:
    """q in the layout and dtype of the buffers."""
    if given_layout is not None and given_layout != layout:
        raise ValueError(
            f'layout must be that of the cache, "{layout}"; got {describe(given_layout)}. '
            "Give it to KVCache.empty"
        )
    kinds = framework.describe((state.like, q))
    if kinds is None or kinds[0] != kinds[1]:
        q = check_arrays({"the cache": state.like, "q": q})[1]["q"]
    keys, x = state.keys, swap(q, layout, framework)
    shape, stored = x.shape, keys.shape
    heads, kv_heads = shape[-3] if len(shape) > 2 else 1, stored[-3] if len(stored) > 2 else 1
    if len(shape) < 2 or shape[-1] != stored[-1] or heads % max(kv_heads, 1):
        raise ValueError(
            f"q must have shape {_expected(keys, layout, f'a multiple of {kv_heads}', 'L')}; "
            f"got {tuple(q.shape)}"
        )
    return framework.cast(x, keys.dtype)


# These three give an array beside the lengths. They check its values if it has any.


def check_counts(framework: Framework, state: State, counts: Any, tokens: int) -> Array:
    counts = _per_item(framework, state, "counts", counts)
    new, held = read(counts, framework), read(state.lengths, framework)
    if new is not None and np.any((new < 0) | (new > tokens)):
        raise ValueError(
            f"counts must lie in [0, {tokens}], the length of k; got {describe(new.tolist())}"
        )
    if new is not None and held is not None and np.any(held + new > state.limit()):
        room, advice = "capacity", "Call resize, or make it with rolling=True"
        if state.dropped is not None:
            room, advice = "greatest length", "Free the item with truncate"
        raise ValueError(
            f"the cache overflows: it holds {describe(held.tolist())} tokens, and "
            f"{describe(new.tolist())} more exceed its {room} of {state.limit()}. "
            f"Nothing was stored. {advice}"
        )
    return framework.to_device(counts, state.lengths)


def check_lengths(framework: Framework, state: State, lengths: Any) -> Array:
    lengths, limit = _per_item(framework, state, "lengths", lengths), state.limit()
    new, held = read(lengths, framework), read(state.lengths, framework)
    if new is not None:
        most = limit + 1 if held is None else held
        if np.any((new < 0) | (new > most)):
            holds = "" if held is None else f", {describe(held.tolist())}"
            raise ValueError(
                f"lengths must lie between 0 and the tokens that each item holds{holds}; "
                f"got {describe(new.tolist())}"
            )
    dropped = None if state.dropped is None else read(state.dropped, framework)
    if new is not None and dropped is not None and np.any((new > 0) & (new <= dropped)):
        raise ValueError(
            f"the rolling cache has dropped its first {describe(dropped.tolist())} tokens, "
            f"so it cannot go back to lengths of {describe(new.tolist())}. "
            "Make it with a larger capacity, or free the item with a length of 0"
        )
    return framework.to_device(lengths, state.lengths)


def check_indices(framework: Framework, state: State, indices: Any) -> Array:
    if state.lengths.ndim == 0:
        raise ValueError("select needs a cache with a batch axis, and this one has none")
    indices, items = framework.accept("indices", indices), state.lengths.shape[0]
    if framework.kind(indices) != "int" and 0 not in indices.shape:
        raise TypeError(f"indices must be integers; got {describe(indices)}")
    if indices.ndim != 1:
        raise ValueError(f"indices must have one axis; got shape {tuple(indices.shape)}")
    known = read(indices, framework)
    if known is not None and np.any((known < -items) | (known >= items)):
        raise ValueError(
            f"indices must lie in [{-items}, {items - 1}] for a cache of {items} items; "
            f"got {describe(known.tolist())}"
        )
    return framework.to_device(indices, state.lengths)


def _per_item(framework: Framework, state: State, name: str, value: Any) -> Array:
    x, batch = framework.accept(name, value), tuple(state.lengths.shape)
    if framework.kind(x) != "int":
        raise TypeError(f"{name} must be an int or integers; got {describe(x)}")
    if not fits(x.shape, batch):
        raise ValueError(
            f"{name} must be an int or have the batch shape {batch}; got shape {tuple(x.shape)}"
        )
    return x


def check_room(framework: Framework, state: State, capacity: int) -> None:
    lengths = read(state.lengths, framework)
    dropped = 0 if state.dropped is None else read(state.dropped, framework)
    if lengths is None or dropped is None:
        return
    held = np.where(lengths > state.limit(), 0, lengths - dropped)
    if np.any(held > capacity):
        raise ValueError(
            f"the cache holds {describe(held.tolist())} tokens, which a capacity of {capacity} "
            "cannot keep. Call truncate first"
        )

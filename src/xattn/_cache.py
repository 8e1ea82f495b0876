"""`KVCache`: the keys and values seen so far, and where new queries stand among them.

Pickled caches name this module and `KVCache._restore`, so neither may move.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self, Unpack, overload

import numpy as np

from xattn._api.attention import attention
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import LAYOUTS, MAX_OFFSET, check_name, is_integer
from xattn._api.checks.shapes import fits
from xattn._api.layout import swap_heads_and_length
from xattn._api.types import (
    AnyArray,
    ArrayLike,
    ArrayT,
    Implementation,
    Integer,
    Layout,
    MaskMod,
    PairOptions,
    Real,
    ScoreMod,
    Window,
)
from xattn._core.call import Array
from xattn._frameworks.base import Framework
from xattn._frameworks.lookup import framework_of
from xattn._text import describe


class _State(NamedTuple):
    keys: Array  # (..., Hkv, capacity, D) in either layout, so that attending transposes nothing
    values: Array  # (..., Hkv, capacity, Dv)
    lengths: Array  # (...) int32; capacity + 1 marks an item that overflowed
    padding: Array  # (...) int32: the rows at the end of the last append that were not stored
    like: Array  # (...) of the user's dtype, which the buffers may widen


class KVCache:
    """Keys and values of a fixed capacity, for generating a sequence in steps on any backend.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((2, 12, 5, 64), dtype=np.float32)
    >>> cache = xattn.KVCache.empty(k, v, capacity=128)
    >>> cache = cache.append(k, v)
    >>> cache.attend(q).shape, cache.lengths.tolist()
    ((2, 12, 5, 64), [5, 5])

    `append` hands the memory on to the cache that it returns, so the old cache is used up, and
    using it again raises. Call `copy` first to keep it. With JAX arrays a cache is a pytree.
    """

    __slots__ = ("_filled", "_layout", "_state", "_used_up")
    _state: _State
    _layout: Layout
    _filled: int | None  # the length that all items share, where that is known without reading it
    _used_up: bool

    def __init__(self) -> None:
        raise TypeError("make a cache with KVCache.empty(k_like, v_like, capacity=N)")

    @classmethod
    def empty(
        cls, k_like: ArrayT, v_like: ArrayT, *, capacity: int, layout: Layout = "bhsd"
    ) -> Self:
        """A cache with room for ``capacity`` tokens an item.

        ``k_like`` ``(..., Hkv, T, D)`` and ``v_like`` ``(..., Hkv, T, Dv)`` give the framework,
        device, dtype and shapes. Their contents and their length ``T`` are not used. ``layout``
        holds for every array that the cache takes and gives.
        """
        check_name("layout", layout, LAYOUTS)
        if not is_integer(capacity):
            raise TypeError(f"capacity must be an int; got {describe(capacity)}")
        if not 0 < capacity < MAX_OFFSET:
            raise ValueError(f"capacity must lie in [1, {MAX_OFFSET - 1}]; got {capacity}")
        framework, arrays = check_arrays({"k_like": k_like, "v_like": v_like})
        if k_like.ndim < 2 or k_like.shape[:-1] != v_like.shape[:-1]:
            raise ValueError(
                "k_like and v_like must have at least the axes (length, D), and differ only in the "
                f"last; got shapes {tuple(k_like.shape)} and {tuple(v_like.shape)}"
            )
        k, v = (_swap(x, layout, framework) for x in arrays.values())
        zeros, batch = framework.storage.zeros, tuple(k.shape[:-3])
        held = framework.storage.held_as(k.dtype)
        buffers = [zeros((*x.shape[:-2], int(capacity), x.shape[-1]), held, x) for x in (k, v)]
        per_item = [zeros(batch, d, k) for d in (framework.xp.int32, framework.xp.int32, k.dtype)]
        return cls._restore(layout, [*buffers, *per_item], 0)

    @property
    def capacity(self) -> int:
        return self._state.keys.shape[-2]

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def lengths(self) -> Array:
        """The tokens that each item holds: int32 of the batch shape."""
        return self._framework().storage.copy(self._state.lengths)

    def append(self, k: ArrayT, v: ArrayT, *, counts: Integer | ArrayLike | None = None) -> Self:
        """The cache with ``k`` ``(..., Hkv, T, D)`` and ``v`` after each item's own tokens.

        With ``counts``, an int or integers of the batch shape, item ``b`` stores only its first
        ``counts[b]`` tokens; the rest is padding. If an item has no room, this raises ValueError
        and changes nothing. Where lengths are traced it cannot raise: that item stores nothing
        more, its length reads ``capacity + 1`` and its output is NaN from then on.
        """
        framework, state, capacity = self._framework(), self._state, self.capacity
        storage, (k, v) = framework.storage, self._check_tokens(k, v)
        tokens = k.shape[-2]
        filled = None if storage.is_traced(state.lengths) else self._filled
        if counts is None and filled is not None and filled + tokens <= capacity:
            starts, counts, filled = filled, tokens, filled + tokens
            lengths, padding = framework.xp.full_like(state.lengths, filled), state.padding
        else:
            counts = self._check_counts(framework, tokens if counts is None else counts, tokens)
            advance = framework.execution.jit(_advance, 3)
            counts, lengths, padding = advance(framework, capacity, tokens, state.lengths, counts)
            starts, filled = state.lengths, None
        reuse = storage.may_reuse(state.keys, state.values, k, v)
        keys = storage.write(state.keys, k, starts, counts, reuse)
        values = storage.write(state.values, v, starts, counts, reuse)
        if reuse:
            self._used_up = True
        return self._unflatten(self._layout, (keys, values, lengths, padding, state.like), filled)

    @overload
    def attend(
        self,
        q: ArrayT,
        *,
        causal: bool = True,
        layout: Layout | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[PairOptions],
    ) -> ArrayT: ...
    @overload
    def attend(
        self,
        q: ArrayT,
        *,
        causal: bool = True,
        layout: Layout | None = None,
        return_lse: Literal[True],
        **options: Unpack[PairOptions],
    ) -> tuple[ArrayT, ArrayT]: ...
    @overload
    def attend(
        self,
        q: ArrayT,
        *,
        causal: bool = True,
        layout: Layout | None = None,
        return_lse: bool,
        **options: Unpack[PairOptions],
    ) -> ArrayT | tuple[ArrayT, ArrayT]: ...
    def attend(
        self,
        q: ArrayT,
        *,
        causal: bool = True,
        window: Window | None = None,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | bool | None = None,
        scale: Real | AnyArray | None = None,
        softcap: Real | None = None,
        bias: ArrayLike | float | None = None,
        alibi: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        dropout: Real = 0.0,
        seed: Integer | AnyArray | None = None,
        layout: Layout | None = None,
        return_lse: bool = False,
        implementation: Implementation = "auto",
    ) -> Any:
        """`attention` of ``q`` ``(..., Hq, L, D)`` to the stored tokens; causal by default.

        The queries are the newest tokens: the last row of q belongs to the last row of the latest
        append, padding included. The key axis of ``mask``, ``bias`` and ``segment_ids`` has the
        length ``capacity``. ``layout``, if given, must be the cache's.
        """
        framework, state = self._framework(), self._state
        q = self._check_queries(q, layout)
        filled = None if framework.storage.is_traced(state.lengths) else self._filled
        if filled is None:
            place = framework.execution.jit(_place, 3)
            lengths, offsets = place(
                framework, self.capacity, q.shape[-2], state.lengths, state.padding
            )
        else:
            lengths, offsets = filled, filled - q.shape[-2]
        result = attention(
            q, state.keys, state.values,
            causal=causal, window=window, q_offset=offsets, kv_lengths=lengths,
            segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias,
            alibi=alibi, sinks=sinks, dropout=dropout, seed=seed, return_lse=return_lse,
            implementation=implementation, score_mod=score_mod, mask_mod=mask_mod,
        )  # fmt: skip
        out, lse = result if return_lse else (result, None)
        if filled is None:
            spoil = framework.execution.jit(_nan_if_overflowed, 2)
            out, lse = spoil(framework, self.capacity, state.lengths, out, lse)
        out = _swap(framework.cast(out, state.like.dtype), self._layout, framework)
        return (out, lse) if return_lse else out

    def copy(self) -> Self:
        """A cache with the same tokens in memory of its own, to continue in another way."""
        copy = self._framework().storage.copy
        return self._unflatten(self._layout, [copy(x) for x in self._state], self._filled)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        self._framework()
        return self._restore, (self._layout, tuple(self._state), self._filled)

    def __repr__(self) -> str:
        keys = "used up" if self._used_up else f"keys: {describe(self._state.keys)}"
        return f'KVCache(layout="{self._layout}", {keys})'

    # The parts of a pytree. JAX also rebuilds one from things that are not arrays.

    def _flatten(self) -> tuple[dict[str, Array], Layout]:
        self._check_not_used_up()
        return self._state._asdict(), self._layout

    @classmethod
    def _unflatten(cls, layout: Layout, arrays: Iterable[Array], filled: int | None = None) -> Self:
        cache = object.__new__(cls)
        cache._state, cache._layout = _State(*arrays), layout
        cache._filled, cache._used_up = filled, False
        return cache

    @classmethod
    def _restore(cls, layout: Layout, arrays: Iterable[Array], filled: int | None) -> Self:
        cache = cls._unflatten(layout, arrays, filled)
        cache._framework().storage.register(cls)
        return cache

    # Checks

    def _check_not_used_up(self) -> None:
        if self._used_up:
            raise ValueError(
                "this cache is used up: append gave its memory to the cache that it returned. "
                "Write cache = cache.append(k, v), or append to cache.copy() to keep both"
            )

    def _framework(self) -> Framework:
        self._check_not_used_up()
        framework = framework_of(self._state.keys)
        assert framework is not None
        return framework

    def _expected(self, buffer: Array, heads: object, length: str) -> str:
        """The shape of an argument, in the cache's layout."""
        middle = [heads, length] if self._layout == "bhsd" else [length, heads]
        axes = [*buffer.shape[:-3], *(middle if buffer.ndim > 2 else [length]), buffer.shape[-1]]
        return f'({", ".join(map(str, axes))}) in a cache with layout="{self._layout}"'

    def _check_tokens(self, k: Array, v: Array) -> list[Array]:
        """k and v as they are stored."""
        framework, given = check_arrays({"the cache": self._state.like, "k": k, "v": v})
        found = [_swap(given[name], self._layout, framework) for name in "kv"]
        for name, x, buffer in zip("kv", found, self._state[:2], strict=True):
            if x.ndim < 2 or (x.shape[:-2], x.shape[-1]) != (buffer.shape[:-2], buffer.shape[-1]):
                heads = buffer.shape[-3] if buffer.ndim > 2 else None
                raise ValueError(
                    f"{name} must have shape {self._expected(buffer, heads, 'T')}; "
                    f"got {tuple(given[name].shape)}"
                )
        if found[0].shape[-2] != found[1].shape[-2]:
            raise ValueError(
                "k and v must have the same length; "
                f"got shapes {tuple(k.shape)} and {tuple(v.shape)}"
            )
        return [framework.cast(x, self._state.keys.dtype) for x in found]

    def _check_counts(self, framework: Framework, counts: Any, tokens: int) -> Array:
        """``counts`` as an array beside the lengths. Their values are checked if they have any."""
        lengths, batch = self._state.lengths, tuple(self._state.lengths.shape)
        counts = framework.accept("counts", counts)
        if framework.kind(counts) != "int":
            raise TypeError(f"counts must be an int or integers; got {describe(counts)}")
        if not fits(counts.shape, batch):
            raise ValueError(
                f"counts must be an int or have the batch shape {batch}; "
                f"got shape {tuple(counts.shape)}"
            )
        new, held = _read(counts, framework), _read(lengths, framework)
        if new is not None and np.any((new < 0) | (new > tokens)):
            raise ValueError(
                f"counts must lie in [0, {tokens}], the length of k; got {describe(new.tolist())}"
            )
        if new is not None and held is not None and np.any(held + new > self.capacity):
            raise ValueError(
                f"the cache overflows: it holds {describe(held.tolist())} tokens, and "
                f"{describe(new.tolist())} more exceed its capacity of {self.capacity}. "
                "Nothing was stored. Make it with a larger capacity"
            )
        return framework.to_device(counts, lengths)

    def _check_queries(self, q: Array, layout: Layout | None) -> Array:
        """q in the layout and dtype of the buffers."""
        if layout is not None and layout != self._layout:
            raise ValueError(
                f'layout must be that of the cache, "{self._layout}"; got {describe(layout)}. '
                "Give it to KVCache.empty"
            )
        keys = self._state.keys
        framework, given = check_arrays({"the cache": self._state.like, "q": q})
        x = _swap(given["q"], self._layout, framework)
        heads, kv_heads = (a.shape[-3] if a.ndim > 2 else 1 for a in (x, keys))
        if x.ndim < 2 or x.shape[-1] != keys.shape[-1] or heads % max(kv_heads, 1):
            raise ValueError(
                f"q must have shape {self._expected(keys, f'a multiple of {kv_heads}', 'L')}; "
                f"got {tuple(q.shape)}"
            )
        return framework.cast(x, keys.dtype)


def _swap(x: Array, layout: Layout, framework: Framework) -> Array:
    """From the user's layout to the stored one, and back."""
    return swap_heads_and_length(x, framework.xp) if layout == "bshd" and x.ndim > 2 else x


def _read(x: Array, framework: Framework) -> np.ndarray | None:
    if framework.storage.is_traced(x):
        return None
    return x if isinstance(x, np.ndarray) else framework.to_host(x)


def _advance(
    framework: Framework, capacity: int, tokens: int, lengths: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """The tokens that each item stores, its new length, and its padding."""
    xp = framework.xp
    counts = xp.astype(framework.clamp(counts, -1, tokens + 1), xp.int32)
    counts = xp.broadcast_to(counts, lengths.shape)
    fit = (counts >= 0) & (counts <= tokens) & (lengths + counts <= capacity)
    stored = xp.where(fit, counts, 0)
    return stored, xp.where(fit, lengths + counts, capacity + 1), xp.asarray(tokens - stored)


def _place(
    framework: Framework, capacity: int, queries: int, lengths: Array, padding: Array
) -> tuple[Array, Array]:
    """``kv_lengths`` and ``q_offset``."""
    return framework.xp.where(lengths > capacity, 0, lengths), lengths + padding - queries


def _nan_if_overflowed(
    framework: Framework, capacity: int, lengths: Array, out: Array, lse: Array
) -> tuple[Array, Array]:
    xp = framework.xp
    factor = xp.where(lengths > capacity, xp.nan, xp.ones_like(lengths, dtype=xp.float32))

    def spoil(x: Array, own_axes: int) -> Array:
        # A product, so that the gradients are NaN too.
        shape = (*lengths.shape, *(1,) * own_axes) if lengths.ndim else ()
        return x * xp.reshape(framework.cast(factor, x.dtype), (1,) * (x.ndim - len(shape)) + shape)

    return spoil(out, 3), None if lse is None else spoil(lse, 2)

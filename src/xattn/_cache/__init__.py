"""`KVCache`: the keys and values seen so far, and where new queries stand among them.

Pickled caches name this module and `KVCache._restore`, so neither may move.
"""

from collections.abc import Iterable
from typing import Any, Literal, Self, Unpack, overload

from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import LAYOUTS, check_flag, check_name
from xattn._api.keywords import PairOptions, check_keywords, with_keywords
from xattn._api.types import ArrayLike, ArrayT, Integer, Layout
from xattn._cache import checks, edits
from xattn._cache.attend import attend_to
from xattn._cache.state import Shared, State, find_shared, swap
from xattn._core.array import Array, Index
from xattn._frameworks.base import Framework
from xattn._frameworks.lookup import framework_of
from xattn._text import describe


class KVCache:
    """Keys and values of a fixed capacity, for generating a sequence in steps on any backend.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((2, 12, 5, 64), dtype=np.float32)
    >>> cache = xattn.KVCache.empty(k, v, capacity=128)
    >>> cache = cache.append(k, v)
    >>> cache.attend(q).shape, cache.lengths.tolist()
    ((2, 12, 5, 64), [5, 5])
    >>> cache.truncate([3, 0]).select([0, 0, 1]).lengths.tolist()
    [3, 3, 0]

    `append`, `truncate`, `select` and `resize` return a new cache and use the old one up: using it
    again raises. Call `copy` first to keep it. One that raises leaves the cache as it was. Where
    lengths are traced they cannot raise, and the item's output is NaN until it is truncated to 0.
    A cache is a pytree of JAX or PyTorch.
    """

    __slots__ = ("_is_lent", "_layout", "_shared", "_state", "_used_up")
    _state: State
    _layout: Layout
    _shared: Shared | None
    _used_up: bool
    _is_lent: bool  # a backward pass will read the buffers, so no stored token may be overwritten

    def __init__(self) -> None:
        raise TypeError("make a cache with KVCache.empty(k_like, v_like, capacity=N)")

    @classmethod
    def empty(
        cls,
        k_like: ArrayT,
        v_like: ArrayT,
        *,
        capacity: int,
        layout: Layout = "bhsd",
        rolling: bool = False,
    ) -> Self:
        """A cache with room for ``capacity`` tokens an item.

        ``k_like`` ``(..., Hkv, T, D)`` and ``v_like`` ``(..., Hkv, T, Dv)`` give the framework,
        device, dtype and shapes. Their contents and their length ``T`` are not used. ``layout``
        holds for every array that the cache takes and gives. A ``rolling`` cache never fills up:
        it keeps the newest ``capacity`` tokens, for attention with a window.
        """
        check_name("layout", layout, LAYOUTS)
        check_flag("rolling", rolling)
        capacity = checks.check_capacity(capacity)
        framework, arrays = check_arrays({"k_like": k_like, "v_like": v_like})
        checks.check_alike(*arrays.values())
        k, v = (swap(x, layout, framework) for x in arrays.values())
        return cls._restore(layout, edits.empty(framework, k, v, capacity, rolling).arrays(), 0)

    @property
    def capacity(self) -> int:
        return self._state.capacity()

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def lengths(self) -> Array:
        """int32 counts of each item's tokens, with those that a rolling cache has dropped."""
        return self._framework().storage.copy(self._state.lengths)

    @property
    def keys(self) -> Array:
        """The buffer, in the cache's layout. Token ``t`` lies in slot ``t % capacity``.

        The other slots hold anything. It is not a copy, so it is good until the next append.
        """
        return self._present(self._framework(), self._state.keys)

    @property
    def values(self) -> Array:
        """The buffer of values, laid out like `keys`."""
        return self._present(self._framework(), self._state.values)

    def append(self, k: ArrayT, v: ArrayT, *, counts: Integer | ArrayLike | None = None) -> Self:
        """The cache with ``k`` ``(..., Hkv, T, D)`` and ``v`` after each item's own tokens.

        With ``counts``, an int or integers of the batch shape, item ``b`` stores only its first
        ``counts[b]`` tokens; the rest is padding. If an item has no room, this raises ValueError.
        """
        framework, state = self._framework(), self._state
        storage, (new_k, new_v) = framework.storage, checks.check_tokens(state, self._layout, k, v)
        keys, values, lengths, padding, like, dropped = state
        tokens, limit = new_k.shape[-2], state.limit()
        shared = None if storage.is_traced(lengths) else self._shared
        starts: Index
        stored: Index
        if counts is None and shared is not None and shared.length + tokens <= limit:
            starts, stored = shared.length, tokens
            length, gone = shared.length + tokens, shared.dropped
            lengths = framework.xp.full_like(lengths, length)
            if dropped is not None and length - keys.shape[-2] > gone:
                gone = length - keys.shape[-2]
                dropped = framework.xp.full_like(dropped, gone)
            shared = Shared(length, gone)
        else:
            counts = tokens if counts is None else counts
            wanted = checks.check_counts(framework, state, counts, tokens)
            stored, lengths, padding, dropped = framework.execution.jit(edits.advance, static=4)(
                framework, self.capacity, limit, tokens, lengths, dropped, wanted
            )
            starts, shared = state.lengths, None
        reuse = storage.may_reuse(keys, values, new_k, new_v)
        in_place = reuse and not (dropped is not None and self._is_lent)
        keys = storage.write(keys, new_k, starts, stored, in_place)
        values = storage.write(values, new_v, starts, stored, in_place)
        new = self._next(State(keys, values, lengths, padding, like, dropped), shared, reuse)
        new._is_lent = in_place and self._is_lent
        return new

    def truncate(self, lengths: Integer | ArrayLike) -> Self:
        """The cache with only the first ``lengths[b]`` tokens of item ``b``. It moves no token.

        ``lengths`` is an int or integers of the batch shape, and 0 frees an item for another
        sequence. It raises ValueError for tokens that an item never had, or has dropped.
        """
        framework, state = self._framework(), self._state
        wanted = checks.check_lengths(framework, state, lengths)
        lengths, padding, dropped = framework.execution.jit(edits.shorten, static=2)(
            framework, state.limit(), state.lengths, state.dropped, wanted
        )
        keys, values = state.keys, state.values
        reuse = framework.storage.may_reuse(keys, values)
        if self._is_lent or not reuse:  # the next append overwrites tokens that are still needed
            keys, values = framework.storage.copy(keys), framework.storage.copy(values)
        state = State(keys, values, lengths, padding, state.like, dropped)
        return self._next(state, find_shared(framework, state), reuse)

    def select(self, indices: ArrayLike) -> Self:
        """A cache of these items of the first batch axis, in this order. They may repeat."""
        framework, state = self._framework(), self._state
        indices = checks.check_indices(framework, state, indices)
        return self._moved(
            framework.execution.jit(edits.select, static=1)(framework, state, indices)
        )

    def resize(self, capacity: int) -> Self:
        """The same tokens, with room for ``capacity``. It raises rather than drop one."""
        framework, capacity = self._framework(), checks.check_capacity(capacity)
        checks.check_room(framework, self._state, capacity)
        resize = framework.execution.jit(edits.resize, static=2)
        return self._moved(resize(framework, capacity, self._state))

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
    @with_keywords
    def attend(
        self,
        q: ArrayT,
        *,
        causal: bool = True,
        layout: Layout | None = None,
        return_lse: bool = False,
        **options: Unpack[PairOptions],
    ) -> Any:
        """`attention` of ``q`` ``(..., Hq, L, D)`` to the stored tokens; causal by default.

        The queries are the newest tokens: the last row of q belongs to the last row of the latest
        append, padding included. The key axis of ``mask``, ``bias`` and ``segment_ids`` is at least
        as long as the filled part. ``layout``, if given, must be the cache's. A rolling cache
        raises ValueError if the window reaches a token that it has dropped.
        """
        check_keywords("KVCache.attend", options)
        framework, state = self._framework(), self._state
        queries = checks.check_queries(framework, state, self._layout, q, layout)
        shared = None if framework.storage.is_traced(state.lengths) else self._shared
        given = {"causal": causal, "return_lse": return_lse, **options}
        out, lse = attend_to(framework, state, shared, queries, given)
        if framework.storage.is_recorded(out):
            self._is_lent = True
        out = self._present(framework, out)
        return (out, lse) if return_lse else out

    def copy(self) -> Self:
        """A cache with the same tokens in memory of its own, to continue in another way."""
        storage = self._framework().storage
        shared = None if storage.is_traced(self._state.lengths) else self._shared
        return self._next(State(*[storage.copy(x) for x in self._state.arrays()]), shared, False)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_not_used_up()
        return self._restore, (self._layout, self._state.arrays(), *(self._shared or [None]))

    def __repr__(self) -> str:
        keys = "used up" if self._used_up else f"keys: {describe(self._state.keys)}"
        rolling = "" if self._state.dropped is None else "rolling=True, "
        return f'KVCache(layout="{self._layout}", {rolling}{keys})'

    def _present(self, framework: Framework, x: Array) -> Array:
        return swap(framework.cast(x, self._state.like.dtype), self._layout, framework)

    def _check_not_used_up(self) -> None:
        if self._used_up:
            raise ValueError(
                "this cache is used up: append, truncate, select or resize has returned the one "
                "after it. Write cache = cache.append(k, v), or use cache.copy() to keep both"
            )

    def _framework(self) -> Framework:
        self._check_not_used_up()
        framework = framework_of(self._state.keys)
        assert framework is not None
        return framework

    @classmethod
    def _new(cls, layout: Layout, state: State, shared: Shared | None) -> Self:
        cache = object.__new__(cls)
        cache._state, cache._layout, cache._shared = state, layout, shared
        cache._used_up = cache._is_lent = False
        return cache

    def _next(self, state: State, shared: Shared | None, uses_up: bool) -> Self:
        if uses_up:
            self._used_up = True
        return self._new(self._layout, state, shared)

    def _moved(self, state: State) -> Self:
        """The next cache, whose buffers are new."""
        framework = self._framework()
        uses_up = framework.storage.may_reuse(self._state.keys, self._state.values)
        return self._next(state, find_shared(framework, state), uses_up)

    # The parts of a pytree, which may also be rebuilt from things that are not arrays.

    def _flatten(self) -> tuple[dict[str, Array], Layout]:
        self._check_not_used_up()
        return dict(zip(State._fields, self._state.arrays(), strict=False)), self._layout

    @classmethod
    def _unflatten(cls, layout: Layout, arrays: Iterable[Array]) -> Self:
        return cls._new(layout, State(*arrays), None)

    @classmethod
    def _restore(
        cls, layout: Layout, arrays: Iterable[Array], length: int | None, dropped: int = 0
    ) -> Self:
        shared = None if length is None else Shared(length, dropped)
        cache = cls._new(layout, State(*arrays), shared)
        cache._framework().storage.register(cls)
        return cache

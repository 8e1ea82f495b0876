"""How each edit changes a `State`. None reads a value, so a compiler can trace them all."""

from xattn._cache.state import State, int32_within
from xattn._core.call import Array
from xattn._core.ops import Span
from xattn._frameworks.base import Framework


def empty(framework: Framework, k: Array, v: Array, capacity: int, rolling: bool) -> State:
    zeros, int32 = framework.storage.zeros, framework.xp.int32
    held, batch = framework.storage.held_as(k.dtype), tuple(k.shape[:-3])
    return State(
        keys=zeros((*k.shape[:-2], capacity, k.shape[-1]), held, k),
        values=zeros((*v.shape[:-2], capacity, v.shape[-1]), held, v),
        lengths=zeros(batch, int32, k),
        padding=zeros(batch, int32, k),
        like=zeros(batch, k.dtype, k),
        dropped=zeros(batch, int32, k) if rolling else None,
    )


def advance(
    framework: Framework,
    capacity: int,
    limit: int,
    tokens: int,
    lengths: Array,
    dropped: Array,
    counts: Array,
) -> tuple[Array, Array, Array, Array]:
    """The tokens that each item stores in an append, and its new length, padding and dropped."""
    xp = framework.xp
    counts = xp.broadcast_to(int32_within(framework, counts, -1, tokens + 1), lengths.shape)
    total = lengths + counts
    fit = (counts >= 0) & (counts <= tokens) & (total <= limit)
    stored = xp.where(fit, counts, 0)
    if dropped is not None:
        dropped = xp.where(fit & (total - capacity > dropped), total - capacity, dropped)
    return stored, xp.where(fit, total, limit + 1), xp.asarray(tokens - stored), dropped


def shorten(
    framework: Framework, limit: int, lengths: Array, dropped: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """Each item's length, padding and dropped after a truncation. Only 0 mends a failed item."""
    xp = framework.xp
    wanted = xp.broadcast_to(int32_within(framework, wanted, -1, limit + 1), lengths.shape)
    is_held = (wanted > (0 if dropped is None else dropped)) & (wanted <= lengths)
    is_free = wanted == 0
    lengths = xp.where(is_free | (is_held & (lengths <= limit)), wanted, limit + 1)
    dropped = None if dropped is None else xp.where(is_free, 0, dropped)
    return lengths, xp.zeros_like(lengths), dropped


def select(framework: Framework, state: State, indices: Array) -> State:
    xp, items = framework.xp, state.lengths.shape[0]
    indices = int32_within(framework, indices, -items - 1, items)
    indices = xp.where(indices < 0, indices + items, indices)
    is_valid = (indices >= 0) & (indices < items)
    indices = xp.where(is_valid, indices, 0)
    new = State(*[xp.take(x, indices, axis=0) for x in state.arrays()])
    is_valid = xp.reshape(is_valid, (indices.shape[0], *[1] * (new.lengths.ndim - 1)))
    return new._replace(lengths=xp.where(is_valid, new.lengths, state.limit() + 1))


def resize(framework: Framework, capacity: int, state: State) -> State:
    xp, storage, old = framework.xp, framework.storage, state.capacity()
    held = state.lengths if state.dropped is None else state.lengths - state.dropped
    fit = (state.lengths <= state.limit()) & (held <= capacity)

    def moved(x: Array) -> Array:
        if state.dropped is None:
            room = storage.zeros((*x.shape[:-2], max(capacity - old, 0), x.shape[-1]), x.dtype, x)
            return xp.concat([x[..., : min(capacity, old), :], room], axis=-2)
        first, slots = state.dropped[..., None], count_up(framework, state.dropped, capacity)
        return storage.gather(x, (first + (slots - first) % capacity) % old)

    new = state._replace(keys=moved(state.keys), values=moved(state.values))
    return new._replace(lengths=xp.where(fit, state.lengths, new.limit() + 1))


def count_up(framework: Framework, like: Array, count: int) -> Array:
    """``0, 1, ...`` along one more axis than ``like`` has."""
    numbers = framework.execution.dense_ops(like).indices(Span(0, count))
    return framework.xp.reshape(numbers, (*[1] * like.ndim, count))

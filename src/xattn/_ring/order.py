"""Which tokens each rank holds."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from xattn._api.checks.options import check_name, is_integer
from xattn._api.types import AnyArray, ArrayT
from xattn._core.array import Array, Index, Namespace
from xattn._frameworks.lookup import framework_of
from xattn._text import describe

Order: TypeAlias = Literal["contiguous", "zigzag"]
ORDERS = ("contiguous", "zigzag")
_MOST_RANKS = 2**20


def chunks_of(rank: Index, ranks: int, order: str) -> list[Index]:
    """The numbers of a rank's chunks, among the equal chunks of the whole sequence. ::

    zigzag, 3 ranks:  chunk  0 1 2 3 4 5
                      rank   0 1 2 2 1 0
    """
    return [rank, 2 * ranks - 1 - rank] if order == "zigzag" else [rank]


def split(x: Any, count: int, axis: int) -> list[Array]:
    size, before = x.shape[axis] // count, (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(n * size, (n + 1) * size), ...)] for n in range(count)]


def ring_shard(
    x: ArrayT, ranks: int, rank: int | None = None, *, axis: int, order: Order = "contiguous"
) -> ArrayT:
    """A copy of the part of ``x`` that ``rank`` passes to `ring_attention`.

    >>> import numpy as np, xattn
    >>> xattn.ring_shard(np.arange(8), 2, 0, axis=0, order="zigzag")
    array([0, 1, 6, 7])
    >>> xattn.ring_shard(np.arange(8), 2, axis=0, order="zigzag")
    array([0, 1, 6, 7, 2, 3, 4, 5])

    Without a rank it gives every shard, joined in rank order, for ``jax.shard_map`` to split.
    ``axis`` is the length axis, so tokens, positions, labels and segment ids are sharded alike.
    """
    xp, by_rank = _check(x, ranks, axis, order)
    if rank is not None:
        if not is_integer(rank):
            raise TypeError(f"rank must be an int, or None for every rank; got {describe(rank)}")
        if not 0 <= rank < ranks:
            raise ValueError(f"rank must lie in [0, {ranks - 1}]; got {rank}")
    chunks = split(x, len(by_rank), axis)
    wanted = by_rank if rank is None else chunks_of(rank, ranks, order)
    return xp.concat([chunks[n] for n in wanted], axis=axis)


def ring_unshard(
    shards: ArrayT | Sequence[ArrayT],
    ranks: int | None = None,
    *,
    axis: int,
    order: Order = "contiguous",
) -> ArrayT:
    """The whole sequence in its natural order: the inverse of `ring_shard`.

    >>> import numpy as np, xattn
    >>> xattn.ring_unshard([np.array([0, 3]), np.array([1, 2])], axis=0, order="zigzag")
    array([0, 1, 2, 3])

    ``shards`` is a list in rank order, or one array of them joined, which needs ``ranks``.
    """
    joined: Any = shards
    if isinstance(shards, (list, tuple)):
        if not shards or ranks not in (None, len(shards)):
            raise ValueError(f"shards must hold one array for each rank; got {len(shards)}")
        xp, _ = _check(shards[0], 1, axis, order)
        if len({describe(x) for x in shards}) > 1:
            found = ", ".join(describe(x) for x in shards)
            raise ValueError(f"shards must have one array type, shape and dtype; got {found}")
        joined, ranks = xp.concat(list(shards), axis=axis), len(shards)
    xp, by_rank = _check(joined, ranks, axis, order)
    chunks = dict(zip(by_rank, split(joined, len(by_rank), axis), strict=True))
    return xp.concat([chunks[n] for n in range(len(by_rank))], axis=axis)


def _check(x: AnyArray, ranks: Any, axis: Any, order: str) -> tuple[Namespace, list[int]]:
    """The namespace of ``x``, and the chunks of every rank in turn."""
    check_name("order", order, ORDERS)
    framework = framework_of(x)
    if framework is None:
        raise TypeError(f"only an array can be sharded or unsharded; got {describe(x)}")
    for name, value in (("ranks", ranks), ("axis", axis)):
        if not is_integer(value):
            raise TypeError(f"{name} must be an int; got {describe(value)}")
    if not 1 <= ranks <= _MOST_RANKS:
        raise ValueError(
            f"ranks must be at least 1 and at most {_MOST_RANKS}; got {describe(ranks)}"
        )
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be an axis of the shape {tuple(x.shape)}; got {axis}")
    count = ranks * len(chunks_of(0, ranks, order))
    if x.shape[axis] % count:
        raise ValueError(
            f'the length must be a multiple of {count} for order="{order}"; got '
            f"{x.shape[axis]} along axis {axis}. Pad it, and give the padding its own segment id"
        )
    return framework.xp, [n for rank in range(ranks) for n in chunks_of(rank, ranks, order)]

"""How the shards of a sequence meet, for every framework and both passes.

Queries stay where they are. Keys and values hop from rank to rank, and each rank works on the
shard that it holds while the next one arrives. Their gradients follow one step behind::

    step on rank 0 of 3    0          1          2          at the end
    works on kv of rank    0          2          1
    sends to rank 1        kv 0       kv 2
                                      grads 0    grads 2    grads 1, to their owner
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, product
from operator import iadd
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from xattn._core.array import Array, Arrays, Index
from xattn._core.call import Call, Maybe, Spec
from xattn._core.ops import Ops, Span, State, whole
from xattn._core.visibility import key_visibility
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request
from xattn._ring.order import chunks_of, split

Shard: TypeAlias = list[Arrays]  # one entry for each chunk that a rank holds
Sums: TypeAlias = tuple[Arrays, Arrays]  # those of a chunk of queries, and of a chunk of keys
# From a call of one chunk against another, the queries' arrays and the sums, to the new sums
Meet: TypeAlias = Callable[[Call, Arrays, Sums], Sums]


@dataclass(frozen=True)
class Ring:
    """A framework supplies `rank` and `send`. One that traces also replaces `repeat` and `when`."""

    request: Request
    size: int
    order: str

    @property
    def framework(self) -> Framework:
        return cast(Framework, self.request.framework)

    @property
    def pair_request(self) -> Request:
        """What the ring asks of the kernel that takes one chunk against another."""
        return self.request._replace(need_lse=True, for_backward=True)

    def ops(self, call: Call) -> Ops:
        return self.framework.execution.dense_ops(call.q)

    def rank(self) -> Index:
        raise NotImplementedError

    def send(self, shard: Shard, shift: int) -> Callable[[], Shard]:
        """Start passing ``shard`` ``shift`` ranks on. The result waits for the one that arrives."""
        raise NotImplementedError

    def repeat(self, count: int, body: Callable[[Index, State], State], state: State) -> State:
        for n in range(count):
            state = body(n, state)
        return state

    def when(self, flag: Array | bool, body: Callable[[State], State], state: State) -> State:
        return body(state) if flag else state


class Hop(NamedTuple):
    """One step. A shift is a number of ranks, and 0 sends nothing."""

    distance: int  # the keys in hand are those of the rank this far back
    kv_shift: int  # they travel on, to where the next step needs them
    grad_shift: int  # the gradients of the previous step catch up with their keys


class _Chunk(NamedTuple):
    """Consecutive queries, or keys."""

    start: Index  # in the whole sequence
    arrays: Arrays
    sums: Arrays


class _Held(NamedTuple):
    """What a rank holds between two steps."""

    queries: list[_Chunk]
    kv: Shard
    kv_grads: Shard  # of the keys that it held in the previous step


def circulate(
    ring: Ring,
    call: Call,
    meet: Meet,
    by_query: Arrays,
    first_sums: Callable[[Array], Arrays],
    kv_wanted: Collection[str] = (),
) -> tuple[Shard, Shard]:
    """Let each chunk of this rank's queries `meet` every chunk of keys that it sees.

    ``by_query`` is cut into chunks along with q, and ``first_sums(q)`` starts a chunk's sums.
    It gives those sums, and the wanted gradients of this rank's own k and v.
    """
    rank, ops = ring.rank(), ring.ops(call)

    def chunks(owner: Index, length: int, shard: Shard, sums: Shard) -> list[_Chunk]:
        starts = [n * (length // len(shard)) for n in chunks_of(owner, ring.size, ring.order)]
        return list(map(_Chunk, starts, shard, sums))

    def send(shard: Shard, shift: int) -> Callable[[], Shard]:
        return ring.send(shard, shift) if shift else lambda: shard

    def step(hop: Hop, n: Index, held: _Held) -> _Held:
        """The ``n``-th of a series of hops that starts with ``hop`` and has its shifts."""
        wait_for_kv = send(held.kv, hop.kv_shift)
        wait_for_grads = send(held.kv_grads, hop.grad_shift)
        owner = (rank - hop.distance - n * hop.kv_shift) % ring.size
        zeros = [ops.zeros({name: kv[name].shape for name in kv_wanted}) for kv in held.kv]
        keys = chunks(owner, call.k.shape[-2], held.kv, zeros)
        queries, keys = _each_pair(ring, partial(_visit, ring, call, meet), held.queries, keys)
        kv, kv_grads = wait_for_kv(), [chunk.sums for chunk in keys]
        if hop.grad_shift:
            kv_grads = list(map(add_to, kv_grads, wait_for_grads()))
        return _Held(queries, kv, kv_grads)

    shard = _cut(ring, {"q": call.q, "q_ids": call.q_ids, **by_query})
    held = _Held(
        queries=chunks(rank, call.q.shape[-2], shard, [first_sums(x["q"]) for x in shard]),
        kv=_cut(ring, {"k": call.k, "v": call.v, "k_ids": call.k_ids}),
        kv_grads=[{} for _ in shard],
    )
    # Hops with the same shifts are one loop, so that a traced program does not grow with the ring.
    # Eager steps stay apart, since a loop keeps its first state alive.
    hops, traced = _hops(ring, call, bool(kv_wanted)), ring.framework.compiles_per_spec
    for _, group in groupby(hops, lambda hop: (hop.kv_shift, hop.grad_shift) if traced else hop):
        series = list(group)
        held = ring.repeat(len(series), partial(step, series[0]), held)
    to_owner = -hops[-1].distance % ring.size if kv_wanted else 0
    return [chunk.sums for chunk in held.queries], send(held.kv_grads, to_owner)()


def add_to(sums: Arrays, terms: Arrays) -> Arrays:
    """It may overwrite the arrays of ``sums``."""
    return {name: iadd(total, terms[name]) for name, total in sums.items()}


def _hops(ring: Ring, call: Call, with_grads: bool) -> list[Hop]:
    distances = [0]
    if 0 not in (*call.q.shape, *call.k.shape):
        distances = _distances(call.spec, call.q.shape[-2], call.k.shape[-2], ring.size, ring.order)
    hops, grad_shift = [], 0
    for distance, next_distance in zip(distances, distances[1:] + distances[-1:], strict=True):
        hops.append(Hop(distance, next_distance - distance, grad_shift))
        grad_shift = hops[-1].kv_shift if with_grads else 0
    return hops


@lru_cache(maxsize=64)
def _distances(spec: Spec, queries: int, keys: int, ranks: int, order: str) -> list[int]:
    """How many ranks behind it some rank finds keys that it sees. The ring skips the others."""
    rank, distance = np.arange(ranks)[:, None], np.arange(ranks)
    q_chunks, k_chunks = (chunks_of(r, ranks, order) for r in (rank, (rank - distance) % ranks))
    rows, columns = queries // len(q_chunks), keys // len(k_chunks)
    seen = np.broadcast_to(distance == 0, (ranks, ranks))
    for q_chunk, k_chunk in product(q_chunks, k_chunks):
        offset = ranks * spec.offset + q_chunk * rows - k_chunk * columns
        seen = seen | _reaches(spec, offset, rows, columns)
    return np.flatnonzero(seen.any(axis=0)).tolist()


def _reaches(spec: Spec, offset: Index, rows: int, keys: int) -> Array | bool:
    """Whether, by position, some row from ``offset`` on sees one of the keys from 0 on."""
    near = spec.left is None or offset - keys < spec.left
    return near & (spec.right is None or -(offset + rows) < spec.right)


def _visit(ring: Ring, call: Call, meet: Meet, queries: _Chunk, keys: _Chunk) -> Sums:
    """The sums of both chunks after they have met, if they need to."""
    q, k, sums = queries.arrays["q"], keys.arrays["k"], (queries.sums, keys.sums)
    if k.shape[-2] == 0 or 0 in q.shape[:-1]:
        return sums
    spec, ops, traced = call.spec, ring.ops(call), ring.framework.compiles_per_spec

    def scalar(value: Index) -> Array:
        return ops.xp.full((1,) * q.ndim, value, dtype=ops.xp.int32, device=ops.device)

    pair = call._replace(q=q, q_ids=queries.arrays.get("q_ids"), sinks=None)
    pair = pair._replace(k=k, v=keys.arrays["v"], k_ids=keys.arrays.get("k_ids"))
    offset = ring.size * spec.offset + queries.start - keys.start
    # Alibi's distances are measured within the whole sequence, so that all pairs' scores compare.
    limit = None if call.alibi is None else ring.size * call.k.shape[-2] - keys.start
    if traced:
        lengths = None if limit is None else scalar(limit)
        pair = pair._replace(spec=spec._replace(offset=0), offsets=scalar(offset), lengths=lengths)
    else:
        pair = pair._replace(spec=spec._replace(offset=offset, length=limit))
    if any(x is not None for x in (call.streams, call.alibi, spec.score_mod, spec.mask_mod)):
        pair = pair._replace(origin=scalar(keys.start))  # these read positions in the sequence

    seen = _reaches(spec, offset, q.shape[-2], k.shape[-2])
    # An eager branch would make the host wait for a GPU, where the kernel skips by segments itself.
    can_branch = traced or ring.request.platform == "cpu"
    if pair.q_ids is not None and seen is not False and can_branch:
        seen_keys, _ = key_visibility(pair, whole(pair), Span(0, k.shape[-2]), ops)
        seen = seen & ops.xp.any(seen_keys)
    return ring.when(seen, partial(meet, pair, queries.arrays), sums)


_Lists: TypeAlias = tuple[list[_Chunk], list[_Chunk]]


def _each_pair(
    ring: Ring, visit: Callable[[_Chunk, _Chunk], Sums], queries: list[_Chunk], keys: list[_Chunk]
) -> _Lists:
    """Visit the first of each list, and rotate the lists, since no traced number can index them."""

    def next_keys(_: Index, lists: _Lists) -> _Lists:
        (q,), (k, *other_keys) = lists
        q_sums, k_sums = visit(q, k)
        return [q._replace(sums=q_sums)], [*other_keys, k._replace(sums=k_sums)]

    def next_queries(_: Index, lists: _Lists) -> _Lists:
        (q, *other_queries), all_keys = lists
        (q,), all_keys = ring.repeat(len(keys), next_keys, ([q], all_keys))
        return [*other_queries, q], all_keys

    return ring.repeat(len(queries), next_queries, (queries, keys))


def _cut(ring: Ring, arrays: dict[str, Maybe]) -> Shard:
    count = len(chunks_of(0, ring.size, ring.order))
    parts = {
        name: split(x, count, -1 if name == "k_ids" else -2)
        for name, x in arrays.items()
        if x is not None
    }
    return [{name: pieces[n] for name, pieces in parts.items()} for n in range(count)]

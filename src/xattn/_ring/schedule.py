"""The ring, forward and backward, for every framework.

Queries stay where they are. Keys and values hop from rank to rank, and each rank works on the
shard it holds while the next one arrives. Going forward it merges softmaxes. Going backward
it adds up gradients, and those of a shard's keys follow that shard one step behind, then go home.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, pairwise, product
from operator import iadd
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xattn._core import backward as core_backward
from xattn._core import forward as core_forward
from xattn._core.call import Array, Call, Gradients, Result, Spec
from xattn._core.ops import Ops, Span, State, whole
from xattn._core.softmax import Partial, combine, from_result, no_keys
from xattn._core.visibility import key_visibility
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request
from xattn._ring.order import chunks_of, split

Arrays: TypeAlias = dict[str, Array]
Shard: TypeAlias = list[Arrays]  # one entry for each chunk that a rank holds
# (one chunk against another, the queries' arrays, their sums, the keys' sums) -> both sums
Meet: TypeAlias = Callable[[Call, Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]


@dataclass(frozen=True)
class Ring:
    """A framework supplies `rank` and `send`. One that traces also replaces the other two."""

    request: Request
    size: int
    order: str

    @property
    def framework(self) -> Framework:
        return self.request.framework

    @property
    def pair_request(self) -> Request:
        """What the ring asks of the kernel that takes one chunk against another."""
        return self.request._replace(need_lse=True, for_backward=True)

    def rank(self) -> Any:
        raise NotImplementedError

    def send(self, shard: Shard, hop: int) -> Callable[[], Shard]:
        """Start passing ``shard`` ``hop`` ranks on. The result waits for the one that arrives."""
        raise NotImplementedError

    def ops(self, call: Call) -> Ops:
        return self.framework.execution.dense_ops(call.q)

    def repeat(self, count: int, body: Callable[[Any, State], State], state: State) -> State:
        for n in range(count):
            state = body(n, state)
        return state

    def when(self, flag: Any, body: Callable[[State], State], state: State) -> State:
        return body(state) if flag else state


class _Chunk(NamedTuple):
    """Consecutive tokens, on the side of the queries or of the keys."""

    start: Any  # in the whole sequence
    arrays: Arrays
    sums: Arrays


def forward(ring: Ring, call: Call) -> Result:
    """This rank's queries over every rank's keys, in the working precision."""
    execution, ops = ring.framework.execution, ring.ops(call)

    def nothing_yet(rows: Arrays) -> Arrays:
        return no_keys(rows["q"].shape[:-1], call.v.shape[-1], ops)._asdict()

    def meet(pair: Call, rows: Arrays, so_far: Arrays, unused: Arrays) -> tuple[Arrays, Arrays]:
        part = from_result(execution.attend(pair, ring.pair_request), ops)
        return combine(Partial(**so_far), part, ops)._asdict(), unused

    with execution.exact(call.q):
        sums, _ = _circulate(ring, call, {}, nothing_yet, (), meet)
        rows, total = _without_keys(ring, call), (_join(ring, sums, n) for n in Partial._fields)
        return core_forward.finish(rows, whole(rows), Partial(*total), ops)


def log_sum_exp(ring: Ring, call: Call, result: Result) -> Array:
    with ring.framework.execution.exact(call.q):
        return core_forward.log_sum_exp(_without_keys(ring, call), result, ring.ops(call))


def backward(
    ring: Ring, wanted: Collection[str], call: Call, result: Result, d_out: Array, d_log_sum: Array
) -> Gradients:
    """The gradients of this rank's q, k and v, and its queries' share of the other arrays'.

    ``d_log_sum`` may be None. Each gradient has the dtype of its input.
    """
    framework, ops = ring.framework, ring.ops(call)
    shared = {name: getattr(call, name) for name in ("alibi", "scale", "floats") if name in wanted}
    staying = ["q"] * ("q" in wanted) + list(shared)
    moving = [name for name in ("k", "v") if name in wanted]

    def zeros(rows: Arrays) -> Arrays:
        return {name: ops.full((rows | shared)[name].shape, 0.0) for name in staying}

    def meet(pair: Call, rows: Arrays, ours: Arrays, theirs: Arrays) -> tuple[Arrays, Arrays]:
        saved, d_rows = (
            Result(*map(rows.get, Result._fields)),
            (rows["d_out"], rows.get("d_log_sum")),
        )
        grads = framework.execution.pull_back(
            pair, ring.pair_request, saved, *d_rows, staying + moving
        )
        return _plus(ours, grads), _plus(theirs, grads)

    with framework.execution.exact(call.q):
        # The sinks meet the rows once, apart from all keys.
        by_sinks = [
            name for name in ("sinks", "alibi") if name in wanted and call.sinks is not None
        ]
        grads = {}
        if by_sinks:
            grads = core_backward.backward(
                _without_keys(ring, call), result, d_out, d_log_sum, by_sinks, ops
            )
        if staying or moving:
            rows = result._asdict() | {"d_out": d_out, "d_log_sum": d_log_sum}
            ours, home = _circulate(ring, call, rows, zeros, moving, meet)
            grads |= {name: _join(ring, home, name) for name in moving}
            grads |= {
                name: sum((sums[name] for sums in ours), grads.get(name, 0.0)) for name in shared
            }
        if "q" in wanted:
            grads["q"] = _join(ring, ours, "q")
        return {name: framework.cast(grads[name], getattr(call, name).dtype) for name in wanted}


def _without_keys(ring: Ring, call: Call) -> Call:
    """This rank's queries, each at its position in the whole sequence, for sinks and alibi."""
    ops, spec, (*_, rows, _) = ring.ops(call), call.spec, call.q.shape
    numbers = chunks_of(ring.rank(), ring.size, ring.order)
    size = rows // len(numbers)
    shifts = [
        ops.xp.zeros_like(ops.indices(Span(0, size))) + (n - m) * size
        for m, n in enumerate(numbers)
    ]
    return Call(
        spec._replace(offset=ring.size * spec.offset, length=ring.size * call.k.shape[-2]),
        *(call.q, call.k[..., :0, :], call.v[..., :0, :]),
        alibi=call.alibi,
        sinks=call.sinks,
        offsets=ops.xp.reshape(ops.xp.concat(shifts), (*[1] * (call.q.ndim - 2), rows, 1)),
    )


def _circulate(
    ring: Ring,
    call: Call,
    more_rows: Arrays,
    first_sums: Callable[[Arrays], Arrays],
    moving: Collection[str],
    meet: Meet,
) -> tuple[Shard, Shard]:
    """Let every chunk of this rank's queries meet each chunk of keys that it sees.

    It gives the sums of this rank's queries, and the ``moving`` sums of this rank's keys.
    """
    rank, ops = ring.rank(), ring.ops(call)
    lengths = call.q.shape[-2], call.k.shape[-2]
    route = [0]
    if 0 not in (*call.q.shape, *call.k.shape):
        route = _distances(call.spec, *lengths, ring.size, ring.order)

    def chunks(owner: Any, length: int, shard: Shard, sums: Shard) -> list[_Chunk]:
        starts = [n * (length // len(shard)) for n in chunks_of(owner, ring.size, ring.order)]
        return list(map(_Chunk, starts, shard, sums))

    def send(shard: Shard, hop: int) -> Callable[[], Shard]:
        return ring.send(shard, hop) if hop else lambda: shard

    def step(first: int, behind: int, ahead: int, n: Any, state: Any) -> Any:
        """Step ``n`` of a run that starts ``first`` ranks back. The keys in hand go ``ahead``
        ranks on, and the sums owed to the previous ones make the hop that those have made.
        """
        rows, held, owed = state
        next_held, earlier = send(held, ahead), send(owed, behind)
        zeros = [{name: ops.full(arrays[name].shape, 0.0) for name in moving} for arrays in held]
        keys = chunks((rank - first - n * ahead) % ring.size, lengths[1], held, zeros)
        rows, keys = _each_pair(ring, partial(_visit, ring, ops, call, meet), rows, keys)
        owed = [chunk.sums for chunk in keys]
        return rows, next_held(), list(map(_plus, owed, earlier())) if behind else owed

    queries = _cut(ring, {"q": call.q, "q_ids": call.q_ids, **more_rows})
    rows = chunks(rank, lengths[0], queries, [first_sums(arrays) for arrays in queries])
    held = _cut(ring, {"k": call.k, "v": call.v, "k_ids": call.k_ids})
    state: Any = rows, held, [{} for _ in held]

    # Steps with the same hops are one loop, so that a traced program does not grow with the ring.
    # Eager steps stay apart, since a loop keeps its first state alive.
    traced = ring.framework.compiles_per_spec
    hops = [b - a for a, b in pairwise(route)]
    steps = zip(route, [0, *hops] if moving else [0] * len(route), [*hops, 0], strict=True)
    for _, alike in groupby(steps, lambda step: step[1:] if traced else step):
        run = list(alike)
        state = ring.repeat(len(run), partial(step, *run[0]), state)
    rows, _, owed = state
    return [chunk.sums for chunk in rows], send(owed, -route[-1] % ring.size if moving else 0)()


@lru_cache(maxsize=64)
def _distances(spec: Spec, queries: int, keys: int, ranks: int, order: str) -> list[int]:
    """How many ranks behind it some rank finds keys that it sees. The ring skips the others."""
    rank, distance = np.arange(ranks)[:, None], np.arange(ranks)
    ours, theirs = (chunks_of(r, ranks, order) for r in (rank, (rank - distance) % ranks))
    rows, columns = queries // len(ours), keys // len(theirs)
    seen = np.broadcast_to(distance == 0, (ranks, ranks))
    for a, b in product(ours, theirs):
        offset = ranks * spec.offset + a * rows - b * columns
        seen = seen | _reaches(spec, offset, rows, columns)
    return np.flatnonzero(seen.any(axis=0)).tolist()


def _reaches(spec: Spec, offset: Any, rows: int, keys: int) -> Any:
    """Whether, by position, some row from ``offset`` on sees one of the keys from 0 on."""
    near = spec.left is None or offset - keys < spec.left
    return near & (spec.right is None or -(offset + rows) < spec.right)


def _visit(
    ring: Ring, ops: Ops, call: Call, meet: Meet, rows: _Chunk, keys: _Chunk
) -> tuple[Arrays, Arrays]:
    """The sums of both chunks after they have met, if they need to."""
    framework, q = ring.framework, rows.arrays["q"]
    xp, count, sums = framework.xp, keys.arrays["k"].shape[-2], (rows.sums, keys.sums)
    if count == 0 or 0 in q.shape[:-1]:
        return sums

    def scalar(value: Any) -> Array:
        return xp.full((1,) * q.ndim, value, dtype=xp.int32, device=ops.device)

    offset = ring.size * call.spec.offset + rows.start - keys.start
    traced = framework.compiles_per_spec
    # Alibi's distances are measured within the whole sequence, so that all pairs' scores compare.
    limit = None if call.alibi is None else ring.size * call.k.shape[-2] - keys.start
    is_placed = any(
        x is not None for x in (call.streams, limit, call.spec.score_mod, call.spec.mask_mod)
    )
    pair = call._replace(
        spec=call.spec._replace(offset=0 if traced else offset, length=None if traced else limit),
        offsets=scalar(offset) if traced else None,
        lengths=scalar(limit) if traced and limit is not None else None,
        origin=scalar(keys.start) if is_placed else None,
        q=q,
        q_ids=rows.arrays.get("q_ids"),
        sinks=None,
        **keys.arrays,
    )
    seen = _reaches(call.spec, offset, q.shape[-2], count)
    # An eager branch would make the host wait for a GPU, where the kernel skips by segments itself.
    can_branch = traced or ring.request.platform == "cpu"
    if pair.q_ids is not None and seen is not False and can_branch:
        seen = seen & xp.any(key_visibility(pair, whole(pair), Span(0, count), ops)[0])
    return ring.when(seen, lambda sums: meet(pair, rows.arrays, *sums), sums)


def _each_pair(
    ring: Ring,
    visit: Callable[[_Chunk, _Chunk], tuple[Arrays, Arrays]],
    rows: list[_Chunk],
    keys: list[_Chunk],
) -> tuple[list[_Chunk], list[_Chunk]]:
    """Both lists turn under a loop that works on their heads, so it needs no traced index."""

    def next_keys(_: Any, state: Any) -> Any:
        row, (first, *rest) = state
        ours, theirs = visit(row, first)
        return row._replace(sums=ours), [*rest, first._replace(sums=theirs)]

    def next_rows(_: Any, state: Any) -> Any:
        (first, *rest), keys = state
        first, keys = ring.repeat(len(keys), next_keys, (first, keys))
        return [*rest, first], keys

    return ring.repeat(len(rows), next_rows, (rows, keys))


def _cut(ring: Ring, arrays: Arrays) -> Shard:
    count = len(chunks_of(0, ring.size, ring.order))
    parts = {
        name: split(x, count, -1 if name == "k_ids" else -2)
        for name, x in arrays.items()
        if x is not None
    }
    return [{name: pieces[n] for name, pieces in parts.items()} for n in range(count)]


def _join(ring: Ring, shard: Shard, name: str) -> Array:
    parts = [arrays[name] for arrays in shard]
    return parts[0] if len(parts) == 1 else ring.framework.xp.concat(parts, axis=-2)


def _plus(sums: Arrays, terms: Arrays) -> Arrays:
    """It may overwrite the arrays of ``sums``."""
    return {name: iadd(total, terms[name]) for name, total in sums.items()}

"""The ring's two passes: forward it merges softmaxes, and backward it adds up gradients."""

import operator
from collections.abc import Collection
from functools import reduce

from xattn._core import forward as core_forward
from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Gradients, Result
from xattn._core.ops import Span, whole
from xattn._core.passes import backward_pass, by_array
from xattn._core.softmax import Partial, combine, from_result, no_keys
from xattn._ring.order import chunks_of
from xattn._ring.ring import Ring, Shard, Sums, add_to, circulate


def forward(ring: Ring, call: Call) -> Result:
    """This rank's queries over every rank's keys, in the working precision."""
    execution, ops = ring.framework.execution, ring.ops(call)

    def nothing_yet(q: Array) -> Arrays:
        return no_keys(q.shape[:-1], call.v.shape[-1], ops)._asdict()

    def meet(pair: Call, _: Arrays, sums: Sums) -> Sums:
        part = from_result(execution.attend(pair, ring.pair_request), ops)
        return combine(Partial(**sums[0]), part, ops)._asdict(), {}

    with execution.exact(call.q):
        sums, _ = circulate(ring, call, meet, {}, nothing_yet)
        total = Partial(*(_join(ring, sums, name) for name in Partial._fields))
        queries = _without_keys(ring, call)
        return core_forward.finish(queries, whole(queries), total, ops)


def log_sum_exp(ring: Ring, call: Call, result: Result) -> Array:
    with ring.framework.execution.exact(call.q):
        return core_forward.log_sum_exp(_without_keys(ring, call), result, ring.ops(call))


def backward(ring: Ring, wanted: Collection[str], call: Call, given: Arrays) -> Gradients:
    """The gradients of this rank's q, k and v, and its queries' share of the other arrays'.

    ``given`` holds the `backward_inputs`. Each gradient has the dtype of its array.
    """
    framework, ops, arrays = ring.framework, ring.ops(call), call.arrays()
    by_pairs = [name for name in wanted if name != "sinks"]
    kv_wanted = [name for name in by_pairs if name in ("k", "v")]
    staying = [name for name in by_pairs if name not in kv_wanted]

    def zeros(q: Array) -> Arrays:
        return ops.zeros({name: (q if name == "q" else arrays[name]).shape for name in staying})

    def meet(pair: Call, rows: Arrays, sums: Sums) -> Sums:
        pass_, own = backward_pass(by_pairs), {name: rows[name] for name in given}
        grads = by_array(framework.execution.pull_back(pass_, pair, own, ring.pair_request))
        q_sums, k_sums = sums
        return add_to(q_sums, grads), add_to(k_sums, grads)

    with framework.execution.exact(call.q):
        grads: Gradients = {}
        # The sinks meet the rows once, apart from all keys.
        by_sinks = [name for name in wanted if name in ("sinks", "alibi") and "sinks" in arrays]
        if by_sinks:
            queries = _without_keys(ring, call)
            grads = by_array(backward_pass(by_sinks).run(queries, given, ops))
        if by_pairs:
            q_sums, k_sums = circulate(ring, call, meet, given, zeros, kv_wanted)
        for name in by_pairs:
            if name in ("q", "k", "v"):
                grads[name] = _join(ring, q_sums if name == "q" else k_sums, name)
            else:  # every chunk reads all of it
                terms = [sums[name] for sums in (grads, *q_sums) if name in sums]
                grads[name] = reduce(operator.add, terms)
        return {name: framework.cast(grads[name], arrays[name].dtype) for name in wanted}


def _without_keys(ring: Ring, call: Call) -> Call:
    """This rank's queries, each at its position in the whole sequence, for sinks and alibi."""
    ops, spec, rows = ring.ops(call), call.spec, call.q.shape[-2]
    chunks = chunks_of(ring.rank(), ring.size, ring.order)
    size = rows // len(chunks)
    zeros = ops.xp.zeros_like(ops.indices(Span(0, size)))
    offsets = ops.xp.concat([zeros + (chunk - place) * size for place, chunk in enumerate(chunks)])
    return Call(
        spec._replace(offset=ring.size * spec.offset, length=ring.size * call.k.shape[-2]),
        q=call.q,
        k=call.k[..., :0, :],
        v=call.v[..., :0, :],
        alibi=call.alibi,
        sinks=call.sinks,
        offsets=ops.xp.reshape(offsets, (*[1] * (call.q.ndim - 2), rows, 1)),
    )


def _join(ring: Ring, shard: Shard, name: str) -> Array:
    parts = [arrays[name] for arrays in shard]
    return parts[0] if len(parts) == 1 else ring.framework.xp.concat(parts, axis=-2)

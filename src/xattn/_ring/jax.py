"""The ring along one axis of a ``jax.shard_map``."""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from xattn._api.checks.limits import check_shards
from xattn._api.layout import arrange
from xattn._core.array import Index
from xattn._core.call import ARRAYS, DIFFERENTIABLE, Call, Result
from xattn._core.ops import State
from xattn._core.passes import backward_inputs
from xattn._frameworks.jax.loops import vary_alike
from xattn._ring import schedule
from xattn._ring.request import (
    REPLICATED,
    CheckedRank,
    Facts,
    Settings,
    check_agreement,
    replicated,
    with_checksums,
)
from xattn._ring.ring import Ring, Shard
from xattn._text import describe

_RECORD = 2048  # bytes that hold a rank's facts: one size, however much the ranks disagree


@dataclass(frozen=True)
class JaxRing(Ring):
    axis_name: Hashable

    def rank(self) -> Array:
        return lax.axis_index(self.axis_name)

    def send(self, shard: Shard, shift: int) -> Callable[[], Shard]:
        # Nothing in this step reads what arrives, which leaves the compiler free to overlap.
        pairs = [(rank, (rank + shift) % self.size) for rank in range(self.size)]
        arrived = lax.ppermute(shard, self.axis_name, pairs)
        return lambda: arrived

    def repeat(self, count: int, body: Callable[[Index, State], State], state: State) -> State:
        if count == 1:
            return body(0, state)
        return lax.scan(lambda x, n: (body(n, x), None), state, lax.iota(jnp.int32, count))[0]

    def when(self, flag: Array | bool, body: Callable[[State], State], state: State) -> State:
        if isinstance(flag, bool):
            return super().when(flag, body, state)
        return lax.cond(flag, body, lambda x: x, state)


def _first_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, with an error in place of its derivative."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError("ring_attention has no second derivative")

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(ring: JaxRing, call: Call) -> Result:
    return schedule.forward(ring, call)


# What is saved must be arrays, so the names of the wanted gradients are the keys of an empty tree.
_Saved: TypeAlias = tuple[Call, Result, dict[str, None]]


def _forward(ring: JaxRing, marked: Call) -> tuple[Result, _Saved]:
    call = custom_vjp_primal_tree_values(marked)
    result = _first_order(partial(schedule.forward, ring))(call)
    wanted = [name for name in DIFFERENTIABLE if (x := getattr(marked, name)) and x.perturbed]
    return result, (call, result, dict.fromkeys(wanted))


def _backward(ring: JaxRing, saved: _Saved, cotangents: Result) -> tuple[Call]:
    call, result, wanted = saved
    d_out, _, d_log_sum = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_out = jnp.zeros_like(result.out) if d_out is None else d_out
    backward = _first_order(partial(schedule.backward, ring, list(wanted)))
    grads = backward(call, backward_inputs(result, d_out, d_log_sum))
    return (Call(call.spec, **(dict.fromkeys(ARRAYS) | grads)),)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _may_disagree(call: Call, axis_name: Hashable) -> bool:
    """One process traces one program for all its devices, so there only values can differ."""

    def varies(x: Array) -> bool:
        return axis_name in jax.typeof(x).manual_axis_type.varying

    tracked = varies(lax.axis_index(axis_name))  # not so with check_vma=False
    shared = replicated(call).values()
    return jax.process_count() > 1 or any(varies(x) or not tracked for x in shared)


def _checksum(x: Array | None) -> Array:
    if x is None:
        return jnp.uint32(0)
    words = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint32).ravel()
    return jnp.sum(words * (2 * lax.iota(jnp.uint32, words.size) + 1), dtype=jnp.uint32)


def _once_agreed(call: Call, facts: str, axis_name: Hashable) -> Call:
    """``call``, whose shards cannot leave until the ranks have compared their facts."""
    checksums = jnp.stack([_checksum(getattr(call, name)) for name in REPLICATED.values()])
    text = np.frombuffer(facts.encode().ljust(_RECORD), np.uint32)
    table = lax.all_gather(jnp.concat([checksums, text]), axis_name)

    def read(record: np.ndarray) -> Facts:
        found = json.loads(record[len(REPLICATED) :].tobytes())
        checksums = zip(REPLICATED, record.tolist(), strict=False)
        return with_checksums(found, {n: value for n, value in checksums if found[n] != "None"})

    def explain(table: Array) -> np.bool_:
        check_agreement([read(record) for record in np.asarray(table)])
        return np.True_

    def ask_the_host() -> Array:
        flag = jax.ShapeDtypeStruct((), jnp.bool)
        return same | jax.pure_callback(explain, flag, table, vmap_method="sequential")

    same = jnp.all(table == table[:1])
    agreed = lax.cond(same, lambda: same, ask_the_host)
    leaving = {"k": call.k, "v": call.v, "k_ids": call.k_ids}
    return call._replace(**jax.tree.map(lambda x: jnp.where(agreed, x, 0), leaving))


def _run(settings: Settings, ring: JaxRing, facts: str | None, given: Call) -> Any:
    call = arrange(given, settings.sizes, ring.framework)
    if facts is not None:
        call = _once_agreed(call, facts, ring.axis_name)
    # Outside the custom rule, so that JAX sums the gradient of what the devices share.
    call, _ = vary_alike((call, ring.rank()))
    return settings.present(ring, call, _differentiable(ring, call))


def _axis_size(axis_name: Hashable) -> int:
    expected = (
        "ring_attention on JAX runs inside jax.shard_map, and axis_name must be the one axis of "
        f"its mesh that shards the length; got {describe(axis_name)}"
    )
    if axis_name is None or isinstance(axis_name, (tuple, list)):
        raise TypeError(expected)
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ValueError(f"{expected}, which is not bound here") from None


def attend(
    check: Callable[[], CheckedRank], group: object, axis_name: Hashable, check_ranks: bool
) -> Any:
    if group is not None:
        raise TypeError("group is for PyTorch tensors: with JAX arrays, pass axis_name")
    size = _axis_size(axis_name)
    settings, given, facts = check()
    check_shards(settings.sizes, given.spec.right, size)
    ring = JaxRing(settings.request, size, settings.order, axis_name)
    must_compare = check_ranks and size > 1 and _may_disagree(given, axis_name)
    run = ring.framework.execution.jit(_run, static=3)
    return run(settings, ring, json.dumps(facts) if must_compare else None, given)

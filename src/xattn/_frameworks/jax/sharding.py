"""Runs a call on arrays that are sharded by batch or heads, each device on its own shard.

Items and heads are independent, and whatever tells them apart, such as a dropout stream, is an
array of the call. So a shard is a call like any other. q's sharding decides that of the rest, and
an axis of length or depth that is sharded is gathered.

Only the compiler knows how Auto mesh axes are used, so `on_auto_shards` answers its partitioner.
`on_explicit_shards` makes Explicit axes Auto for the length of a call, and types its results.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from xattn._core.call import Array, Shape

Axes = Sequence[tuple[str, ...]]  # for each of (*batch, Hkv, G), the mesh axes that divide it


def _spec(x: Any, heads: Axes, rows: Any = None) -> PartitionSpec:
    pairs = zip(heads, x.shape, strict=False)
    return PartitionSpec(*(names if names and n != 1 else None for names, n in pairs), rows, None)


def _broadcast_along(x: Any, heads: Axes) -> tuple[str, ...]:
    """The mesh axes whose devices share ``x``, and so each hold one term of its gradient."""
    return tuple(a for names, n in zip(heads, x.shape, strict=False) if n == 1 for a in names)


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def on_explicit_shards(run: Callable[..., Any], call: Any, *rest: Any, wanted: Any = None) -> Any:
    """``run(call, *rest)``: a `Result`, or the gradients of the ``wanted`` arrays."""
    arguments = call, *rest
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(arguments)]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return run(*arguments)
    *heads, rows, _ = map(_names, jax.typeof(call.q).sharding.spec)
    specs = jax.tree.map(lambda x: _spec(x, heads), arguments)

    def place(x: Array, spec: PartitionSpec) -> Array:
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))

    if wanted is None:
        out_specs: Any = _spec(call.q, heads, rows or None)
    else:
        out_specs = {name: jax.typeof(getattr(call, name)).sharding.spec for name in wanted}
    # Not shard_map, which gathers an Explicit axis that vmap maps over.
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_specs)
        return whole(*jax.tree.map(place, arguments, specs))


def on_auto_shards(
    run: Callable[..., list[Array]], devices: Sequence[Any], operands: Sequence[Any], results: Any
) -> Callable[..., list[Array]]:
    """``run`` as one operation that XLA can partition. ``operands`` and ``results`` are its types.

    q is the first operand. A result that is broadcast along an axis is summed over that axis.
    """
    wide = jax.config.jax_enable_x64

    def partition(_: Mesh, given: Any, __: Any) -> Any:
        mesh, heads = _layout(given[0], devices)

        def on_shard(*shards: Array) -> list[Array]:
            # The compiler calls this from any thread, and perhaps inside the user's mesh.
            with jax.enable_x64(wide), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                found = zip(run(*shards), results, strict=True)
                return [jax.lax.psum(x, _broadcast_along(whole, heads)) for x, whole in found]

        def shardings(arrays: Any) -> list[NamedSharding]:
            return [NamedSharding(mesh, _spec(x, heads)) for x in arrays]

        return mesh, on_shard, shardings(results), tuple(shardings(operands))

    def like_q(mesh: Mesh, given: Any, found: Any) -> Any:
        return partition(mesh, given, found)[2]

    whole = custom_partitioning(lambda *arrays: run(*arrays))
    rule, gathered = _sharding_rule([x.shape for x in operands], [x.shape for x in results])
    whole.def_partition(
        partition,
        infer_sharding_from_operands=like_q,
        decode_shardings=False,
        sharding_rule=rule,
        need_replication_factors=gathered,
    )
    return whole


def _sharding_rule(operands: list[Shape], results: list[Shape]) -> tuple[str, tuple[str, ...]]:
    """An einsum-like rule in which arrays share their batch and head axes, and the other axes."""
    terms, gathered = [], []
    for number, shape in enumerate((*operands, *results)):
        own = [n == 1 or axis >= len(shape) - 2 for axis, n in enumerate(shape)]
        names = [
            f"own{number}_{axis}" if alone else f"axis{axis}" for axis, alone in enumerate(own)
        ]
        gathered += [name for name, alone in zip(names, own, strict=True) if alone]
        terms.append(" ".join(names))
    count = len(operands)
    return f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}", tuple(gathered)


def _layout(q: Any, devices: Sequence[Any]) -> tuple[Mesh, Axes]:
    """A mesh that can express q's sharding, and that sharding.

    Its axes have prime sizes, since one of the user's may be split between ``Hkv`` and ``G``.
    """
    factors = _prime_factors(len(devices))
    names = tuple(f"part{n}" for n in range(len(factors)))
    for sizes in _orders(factors):
        mesh = Mesh(np.reshape(devices, sizes), names)
        heads = _dividing_axes(q, mesh)
        if NamedSharding(mesh, _spec(q, heads)).is_equivalent_to(q.sharding, q.ndim):
            break
    return mesh, heads  # if none is equivalent, XLA moves the data to match the last


def _dividing_axes(q: Any, mesh: Mesh) -> Axes:
    """Read q's sharding from where its shard starts, one step along each mesh axis."""
    sharding, shape = q.sharding, q.shape
    # The partitioner allows shards of unequal size, which an index map does not.
    starts = sharding.devices_indices_map((mesh.size,) * len(shape))
    steps = {
        name: [part.start or 0 for part in starts[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True)
    }
    heads: list[tuple[str, ...]] = []
    for axis, n in enumerate(shape[:-2]):
        names = sorted((a for a in steps if steps[a][axis]), key=lambda a: -steps[a][axis])
        while n % prod(mesh.shape[a] for a in names):
            names.pop()
        steps = {a: step for a, step in steps.items() if a not in names}
        heads.append(tuple(names))
    return heads


def _orders(factors: list[int]) -> list[list[int]]:
    orders = []
    for first in sorted(set(factors)):
        at = factors.index(first)
        orders += [[first, *rest] for rest in _orders(factors[:at] + factors[at + 1 :])]
    return orders or [[]]


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]

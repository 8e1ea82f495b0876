"""Runs a call on arrays that are sharded by batch or heads, each device on its own shard.

Items and heads are independent, and whatever tells them apart, such as a dropout stream, is an
array of the call. So a shard is a call like any other. q's sharding decides that of the rest, and
an axis of length or depth that is sharded is gathered.

Only the compiler knows how Auto mesh axes are used, so `on_auto_shards` answers its partitioner.
`on_explicit_shards` makes Explicit axes Auto for the length of a call, and types its results.
"""

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from xattn._core.array import Arrays, Shape
from xattn._core.call import FIELDS, Call
from xattn._core.fields import ROWS
from xattn._core.passes import differentiated, field_of

MeshAxes: TypeAlias = tuple[str, ...]
HeadAxes: TypeAlias = Sequence[MeshAxes]  # for each of (*batch, Hkv, G), those that divide it


def _spec(x: ShapedArray, heads: HeadAxes, rows: MeshAxes = ()) -> PartitionSpec:
    """Shard ``x`` as q is, but for the axes along which it is broadcast."""
    leading = [names if n != 1 else () for names, n in zip(heads, x.shape, strict=False)]
    return PartitionSpec(*(names or None for names in (*leading, rows, ())))


def as_shared(types: Call) -> Call:
    """The types by which a call is sharded. A pool's pages stand where ``G`` does, but every head
    of a group needs them all, as if that axis were broadcast."""
    pools = {name: x for name, x in types.arrays().items() if name in types.pools()}
    shapes = {name: (*x.shape[:-3], 1, *x.shape[-2:]) for name, x in pools.items()}
    shared = {name: ShapedArray(shapes[name], x.dtype) for name, x in pools.items()}
    return types.with_arrays(shared)


def _shardings(arrays: Sequence[ShapedArray], mesh: Mesh, heads: HeadAxes) -> list[NamedSharding]:
    return [NamedSharding(mesh, _spec(x, heads)) for x in arrays]


def _broadcast_along(x: ShapedArray, heads: HeadAxes) -> MeshAxes:
    """The mesh axes whose devices share ``x``, and so each hold one term of its gradient."""
    return tuple(a for names, n in zip(heads, x.shape, strict=False) if n == 1 for a in names)


def _mesh_axes(entry: MeshAxes | str | None) -> MeshAxes:
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def on_explicit_shards(
    run: Callable[[Call, Arrays], Arrays], call: Call, given: Arrays, outputs: Collection[str]
) -> Arrays:
    """``run(call, given)``, which gives these ``outputs`` of a pass."""
    arguments = call, given
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(arguments)]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return run(*arguments)
    *heads, rows, _ = map(_mesh_axes, jax.typeof(call.q).sharding.spec)
    specs = jax.tree.map(lambda x: _spec(x, heads), (as_shared(call), given))

    def place(x: Array, spec: PartitionSpec) -> Array:
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))

    def output_spec(name: str) -> PartitionSpec:
        if differentiated(name) in FIELDS:  # a gradient is sharded like its array
            return jax.typeof(getattr(call, differentiated(name))).sharding.spec
        return _spec(call.q, heads, rows if field_of(name).axes[0] == ROWS else ())

    out_specs = {name: output_spec(name) for name in outputs}
    # Not shard_map, which gathers an Explicit axis that vmap maps over.
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_specs)
        return whole(*jax.tree.map(place, arguments, specs))


def on_auto_shards(
    run: Callable[..., list[Array]],
    devices: Sequence[jax.Device],
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
) -> Callable[..., list[Array]]:
    """``run`` as one operation that XLA can partition. ``operands`` and ``results`` are its types.

    q is the first operand. A result that is broadcast along an axis is summed over that axis.
    """
    x64 = jax.config.jax_enable_x64

    def partition(_: Mesh, given: Sequence[ShapeDtypeStruct], __: object) -> tuple[Any, ...]:
        mesh, heads = _layout(given[0], devices)

        def on_shard(*shards: Array) -> list[Array]:
            # The compiler calls this from any thread, and perhaps inside the user's mesh.
            with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                found = zip(run(*shards), results, strict=True)
                return [jax.lax.psum(x, _broadcast_along(whole, heads)) for x, whole in found]

        operand_shardings = tuple(_shardings(operands, mesh, heads))
        return mesh, on_shard, _shardings(results, mesh, heads), operand_shardings

    def like_q(_: Mesh, given: Sequence[ShapeDtypeStruct], __: object) -> list[NamedSharding]:
        return _shardings(results, *_layout(given[0], devices))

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
    """An einsum-like rule, and the axes in it that are gathered.

    Arrays share their batch and head axes, and own the rest: "axis0 axis1 own0_2 own0_3, ...".
    """
    terms, gathered = [], []
    for number, shape in enumerate((*operands, *results)):
        names = [f"own{number}_{axis}" for axis in range(len(shape))]
        shared = {axis: f"axis{axis}" for axis, n in enumerate(shape[:-2]) if n != 1}
        gathered += [name for axis, name in enumerate(names) if axis not in shared]
        terms.append(" ".join(shared.get(axis, name) for axis, name in enumerate(names)))
    count = len(operands)
    return f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}", tuple(gathered)


def _layout(q: ShapeDtypeStruct, devices: Sequence[jax.Device]) -> tuple[Mesh, HeadAxes]:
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


def _dividing_axes(q: ShapeDtypeStruct, mesh: Mesh) -> HeadAxes:
    """Read q's sharding from where its shard starts, one step along each mesh axis."""
    sharding, shape = q.sharding, q.shape
    # The partitioner allows shards of unequal size, which an index map does not.
    starts = sharding.devices_indices_map((mesh.size,) * len(shape))
    steps = {
        name: [part.start or 0 for part in starts[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True)
    }
    heads: list[MeshAxes] = []
    for axis, n in enumerate(shape[:-2]):
        names = sorted((a for a in steps if steps[a][axis]), key=lambda a: -steps[a][axis])
        while n % prod(mesh.shape[a] for a in names):
            names.pop()
        steps = {a: step for a, step in steps.items() if a not in names}
        heads.append(tuple(names))
    return heads


def _orders(factors: list[int]) -> list[list[int]]:
    """The distinct permutations. `itertools` would give ten factors of 2 in 10! ways."""
    orders = []
    for first in sorted(set(factors)):
        at = factors.index(first)
        orders += [[first, *rest] for rest in _orders(factors[:at] + factors[at + 1 :])]
    return orders or [[]]


def _prime_factors(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]

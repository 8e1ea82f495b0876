"""Compiled kernels as calls through XLA's foreign function interface, on XLA's buffers."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xattn._compile.ir import Ref
from xattn._compile.llvm.jit import Compiled
from xattn._compile.llvm.launch import JobWriter, Launch
from xattn._core.array import Array
from xattn._core.call import Geometry
from xattn._frameworks.cores import usable_cores
from xattn._kernels.host import Native
from xattn._kernels.memory import dense_strides, layout_of, memory_order, pool_order

_GRAIN = 5 * 10**6
_registered: dict[str, Compiled] = {}  # XLA keeps each address for good, so the code must stay


def _register(kernel: Compiled) -> str:
    """The name holds the code's hash, so a program in JAX's own cache never finds other code."""
    name = f"xattn_{kernel.key[:32]}"
    if name not in _registered:  # two signatures can give one code, and XLA takes a name once
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(kernel.xla_handler))
        jax.ffi.register_ffi_target(name, capsule, platform="cpu")
        _registered[name] = kernel
    return name


def _order_as_held(ref: Ref, rank: int, layout: str) -> list[int]:
    """Each array goes in the order in which the user holds it, so XLA has nothing to move."""
    return pool_order(rank) if ref.paged else memory_order(rank, layout_of(ref.axes, layout))


class JaxNative(Native):
    def dtype_name(self, x: Array) -> str:
        return x.dtype.name

    def for_each_item(self, function: Callable[..., Any], x: Array, y: Array) -> list[Array]:
        if y.shape[-1] == 0:
            return [jnp.zeros(x.shape, jnp.int32)] * 3
        return list(
            jnp.vectorize(partial(function, xp=jnp), signature="(n),(m)->(n),(n),(n)")(x, y)
        )

    def run(self, launch: Launch) -> list[Array]:
        outputs = [x and jax.ShapeDtypeStruct(x.shape, x.dtype) for x in launch.outputs]
        buffers: list[tuple[Any, list[int]]] = []  # what is present, with its order in memory
        geometries: list[Geometry | None] = []
        for ref, x in zip(launch.kernel.program.refs, [*launch.inputs, *outputs], strict=True):
            if x is None:
                geometries.append(None)
                continue
            order = _order_as_held(ref, x.ndim, launch.spec.layout)
            buffers.append((x, order))
            geometries.append((x.shape, dense_strides(x.shape, order)))
        writer = JobWriter(launch, tuple(geometries), _GRAIN, strides_in_bytes=False)
        job = writer.job(launch.spec.length, (), usable_cores())

        count = sum(x is not None for x in launch.inputs)
        given, wanted = buffers[:count], buffers[count:]
        operands = [jnp.transpose(x, order) for x, order in given]
        types = [x.update(shape=tuple(x.shape[axis] for axis in order)) for x, order in wanted]
        aliases = {}
        if launch.adds:  # the outputs take over arrays of zeros, and so have their numbers
            operands += [jnp.zeros(x.shape, x.dtype) for x in types]
            aliases = {count + n: n for n in range(len(types))}
        call = jax.ffi.ffi_call(_register(launch.kernel), types, input_output_aliases=aliases)
        numbers = range(1, len(buffers) + 1)  # of the buffers, in place of their addresses
        found = call(*operands, job=np.array(job.words(numbers, launch.spec), np.int64))
        return [x.transpose(np.argsort(order)) for x, (_, order) in zip(found, wanted, strict=True)]

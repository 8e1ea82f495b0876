"""Compiled kernels as calls through XLA's foreign function interface, on XLA's buffers."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xattn._compile.llvm.launch import Launch, Memory, make_job
from xattn._core.call import Array
from xattn._frameworks.cores import usable_cores
from xattn._frameworks.native import Native, dense_strides, memory_order

_GRAIN = 5 * 10**6
# Only these are reordered views of what the user holds.
_IN_USERS_LAYOUT = ("q", "k", "v", "out")


@cache
def _register(key: str, handler: int) -> str:
    """The name holds the code's hash, so a program in JAX's own cache never finds other code."""
    name = f"xattn_{key[:32]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(handler)), platform="cpu")
    return name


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
        given: dict[str, Any] = {name: x for name, x in launch.inputs.items() if x is not None}
        types = {name: jax.ShapeDtypeStruct(*output) for name, output in launch.outputs.items()}
        rank = given["q"].ndim
        orders = {
            name: memory_order(
                rank, launch.spec.layout if name.removeprefix("d_") in _IN_USERS_LAYOUT else "bhsd"
            )
            for name in (*given, *types)
        }
        # The kernel adds to its outputs by taking over arrays of zeros.
        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in types.items() if launch.adds}
        numbers = {name: n for n, name in enumerate([*given, *zeros, *types], start=1)}

        def locate(name: str) -> Memory | None:
            x = (given | types).get(name)
            if x is None:
                return None
            return Memory(
                numbers[name], x.dtype.itemsize, x.shape, dense_strides(x.shape, orders[name])
            )

        job = make_job(
            launch, [locate(name) for name in (*launch.inputs, *types)], usable_cores, _GRAIN
        )
        call = jax.ffi.ffi_call(
            _register(launch.kernel.key, launch.kernel.xla_handler),
            list(types.values()),
            input_layouts=[orders[name] for name in (*given, *zeros)],
            output_layouts=[orders[name] for name in types],
            input_output_aliases={len(given) + n: n for n in range(len(zeros))},
        )
        return list(call(*given.values(), *zeros.values(), job=np.array(job.words, np.int64)))

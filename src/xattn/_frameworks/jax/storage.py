"""The buffers of a `KVCache` on JAX: a scatter, into a donated buffer where that is safe."""

import threading
from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import GetAttrKey, register_pytree_with_keys

from xattn._core.array import DType, Index, Shape
from xattn._frameworks.storage import Container, Storage

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def _write(buffer: Array, new: Array, starts: Array, counts: Array) -> Array:
    *axes, capacity, _ = buffer.shape
    if 0 in buffer.shape:
        return buffer
    shape = new.shape[:-1]
    *leading, rows = (lax.broadcasted_iota(jnp.int32, shape, n) for n in range(len(axes) + 1))
    starts, counts = (lax.broadcast_in_dim(x, shape, range(jnp.ndim(x))) for x in (starts, counts))
    # Every leading axis is indexed, since XLA transposes the whole buffer to scatter past one.
    is_kept = (rows < counts) & (rows >= counts - capacity)
    slots = jnp.where(is_kept, (starts + rows) % capacity, capacity + rows)
    return buffer.at[*leading, slots].set(new, mode="drop", unique_indices=True)


def _gather(buffer: Array, slots: Array) -> Array:
    *batch, count = slots.shape
    index = slots.reshape(*batch, *[1] * (buffer.ndim - 2 - len(batch)), count, 1)
    return jnp.take_along_axis(buffer, index, axis=-2, mode="promise_in_bounds")


@partial(jax.jit, static_argnums=2)
def _read(buffer: Array, starts: Array, count: int) -> Array:
    starts = jnp.asarray(starts, jnp.int32)[..., None]
    rows = lax.broadcasted_iota(jnp.int32, (*starts.shape[:-1], count), starts.ndim - 1)
    return _gather(buffer, (starts + rows) % buffer.shape[-2])


_WRITE = {False: jax.jit(_write), True: jax.jit(_write, donate_argnums=0)}


class JaxStorage(Storage):
    def __init__(self) -> None:
        self._registered: set[type] = set()
        self._lock = threading.Lock()

    def register(self, container: type[Container]) -> None:
        def flatten(x: Container) -> tuple[list[tuple[GetAttrKey, Array]], Hashable]:
            arrays, static = x._flatten()
            return [(GetAttrKey(name), a) for name, a in arrays.items()], static

        with self._lock:
            if container not in self._registered:
                register_pytree_with_keys(container, flatten, container._unflatten)
                self._registered.add(container)

    def held_as(self, dtype: DType) -> DType:
        # On a CPU, XLA converts a whole bfloat16 array to float32 to read or write any part of it.
        widen = dtype == jnp.bfloat16 and jax.default_backend() == "cpu"
        return jnp.float32 if widen else dtype

    def zeros(self, shape: Shape, dtype: DType, like: Array) -> Array:
        placed = not self.is_traced(like) and like.committed
        if placed and (len(shape) == like.ndim or len(like.devices()) == 1):
            return jnp.zeros(shape, dtype, device=like.sharding)
        return jnp.zeros(shape, dtype)

    def is_traced(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def may_reuse(self, *arrays: Array) -> bool:
        # A transformation may keep even an untraced buffer, as a constant or for a backward pass.
        return get_opaque_trace_state() == _UNTRACED

    def write(self, buffer: Array, new: Array, starts: Index, counts: Index, reuse: bool) -> Array:
        return _WRITE[reuse](buffer, new, starts, counts)

    def read(self, buffer: Array, starts: Index, count: int) -> Array:
        return _read(buffer, starts, count)

    def gather(self, buffer: Array, slots: Array) -> Array:
        return _gather(buffer, slots)

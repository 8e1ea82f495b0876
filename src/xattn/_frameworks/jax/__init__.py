"""JAX's arrays."""

from math import prod
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from xattn._core.array import DType
from xattn._frameworks.base import Framework
from xattn._frameworks.jax.execution import JaxExecution
from xattn._frameworks.jax.native import JaxNative
from xattn._frameworks.jax.storage import JaxStorage

_FLOATS = tuple(jnp.dtype(name) for name in ("float32", "bfloat16", "float16", "float64"))


class JaxFramework(Framework):
    name = "jax"
    compiles_per_spec = True
    storage = JaxStorage()
    native = JaxNative()

    def owns(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def device(self, x: jax.Array) -> list[str] | None:
        """None for an array that is traced, or that JAX is free to move."""
        if isinstance(x, jax.core.Tracer) or not x.committed:
            return None
        return sorted(str(device) for device in x.devices())

    def same_device(self, first: jax.Array, others: list[jax.Array]) -> bool:
        devices = [d for x in (first, *others) if (d := self.device(x)) is not None]
        return all(d == devices[0] for d in devices)

    def shards(self, x: jax.Array, axis: int) -> int:
        sharding = jax.typeof(x).sharding
        return prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))

    def platform(self, x: jax.Array) -> str | None:
        """With an accelerator in the machine, only the compiler knows where a program will run."""
        return "cpu" if jax.default_backend() == "cpu" else None

    def likely_platform(self, x: jax.Array) -> str:
        is_traced = isinstance(x, jax.core.Tracer)
        return jax.default_backend() if is_traced else next(iter(x.devices())).platform

    def is_float(self, dtype: DType) -> bool:
        return dtype in _FLOATS

    def kind(self, x: jax.Array) -> str:
        return "other" if jnp.issubdtype(x.dtype, jax.dtypes.extended) else super().kind(x)

    def widest_integer(self) -> DType:
        return jax.dtypes.canonicalize_dtype(jnp.int64)

    def accept(self, name: str, value: Any) -> jax.Array:
        traced = isinstance(value, (list, tuple)) and any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)
        )
        traced = traced or jax.export.is_symbolic_dim(value)
        return jnp.asarray(value) if traced else super().accept(name, value)

    def to_device(self, x: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.asarray(x)

    def int32(self, value: int, like: jax.Array) -> jax.Array:
        return np.int32(value)

    def comparable(self, ids: list[jax.Array]) -> list[jax.Array]:
        """JAX cuts 64-bit integers down to 32 bits, so number the distinct ids instead."""
        if not all(isinstance(x, np.ndarray) and x.dtype.itemsize == 8 for x in ids):
            return ids
        distinct = np.unique(np.concatenate([x.ravel() for x in ids]))
        return [np.searchsorted(distinct, x).astype(np.int32) for x in ids]

    def _is_readable(self, x: jax.Array) -> bool:
        return not isinstance(x, jax.core.Tracer) and all(d.platform == "cpu" for d in x.devices())

    def to_host(self, x: jax.Array) -> np.ndarray | None:
        return np.asarray(x) if x.is_fully_addressable else None

    def fetch(self, x: jax.Array) -> np.ndarray | None:
        return None if isinstance(x, jax.core.Tracer) else self.to_host(x)

    def fresh_seed(self, like: jax.Array) -> NoReturn:
        raise ValueError(
            "dropout on JAX needs a seed, since JAX has no global generator: pass seed=0, "
            "or seed=jax.random.bits(key)"
        )


JAX = JaxFramework(jnp, JaxExecution)

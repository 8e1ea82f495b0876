"""JAX: staged loops under an inner ``jit``, and cuDNN where it keeps the contract."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xattn._backends.base import Backend
from xattn._backends.jax import fused
from xattn._backends.jax.derivatives import attend_tiled
from xattn._backends.jax.loops import DenseOps, StagedOps, vary_alike
from xattn._backends.jax.storage import JaxStorage
from xattn._call import Array, Call, Spec
from xattn._core.backward import Gradients, backward
from xattn._core.forward import forward
from xattn._core.ops import Ops
from xattn._tiling import ACCELERATOR, Budget, Tiles, choose_tiles, forced

jax.tree_util.register_static(Spec)

# XLA runs a batch of small products at a third of the rate of one large one, so tiles are one
# head wherever the length allows.
_CPU = Budget(queries=512, keys=512, scores=2**17, fewest_queries=256, grain=1)
_FLOATS = tuple(jnp.dtype(name) for name in ("float32", "bfloat16", "float16", "float64"))


@cache
def _jit(function: Callable[..., Any], static: int, tiles: Budget | None) -> Callable[..., Any]:
    """``tiles`` keeps programs that were traced with forced tiles apart from the others."""
    return jax.jit(partial(function), static_argnums=tuple(range(static)))


def _by_platform(run: Callable[[bool, Call], Any], call: Call) -> Any:
    """``run(on_cpu, call)``. A tracer has no device, so the choice is left to the compiler."""
    if jax.default_backend() == "cpu":
        return run(True, call)
    return jax.lax.platform_dependent(call, cpu=partial(run, True), default=partial(run, False))


def _tiles(call: Call, on_cpu: bool) -> Tiles:
    return choose_tiles(call, _CPU if on_cpu else ACCELERATOR, uniform=True)


def _attend(implementation: str, need_lse: bool, call: Call) -> tuple[Array, ...]:
    call = vary_alike(call)
    if implementation == "dense":
        return forward(call, DenseOps(call.q))
    obstacle = None if implementation == "tiled" else fused.obstacle(call, need_lse)
    if implementation == "fused":
        if obstacle is not None:
            raise ValueError(f'implementation="fused" is ruled out: {obstacle}. Use "auto"')
        return fused.attend(call), None

    def run(on_cpu: bool, call: Call) -> tuple[Array, ...]:
        if implementation == "auto" and obstacle is None and not on_cpu:
            return fused.attend(call), None
        out, lse = attend_tiled(_tiles(call, on_cpu), call)
        return (out, lse) if need_lse else (out.astype(call.q.dtype), None)

    return _by_platform(run, call)


def _pull_back(dense: bool, wanted: tuple[str, ...], call: Call, *rows: Array) -> Gradients:
    call, (out, lse, d_out, d_lse) = vary_alike((call, rows))

    def run(on_cpu: bool, call: Call) -> Gradients:
        ops = DenseOps(call.q) if dense else StagedOps(call, _tiles(call, on_cpu))
        return backward(call, out, lse, d_out, d_lse, wanted, ops)

    return _by_platform(run, call)


class JaxBackend(Backend):
    compiles_per_spec = True
    storage = JaxStorage()

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def device(self, x: Array) -> Any:
        """None for an array that is traced, or that JAX is free to move."""
        if isinstance(x, jax.core.Tracer) or not x.committed:
            return None
        return sorted(str(device) for device in x.devices())

    def same_device(self, first: Array, others: list[Array]) -> bool:
        devices = [d for x in (first, *others) if (d := self.device(x)) is not None]
        return all(d == devices[0] for d in devices)

    def is_float(self, dtype: Any) -> bool:
        return dtype in _FLOATS

    def kind(self, x: Array) -> str:
        return "other" if jnp.issubdtype(x.dtype, jax.dtypes.extended) else super().kind(x)

    def widest_integer(self) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.int64)

    def accept(self, name: str, value: Any) -> Array:
        traced = isinstance(value, (list, tuple)) and any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)
        )
        return jnp.asarray(value) if traced else super().accept(name, value)

    def beside(self, x: Array, like: Array) -> Array:
        return jnp.asarray(x)

    def int32(self, value: int, like: Array) -> Array:
        return np.int32(value)

    def comparable(self, ids: list[Array]) -> list[Array]:
        """JAX cuts 64-bit integers down to 32 bits, so number the distinct ids instead."""
        if not all(isinstance(x, np.ndarray) and x.dtype.itemsize == 8 for x in ids):
            return ids
        distinct = np.unique(np.concatenate([x.ravel() for x in ids]))
        return [np.searchsorted(distinct, x).astype(np.int32) for x in ids]

    def on_cpu(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer) and all(d.platform == "cpu" for d in x.devices())

    def to_host(self, x: Array) -> np.ndarray | None:
        return np.asarray(x) if x.is_fully_addressable else None

    def fresh_seed(self, like: Array) -> Any:
        raise ValueError(
            "dropout on JAX needs a seed, since JAX has no global generator: pass seed=0, "
            "or seed=jax.random.bits(key)"
        )

    def staged(self, function: Callable[..., Any], static: int) -> Callable[..., Any]:
        return _jit(function, static, forced())

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        # The core broadcasts by rank, whatever the user asks of their own code.
        strict = jax.config.jax_numpy_rank_promotion != "allow"
        return jax.numpy_rank_promotion("allow") if strict else nullcontext()

    def dense_ops(self, like: Array) -> Ops:
        return DenseOps(like)

    def attend(self, call: Call, implementation: str, need_lse: bool) -> tuple[Array, ...]:
        with self.exact(call.q):
            return self.staged(_attend, 2)(implementation, need_lse, call)

    def pull_back(
        self,
        call: Call,
        implementation: str,
        results: tuple[Array, ...],
        d_out: Array,
        d_lse: Array,
        wanted: Collection[str],
    ) -> Gradients:
        dense = implementation == "dense"
        with self.exact(call.q):
            return self.staged(_pull_back, 2)(dense, tuple(wanted), call, *results, d_out, d_lse)


BACKEND = JaxBackend(jnp)

"""The interface of a backend. As it stands, it serves any array-API namespace with Python loops."""

import secrets
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj, to_device

from xattn._backends.eager import EagerOps
from xattn._backends.storage import Storage
from xattn._call import Array, Call
from xattn._core.backward import Gradients, backward
from xattn._core.forward import forward, weights
from xattn._core.ops import Ops
from xattn._options import describe, type_name
from xattn._shapes import Sizes
from xattn._tiling import ACCELERATOR, Budget, choose_tiles

_CPU = Budget(queries=256, keys=1024, scores=2**18, fewest_queries=64, grain=128)
_NUMPY_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float"}


class Backend:
    compiles_per_spec = False  # if so, lengths and offsets travel as arrays even when they are ints
    storage = Storage()

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    # Arrays

    def owns(self, x: Any) -> bool:
        return is_array_api_obj(x) and array_namespace(x) is self.xp

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Apply the conversions that the framework's own operations would."""
        return arrays

    def device(self, x: Array) -> Any:
        return device(x)

    def same_device(self, first: Array, others: list[Array]) -> bool:
        return all(self.device(x) == self.device(first) for x in others)

    def is_float(self, dtype: Any) -> bool:
        return self.xp.isdtype(dtype, "real floating")

    def kind(self, x: Array) -> str:
        """ "bool", "int", "float" or "other", for an array of this backend or of NumPy."""
        if isinstance(x, np.ndarray):
            return (
                "float" if x.dtype.name == "bfloat16" else _NUMPY_KINDS.get(x.dtype.kind, "other")
            )
        if self.is_float(x.dtype):
            return "float"
        if x.dtype == self.xp.bool:
            return "bool"
        return "int" if self.xp.isdtype(x.dtype, "integral") else "other"

    def work_dtype(self, x: Array) -> Any:
        return x.dtype if x.dtype == self.xp.float64 else self.xp.float32

    def widest_integer(self) -> Any:
        return self.xp.int64

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    # Options that arrive as lists, NumPy arrays or arrays on another device

    def accept(self, name: str, value: Any) -> Array:
        """An array of this backend as it is, and lists, numbers and NumPy arrays as NumPy's."""
        if self.owns(value):
            return value
        if is_array_api_obj(value) and not isinstance(value, (np.ndarray, np.generic)):
            raise TypeError(
                f"{name} must be of the same framework as q, a NumPy array or a list; "
                f"got {type_name(value)}"
            )
        try:
            return np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a regular array; got {describe(value)}") from error

    def beside(self, x: Array, like: Array) -> Array:
        """What `accept` gave, on the device of ``like``."""
        if isinstance(x, np.ndarray):
            return self.xp.asarray(x, device=self.device(like))
        return to_device(x, self.device(like))

    def int32(self, value: int, like: Array) -> Array:
        return self.xp.asarray(value, dtype=self.xp.int32, device=self.device(like))

    def comparable(self, ids: list[Array]) -> list[Array]:
        """Ids that stay distinct when they are converted."""
        return ids

    def clamp(self, x: Array, low: int, high: int) -> Array:
        xp = self.xp
        return xp.clip(xp.astype(x, self.widest_integer()), low, high)

    def peek(self, x: Array) -> np.ndarray | None:
        """The values, if they can be read without waiting for a device or losing a derivative."""
        if isinstance(x, np.ndarray):
            return x
        return self.to_host(x) if self.on_cpu(x) else None

    def on_cpu(self, x: Array) -> bool:
        cpu_device_type = 1
        return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == cpu_device_type

    def to_host(self, x: Array) -> np.ndarray | None:
        """The values, if it has any."""
        return np.from_dlpack(x) if self.on_cpu(x) else np.from_dlpack(x, device="cpu")

    def fresh_seed(self, like: Array) -> Any:
        return secrets.randbits(63)

    # Running a call

    def staged(self, function: Callable[..., Any], static: int) -> Callable[..., Any]:
        """``function`` compiled, if the framework needs that. ``static`` arguments come first."""
        return function

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        """A context in which arithmetic keeps its dtype, and infinities raise no warning."""
        return np.errstate(all="ignore")

    def dense_ops(self, like: Array) -> Ops:
        return Ops(self.xp, self.work_dtype(like), self.device(like))

    def tiled_ops(self, call: Call) -> Ops:
        q, on_cpu = call.q, self.on_cpu(call.q)
        tiles = choose_tiles(call, _CPU if on_cpu else ACCELERATOR)
        return EagerOps(self.xp, self.work_dtype(q), self.device(q), tiles, self.to_host, on_cpu)

    def _ops(self, call: Call, implementation: str) -> Ops:
        if implementation == "fused":
            raise ValueError(
                f'implementation="fused" is not available for {type_name(call.q)}: its framework '
                'has no fused kernel. Use "auto" or "tiled"'
            )
        return self.dense_ops(call.q) if implementation == "dense" else self.tiled_ops(call)

    def shortcut(self, given: Call, sizes: Sizes, implementation: str) -> Array:
        """``out``, if a fused kernel can take the arrays as the user gave them; else None."""
        return None

    def attend(self, call: Call, implementation: str, need_lse: bool) -> tuple[Array, ...]:
        """``(out, lse)``, both differentiable. ``lse`` may be None unless it is needed.

        ``out`` has q's dtype or the working one, whichever was computed.
        """
        with self.exact(call.q):
            return forward(call, self._ops(call, implementation))

    def pull_back(
        self,
        call: Call,
        implementation: str,
        results: tuple[Array, ...],
        d_out: Array,
        d_lse: Array,
        wanted: Collection[str],
    ) -> Gradients:
        """The backward pass by itself, from ``results = (out, lse)``."""
        with self.exact(call.q):
            out, lse = results
            return backward(call, out, lse, d_out, d_lse, wanted, self._ops(call, implementation))

    def weights(self, call: Call) -> Array:
        with self.exact(call.q):
            return weights(call, self.dense_ops(call.q))

    def project(self, x: Array, w: Array) -> Array:
        """``x @ w`` in the dtype of ``x``, summed in at least float32."""
        ops = self.dense_ops(x)
        with self.exact(x):
            return self.cast(ops.matmul(self.cast(x, ops.dtype), self.cast(w, ops.dtype)), x.dtype)

"""`Framework`: how to read and convert one library's arrays. As it stands, it serves any."""

import secrets
from collections.abc import Hashable, Iterable
from math import prod
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj, to_device

from xattn._core.call import Array, Call, Shape
from xattn._frameworks.execution import Execution
from xattn._frameworks.storage import Storage
from xattn._kernels.host import Native
from xattn._text import describe, type_name

_NUMPY_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float"}
_DLPACK_CPU = 1

# An array's shape and strides, and then its dtype, device and need of a gradient
Memory: TypeAlias = tuple[Shape, Shape, *tuple[Hashable, ...]]


class Framework:
    name = "array-api"
    # A new Python number means a new compilation, so numbers travel as arrays where they can.
    compiles_per_spec = False
    storage = Storage()  # the buffers of a cache
    native: Native | None = None  # memory and threads for compiled kernels

    def __init__(self, xp: Any, execution: type[Execution] = Execution) -> None:
        self.xp = xp
        self.execution = execution(self)  # loops and gradients

    def owns(self, x: Any) -> bool:
        return is_array_api_obj(x) and array_namespace(x) is self.xp

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Apply the conversions that the framework's own operations would."""
        return arrays

    def describe(self, arrays: Iterable[Array]) -> tuple[Hashable, ...] | None:
        """Each array's dtype and device, as a key under which answers about them are kept.

        None if no answer should be kept: an array is unusual, or a compiler is watching.
        """
        return None

    def describe_memory(self, arrays: Iterable[Array]) -> tuple[Memory, ...] | None:
        """How each array lies in memory, after `check_memory`.

        None unless they are plain memory, which no tracer or transform follows.
        """
        return None

    def is_recorded(self, call: Call) -> bool:
        """Whether the framework must see the call, to differentiate it later."""
        return False

    def check_memory(self, arrays: Iterable[Array]) -> None:
        """Raise if an array claims more memory than it has."""

    # Devices

    def device(self, x: Array) -> Any:
        return device(x)

    def same_device(self, first: Array, others: list[Array]) -> bool:
        return all(self.device(x) == self.device(first) for x in others)

    def shards(self, x: Array, axis: int) -> int:
        """Among how many devices the type of ``x`` divides this axis."""
        return 1

    def platform(self, x: Array) -> str | None:
        """The kind of device that a call on ``x`` runs on; None if that is not yet known."""
        on_cpu = hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == _DLPACK_CPU
        return "cpu" if on_cpu else "an accelerator"

    def likely_platform(self, x: Array) -> str | None:
        """A guess, where `platform` is None."""
        return None

    def to_host(self, x: Any) -> np.ndarray | None:
        """The values, if it has any."""
        return np.from_dlpack(x) if self.platform(x) == "cpu" else np.from_dlpack(x, device="cpu")

    def fetch(self, x: Array) -> np.ndarray | None:
        """The values, however long they take to compute. None under a compiler or a transform."""
        return None if self.execution.is_transforming() else self.to_host(x)

    def peek(self, x: Array) -> np.ndarray | None:
        """The values, if they can be read without waiting for a device or losing a derivative."""
        if isinstance(x, np.ndarray):
            return x
        return self.to_host(x) if self._is_readable(x) else None

    def common_integer(self, x: Any, shape: Shape) -> int | None:
        """The number that fills ``x``, if that is a plain row of integers of this shape.

        It is several times as fast as `peek`, and None says nothing.
        """
        return None

    def _is_readable(self, x: Array) -> bool:
        return self.platform(x) == "cpu"

    # Dtypes and shapes

    def is_float(self, dtype: Any) -> bool:
        return self.xp.isdtype(dtype, "real floating")

    def kind(self, x: Array) -> str:
        """ "bool", "int", "float" or "other", for an array of this framework or of NumPy."""
        if isinstance(x, np.ndarray):
            return _NUMPY_KINDS.get(x.dtype.kind) or (
                "float" if x.dtype.name == "bfloat16" else "other"
            )
        if self.is_float(x.dtype):
            return "float"
        if x.dtype == self.xp.bool:
            return "bool"
        return "int" if self.xp.isdtype(x.dtype, "integral") else "other"

    def work_dtype(self, x: Array) -> Any:
        return x.dtype if x.dtype == self.xp.float64 else self.xp.float32

    def work_name(self, x: Array) -> str:
        return "float64" if x.dtype == self.xp.float64 else "float32"

    def widest_integer(self) -> Any:
        return self.xp.int64

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return self.xp.reshape(x, shape)

    def join(self, arrays: list[Array], dtype: Any) -> Array:
        """The numbers of all the arrays, end to end."""
        flat = [self.reshape(x, (prod(x.shape),)) for x in arrays]
        return self.xp.concat([self.cast(x, dtype) for x in flat])

    def without_repeats(self, x: Array) -> Array:
        """``x``, where an axis before the last that is only broadcast may be cut to size 1."""
        return x

    def clamp(self, x: Array, low: int, high: int) -> Array:
        return self.xp.clip(self.xp.astype(x, self.widest_integer()), low, high)

    # Options that arrive as numbers, lists, NumPy arrays or arrays on another device

    def accept(self, name: str, value: Any) -> Array:
        """An array of this framework as it is, and lists, numbers and NumPy arrays as NumPy's."""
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

    def keep_on_device(self, x: np.ndarray, like: Array) -> Array:
        """One of xattn's own small tables, such that passing it to a call copies nothing."""
        return x

    def to_device(self, x: Array, like: Array) -> Array:
        """What `accept` gave, as an array on the device of ``like``."""
        if isinstance(x, np.ndarray):
            return self.xp.asarray(x, device=self.device(like))
        return to_device(x, self.device(like))

    def int32(self, value: int, like: Array) -> Array:
        return self.xp.asarray(value, dtype=self.xp.int32, device=self.device(like))

    def comparable(self, ids: list[Array]) -> list[Array]:
        """Ids that stay distinct when they are converted."""
        return ids

    def fresh_seed(self, like: Array) -> Any:
        return secrets.randbits(63)

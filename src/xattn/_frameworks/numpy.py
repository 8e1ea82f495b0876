"""NumPy, with bfloat16 from ``ml_dtypes``."""

import importlib
from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from xattn._compile.llvm.launch import Output
from xattn._core.call import Array, Geometry, Shape
from xattn._frameworks.base import Framework, Memory
from xattn._frameworks.cores import blas_threads
from xattn._frameworks.native import EagerNative
from xattn._kernels.memory import memory_order

_FLOAT32, _FLOAT64 = np.dtype("float32"), np.dtype("float64")


@cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


def _in_native_form(x: np.ndarray) -> np.ndarray:
    """Kernels read neither the other byte order nor long doubles."""
    if x.dtype.char == "g":
        return x.astype(_FLOAT64)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


class NumpyNative(EagerNative):
    strides_in_bytes = True
    address = attrgetter("ctypes.data")

    def dtype_name(self, x: Array) -> str:
        return _name(x.dtype)

    def geometry(self, x: Any) -> Geometry:
        return x.shape, x.strides

    def allocator(self, output: Output, zeroed: bool) -> Callable[[], Array]:
        shape, name, layout = output
        dtype = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
        new: Callable[..., Any] = partial(np.zeros if zeroed else np.empty, dtype=np.dtype(dtype))
        if layout == "bhsd":
            return partial(new, shape)
        order = memory_order(len(shape), layout)
        return lambda: new([shape[axis] for axis in order]).transpose(np.argsort(order))

    def thread_limit(self) -> int:
        return blas_threads()


class NumpyFramework(Framework):
    name = "numpy"
    native = NumpyNative()

    def owns(self, x: Any) -> bool:
        return isinstance(x, np.ndarray)

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        for name, x in arrays.items():
            if isinstance(x, np.ma.MaskedArray):
                raise TypeError(f"{name} is a masked array; pass its data, and hide keys by mask=")
            if type(x) is not np.ndarray or not x.dtype.isnative:
                arrays = arrays | {name: np.asarray(x, x.dtype.newbyteorder("="))}
        return arrays

    def describe(self, arrays: Iterable[Array]) -> tuple[Hashable, ...] | None:
        dtypes = []
        for x in arrays:
            if type(x) is not np.ndarray:
                return None
            dtypes.append(x.dtype)
        return tuple(dtypes)

    def describe_memory(self, arrays: Iterable[Array]) -> tuple[Memory, ...] | None:
        facts: list[Memory] = []
        for x in arrays:
            if type(x) is not np.ndarray:
                return None
            facts.append((x.shape, x.strides, x.dtype))
        return tuple(facts)

    def device(self, x: Array) -> Any:
        return None

    def same_device(self, first: Array, others: list[Array]) -> bool:
        return True

    def platform(self, x: Array) -> str:
        return "cpu"

    def to_host(self, x: Array) -> np.ndarray:
        return np.asarray(x)

    def common_integer(self, x: Any, shape: Shape) -> int | None:
        is_row = type(x) is np.ndarray and len(shape) == 1 and x.shape == shape
        numbers = set(x.tolist()) if is_row and x.dtype.kind == "i" else set()
        return numbers.pop() if len(numbers) == 1 else None

    def is_float(self, dtype: Any) -> bool:
        return dtype.char in "fde" or dtype.name == "bfloat16"

    def work_dtype(self, x: Array) -> Any:
        return _FLOAT64 if x.dtype.char == "d" else _FLOAT32

    def cast(self, x: Any, dtype: Any) -> Array:
        if x.dtype == dtype:
            return x
        with self.execution.exact(x):  # float16 underflows on ordinary input
            return x.astype(dtype)

    def reshape(self, x: Any, shape: Shape) -> Array:
        return x.reshape(shape)

    def clamp(self, x: Any, low: int, high: int) -> Array:
        return np.minimum(np.maximum(x.astype(np.int64), low), high)  # `clip` takes microseconds

    def to_device(self, x: Array, like: Array) -> Array:
        return _in_native_form(np.asarray(x))


NUMPY = NumpyFramework(np)

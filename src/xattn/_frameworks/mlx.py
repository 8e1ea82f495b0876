"""MLX's arrays. They are lazy, and their namespace lacks a few things of the array API."""

from typing import Any

import mlx.core as mx
import numpy as np

from xattn._core.call import Array
from xattn._frameworks.lazy import LazyFramework


class _Namespace:
    """``mlx.core``, with the standard's names. All devices share one memory, so none is named."""

    bool = mx.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    def full(self, shape: Any, value: Any, *, dtype: Any, device: None = None) -> Array:
        return mx.full(shape, mx.array(value, dtype))

    def arange(self, start: int, stop: int, *, dtype: Any, device: None = None) -> Array:
        return mx.arange(start, stop, dtype=dtype)

    def asarray(self, x: Any, *, dtype: Any = None, device: None = None) -> Array:
        return mx.asarray(x, dtype)


class MlxFramework(LazyFramework):
    def owns(self, x: Any) -> bool:
        return isinstance(x, mx.array)

    def device(self, x: Array) -> None:
        return None

    def to_device(self, x: Array, like: Array) -> Array:
        # MLX would round NumPy's float64 to float32.
        is_wide = isinstance(x, np.ndarray) and x.dtype == np.float64 and like.dtype == mx.float64
        return mx.array(x, mx.float64) if is_wide else x if self.owns(x) else mx.array(x)


MLX = MlxFramework(_Namespace())

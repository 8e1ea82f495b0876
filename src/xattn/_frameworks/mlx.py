"""MLX's arrays. They are lazy, and their namespace lacks a few things of the array API."""

from typing import Any

import mlx.core as mx
import numpy as np

from xattn._core.array import Shape
from xattn._frameworks.lazy import LazyFramework


class _Namespace:
    """``mlx.core``, with the standard's names. All devices share one memory, so none is named."""

    bool = mx.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    def full(self, shape: Shape, value: float, *, dtype: mx.Dtype, device: None = None) -> mx.array:
        return mx.full(shape, mx.array(value, dtype))

    def arange(self, start: int, stop: int, *, dtype: mx.Dtype, device: None = None) -> mx.array:
        return mx.arange(start, stop, dtype=dtype)

    def asarray(self, x: Any, *, dtype: mx.Dtype | None = None, device: None = None) -> mx.array:
        return mx.asarray(x, dtype)


class MlxFramework(LazyFramework):
    def owns(self, x: object) -> bool:
        return isinstance(x, mx.array)

    def device(self, x: mx.array) -> None:
        return None

    def to_device(self, x: mx.array, like: mx.array) -> mx.array:
        if self.owns(x):
            return x
        # MLX would round NumPy's float64 to float32.
        is_wide = x.dtype == np.float64 and like.dtype == mx.float64
        return mx.array(x, mx.float64) if is_wide else mx.array(x)


MLX = MlxFramework(_Namespace())

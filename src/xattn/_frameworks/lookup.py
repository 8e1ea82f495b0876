"""Which framework an array belongs to."""

import sys
from functools import cache
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj, is_lazy_array

from xattn._frameworks.base import Framework
from xattn._frameworks.lazy import LazyFramework
from xattn._frameworks.numpy import NUMPY


@cache
def _generic(xp: Any) -> Framework:
    """The standard lets arrays be lazy or immutable, and only a trial tells the second."""
    trial = xp.zeros((1,))
    try:
        trial[...] = 1
    except (TypeError, ValueError, NotImplementedError):
        return LazyFramework(xp)
    return LazyFramework(xp) if is_lazy_array(trial) else Framework(xp)


def framework_of(x: Any) -> Framework | None:
    """None for what is not an array."""
    if isinstance(x, np.ndarray):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        import xattn._frameworks.torch as adapter  # faster than `from`, and every call comes here

        return adapter.TORCH
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        from xattn._frameworks.jax import JAX

        return JAX
    mlx = sys.modules.get("mlx.core")
    if mlx is not None and isinstance(x, mlx.array):
        from xattn._frameworks.mlx import MLX

        return MLX
    if is_array_api_obj(x) and not isinstance(x, np.generic):
        return _generic(array_namespace(x))
    return None

"""Which backend serves some arrays, and whether they belong together."""

import sys
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from xattn._backends.base import Backend
from xattn._backends.numpy import BACKEND as NUMPY
from xattn._call import Array
from xattn._options import type_name


def backend_of(x: Any) -> Backend | None:
    """None for what is not an array."""
    if isinstance(x, np.ndarray):
        return NUMPY
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(x, torch.Tensor):
        from xattn._backends.torch import BACKEND as TORCH

        return TORCH
    if jax is not None and isinstance(x, jax.Array):
        from xattn._backends.jax import BACKEND as JAX

        return JAX
    if is_array_api_obj(x) and not isinstance(x, np.generic):
        return Backend(array_namespace(x))
    return None


def check_arrays(arrays: dict[str, Array]) -> tuple[Backend, dict[str, Array]]:
    """The backend of floating arrays that share a framework, a device and a dtype."""
    backend = backend_of(next(iter(arrays.values())))
    if backend is None or not all(map(backend.owns, arrays.values())):
        problem = "arrays of one framework (NumPy, PyTorch, JAX or another of the array API)"
        raise TypeError(_which_is_which(arrays, problem, [type_name(x) for x in arrays.values()]))
    arrays = backend.unify(arrays)
    first, *others = arrays.values()
    dtypes = [x.dtype for x in arrays.values()]
    if not backend.is_float(first.dtype) or dtypes.count(first.dtype) != len(dtypes):
        problem = "of one dtype: float64, float32, float16 or bfloat16"
        raise TypeError(_which_is_which(arrays, problem, dtypes))
    if not backend.same_device(first, others):
        devices = [f"on {backend.device(x)}" for x in arrays.values()]
        raise ValueError(_which_is_which(arrays, "on one device", devices))
    return backend, arrays


def _which_is_which(arrays: dict[str, Array], problem: str, facts: list[Any]) -> str:
    *most, last = arrays
    names = f"{', '.join(most)} and {last}" if most else last
    found = ", ".join(f"{name} is {fact}" for name, fact in zip(arrays, facts, strict=True))
    return f"{names} must be {problem}; {found}"

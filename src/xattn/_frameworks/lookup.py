"""Which framework an array belongs to."""

import sys
from functools import cache
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from xattn._frameworks.base import Framework
from xattn._frameworks.numpy import NUMPY

_generic = cache(Framework)


def framework_of(x: Any) -> Framework | None:
    """None for what is not an array."""
    if isinstance(x, np.ndarray):
        return NUMPY
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(x, torch.Tensor):
        from xattn._frameworks.torch import TORCH

        return TORCH
    if jax is not None and isinstance(x, jax.Array):
        from xattn._frameworks.jax import JAX

        return JAX
    if is_array_api_obj(x) and not isinstance(x, np.generic):
        return _generic(array_namespace(x))
    return None

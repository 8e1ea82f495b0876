"""The scale, which is a number or a 0-d array."""

from typing import Any

import numpy as np

from xattn._api.checks.options import check_scale
from xattn._core.array import Array
from xattn._frameworks.base import Framework


def split_scale(value: Any, framework: Framework, q: Array) -> tuple[float, Array | None]:
    """``Spec.scale``, and the array that multiplies it if that may be traced or learnt."""
    depth: Any = q.shape[-1] if q.ndim else 0  # the shapes are checked later
    work = framework.work_name(q)
    if type(depth) is not int and value is None and framework.owns(depth):
        value = framework.cast(depth, framework.work_dtype(q)) ** -0.5  # torch.jit.trace
    is_array = value is not None and (isinstance(value, np.ndarray) or framework.owns(value))
    if not is_array or value.ndim != 0:
        return check_scale(value, depth, work), None
    known = framework.peek(value)
    if known is not None:
        number = check_scale(known.item(), depth, work)
        if not framework.compiles_per_spec:
            return number, None
    return 1.0, value

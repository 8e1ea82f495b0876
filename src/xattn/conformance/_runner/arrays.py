"""Making a function's inputs from float64 NumPy arrays: rounding, layouts and views."""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import ArrayLike

from xattn._backends.loading import Native
from xattn.conformance._runner import tags


def round_to(x: ArrayLike, dtype: str) -> np.ndarray:
    """The nearest numbers that `dtype` holds, in float64."""
    if dtype != "bfloat16":
        return np.asarray(x).astype(dtype).astype(np.float64)
    fraction, exponent = np.frexp(np.asarray(x, dtype=np.float64))
    return np.asarray(np.ldexp(np.rint(fraction * 256) / 256, exponent))


def without_missing_axes(x: np.ndarray, layout: str) -> np.ndarray:
    """`x`, which is `(B, H, ...)`, without the batch and head axes that `layout` lacks."""
    return {"bsd": x[:, 0], "sd": x[0, 0]}.get(layout, x)


def as_view(
    make: Callable[[np.ndarray], Native], x: np.ndarray, view: str | None, index: int
) -> Native:
    """`make(x)`, as that kind of view of another array. `index` counts q, k, v and d_out."""
    if view == tags.ZERO_STRIDES:
        # Only d_out is broadcast along a head's own axis too.
        candidates = range(x.ndim if index == 3 else x.ndim - 1)
        axes = [axis for axis in candidates if (x == x.take([0], axis)).all()]
        least = make(x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))])
        return array_namespace(least).broadcast_to(least, x.shape)
    # Where they are mixed, the strides of one array will not do for the next.
    if view not in tags.VIEWS or (view == tags.MIXED and index % 2 == 0):
        return make(x)
    if view == tags.SLICED:
        # Multiples of 8 keep the rows aligned, as fast kernels demand.
        rows, columns = index + 1, 8 * (index + 1)
        padding = [(0, 0)] * (x.ndim - 2) + [(0, rows), (columns, 0)]
        return make(np.pad(x, padding, constant_values=7))[..., :-rows, columns:]
    other = -1 if view == tags.COLUMN_MAJOR else max(x.ndim - 3, 0)
    return make(x.swapaxes(other, -2)).swapaxes(other, -2)

"""Keeps NaN and inf in hidden places out of the results.

Zero times NaN is NaN, so a weight of zero does not hide a bad value from a product. An edge tile
therefore zeroes such values, and adds NaN to their keys' scores instead. The mask then overwrites
those scores in the rows that cannot see the key, and the rows that can see it become NaN.
"""

from xattn._core.array import Array
from xattn._core.ops import Ops


def zero_nonfinite(x: Array, ops: Ops) -> Array:
    return ops.xp.where(ops.xp.isfinite(x), x, 0.0)


def nan_flags(x: Array, ops: Ops) -> Array:
    """A column that is NaN for each row of ``x`` that is not all finite, and 0 for the others."""
    xp = ops.xp
    return xp.where(xp.all(xp.isfinite(x), axis=-1, keepdims=True), ops.full((), 0.0), xp.nan)


def guard_values(v: Array, hidden: Array | None, ops: Ops) -> tuple[Array, Array | None]:
    """``v`` made finite, and the flags to add to the scores. A full tile needs neither."""
    if hidden is None:
        return v, None
    finite = zero_nonfinite(v, ops)
    if ops.differentiable:
        # This also keeps one row's NaN out of the gradient of a value that no query sees.
        shared_by = (-3, -2) if hidden.ndim > 2 else -2
        unseen = ops.xp.all(hidden, axis=shared_by, keepdims=True)
        finite = ops.xp.where(ops.transpose(unseen), 0.0, finite)
    return finite, ops.transpose(nan_flags(v, ops))

"""Functions of attention's results: `merge` and `row_entropy`."""

from collections.abc import Iterable
from typing import Any, cast

from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import LAYOUTS, check_name
from xattn._api.layout import swap_heads_and_length
from xattn._api.types import ArrayT, Layout
from xattn._core import softmax
from xattn._text import describe


def merge(
    parts: Iterable[tuple[ArrayT, ArrayT]], *, layout: Layout = "bhsd"
) -> tuple[ArrayT, ArrayT]:
    """Join ``(out, lse)`` results for disjoint sets of keys into the result for all of them.

    >>> import numpy as np, xattn
    >>> q, k, v = np.random.default_rng(0).normal(size=(3, 6, 4))
    >>> halves = [xattn.attention(q, k[s], v[s], return_lse=True) for s in np.s_[:3, 3:]]
    >>> out, lse = xattn.merge(halves)
    >>> np.allclose(out, xattn.attention(q, k, v))
    True

    Give ``sinks`` to one part only, or they count once for each.
    """
    check_name("layout", layout, LAYOUTS)
    expected = "merge takes a list of (out, lse) pairs, from attention(..., return_lse=True)"
    if not isinstance(parts, Iterable) or hasattr(parts, "shape"):
        raise TypeError(f"{expected}; got {describe(parts)}")
    pairs: list[Any] = list(parts)
    if not pairs:
        raise ValueError(f"{expected}; got an empty list")
    for n, part in enumerate(pairs):
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise TypeError(f"{expected}; part {n} is {describe(part)}")
    framework, outs = check_arrays({f"out {n}": out for n, (out, _) in enumerate(pairs)})
    xp, first = framework.xp, outs["out 0"]
    swapped = layout == "bshd" and first.ndim > 2

    ops, columns = framework.execution.dense_ops(first), []
    for n, (out, (_, lse)) in enumerate(zip(outs.values(), pairs, strict=True)):
        if not framework.owns(lse) or not framework.is_float(lse.dtype):
            raise TypeError(f"lse {n} must be floats of its out's framework; got {describe(lse)}")
        if out.ndim < 2 or out.shape != first.shape:
            raise ValueError(
                "every out must have one shape, with at least two axes; "
                f"out 0 has {tuple(first.shape)} and out {n} has {tuple(out.shape)}"
            )
        out = swap_heads_and_length(out, xp) if swapped else out
        if lse.shape != out.shape[:-1] or not framework.same_device(out, [lse]):
            raise ValueError(
                f"lse {n} must be on its out's device, with shape {tuple(out.shape[:-1])} for an "
                f'out of {tuple(first.shape)} in layout="{layout}"; got {describe(lse)}'
            )
        columns.append((framework.cast(out, ops.dtype), framework.cast(lse, ops.dtype)[..., None]))
    with framework.execution.exact(first):
        out, lse = softmax.merge(columns, ops)
    out = framework.cast(out, first.dtype)
    out = swap_heads_and_length(out, xp) if swapped else out
    return cast(ArrayT, out), cast(ArrayT, lse[..., 0])


def row_entropy(weights: ArrayT) -> ArrayT:
    """The entropy of each row of ``weights`` ``(..., L, S)``, in nats, with ``0 log 0 = 0``.

    >>> import numpy as np, xattn
    >>> xattn.row_entropy(np.array([[1.0, 0.0], [0.5, 0.5]])).round(3)
    array([0.   , 0.693])
    """
    framework, arrays = check_arrays({"weights": weights})
    xp, given = framework.xp, arrays["weights"]
    if given.ndim == 0:
        raise ValueError("weights must have shape (..., L, S); got a 0-d array")
    with framework.execution.exact(given):
        w = framework.cast(given, framework.work_dtype(given))
        entropy = 0.0 - xp.sum(w * xp.log(xp.where(w == 0, 1.0, w)), axis=-1)
    return cast(ArrayT, framework.cast(entropy, given.dtype))

"""Functions of attention's results: `merge` and `row_entropy`."""

from collections.abc import Iterable

from xattn._backends import check_arrays
from xattn._call import Array
from xattn._core import softmax
from xattn._options import LAYOUTS, Layout, check_name, describe
from xattn._shapes import swap_heads_and_length


def merge(parts: Iterable[tuple[Array, Array]], *, layout: Layout = "bhsd") -> tuple[Array, Array]:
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
    parts = list(parts)
    if not parts:
        raise ValueError(f"{expected}; got an empty list")
    for n, part in enumerate(parts):
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise TypeError(f"{expected}; part {n} is {describe(part)}")
    backend, outs = check_arrays({f"out {n}": out for n, (out, _) in enumerate(parts)})
    xp, first = backend.xp, outs["out 0"]
    swapped = layout == "bshd" and first.ndim > 2

    ops, columns = backend.dense_ops(first), []
    for n, (out, (_, lse)) in enumerate(zip(outs.values(), parts, strict=True)):
        if not backend.owns(lse) or not backend.is_float(lse.dtype):
            raise TypeError(f"lse {n} must be floats of its out's framework; got {describe(lse)}")
        if out.ndim < 2 or out.shape != first.shape:
            raise ValueError(
                "every out must have one shape, with at least two axes; "
                f"out 0 has {tuple(first.shape)} and out {n} has {tuple(out.shape)}"
            )
        out = swap_heads_and_length(out, xp) if swapped else out
        if lse.shape != out.shape[:-1] or not backend.same_device(out, [lse]):
            raise ValueError(
                f"lse {n} must be on its out's device, with shape {tuple(out.shape[:-1])} for an "
                f'out of {tuple(first.shape)} in layout="{layout}"; got {describe(lse)}'
            )
        columns.append((backend.cast(out, ops.dtype), backend.cast(lse, ops.dtype)[..., None]))
    with backend.exact(first):
        out, lse = softmax.merge(columns, ops)
    out = backend.cast(out, first.dtype)
    return swap_heads_and_length(out, xp) if swapped else out, lse[..., 0]


def row_entropy(weights: Array) -> Array:
    """The entropy of each row of ``weights`` ``(..., L, S)``, in nats, with ``0 log 0 = 0``.

    >>> import numpy as np, xattn
    >>> xattn.row_entropy(np.array([[1.0, 0.0], [0.5, 0.5]])).round(3)
    array([0.   , 0.693])
    """
    backend, arrays = check_arrays({"weights": weights})
    xp, weights = backend.xp, arrays["weights"]
    if weights.ndim == 0:
        raise ValueError("weights must have shape (..., L, S); got a 0-d array")
    with backend.exact(weights):
        w = backend.cast(weights, backend.work_dtype(weights))
        entropy = 0.0 - xp.sum(w * xp.log(xp.where(w == 0, 1.0, w)), axis=-1)
    return backend.cast(entropy, weights.dtype)

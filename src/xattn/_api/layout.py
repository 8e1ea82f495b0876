"""The way between a user's layout and the axes of a `Call`."""

from typing import Any

from xattn._api.checks.shapes import Sizes
from xattn._core.call import Array, Call
from xattn._frameworks.base import Framework


def swap_heads_and_length(x: Array, xp: Any) -> Array:
    n = x.ndim
    return xp.permute_dims(x, (*range(n - 3), n - 2, n - 3, n - 1))


def to_call(x: Array, sizes: Sizes, groups: int, framework: Framework) -> Array:
    """An array in the user's layout as ``(*batch, Hkv, groups, length, n)``, without a copy."""
    if sizes.layout == "bshd" and x.ndim > 2:
        x = swap_heads_and_length(x, framework.xp)
    *batch, rows, n = x.shape
    ones = (1,) * (len(sizes.batch) - len(batch[:-1]))
    return framework.reshape(x, (*ones, *batch[:-1], sizes.kv_heads, groups, rows, n))


def arrange(given: Call, sizes: Sizes, framework: Framework) -> Call:
    """Give q, k and v the axes that the other arrays of the call already have."""
    q = to_call(given.q, sizes, sizes.groups, framework)
    if sizes.broadcasts_q:
        q = framework.xp.broadcast_to(q, (*sizes.batch, *q.shape[-4:]))
    v = None if given.v is None else to_call(given.v, sizes, 1, framework)
    return Call(given.spec, q, to_call(given.k, sizes, 1, framework), v, *given[4:])


def from_call(x: Array, sizes: Sizes, framework: Framework, layout: str = "bhsd") -> Array:
    """``(*batch, Hkv, G, length, n)`` as a user sees it."""
    *batch, kv_heads, groups, length, n = x.shape
    if sizes.headless:
        return framework.reshape(x, (length, n))
    heads = kv_heads * groups
    x = framework.reshape(x, (*batch, heads, length, n))
    if layout == "bhsd":
        return x
    # By way of the joined heads, so that the user can join them without a copy.
    joined = framework.reshape(swap_heads_and_length(x, framework.xp), (*batch, length, heads * n))
    return framework.reshape(joined, (*batch, length, heads, n))


def present(out: Array, lse: Array, sizes: Sizes, framework: Framework) -> Any:
    """``out`` in the user's layout, or ``(out, lse)`` if there is an lse."""
    out = from_call(out, sizes, framework, sizes.layout)
    return out if lse is None else (out, from_call(lse, sizes, framework)[..., 0])

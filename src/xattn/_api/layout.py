"""The way between a user's layout and the axes of a `Call`."""

from typing import Any

from xattn._api.checks.shapes import Sizes
from xattn._core.call import Array, Call


def swap_heads_and_length(x: Array, xp: Any) -> Array:
    n = x.ndim
    return xp.permute_dims(x, (*range(n - 3), n - 2, n - 3, n - 1))


def to_call(x: Array, sizes: Sizes, groups: int, xp: Any) -> Array:
    """An array in the user's layout as ``(*batch, Hkv, groups, length, n)``, without a copy."""
    if sizes.headless:
        return x[None, None, ...]
    if x.ndim > 2 and sizes.layout == "bshd":
        x = swap_heads_and_length(x, xp)
    shape = x.shape
    if groups == 1 and len(shape) == len(sizes.batch) + 3:
        return x[..., None, :, :]  # half the cost of a reshape
    batch = tuple(shape[:-3])
    batch = (1,) * (len(sizes.batch) - len(batch)) + batch
    return xp.reshape(x, (*batch, sizes.kv_heads, groups, shape[-2], shape[-1]))


def arrange(given: Call, sizes: Sizes, xp: Any) -> Call:
    """Give q, k and v the axes that the other arrays of the call already have."""
    q = to_call(given.q, sizes, sizes.groups, xp)
    if tuple(q.shape[:-4]) != sizes.batch:
        q = xp.broadcast_to(q, (*sizes.batch, *q.shape[-4:]))
    v = None if given.v is None else to_call(given.v, sizes, 1, xp)
    return Call(given.spec, q, to_call(given.k, sizes, 1, xp), v, *given[4:])


def from_call(x: Array, sizes: Sizes, xp: Any, layout: str = "bhsd") -> Array:
    """``(*batch, Hkv, G, length, n)`` as a user sees it."""
    *batch, kv_heads, groups, length, n = x.shape
    if sizes.headless:
        return xp.reshape(x, (length, n))
    heads = kv_heads * groups
    x = xp.reshape(x, (*batch, heads, length, n))
    if layout == "bhsd":
        return x
    # By way of the joined heads, so that the user can join them without a copy.
    joined = xp.reshape(swap_heads_and_length(x, xp), (*batch, length, heads * n))
    return xp.reshape(joined, (*batch, length, heads, n))


def present(out: Array, lse: Array, sizes: Sizes, xp: Any) -> Any:
    """``out`` in the user's layout, or ``(out, lse)`` if there is an lse."""
    out = from_call(out, sizes, xp, sizes.layout)
    return out if lse is None else (out, from_call(lse, sizes, xp)[..., 0])

"""The way between a user's layout and the axes of a `Call`."""

from math import gcd
from typing import Any

from xattn._api.checks.shapes import Sizes
from xattn._core.call import Array, Call, Geometry, Shape
from xattn._frameworks.base import Framework


def swap_heads_and_length(x: Array, xp: Any) -> Array:
    n = x.ndim
    return xp.permute_dims(x, (*range(n - 3), n - 2, n - 3, n - 1))


def to_call(x: Array, sizes: Sizes, groups: int, framework: Framework) -> Array:
    """An array in the user's layout as ``(*batch, Hkv, groups, length, n)``, without a copy."""
    shape, heads = x.shape, (sizes.kv_heads, groups)
    batch = (*(1,) * (len(sizes.batch) - len(shape[:-3])), *shape[:-3])
    if sizes.layout == "bhsd" or len(shape) == 2:
        return framework.reshape(x, (*batch, *heads, shape[-2], shape[-1]))
    # The axes move last, so that XLA can cancel that against a kernel's moving them back.
    x, n = framework.reshape(x, (*batch, shape[-3], *heads, shape[-1])), len(batch)
    return framework.xp.permute_dims(x, (*range(n), n + 1, n + 2, n, n + 3))


def geometry_in_call(shape: Shape, strides: Shape, sizes: Sizes) -> Geometry:
    """The shape and strides that `to_call` would give k or v."""

    def moved(numbers: Shape, new_axis: int) -> Shape:
        *batch, heads, keys, n = numbers if len(numbers) > 2 else (new_axis, *numbers)
        if sizes.layout == "bshd" and len(numbers) > 2:
            heads, keys = keys, heads
        return *[new_axis] * (len(sizes.batch) - len(batch)), *batch, heads, new_axis, keys, n

    return moved(shape, 1), moved(strides, 0)


def repeat_key_heads(
    arrays: dict[str, Array], sizes: Sizes, framework: Framework
) -> tuple[dict[str, Array], Sizes]:
    """Where devices divide the query heads of one group, give each a copy of their key head."""
    axis = -3 if sizes.layout == "bhsd" else -2
    shards = framework.shards(arrays["q"], axis)
    copies = 1 if shards == 1 else gcd(sizes.groups, shards // gcd(shards, sizes.kv_heads))
    if copies == 1:
        return arrays, sizes

    def repeated(x: Array) -> Array:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = framework.reshape(x, (*before, sizes.kv_heads, 1, *after))
        x = framework.xp.broadcast_to(x, (*before, sizes.kv_heads, copies, *after))
        return framework.reshape(x, (*before, sizes.kv_heads * copies, *after))

    arrays = {name: x if name == "q" else repeated(x) for name, x in arrays.items()}
    return arrays, sizes._replace(kv_heads=sizes.kv_heads * copies, groups=sizes.groups // copies)


def arrange(given: Call, sizes: Sizes, framework: Framework) -> Call:
    """Give the arrays that are still in the user's layout the axes of a `Call`."""
    arrays = {
        name: framework.reshape(getattr(given, name), shape)
        for name, (shape, _) in sizes.growing
        if name not in ("k", "v")
    }
    arrays["q"] = q = to_call(given.q, sizes, sizes.groups, framework)
    if sizes.broadcasts_q:
        arrays["q"] = framework.xp.broadcast_to(q, (*sizes.batch, *q.shape[-4:]))
    if given.block_table is None:
        arrays["k"], arrays["v"] = (to_call(x, sizes, 1, framework) for x in (given.k, given.v))
    for name in given.pools():
        if (pool := getattr(given, name)) is not None:
            arrays[name] = framework.xp.permute_dims(pool, (2, 0, 1, 3))
    return given.with_arrays(arrays)


def from_call(x: Array, sizes: Sizes, framework: Framework, layout: str = "bhsd") -> Array:
    """``(*batch, Hkv, G, length, n)`` as a user sees it."""
    *batch, kv_heads, groups, length, n = x.shape
    if sizes.headless:
        return framework.reshape(x, (length, n))
    heads, first = kv_heads * groups, len(batch)
    if layout == "bhsd":
        return framework.reshape(x, (*batch, heads, length, n))
    x = framework.xp.permute_dims(x, (*range(first), first + 2, first, first + 1, first + 3))
    if kv_heads == 1 and groups != 1:  # JAX joins sharded axes only if the sharded one is first
        x = framework.reshape(x, (*batch, length, heads, n))
    # By way of the joined heads, so that the user can join them without a copy.
    joined = framework.reshape(x, (*batch, length, heads * n))
    return framework.reshape(joined, (*batch, length, heads, n))


def present(out: Array, lse: Array | None, sizes: Sizes, framework: Framework) -> Any:
    """``out`` in the user's layout, or ``(out, lse)`` if there is an lse."""
    out = from_call(out, sizes, framework, sizes.layout)
    return out if lse is None else (out, present_lse(lse, sizes, framework))


def present_lse(lse: Array, sizes: Sizes, framework: Framework) -> Array:
    return from_call(lse, sizes, framework)[..., 0]


def out_shape(sizes: Sizes, width: int) -> Shape:
    """The shape that `present` gives ``out``."""
    if sizes.headless:
        return sizes.queries, width
    heads = sizes.kv_heads * sizes.groups
    middle = (heads, sizes.queries) if sizes.layout == "bhsd" else (sizes.queries, heads)
    return *sizes.batch, *middle, width

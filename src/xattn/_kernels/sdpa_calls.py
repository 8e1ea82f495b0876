"""Calls SDPA on one tile, whose arrays have the axes of a `Call`."""

from math import prod
from typing import NamedTuple

import torch

# Not by way of torch.nn.functional, where a user may have put xattn's drop-in function.
from torch._C._nn import scaled_dot_product_attention

from xattn._core.call import Array, Shape

# Below this many rows a kernel is bound by reading the keys, so a group's heads read them together.
_FOLD_BELOW = 128


class Tile(NamedTuple):
    q: Array
    k: Array
    v: Array
    scale: float
    causal: bool  # row i sees keys 0 to i of the tile
    additive: Array = None  # bias, and -inf where hidden
    empty: Array = None  # a column: the rows that see no key of the tile


def _four_axes(x: Array, batch: Shape, fold: bool = False) -> Array:
    """``(items, heads, rows, n)``, with the groups joined to the heads or else to the rows."""
    *own, kv_heads, groups, rows, n = x.shape
    if tuple(own) != batch:
        x = x.expand(*batch, kv_heads, groups, rows, n)
    if fold:
        return x.reshape(prod(batch), kv_heads, groups * rows, n)
    return x.reshape(prod(batch), kv_heads * groups, rows, n)


def _has_plain_rows(x: Array) -> bool:
    """The kernels take rows of adjacent numbers that do not overlap, and check neither."""
    strides = x.stride()
    return strides[-1] == 1 and strides[-2] >= x.shape[-1]


def _as_matrices(x: Array) -> Array:
    return x if _has_plain_rows(x) else x.clone(memory_format=torch.contiguous_format)


def _operands(tile: Tile) -> tuple[list[Array], Array]:
    """q, k and v, and the additive mask."""
    q, mask, batch = tile.q, tile.additive, tuple(tile.q.shape[:-4])
    fold = q.shape[-3] > 1 and q.shape[-2] < _FOLD_BELOW and not tile.causal
    if mask is not None:
        mask = mask.reshape((1,) * (q.ndim - mask.ndim) + tuple(mask.shape))
        fold = fold and (q.shape[-2] == 1 or mask.shape[-3] == mask.shape[-2] == 1)
        shared = all(n == 1 for n in mask.shape[:-4])
        mask = _four_axes(mask, tuple(mask.shape[:-4]) if shared else batch, fold)
        mask = mask.expand(*mask.shape[:-1], tile.k.shape[-2]).contiguous()  # for aligned rows
    if 0 in q.stride():  # the output is laid out like q
        q = q.contiguous()
    return [_as_matrices(_four_axes(x, batch, fold)) for x in (q, tile.k, tile.v)], mask


def sdpa(tile: Tile) -> Array:
    """``out`` by the public function, which picks the best of an accelerator's kernels."""
    if tile.empty is not None:  # kernels disagree on such rows, so none is shown one
        tile = tile._replace(additive=tile.additive.masked_fill(tile.empty, 0.0))
    (q, k, v), mask = _operands(tile)
    items, heads, rows, depth = q.shape
    kv_heads, keys = k.shape[1], k.shape[2]
    grouped = heads != kv_heads
    flash = mask is None and q.dtype != torch.float32 and (rows == keys or not tile.causal)
    if grouped and not (flash or q.is_cpu):
        # The other kernels leave grouped heads to a quadratic path; give them a broadcast instead.
        def by_key_head(x: Array) -> Array:
            x = x.expand(items, *x.shape[1:])
            x = x.unflatten(1, (kv_heads, -1)) if x.shape[1] > 1 else x[:, :, None]
            x = x.expand(items, kv_heads, *x.shape[2:]).flatten(0, 1)
            return x.expand(items * kv_heads, heads // kv_heads, *x.shape[2:])

        q, k, v, grouped = by_key_head(q), by_key_head(k), by_key_head(v), False
        if mask is not None and mask.shape[0] * mask.shape[1] > 1:
            mask = by_key_head(mask)
    out = scaled_dot_product_attention(
        q, k, v, mask, is_causal=tile.causal, scale=tile.scale, enable_gqa=grouped
    ).reshape(*tile.q.shape[:-1], depth)
    return out if tile.empty is None else out.masked_fill(tile.empty, 0.0)


def sdpa_backward(tile: Tile, d_out: Array) -> tuple[Array, ...]:
    """``(dq, dk, dv)`` by running the tile again, so that no mask is kept in between."""

    def run(q: Array, k: Array, v: Array) -> Array:
        return sdpa(Tile(q, k, v, *tile[3:]))

    # A transform, unlike autograd, also works inside a custom operator.
    return torch.func.vjp(run, tile.q, tile.k, tile.v)[1](d_out)

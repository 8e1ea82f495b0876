"""Attention as the textbook writes it: dense, in float64, and sharing no code with the library.

It is what xattn and other implementations are judged against, so it is kept obvious, not fast.
It runs on any array namespace that has float64, and PyTorch can differentiate it to any order.
It trusts its arguments, and expects finite q, k and v.
"""

import math
from typing import Any

from array_api_compat import array_namespace, device, is_array_api_obj

Array = Any  # Of any namespace. An option's may also be a number or a list.


def reference_attention(
    q: Array, k: Array, v: Array, /, *, layout: str = "bhsd", **options: Array
) -> tuple[Array, Array]:
    """Return `(out, lse)` in float64.

        out, lse = reference_attention(q, k, v, causal=True, window=(127, 0))

    It takes the options of `xattn.attention`. With `dropout`, pass the pattern as `keep`:
    booleans broadcastable to `(..., Hq, L, S)`, true for the weights that stay.
    """
    xp = array_namespace(q, k, v)
    one_head = q.ndim == 2
    q, k, v = (_heads_first(x, layout) for x in (q, k, v))
    weights, lse = weights_and_lse(q, k, **options)
    out = weights @ _one_per_query_head(v, q.shape[-3])
    lse = xp.broadcast_to(lse, out.shape[:-1])
    if one_head:
        return out[0, ...], lse[0, ...]
    return (xp.moveaxis(out, -3, -2) if layout == "bshd" else out), lse


def reference_weights(q: Array, k: Array, /, *, layout: str = "bhsd", **options: Array) -> Array:
    """Return the weights, `(..., Hq, L, S)`, in float64.

        weights = reference_weights(q, k, causal=True)

    The options are those of `reference_attention`.
    """
    weights, _ = weights_and_lse(_heads_first(q, layout), _heads_first(k, layout), **options)
    return weights[0, ...] if q.ndim == 2 else weights


def _heads_first(x: Array, layout: str) -> Array:
    xp = array_namespace(x)
    x = xp.astype(x, xp.float64)
    if x.ndim == 2:
        return x[None, ...]
    return xp.moveaxis(x, -2, -3) if layout == "bshd" else x


def _one_per_query_head(x: Array, query_heads: int) -> Array:
    xp = array_namespace(x)
    head = xp.arange(query_heads, device=device(x))
    return xp.take(x, head // (query_heads // x.shape[-3]), axis=x.ndim - 3)


def weights_and_lse(
    q: Array,
    k: Array,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Array = None,
    kv_lengths: Array = None,
    segment_ids: Array = None,
    mask: Array = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array = None,
    alibi: Array = None,
    sinks: Array = None,
    dropout: float = 0.0,
    keep: Array = None,
    # These three do not change the mathematics; they let a caller pass on one set of options.
    seed: object = None,
    return_lse: bool = False,
    implementation: str = "auto",
) -> tuple[Array, Array]:
    """The weights and lse of float64 q and k that have their heads first."""
    xp, where = array_namespace(q), device(q)
    (heads, queries, head_dim), keys = q.shape[-3:], k.shape[-2]

    def array(x: Array, dtype: object) -> Array:
        if is_array_api_obj(x) and array_namespace(x) is xp:
            return xp.astype(x, dtype)
        return xp.asarray(x, dtype=dtype, device=where, copy=True)

    def per_item(x: Array) -> Array:
        return array(x, xp.int64)[..., None, None, None]

    j = xp.arange(keys, dtype=xp.int64, device=where)
    i = xp.arange(queries, dtype=xp.int64, device=where)[:, None]
    p = per_item(keys - queries if q_offset is None else q_offset) + i
    left, right = window or (None, None)

    seen = xp.ones((queries, keys), dtype=xp.bool, device=where)
    if causal:
        seen = seen & (j <= p)
    if left is not None:
        seen = seen & (j >= p - left)
    if right is not None:
        seen = seen & (j <= p + right)
    if kv_lengths is not None:
        seen = seen & (j < per_item(kv_lengths))
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        query_ids, key_ids = (array(ids, xp.int64) for ids in pair)
        seen = seen & (query_ids[..., None, :, None] == key_ids[..., None, None, :])
    if mask is not None:
        seen = seen & array(mask, xp.bool)

    scores = q @ xp.matrix_transpose(_one_per_query_head(k, heads))
    scores = scores * (1 / math.sqrt(head_dim) if scale is None else scale)
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        scores = scores + array(bias, xp.float64)
    if alibi is not None:
        distance = xp.astype(xp.abs(p - j), xp.float64)
        scores = scores - array(alibi, xp.float64)[:, None, None] * distance
    scores = xp.where(seen, scores, -math.inf)

    # A sink is one more score, with no value. Without sinks the column is -inf and adds nothing.
    sink = array([-math.inf] if sinks is None else sinks, xp.float64)[:, None, None]
    scores = xp.concat([scores, xp.broadcast_to(sink, (*scores.shape[:-1], 1))], axis=-1)

    # Empty rows take harmless stand-ins, so that neither values nor gradients meet 0 / 0.
    row_max = xp.max(scores, axis=-1, keepdims=True)
    empty = row_max == -math.inf
    row_max = xp.where(empty, 0.0, row_max)
    terms = xp.exp(scores - row_max)
    row_sum = xp.where(empty, 1.0, xp.sum(terms, axis=-1, keepdims=True))
    weights = (terms / row_sum)[..., :-1]
    lse = xp.where(empty, -math.inf, row_max + xp.log(row_sum))[..., 0]

    if dropout:
        if keep is None:
            raise ValueError("The reference draws no dropout pattern: pass one as keep=.")
        weights = xp.where(array(keep, xp.bool), weights / (1 - dropout), 0.0)
    return weights, lse

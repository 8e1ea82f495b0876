"""Attention with every feature, as a user would write it, with a hook at each step.

It runs on NumPy and PyTorch. `featured()` is right, and each argument replaces one step.
"""

import math

import numpy as np
from array_api_compat import array_namespace
from conformance.functions import grouped, hide, same


def draw(seed, shape):
    return np.random.default_rng(seed).random(shape)


def featured(
    length_rule=lambda j, lengths: j < lengths,
    segment_rule=lambda query_ids, key_ids: query_ids == key_ids,
    distance=lambda p, j: abs(p - j),
    add_bias=lambda s, bias: s + bias,
    use_mask=lambda s, mask: hide(s, mask),
    use_padding=lambda s, real: hide(s, real),
    sink_term=lambda sinks, row_max, xp: xp.exp(sinks - row_max),
    make_lse=lambda row_max, row_sum, xp: row_max + xp.log(row_sum),
    uniform=draw,
    drop=lambda weights, keep, rate: weights * keep / (1 - rate),
    edit=same,
):
    """`edit(options, q, k)` may change the keywords before they are used."""

    def attention(q, k, v, **options):
        xp, dtype, options = array_namespace(q), q.dtype, edit(options, q, k)
        if dtype != xp.float64:
            q, k, v = (xp.astype(x, xp.float32) for x in (q, k, v))
        k, v = grouped(k, q.shape[1]), grouped(v, q.shape[1])
        queries, keys = q.shape[2], k.shape[2]
        j, p = xp.arange(keys), xp.arange(queries)[:, None] + keys - queries
        s = q @ k.mT * q.shape[-1] ** -0.5
        if "kv_lengths" in options:
            lengths = options["kv_lengths"][:, None, None, None]
            p = p if queries == keys else p - keys + lengths
            s = use_padding(s, length_rule(j, lengths))
        if "bias" in options:
            s = add_bias(s, xp.astype(options["bias"], s.dtype))
        if "alibi" in options:
            slopes = xp.astype(options["alibi"], s.dtype)[:, None, None]
            s = s - slopes * xp.astype(distance(p, j), s.dtype)
        if "segment_ids" in options:
            ids = options["segment_ids"]
            query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
            s = hide(s, segment_rule(query_ids[:, None, :, None], key_ids[:, None, None, :]))
        if "mask" in options:
            s = use_mask(s, options["mask"])
        s = hide(s, j <= p)

        sinks = options.get("sinks", xp.full((1,), -math.inf))
        sinks = xp.astype(sinks, s.dtype)[:, None, None]
        row_max = xp.maximum(xp.max(s, axis=-1, keepdims=True), sinks)
        empty = row_max == -math.inf
        row_max = xp.where(empty, 0.0, row_max)
        terms = xp.exp(s - row_max)
        row_sum = xp.sum(terms, axis=-1, keepdims=True)
        if "sinks" in options:
            row_sum = row_sum + sink_term(sinks, row_max, xp)
        row_sum = xp.where(empty, 1.0, row_sum)
        weights = terms / row_sum
        if "dropout" in options:
            keep = uniform(options["seed"], tuple(weights.shape)) >= options["dropout"]
            weights = drop(weights, xp.astype(xp.asarray(keep), s.dtype), options["dropout"])
        out = xp.astype(weights @ v, dtype)
        if options.get("return_lse"):
            return out, xp.where(empty, -math.inf, make_lse(row_max, row_sum, xp))[..., 0]
        return out

    return attention

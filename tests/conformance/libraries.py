"""Other libraries' attention, each wrapped to take its features in xattn's conventions.

They are right, so the checker must pass them. Each entry of `LIBRARIES` gives the function and
the keywords of `check`.
"""

import functools
import importlib
from types import SimpleNamespace


def _torch_terms(q, k, mask=None, kv_lengths=None, segment_ids=None, bias=None, alibi=None):
    """Which keys are visible, and what is added to the scores. Queries are the newest tokens."""
    import torch

    queries, keys = q.shape[2], k.shape[2]
    j, p = torch.arange(keys), torch.arange(queries)[:, None] + keys - queries
    visible, added = (j <= p)[None, None], q.new_zeros(())
    if mask is not None:
        visible = visible & mask
    if kv_lengths is not None:
        visible = visible & (j < kv_lengths[:, None, None, None])
    if segment_ids is not None:
        ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        visible = visible & (ids[0][:, None, :, None] == ids[1][:, None, None, :])
    if bias is not None:
        visible, added = visible & (bias > -torch.inf), bias.nan_to_num(neginf=0)
    if alibi is not None:
        added = added - (alibi.double()[:, None, None] * (p - j).abs()).to(q.dtype)
    return visible, added


def sdpa():
    import torch

    def attention(q, k, v, **features):
        visible, added = _torch_terms(q, k, **features)
        mask = torch.where(visible, added, -torch.inf) if added.ndim else visible
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    features = ("mask", "kv_lengths", "segment_ids", "bias", "alibi")
    return attention, {"backend": "torch", "features": features}


def transformers_eager(model, features=(), **declared):
    """A model's `eager_attention_forward`, with the additive mask that transformers gives it."""
    import torch

    forward = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    forward = functools.partial(forward.eager_attention_forward, **declared)

    def attention(q, k, v, sinks=None, **features):
        module = SimpleNamespace(
            num_key_value_groups=q.shape[1] // k.shape[1],
            training=False,
            sinks=q.new_full(q.shape[1:2], -torch.inf) if sinks is None else sinks,
        )
        visible, _ = _torch_terms(q, k, **features)
        mask = torch.where(visible, q.new_zeros(()), torch.finfo(q.dtype).min)
        return forward(module, q, k, v, mask, scaling=q.shape[-1] ** -0.5)[0].transpose(1, 2)

    features = ("mask", "kv_lengths", "segment_ids", *features)
    return attention, {"backend": "torch", "features": features, **declared}


def jax_nn():
    import jax

    def attention(q, k, v, kv_lengths=None, **features):
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, key_value_seq_lengths=kv_lengths, **features
        )

    features = ("mask", "kv_lengths", "bias")
    return jax.jit(attention), {"backend": "jax", "layout": "bshd", "features": features}


def flax():
    import jax
    from flax import linen

    def attention(q, k, v, mask=True, bias=None):
        k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        causal = jax.numpy.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], dtype=bool)
        return linen.dot_product_attention(q, k, v, bias, causal[None, None] & mask)

    return jax.jit(attention), {"backend": "jax", "layout": "bshd", "features": ("mask", "bias")}


# name: (the package that it needs, the function that builds it)
LIBRARIES = {
    "SDPA": ("torch", sdpa),
    "Llama": ("transformers", functools.partial(transformers_eager, "llama")),
    "Gemma 2": ("transformers", functools.partial(transformers_eager, "gemma2", softcap=50.0)),
    "gpt-oss": ("transformers", functools.partial(transformers_eager, "gpt_oss", ["sinks"])),
    "jax.nn": ("jax", jax_nn),
    "Flax": ("flax", flax),
}

"""`scaled_dot_product_attention`, with PyTorch's arguments and conventions."""

import sys

import torch
from torch import Tensor

from xattn._api.attention import attention
from xattn._api.checks.shapes import broadcast_shapes
from xattn._api.keywords import Options
from xattn._text import describe
from xattn.integrations.torch._conventions import autocast, heads_first, in_memory_order


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``torch.nn.functional.scaled_dot_product_attention``, run by `xattn.attention`.

    Dropout has another random pattern. On a CPU, NaN or inf in a hidden key or value has no effect;
    on a GPU the call may go to PyTorch's kernels, where it spreads. Nested tensors go to PyTorch's
    own function.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, torch.Tensor) or x.ndim < 2:
            raise TypeError(f"{name} must be a tensor of shape (..., length, D); got {describe(x)}")
    if query.is_nested or key.is_nested or value.is_nested:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v = _match_heads(*autocast(query, key, value), enable_gqa)
    options = _mask_options(attn_mask, is_causal, q.shape[-2], k.shape[-2])
    q, k, v, layout = in_memory_order(q, k, v)
    options |= {"scale": scale, "dropout": 0.0 if dropout_p == 1 else dropout_p, "layout": layout}
    out = heads_first(attention(q, k, v, **options), layout)
    return out * 0 if dropout_p == 1 else out


def _match_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch broadcasts the heads like a batch axis, and lets k and v group them differently."""
    counts = [x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v)]
    heads, k_heads, v_heads = counts
    if heads == k_heads == v_heads:
        return q, k, v
    found = f"query, key and value have {heads}, {k_heads} and {v_heads} heads"
    if grouped:
        if any(n == 0 or heads % n for n in counts[1:]):
            raise ValueError(f"{found}: the first must be a multiple of the other two")
        if k_heads != v_heads:
            k, v = (x.repeat_interleave(heads // x.shape[-3], dim=-3) for x in (k, v))
        return q, k, v
    shared = broadcast_shapes((k_heads,), (v_heads,))
    every = None if shared is None else broadcast_shapes((heads,), shared)
    if shared is None or every is None:
        raise ValueError(f"{found}, which do not broadcast. For grouped heads pass enable_gqa=True")
    return _with_heads(q, *every), _with_heads(k, *shared), _with_heads(v, *shared)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x.expand(*x.shape[:-3], heads, *x.shape[-2:])


def _mask_options(mask: Tensor | None, is_causal: bool, queries: int, keys: int) -> Options:
    options: Options = {"causal": is_causal, "q_offset": 0}
    if mask is None:
        return options
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"attn_mask must be a tensor or None; got {describe(mask)}")
    # That module loads PyTorch's compiler, and whoever has one of its masks has imported it.
    biases = None if type(mask) is torch.Tensor else sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(mask, biases.CausalBias):
        if is_causal:
            raise ValueError("a CausalBias is causal already: leave is_causal=False")
        made_for = mask.seq_len_q, mask.seq_len_kv
        if mask.variant == biases.CausalVariant.UPPER_LEFT or made_for[0] == made_for[1]:
            return {"causal": True, "q_offset": 0}
        if made_for != (queries, keys):
            raise ValueError(f"attn_mask is for the lengths {made_for}; got {(queries, keys)}")
        return {"causal": True}
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must hold booleans or floats; got {describe(mask)}")
    options["mask" if mask.dtype == torch.bool else "bias"] = mask
    return options

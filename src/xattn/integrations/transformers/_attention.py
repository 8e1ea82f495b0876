"""The attention function that transformers' models call."""

from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from xattn._api.attention import attention, attention_weights
from xattn._core.call import Array
from xattn.integrations.transformers._mask import LazyMask
from xattn.integrations.transformers._rules import join_ids


def attention_forward(
    module: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Array | None = None,
    s_aux: Array | None = None,
    sinks: Array | None = None,
    cu_seq_lens_q: Array | None = None,
    cu_seq_lens_k: Array | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Array, Array | None]:
    """From ``"bhsd"`` to ``(out in "bshd", weights or None)``.

    ``s_aux`` is one sink a head, and ``sinks`` one a query, ``(B, Hq, L, 1)``. ``others`` is
    whatever the model's caller passed, most of which is meant for other layers.
    """
    _refuse_what_would_be_lost(module, attention_mask, others)
    q, k, v = _in_one_dtype(query, key, value)
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _without_a_mask(q, k, bool(causal), sliding_window)
    else:
        options = _from_mask(attention_mask, q, k)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        ids, known = _documents(cu_seq_lens_q, cu_seq_lens_k, q, k), options.get("segment_ids")
        options["segment_ids"] = ids if known is None else join_ids(known, ids)
    options.update(scale=scaling, softcap=softcap, sinks=None if s_aux is None else s_aux.flatten())
    rate = dropout if getattr(module, "training", True) else 0.0

    if not (output_attentions or _recording_weights()):
        if sinks is None:
            out = attention(q, k, v, dropout=rate, **options)
        else:
            out, lse = attention(q, k, v, dropout=rate, return_lse=True, **options)
            out = _beside_sinks(out, lse, sinks)
        return out.transpose(1, 2).contiguous(), None

    # The output is made from the weights, so that their gradients can be asked for too.
    weights = attention_weights(q, k, dropout=rate, **options)
    if sinks is not None:
        weights = _beside_sinks(weights, attention(q, k, v, return_lse=True, **options)[1], sinks)
    out = weights.unflatten(1, (v.shape[1], -1)) @ v[:, :, None]
    return out.flatten(1, 2).transpose(1, 2).contiguous(), weights


def _refuse_what_would_be_lost(module: Any, mask: Array | None, others: dict[str, Any]) -> None:
    # Sparse models repeat their choice of keys in the mask, if they make one.
    names = ("head_mask",) if mask is not None else ("head_mask", "indices", "block_indices")
    for name in names:
        if others.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, which changes the result and which xattn "
                'cannot apply. Use attn_implementation="eager" for this model'
            )


def _in_one_dtype(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """Rotary embeddings and caches leave a mix of dtypes. Autocast picks one, as for SDPA."""
    dtype, kind = q.dtype, q.device.type
    if dtype == torch.float32 and not q.is_meta and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _without_a_mask(q: Array, k: Array, causal: bool, sliding_window: int | None) -> dict[str, Any]:
    if not causal and q.shape[-2] != k.shape[-2]:
        # Such queries have no place among the keys. DiffusionGemma's window only sizes its cache.
        return {}
    reach = None if sliding_window is None else sliding_window - 1
    # One query is the newest token. Several are the first: more keys are a static cache's slots.
    offset = 0 if causal and q.shape[-2] > 1 else None
    return {"causal": causal, "window": (reach, reach), "q_offset": offset}


def _from_mask(mask: Array, q: Array, k: Array) -> dict[str, Any]:
    """A mask says everything about which keys are seen, as it does in eager attention."""
    if isinstance(mask, LazyMask):
        if mask.intact() and mask.shape[2:] == (q.shape[-2], k.shape[-2]):
            return dict(mask.options)
        mask = mask.dense()
    if not mask.is_floating_point():
        return {"mask": mask}
    if mask.requires_grad or (mask.ndim > 2 and mask.shape[-3] > 1) or mask.numel() == 0:
        return {"bias": mask}
    # The least number means "hidden", and as -inf it skips tiles. A row of nothing else is kept,
    # since eager attention gives such a row the mean of the values.
    least = torch.finfo(mask.dtype).min
    hidden = (mask == least) & (mask.amax(-1, keepdim=True) > least)
    return {"bias": mask.masked_fill(hidden, -torch.inf)}


def _documents(q_bounds: Array, k_bounds: Array, q: Array, k: Array) -> tuple[Array, Array]:
    """Segment ids from flash attention's cumulative lengths, which run over the flattened batch."""
    counts = [x.shape[0] * x.shape[-2] for x in (q, k)]
    # A model hands its keywords to every tower, and those of the text say nothing about an image.
    applies = (q_bounds[-1] == counts[0]) & (k_bounds[-1] == counts[1])

    def ids(bounds: Array, count: int, x: Array) -> Array:
        tokens = torch.arange(count, device=bounds.device).reshape(x.shape[0], -1)
        return (torch.searchsorted(bounds.long(), tokens, right=True) * applies).to(x.device)

    return ids(q_bounds, counts[0], q), ids(k_bounds, counts[1], k)


def _beside_sinks(x: Array, lse: Array, sinks: Array) -> Array:
    """Scale each row by the share of the softmax that its sink leaves to the keys."""
    return (x * torch.sigmoid(lse[..., None] - sinks)).to(x.dtype)


def _recording_weights() -> bool:
    """Many models keep ``output_attentions`` to themselves, and collect the weights by hooks."""
    wanted = None if torch.compiler.is_compiling() else _active_collector.get()
    return any("attentions" in name for name in wanted or ())

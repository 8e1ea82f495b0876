"""The attention function that transformers' models call."""

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from xattn._api.attention import attention
from xattn._api.keywords import Options
from xattn._api.weights import attention_weights
from xattn.integrations.transformers._keywords import refuse_unsupported
from xattn.integrations.transformers._mask import LazyMask
from xattn.integrations.transformers._packing import keep_sequences_apart
from xattn.integrations.transformers._stats import record


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """From ``"bhsd"`` to ``(out in "bshd", weights or None)``.

    ``s_aux`` holds one sink for each head, and ``sinks`` one for each query, ``(B, Hq, L, 1)``.
    ``indices``, ``(B, L, top_k)``, lists the keys that a sparse model picks for each query.
    """
    refuse_unsupported(module, others)
    q, k, v = _to_common_dtype(query, key, value)
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _options_without_mask(q, k, bool(causal), sliding_window)
    else:
        options = _options_from_mask(attention_mask, q, k)
    if indices is not None:
        selected = _mask_from_indices(module, indices, q, k)
        options["mask"] = selected & options["mask"] if "mask" in options else selected
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        options = keep_sequences_apart(options, cu_seq_lens_q, cu_seq_lens_k, q, k)
    options["scale"], options["softcap"] = scaling, softcap
    options["sinks"] = None if s_aux is None else s_aux.flatten()
    record(module, q, k, sinks, options)
    dropping = options | {"dropout": dropout if getattr(module, "training", True) else 0.0}

    if not (output_attentions or _recording_weights()):
        if sinks is None:
            out = attention(q, k, v, **dropping)
        else:
            out, lse = attention(q, k, v, return_lse=True, **dropping)
            out = _apply_sinks(out, lse, sinks)
        return out.transpose(1, 2).contiguous(), None

    # The output is made from the weights, so that their gradients can be asked for too.
    weights = attention_weights(q, k, **dropping)
    if sinks is not None:
        weights = _apply_sinks(weights, attention(q, k, v, return_lse=True, **options)[1], sinks)
    out = weights.unflatten(1, (v.shape[1], -1)) @ v[:, :, None]
    return out.flatten(1, 2).transpose(1, 2).contiguous(), weights


def _to_common_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotary embeddings and caches leave a mix of dtypes. Autocast picks one, as for SDPA."""
    dtype, kind = q.dtype, q.device.type
    if dtype == torch.float32 and not q.is_meta and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _options_without_mask(
    q: Tensor, k: Tensor, causal: bool, sliding_window: int | None
) -> Options:
    if not causal and q.shape[-2] != k.shape[-2]:
        # Cross-attention gives a query no position among the keys, so no window applies.
        # DiffusionGemma passes one all the same, which only sizes its cache.
        return {}
    radius = None if sliding_window is None else sliding_window - 1
    # As in transformers' "sdpa": one query is the newest token, and several start at key 0,
    # because any further keys are the unwritten slots of a static cache.
    offset = 0 if causal and q.shape[-2] > 1 else None
    return {"causal": causal, "window": (radius, radius), "q_offset": offset}


def _options_from_mask(mask: Tensor, q: Tensor, k: Tensor) -> Options:
    """A mask says everything about which keys are seen, as it does in eager attention."""
    if isinstance(mask, LazyMask):
        if mask.is_unmodified() and mask.shape[2:] == (q.shape[-2], k.shape[-2]):
            return mask.options.copy()
        mask = mask.dense()
    if not mask.is_floating_point():
        return {"mask": mask}
    if mask.requires_grad or (mask.ndim > 2 and mask.shape[-3] > 1) or mask.numel() == 0:
        return {"bias": mask}
    # transformers hides a key with the dtype's minimum, and xattn skips tiles only for -inf. A row
    # that is all minimum stays as it is, since eager attention gives it the mean of the values.
    least = torch.finfo(mask.dtype).min
    hidden = (mask == least) & (mask.amax(-1, keepdim=True) > least)
    return {"bias": mask.masked_fill(hidden, -torch.inf)}


def _mask_from_indices(module: torch.nn.Module, indices: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """``(B, 1, L, S)``, True at the listed keys. An index outside ``[0, S)`` is unused."""
    rows, keys = (q.shape[0], q.shape[-2]), k.shape[-2]
    is_tensor = isinstance(indices, torch.Tensor)
    if not is_tensor or indices.shape[:-1] != rows or indices.is_floating_point():
        got = f"{indices.dtype} {tuple(indices.shape)}" if is_tensor else type(indices).__name__
        raise ValueError(
            f"{type(module).__name__} passes indices, which must be integers of shape "
            f'({rows[0]}, {rows[1]}, top_k), got {got}. Use attn_implementation="eager"'
        )
    # Unused slots write to one extra column, which is then cut off.
    columns = torch.where((indices >= 0) & (indices < keys), indices.long(), keys)
    selected = torch.zeros((*rows, keys + 1), dtype=torch.bool, device=indices.device)
    return selected.scatter(-1, columns, True)[:, None, :, :keys]


def _apply_sinks(x: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Scale each row by the share of the softmax that its sink leaves to the keys."""
    return (x * torch.sigmoid(lse[..., None] - sinks)).to(x.dtype)


def _recording_weights() -> bool:
    """Many models keep ``output_attentions`` to themselves, and collect the weights by hooks."""
    wanted = None if torch.compiler.is_compiling() else _active_collector.get()
    return any("attentions" in name for name in wanted or ())

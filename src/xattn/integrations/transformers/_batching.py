"""The attention of ``generate_batch``, whose requests are packed end to end in a batch of one."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from xattn._api.varlen import varlen_attention
from xattn.integrations.transformers._keywords import refuse_unsupported

Outputs: TypeAlias = tuple[Tensor, Tensor | None]


class ContinuousBatching:
    """Stands under one of transformers' own names, since continuous batching refuses all others.

    It takes only the calls that come from there, and hands the rest to ``original``.
    """

    def __init__(self, original: Callable[..., Outputs]) -> None:
        self.original = original

    def __call__(self, module: torch.nn.Module, *arguments: Tensor, **keywords: Tensor) -> Outputs:
        # By now the cache has gathered each request's keys, and has picked this layer's bounds.
        is_ours = "write_index" in keywords and isinstance(keywords.get("cu_seq_lens_k"), Tensor)
        return (_attend if is_ours else self.original)(module, *arguments, **keywords)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> Outputs:
    """The mask says no more than the bounds and the window do, so it is not read."""
    refuse_unsupported(module, others)
    if attention_mask is not None and attention_mask.shape[1] != 1:
        raise ValueError(
            f"{type(module).__name__} makes a mask for each head, which xattn does not read in "
            "continuous batching. Leave out register(generate_batch=True) for this model"
        )
    window = sliding_window or _window_in_the_mask(module)
    q, k, v = (x[0].transpose(0, 1).to(query.dtype) for x in (query, key, value))
    out = varlen_attention(
        q,
        k,
        v,
        _with_padding(cu_seq_lens_q, len(q)),
        _with_padding(cu_seq_lens_k, len(k)),
        causal=True,
        window=(None if window is None else window - 1, 0),
        scale=scaling,
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.flatten(),
        dropout=dropout if module.training else 0.0,
    )
    return out[None], None


def _window_in_the_mask(module: torch.nn.Module) -> int | None:
    """Some layers pass no window. The cache and the mask take it from the configuration."""
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def _with_padding(bounds: Tensor, total: int) -> Tensor:
    """For static shapes the tokens are padded, and that makes one more sequence."""
    return torch.nn.functional.pad(bounds, (0, 1), value=total)

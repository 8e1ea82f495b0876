"""`varlen_attn`, with the arguments and conventions of ``torch.nn.attention.varlen``."""

from typing import Any, Protocol

import torch
from torch import Tensor

from xattn._api.checks.options import is_integer
from xattn._api.paged import paged_attention
from xattn._api.varlen import varlen_attention
from xattn._text import describe
from xattn.integrations.torch._conventions import check_heads


class _AuxRequest(Protocol):
    """PyTorch's ``AuxRequest``."""

    @property
    def lse(self) -> bool: ...


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: _AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """``torch.nn.attention.varlen.varlen_attn`` on any device, in any floating dtype.

    It runs `xattn.varlen_attention`, or with a ``block_table`` `xattn.paged_attention`. A
    sequence's queries are its newest tokens, and lse is ``(Hq, tokens)``, as PyTorch's kernel gives
    it. ``max_q``, ``max_k`` and ``num_splits`` only steer that kernel, and are ignored.
    """
    pool_rank = 3 if block_table is None else 4
    for name, x, rank in ("query", query, 3), ("key", key, pool_rank), ("value", value, pool_rank):
        if not isinstance(x, Tensor) or x.ndim != rank:
            axes = "(tokens, heads, D)" if rank == 3 else "(pages, page_size, heads, D)"
            raise TypeError(f"{name} must be a tensor of shape {axes}; got {describe(x)}")
    check_heads(query.shape[1], key.shape[-2], enable_gqa)
    options: dict[str, Any] = {
        "window": _window(window_size),
        "scale": scale,
        "return_lse": return_aux is not None and bool(return_aux.lse),
    }
    if block_table is not None:
        if seqused_k is None:
            raise ValueError("block_table requires seqused_k, the number of keys in each sequence")
        return paged_attention(
            query,
            key,
            value,
            block_table,
            seqused_k,
            cu_seqlens_q=cu_seq_q,
            causal=False,
            **options,
        )
    if cu_seq_k is None:
        raise ValueError("cu_seq_k may be None only with a block_table")
    if seqused_k is not None:
        used, bounds = torch.as_tensor(seqused_k), torch.as_tensor(cu_seq_q)
        if used.shape != bounds[1:].shape:
            raise ValueError(
                f"seqused_k must have one integer for each sequence, shape ({len(bounds) - 1},); "
                f"got {describe(used)}"
            )
        options |= {"kv_lengths": used, "q_offset": used - bounds.diff()}
    return varlen_attention(query, key, value, cu_seq_q, cu_seq_k, **options)


def _window(window_size: tuple[int, int] | None) -> tuple[int | None, int | None] | None:
    if window_size is None:
        return None
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(is_integer(side) for side in window_size):
        raise ValueError(
            "window_size must be two ints (left, right), with -1 for an open side; "
            f"got {describe(window_size)}"
        )
    left, right = (None if side < 0 else side for side in window_size)
    return left, right

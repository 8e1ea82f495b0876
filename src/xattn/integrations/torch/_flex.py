"""`flex_attention`, with PyTorch's arguments and conventions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xattn._api.attention import attend
from xattn._api.checks.call import check_call
from xattn._api.statistics import measure
from xattn._api.types import ScoreMod
from xattn._compile.user.trace import AsInFlexAttention
from xattn._text import describe
from xattn.integrations.torch._block_mask import as_function
from xattn.integrations.torch._conventions import (
    autocast,
    check_heads,
    heads_first,
    in_memory_order,
)

if TYPE_CHECKING:  # the module is slow to import, and whoever has one of these has imported it
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, object] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> "Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]":
    """``torch.nn.attention.flex_attention.flex_attention``, run by `xattn.attention`.

    >>> import torch
    >>> x, slopes = torch.ones(1, 2, 3, 4), torch.zeros(2, requires_grad=True)
    >>> flex_attention(x, x, x, lambda score, b, h, i, j: score + slopes[h] * (j - i)).shape
    torch.Size([1, 2, 3, 4])

    It is fused with or without ``torch.compile``, and gives gradients on a CPU too: to the query,
    the key, the value and the tensors that ``score_mod`` captures. ``q_idx`` is the query's row, as
    in PyTorch. ``kernel_options`` is ignored.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.ndim != 4:
            error = ValueError if isinstance(x, Tensor) else TypeError
            raise error(f"{name} must be a tensor of shape (B, H, length, D); got {describe(x)}")
    check_heads(query.shape[1], key.shape[1], enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("pass return_aux=AuxRequest(lse=True) or return_lse=True, but not both")
    q, k, v = autocast(query, key, value)
    k, v = (x.to(q.dtype) if x.is_floating_point() else x for x in (k, v))
    options = as_options(q, k, score_mod, block_mask, scale)
    needs_lse = bool(return_lse if return_aux is None else return_aux.lse)
    q, k, v, layout = in_memory_order(q, k, v)
    checked = check_call({"q": q, "k": k, "v": v}, layout=layout, return_lse=needs_lse, **options)
    out, lse = attend(checked) if needs_lse else (attend(checked), None)
    out = heads_first(out, layout)
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    if not return_aux.max_scores:
        return out, AuxOutput(lse=lse)
    # The same checked call, so the functions are traced and their tensors copied only once.
    stats = measure(checked.with_arrays({"v": checked.call.k}), key_mass=False)
    return out, AuxOutput(lse=lse, max_scores=stats.max_score)


def as_options(
    q: Tensor,
    k: Tensor,
    score_mod: ScoreMod | None,
    block_mask: "BlockMask | None",
    scale: float | None,
) -> dict[str, object]:
    """The keywords of `attention`."""
    mask_mod = None if block_mask is None else as_function(block_mask, q, k)
    return {
        "score_mod": _as_in_pytorch(score_mod, q),
        "mask_mod": _as_in_pytorch(mask_mod, q),
        "scale": scale,
        "q_offset": 0,
    }


def _as_in_pytorch(function: Callable[..., object] | None, q: Tensor) -> object:
    if not callable(function):
        return function  # `attention` has the message
    if torch.compiler.is_dynamo_compiling():
        from xattn._compile.user.dynamo import call_on_tensors

        return AsInFlexAttention(partial(call_on_tensors, function, q))
    return AsInFlexAttention(function)

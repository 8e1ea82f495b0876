"""A call as operations that ``torch.onnx.export`` can translate. Both ways are quadratic in memory.

The exporter turns PyTorch's attention function into ONNX's ``Attention`` from opset 23 on, and
into products and a softmax before that. What that operator lacks is the core's dense pass.
"""

from math import prod

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xattn._core.call import Call, Result
from xattn._core.forward import forward
from xattn._core.nonfinite import zero_nonfinite
from xattn._core.ops import Span, whole
from xattn._core.visibility import hidden_pairs
from xattn._frameworks.torch.ops import DenseOps
from xattn._kernels import library
from xattn._kernels.base import Request

# The rules become the operator's mask.
_RULES = "lengths", "origin", "cu_seqlens", "q_ids", "k_ids", "mask", "bias"
_MASK_MOD = "mask_mod", "sizes", "floats", "ints", "items", "heads"
_ACCEPTED = *library.PLAIN, *_RULES, *_MASK_MOD


def attend(call: Call, request: Request) -> Result:
    if torch.jit.is_tracing():
        raise RuntimeError("xattn exports to ONNX only by way of torch.export: pass dynamo=True")
    if call.block_table is not None:
        raise ValueError("paged_attention cannot be exported to ONNX, which has no paged cache")
    if request.implementation not in ("auto", "fused", "sdpa", "dense"):
        raise ValueError(
            f'implementation="{request.implementation}" cannot be exported to ONNX. Use "auto"'
        )
    if request.implementation != "dense" and _fits_the_operator(call, request):
        return Result(_by_operator(call))
    return forward(call, DenseOps(call.q))


def _fits_the_operator(call: Call, request: Request) -> bool:
    if library.option_reason(call, request, _ACCEPTED) or request.for_backward:
        return False
    # The operator multiplies q and k by the square root of its scale, which is a number.
    return call.scale is None and call.spec.scale > 0


def _by_operator(call: Call) -> Tensor:
    """The operator adds its mask, so hidden NaN and rows with no key are dealt with around it."""
    ops, spec, (*batch, kv_heads, groups, rows, _) = DenseOps(call.q), call.spec, call.q.shape

    def four_axes(x: Tensor) -> Tensor:
        if len(batch) != 1 or x.shape[0] != 1:  # a mask's batch axis may be broadcast
            x = x.expand(*batch, *x.shape[-4:]).reshape(prod(batch), *x.shape[-4:])
        return x.flatten(1, 2)

    def run(k: Tensor, v: Tensor, mask: Tensor = None, causal: bool = False) -> Tensor:
        k, v = (four_axes(x.expand(*batch, *x.shape[-4:])) for x in (k, v))
        out = torch._C._nn.scaled_dot_product_attention(
            four_axes(call.q), k, v, mask, 0.0, causal, scale=spec.scale, enable_gqa=groups > 1
        )
        return out.reshape(*batch, kv_heads, groups, rows, v.shape[-1])

    if not call.hides_keys():
        return run(call.k, call.v)
    finite = torch.isfinite(call.k).all(-1, True) & torch.isfinite(call.v).all(-1, True)
    bad_keys, k, v = (~finite).float(), zero_nonfinite(call.k, ops), zero_nonfinite(call.v, ops)
    if _is_plainly_causal(call):
        return torch.where(bad_keys.cumsum(-2) > 0, torch.nan, run(k, v, causal=True))

    keys = k.shape[-2]
    hidden: Tensor = hidden_pairs(call, whole(call), Span(0, keys), ops)
    hidden = hidden[(None,) * (call.q.ndim - hidden.ndim)]
    hidden = hidden.expand(*hidden.shape[:-2], rows, keys)  # onnxruntime broadcasts neither
    empty = hidden.all(-1, keepdim=True)
    mask = torch.where(hidden, -torch.inf, 0.0 if call.bias is None else call.bias)
    mask = torch.where(empty, 0.0, mask).to(k.dtype)
    if mask.shape[-4] * mask.shape[-3] != 1:
        mask = mask.expand(*mask.shape[:-4], kv_heads, groups, rows, keys)
    out = torch.where((~hidden).float() @ bad_keys > 0, torch.nan, run(k, v, four_axes(mask)))
    return torch.where(empty, 0.0, out)


def _is_plainly_causal(call: Call) -> bool:
    spec = call.spec
    by_position = spec.right == 0 and spec.left is None and spec.length is None
    square = statically_known_true(call.q.shape[-2] == call.k.shape[-2])
    aligned = square and statically_known_true(spec.offset == 0)
    return by_position and aligned and not call.rules() and not call.has_patterns()

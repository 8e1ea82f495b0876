"""``xattn::forward`` and ``xattn::backward``, which programs saved by version 0.1.0 hold.

Nothing emits them any more. Each is expressed through today's operators.
"""

from typing import Any

import torch
from torch import Tensor

from xattn._core.call import Call, Spec
from xattn._core.forward import log_sum_exp
from xattn._core.passes import backward_inputs
from xattn._frameworks.torch import operators, schema
from xattn._frameworks.torch.ops import DenseOps

_TENSORS = (
    "q", "k", "v", "bias", "alibi", "sinks", "offsets", "lengths", "q_ids", "k_ids", "mask",
    "streams", "origin",
)  # fmt: skip
_CALL = (
    "SymInt? left, SymInt? right, SymInt offset, SymInt? length, float scale, float? softcap, "
    f"float dropout, {', '.join(f'Tensor? {name}' for name in _TENSORS)}, bool fuse"
)
_NUMBERS = 7


def _unpack(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    tensors = dict(zip(_TENSORS, arguments[_NUMBERS:], strict=False))
    call = Call(Spec(*arguments[:_NUMBERS]), **tensors)
    # `fuse` was False also for the calls of "auto" that SDPA could not take.
    request = schema.request_for(call, "auto", need_lse=True, for_backward=True)
    return call, request, *arguments[_NUMBERS + len(_TENSORS) + 1 :]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, request = _unpack(arguments)
    result = operators.attend(call, request)
    return result.out, log_sum_exp(call, result, DenseOps(call.q))


def _backward(*arguments: Any) -> list[Tensor]:
    """lse alone is too coarse for the backward pass, so the forward pass runs again."""
    call, request, _, _, d_out, d_lse, names = _unpack(arguments)
    given = backward_inputs(operators.attend(call, request), d_out, d_lse)
    return list(operators.gradients(call, names.split(), given, request).values())


_LIBRARY = torch.library.Library("xattn", "FRAGMENT")
_LIBRARY.define(f"forward({_CALL}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"backward({_CALL}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, str names) -> Tensor[]"
)
_LIBRARY.impl("forward", _forward, "CompositeImplicitAutograd")
_LIBRARY.impl("backward", _backward, "CompositeImplicitAutograd")

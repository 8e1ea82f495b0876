"""Questions about what PyTorch is doing at the moment."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from xattn._core.call import Call


def transformed() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def traced() -> bool:
    """Whether operations are being recorded as a graph, so that no value may steer them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack() == 0:
        return False
    keys, mode = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return bool(mode(keys.FAKE) or mode(keys.PROXY))


def is_wrapper(x: Tensor) -> bool:
    """Whether ``x`` is of a subclass that handles operators itself, and may have no memory."""
    return x is not None and type(x) is not torch.Tensor and x._python_dispatch


def is_distributed(x: Tensor) -> bool:
    if type(x) is torch.Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def exporting() -> bool:
    """Asked from outside the compiler, since that of PyTorch 2.11 always answers True."""
    return constant(torch.compiler.is_exporting)


def exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def recorded(call: Call) -> bool:
    """Whether autograd wants to know of this call."""
    tensors: tuple[Tensor, ...] = call[1:]
    return torch.is_grad_enabled() and True in [x.requires_grad for x in tensors if x is not None]


def autocasting(like: Tensor) -> bool:
    if like.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def constant(function: Any, *arguments: Any) -> Any:
    """``function(*arguments)``, which ``torch.compile`` runs once instead of tracing."""
    if torch.compiler.is_dynamo_compiling():
        from xattn._frameworks.torch.compiled import call_once

        return call_once(function, *arguments)
    return function(*arguments)

"""PyTorch's tensors. Importing this registers the ``xattn::`` operators."""

from collections.abc import Hashable, Iterable
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp
from torch import Tensor

from xattn._core.call import Call, Shape
from xattn._frameworks.base import Framework, Memory
from xattn._frameworks.torch import operators_v1  # noqa: F401
from xattn._frameworks.torch.execution import TorchExecution
from xattn._frameworks.torch.modes import (
    autocasting,
    is_distributed,
    is_wrapper,
    recorded,
    traced,
    transformed,
)
from xattn._frameworks.torch.native import TorchNative, check_storage
from xattn._frameworks.torch.ops import to_host
from xattn._frameworks.torch.storage import TorchStorage

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
_INDICES = torch.int64, torch.int32
_PLAIN = torch.Tensor, torch.nn.Parameter


def _check_dense(name: str, x: Tensor) -> None:
    if x.is_nested:
        raise TypeError(
            f"{name} is a nested tensor. Pack the sequences along the length, for varlen_attention "
            "or segment_ids, or pad them and pass kv_lengths"
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}; pass {name}.to_dense()")


def _describe_accelerator(x: Tensor) -> Hashable | None:
    """The device, and the setting that steers the choice of kernel there."""
    if not (x.is_cuda or x.is_meta):
        return None
    return x.device, torch.are_deterministic_algorithms_enabled()


@cache  # never freed, since a CUDA graph may hold its address
def _kept_on(device: Any, numbers: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=torch.int32, device=device)


class TorchFramework(Framework):
    name = "torch"
    storage = TorchStorage()
    native = TorchNative()

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def unify(self, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        """Autocast leaves a mix of float32 and 16-bit tensors behind; all follow the first."""
        for name, x in arrays.items():
            _check_dense(name, x)
        first = next(iter(arrays.values()))
        if not autocasting(first) or first.dtype not in _FLOATS[:3]:
            return arrays
        return {n: x.to(first.dtype) if x.dtype in _FLOATS[:3] else x for n, x in arrays.items()}

    def describe(self, arrays: Iterable[Tensor]) -> tuple[Hashable, ...] | None:
        if traced():
            return None
        facts: list[Hashable] = []
        for x in arrays:
            if type(x) not in _PLAIN or x.is_nested or x.layout is not torch.strided:
                return None
            facts.append((x.dtype, x.is_cpu or x.device))
        return tuple(facts)

    def describe_memory(self, arrays: Iterable[Tensor]) -> tuple[Memory, ...] | None:
        if traced() or transformed():
            return None
        facts: list[Memory] = []
        for x in arrays:
            if type(x) not in _PLAIN or x.is_nested or not torch._C._has_storage(x):
                return None
            device = x.is_cpu or _describe_accelerator(x)
            if not device or x.is_neg() or x._is_zerotensor():
                return None
            check_storage(x)
            is_recorded = x.requires_grad and torch.is_grad_enabled()
            facts.append((x.shape, x.stride(), x.dtype, device, is_recorded))
        return tuple(facts)

    def is_recorded(self, call: Call) -> bool:
        return recorded(call)

    def check_memory(self, arrays: Iterable[Tensor]) -> None:
        for x in () if traced() else arrays:
            if (x.is_cpu or x.is_cuda) and not is_wrapper(x) and torch._C._has_storage(x):
                check_storage(x)

    def device(self, x: Tensor) -> Any:
        return x.device

    def same_device(self, first: Tensor, others: list[Tensor]) -> bool:
        if first.is_cpu:
            return False not in [x.is_cpu for x in others]
        return [x.device for x in others] == [first.device] * len(others)

    def shards(self, x: Tensor, axis: int) -> int:
        if type(x) is torch.Tensor or not is_distributed(x):
            return 1
        pairs = zip(x.device_mesh.shape, x.placements, strict=True)
        return prod(size for size, placement in pairs if placement.is_shard(axis % x.ndim))

    def platform(self, x: Tensor) -> str:
        return "cpu" if x.is_cpu else x.device.type

    def to_host(self, x: Tensor) -> np.ndarray | None:
        return to_host(x)

    def common_integer(self, x: Any, shape: Shape) -> int | None:
        if type(x) is not Tensor or traced() or transformed() or x.is_nested:
            return None
        if not (x.dtype in _INDICES and x.is_cpu and x.layout is torch.strided):
            return None
        numbers = set(x.tolist()) if len(shape) == 1 and x.shape == shape else set()
        return numbers.pop() if len(numbers) == 1 else None

    def _is_readable(self, x: Tensor) -> bool:
        return x.is_cpu and not (traced() or transformed() or x.requires_grad)

    def is_float(self, dtype: Any) -> bool:
        return dtype in _FLOATS

    def kind(self, x: Tensor) -> str:
        if isinstance(x, np.ndarray):
            return super().kind(x)
        if x.dtype in _FLOATS or x.dtype == torch.bool:
            return "bool" if x.dtype == torch.bool else "float"
        return "other" if x.dtype.is_floating_point or x.dtype.is_complex else "int"

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x.reshape(*shape) if shape else x.reshape(())  # PyTorch parses a tuple slowly

    def join(self, arrays: list[Tensor], dtype: Any) -> Tensor:
        """In one copy, where reshaping, casting and joining would each make one."""
        if traced() or transformed() or any(type(x) not in _PLAIN for x in arrays):
            return super().join(arrays, dtype)
        joined, start = arrays[0].new_empty(sum(x.numel() for x in arrays), dtype=dtype), 0
        for x in arrays:
            joined[start : start + x.numel()].view(x.shape).copy_(x)
            start += x.numel()
        return joined

    def without_repeats(self, x: Tensor) -> Tensor:
        if type(x) is not torch.Tensor or x.requires_grad or traced() or transformed():
            return x
        strides = x.stride()[:-1]
        return x[tuple([slice(None if n else 1) for n in strides])] if 0 in strides else x

    def clamp(self, x: Tensor, low: int, high: int) -> Tensor:
        return x.long().clamp(low, high)  # the bounds may be symbolic

    def accept(self, name: str, value: Any) -> Tensor:
        if self.owns(value):
            _check_dense(name, value)
            return value
        if torch.compiler.is_compiling():
            x = torch.as_tensor(value)
            return torch.as_tensor(value, dtype=torch.float64) if x.is_floating_point() else x
        return super().accept(name, value)

    def keep_on_device(self, x: np.ndarray, like: Tensor) -> Tensor:
        if like.is_cpu or traced() or transformed():
            return x
        return _kept_on(like.device, tuple(x.tolist()))

    def to_device(self, x: Tensor, like: Tensor) -> Tensor:
        if isinstance(x, np.ndarray):
            # A copy, since PyTorch takes neither read-only arrays nor negative strides.
            widened = {"u": np.int64, "V": np.float32}.get(x.dtype.kind, x.dtype.newbyteorder("="))
            x = torch.from_numpy(np.array(x, dtype=widened, order="C"))
            if x.numel() == 1 and not (like.is_cpu or traced()):  # a copy would wait for the GPU
                return torch.full(x.shape, x.item(), dtype=x.dtype, device=like.device)
        return x if x.is_cpu and like.is_cpu else x.to(like.device)

    def int32(self, value: int, like: Tensor) -> Tensor:
        return torch.full((), value, dtype=torch.int32, device=like.device)

    def fresh_seed(self, like: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling() and not transformed():
            from xattn._frameworks.torch.compiled import replayable_seed

            return replayable_seed(like)
        return torch.randint(2**62, (), device=like.device)


TORCH = TorchFramework(xp, TorchExecution)

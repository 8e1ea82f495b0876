"""Tensors for compiled kernels, which run on PyTorch's own OpenMP threads."""

import ctypes
import os
from array import array
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch

from xattn._compile.llvm.launch import Layout
from xattn._core.call import Array, Call, Shape
from xattn._frameworks.cores import is_forked_child, usable_cores
from xattn._frameworks.native import EagerNative, dense_strides, memory_order
from xattn._frameworks.torch.modes import intercepted, is_wrapper, traced, transformed
from xattn._text import describe

_NAMES = "float64", "float32", "float16", "bfloat16", "int64", "int32", "bool"
_DTYPES = {name: getattr(torch, name) for name in _NAMES}
_NAME_OF = {dtype: name for name, dtype in _DTYPES.items()}
_BINDING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}
_CPU = torch.device("cpu")


@cache
def _openmp() -> Any:
    """The entry to the runtime that PyTorch is linked with, where that has one."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


def _address(x: Array) -> int:
    """0 if there is no memory. A view of freed storage points to its offset, and not to 0."""
    address = x.data_ptr()
    return address if address > x.storage_offset() * x.element_size() else 0


def in_memory(x: Array) -> Array:
    """``x``, or a copy if its memory does not hold its numbers, as a negated view's does not."""
    if _address(x) or not x.numel() or x.is_meta:
        return x.resolve_neg()
    if not x._is_zerotensor():
        raise ValueError(f"a tensor has no memory, which may have been freed: {describe(x)}")
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def result_strides(shape: Shape, layout: str) -> Shape:
    return dense_strides(shape, memory_order(len(shape), layout))


class TorchNative(EagerNative):
    grain = 4 * 10**5
    strides_in_bytes = False

    def unsupported_reason(self, call: Call) -> str | None:
        for x in call[1:]:
            if x is not None and type(x) is not torch.Tensor and not traced() and is_wrapper(x):
                return f"it cannot read the memory of a {type(x).__name__}"
        return None

    def describe(self, arrays: tuple[Any, ...]) -> tuple[Hashable, list[int]] | None:
        if traced() or transformed() or intercepted():
            return None
        facts: list[Hashable] = []
        addresses, recording = [], torch.is_grad_enabled()
        for x in arrays:
            if x is None:
                facts.append(x)
                addresses.append(0)
                continue
            if type(x) is not torch.Tensor or not x.is_cpu or (recording and x.requires_grad):
                return None
            if x.is_nested or x.layout is not torch.strided or x.is_neg():
                return None
            if not torch._C._has_storage(x) or not (address := _address(x)):
                return None
            facts.append((x.dtype, x.shape, x.stride()))
            addresses.append(address)
        return tuple(facts), addresses

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def dtype_name(self, x: Array) -> str:
        return _NAME_OF[x.dtype]

    def locate(self, arrays: list[Array]) -> tuple[list[int], tuple[Layout | None, ...]]:
        addresses: list[int] = [0] * len(arrays)
        layouts: list[Layout | None] = [None] * len(arrays)
        for n, x in enumerate(arrays):
            if x is None:
                continue
            if x.is_neg() or not (address := _address(x)):
                x = arrays[n] = in_memory(x)
                address = _address(x)
            addresses[n], layouts[n] = address, (x.shape, x.stride())
        return addresses, tuple(layouts)

    def allocate(self, shape: Shape, dtype: str, layout: str, zeroed: bool) -> Array:
        if layout == "bhsd" or shape[-1] == 1:
            x = torch.empty(*shape, dtype=_DTYPES[dtype], device=_CPU)
        else:
            strides = result_strides(shape, layout)
            x = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
        return x.zero_() if zeroed else x

    def thread_limit(self) -> int:
        return torch.get_num_threads()

    def for_each_item(self, function: Callable[..., Any], x: Array, y: Array) -> list[Array]:
        return [torch.from_numpy(a) for a in super().for_each_item(function, x.numpy(), y.numpy())]

    def run_short(self, work: Any, words: array, threads: int, holds: object) -> None:
        """After an operator those threads spin for a while, and would slow any others by half.

        They are lost in a forked child. The team keeps its size, since a change restarts threads.
        """
        parallel = None if is_forked_child() else _openmp()
        if parallel is None:
            super().run_short(work, words, threads, holds)
        else:
            parallel(work, words.buffer_info()[0], self.thread_limit(), 0)

    def run_long(self, work: Any, words: array, threads: int, holds: object) -> None:
        # OpenMP may have tied this thread to one core, and new threads would inherit that.
        is_bound = usable_cores() == 1 < threads and _BINDING & os.environ.keys()
        (self.run_short if is_bound else super().run_long)(work, words, threads, holds)

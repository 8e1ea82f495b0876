"""Tensors for compiled kernels, which run on PyTorch's own OpenMP threads."""

import ctypes
import os
from array import array
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import mul

import torch
from torch import Tensor

from xattn._compile.llvm.launch import Output
from xattn._core.call import Call, Geometry
from xattn._frameworks.cores import is_forked_child, usable_cores
from xattn._frameworks.native import EagerNative, Work
from xattn._frameworks.torch.modes import is_wrapper, traced
from xattn._kernels.memory import result_strides
from xattn._text import describe

_NAMES: tuple[str, ...] = "float64", "float32", "float16", "bfloat16", "int64", "int32", "bool"
_NAMES += "int8", "float8_e4m3fn"  # of pages
_DTYPES = {name: getattr(torch, name) for name in _NAMES}
_NAME_OF = {dtype: name for name, dtype in _DTYPES.items()}
_BINDING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}
_CPU = torch.device("cpu")
_OPENMP_GRAIN = 4 * 10**5


@cache
def _gomp_parallel() -> Callable[[Work, int, int, int], None] | None:
    """The entry to the runtime that PyTorch is linked with, where that has one."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel


def _openmp() -> Callable[[Work, int, int, int], None] | None:
    """Its threads are lost in a forked child."""
    return None if is_forked_child() else _gomp_parallel()


def check_storage(x: Tensor) -> None:
    """Sharded training frees and shrinks storage in place, and PyTorch reads past its end."""
    itemsize, size = x.itemsize, x.nbytes
    if size and not x.is_contiguous():
        strides = x.stride()
        size = (sum(map(mul, x.shape, strides)) - sum(strides) + 1) * itemsize
    needed, held = x.storage_offset() * itemsize + size, x.untyped_storage().nbytes()
    if held < needed and size and not x._is_zerotensor():
        lack = f"only {held} of its {needed} bytes of memory" if held else "no memory"
        raise ValueError(f"a tensor has {lack}, which may have been freed: {describe(x)}")


class TorchNative(EagerNative):
    strides_in_bytes = False
    address = staticmethod(Tensor.data_ptr)

    def unsupported_reason(self, call: Call) -> str | None:
        for x in call.arrays().values():
            if type(x) is not Tensor and not traced() and is_wrapper(x):
                return f"it cannot read the memory of a {type(x).__name__}"
        return None

    def dtype_name(self, x: Tensor) -> str:
        return _NAME_OF[x.dtype]

    def in_memory(self, x: Tensor) -> Tensor:
        if x._is_zerotensor():
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        return x.resolve_neg()

    def geometry(self, x: Tensor) -> Geometry:
        return x.shape, x.stride()

    def allocator(self, output: Output, zeroed: bool) -> Callable[[], Tensor]:
        shape, name, layout = output
        strides = result_strides(shape, layout)
        new = partial(torch.empty_strided, shape, strides, dtype=_DTYPES[name], device=_CPU)
        return (lambda: new().zero_()) if zeroed else new

    def thread_limit(self) -> int:
        return torch.get_num_threads()

    def grain(self) -> int:
        return _OPENMP_GRAIN if _openmp() else super().grain()

    def for_each_item(
        self, function: Callable[..., Iterable[Tensor]], x: Tensor, y: Tensor
    ) -> list[Tensor]:
        return [torch.from_numpy(a) for a in super().for_each_item(function, x.numpy(), y.numpy())]

    def run_short(self, work: Work, words: array, threads: int, holds: object) -> None:
        """After an operator OpenMP's threads spin for a while, and would slow any others by half.

        The team keeps its size, since a change restarts threads.
        """
        if parallel := _openmp():
            parallel(work, words.buffer_info()[0], self.thread_limit(), 0)
        else:
            super().run_short(work, words, threads, holds)

    def run_long(self, work: Work, words: array, threads: int, holds: object) -> None:
        # OpenMP may have tied this thread to one core, and new threads would inherit that.
        is_bound = usable_cores() == 1 < threads and _BINDING & os.environ.keys()
        (self.run_short if is_bound else super().run_long)(work, words, threads, holds)

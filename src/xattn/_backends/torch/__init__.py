"""PyTorch: the fused kernel where it keeps the contract, and in-place tiles elsewhere."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp

from xattn._backends.base import Backend
from xattn._backends.torch import derivatives, fused, operators, passes
from xattn._backends.torch.ops import (
    DenseOps,
    autocasting,
    no_autocast,
    to_host,
    traced,
    transformed,
)
from xattn._backends.torch.storage import TorchStorage
from xattn._call import Array, Call
from xattn._core.backward import Gradients
from xattn._core.forward import forward
from xattn._core.ops import Ops
from xattn._shapes import Sizes

_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


class TorchBackend(Backend):
    storage = TorchStorage()

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def unify(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Autocast leaves a mix of float32 and 16-bit tensors behind; all follow the first."""
        first = next(iter(arrays.values()))
        if not autocasting(first) or first.dtype not in _FLOATS[:3]:
            return arrays
        return {n: x.to(first.dtype) if x.dtype in _FLOATS[:3] else x for n, x in arrays.items()}

    def device(self, x: Array) -> Any:
        return x.device

    def same_device(self, first: Array, others: list[Array]) -> bool:
        return [x.device for x in others] == [first.device] * len(others)

    def is_float(self, dtype: Any) -> bool:
        return dtype in _FLOATS

    def kind(self, x: Array) -> str:
        if isinstance(x, np.ndarray):
            return super().kind(x)
        if x.dtype in _FLOATS or x.dtype == torch.bool:
            return "bool" if x.dtype == torch.bool else "float"
        return "other" if x.dtype.is_floating_point or x.dtype.is_complex else "int"

    def accept(self, name: str, value: Any) -> Array:
        if torch.compiler.is_compiling() and not self.owns(value):
            x = torch.as_tensor(value)
            return torch.as_tensor(value, dtype=torch.float64) if x.is_floating_point() else x
        return super().accept(name, value)

    def beside(self, x: Array, like: Array) -> Array:
        if isinstance(x, np.ndarray):
            # A copy, since PyTorch takes neither read-only arrays nor negative strides.
            widened = {"u": np.int64, "V": np.float32}.get(x.dtype.kind, x.dtype.newbyteorder("="))
            x = torch.from_numpy(np.array(x, dtype=widened, order="C"))
        return x.to(like.device)

    def int32(self, value: int, like: Array) -> Array:
        return torch.full((), value, dtype=torch.int32, device=like.device)

    def clamp(self, x: Array, low: int, high: int) -> Array:
        return x.long().clamp(low, high)  # the bounds may be symbolic

    def on_cpu(self, x: Array) -> bool:
        return x.is_cpu and not (traced() or transformed() or x.requires_grad)

    def to_host(self, x: Array) -> np.ndarray | None:
        return to_host(x)

    def fresh_seed(self, like: Array) -> Any:
        return torch.randint(2**62, (), device=like.device)

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        return no_autocast(like)

    def dense_ops(self, like: Array) -> Ops:
        return DenseOps(like)

    def project(self, x: Array, w: Array) -> Array:
        # PyTorch sums 16-bit products in float32 by itself.
        return super().project(x, w) if x.dtype == torch.float32 and not autocasting(x) else x @ w

    def _fuses(self, call: Call, implementation: str, need_lse: bool) -> bool:
        if implementation not in ("auto", "fused"):
            return False
        obstacle = fused.obstacle(call, need_lse)
        if obstacle is not None and implementation == "fused":
            raise ValueError(f'implementation="fused" is ruled out: {obstacle}. Use "auto"')
        return obstacle is None

    def shortcut(self, given: Call, sizes: Sizes, implementation: str) -> Array:
        """Reshaping to a call's axes and back costs as much as the kernel does on short input."""
        if (
            given.q.is_cpu
            and not (traced() or transformed() or autocasting(given.q))
            and not derivatives.recorded(given)
            and self._fuses(given, implementation, False)
        ):
            return fused.as_given(given, sizes)
        return None

    def attend(self, call: Call, implementation: str, need_lse: bool) -> tuple[Array, ...]:
        # With no keys there is no tile through which autograd could reach q.
        if implementation == "dense" and call.k.shape[-2]:
            with no_autocast(call.q):
                return forward(call, DenseOps(call.q))
        fuse = self._fuses(call, implementation, need_lse)
        if fuse and not call.q.is_cpu and not transformed():
            out = fused.as_one_kernel(call)
            if out is not None:
                return out, None
        if torch.compiler.is_compiling():
            from xattn._backends.torch.compiled import attend

            return attend(fuse, *call.spec, *call[1:])
        if traced() or transformed() or derivatives.recorded(call):
            return derivatives.attend(call, fuse)
        return passes.run_forward(call, fuse)

    def pull_back(
        self,
        call: Call,
        implementation: str,
        results: tuple[Array, ...],
        d_out: Array,
        d_lse: Array,
        wanted: Collection[str],
    ) -> Gradients:
        fuse = self._fuses(call, implementation, True)
        engine = operators if torch.compiler.is_compiling() else derivatives
        return engine.pull_back(call, fuse, results, d_out, d_lse, wanted)


BACKEND = TorchBackend(xp)

"""Runs a kernel on tensors, by the route that autograd, a transform or a compiler can follow."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Result
from xattn._core.ops import Ops
from xattn._core.passes import Pass
from xattn._frameworks.execution import Execution, T
from xattn._frameworks.torch import derivatives, inference, modes, operators
from xattn._frameworks.torch.ops import DenseOps, TiledOps
from xattn._kernels import table, tiling
from xattn._kernels.base import Request

_CPU = tiling.Budget(queries=256, keys=512, scores=2**19, fewest_queries=64, grain=256)


class TorchExecution(Execution):
    def attend(self, call: Call, request: Request) -> Result:
        if type(call.q) is not torch.Tensor and modes.is_distributed(call.q):
            from xattn._frameworks.torch import dtensor

            return dtensor.attend(self.attend, call, request)
        traced, watched = modes.traced(), modes.transformed() or modes.recorded(call)
        if not (traced or watched):
            return table.forward(call, request)
        if traced and modes.constant(modes.exporting_onnx):
            from xattn._frameworks.torch import onnx

            return onnx.attend(call, request)
        # With no keys there is no tile through which autograd could reach q.
        if table.choose(call, request).is_differentiable and call.k.shape[-2]:
            return table.forward(call, request)
        request = request._replace(for_backward=request.for_backward or watched)
        if torch.compiler.is_dynamo_compiling():
            from xattn._frameworks.torch.compiled import attend

            return Result(*attend(*operators.FORWARD.pack(call, request)))
        by_operator = traced and not modes.transformed()
        return (operators if by_operator else derivatives).attend(call, request)

    def pull_back(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        if modes.is_distributed(call.q):
            from xattn._frameworks.torch import dtensor

            return dtensor.run_pass(self.pull_back, pass_, call, given, request)
        route = operators if torch.compiler.is_compiling() else derivatives
        return route.pull_back(pass_, call, given, request)

    def run(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        if modes.is_distributed(call.q):
            from xattn._frameworks.torch import dtensor

            return dtensor.run_pass(self.run, pass_, call, given, request)
        traced, transformed = modes.traced(), modes.transformed()
        if traced or transformed or modes.recorded(call):
            tensors: dict[str, Any] = call.arrays()
            call = call.with_arrays({name: x.detach() for name, x in tensors.items()})
        request = request._replace(need_lse=True)
        if not (traced or transformed):
            return table.run(pass_, call, given, request)
        if traced and modes.constant(modes.exporting_onnx):
            return pass_.run(call, given, DenseOps(call.q))
        table.choose(call, request, pass_)  # a refusal comes now, not when the program runs
        return inference.run(pass_, call, given, request)

    def unless_differentiated(
        self, fast: Callable[[Call], Array], plain: Callable[[Call], Array], call: Call
    ) -> Array:
        # torch.compile starts again if a gradient is wanted later. Other tracers' programs do not.
        is_final = modes.exporting() or not torch.compiler.is_compiling()
        watched = modes.transformed() or modes.recorded(call) or (is_final and modes.traced())
        return plain(call) if watched else fast(call)

    def dense_ops(self, like: Array) -> Ops:
        if modes.is_distributed(like):
            from xattn._frameworks.torch.dtensor import DistributedOps

            return DistributedOps(like)
        return DenseOps(like)

    def tiled_ops(self, call: Call, platform: str | None) -> Ops:
        budget = _CPU if platform == "cpu" else tiling.ACCELERATOR
        return TiledOps(call.q, tiling.choose_tiles(call, budget))

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        return modes.no_autocast(like)

    def constant(self, function: Callable[[], T]) -> T:
        return modes.constant(function)

    def is_transforming(self) -> bool:
        return modes.transformed()

    def rewrites_python(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def project(self, x: Array, w: Array) -> Array:
        # PyTorch sums 16-bit products in float32 by itself.
        is_plain = x.dtype == torch.float32 and not modes.autocasting(x)
        return super().project(x, w) if is_plain else x @ w

"""The core as the framework's own array operations. These two take every call."""

from collections.abc import Collection

from xattn._core.backward import backward
from xattn._core.call import Array, Call, Gradients, Result
from xattn._core.forward import forward
from xattn._core.ops import Ops
from xattn._kernels.base import Kernel, Request


class Tiled(Kernel):
    name = "tiled"

    def ops(self, call: Call, request: Request) -> Ops:
        return request.framework.execution.tiled_ops(call, request.platform)

    def forward(self, call: Call, request: Request) -> Result:
        with request.framework.execution.exact(call.q):
            return forward(call, self.ops(call, request))

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        with request.framework.execution.exact(call.q):
            return backward(call, result, d_out, d_log_sum, wanted, self.ops(call, request))


class Dense(Tiled):
    """One tile, so its memory is quadratic in length."""

    name = "dense"
    is_differentiable = True

    def ops(self, call: Call, request: Request) -> Ops:
        return request.framework.execution.dense_ops(call.q)

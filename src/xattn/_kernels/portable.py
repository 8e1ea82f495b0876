"""The core as the framework's own array operations. "tiled" takes every pass of every call."""

from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._core.ops import Ops
from xattn._core.passes import Pass
from xattn._kernels.base import TYPICAL_TILE, Kernel, Request, Runner


class Tiled(Kernel):
    name = "tiled"

    def ops(self, call: Call, request: Request) -> Ops:
        return request.framework.execution.tiled_ops(call, request.platform)

    def tile_shape(self, call: Call, request: Request) -> tuple[int, int] | None:
        return TYPICAL_TILE

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        def run(call: Call, given: Arrays) -> Arrays:
            with request.framework.execution.exact(call.q):
                return pass_.run(call, given, self.ops(call, request))

        return run


class Dense(Tiled):
    """One tile, so its memory is quadratic in length."""

    name = "dense"
    is_differentiable = True

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        return None if call.block_table is None else "it would gather every page"

    def ops(self, call: Call, request: Request) -> Ops:
        return request.framework.execution.dense_ops(call.q)

    def tile_shape(self, call: Call, request: Request) -> None:
        return None

"""`Execution`: how one library runs a kernel, and gives it a gradient. The default is eager."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Result
from xattn._core.ops import Ops
from xattn._core.passes import Pass
from xattn._frameworks.eager import EagerOps
from xattn._kernels import table, tiling
from xattn._kernels.base import Request

if TYPE_CHECKING:
    from xattn._frameworks.base import Framework

T = TypeVar("T")

_CPU = tiling.Budget(queries=256, keys=1024, scores=2**18, fewest_queries=64, grain=128)


class Execution:
    def __init__(self, framework: "Framework") -> None:
        self.framework = framework

    def attend(self, call: Call, request: Request) -> Result:
        """The forward pass of the table's kernel, such that the framework can differentiate it."""
        return table.forward(call, request)

    def pull_back(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        """A `backward_pass` by itself, such that the framework can differentiate it."""
        return table.backward(pass_, call, given, request)

    def run(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
        """Every output of a pass of `WITHOUT_GRADIENT`, as constants to differentiation."""
        return table.run(pass_, call, given, request._replace(need_lse=True))

    def unless_differentiated(
        self, fast: Callable[[Call], Array], plain: Callable[[Call], Array], call: Call
    ) -> Array:
        """``fast(call)``, or the equal ``plain(call)`` if a derivative may be asked for."""
        return fast(call)

    def dense_ops(self, like: Array) -> Ops:
        framework = self.framework
        return Ops(framework.xp, framework.work_dtype(like), framework.device(like))

    def tiled_ops(self, call: Call, platform: str | None) -> Ops:
        framework, q, on_cpu = self.framework, call.q, platform == "cpu"
        tiles = tiling.choose_tiles(call, _CPU if on_cpu else tiling.ACCELERATOR)
        dtype, device = framework.work_dtype(q), framework.device(q)
        return EagerOps(framework.xp, dtype, device, tiles, framework.to_host, on_cpu)

    def exact(self, like: Array) -> AbstractContextManager[Any]:
        """A context in which arithmetic keeps its dtype, and infinities raise no warning."""
        return np.errstate(all="ignore")

    def jit(self, function: Callable[..., T], static: int) -> Callable[..., T]:
        """``function`` compiled, if the framework needs that. ``static`` arguments come first."""
        return function

    def constant(self, function: Callable[[], T]) -> T:
        """``function()``: a fact about the machine, which a compiler must not trace."""
        return function()

    def is_transforming(self) -> bool:
        """Whether a derivative beyond plain reverse mode, or a map, may be under way."""
        return False

    def rewrites_python(self) -> bool:
        """Whether a compiler is interpreting this very code, as ``torch.compile`` does."""
        return False

    def project(self, x: Array, w: Array) -> Array:
        """``x @ w`` in the dtype of ``x``, summed in at least float32."""
        ops = self.dense_ops(x)
        with self.exact(x):
            return ops.cast(ops.matmul(ops.cast(x, ops.dtype), ops.cast(w, ops.dtype)), x.dtype)

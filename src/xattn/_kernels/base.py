"""What a kernel is, and what it is told about a call beyond the arrays."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from xattn._core.call import Array, Call, Gradients, Result

if TYPE_CHECKING:
    from xattn._frameworks.base import Framework


class Request(NamedTuple):
    framework: "Framework"
    implementation: str  # as the user gave it
    platform: str | None  # "cpu", "cuda" and so on; None until JAX's compiler knows
    need_lse: bool = False
    # xattn's backward pass will read the result, so `out` stays in the working precision.
    for_backward: bool = False
    exporting: bool = False  # the program must run without xattn


class Kernel:
    name: str
    # The framework differentiates `forward` by itself. Otherwise it is given `backward`.
    is_differentiable = False
    gives_lse = True  # otherwise `Result.row_max` and `Result.log_sum` mean nothing

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
        """Why the kernel cannot take the call, if it cannot."""
        return None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        """Why a later kernel of the table should have a call that this one can take."""
        return None

    def forward(self, call: Call, request: Request) -> Result:
        raise NotImplementedError

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        """Gradients in the working precision, each shaped like its array."""
        raise NotImplementedError

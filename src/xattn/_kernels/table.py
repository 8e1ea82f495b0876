"""The ordered table of kernels, and the one rule that picks from it."""

from typing import NamedTuple

from xattn._core.call import Call
from xattn._kernels.base import Kernel, Request
from xattn._kernels.cudnn import Cudnn
from xattn._kernels.llvm import Llvm
from xattn._kernels.portable import Dense, Tiled
from xattn._kernels.sdpa import Sdpa
from xattn._kernels.triton import Triton, WithoutTriton

_FUSED = Sdpa(), Cudnn(), Llvm(), Triton()
_PORTABLE = Tiled(), Dense()

# What each value of ``implementation`` tries, in order.
TABLE: dict[str, tuple[Kernel, ...]] = {
    "auto": (*_FUSED, _PORTABLE[0]),
    "fused": (*_FUSED, WithoutTriton()),
    **{kernel.name: (kernel,) for kernel in (*_FUSED, *_PORTABLE)},
}


class Choice(NamedTuple):
    kernel: Kernel | None
    skipped: dict[str, str]  # the kernels that come first, and why each did not get the call


def consider(call: Call, request: Request) -> Choice:
    """The first kernel that can take the call. One that would rather not is the last resort."""
    skipped: dict[str, str] = {}
    reluctant = None
    for kernel in TABLE[request.implementation]:
        reason = kernel.unsupported_reason(call, request)
        if reason is None and request.implementation != kernel.name:
            reason = kernel.avoid_reason(call, request)
            reluctant = reluctant or kernel
        if reason is None:
            return Choice(kernel, skipped)
        skipped[kernel.name] = reason
    if reluctant is not None:
        del skipped[reluctant.name]
    return Choice(reluctant, skipped)


def choose(call: Call, request: Request) -> Kernel:
    kernel, skipped = consider(call, request)
    if kernel is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
        raise ValueError(
            f'implementation="{request.implementation}" cannot take this call '
            f'({reasons.removeprefix(f"{request.implementation}: ")}). Use "auto"'
        )
    return kernel

"""The ordered table of kernels, and the one rule that picks from it. `run` is the way in."""

from typing import NamedTuple

from xattn._core.array import Arrays, Shape
from xattn._core.call import Call, Result
from xattn._core.passes import FORWARD, Pass
from xattn._kernels.base import Kernel, Replay, Request, Runner
from xattn._kernels.cudnn import Cudnn
from xattn._kernels.llvm import Llvm
from xattn._kernels.portable import Dense, Tiled
from xattn._kernels.sdpa import Sdpa
from xattn._kernels.triton import Triton, WithoutTriton
from xattn._memo import Memo

_FUSED = Sdpa(), Cudnn(), Llvm(), Triton()

# What each value of ``implementation`` tries, in order.
TABLE: dict[str, tuple[Kernel, ...]] = {
    "auto": (*_FUSED, Tiled()),
    "fused": (*_FUSED, WithoutTriton()),
    **{kernel.name: (kernel,) for kernel in (*_FUSED, Tiled(), Dense())},
}


class Choice(NamedTuple):
    kernel: Kernel | None
    skipped: dict[str, str]  # the kernels that come first, and why each did not get the call

    def or_raise(self, request: Request) -> Kernel:
        if self.kernel is None:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in self.skipped.items())
            raise ValueError(
                f'implementation="{request.implementation}" cannot take this call '
                f'({reasons.removeprefix(f"{request.implementation}: ")}). Use "auto"'
            )
        return self.kernel


class _Answers:
    """What the kernels have said of one kind of call, by their names."""

    def __init__(self) -> None:
        self.refusals: dict[str, str | None] = {}
        self.runners: dict[str, Runner] = {}

    def consider(self, pass_: Pass, call: Call, request: Request) -> Choice:
        """The first kernel that can take the call. One that would rather not is the last resort."""
        skipped: dict[str, str] = {}
        reluctant = None
        for kernel in TABLE[request.implementation]:
            name = kernel.name
            if name not in self.refusals:
                self.refusals[name] = kernel.unsupported_reason(pass_, call, request)
            reason = self.refusals[name] or kernel.misfit_reason(call, request)
            if reason is None and request.implementation != name:
                reason = kernel.avoid_reason(call, request)
                reluctant = reluctant or kernel
            if reason is None:
                return Choice(kernel, skipped)
            skipped[name] = reason
        if reluctant is not None:
            del skipped[reluctant.name]
        return Choice(reluctant, skipped)

    def prepare(
        self, pass_: Pass, call: Call, given: Arrays, request: Request
    ) -> tuple[Kernel, Runner]:
        kernel = self.consider(pass_, call, request).or_raise(request)
        if kernel.name not in self.runners:
            self.runners[kernel.name] = kernel.prepare(pass_, call, given, request)
        return kernel, self.runners[kernel.name]


answers_by_kind: Memo[_Answers] = Memo()


def _answers(pass_: Pass, call: Call, arrays: Arrays, request: Request) -> _Answers:
    """A kind of call is all that `Kernel` lets a lasting answer depend on."""
    types = request.framework.describe(arrays.values())
    if types is None:
        return _Answers()
    head_sizes = call.q.shape[-1], call.v.shape[-1]
    kind = pass_, request, tuple(arrays), types, head_sizes, call.spec.settings(), call.is_packed()
    return answers_by_kind.get(kind) or answers_by_kind.keep(kind, _Answers())


def consider(call: Call, request: Request, pass_: Pass = FORWARD) -> Choice:
    return _answers(pass_, call, call.arrays(), request).consider(pass_, call, request)


def choose(call: Call, request: Request, pass_: Pass = FORWARD) -> Kernel:
    return consider(call, request, pass_).or_raise(request)


def run(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    """The outputs of the pass, from the table's kernel. ``given`` holds its other inputs."""
    arrays = call.arrays() | given
    request.framework.check_memory(arrays.values())
    _, runner = _answers(pass_, call, arrays, request).prepare(pass_, call, given, request)
    return runner(call, given)


def forward(call: Call, request: Request) -> Result:
    return Result(**run(FORWARD, call, {}, request))


def prepare_replay(call: Call, request: Request, out_shape: Shape) -> Replay | None:
    """The chosen kernel's replay, if the choice holds for every offset, length and k."""
    answers = _answers(FORWARD, call, call.arrays(), request)
    chosen, runner = answers.prepare(FORWARD, call, {}, request)
    kernels = TABLE[request.implementation]
    for earlier in kernels[: kernels.index(chosen)]:
        if not (answers.refusals[earlier.name] or earlier.avoid_reason(call, request)):
            return None
    return chosen.replay(runner, call, out_shape)


def backward(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    """`run` for a `backward_pass`, which not every call has."""
    call.check_differentiable()
    return run(pass_, call, given, request)

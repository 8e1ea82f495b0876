"""The core, compiled into CUDA kernels for PyTorch."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

from xattn._core.array import Arrays, Shape
from xattn._core.call import MOST_KEYS, Call
from xattn._core.passes import Pass
from xattn._kernels.base import TYPICAL_TILE, Kernel, Replay, Request, Runner
from xattn._kernels.heads import heads_apart_if_needed
from xattn._kernels.portable import Tiled

_MOST_HEAD_SIZE = 256


@cache
def _install_problem() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    is_recent = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)
    return None if is_recent else f"it needs Triton 3.6 or later, not {triton.__version__}"


@cache
def has_recent_gpus() -> bool:
    """Whether every GPU is NVIDIA's, and Ampere or later."""
    import torch

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return torch.version.hip is None and all(major >= 8 for major, _ in capabilities)


@cache
def _can_build() -> bool:
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    return bool(os.getenv("CC") or shutil.which("gcc") or shutil.which("clang")) and header.exists()


def _gpu_problem() -> str | None:
    if not has_recent_gpus():
        return "it needs an NVIDIA GPU of compute capability 8"
    no_compiler = "Triton builds its launcher with a C compiler and Python.h, and one is missing"
    return _install_problem() or (None if _can_build() else no_compiler)


def _interpreter_problem() -> str | None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        return "it runs on a GPU, or on a CPU under TRITON_INTERPRET=1"
    if problem := _install_problem():
        return problem
    from xattn._compile.triton.launch import INTERPRETED

    return None if INTERPRETED else "TRITON_INTERPRET=1 was set after Triton was imported"


class Triton(Kernel):
    name = "triton"

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        framework, platform = request.framework, request.platform
        if framework.name != "torch":
            return "it takes PyTorch tensors"
        if platform == "cpu" and request.implementation != self.name:
            return "it runs on a GPU"
        if platform not in ("cuda", "meta", "cpu"):
            return f"it has no kernel for the device {platform}"
        if call.q.dtype == framework.xp.float64:
            return "it has no kernel for the dtype float64"
        if max(call.q.shape[-1], call.v.shape[-1]) > _MOST_HEAD_SIZE:
            return f"it needs head sizes up to {_MOST_HEAD_SIZE}"
        assert framework.native is not None
        problem = None if platform == "cpu" else framework.execution.constant(_gpu_problem)
        return problem or framework.native.unsupported_reason(call)

    def misfit_reason(self, call: Call, request: Request) -> str | None:
        *_, groups, queries, _ = call.q.shape
        if type(queries) is int and groups * queries > MOST_KEYS:  # a block's rows are int32 too
            return f"it takes at most {MOST_KEYS:,} queries in all the heads that share a key head"
        on_cpu = request.platform == "cpu"
        return request.framework.execution.constant(_interpreter_problem) if on_cpu else None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        import torch

        if not torch.are_deterministic_algorithms_enabled():
            return None
        bias, pairs = call.bias, (*call.q.shape[:-1], call.k.shape[-2])
        if call.floats is not None or (bias is not None and bias.shape != pairs):
            return (
                "it sums the gradient of a broadcast bias or a function's array in no fixed order"
            )
        return None

    def tile_shape(self, call: Call, request: Request) -> tuple[int, int] | None:
        return TYPICAL_TILE

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        from xattn._kernels.triton_calls import TritonRunner

        return heads_apart_if_needed(pass_, TritonRunner(pass_, request))

    def replay(self, runner: Runner, call: Call, out_shape: Shape) -> Replay | None:
        from xattn._kernels.triton_calls import TritonRunner

        assert isinstance(runner, TritonRunner)
        return runner.replay(call, out_shape)


class WithoutTriton(Tiled):
    """Keeps "fused" working on a GPU that Triton does not serve, as on Windows."""

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        on_gpu = request.framework.name == "torch" and request.platform in ("cuda", "meta")
        if on_gpu and request.framework.execution.constant(_gpu_problem):
            return None
        return 'it is "fused" only on a GPU that has no Triton'

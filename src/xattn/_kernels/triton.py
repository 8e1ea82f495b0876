"""The core, compiled into CUDA kernels for PyTorch."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Collection
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from xattn._compile.trace import SEGMENT_BOUNDS
from xattn._core.array import Arrays
from xattn._core.call import Array, Call, Gradients, Result, Shape
from xattn._core.passes import FORWARD, Pass, backward_pass
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Kernel, Request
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

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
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
        problem = framework.execution.constant(
            _interpreter_problem if platform == "cpu" else _gpu_problem
        )
        return problem or framework.native.unsupported_reason(call)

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

    def forward(self, call: Call, request: Request) -> Result:
        q, rows, work = call.q, call.q.shape[:-1], request.framework.xp.float32
        out = _new(call, (*rows, call.v.shape[-1]), work if request.for_backward else q.dtype)
        result = Result(out, *(q.new_empty((*rows, 1), dtype=work) for _ in range(2)))
        _run(FORWARD, call, {}, result._asdict())
        return result

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        q, grads = call.q, {name: _new_gradient(call, name) for name in wanted}
        saved = result._asdict() | {"d_out": d_out.to(q.dtype), "d_log_sum": d_log_sum}
        _run(backward_pass(grads), call, saved, {f"d_{name}": x for name, x in grads.items()})
        ops = request.framework.execution.dense_ops(q)
        return {name: ops.sum_like(x, getattr(call, name)).float() for name, x in grads.items()}


class WithoutTriton(Tiled):
    """Keeps "fused" working on a GPU that Triton does not serve, as on Windows."""

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
        on_gpu = request.framework.name == "torch" and request.platform in ("cuda", "meta")
        if on_gpu and request.framework.execution.constant(_gpu_problem):
            return None
        return 'it is "fused" only on a GPU that has no Triton'


def _new(call: Call, shape: Shape, dtype: Any) -> Array:
    from xattn._frameworks.torch.native import result_strides

    return call.q.new_empty_strided(shape, result_strides(shape, call.spec.layout), dtype=dtype)


def _new_gradient(call: Call, name: str) -> Array:
    """Items and rows get their own shares of what they have in common, which are summed later."""
    import torch

    q, shape = call.q, getattr(call, name).shape
    if name in ("q", "k", "v"):
        return _new(call, (*q.shape[:-3], *shape[-3:]), torch.float32)
    if name == "floats":
        # Millions of terms may meet in one number, one by one. In float32 the last would be lost.
        return q.new_zeros(shape, dtype=torch.float64)
    return q.new_zeros(shape if name == "bias" else (*q.shape[:-1], 1), dtype=torch.float32)


def _segment_bounds(call: Call) -> list[Array]:
    """`segment_intervals` of all items at once, since PyTorch sorts and searches by row."""
    import torch

    q_ids, k_ids = call.q_ids[..., 0], call.k_ids[..., 0, :]
    batch = [a if b == 1 else b for a, b in zip(q_ids.shape[:-1], k_ids.shape[:-1], strict=True)]
    q_ids, k_ids = (x.expand(*batch, -1).contiguous() for x in (q_ids, k_ids))
    if k_ids.numel() == 0:
        return [torch.zeros_like(call.q_ids, dtype=torch.int32)] * len(SEGMENT_BOUNDS)
    by_row = SimpleNamespace(
        argsort=torch.argsort,
        searchsorted=torch.searchsorted,
        where=torch.where,
        take=lambda x, indices: x.gather(-1, indices),
        astype=torch.Tensor.to,
        int32=torch.int32,
    )
    return [x[..., None] for x in segment_intervals(q_ids, k_ids, by_row)]


def _run(pass_: Pass, call: Call, given: Arrays, outputs: Arrays) -> None:
    from xattn._compile.triton import launch
    from xattn._frameworks.torch.native import in_memory

    inputs = {name: in_memory(x) for name, x in (call.arrays() | given).items() if x is not None}
    if call.q_ids is not None:
        inputs.update(zip(SEGMENT_BOUNDS, _segment_bounds(call), strict=True))
    launch.run(pass_, call, inputs, outputs)

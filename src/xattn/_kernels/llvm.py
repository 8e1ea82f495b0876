"""The core, compiled into one kernel for the CPU."""

from collections.abc import Collection
from functools import cache
from typing import Any

from xattn._compile.llvm import jit, target
from xattn._compile.llvm.launch import Launch, Output
from xattn._compile.trace import SEGMENT_BOUNDS, Signature
from xattn._core.call import ARRAYS, Array, Call, Gradients, Result
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Kernel, Request

# These are always part of the kernel, so that giving them or not compiles nothing.
_ALWAYS = {"offsets": "int32", "lengths": "int32", "origin": "int32"}


@cache
def _host_problem() -> str | None:
    try:
        host = target.host()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported: {error}"
    return None if host.is_x86 or host.is_arm else f"it has no code for the CPU {host.triple}"


def host_problem() -> str | None:
    return _host_problem()


def _lacks_float16() -> bool:
    return target.host().is_x86 and not target.host().has("f16c")


class Llvm(Kernel):
    name = "llvm"
    is_native = True

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
        framework, constant = request.framework, request.framework.execution.constant
        if framework.native is None:
            return "it takes NumPy, PyTorch and JAX arrays"
        if request.platform != "cpu":
            return f"it runs on the CPU, and the arrays are on {request.platform}"
        if request.exporting:
            return "an exported program cannot hold native code"
        if problem := constant(host_problem):
            return problem
        half = framework.xp.float16
        has_half = call.q.dtype == half or (call.bias is not None and call.bias.dtype == half)
        if has_half and constant(_lacks_float16):
            return "float16 needs a CPU with F16C"
        return framework.native.unsupported_reason(call)

    def forward(self, call: Call, request: Request) -> Result:
        native: Any = request.framework.native
        given, rows = native.dtype_name(call.q), call.q.shape[:-1]
        work = _work_dtype(given)
        column = Output((*rows, 1), work)
        out = Output((*rows, call.v.shape[-1]), work if request.for_backward else given)
        outputs = {"out": out, "row_max": column, "log_sum": column}
        return Result(*_run(call, request, {}, outputs))

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        ops, native = request.framework.execution.dense_ops(call.q), request.framework.native
        assert native is not None
        work, outputs = _work_dtype(native.dtype_name(call.q)), {}
        for name in wanted:
            shape = tuple(getattr(call, name).shape)
            # Threads divide the rows and the keys. What has neither is summed afterwards.
            by_row = name not in ("q", "k", "v") and shape[-1] == 1
            outputs[f"d_{name}"] = Output((*call.q.shape[:-1], 1) if by_row else shape, work)
        saved = result._asdict() | {"d_out": d_out, "d_log_sum": d_log_sum}
        grads = zip(wanted, _run(call, request, saved, outputs), strict=True)
        return {name: ops.sum_like(x, getattr(call, name)) for name, x in grads}


def _work_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _run(call: Call, request: Request, more: dict[str, Array], outputs: dict[str, Output]) -> Any:
    native: Any = request.framework.native
    inputs = {n: x for n, x in zip(ARRAYS, call[1:], strict=True) if x is not None or n in _ALWAYS}
    if call.q_ids is not None:
        bounds = native.for_each_item(segment_intervals, call.q_ids[..., 0], call.k_ids[..., 0, :])
        inputs.update(zip(SEGMENT_BOUNDS, (x[..., None] for x in bounds), strict=True))
    inputs.update(more)
    name_of = native.dtype_name
    work = _work_dtype(name_of(call.q))
    signature = Signature(
        work,
        tuple([(n, _ALWAYS.get(n, work) if x is None else name_of(x)) for n, x in inputs.items()]),
        tuple([(name, output.dtype) for name, output in outputs.items()]),
        ("softcap",) if call.spec.softcap is None else (),
    )
    kernel = jit.compiled(signature, target.host())
    return native.run(Launch(kernel, call.spec, inputs, {"lengths": call.key_limit()}, outputs))

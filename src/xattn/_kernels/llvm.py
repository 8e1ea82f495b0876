"""The core, compiled into one kernel for the CPU."""

from collections.abc import Collection
from functools import cache
from typing import Any

from xattn._compile.llvm import jit, target
from xattn._compile.llvm.jit import host_problem
from xattn._compile.llvm.launch import Launch
from xattn._compile.trace import SEGMENT_BOUNDS, Signature
from xattn._core.call import ARRAYS, Array, Call, Gradients, Result
from xattn._core.passes import FORWARD, backward_pass
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Kernel, Request

_INPUTS = (*ARRAYS, *SEGMENT_BOUNDS, *Result._fields, "d_out", "d_log_sum")


def _lacks_float16() -> bool:
    return target.host().is_x86 and not target.host().has("f16c")


class Llvm(Kernel):
    name = "llvm"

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
        outputs = forward_outputs(call, request)
        return Result(*_run(call, request.framework.native, (), Result._fields, outputs))

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        native: Any = request.framework.native
        work, outputs = _work_dtype(native.dtype_name(call.q)), []
        for name in wanted:
            shape = tuple(getattr(call, name).shape)
            # Threads divide the rows and the keys. What has neither is summed afterwards.
            by_row = name not in ("q", "k", "v", "floats") and shape[-1] == 1
            outputs.append(((*call.q.shape[:-1], 1) if by_row else shape, work))
        names, ops = (
            tuple(f"d_{name}" for name in wanted),
            request.framework.execution.dense_ops(call.q),
        )
        d_out, d_log_sum = (
            x if x is None or x.dtype == call.q.dtype else ops.cast(x, ops.dtype)
            for x in (d_out, d_log_sum)
        )
        grads = zip(
            wanted, _run(call, native, (*result, d_out, d_log_sum), names, outputs), strict=True
        )
        return {name: ops.sum_like(x, getattr(call, name)) for name, x in grads}


def _work_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def forward_outputs(call: Call, request: Request) -> list[Any]:
    """The shape and dtype of each field of the `Result`, or None for one that is not needed."""
    native: Any = request.framework.native
    given, (*rows, _) = native.dtype_name(call.q), call.q.shape
    work = _work_dtype(given)
    out = (*rows, call.v.shape[-1]), work if request.for_backward else given
    column = ((*rows, 1), work) if request.need_lse or request.for_backward else None
    return [out, column, column]


def _run(
    call: Call, native: Any, saved: tuple[Array, ...], names: tuple[str, ...], outputs: Any
) -> Any:
    signature, inputs = bind(call, native, saved, names, outputs)
    return native.run(Launch(jit.compiled(signature, target.host()), call.spec, inputs, outputs))


def bind(
    call: Call, native: Any, saved: tuple[Array, ...], names: tuple[str, ...], outputs: Any
) -> tuple[Signature, list[Array]]:
    """Which kernel a pass needs, and the arrays that it takes."""
    spec, bounds = call.spec, [None] * len(SEGMENT_BOUNDS)
    if call.q_ids is not None:
        ids = call.q_ids[..., 0], call.k_ids[..., 0, :]
        bounds = [x[..., None] for x in native.for_each_item(segment_intervals, *ids)]
    arrays, name_of = [*call[1:], *bounds, *saved], native.dtype_name
    dtypes = tuple([None if x is None else name_of(x) for x in arrays])
    variant = spec.score_mod, spec.mask_mod, call.is_packed()
    signature, places = _signature(dtypes, names, outputs[0][1], spec.softcap is None, *variant)
    return signature, [arrays[n] for n in places]


@cache
def _signature(
    dtypes: tuple[Any, ...],
    outputs: tuple[str, ...],
    first_output_dtype: str,
    uncapped: bool,
    *variant: Any,
) -> tuple[Signature, list[int]]:
    """The kernel's signature, and the places in `_INPUTS` of the arrays that it takes."""
    work = _work_dtype(dtypes[0])
    # These are part of every kernel, so that giving them or not compiles nothing.
    always = {"offsets": "int32", "lengths": "int32", "origin": "int32", "d_log_sum": work}
    inputs = {name: dtype or always.get(name) for name, dtype in zip(_INPUTS, dtypes, strict=False)}
    taken = tuple((name, dtype) for name, dtype in inputs.items() if dtype)
    given = tuple((name, work if n else first_output_dtype) for n, name in enumerate(outputs))
    is_forward = outputs == FORWARD.outputs
    pass_ = FORWARD if is_forward else backward_pass([name[2:] for name in outputs])
    signature = Signature(pass_, work, taken, given, ("softcap",) if uncapped else (), *variant)
    return signature, [_INPUTS.index(name) for name, _ in taken]

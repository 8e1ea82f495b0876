"""The core, compiled into one kernel for the CPU."""

from operator import attrgetter

from xattn._compile.llvm import jit, target, units
from xattn._compile.llvm.jit import host_problem
from xattn._compile.llvm.launch import Launch, Output
from xattn._compile.llvm.target import Unit
from xattn._compile.llvm.tasks import choose_tiling
from xattn._compile.trace import SEGMENT_BOUNDS, Signature
from xattn._core.array import Array, Arrays, Shape
from xattn._core.call import ARRAYS, Call, Growing, Result
from xattn._core.fields import KEYS
from xattn._core.passes import Pass, Schedule, field_of, output_shape
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Kernel, Replay, Request, Runner
from xattn._kernels.heads import heads_apart_if_needed
from xattn._kernels.memory import layout_of

# These are inputs of every kernel, so that giving them or not compiles nothing.
_ALWAYS = "offsets", "lengths", "origin"


def _lacks_float16() -> bool:
    return target.host().is_x86 and not target.host().has("f16c")


def _unit(call: Call, request: Request) -> Unit:
    native = request.framework.native
    assert native is not None
    return units.target_for_call(native.dtype_name(call.q), call.spec.precision).unit


class Llvm(Kernel):
    name = "llvm"

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        framework, constant = request.framework, request.framework.execution.constant
        if framework.native is None:
            return "it takes NumPy, PyTorch and JAX arrays"
        if request.platform != "cpu":
            return f"it runs on the CPU, and the arrays are on {request.platform}"
        if request.exporting:
            return "an exported program cannot hold native code"
        if problem := constant(host_problem):
            return problem
        if constant(_lacks_float16):
            dtypes = [str(x.dtype).removeprefix("torch.") for x in call.arrays().values()]
            for name in "float16", "float8_e4m3fn":
                if name in dtypes:
                    return f"{name} needs a CPU with F16C"
        return framework.native.unsupported_reason(call)

    def unit(self, call: Call, request: Request) -> str:
        return _unit(call, request).name

    def tile_shape(self, call: Call, request: Request) -> tuple[int, int]:
        tiling = choose_tiling(_unit(call, request), Schedule.MERGE)
        return max(1, tiling.rows // max(1, call.q.shape[-3])), tiling.keys  # a group shares rows

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        return heads_apart_if_needed(pass_, _Runner(pass_, call, given, request))

    def replay(self, runner: Runner, call: Call, out_shape: Shape) -> Replay | None:
        return runner.replay(call, out_shape) if isinstance(runner, _Runner) else None


class _Runner:
    """Knows which kernel a kind of call needs, and gives it each call's arrays."""

    def __init__(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> None:
        native = request.framework.native
        assert native is not None
        self.framework, self.native = request.framework, native
        self.adds = pass_.schedule is Schedule.ADD
        self.needed = [name for name in pass_.outputs if request.needs(name)]

        q_dtype = native.dtype_name(call.q)
        work = "float64" if q_dtype == "float64" else "float32"
        dtypes = dict.fromkeys(_ALWAYS, "int32")
        dtypes |= {name: native.dtype_name(x) for name, x in call.arrays().items()}
        self.fields = [name for name in ARRAYS if name in dtypes]
        inputs = [(name, dtypes[name]) for name in self.fields]
        if call.q_ids is not None:
            inputs += [(name, "int32") for name in SEGMENT_BOUNDS]
        for name in pass_.inputs:
            is_like_q = name in given and given[name].dtype == call.q.dtype
            inputs.append((name, q_dtype if is_like_q else work))
        outputs = [(x, q_dtype if request.dtype_of(x) == "input" else work) for x in pass_.outputs]

        self.target = units.target_for_call(q_dtype, call.spec.precision)
        packs_inputs = q_dtype == "bfloat16" and self.target.unit != units.VECTOR
        self.signature = Signature(
            pass_=pass_,
            dtype=work,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            absent=call.spec.absent(),
            score_mod=call.spec.score_mod,
            mask_mod=call.spec.mask_mod,
            packed=call.is_packed(),
            operand_dtype=q_dtype if packs_inputs else None,
        )

    def __call__(self, call: Call, given: Arrays) -> Arrays:
        launch = self._launch(call, given)
        inputs = [x if x is None else self.native.in_memory(x) for x in launch.inputs]
        found = self.native.run(launch._replace(inputs=inputs))
        outputs = dict(zip(self.needed, found, strict=True))
        if not self.adds:
            return outputs
        ops = self.framework.execution.dense_ops(call.q)
        return {name: ops.sum_to(x, output_shape(name, call)) for name, x in outputs.items()}

    def replay(self, call: Call, out_shape: Shape) -> Replay | None:
        relaunch = self.native.relaunch(self._launch(call, {}), out_shape)
        if relaunch is None:
            return None
        get_arrays = attrgetter(*call.arrays())

        def run(call: Call, growing: Growing) -> Result:
            inputs = get_arrays(call)
            if call.q_ids is not None:
                inputs += self._segment_bounds(call)
            return Result(*relaunch(inputs, call.spec, growing))

        return run

    def _launch(self, call: Call, given: Arrays) -> Launch:
        kernel = jit.compiled(self.signature, self.target)
        outputs = [self._output(name, dtype, call) for name, dtype in self.signature.outputs]
        return Launch(kernel, call.spec, call.capacity(), self._inputs(call, given), outputs)

    def _inputs(self, call: Call, given: Arrays) -> list[Array | None]:
        inputs = [getattr(call, name) for name in self.fields]
        inputs += self._segment_bounds(call)
        for x in map(given.get, self.signature.pass_.inputs):
            inputs.append(x if x is None or x.dtype == call.q.dtype else self._widened(x, call))
        return inputs

    def _segment_bounds(self, call: Call) -> tuple[Array, ...]:
        if call.q_ids is None or call.k_ids is None:
            return ()
        ids = call.q_ids[..., 0], call.k_ids[..., 0, :]
        return tuple([x[..., None] for x in self.native.for_each_item(segment_intervals, *ids)])

    def _widened(self, x: Array, call: Call) -> Array:
        return self.framework.cast(x, self.framework.work_dtype(call.q))

    def _output(self, name: str, dtype: str, call: Call) -> Output | None:
        if name not in self.needed:
            return None
        shape = output_shape(name, call)
        if self.adds and shape[-1] == 1 and field_of(name).axes[1] in (None, KEYS):
            # Threads divide the rows and the keys. What has neither is summed afterwards.
            shape = (*call.q.shape[:-1], 1)
        return Output(shape, dtype, layout_of(field_of(name).axes, call.spec.layout))

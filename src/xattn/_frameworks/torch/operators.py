"""The two passes as custom operators, for ``torch.compile``, ``torch.export`` and other tracers.

The compiler sees one node for each pass, so compile time does not grow with the length, and tiles
are still skipped by the values of masks and lengths at run time. A node holds ``implementation``
as the user gave it, so a saved program takes the best kernel of the machine that runs it.
"""

from typing import Any

import torch
from torch import Tensor

from xattn._core import passes
from xattn._core.array import Arrays
from xattn._core.call import DIFFERENTIABLE, FIELDS, Call, Gradients, Result, check_lengths
from xattn._core.fields import DEPTH, KEYS, ROWS, WIDTH
from xattn._frameworks.torch import schema
from xattn._frameworks.torch.ops import work_dtype
from xattn._kernels import table
from xattn._kernels.base import Request
from xattn._kernels.memory import layout_of, result_strides

FORWARD = schema.Schema(own=(), results="(Tensor, Tensor, Tensor)")
_BACKWARD = schema.Schema(
    own=(
        "Tensor out", "Tensor row_max", "Tensor log_sum", "Tensor d_out", "Tensor? d_log_sum",
        "str names",
    ),
    results="Tensor[]",
)  # fmt: skip


def check_sizes(call: Call) -> None:
    """A traced program holds none of the checks, and may be run at any sizes."""
    *heads, rows, depth = call.q.shape
    sizes: dict[str | None, int] = {
        ROWS: rows,
        KEYS: call.k.shape[-2],
        DEPTH: depth,
        WIDTH: call.v.shape[-1],
    }
    check_lengths(rows, call.capacity())
    for name, x in call.arrays().items():
        axes = FIELDS[name].axes
        whole = *heads, *[sizes.get(axis, n) for axis, n in zip(axes, x.shape[-2:], strict=True)]
        if name in call.pools():
            whole = *whole[:-3], call.k.shape[-3], *whole[-2:]
        broadcasts = all(n in (1, m) for n, m in zip(x.shape, whole, strict=True))
        if not broadcasts or (name in ("k", "v") and x.shape[-2:] != whole[-2:]):
            raise ValueError(
                f"the sizes of q, k, v and {name} do not fit together as they did when the program "
                f"was traced; got {[tuple(y.shape) for y in (call.q, call.k, call.v, x)]}"
            )


def new_output(name: str, call: Call, request: Request) -> Tensor:
    """Memory for an output of a pass."""
    shape = passes.output_shape(name, call)
    dtype = call.q.dtype if request.dtype_of(name) == "input" else work_dtype(call.q)
    layout = layout_of(passes.field_of(name).axes, call.spec.layout)
    q: Tensor = call.q
    return q.new_empty_strided(shape, result_strides(shape, layout), dtype=dtype)


def as_promised(x: Tensor, promised: Tensor) -> Tensor:
    """``x`` with the dtype and strides that the compiler has planned for."""
    if x is None:
        return promised.zero_()
    axes = zip(x.shape, x.stride(), promised.stride(), strict=True)
    if x.dtype == promised.dtype and all(size == 1 or a == b for size, a, b in axes):
        return x
    return promised.copy_(x)


@torch.library.custom_op("xattn::attend", mutates_args=(), schema=FORWARD.text())
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, request = FORWARD.unpack(arguments)
    check_sizes(call)
    result = table.forward(call, request._replace(need_lse=True))
    return tuple(map(as_promised, result, _forward_types(*arguments)))


def _forward_types(*arguments: Any) -> tuple[Tensor, ...]:
    call, request = FORWARD.unpack(arguments)
    return tuple([new_output(name, call, request) for name in passes.FORWARD.outputs])


@torch.library.custom_op("xattn::attend_backward", mutates_args=(), schema=_BACKWARD.text())
def _backward(*arguments: Any) -> list[Tensor]:
    # A backward pass runs in grad mode only for create_graph, and a node of a graph turns that off.
    # So this is PyTorch 2.11, about to return a compiled gradient that is detached.
    if torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0:
        raise RuntimeError(
            "torch.compile has no double backward, so create_graph=True would lose the second "
            "derivative of attention. Take it outside torch.compile"
        )
    call, request, *result, d_out, d_log_sum, names = _BACKWARD.unpack(arguments)
    pass_ = passes.backward_pass(names.split())
    given = passes.backward_inputs(Result(*result), d_out, d_log_sum)
    grads = table.backward(pass_, call, given, request._replace(for_backward=True))
    return list(map(as_promised, map(grads.get, pass_.outputs), _backward_types(*arguments)))


def _backward_types(*arguments: Any) -> list[Tensor]:
    call, request, *_, names = _BACKWARD.unpack(arguments)
    return [new_output(name, call, request) for name in passes.backward_pass(names.split()).outputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call, ctx.request = FORWARD.unpack(inputs)
    ctx.spec = call.spec
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(Result(*output).row_max)
    ctx.save_for_backward(*call[1:], *output)


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor, d_log_sum: Tensor) -> tuple[Tensor, ...]:
    *arrays, out, row_max, log_sum = ctx.saved_tensors
    call, result = Call(ctx.spec, *arrays), Result(out, row_max, log_sum)
    names = FORWARD.array_names()[: len(ctx.needs_input_grad)]
    needed = dict(zip(names, ctx.needs_input_grad, strict=True))
    wanted = [name for name in DIFFERENTIABLE if needed.get(name)]
    d_out = torch.zeros_like(result.out) if d_out is None else d_out
    grads = gradients(call, wanted, passes.backward_inputs(result, d_out, d_log_sum), ctx.request)
    return tuple(map(grads.get, names))


_forward.register_fake(_forward_types)
_backward.register_fake(_backward_types)
_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op(
    "xattn::draw_seed",
    mutates_args=(),
    schema="(Tensor like) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**62, (), device=like.device)


_draw_seed.register_fake(lambda like: like.new_empty((), dtype=torch.int64))


def draw_seed(like: Tensor) -> Tensor:
    """An operator, since Inductor rewrites ``randint`` in a way that no checkpoint replays."""
    return _draw_seed(like)


def attend(call: Call, request: Request) -> Result:
    return Result(*_forward(*FORWARD.pack(call, request)))


def pull_back(pass_: passes.Pass, call: Call, given: Arrays, request: Request) -> dict[str, Tensor]:
    inputs = [given.get(name) for name in pass_.inputs]
    names = " ".join([passes.differentiated(name) for name in pass_.outputs])
    grads = _backward(*_BACKWARD.pack(call, request, *inputs, names))
    return dict(zip(pass_.outputs, grads, strict=True))


def gradients(call: Call, wanted: list[str], given: Arrays, request: Request) -> Gradients:
    """`pull_back` as autograd wants it: each gradient has the name and dtype of its array."""
    grads = pull_back(passes.backward_pass(wanted), call, given, request)
    return {name: grads[f"d_{name}"].to(getattr(call, name).dtype) for name in wanted}

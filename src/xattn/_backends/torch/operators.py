"""The passes as custom operators, for ``torch.compile`` and other tracers.

The compiler sees one node for each pass, so compile time does not grow with the length, and tiles
are still skipped by the values of masks and lengths at run time.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from xattn._backends.torch.ops import work_dtype
from xattn._backends.torch.passes import run_backward, run_forward
from xattn._call import DIFFERENTIABLE, Array, Call, Spec
from xattn._core.backward import Gradients

_FIELDS = Call._fields[1:]
_CALL = (
    "SymInt? left, SymInt? right, SymInt offset, SymInt? length, float scale, float? softcap, "
    f"float dropout, {', '.join(f'Tensor? {name}' for name in _FIELDS)}, bool fuse"
)
_SPEC_SIZE = len(Spec._fields)
_CALL_SIZE = _SPEC_SIZE + len(_FIELDS)


def _unpack(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The call, and then the arguments that follow it."""
    call = Call(Spec(*arguments[:_SPEC_SIZE]), *arguments[_SPEC_SIZE:_CALL_SIZE])
    return call, *arguments[_CALL_SIZE:]


@torch.library.custom_op("xattn::forward", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor)")
def _forward(*arguments: Any) -> tuple[Array, ...]:
    call, fuse = _unpack(arguments)
    return tuple(x.to(work_dtype(call.q)).contiguous() for x in run_forward(call, fuse))


@_forward.register_fake
def _forward_types(*arguments: Any) -> tuple[Array, ...]:
    call, _ = _unpack(arguments)
    q, widths = call.q, (call.v.shape[-1], 1)
    return tuple(q.new_empty((*q.shape[:-1], n), dtype=work_dtype(q)) for n in widths)


@torch.library.custom_op(
    "xattn::backward",
    mutates_args=(),
    schema=f"({_CALL}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, str names) -> Tensor[]",
)
def _backward(*arguments: Any) -> list[Array]:
    call, fuse, out, lse, d_out, d_lse, names = _unpack(arguments)
    # The compiler passes zeros for an lse that nothing reads, and the fused kernel takes none.
    if d_lse is not None and d_lse.is_cpu and not d_lse.any():
        d_lse = None
    grads = run_backward(call, fuse, (out, lse), d_out, d_lse, names.split())
    return [grads[name].to(getattr(call, name).dtype).contiguous() for name in names.split()]


@_backward.register_fake
def _backward_types(*arguments: Any) -> list[Array]:
    call, *_, names = _unpack(arguments)
    return [(x := getattr(call, name)).new_empty(x.shape) for name in names.split()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
    call, ctx.fuse = _unpack(inputs)
    ctx.spec = call.spec
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*call[1:], *output)


def _differentiate(ctx: Any, d_out: Array, d_lse: Array) -> tuple[Array, ...]:
    *arrays, out, lse = ctx.saved_tensors
    needed = dict(zip(_FIELDS, ctx.needs_input_grad[_SPEC_SIZE:], strict=False))
    wanted = [name for name in DIFFERENTIABLE if needed[name]]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    grads = pull_back(Call(ctx.spec, *arrays), ctx.fuse, (out, lse), d_out, d_lse, wanted)
    return *[None] * _SPEC_SIZE, *(grads.get(name) for name in _FIELDS), None


_forward.register_autograd(_differentiate, setup_context=_save)


def attend(call: Call, fuse: bool) -> tuple[Array, ...]:
    return _forward(*call.spec, *call[1:], fuse)


def pull_back(
    call: Call,
    fuse: bool,
    results: Sequence[Array],
    d_out: Array,
    d_lse: Array,
    wanted: Collection[str],
) -> Gradients:
    grads = _backward(*call.spec, *call[1:], fuse, *results, d_out, d_lse, " ".join(wanted))
    return dict(zip(wanted, grads, strict=True))

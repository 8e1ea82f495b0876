"""Gives the tiled and fused passes derivatives of any order in PyTorch, in linear memory.

Attention is a sum over strips of queries, and so is each of its derivatives. One autograd function
runs any such `_Pass`, and differentiates it by running another. The forward pass and its first
pullback have fast routes. The others differentiate the core's dense pass, one strip at a time.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from xattn._backends.plan import reach
from xattn._backends.torch import operators
from xattn._backends.torch.ops import DenseOps, TiledOps, no_autocast, traced, work_dtype
from xattn._backends.torch.passes import run_backward, run_forward
from xattn._call import Array, Call, Shape, Spec
from xattn._core.backward import Gradients
from xattn._core.forward import forward
from xattn._tiling import Budget, choose_tiles

_FIELDS = Call._fields[1:]
# Which axes of the scores the last two of a tensor are.
_ROWS, _KEYS, _PAIRS = "rows", "keys", "pairs"
_FIELD_AXES = tuple({"q": _ROWS, "k": _KEYS, "v": _KEYS}.get(name, _PAIRS) for name in _FIELDS)

Tensors = Sequence[Array]


def recorded(call: Call) -> bool:
    """Whether autograd wants to know of this call."""
    return torch.is_grad_enabled() and True in [x.requires_grad for x in call[1:] if x is not None]


class _Pass:
    """A function whose first arguments are the arrays of a call. Any argument may be None."""

    spec: Spec
    in_axes: tuple[str, ...]
    out_axes: tuple[str, ...]

    def result_types(self, tensors: Tensors) -> list[tuple[Shape, Any]]:
        raise NotImplementedError

    def on_strip(self, spec: Spec, tensors: Tensors) -> Tensors:
        """One term of the sum, in differentiable operations."""
        raise NotImplementedError

    def run(self, tensors: Tensors) -> Tensors:
        call = Call(self.spec, *tensors[: len(_FIELDS)])
        scores = 2**20 if call.q.is_cpu else 2**24
        rows = min(max(scores // max(call.key_count(), 1), 16), 256 if call.q.is_cpu else 1024)
        ops = TiledOps(call.q, choose_tiles(call, Budget(rows, 2**40, scores, rows, 1)))
        types = self.result_types(tensors)
        sums = [ops.full(shape, 0.0) for shape, _ in types]
        for block in ops.blocks(call):
            if not block.plan and call.sinks is None:
                continue
            keys = reach(block)
            boxes = {
                _ROWS: block.at_rows(),
                _KEYS: block.at_keys(keys),
                _PAIRS: block.at_pairs(keys),
            }
            slices = [
                None if x is None else ops.take(x.detach(), boxes[axes])
                for x, axes in zip(tensors, self.in_axes, strict=True)
            ]
            strip = _renumber(
                Call(self.spec, *slices[: len(_FIELDS)]), block.rows.start, keys.start
            )
            with torch.enable_grad(), no_autocast(call.q):
                terms = self.on_strip(strip.spec, [*strip[1:], *slices[len(_FIELDS) :]])
            for total, axes, term in zip(sums, self.out_axes, terms, strict=True):
                ops.add_at(total, boxes[axes], term.detach())
        return [total.to(dtype) for total, (_, dtype) in zip(sums, types, strict=True)]


def _renumber(call: Call, row: int, key: int) -> Call:
    """Make slices that start at ``row`` and ``key`` a call of their own."""
    spec = call.spec
    length = None if spec.length is None else spec.length - key
    origin = call.q.new_zeros((), dtype=torch.int32) if call.origin is None else call.origin
    return call._replace(
        spec=spec._replace(offset=spec.offset + row - key, length=length),
        lengths=None if call.lengths is None else call.lengths - key,
        origin=origin + key,
    )


class _Forward(_Pass):
    in_axes, out_axes = _FIELD_AXES, (_ROWS, _ROWS)

    def __init__(self, spec: Spec, fuse: bool) -> None:
        self.spec, self.fuse = spec, fuse

    def result_types(self, tensors: Tensors) -> list[tuple[Shape, Any]]:
        q, _, v = tensors[:3]
        return [((*q.shape[:-1], width), work_dtype(q)) for width in (v.shape[-1], 1)]

    def on_strip(self, spec: Spec, tensors: Tensors) -> Tensors:
        return forward(Call(spec, *tensors), DenseOps(tensors[0]))

    def run(self, tensors: Tensors) -> Tensors:
        run = operators.attend if traced() else run_forward
        results = run(Call(self.spec, *tensors), self.fuse)
        return [x.to(work_dtype(tensors[0])) for x in results]


class _Pullback(_Pass):
    """From a pass's arguments and its results' gradients, to the ``wanted`` arguments' own."""

    def __init__(self, of: _Pass, wanted: Sequence[int]) -> None:
        self.of, self.wanted, self.spec = of, wanted, of.spec
        self.in_axes = of.in_axes + of.out_axes
        self.out_axes = tuple(of.in_axes[n] for n in wanted)

    def result_types(self, tensors: Tensors) -> list[tuple[Shape, Any]]:
        return [(tensors[n].shape, tensors[n].dtype) for n in self.wanted]

    def on_strip(self, spec: Spec, tensors: Tensors) -> Tensors:
        count = len(self.of.in_axes)
        arguments, inputs = _watch(tensors[:count], self.wanted)
        return _grad(self.of.on_strip(spec, arguments), inputs, tensors[count:])


class _Backward(_Pullback):
    """The pullback of `_Forward`. Two more arguments, out and lse, spare it a recomputation."""

    def __init__(self, of: _Forward, wanted: Sequence[int]) -> None:
        super().__init__(of, wanted)
        self.in_axes += of.out_axes
        self.fuse = of.fuse

    def run(self, tensors: Tensors) -> Tensors:
        *arrays, d_out, d_lse, out, lse = tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        names = [_FIELDS[n] for n in self.wanted]
        run = operators.pull_back if traced() else run_backward
        grads = run(Call(self.spec, *arrays), self.fuse, (out, lse), d_out, d_lse, names)
        return [grads[_FIELDS[n]].to(arrays[n].dtype) for n in self.wanted]


class _Pushforward(_Pass):
    """From a pass's arguments and the tangents of the ``moving`` ones, to those of its results."""

    def __init__(self, of: _Pass, moving: Sequence[int]) -> None:
        self.of, self.moving, self.spec = of, moving, of.spec
        self.in_axes = of.in_axes + tuple(of.in_axes[n] for n in moving)
        self.out_axes = of.out_axes

    def result_types(self, tensors: Tensors) -> list[tuple[Shape, Any]]:
        return self.of.result_types(tensors)

    def on_strip(self, spec: Spec, tensors: Tensors) -> Tensors:
        # Forward mode cannot nest, so this transposes the pullback, which is linear.
        count = len(self.of.in_axes)
        arguments, inputs = _watch(tensors[:count], self.moving)
        results = self.of.on_strip(spec, arguments)
        probes = [torch.zeros_like(x, requires_grad=True) for x in results]
        return _grad(_grad(results, inputs, probes), probes, tensors[count:])


def _watch(tensors: Tensors, which: Sequence[int]) -> tuple[Tensors, Tensors]:
    """All the tensors, with new graph nodes for those at ``which``; and those nodes."""
    watched = list(tensors)
    for n in which:
        x = tensors[n]
        watched[n] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
    return watched, [watched[n] for n in which]


def _grad(results: Tensors, inputs: Tensors, gradients: Tensors) -> Tensors:
    live = [
        (x, gradient.to(x.dtype))
        for x, gradient in zip(results, gradients, strict=False)
        if gradient is not None and x.requires_grad
    ]
    if not live:
        return [torch.zeros_like(x) for x in inputs]
    results, gradients = zip(*live, strict=True)
    return torch.autograd.grad(
        results, inputs, gradients, create_graph=True, materialize_grads=True
    )


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(job: _Pass, *tensors: Array) -> tuple[Array, ...]:
        # Autograd forbids in-place changes to a result that it knows to be a view.
        return tuple(x.detach() for x in job.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        ctx.job, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors, *(output if isinstance(ctx.job, _Forward) else ()))

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> tuple[Array, ...]:
        job, count, saved = ctx.job, len(ctx.job.in_axes), ctx.saved_tensors
        wanted = [n for n in range(count) if ctx.needs_input_grad[n + 1]]
        pullback = _Backward(job, wanted) if isinstance(job, _Forward) else _Pullback(job, wanted)
        found = _Run.apply(
            pullback, *saved[:count], *gradients, *(x.detach() for x in saved[count:])
        )
        by_place = dict(zip(wanted, found, strict=True))
        return None, *(by_place.get(n) for n in range(count))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array) -> tuple[Array, ...]:
        tensors = ctx.saved_tensors[: len(tangents)]
        moving = [n for n, t in enumerate(tangents) if t is not None and t.is_floating_point()]
        return _Run.apply(_Pushforward(ctx.job, moving), *tensors, *(tangents[n] for n in moving))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: _Pass, *tensors: Array) -> tuple[Any, Any]:
        """The mapped axis is one more batch axis. Floats span it, so each item has its gradient."""

        def leading(x: Array, axis: int | None) -> Array:
            if x is None or axis is not None:
                return x if x is None else x.movedim(axis, 0)
            return x.expand(info.batch_size, *x.shape) if x.is_floating_point() else x[None]

        results = _Run.apply(job, *map(leading, tensors, axes[1:]))
        return results, (0,) * len(results)


def attend(call: Call, fuse: bool) -> tuple[Array, ...]:
    return _Run.apply(_Forward(call.spec, fuse), *call[1:])


def pull_back(
    call: Call, fuse: bool, results: Tensors, d_out: Array, d_lse: Array, wanted: Collection[str]
) -> Gradients:
    job = _Backward(_Forward(call.spec, fuse), [_FIELDS.index(name) for name in wanted])
    grads = _Run.apply(job, *call[1:], d_out, d_lse, *(x.detach() for x in results))
    return dict(zip(wanted, grads, strict=True))

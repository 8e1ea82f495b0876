"""Gives any kernel derivatives of any order in PyTorch, in linear memory.

Attention is a sum over strips of queries, and so is each of its derivatives. One autograd function
runs any such `_StripSum`, and differentiates it by running another. The forward pass and its first
pullback are the kernel's. The others differentiate the core's dense pass, one strip at a time.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xattn._core.array import Arrays, Shape, Shapes
from xattn._core.call import ARRAYS, FIELDS, Call, Result, Spec
from xattn._core.fields import DEPTH, KEYS, ROWS, TABLE, WIDTH, Axes
from xattn._core.forward import forward
from xattn._core.ops import Block, MapBody, Ops
from xattn._core.passes import Pass, backward_inputs, backward_pass, differentiated
from xattn._frameworks.plan import visited_keys
from xattn._frameworks.torch import operators
from xattn._frameworks.torch.modes import is_wrapper, no_autocast, traced
from xattn._frameworks.torch.ops import DenseOps, TiledOps, work_dtype
from xattn._kernels import table, tiling
from xattn._kernels.base import Request

# Which axes of the scores the last two of a tensor are.
_ROWS, _KEYS, _PAIRS, _NEITHER = "rows", "keys", "pairs", "neither"
_BY_AXES: dict[Axes, str] = {
    (ROWS, DEPTH): _ROWS,
    (KEYS, DEPTH): _KEYS,
    (KEYS, WIDTH): _KEYS,
    (None, TABLE): _NEITHER,
}
_ARRAY_AXES = tuple(_BY_AXES.get(field.axes, _PAIRS) for field in FIELDS.values())

Tensors = Sequence[Tensor]
Types = list[tuple[Shape, torch.dtype]]


class _StripOps(DenseOps):
    """One tile, on arrays that are already cut to it. ``block`` says where it lies."""

    def __init__(self, like: Tensor, block: Block) -> None:
        super().__init__(like)
        self.block = block

    def map_rows(self, call: Call, body: MapBody, outputs: Shapes) -> Arrays:
        return body(self.block)


def _strips(call: Call) -> tiling.TileShape:
    """A strip meets all its keys in one tile, so it has fewer rows where there are more keys."""
    most_scores, most_rows = (2**20, 256) if call.q.device.type == "cpu" else (2**24, 1024)
    rows = min(max(most_scores // max(call.key_count(), 1), 16), most_rows)
    budget = tiling.Budget(rows, keys=2**40, scores=most_scores, fewest_queries=rows, grain=1)
    return tiling.choose_tiles(call, budget)


class _StripSum:
    """A function whose first arguments are the arrays of a call. Any argument may be None."""

    spec: Spec
    in_axes: tuple[str, ...]
    out_axes: tuple[str, ...]

    def result_types(self, tensors: Tensors) -> Types:
        raise NotImplementedError

    def on_strip(self, spec: Spec, tensors: Tensors, ops: Ops) -> Tensors:
        """One term of the sum, in differentiable operations."""
        raise NotImplementedError

    def run(self, tensors: Tensors) -> Tensors:
        call = Call(self.spec, *tensors[: len(ARRAYS)])
        call.check_differentiable()
        ops = TiledOps(call.q, _strips(call))
        types, spec = self.result_types(tensors), self.spec._replace(length=call.key_limit())
        sums: Tensors = [ops.full(shape, 0.0) for shape, _ in types]
        for block in ops.blocks(call):
            if not block.visits and call.sinks is None:
                continue
            keys = visited_keys(block)
            boxes = {
                _ROWS: block.at_rows(),
                _KEYS: block.at_keys(keys),
                _PAIRS: block.at_pairs(keys),
                _NEITHER: (*block.heads, None, None),
            }
            slices = [
                None if x is None else ops.take(x.detach(), boxes[axes])
                for x, axes in zip(tensors, self.in_axes, strict=True)
            ]
            strip = block._replace(visits=[(keys, call.hides_keys())] if block.visits else [])
            with torch.enable_grad(), no_autocast(call.q):
                terms = self.on_strip(spec, slices, _StripOps(call.q, strip))
            for total, axes, term in zip(sums, self.out_axes, terms, strict=True):
                ops.add_at(total, boxes[axes], term.detach())
        return [total.to(dtype) for total, (_, dtype) in zip(sums, types, strict=True)]


class _Forward(_StripSum):
    in_axes, out_axes = _ARRAY_AXES, (_ROWS,) * len(Result._fields)

    def __init__(self, spec: Spec, request: Request) -> None:
        self.spec, self.request = spec, request._replace(for_backward=True)

    def result_types(self, tensors: Tensors) -> Types:
        q, _, v = tensors[:3]
        return [((*q.shape[:-1], width), work_dtype(q)) for width in (v.shape[-1], 1, 1)]

    def on_strip(self, spec: Spec, tensors: Tensors, ops: Ops) -> Tensors:
        return forward(Call(spec, *tensors), ops)

    def run(self, tensors: Tensors) -> Tensors:
        call, request = Call(self.spec, *tensors), self.request
        result: Tensors = (operators.attend if traced() else table.forward)(call, request)
        return [
            tensors[0].new_zeros(shape, dtype=dtype) if x is None else x.to(dtype)
            for x, (shape, dtype) in zip(result, self.result_types(tensors), strict=True)
        ]


class _Pullback(_StripSum):
    """From a pass's arguments and its results' gradients, to the ``wanted`` arguments' own."""

    def __init__(self, of: _StripSum, wanted: Sequence[int]) -> None:
        self.of, self.wanted, self.spec = of, wanted, of.spec
        self.in_axes = of.in_axes + of.out_axes
        self.out_axes = tuple(of.in_axes[n] for n in wanted)

    def result_types(self, tensors: Tensors) -> Types:
        return [(tensors[n].shape, tensors[n].dtype) for n in self.wanted]

    def on_strip(self, spec: Spec, tensors: Tensors, ops: Ops) -> Tensors:
        count = len(self.of.in_axes)
        arguments, inputs = _watch(tensors[:count], self.wanted)
        return _grad(self.of.on_strip(spec, arguments, ops), inputs, tensors[count:])


class _Backward(_Pullback):
    """The pullback of `_Forward`. Its result, as three more arguments, spares a recomputation."""

    def __init__(
        self, of: _Forward, wanted: Sequence[int], dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(of, wanted)
        self.in_axes += of.out_axes
        self.request, self.dtype = of.request._replace(rounds_gradients=dtype is None), dtype

    def result_types(self, tensors: Tensors) -> Types:
        return [(shape, self.dtype or dtype) for shape, dtype in super().result_types(tensors)]

    def run(self, tensors: Tensors) -> Tensors:
        arrays, results = len(ARRAYS), len(Result._fields)
        call, result = Call(self.spec, *tensors[:arrays]), Result(*tensors[-results:])
        d_out, _, d_log_sum = tensors[arrays:-results]
        d_out = torch.zeros_like(result.out) if d_out is None else d_out
        pass_ = backward_pass([ARRAYS[n] for n in self.wanted])
        by_operator = traced() or is_wrapper(d_out) or is_wrapper(d_log_sum)  # which unwraps them
        run = operators.pull_back if by_operator else table.backward
        given = backward_inputs(result, d_out, d_log_sum)
        grads: dict[str, Tensor] = run(pass_, call, given, self.request)
        types = zip(pass_.outputs, self.result_types(tensors), strict=True)
        return [grads.pop(name).to(dtype) for name, (_, dtype) in types]


class _Pushforward(_StripSum):
    """From a pass's arguments and the tangents of the ``moving`` ones, to those of its results."""

    def __init__(self, of: _StripSum, moving: Sequence[int]) -> None:
        self.of, self.moving, self.spec = of, moving, of.spec
        self.in_axes = of.in_axes + tuple(of.in_axes[n] for n in moving)
        self.out_axes = of.out_axes

    def result_types(self, tensors: Tensors) -> Types:
        return self.of.result_types(tensors)

    def on_strip(self, spec: Spec, tensors: Tensors, ops: Ops) -> Tensors:
        # Forward mode cannot nest, so this transposes the pullback, which is linear.
        count = len(self.of.in_axes)
        arguments, inputs = _watch(tensors[:count], self.moving)
        results = self.of.on_strip(spec, arguments, ops)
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
    def forward(job: _StripSum, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Autograd forbids in-place changes to a result that it knows to be a view.
        return tuple(x.detach() for x in job.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.job, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors, *(output if isinstance(ctx.job, _Forward) else ()))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        job, count, saved = ctx.job, len(ctx.job.in_axes), ctx.saved_tensors
        wanted = [n for n in range(count) if ctx.needs_input_grad[n + 1]]
        pullback = _Backward(job, wanted) if isinstance(job, _Forward) else _Pullback(job, wanted)
        found = _Run.apply(
            pullback, *saved[:count], *gradients, *(x.detach() for x in saved[count:])
        )
        by_place = dict(zip(wanted, found, strict=True))
        return None, *(by_place.get(n) for n in range(count))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        tensors = ctx.saved_tensors[: len(tangents)]
        moving = [n for n, t in enumerate(tangents) if t is not None and t.is_floating_point()]
        return _Run.apply(_Pushforward(ctx.job, moving), *tensors, *(tangents[n] for n in moving))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: _StripSum, *tensors: Tensor) -> tuple[Any, Any]:
        """The mapped axis is one more batch axis. Floats span it, so each item has its gradient."""

        def leading(x: Tensor, axis: int | None) -> Tensor:
            if x is None or axis is not None:
                return x if x is None else x.movedim(axis, 0)
            return x.expand(info.batch_size, *x.shape) if x.is_floating_point() else x[None]

        results = _Run.apply(job, *map(leading, tensors, axes[1:]))
        return results, (0,) * len(results)


# PyTorch would work this out again at every call.
vars(_Run.forward)["__signature__"] = inspect.signature(_Run.forward)


def attend(call: Call, request: Request) -> Result:
    return Result(*_Run.apply(_Forward(call.spec, request), *call[1:]))


def pull_back(pass_: Pass, call: Call, given: dict[str, Tensor], request: Request) -> Arrays:
    places = [ARRAYS.index(differentiated(name)) for name in pass_.outputs]
    job = _Backward(_Forward(call.spec, request), places, work_dtype(call.q))
    gradients = given["d_out"], None, given.get("d_log_sum")  # of the fields of `Result`
    result = [given[name].detach() for name in Result._fields]
    return dict(zip(pass_.outputs, _Run.apply(job, *call[1:], *gradients, *result), strict=True))

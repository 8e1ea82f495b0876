"""Gives the Triton kernels of a pass their tensors."""

from types import SimpleNamespace

import torch
from torch import Tensor

from xattn._compile.trace import SEGMENT_BOUNDS
from xattn._compile.triton import launch
from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._core.fields import DEPTH, KEYS, TABLE, WIDTH
from xattn._core.passes import Pass, Schedule, field_of, output_shape
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Request
from xattn._kernels.memory import result_strides


def run(pass_: Pass, request: Request, call: Call, given: Arrays) -> Arrays:
    framework, native = request.framework, request.framework.native
    assert native is not None
    inputs = call.arrays() | given
    if "d_out" in inputs:  # it is a factor of products, like q
        inputs["d_out"] = framework.cast(inputs["d_out"], call.q.dtype)
    inputs = {name: native.in_memory(x) for name, x in inputs.items()}
    if call.q_ids is not None:
        inputs.update(zip(SEGMENT_BOUNDS, _segment_bounds(call.q_ids, call.k_ids), strict=True))
    adds = pass_.schedule is Schedule.ADD
    outputs = {name: _new_output(name, call, request, adds) for name in pass_.outputs}
    launch.run(pass_, call, inputs, outputs)
    if not adds:
        return outputs
    ops = framework.execution.dense_ops(call.q)
    sums = {name: ops.sum_to(x, output_shape(name, call)) for name, x in outputs.items()}
    return {name: ops.cast(x, _dtype(name, call, request)) for name, x in sums.items()}


def _dtype(output: str, call: Call, request: Request) -> torch.dtype:
    return call.q.dtype if request.dtype_of(output) == "input" else torch.float32


def _new_output(name: str, call: Call, request: Request, adds: bool) -> Tensor:
    """Items and rows get their own shares of what they have in common, which are summed later."""
    q: Tensor = call.q
    shape, columns = output_shape(name, call), field_of(name).axes[1]
    dtype = _dtype(name, call, request)
    if columns in (DEPTH, WIDTH):
        shape = (*q.shape[:-3], *shape[-3:])
        return q.new_empty_strided(shape, result_strides(shape, call.spec.layout), dtype=dtype)
    if columns == TABLE:
        # Millions of terms may meet in one number, one by one. In float32 the last would be lost.
        return q.new_zeros(shape, dtype=torch.float64)
    new = q.new_zeros if adds else q.new_empty
    return new(shape if columns == KEYS else (*q.shape[:-1], 1), dtype=dtype)


def _segment_bounds(q_ids: Tensor, k_ids: Tensor) -> list[Tensor]:
    """`segment_intervals` of all items at once, since PyTorch sorts and searches by row."""
    if k_ids.numel() == 0 or q_ids.numel() == 0:
        return [torch.zeros_like(q_ids, dtype=torch.int32)] * len(SEGMENT_BOUNDS)
    q_ids, k_ids = q_ids[..., 0], k_ids[..., 0, :]
    batch = [a if b == 1 else b for a, b in zip(q_ids.shape[:-1], k_ids.shape[:-1], strict=True)]
    q_ids, k_ids = (x.expand(*batch, -1).contiguous() for x in (q_ids, k_ids))
    by_row = SimpleNamespace(
        argsort=torch.argsort,
        searchsorted=torch.searchsorted,
        where=torch.where,
        take=lambda x, indices: x.gather(-1, indices),
        astype=torch.Tensor.to,
        int32=torch.int32,
    )
    return [x[..., None] for x in segment_intervals(q_ids, k_ids, by_row)]

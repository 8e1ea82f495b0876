"""Gives the Triton kernels of a pass their tensors."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from xattn._compile.trace import SEGMENT_BOUNDS
from xattn._compile.triton.plan import Plan, make_plan, plan_key
from xattn._core.array import Arrays, Shape
from xattn._core.call import Call, Growing, Result
from xattn._core.fields import DEPTH, KEYS, TABLE, WIDTH
from xattn._core.passes import Pass, Schedule, field_of, output_shape
from xattn._core.visibility import segment_intervals
from xattn._kernels.base import Replay, Request
from xattn._kernels.memory import dense_strides, result_strides
from xattn._memo import Memo


class _Output(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    zeroed: bool

    def allocate(self, device: torch.device) -> Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        return x.zero_() if self.zeroed else x


class TritonRunner:
    """Runs a pass for one kind of call, and keeps the plan for each set of shapes."""

    def __init__(self, pass_: Pass, request: Request) -> None:
        self.pass_, self.request, self.adds = pass_, request, pass_.schedule is Schedule.ADD
        self.plans: Memo[tuple[Plan, dict[str, _Output]]] = Memo()

    def __call__(self, call: Call, given: Arrays) -> Arrays:
        inputs = self._inputs(call, given)
        key = plan_key(call, inputs)
        plan, types = self.plans.get(key) or self.plans.keep(key, self._plan(call, inputs))
        outputs = {name: x.allocate(call.q.device) for name, x in types.items()}
        plan.run(call, inputs, outputs)
        if not self.adds:
            return outputs
        ops = self.request.framework.execution.dense_ops(call.q)
        sums: dict[str, Tensor] = {
            name: ops.sum_to(x, output_shape(name, call)) for name, x in outputs.items()
        }
        return {name: x.float() if x.dtype == torch.float64 else x for name, x in sums.items()}

    def replay(self, call: Call, out_shape: Shape) -> Replay:
        """It gives the arrays the axes of a call by their strides, and runs as ever."""
        tensors: dict[str, Tensor] = call.arrays()
        first = {name: (x.shape, x.stride()) for name, x in tensors.items()}
        out_strides = dense_strides(out_shape, list(range(len(out_shape))))

        def run(call: Call, growing: Growing) -> Result:
            geometry = first | dict(growing)
            views = {name: getattr(call, name).as_strided(*x) for name, x in geometry.items()}
            outputs: dict[str, Tensor] = self(call.with_arrays(views), {})
            out, *others = outputs.values()
            return Result(out.as_strided(out_shape, out_strides), *others)

        return run

    def _inputs(self, call: Call, given: Arrays) -> Arrays:
        framework, inputs = self.request.framework, call.arrays() | given
        assert framework.native is not None
        if "d_out" in inputs:  # it is a factor of products, like q
            inputs["d_out"] = framework.cast(inputs["d_out"], call.q.dtype)
        inputs = {name: framework.native.in_memory(x) for name, x in inputs.items()}
        if call.q_ids is not None:
            inputs.update(zip(SEGMENT_BOUNDS, _segment_bounds(call.q_ids, call.k_ids), strict=True))
        return inputs

    def _plan(self, call: Call, inputs: Arrays) -> tuple[Plan, dict[str, _Output]]:
        types = {name: self._output(name, call) for name in self.pass_.outputs}
        hollow = {name: x.allocate(torch.device("meta")) for name, x in types.items()}
        return make_plan(self.pass_, call, inputs, hollow), types

    def _output(self, name: str, call: Call) -> _Output:
        """Items and rows get their own shares of what they have in common, to be summed later."""
        shape, columns = output_shape(name, call), field_of(name).axes[1]
        dtype = call.q.dtype if self.request.dtype_of(name) == "input" else torch.float32
        if columns in (DEPTH, WIDTH):
            shares = (*call.q.shape[:-3], *shape[-3:])
            if self.request.rounds_gradients and shares == shape:
                dtype = call.q.dtype
            return _Output(shares, result_strides(shares, call.spec.layout), dtype, zeroed=False)
        if columns == TABLE:
            # Millions of terms may meet in one number, one by one. float32 would lose the last.
            dtype = torch.float64
        elif columns != KEYS:
            shape = (*call.q.shape[:-1], 1)
        return _Output(shape, result_strides(shape, "bhsd"), dtype, zeroed=self.adds)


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

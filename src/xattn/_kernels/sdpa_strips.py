"""The walk behind `sdpa.SdpaStrips`: few, wide strips, masked only where they hide a pair."""

from collections.abc import Collection

import torch

from xattn._core import backward as core_backward
from xattn._core import forward as core_forward
from xattn._core.call import Array, Call, Gradients, Result
from xattn._core.ops import Block, Span
from xattn._core.visibility import hidden_pairs
from xattn._frameworks.plan import reach
from xattn._frameworks.torch.ops import TiledOps
from xattn._kernels import tiling
from xattn._kernels.sdpa_calls import Tile, sdpa, sdpa_backward

_ALL = 2**40
_BUDGET = tiling.Budget(queries=2048, keys=_ALL, scores=_ALL, fewest_queries=512, grain=_ALL)


def _ops(call: Call) -> TiledOps:
    heads = tuple(n or 1 for n in call.q.shape[:-2])
    return TiledOps(call.q, tiling.choose_tiles(call, _BUDGET)._replace(heads=heads))


def _strip(call: Call, block: Block, keys: Span, ops: TiledOps) -> Tile:
    """Without lse, results cannot be merged, so one tile spans all the keys that a block sees."""
    q, (k, v) = (
        ops.take(call.q, block.at_rows()),
        (ops.take(x, block.at_keys(keys)) for x in call[2:4]),
    )
    bias = None if call.bias is None else ops.take(call.bias, block.at_pairs(keys))
    is_edge = len(block.plan) > 1 or block.plan[0][1]
    hidden = hidden_pairs(call, block, keys, ops) if is_edge else None
    if hidden is None:
        return Tile(q, k, v, call.spec.scale, False, bias)
    additive = torch.where(hidden, -torch.inf, q.new_zeros(()) if bias is None else bias)
    return Tile(q, k, v, call.spec.scale, False, additive, hidden.all(-1, keepdim=True))


def forward(call: Call) -> Result:
    ops, out = _ops(call), call.q.new_zeros(call.q.shape)
    for block in ops.blocks(call):
        if block.plan:
            ops.take(out, block.at_rows()).copy_(sdpa(_strip(call, block, reach(block), ops)))
    return Result(out)


def backward(call: Call, d_out: Array, wanted: Collection[str]) -> Gradients:
    if call.scale is not None or "bias" in wanted:  # SDPA has no gradient for these here
        ops = TiledOps(call.q, tiling.choose_tiles(call, tiling.ACCELERATOR))
        return core_backward.backward(
            call, core_forward.forward(call, ops), d_out, None, wanted, ops
        )
    ops = _ops(call)
    grads = ops.zero_gradients(call, wanted)
    for block in ops.blocks(call):
        if block.plan:
            keys, rows = reach(block), block.at_rows()
            parts = sdpa_backward(
                _strip(call, block, keys, ops), ops.take(d_out, rows).to(call.q.dtype)
            )
            for name, part in zip("qkv", parts, strict=True):
                if name in wanted:
                    ops.add_at(grads[name], rows if name == "q" else block.at_keys(keys), part)
    return grads

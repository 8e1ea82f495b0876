"""Forward and backward on plain tensors: by the fused kernel if it is sound, else by the core."""

from collections.abc import Collection, Sequence

from xattn._backends.torch import fused, kernels
from xattn._backends.torch.ops import TiledOps, no_autocast
from xattn._call import Array, Call
from xattn._core.backward import Gradients, backward
from xattn._core.forward import forward
from xattn._tiling import ACCELERATOR, Budget, choose_tiles

_CPU = Budget(queries=256, keys=512, scores=2**21, fewest_queries=64, grain=256)


def _tiled_ops(call: Call) -> TiledOps:
    return TiledOps(call.q, choose_tiles(call, _CPU if call.q.is_cpu else ACCELERATOR))


def run_forward(call: Call, fuse: bool) -> tuple[Array, ...]:
    with no_autocast(call.q):
        results = fused.forward(call) if fuse else None
        return results or forward(call, _tiled_ops(call))


def run_backward(
    call: Call,
    fuse: bool,
    results: Sequence[Array],
    d_out: Array,
    d_lse: Array,
    wanted: Collection[str],
) -> Gradients:
    out, lse = results
    with no_autocast(call.q):
        if fuse and d_lse is None and all(name in ("q", "k", "v") for name in wanted):
            grads = fused.backward(call, out, lse, d_out)
            if grads is not None:
                return grads
        if fuse and not kernels.gives_lse(call.q):
            out, lse = forward(call, _tiled_ops(call))
        return backward(call, out, lse, d_out, d_lse, wanted, _tiled_ops(call))

"""Runs a fused kernel on just the keys that each block of queries sees.

That gives windows, padding and packed documents both skipping and fusion. The kernels let hidden
NaN through. On the CPU, where looking is free, `forward` and `backward` give None when that may
have happened, and the core does the call instead.
"""

import torch

from xattn._backends.plan import reach
from xattn._backends.torch import kernels
from xattn._backends.torch.kernels import Tile
from xattn._backends.torch.ops import TiledOps, is_finite, no_autocast
from xattn._call import Array, Call
from xattn._core.backward import Gradients
from xattn._core.ops import Block, Span
from xattn._core.softmax import combine, no_keys, normalise, reopen, with_sinks
from xattn._core.visibility import hidden_pairs, key_interval
from xattn._tiling import Budget, Tiles, choose_tiles, forced

_ALL = 2**40
_CPU = Budget(queries=256, keys=_ALL, scores=_ALL, fewest_queries=64, grain=1024)
_GPU = Budget(queries=2048, keys=_ALL, scores=_ALL, fewest_queries=512, grain=_ALL)
_WORTH_A_KERNEL = 2**19  # scores


def gives_lse(call: Call) -> bool:
    return call.q.is_cpu


@torch.compiler.assume_constant_result
def _cuda_has_kernels(index: int) -> bool:
    """Whether SDPA has a linear-memory kernel for every tile, and is allowed to use it."""
    cuda = torch.backends.cuda
    enabled = cuda.mem_efficient_sdp_enabled() and cuda.flash_sdp_enabled()
    return enabled and torch.cuda.get_device_capability(index)[0] >= 8


def obstacle(call: Call, need_lse: bool) -> str | None:
    """What rules the kernels out, if anything does."""
    q = call.q
    if call.spec.softcap is not None or call.alibi is not None or call.streams is not None:
        name = "softcap" if call.spec.softcap else "dropout" if call.alibi is None else "alibi"
        return f"PyTorch's kernels cannot keep the contract with {name}"
    if q.shape[-1] != call.v.shape[-1] or q.shape[-1] == 0:
        return "PyTorch's kernels need head sizes D == Dv, above 0"
    if call.spec.scale <= 0:
        return "PyTorch's kernels need a scale above 0"
    if gives_lse(call):
        return None
    if need_lse or call.sinks is not None:
        return f"on a GPU, SDPA gives no lse for {'return_lse' if need_lse else 'sinks'}"
    if q.dtype == torch.float64:
        return "on a GPU, SDPA has no kernel for the dtype float64"
    if call.bias is not None and call.bias.dtype != q.dtype:
        return "on a GPU, SDPA needs a bias of q's dtype"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return "on a GPU, SDPA needs a head size D that is a multiple of 8, up to 256"
    if q.is_cuda and not _cuda_has_kernels(q.device.index):
        return "SDPA's kernels are switched off, or need a GPU of compute capability 8"
    if not (q.is_cuda or q.is_meta):
        return f"there is no kernel for the device {q.device.type}"
    return None


def _single_tile(call: Call) -> Tile | None:
    """The call as one kernel call with no mask, where it is one."""
    spec, k, v, rows = call.spec, call.k, call.v, call.q.shape[-2]
    if call.rules() or call.sinks is not None or 0 in call.q.shape:
        return None
    first, last, count = spec.offset, spec.offset + rows - 1, call.key_count()
    start, stop = key_interval(spec, first, last, count)
    low, high = key_interval(spec, last, first, count)
    causal = high != stop
    if start >= stop or low != start or (causal and first + spec.right != start):
        return None
    if stop - start != k.shape[-2]:
        k, v = k[..., start:stop, :], v[..., start:stop, :]
    return Tile(call.q, k, v, spec.scale, bool(causal))


def as_one_kernel(call: Call) -> Array:
    """``out`` straight from SDPA and its own backward pass, or None if the call needs a mask."""
    tile = _single_tile(call)
    with no_autocast(call.q):
        return None if tile is None else kernels.sdpa(tile)


class _Walk:
    """The tiles of a call, as the kernels take them."""

    def __init__(self, call: Call) -> None:
        self.call, self.ops = call, TiledOps(call.q, self._tiles(call))
        self.masks: dict[tuple[int, int, int], tuple[Array, Array]] = {}

    @staticmethod
    def _tiles(call: Call) -> Tiles:
        spec, rules, (*heads, rows, _) = call.spec, call.rules(), call.q.shape
        tiles = choose_tiles(call, _CPU if call.q.is_cpu else _GPU)
        if gives_lse(call) and not rules and spec.left is None and not forced():
            if spec.right is None or spec.offset + spec.right >= 0:
                # The keys before the diagonal, then the kernel's own causal mode.
                return Tiles(tuple(heads), max(rows, 1), _ALL, 1)
        # Items with different rules are planned apart, once each fills a kernel call.
        work = heads[-2] * heads[-1] * tiles.queries * call.key_count()
        apart = call.q.is_cpu and work >= _WORTH_A_KERNEL
        batch = [
            1 if apart and any(x.shape[axis] > 1 for x in rules) else size
            for axis, size in enumerate(heads[:-2])
        ]
        return tiles._replace(heads=(*batch, *heads[-2:]))

    def spans(self, block: Block) -> list[tuple[Span, bool]]:
        if gives_lse(self.call) or len(block.plan) < 2:
            return block.plan
        # Without lse, results cannot be merged, so one call spans them all.
        return [(reach(block), True)]

    def tile(self, block: Block, keys: Span, edge: bool, dtype: torch.dtype) -> Tile:
        call, ops, spec, rows = self.call, self.ops, self.call.spec, block.rows
        q = ops.take(call.q, block.at_rows()).to(dtype)
        k, v = (ops.take(x, block.at_keys(keys)).to(dtype) for x in (call.k, call.v))
        tile = Tile(q, k, v, spec.scale, False)
        if call.rules():
            return Tile(*tile[:5], *self._mask(block, keys, edge))
        if not edge:
            return tile
        lead = spec.offset + rows.start - keys.start
        diagonal = spec.right is not None and lead + spec.right == 0
        if diagonal and (spec.left is None or lead + rows.size - 1 <= spec.left):
            return tile._replace(causal=True)
        geometry = rows.size, keys.size, lead  # the same all along a window
        if geometry not in self.masks:
            self.masks = {geometry: self._mask(block, keys, edge)}
        return Tile(*tile[:5], *self.masks[geometry])

    def _mask(self, block: Block, keys: Span, edge: bool) -> tuple[Array, Array]:
        call, ops = self.call, self.ops
        dtype = ops.dtype if gives_lse(call) else call.q.dtype
        bias = None if call.bias is None else ops.take(call.bias, block.at_pairs(keys)).to(dtype)
        hidden = hidden_pairs(call, block, keys, ops) if edge else None
        if hidden is None:
            return bias, None
        if bias is None:
            bias = torch.zeros((), dtype=dtype, device=ops.device)
        empty = hidden.all(-1, keepdim=True)
        return torch.where(hidden, -torch.inf, bias), empty if ops.maybe_any(empty) else None


def forward(call: Call) -> tuple[Array, ...] | None:
    """``(out, lse)``; lse is meaningless unless the device `gives_lse`."""
    zero_lse = False

    def run(tile: Tile) -> tuple[Array, Array]:
        nonlocal zero_lse
        if not gives_lse(call):
            return kernels.sdpa(tile), tile.q.new_zeros((*tile.q.shape[:-1], 1))
        out, lse = kernels.cpu_forward(tile)
        zero_lse = zero_lse or not lse.all()
        return out, lse

    def attend(block: Block) -> tuple[Array, Array]:
        ops = walk.ops
        parts = [run(walk.tile(block, *span, call.q.dtype)) for span in walk.spans(block)]
        if len(parts) == 1 and call.sinks is None:
            return parts[0]
        total = no_keys(ops.take(call.q, block.at_rows()).shape[:-1], call.v.shape[-1], ops)
        for out, lse in parts:
            total = combine(total, reopen(out, lse, ops), ops)
        if call.sinks is not None:
            total = with_sinks(total, ops.load(call.sinks, block.at_rows()), ops)
        return normalise(total, ops)

    single = _single_tile(call)
    if single is None:
        walk = _Walk(call)
        results = walk.ops.map_rows(call, attend, (call.v.shape[-1], 1))
    else:
        results = run(single)
    if not call.q.is_cpu:
        return results
    # The kernel takes a short row of NaN for an empty one, and reports an lse of exactly 0.
    if zero_lse and (_holds_nan(call.bias) or not (is_finite(call.q) and is_finite(call.k))):
        return None
    return results if is_finite(results[0]) else None


def _holds_nan(x: Array) -> bool:
    return x is not None and x.numel() > 0 and bool(x.amax().isnan())


def backward(call: Call, out: Array, lse: Array, d_out: Array) -> Gradients | None:
    walk = _Walk(call)
    ops = walk.ops
    # The CPU kernel sums 16-bit gradients in 16 bits.
    dtype = ops.dtype if gives_lse(call) else call.q.dtype
    inputs = {"q": call.q, "k": call.k, "v": call.v}
    grads: Gradients = {}
    for block in ops.blocks(call):
        rows = block.at_rows()
        for keys, edge in walk.spans(block):
            tile, d_rows = walk.tile(block, keys, edge, dtype), ops.take(d_out, rows).to(dtype)
            if gives_lse(call):
                parts = kernels.cpu_backward(tile, ops.load(out, rows), ops.load(lse, rows), d_rows)
            else:
                parts = kernels.sdpa_backward(tile, d_rows)
            for (name, x), part in zip(inputs.items(), parts, strict=True):
                if name not in grads and part.shape == x.shape:
                    grads[name] = part.to(ops.dtype)
                    continue
                total = grads[name] if name in grads else ops.full(x.shape, 0.0)
                grads[name] = ops.add_at(total, rows if name == "q" else block.at_keys(keys), part)
    if not grads or (call.q.is_cpu and not all(map(is_finite, grads.values()))):
        return None
    return grads

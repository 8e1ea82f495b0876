"""Runs a fused kernel on just the keys that each block of queries sees.

That gives windows, padding and packed documents both skipping and fusion. The kernels let hidden
NaN through. On the CPU, where looking is free, `forward` and `backward` give None when that may
have happened, and the core does the call instead.
"""

import torch

from xattn._backends.torch import kernels
from xattn._backends.torch.kernels import Tile
from xattn._backends.torch.ops import is_finite, no_autocast
from xattn._backends.torch.walk import KernelWalk
from xattn._call import Array, Call
from xattn._core.backward import Gradients, is_coarse
from xattn._core.ops import Block
from xattn._core.softmax import combine, no_keys, normalise, reopen, with_sinks
from xattn._core.visibility import key_interval
from xattn._shapes import Sizes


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
    if kernels.gives_lse(call.q):
        return None
    if need_lse or call.sinks is not None:
        return f"on a GPU, SDPA gives no lse for {'return_lse' if need_lse else 'sinks'}"
    if q.dtype == torch.float64:
        return "on a GPU, SDPA has no kernel for the dtype float64"
    if call.bias is not None and call.bias.dtype != q.dtype:
        return "on a GPU, SDPA needs a bias of q's dtype"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return "on a GPU, SDPA needs a head size D that is a multiple of 8, up to 256"
    if not q.is_cuda:
        return None if q.is_meta else f"there is no kernel for the device {q.device.type}"
    from xattn._backends.torch.cuda import has_kernels

    if not has_kernels(q.device.index):
        return "SDPA's kernels are switched off, or need a GPU of compute capability 8"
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
    if start >= stop or low != start or (causal and first + (spec.right or 0) != start):
        return None
    if stop - start != k.shape[-2]:
        k, v = k[..., start:stop, :], v[..., start:stop, :]
    return Tile(call.q, k, v, spec.scale, bool(causal))


def as_one_kernel(call: Call) -> Array:
    """``out`` straight from SDPA and its own backward pass, or None if the call needs a mask."""
    tile = _single_tile(call)
    with no_autocast(call.q):
        return None if tile is None else kernels.sdpa(tile)


def as_given(given: Call, sizes: Sizes) -> Array:
    """``out`` from one CPU kernel call on q, k and v in the user's layout, or None."""
    q, k, v = given.q, given.k, given.v
    rank = q.ndim
    if rank > 4 or (rank > 2 and sizes.layout != "bhsd") or 0 in q.stride():
        return None
    tile = _single_tile(given) if q.shape[:-2] == k.shape[:-2] == v.shape[:-2] else None
    if tile is None or not all(map(kernels.has_plain_rows, (q, k, v))):
        return None
    q, k, v = tile[:3] if rank == 4 else [x[(None,) * (4 - rank)] for x in tile[:3]]
    out, lse = kernels.cpu_kernel(tile, q, k, v, None)
    if not _sound(given, out, _has_zero(lse)):
        return None
    return out if rank == 4 else out[(0,) * (4 - rank)]


def _has_zero(lse: Array) -> bool:
    return int(lse.count_nonzero()) < lse.numel()


def _sound(call: Call, out: Array, zero_lse: bool) -> bool:
    """Whether the CPU kernel has neither let hidden NaN through nor lost one that a row sees.

    It takes a short row of NaN scores for an empty row, and gives it an lse of exactly 0.
    """
    if zero_lse:
        bias = call.bias
        bad_bias = bias is not None and bias.numel() > 0 and bias.amax().isnan()
        if bad_bias or not (is_finite(call.q) and is_finite(call.k)):
            return False
    return is_finite(out)


def forward(call: Call) -> tuple[Array, ...] | None:
    """``(out, lse)``; lse is meaningless unless the device `gives_lse`."""
    zero_lse = False

    def run(tile: Tile) -> tuple[Array, Array]:
        nonlocal zero_lse
        if not kernels.gives_lse(call.q):
            return kernels.sdpa(tile), tile.q.new_zeros((*tile.q.shape[:-1], 1))
        out, lse = kernels.cpu_forward(tile)
        zero_lse = zero_lse or _has_zero(lse)
        return out, lse

    def attend(block: Block) -> tuple[Array, Array]:
        parts = [ops.run(run, block, *span) for span in ops.spans(block)]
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
        ops = KernelWalk(call, slide=True)
        results = ops.map_rows(call, attend, (call.v.shape[-1], 1))
    else:
        results = run(single)
    return results if not call.q.is_cpu or _sound(call, results[0], zero_lse) else None


def backward(call: Call, out: Array, lse: Array, d_out: Array) -> Gradients | None:
    if call.bias is not None and call.q.is_cpu and is_coarse(lse.nan_to_num(neginf=0.0)).any():
        return None
    ops = KernelWalk(call, slide=False)
    # The CPU kernel sums 16-bit gradients in 16 bits.
    dtype = ops.dtype if kernels.gives_lse(call.q) else call.q.dtype
    inputs = {"q": call.q, "k": call.k, "v": call.v}
    grads: Gradients = {}
    for block in ops.blocks(call):
        rows = block.at_rows()
        for keys, edge in ops.spans(block):
            tile, d_rows = ops.tile(block, keys, edge, dtype), ops.take(d_out, rows).to(dtype)
            if kernels.gives_lse(call.q):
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

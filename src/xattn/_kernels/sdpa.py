"""PyTorch's ``scaled_dot_product_attention``, on a whole call that needs no mask array."""

import math
from functools import partial

from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._core.passes import FORWARD, Pass
from xattn._core.visibility import key_interval
from xattn._kernels import library
from xattn._kernels.base import Kernel, Request, Runner
from xattn._kernels.triton import has_recent_gpus

_NOT_ON_CPU = "on a CPU it lets hidden NaN through, and its bits depend on the batch"
_FEW_QUERIES = 64
_MOST_ITEMS = 2**16 - 1  # SDPA's GPU kernels put the batch on an axis of the grid that ends here


class Sdpa(Kernel):
    name = "sdpa"
    is_differentiable = True

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        if request.framework.name != "torch":
            return "it takes PyTorch tensors"
        on_cpu, depth = request.platform == "cpu", call.q.shape[-1]
        if on_cpu and request.implementation == "auto":
            return _NOT_ON_CPU
        if pass_.name not in ("forward", "backward"):
            return f"it has no pass for the {pass_.name}"
        if reason := library.option_reason(call, request, library.PLAIN):
            return reason
        if pass_ != FORWARD or request.for_backward:
            return "it gives only the output, and no lse for xattn's own passes"
        if call.spec.scale <= 0:
            return "it needs a scale above 0"
        if depth != call.v.shape[-1] or depth == 0:
            return "it needs head sizes D == Dv, above 0"
        return None if on_cpu else _gpu_reason(call, request)

    def misfit_reason(self, call: Call, request: Request) -> str | None:
        constant = request.framework.execution.constant
        if request.platform == "cuda" and not constant(_gpu_kernels_are_on):
            return "its kernels are off or not built, or need a GPU of compute capability 8"
        if _unmasked_keys(call) is None:
            return "these lengths and rules need a mask array, and it takes whole calls with none"
        return None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        if request.platform == "cpu":
            return _NOT_ON_CPU
        if request.framework.execution.is_transforming():
            return "it has no forward-mode or second derivative"
        return _slow_on_gpu_reason(call) or library.float16_scale_reason(call, request)

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        return partial(_attend, request)


def _attend(request: Request, call: Call, given: Arrays) -> Arrays:
    from xattn._kernels.sdpa_calls import nan_flags, sdpa

    keys, call = _unmasked_keys(call), library.scaled_in_advance(call, request)
    assert keys is not None
    start, stop, causal = keys
    k, v = call.k[..., start:stop, :], call.v[..., start:stop, :]
    with request.framework.execution.exact(call.q):
        out = sdpa(call.q, k, v, call.spec.scale, causal)
    if request.platform == "cpu":
        # The CPU's kernel takes a row whose scores are all NaN for an empty one, and gives zeros.
        out = out + (nan_flags(call.q) + nan_flags(k[..., :1, :]))
    return {"out": out}


def _unmasked_keys(call: Call) -> tuple[int, int, bool] | None:
    """``(start, stop, is_causal)``, if SDPA needs no mask array for that slice of the keys."""
    spec, rows, count = call.spec, call.q.shape[-2], call.key_count()
    by_position = spec.left is not None or spec.right is not None
    if (by_position and call.offsets is not None) or 0 in call.q.shape:
        return None
    first, last = spec.offset, spec.offset + rows - 1
    start, stop = key_interval(spec, first, last, count)
    low, high = key_interval(spec, last, first, count)
    causal = high != stop
    if start >= stop or low != start or (causal and first + (spec.right or 0) != start):
        return None
    return start, stop, bool(causal)


def _gpu_kernels_are_on() -> bool:
    """Whether SDPA has its kernels of linear memory, and is allowed to use them."""
    import torch

    cuda = torch.backends.cuda
    enabled = cuda.mem_efficient_sdp_enabled() and cuda.flash_sdp_enabled()
    return enabled and cuda.is_flash_attention_available() and has_recent_gpus()


def _gpu_reason(call: Call, request: Request) -> str | None:
    if request.platform not in ("cuda", "meta"):
        return f"it has no kernel for the device {request.platform}"
    if call.q.dtype == request.framework.xp.float64:
        return "on a GPU it has no kernel for the dtype float64"
    if call.q.shape[-1] % 8 or call.q.shape[-1] > 256:
        return "on a GPU it needs a head size D that is a multiple of 8, up to 256"
    return None


def _slow_on_gpu_reason(call: Call) -> str | None:
    *batch, _, _, queries, depth = call.q.shape
    if queries <= _FEW_QUERIES or call.spec.length is not None:
        return (
            "the lengths of decoding change at each step, and its cuDNN kernel plans anew for each"
        )
    if depth > 192:
        return "some cards have no fast backward pass for head sizes above 192"
    if math.prod(batch) > _MOST_ITEMS:
        return f"its fast kernels take at most {_MOST_ITEMS} items"
    return None

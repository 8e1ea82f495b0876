"""PyTorch's ``scaled_dot_product_attention``, on a whole call that needs no mask array."""

import math

from xattn._core.call import Call, Result
from xattn._core.visibility import key_interval
from xattn._kernels.base import Kernel, Request
from xattn._kernels.triton import has_recent_gpus

_SLOW_ON_CPU = "on a CPU it is the faster only in 16 bits, with bfloat16 matrix instructions"
_FEW_QUERIES = 64
_MOST_ITEMS = 2**16 - 1  # SDPA's GPU kernels put the batch on an axis of the grid that ends here


def scaled_in_advance(call: Call, request: Request) -> Call:
    """A library's kernel takes its scale as a number, so one that is an array goes into q."""
    if call.scale is None:
        return call
    cast = request.framework.cast
    return call._replace(
        q=cast(cast(call.q, call.scale.dtype) * call.scale, call.q.dtype), scale=None
    )


def float16_scale_reason(call: Call, request: Request) -> str | None:
    overflows = call.scale is not None and call.q.dtype == request.framework.xp.float16
    return "a scale that is an array could overflow q in float16" if overflows else None


def _gpu_kernels_are_on() -> bool:
    """Whether SDPA has its kernels of linear memory, and is allowed to use them."""
    import torch

    cuda = torch.backends.cuda
    enabled = cuda.mem_efficient_sdp_enabled() and cuda.flash_sdp_enabled()
    return enabled and cuda.is_flash_attention_available() and has_recent_gpus()


def _has_matrix_unit() -> bool:
    """Whether the CPU multiplies bfloat16 matrices in one instruction, as AMX and Arm's do."""
    import torch

    found = torch.cpu.get_capabilities()
    return bool(found.get("amx_bf16") or found.get("bf16"))


def _option_reason(call: Call, request: Request) -> str | None:
    if call.spec.softcap is not None:
        return "it cannot keep the promises with softcap"
    if call.alibi is not None:
        return "it cannot keep the promises with alibi"
    if call.streams is not None:
        return "it cannot keep the promises with dropout"
    if call.sinks is not None:
        return "it cannot keep the promises with sinks"
    if call.spec.score_mod is not None or call.spec.mask_mod is not None:
        return "it takes no score_mod or mask_mod"
    if request.need_lse:
        return "it cannot keep the promises with return_lse or attention_vjp"
    if request.for_backward:
        return "it gives no lse for xattn's own backward pass"
    if call.spec.scale <= 0:
        return "it needs a scale above 0"
    depth = call.q.shape[-1]
    if depth != call.v.shape[-1] or depth == 0:
        return "it needs head sizes D == Dv, above 0"
    return None


def _gpu_reason(call: Call, request: Request) -> str | None:
    q = call.q
    if request.platform not in ("cuda", "meta"):
        return f"it has no kernel for the device {request.platform}"
    if q.dtype == request.framework.xp.float64:
        return "on a GPU it has no kernel for the dtype float64"
    if q.shape[-1] % 8 or q.shape[-1] > 256:
        return "on a GPU it needs a head size D that is a multiple of 8, up to 256"
    if request.platform == "cuda" and not request.framework.execution.constant(_gpu_kernels_are_on):
        return "its kernels are switched off or not built, or need a GPU of compute capability 8"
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


def _unmasked_keys(call: Call) -> tuple[int, int, bool] | None:
    """``(start, stop, is_causal)``, if SDPA needs no mask array for that slice of the keys."""
    spec, rows, count = call.spec, call.q.shape[-2], call.key_count()
    by_position = spec.left is not None or spec.right is not None
    by_array = call.has_patterns() or call.lengths is not None
    if by_array or (by_position and call.offsets is not None) or 0 in call.q.shape:
        return None
    first, last = spec.offset, spec.offset + rows - 1
    start, stop = key_interval(spec, first, last, count)
    low, high = key_interval(spec, last, first, count)
    causal = high != stop
    if start >= stop or low != start or (causal and first + (spec.right or 0) != start):
        return None
    return start, stop, bool(causal)


class Sdpa(Kernel):
    name = "sdpa"
    is_differentiable = True

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
        if request.framework.name != "torch":
            return "it takes PyTorch tensors"
        on_cpu = request.platform == "cpu"
        # The compiled kernel takes these, so the usual call on a CPU is answered at once.
        if on_cpu and request.implementation == "auto" and call.q.dtype.itemsize > 2:
            return _SLOW_ON_CPU
        reason = _option_reason(call, request) or (None if on_cpu else _gpu_reason(call, request))
        if reason is None and _unmasked_keys(call) is None:
            return "these lengths and rules need a mask array, and it takes whole calls with none"
        return reason

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        on_cpu, constant = request.platform == "cpu", request.framework.execution.constant
        if on_cpu and (call.q.dtype.itemsize > 2 or not constant(_has_matrix_unit)):
            return _SLOW_ON_CPU
        from xattn._frameworks.torch import modes

        if modes.transformed():
            return "it has no forward-mode or second derivative"
        if not on_cpu:
            return _slow_on_gpu_reason(call) or float16_scale_reason(call, request)
        if modes.traced() or modes.recorded(call):
            return "on a CPU it keeps the promises only in eager inference"
        if not all(math.isfinite(x.sum(dtype=request.framework.xp.float32)) for x in call[1:4]):
            return "q, k or v is not finite, and it lets hidden NaN through"
        return float16_scale_reason(call, request)

    def forward(self, call: Call, request: Request) -> Result:
        from xattn._kernels.sdpa_calls import sdpa

        keys, call = _unmasked_keys(call), scaled_in_advance(call, request)
        assert keys is not None
        start, stop, causal = keys
        k, v = call.k[..., start:stop, :], call.v[..., start:stop, :]
        with request.framework.execution.exact(call.q):
            out = sdpa(call.q, k, v, call.spec.scale, causal)
        if request.platform != "cpu":
            return Result(out)
        # The CPU's kernel takes a row whose scores are all NaN for an empty one, and gives zeros.
        q_flags, k_flags = ((x.detach() * 0).sum(-1, keepdim=True) for x in (call.q, k[..., :1, :]))
        return Result(out + (q_flags + k_flags))

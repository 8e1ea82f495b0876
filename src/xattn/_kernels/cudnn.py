"""cuDNN's kernel on a whole call, through ``jax.nn.dot_product_attention``."""

from collections.abc import Collection
from math import prod
from typing import Any

from xattn._core.call import Array, Call, Gradients, Result
from xattn._kernels.base import Kernel, Request
from xattn._kernels.sdpa import float16_scale_reason, scaled_in_advance


def _has_kernel() -> bool:
    import jax

    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    return "cuda" in device.client.platform_version.lower() and major.isdigit() and int(major) >= 8


class Cudnn(Kernel):
    """JAX's wrapper has one reverse derivative and few batching rules, so no transform sees it."""

    name = "cudnn"
    gives_lse = False

    def unsupported_reason(self, call: Call, request: Request) -> str | None:
        if request.framework.name != "jax":
            return "it takes JAX arrays"
        if request.platform == "cpu" or not _has_kernel():
            return "it needs an NVIDIA GPU of compute capability 8"
        spec, (rows, depth), keys = call.spec, call.q.shape[-2:], call.k.shape[-2]
        options = {
            "return_lse or attention_vjp": request.need_lse,
            "softcap": spec.softcap is not None,
            "dropout": call.streams is not None,
            "sinks": call.sinks is not None,
            "score_mod": spec.score_mod is not None,
            "mask_mod": spec.mask_mod is not None,
            "alibi": call.alibi is not None,
            "bias": call.bias is not None,
            "mask": call.mask is not None,
            "segment_ids": call.q_ids is not None,
            "kv_lengths": call.lengths is not None,
            "window": spec.right not in (None, 0) or (spec.left is not None and spec.right is None),
            "q_offset": spec.right == 0 and (spec.offset != 0 or call.offsets is not None),
        }
        for name, given in options.items():
            if given:
                return f"it cannot keep the promises with {name}"
        if call.q.dtype.name not in ("float16", "bfloat16"):
            return f"it needs the dtype float16 or bfloat16, not {call.q.dtype}"
        if depth % 8 or depth > 128 or depth != call.v.shape[-1]:
            return "it needs head sizes D == Dv, a multiple of 8 up to 128"
        if 0 in call.q.shape or keys == 0 or (spec.right == 0 and rows > keys):
            return "it needs lengths above 0, and L <= S if causal"
        return None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        if request.exporting:
            return "jax.export does not take its call"
        return float16_scale_reason(call, request)

    def forward(self, call: Call, request: Request) -> Result:
        # This is the very call that the backward pass makes, so that XLA can make it once.
        out = _vjp(call, request, "qkv")[0] if request.for_backward else _attend(call, request)
        unknown = request.framework.xp.zeros((*out.shape[:-1], 1), "float32")
        return Result(out, unknown, unknown)

    def backward(
        self,
        call: Call,
        request: Request,
        result: Result,
        d_out: Array,
        d_log_sum: Array,
        wanted: Collection[str],
    ) -> Gradients:
        (grads,) = _vjp(call, request, wanted)[1](d_out.astype(call.q.dtype))
        return {name: x.astype("float32") for name, x in grads.items()}


def _vjp(call: Call, request: Request, names: Collection[str]) -> Any:
    import jax

    def attend(arrays: dict[str, Array]) -> Array:
        return _attend(call._replace(**arrays), request, even=True)

    return jax.vjp(attend, {name: getattr(call, name) for name in names})


def _attend(call: Call, request: Request, even: bool = False) -> Array:
    """With ``even``, odd lengths are padded, since JAX differentiates only even ones."""
    import jax
    import jax.numpy as jnp

    call = scaled_in_advance(call, request)
    spec, batch, rows, keys = call.spec, call.q.shape[:-4], call.q.shape[-2], call.k.shape[-2]

    def as_bshd(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*batch, *x.shape[-4:]))
        x = x.reshape(prod(batch), -1, *x.shape[-2:]).swapaxes(1, 2)
        return jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) if even and x.shape[1] % 2 else x

    # With L <= S, causality hides the added key by itself.
    shows_padding = even and keys % 2 and spec.right is None
    out = jax.nn.dot_product_attention(
        *map(as_bshd, (call.q, call.k, call.v)),
        scale=spec.scale,
        is_causal=spec.right == 0,
        key_value_seq_lengths=jnp.full(prod(batch), keys, "int32") if shows_padding else None,
        local_window_size=None if spec.left is None else (spec.left, 0),
        implementation="cudnn",
    )
    return out[:, :rows].swapaxes(1, 2).reshape(call.q.shape)

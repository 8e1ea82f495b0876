"""cuDNN's kernel, through ``jax.nn.dot_product_attention``."""

from math import prod

import jax
import jax.numpy as jnp

from xattn._call import Array, Call


def _has_kernel() -> bool:
    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    return "cuda" in device.client.platform_version.lower() and major.isdigit() and int(major) >= 8


def obstacle(call: Call, need_lse: bool) -> str | None:
    """What rules the kernel out, if anything does."""
    spec, (rows, depth), keys = call.spec, call.q.shape[-2:], call.k.shape[-2]
    options = {
        "return_lse": need_lse,
        "softcap": spec.softcap is not None,
        "dropout": call.streams is not None,
        "sinks": call.sinks is not None,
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
            return f"cuDNN's kernel cannot keep the contract with {name}"
    if not _has_kernel():
        return "JAX's fused kernel is cuDNN's, which needs an NVIDIA GPU of compute capability 8"
    if call.q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"cuDNN's kernel needs the dtype float16 or bfloat16, not {call.q.dtype}"
    if depth % 8 or depth > 128 or depth != call.v.shape[-1]:
        return "cuDNN's kernel needs head sizes D == Dv, a multiple of 8 up to 128"
    if 0 in call.q.shape or keys == 0 or (spec.right == 0 and rows > keys):
        return "cuDNN's kernel needs lengths above 0, and L <= S if causal"
    return None


def attend(call: Call) -> Array:
    spec, batch = call.spec, call.q.shape[:-4]

    def as_bshd(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*batch, *x.shape[-4:]))
        return x.reshape(prod(batch), -1, *x.shape[-2:]).swapaxes(1, 2)

    out = jax.nn.dot_product_attention(
        *map(as_bshd, (call.q, call.k, call.v)),
        scale=spec.scale,
        is_causal=spec.right == 0,
        local_window_size=None if spec.left is None else (spec.left, 0),
        implementation="cudnn",
    )
    return out.swapaxes(1, 2).reshape(call.q.shape)

"""cuDNN's kernel on a whole call, through ``jax.nn.dot_product_attention``."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod

from xattn._core.array import Array, Arrays
from xattn._core.call import Call
from xattn._core.passes import FORWARD, Pass, differentiated
from xattn._kernels import library
from xattn._kernels.base import Kernel, Request, Runner


def _has_kernel() -> bool:
    import jax

    device = jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    return "cuda" in device.client.platform_version.lower() and major.isdigit() and int(major) >= 8


class Cudnn(Kernel):
    """JAX's wrapper has one reverse derivative and few batching rules, so no transform sees it."""

    name = "cudnn"
    gives_lse = False

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        if request.framework.name != "jax":
            return "it takes JAX arrays"
        if request.platform == "cpu" or not _has_kernel():
            return "it needs an NVIDIA GPU of compute capability 8"
        if pass_.name not in ("forward", "backward"):
            return f"it has no pass for the {pass_.name}"
        spec, depth = call.spec, call.q.shape[-1]
        if reason := library.option_reason(call, request, library.PLAIN):
            return reason
        if spec.right not in (None, 0) or (spec.left is not None and spec.right is None):
            return "it takes only a causal window"
        if call.q.dtype.name not in ("float16", "bfloat16"):
            return f"it needs the dtype float16 or bfloat16, not {call.q.dtype}"
        if depth % 8 or depth > 128 or depth != call.v.shape[-1]:
            return "it needs head sizes D == Dv, a multiple of 8 up to 128"
        return None

    def misfit_reason(self, call: Call, request: Request) -> str | None:
        spec, rows, keys = call.spec, call.q.shape[-2], call.k.shape[-2]
        if spec.length is not None:
            return "it does not take kv_lengths"
        if spec.right == 0 and (spec.offset != 0 or call.offsets is not None):
            return "it takes only q_offset=0 if causal"
        if 0 in call.q.shape or keys == 0 or (spec.right == 0 and rows > keys):
            return "it needs lengths above 0, and L <= S if causal"
        return None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        if request.exporting:
            return "jax.export does not take its call"
        return library.float16_scale_reason(call, request)

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        if pass_ == FORWARD:
            return partial(_forward, request)
        return partial(_backward, request, pass_.outputs)


def _forward(request: Request, call: Call, given: Arrays) -> Arrays:
    # This is the very call that the backward pass makes, so that XLA can make it once.
    out = _vjp(call, request, "qkv")[0] if request.for_backward else _attend(call, request)
    return {"out": out}


def _backward(request: Request, outputs: tuple[str, ...], call: Call, given: Arrays) -> Arrays:
    cast, (_, pull_back) = request.framework.cast, _vjp(call, request, map(differentiated, outputs))
    (grads,) = pull_back(cast(given["d_out"], call.q.dtype))
    return {name: cast(grads[differentiated(name)], "float32") for name in outputs}


def _vjp(
    call: Call, request: Request, names: Iterable[str]
) -> tuple[Array, Callable[[Array], tuple[Arrays]]]:
    import jax

    def attend(arrays: Arrays) -> Array:
        return _attend(call.with_arrays(arrays), request, even=True)

    return jax.vjp(attend, {name: getattr(call, name) for name in names})


def _attend(call: Call, request: Request, even: bool = False) -> Array:
    """With ``even``, odd lengths are padded, since JAX differentiates only even ones."""
    import jax
    import jax.numpy as jnp

    call = library.scaled_in_advance(call, request)
    spec, batch, rows, keys = call.spec, call.q.shape[:-4], call.q.shape[-2], call.k.shape[-2]

    def as_bshd(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*batch, *x.shape[-4:]))
        x = jnp.reshape(x, (prod(batch), -1, *x.shape[-2:])).swapaxes(1, 2)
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

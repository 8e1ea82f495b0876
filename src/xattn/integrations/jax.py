"""xattn under the name and the conventions of JAX's attention function.

>>> from xattn.integrations.jax import dot_product_attention
"""

from collections.abc import Iterable
from typing import Literal

from xattn._api.attention import attention
from xattn._api.checks.options import is_integer
from xattn._api.keywords import Options
from xattn._text import describe
from xattn.integrations._extras import require

require("jax", "jax")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax import Array  # noqa: E402
from jax.typing import ArrayLike  # noqa: E402

__all__ = ["dot_product_attention"]

_NO_KEY = -0.7 * float(jnp.finfo(jnp.float32).max)  # JAX's residual for a row that sees no key


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Array | tuple[Array, Array]:
    """``jax.nn.dot_product_attention``, run by `xattn.attention`.

    A query that sees no key gives zeros, where JAX averages the hidden values. xattn picks the
    kernel, whatever ``implementation`` says. On a CPU, NaN or inf in a hidden key or value has no
    effect; on a GPU the call may go to cuDNN, where it spreads.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f'implementation must be "xla", "cudnn" or None; got {describe(implementation)}'
        )
    shape = jnp.shape(query)
    q, k, v = _four_axes("query", query), _four_axes("key", key), _four_axes("value", value)
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        sizes = f"{q.shape[0]}, {k.shape[0]} and {v.shape[0]}"
        raise ValueError(f"query, key and value must have one batch size; got {sizes}")

    options = _position_options(local_window_size, bool(is_causal))
    if bias is not None:
        bias = jnp.asarray(bias)
        options["bias"] = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(float)
    if key_value_seq_lengths is not None:
        lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, q)
        options.setdefault("kv_lengths", jnp.clip(lengths, 0, k.shape[1]))
    if query_seq_lengths is not None:
        # Padding is a segment that has no keys.
        lengths = _lengths("query_seq_lengths", query_seq_lengths, q)
        padding = jnp.arange(q.shape[1])[None, :] >= lengths[:, None]
        options["segment_ids"] = padding.astype(jnp.int32), jnp.zeros(k.shape[1], jnp.int32)
    options |= {"mask": mask, "scale": scale, "layout": "bshd"}

    out_shape = (*shape[:-1], v.shape[-1])
    if not return_residual:
        return attention(q, k, v, **options).reshape(out_shape)
    out, lse = attention(q, k, v, return_lse=True, **options)
    residual = jnp.maximum(jax.lax.stop_gradient(lse), _NO_KEY).mT.astype(out.dtype)
    return out.reshape(out_shape), residual.reshape(shape[:-1])


def _four_axes(name: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if x.ndim > 4:
        raise ValueError(
            f"{name} must have shape (B, length, heads, D) or fewer axes; got {x.shape}"
        )
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _lengths(name: str, value: ArrayLike, q: Array) -> Array:
    x = jnp.asarray(value)
    if x.shape != q.shape[:1] or not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers of shape {q.shape[:1]}; got {describe(x)}")
    return x


def _position_options(size: int | tuple[int, int] | None, causal: bool) -> Options:
    """JAX puts the first query at the first key, and lets a side of its window be negative."""
    window = size if size is None or isinstance(size, Iterable) else (size, size)
    if window is None or not all(map(is_integer, window)) or min(window) >= 0:
        return {"causal": causal, "window": window, "q_offset": 0}
    left, right = window
    right = min(right, 0) if causal else right
    if left + right < 0:
        return {"kv_lengths": 0}
    return {"window": (left + right, 0), "q_offset": right}

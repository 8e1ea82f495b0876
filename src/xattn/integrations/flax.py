"""xattn as the ``attention_fn`` of Flax's attention layers, in both nnx and linen.

>>> from flax import nnx
>>> from xattn.integrations.flax import attention_fn
>>> layer = nnx.MultiHeadAttention(4, 32, attention_fn=attention_fn, rngs=nnx.Rngs(0))
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from xattn._api.attention import attend, attention
from xattn._api.checks.call import check_call
from xattn._api.weights import attention_weights
from xattn.integrations._extras import require

require("flax", "jax", "flax")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from flax import linen  # noqa: E402
from flax.linen.dtypes import promote_dtype  # noqa: E402
from jax import Array  # noqa: E402

if TYPE_CHECKING:
    from flax import nnx

__all__ = ["attention_fn"]


# Linen passes only the keywords that this signature names, so it names every one of them.
def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: jax.typing.DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: "linen.Module | nnx.Module | None" = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    **options: Any,
) -> Array:
    """Flax's ``dot_product_attention``, on ``(..., length, heads, D)``, in linear memory.

    ``options`` go to `xattn.attention`, so ``functools.partial(attention_fn, window=(127, 0))``
    gives a layer a window that skips tiles. ``precision`` and ``force_fp32_for_softmax`` change
    nothing, since scores and sums always have at least full float32 precision. A query that sees
    no key gives zeros, where Flax averages the hidden values.
    """
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "xattn cannot use qk_attn_weights_einsum or attn_weights_value_einsum: "
            "remove them from the layer, or keep Flax's own attention_fn"
        )
    query, key, value = promote_dtype(query, key, value, dtype=dtype)
    if is_causal:
        options["causal"] = True
        options.setdefault("q_offset", 0)  # Flax aligns the first tokens
    if mask is not None:
        options["mask"] = jnp.asarray(mask).astype(bool)
        if query.shape[-3] == 1 and ("window" in options or "alibi" in options):
            options.setdefault("q_offset", _last_seen(options["mask"], key.shape[-3]))
    if bias is not None:
        options["bias"] = jnp.asarray(bias)
    options["layout"] = "bshd"

    if module is not None:
        rules = {name: x for name, x in options.items() if name != "implementation"}
        weights = attention_weights(query, key, **rules)
        module.sow(_intermediates(module), "attention_weights", weights)

    if deterministic or dropout_rate == 0:
        return attention(query, key, value, **options)
    if dropout_rng is None:
        raise ValueError("dropout needs dropout_rng; pass one, or deterministic=True")
    options |= {"dropout": dropout_rate, "seed": jax.random.bits(dropout_rng, dtype=jnp.uint32)}
    if broadcast_dropout:
        return _with_one_pattern(query, key, value, options)
    return attention(query, key, value, **options)


def _intermediates(module: object) -> str | type:
    if isinstance(module, linen.Module):
        return "intermediates"
    from flax import nnx  # only here, since it fails to import on some JAX on which linen works

    return nnx.Intermediate


def _last_seen(mask: Array, keys: int) -> Array:
    """Where a decoding query stands in each item, which Flax says only through the mask."""
    places = jnp.where(mask, jnp.arange(keys).reshape((1,) * max(mask.ndim - 1, 2) + (keys,)), 0)
    return places.max(axis=(-3, -2, -1))


def _with_one_pattern(q: Array, k: Array, v: Array, options: Mapping[str, object]) -> Array:
    """`attention` with dropout that all items and heads share, which is Flax's default."""
    checked = check_call({"q": q, "k": k, "v": v}, **options)
    streams = checked.call.streams
    if streams is not None and 0 not in streams.shape:
        checked = checked.with_arrays({"streams": jnp.full_like(streams, jnp.ravel(streams)[0])})
    return attend(checked)

"""A whole self-attention layer: projections around `attention`."""

from typing import Any, Literal, Unpack, overload

from xattn._api.attention import attention
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import check_flag, is_integer
from xattn._api.keywords import PlacedOptions, check_keywords, with_keywords
from xattn._api.layout import swap_heads_and_length
from xattn._api.types import ArrayT
from xattn._api.weights import attention_weights
from xattn._core.array import Array
from xattn._text import describe


@overload
def self_attention(
    x: ArrayT,
    wq: ArrayT,
    wk: ArrayT,
    wv: ArrayT,
    wo: ArrayT | None = None,
    *,
    causal: bool,
    heads: int = 1,
    return_weights: Literal[False] = False,
    **options: Unpack[PlacedOptions],
) -> ArrayT: ...
@overload
def self_attention(
    x: ArrayT,
    wq: ArrayT,
    wk: ArrayT,
    wv: ArrayT,
    wo: ArrayT | None = None,
    *,
    causal: bool,
    heads: int = 1,
    return_weights: Literal[True],
    **options: Unpack[PlacedOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def self_attention(
    x: ArrayT,
    wq: ArrayT,
    wk: ArrayT,
    wv: ArrayT,
    wo: ArrayT | None = None,
    *,
    causal: bool,
    heads: int = 1,
    return_weights: bool,
    **options: Unpack[PlacedOptions],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_keywords
def self_attention(
    x: ArrayT,
    wq: ArrayT,
    wk: ArrayT,
    wv: ArrayT,
    wo: ArrayT | None = None,
    *,
    causal: bool,
    heads: int = 1,
    return_weights: bool = False,
    **options: Unpack[PlacedOptions],
) -> Any:
    """Project ``x`` by ``x @ w``, attend in ``heads`` heads, join them and apply ``wo``.

    >>> import numpy as np, xattn
    >>> x, w = np.ones((5, 8)), np.eye(8)
    >>> y, weights = xattn.self_attention(x, w, w, w, causal=True, return_weights=True)
    >>> y.shape, weights.shape
    ((5, 8), (5, 5))

    Args:
        x: ``(..., T, d)``.
        wq: ``(d, heads * D)``.
        wk: ``(d, Hkv * D)``; narrower than ``wq`` for grouped heads.
        wv: ``(d, Hkv * Dv)``.
        wo: ``(heads * Dv, d_out)``, or None to return the joined heads.
        return_weights: Also return the weights ``(..., heads, T, T)``, or ``(T, T)`` for one head
            and a two-dimensional ``x``.

    The other options are those of `attention`.
    """
    check_keywords("self_attention", options)
    check_flag("return_weights", return_weights)
    arrays = {"x": x, "wq": wq, "wk": wk, "wv": wv} | ({} if wo is None else {"wo": wo})
    framework, given = check_arrays(arrays)
    kv_heads = _check_widths(given, heads)
    xp = framework.xp

    def project(name: str, count: int) -> Array:
        y = framework.execution.project(given["x"], given[name])
        if heads == 1 and x.ndim == 2:
            return y
        return swap_heads_and_length(
            xp.reshape(y, (*y.shape[:-1], count, y.shape[-1] // count)), xp
        )

    q, k, v = project("wq", heads), project("wk", kv_heads), project("wv", kv_heads)
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = framework.fresh_seed(q)  # so that the weights are the ones that were used
    weights = attention_weights(q, k, causal=causal, **options) if return_weights else None
    y = attention(q, k, v, causal=causal, **options)
    if y.ndim > x.ndim:
        y = xp.reshape(swap_heads_and_length(y, xp), (*x.shape[:-1], heads * y.shape[-1]))
    if wo is not None:
        y = framework.execution.project(y, given["wo"])
    return (y, weights) if return_weights else y


def _check_widths(given: dict[str, Array], heads: Any) -> int:
    """The number of key heads."""
    if not is_integer(heads):
        raise TypeError(f"heads must be an int >= 1; got {describe(heads)}")
    if heads < 1:
        raise ValueError(f"heads must be an int >= 1; got {heads}")
    shapes = {name: tuple(array.shape) for name, array in given.items()}
    if len(shapes["x"]) < 2:
        raise ValueError(f"x must have shape (..., T, d); got {shapes['x']}")
    d = shapes["x"][-1]
    for name in ("wq", "wk", "wv"):
        shape = shapes[name]
        if len(shape) != 2 or shape[0] != d or shape[1] == 0:
            hint = f". For an (out, in) matrix, pass {name}.T" if shape[1:] == (d,) else ""
            raise ValueError(f"{name} must have shape (d, width) with d = {d}; got {shape}{hint}")
    q_width, k_width, v_width = shapes["wq"][1], shapes["wk"][1], shapes["wv"][1]
    if q_width % heads:
        raise ValueError(
            f"the width of wq must be a multiple of heads = {heads}; got {shapes['wq']}"
        )
    depth = q_width // heads
    if k_width % depth or heads % (k_width // depth):
        raise ValueError(
            f"the width of wk must be D = {depth} times a divisor of heads = {heads}; "
            f"got {shapes['wk']}"
        )
    kv_heads = k_width // depth
    if v_width % kv_heads:
        raise ValueError(
            f"the width of wv must be a multiple of the {kv_heads} key heads; got {shapes['wv']}"
        )
    joined = heads * (v_width // kv_heads)
    if "wo" in shapes and (len(shapes["wo"]) != 2 or shapes["wo"][0] != joined):
        raise ValueError(f"wo must have shape ({joined}, d_out); got {shapes['wo']}")
    return kv_heads

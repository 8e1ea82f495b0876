"""The public counting functions: check the sizes, fill in the defaults, count."""

from numbers import Integral

import numpy as np

from xattn.cost._count import Layer, LayerCost, stack_crossover

Window = tuple[int | None, int | None]


def layer_flops(
    seq_len: int,
    *,
    heads: int,
    head_dim: int,
    kv_heads: int | None = None,
    model_dim: int | None = None,
    ffn_dim: int | None = None,
    gated: bool = False,
    active_experts: int = 1,
    shared_ffn_dim: int = 0,
    causal: bool = False,
    window: Window | None = None,
    itemsize: int = 2,
) -> LayerCost:
    """Count the matrix products of one transformer layer on `seq_len` tokens.

    >>> cost = layer_flops(4096, heads=12, head_dim=64)
    >>> cost.attention, cost.ffn
    (70866960384, 38654705664)

    By default, with `d = heads * head_dim`, the projections cost `8 T d^2`, the quadratic term
    `4 T^2 d` and the feed-forward `16 T d^2`. Softmax, activations, norms, biases and a router
    are left out.

    Args:
        seq_len: the number of tokens, `T`.
        heads: query heads.
        head_dim: the width of each head.
        kv_heads: key and value heads; `heads` by default.
        model_dim: the model's width; `heads * head_dim` by default.
        ffn_dim: the hidden width of the feed-forward or of one expert; `4 * model_dim` by default.
        gated: three feed-forward matrices (SwiGLU, GeGLU) instead of two.
        active_experts: the experts that each token is routed to.
        shared_ffn_dim: the hidden width of a shared expert that every token also passes through.
        causal: count only the pairs that a causal mask leaves.
        window: `(left, right)` as in `xattn.attention`: count only the pairs that it leaves.
        itemsize: the bytes of one number in the KV cache and in the score matrix.
    """
    layer = make_layer(
        heads, head_dim, kv_heads=kv_heads, model_dim=model_dim, ffn_dim=ffn_dim, gated=gated,
        active_experts=active_experts, shared_ffn_dim=shared_ffn_dim, causal=causal, window=window,
    )  # fmt: skip
    return layer.cost(_integer("seq_len", seq_len, least=0), _integer("itemsize", itemsize))


def crossover(
    *,
    heads: int,
    head_dim: int,
    kv_heads: int | None = None,
    model_dim: int | None = None,
    ffn_dim: int | None = None,
    gated: bool = False,
    active_experts: int = 1,
    shared_ffn_dim: int = 0,
    causal: bool = False,
    window: Window | None = None,
) -> int | None:
    """The smallest length at which the quadratic term reaches the feed-forward's FLOPs.

    >>> crossover(heads=12, head_dim=64), crossover(heads=12, head_dim=64, causal=True)
    (3072, 6143)

    It is None if a window keeps the quadratic term below the feed-forward at every length.
    The options are those of `layer_flops`.
    """
    layer = make_layer(
        heads, head_dim, kv_heads=kv_heads, model_dim=model_dim, ffn_dim=ffn_dim, gated=gated,
        active_experts=active_experts, shared_ffn_dim=shared_ffn_dim, causal=causal, window=window,
    )  # fmt: skip
    return stack_crossover({layer: 1})


def make_layer(
    heads: int,
    head_dim: int,
    *,
    kv_heads: int | None = None,
    model_dim: int | None = None,
    ffn_dim: int | None = None,
    gated: bool = False,
    active_experts: int = 1,
    shared_ffn_dim: int = 0,
    causal: bool = False,
    window: Window | None = None,
) -> Layer:
    """The layer that the options of `layer_flops` describe."""
    heads, head_dim = _integer("heads", heads), _integer("head_dim", head_dim)
    model_dim = heads * head_dim if model_dim is None else _integer("model_dim", model_dim)
    left, right = _sides(window)
    return Layer(
        heads=heads,
        head_dim=head_dim,
        kv_heads=heads if kv_heads is None else _integer("kv_heads", kv_heads),
        model_dim=model_dim,
        ffn_dim=4 * model_dim if ffn_dim is None else _integer("ffn_dim", ffn_dim),
        gated=_flag("gated", gated),
        active_experts=_integer("active_experts", active_experts),
        shared_ffn_dim=_integer("shared_ffn_dim", shared_ffn_dim, least=0),
        left=left,
        right=0 if _flag("causal", causal) else right,
    )


def _integer(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    # A Python int, because products of NumPy integers overflow.
    number = int(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _sides(window: object) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        size = int(window) if isinstance(window, Integral) and int(window) > 0 else 128
        raise TypeError(
            f"window must be a pair (left, right), got {window!r}: "
            f"the last {size} tokens are ({size - 1}, 0)"
        )
    left, right = (
        None if side is None else _integer("each side of window", side, least=0) for side in window
    )
    return left, right

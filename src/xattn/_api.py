"""`attention` and its siblings: check the arguments, call the backend, shape the result."""

from collections.abc import Callable
from typing import Any, TypeAlias

from xattn._backends import Backend
from xattn._call import Array, Call
from xattn._inputs import prepare
from xattn._options import (
    IMPLEMENTATIONS,
    Implementation,
    Layout,
    Window,
    check_flag,
    check_name,
    describe,
)
from xattn._shapes import Sizes, arrange, from_call, to_call

Pullback: TypeAlias = Callable[[Any], tuple[Array, Array, Array]]


def attention(
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Array | None = None,
    kv_lengths: int | Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """Scaled dot-product attention on NumPy, PyTorch, JAX or any other array-API arrays.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((2, 12, 128, 64), dtype=np.float32)
    >>> xattn.attention(q, k, v, causal=True).shape
    (2, 12, 128, 64)

    Query ``i`` stands at position ``p = q_offset + i``, and sees key ``j`` when every given rule
    holds. A query that sees no key gives zeros.

    Args:
        q: ``(..., Hq, L, D)``, or ``(L, D)`` for one head.
        k: ``(..., Hkv, S, D)``. Query head ``h`` reads key head ``h // (Hq // Hkv)``.
        v: ``(..., Hkv, S, Dv)``.
        causal: See only ``j <= p``.
        window: ``(left, right)``: see only ``p - left <= j <= p + right``. None is an open side.
        q_offset: An int, or integers of the batch shape. The default, ``S - L``, makes the queries
            the newest tokens; 0 is PyTorch's and JAX's alignment.
        kv_lengths: An int, or integers of the batch shape: see only ``j < kv_lengths``.
        segment_ids: Integers ``(..., S)``, or ``(query_ids, key_ids)``: see only equal ids.
        mask: Booleans that broadcast to ``(..., Hq, L, S)``; True means "may attend".
        scale: Multiplies ``q . k``. The default is ``1 / sqrt(D)``.
        softcap: Makes each scaled score ``softcap * tanh(s / softcap)``.
        bias: Floats that broadcast to ``(..., Hq, L, S)``, added after the softcap.
        alibi: Slopes ``(Hq,)``; ``alibi[h] * abs(p - j)`` is subtracted.
        sinks: ``(Hq,)``; ``exp(sinks[h])`` joins the softmax's denominator.
        dropout: The share of weights to zero. The others are scaled by ``1 / (1 - dropout)``.
        seed: An int or a 0-d integer array. It gives the same dropout on every backend.
        layout: ``"bshd"`` puts length before heads in q, k, v and the output.
        return_lse: Also return the log of each row's denominator, ``(..., Hq, L)``.
        implementation: ``"tiled"`` (portable, linear memory), ``"dense"`` (one tile), ``"fused"``
            (the framework's kernel) or ``"auto"`` (the faster of fused and tiled).

    Returns:
        ``out`` ``(..., Hq, L, Dv)`` with q's array type, device and dtype, or ``(out, lse)``.
    """
    check_name("implementation", implementation, IMPLEMENTATIONS)
    check_flag("return_lse", return_lse)
    backend, sizes, given = prepare(
        {"q": q, "k": k, "v": v},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout,
    )  # fmt: skip
    if not return_lse and (out := backend.shortcut(given, sizes, implementation)) is not None:
        return out
    return backend.staged(_attend, 4)(backend, sizes, implementation, bool(return_lse), given)


def _attend(
    backend: Backend, sizes: Sizes, implementation: str, with_lse: bool, given: Call
) -> Any:
    out, lse = backend.attend(arrange(given, sizes, backend.xp), implementation, with_lse)
    return present(backend, sizes, given.q.dtype, out, lse if with_lse else None)


def attention_weights(
    q: Array,
    k: Array,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Array | None = None,
    kv_lengths: int | Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: Layout = "bhsd",
    implementation: Implementation = "auto",
) -> Array:
    """The weights ``(..., Hq, L, S)`` that `attention` gives the values, in both layouts.

    >>> import numpy as np, xattn
    >>> xattn.attention_weights(np.zeros((2, 4)), np.zeros((2, 4)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])

    The options are those of `attention`, dropout included. The weights are always made as one
    tile, and no fused kernel returns them.
    """
    check_name("implementation", implementation, IMPLEMENTATIONS)
    if implementation == "fused":
        raise ValueError('implementation="fused" cannot return the weights. Use "auto"')
    backend, sizes, given = prepare(
        {"q": q, "k": k},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout,
    )  # fmt: skip
    return backend.staged(_weigh, 2)(backend, sizes, given)


def _weigh(backend: Backend, sizes: Sizes, given: Call) -> Array:
    weights = backend.weights(arrange(given, sizes, backend.xp))
    return from_call(backend.cast(weights, given.q.dtype), sizes, backend.xp)


def attention_vjp(
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Array | None = None,
    kv_lengths: int | Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    layout: Layout = "bhsd",
    return_lse: bool = False,
    implementation: Implementation = "auto",
) -> tuple[Any, Pullback]:
    """`attention`, and a function from the output's gradient to ``(dq, dk, dv)``.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((3, 4))
    >>> out, pullback = xattn.attention_vjp(q, k, v, causal=True)
    >>> dq, dk, dv = pullback(np.ones_like(out))

    It needs no automatic differentiation, so it works on NumPy. With ``return_lse`` the first
    result is ``(out, lse)``, and the pullback takes ``(d_out, d_lse)``. The pullback reads q, k
    and v again, so leave them unchanged until it has run.
    """
    check_name("implementation", implementation, IMPLEMENTATIONS)
    check_flag("return_lse", return_lse)
    backend, sizes, given = prepare(
        {"q": q, "k": k, "v": v},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout,
    )  # fmt: skip
    xp, ops = backend.xp, backend.dense_ops(q)
    call = arrange(given, sizes, xp)
    out, lse = backend.attend(call, implementation, True)
    # The caller gets copies, since the backward pass reads both again.
    result = present(backend, sizes, q.dtype, out * 1, lse * 1 if return_lse else None)

    def checked(name: str, gradient: Any, like: Array) -> Array:
        if not backend.owns(gradient) or not backend.is_float(gradient.dtype):
            raise TypeError(f"{name} must be like {describe(like)}; got {describe(gradient)}")
        if gradient.shape != like.shape or not backend.same_device(like, [gradient]):
            raise ValueError(
                f"{name} must have the shape and device of the result, {describe(like)}; "
                f"got {describe(gradient)}"
            )
        return gradient

    def pullback(d_result: Any) -> tuple[Array, Array, Array]:
        if not return_lse:
            d_out, d_lse = checked("d_out", d_result, result), None
        elif isinstance(d_result, (tuple, list)) and len(d_result) == 2:
            d_out = checked("d_out", d_result[0], result[0])
            d_lse = xp.reshape(checked("d_lse", d_result[1], result[1]), lse.shape)
        else:
            raise TypeError(
                f"with return_lse, the pullback takes (d_out, d_lse); got {describe(d_result)}"
            )
        d_out = to_call(d_out, sizes, sizes.groups, xp)
        grads = backend.pull_back(call, implementation, (out, lse), d_out, d_lse, ("q", "k", "v"))

        def like_input(gradient: Array, x: Array, groups: int) -> Array:
            gradient = ops.sum_like(gradient, to_call(x, sizes, groups, xp))
            return xp.reshape(present(backend, sizes, x.dtype, gradient, None), x.shape)

        dq = like_input(grads["q"], q, sizes.groups)
        return dq, like_input(grads["k"], k, 1), like_input(grads["v"], v, 1)

    return result, pullback


def present(backend: Backend, sizes: Sizes, dtype: Any, out: Array, lse: Array) -> Any:
    """A backend's results as the user gets them: ``out``, or ``(out, lse)`` if there is an lse."""
    out = from_call(backend.cast(out, dtype), sizes, backend.xp, sizes.layout)
    return out if lse is None else (out, from_call(lse, sizes, backend.xp)[..., 0])

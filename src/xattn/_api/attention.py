"""`attention` and `attention_weights`."""

from typing import Any, Literal, Unpack, overload

from xattn._api import repeats
from xattn._api.checks.call import prepare
from xattn._api.checks.shapes import Sizes
from xattn._api.layout import arrange, from_call, present
from xattn._api.types import (
    AnyArray,
    ArrayLike,
    ArrayT,
    Implementation,
    Integer,
    Layout,
    MaskMod,
    Options,
    Real,
    ScoreMod,
    Window,
)
from xattn._core.call import Array, Call, Result
from xattn._core.forward import log_sum_exp, weights
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: bool, **options: Unpack[Options]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Integer | ArrayLike | None = None,
    kv_lengths: Integer | ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | bool | None = None,
    scale: Real | AnyArray | None = None,
    softcap: Real | None = None,
    bias: ArrayLike | float | None = None,
    alibi: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout: Real = 0.0,
    seed: Integer | AnyArray | None = None,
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
        score_mod: ``(score, b, h, q_idx, kv_idx) -> score``, applied after alibi; -inf hides.
        mask_mod: ``(b, h, q_idx, kv_idx) -> bool``; True means "may attend". Both are written in
            array-API operations, and get their arrays by ``functools.partial``. See `xattn.mods`.
        dropout: The share of weights to zero. The others are scaled by ``1 / (1 - dropout)``.
        seed: An int or a 0-d integer array. It gives the same dropout on every backend.
        layout: ``"bshd"`` puts length before heads in q, k, v and the output.
        return_lse: Also return the log of each row's denominator, ``(..., Hq, L)``.
        implementation: ``"auto"`` takes the fastest kernel that can run the call, and `explain`
            names it. ``"llvm"``, ``"triton"``, ``"sdpa"``, ``"cudnn"``, ``"tiled"`` and ``"dense"``
            name one, and ``"fused"`` is ``"auto"`` without ``"tiled"``.

    Returns:
        ``out`` ``(..., Hq, L, Dv)`` with q's array type, device and dtype, or ``(out, lse)``.
    """
    seen = repeats.sight(
        (q, k, v, mask, bias), window,
        (causal, q_offset, kv_lengths, segment_ids, scale, softcap, alibi, sinks, score_mod,
         mask_mod, dropout, seed, layout, return_lse, implementation),
    )  # fmt: skip
    if seen and (plan := repeats.plans.get(seen.key)):
        return plan.run(seen)
    request, sizes, given = prepare(
        {"q": q, "k": k, "v": v},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout, return_lse=return_lse,
        implementation=implementation, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    if seen and (plan := repeats.make_plan(seen, request, sizes, given)):
        return plan.run(seen)
    return attend(request, sizes, given)


def attend(request: Request, sizes: Sizes, given: Call) -> Any:
    """`attention` on what `prepare` gave."""
    return request.framework.execution.jit(_attend, 2)(request, sizes, given)


def _attend(request: Request, sizes: Sizes, given: Call) -> Any:
    call = arrange(given, sizes, request.framework)
    return results(request, sizes, call, request.framework.execution.attend(call, request))


def results(request: Request, sizes: Sizes, call: Call, result: Result) -> Any:
    """``out``, or ``(out, lse)``, as the user gets them."""
    framework, lse = request.framework, None
    if request.need_lse:
        with framework.execution.exact(call.q):
            lse = log_sum_exp(call, result, framework.execution.dense_ops(call.q))
    return present(framework.cast(result.out, call.q.dtype), lse, sizes, framework)


def attention_weights(
    q: ArrayT,
    k: ArrayT,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Integer | ArrayLike | None = None,
    kv_lengths: Integer | ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | bool | None = None,
    scale: Real | AnyArray | None = None,
    softcap: Real | None = None,
    bias: ArrayLike | float | None = None,
    alibi: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    dropout: Real = 0.0,
    seed: Integer | AnyArray | None = None,
    layout: Layout = "bhsd",
    implementation: Implementation = "auto",
) -> ArrayT:
    """The weights ``(..., Hq, L, S)`` that `attention` gives the values, in both layouts.

    >>> import numpy as np, xattn
    >>> xattn.attention_weights(np.zeros((2, 4)), np.zeros((2, 4)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])

    The options are those of `attention`, dropout included. The weights are always made as one
    tile, and no fused kernel returns them.
    """
    request, sizes, given = prepare(
        {"q": q, "k": k},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout,
        implementation=implementation, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    if implementation not in ("auto", "tiled", "dense"):
        raise ValueError(f'implementation="{implementation}" cannot return the weights. Use "auto"')
    return request.framework.execution.jit(_weigh, 2)(request.framework, sizes, given)


def _weigh(framework: Framework, sizes: Sizes, given: Call) -> Array:
    with framework.execution.exact(given.q):
        found = weights(arrange(given, sizes, framework), framework.execution.dense_ops(given.q))
    return from_call(framework.cast(found, given.q.dtype), sizes, framework)

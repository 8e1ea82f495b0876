"""`attention`."""

import os
from typing import Any, Literal, Unpack, overload

from xattn._api.checks.call import Checked, check_call
from xattn._api.checks.limits import check_limits
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import Options, check_keywords, with_keywords
from xattn._api.layout import arrange, out_shape, present, present_lse
from xattn._api.types import ArrayT
from xattn._core.array import Array
from xattn._core.call import Call, Result
from xattn._core.forward import log_sum_exp
from xattn._frameworks.base import Framework
from xattn._kernels import table
from xattn._kernels.base import Replay, Request
from xattn._memo import Memo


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
@with_keywords
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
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
        precision: ``"high"`` lets a kernel multiply float32 as pairs of bfloat16s, accurate to
            1e-4, where that is faster. Other dtypes ignore it.
        implementation: ``"auto"`` takes the fastest kernel that can run the call, and `explain`
            names it. ``"llvm"``, ``"triton"``, ``"sdpa"``, ``"cudnn"``, ``"tiled"`` and ``"dense"``
            name one, and ``"fused"`` is ``"auto"`` without ``"tiled"``.

    Returns:
        ``out`` ``(..., Hq, L, Dv)`` with q's array type, device and dtype, or ``(out, lse)``.
    """
    check_keywords("attention", options)
    return attend(check_call({"q": q, "k": k, "v": v}, return_lse=return_lse, **options))


replays: Memo[Replay | None] = Memo()
if hasattr(os, "register_at_fork"):  # a child has lost the threads that they were planned for
    os.register_at_fork(after_in_child=replays.clear)


def attend(checked: Checked) -> Any:
    """`attention` on what `check_call` gave."""
    framework, request, sizes, unarranged = checked
    if sizes.limits:
        check_limits(framework, sizes, unarranged)
    replay = None
    if sizes.kind is not None:
        key = sizes.kind, unarranged.spec.length is None
        replay = replays.get(key)
        if replay is None and key not in replays:
            replay = replays.keep(key, _prepare_replay(*checked))
    if replay is None:
        return framework.execution.jit(_attend, static=3)(*checked)
    result = replay(unarranged, sizes.growing)
    if not request.need_lse:
        return result.out
    lse = _lse(framework, arrange(unarranged, sizes, framework), result)
    return result.out, present_lse(lse, sizes, framework)


def _attend(framework: Framework, request: Request, sizes: Sizes, unarranged: Call) -> Any:
    call = arrange(unarranged, sizes, framework)
    return results(framework, request, sizes, call, framework.execution.attend(call, request))


def _prepare_replay(
    framework: Framework, request: Request, sizes: Sizes, unarranged: Call
) -> Replay | None:
    """None if the kernel has none, or the framework must see each call to differentiate it."""
    if framework.is_recorded(unarranged):
        return None
    call = arrange(unarranged, sizes, framework)
    return table.prepare_replay(call, request, out_shape(sizes, call.v.shape[-1]))


def results(
    framework: Framework, request: Request, sizes: Sizes, call: Call, result: Result
) -> Any:
    """``out``, or ``(out, lse)``, as the user gets them."""
    lse = _lse(framework, call, result) if request.need_lse else None
    return present(framework.cast(result.out, call.q.dtype), lse, sizes, framework)


def _lse(framework: Framework, call: Call, result: Result) -> Array:
    with framework.execution.exact(call.q):
        return log_sum_exp(call, result, framework.execution.dense_ops(call.q))

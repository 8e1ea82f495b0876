"""`attention_vjp`: the backward pass, with no automatic differentiation."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from xattn._api.attention import results
from xattn._api.checks.call import check_call
from xattn._api.checks.limits import check_limits
from xattn._api.keywords import Options, check_keywords, with_keywords
from xattn._api.layout import arrange, from_call, to_call
from xattn._api.types import ArrayT
from xattn._core.array import Array
from xattn._core.passes import backward_inputs, backward_pass
from xattn._text import describe


@overload
def attention_vjp(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> tuple[ArrayT, Callable[[ArrayT], tuple[ArrayT, ArrayT, ArrayT]]]: ...
@overload
def attention_vjp(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[
    tuple[ArrayT, ArrayT], Callable[[tuple[ArrayT, ArrayT]], tuple[ArrayT, ArrayT, ArrayT]]
]: ...
@overload
def attention_vjp(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: bool, **options: Unpack[Options]
) -> (
    tuple[ArrayT, Callable[[ArrayT], tuple[ArrayT, ArrayT, ArrayT]]]
    | tuple[tuple[ArrayT, ArrayT], Callable[[tuple[ArrayT, ArrayT]], tuple[ArrayT, ArrayT, ArrayT]]]
): ...
@with_keywords
def attention_vjp(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> tuple[Any, Any]:
    """`attention`, and a function from the output's gradient to ``(dq, dk, dv)``.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((3, 4))
    >>> out, pullback = xattn.attention_vjp(q, k, v, causal=True)
    >>> dq, dk, dv = pullback(np.ones_like(out))

    It needs no automatic differentiation, so it works on NumPy. With ``return_lse`` the first
    result is ``(out, lse)``, and the pullback takes ``(d_out, d_lse)``. The pullback reads q, k
    and v again, so leave them unchanged until it has run.
    """
    check_keywords("attention_vjp", options)
    arrays = {"q": q, "k": k, "v": v}
    framework, request, sizes, given = check_call(arrays, return_lse=return_lse, **options)
    check_limits(framework, sizes, given)
    xp, execution = framework.xp, framework.execution
    if given.k.shape != k.shape:  # see `repeat_key_heads`
        raise ValueError(
            "attention_vjp cannot divide a group of query heads among devices: repeat the heads "
            "of k and v, or differentiate attention by the framework's own means"
        )
    precise = request._replace(need_lse=True, for_backward=True)
    call = arrange(given, sizes, framework)
    saved = execution.attend(call, precise)
    own = saved
    if saved.out.dtype == call.q.dtype:  # the caller gets a copy, since the backward pass reads it
        own = saved._replace(out=framework.storage.copy(saved.out))
    result = results(framework, request, sizes, call, own)

    def checked(name: str, gradient: Any, like: Array) -> Array:
        if not framework.owns(gradient) or not framework.is_float(gradient.dtype):
            raise TypeError(f"{name} must be like {describe(like)}; got {describe(gradient)}")
        if gradient.shape != like.shape or not framework.same_device(like, [gradient]):
            raise ValueError(
                f"{name} must have the shape and device of the result, {describe(like)}; "
                f"got {describe(gradient)}"
            )
        return framework.unify({name: gradient})[name]

    def like_input(gradient: Array, x: Any, groups: int) -> Array:
        gradient = execution.dense_ops(x).sum_like(gradient, to_call(x, sizes, groups, framework))
        in_layout = from_call(framework.cast(gradient, x.dtype), sizes, framework, sizes.layout)
        return xp.reshape(in_layout, x.shape)

    def pullback(d_result: Any) -> tuple[Array, Array, Array]:
        if not return_lse:
            d_out, d_lse = checked("d_out", d_result, result), None
        elif isinstance(d_result, (tuple, list)) and len(d_result) == 2:
            d_out = checked("d_out", d_result[0], result[0])
            d_lse = xp.reshape(checked("d_lse", d_result[1], result[1]), saved.log_sum.shape)
        else:
            raise TypeError(
                f"with return_lse, the pullback takes (d_out, d_lse); got {describe(d_result)}"
            )
        d_out = to_call(d_out, sizes, sizes.groups, framework)
        inputs = backward_inputs(saved, d_out, d_lse)
        grads = execution.pull_back(backward_pass(["q", "k", "v"]), call, inputs, precise)
        dq = like_input(grads["d_q"], q, sizes.groups)
        return dq, like_input(grads["d_k"], k, 1), like_input(grads["d_v"], v, 1)

    return result, pullback

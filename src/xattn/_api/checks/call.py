"""From a user's arguments to a checked `Call`."""

from typing import Any

from xattn._api.checks.array_options import ArrayOptions
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.functions import FunctionOptions
from xattn._api.checks.options import (
    IMPLEMENTATIONS,
    LAYOUTS,
    check_dropout,
    check_flag,
    check_name,
    check_softcap,
    check_window,
)
from xattn._api.checks.shapes import Sizes, check_shapes
from xattn._api.checks.window import split_window
from xattn._api.layout import repeat_key_heads
from xattn._core.call import Array, Call, Spec
from xattn._kernels.base import Request


def prepare(
    arrays: dict[str, Array],
    *,
    causal: Any = False,
    window: Any = None,
    q_offset: Any = None,
    kv_lengths: Any = None,
    segment_ids: Any = None,
    mask: Any = None,
    scale: Any = None,
    softcap: Any = None,
    bias: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    layout: Any = "bhsd",
    return_lse: Any = False,
    implementation: Any = "auto",
) -> tuple[Request, Sizes, Call]:
    """``arrays`` holds q, k and, unless only the weights are wanted, v.

    These three stay in the user's layout until `arrange`, which JAX does under ``jit``, where a
    reshape copies nothing.
    """
    check_name("implementation", implementation, IMPLEMENTATIONS)
    check_name("layout", layout, LAYOUTS)
    check_flag("return_lse", return_lse)
    framework, arrays = check_arrays(arrays)
    sizes, q = check_shapes(arrays, layout), arrays["q"]
    if sizes.groups != 1 and sizes.kv_heads != 1:
        arrays, sizes = repeat_key_heads(arrays, sizes, framework)
    given, fields = ArrayOptions(framework, sizes, q), {}

    precision = "float64" if q.dtype == framework.xp.float64 else "float32"
    scale, fields["scale"] = given.scale(scale, precision)
    softcap, dropout = check_softcap(softcap, scale, precision), check_dropout(dropout)
    if window is not None:
        window, mask_mod = split_window(window, mask_mod, framework)
    left, right = check_window(window, causal)

    offset, length = sizes.keys - sizes.queries, None
    if kv_lengths is not None:
        length, fields["lengths"] = given.lengths(kv_lengths)
        reads_positions = any(x is not None for x in (left, right, alibi, score_mod, mask_mod))
        if q_offset is None and offset != 0 and reads_positions:
            raise ValueError(
                "q_offset is required with kv_lengths and causal, window, alibi or a function when "
                f"L != S (L = {sizes.queries}, S = {sizes.keys}): libraries disagree on where the "
                "queries stand. If they are the newest tokens, pass q_offset=kv_lengths - L"
            )
    if q_offset is not None:
        offset, fields["offsets"] = given.offsets(q_offset)
    elif type(offset) is not int and framework.owns(offset):
        offset, fields["offsets"] = given.offsets(offset)  # torch.jit.trace's sizes are tensors
    if segment_ids is not None:
        fields["q_ids"], fields["k_ids"] = given.segments(segment_ids)
    if mask is not None:
        fields["mask"] = given.mask(mask)
    if bias is not None:
        fields["bias"] = given.bias(bias)
    if alibi is not None:
        fields["alibi"] = given.per_head("alibi", alibi)
    if sinks is not None:
        fields["sinks"] = given.per_head("sinks", sinks)
    if dropout or seed is not None:
        fields["streams"] = given.streams(seed, dropout)

    spec = Spec(left, right, offset, length, scale, softcap, dropout, layout)
    if score_mod is not None or mask_mod is not None:
        functions = FunctionOptions(framework, sizes, q, precision)
        score_mod, mask_mod = (
            functions.trace("score_mod", score_mod),
            functions.trace("mask_mod", mask_mod),
        )
        spec = spec._replace(score_mod=score_mod, mask_mod=mask_mod, sizes=tuple(functions.sizes))
        fields.update(functions.fields())
    request = Request(framework, implementation, framework.platform(q), bool(return_lse))
    return request, sizes, Call(spec, q, arrays["k"], arrays.get("v", arrays["k"]), **fields)

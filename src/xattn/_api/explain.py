"""`explain`: which kernel a call goes to, and why."""

from dataclasses import dataclass

from xattn._api.checks.call import prepare
from xattn._api.layout import arrange
from xattn._api.types import (
    AnyArray,
    ArrayLike,
    ArrayT,
    Implementation,
    Integer,
    Layout,
    MaskMod,
    Real,
    ScoreMod,
    Window,
)
from xattn._kernels.table import choose, consider


@dataclass(frozen=True)
class Explanation:
    kernel: str
    skipped: dict[str, str]  # the kernels that come before it, each with its reason

    def __repr__(self) -> str:
        reasons = [f"  not {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([f"kernel: {self.kernel}", *reasons])


def explain(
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
) -> Explanation:
    """The kernel that `attention` would run with these arguments. It runs no attention.

    >>> import numpy as np, xattn
    >>> q = k = v = np.ones((2, 12, 128, 64), dtype=np.float32)
    >>> found = xattn.explain(q, k, v, causal=True)
    >>> found.kernel, found.skipped["sdpa"]
    ('llvm', 'it takes PyTorch tensors')

    It raises what `attention` would for bad arguments, or for a named kernel that refuses.
    """
    seed = 0 if seed is None else seed  # drawing one would move PyTorch's generator on
    request, sizes, given = prepare(
        {"q": q, "k": k, "v": v},
        causal=causal, window=window, q_offset=q_offset, kv_lengths=kv_lengths,
        segment_ids=segment_ids, mask=mask, scale=scale, softcap=softcap, bias=bias, alibi=alibi,
        sinks=sinks, dropout=dropout, seed=seed, layout=layout, return_lse=return_lse,
        implementation=implementation, score_mod=score_mod, mask_mod=mask_mod,
    )  # fmt: skip
    call = arrange(given, sizes, request.framework)
    request = request._replace(platform=request.platform or request.framework.likely_platform(q))
    return Explanation(choose(call, request).name, consider(call, request).skipped)

"""What the kernels of other libraries have in common. They do not run the core.

So each lists the fields of `Spec` and `Call` that it takes, and refuses a new one by itself.
"""

from collections.abc import Collection

from xattn._core.call import FIELDS, Call, Spec
from xattn._kernels.base import Request

# Queries that each see an interval of keys, and scores that are only scaled.
_INTERVAL = "left", "right", "offset", "offsets", "length"
PLAIN = "q", "k", "v", "scale", "layout", "precision", *_INTERVAL


def option_reason(call: Call, request: Request, accepted: Collection[str]) -> str | None:
    """Names the first option in use that is not among the ``accepted`` fields."""
    for name, default in Spec._field_defaults.items():
        if name not in accepted and getattr(call.spec, name) != default:
            return f"it does not take {name}"
    for name in call.arrays():
        if name not in accepted:
            return f"it does not take {FIELDS[name].option or name}"
    return "it gives no lse, for return_lse or attention_vjp" if request.need_lse else None


def scaled_in_advance(call: Call, request: Request) -> Call:
    """A library's kernel takes its scale as a number, so one that is an array goes into q."""
    if call.scale is None:
        return call
    cast = request.framework.cast
    q = cast(cast(call.q, call.scale.dtype) * call.scale, call.q.dtype)
    return call._replace(q=q, scale=None)


def float16_scale_reason(call: Call, request: Request) -> str | None:
    overflows = call.scale is not None and call.q.dtype == request.framework.xp.float16
    return "a scale that is an array could overflow q in float16" if overflows else None

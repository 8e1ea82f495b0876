"""A window whose sides are 0-d arrays, as when ``lax.scan`` gives each layer its own."""

from functools import partial

from xattn._api.types import MaskMod
from xattn._core.array import Array
from xattn._core.call import MAX_INDEX
from xattn._frameworks.base import Framework
from xattn._text import describe


def split_window(
    window: object, mask_mod: MaskMod | None, framework: Framework
) -> tuple[object, MaskMod | None]:
    """``(window, mask_mod)``, with each side that cannot be read moved into the function."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        return window, mask_mod
    sides = list(window)
    for n, side in enumerate(window):
        if side is None or type(side) is int or not framework.owns(side):
            continue
        if side.ndim != 0 or framework.kind(side) != "int":
            raise TypeError(
                f"a side of window must be an int or a 0-d integer array; got {describe(side)}"
            )
        known = framework.peek(side)
        sides[n] = None if known is None else int(known)
        if known is None and (mask_mod is None or callable(mask_mod)):
            reach = framework.clamp(side, 0, MAX_INDEX)
            mask_mod = partial(_within, reach=reach, is_left=n == 0, other=mask_mod)
    return tuple(sides), mask_mod


def _within(
    b: Array,
    h: Array,
    q_idx: Array,
    kv_idx: Array,
    *,
    reach: Array,
    is_left: bool,
    other: MaskMod | None,
) -> Array:
    near = (q_idx - kv_idx if is_left else kv_idx - q_idx) <= reach
    return near if other is None else near & other(b, h, q_idx, kv_idx)

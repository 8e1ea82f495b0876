"""Checks of the options that are Python numbers and names."""

import math
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from xattn._api.types import Implementation, Layout, Precision
from xattn._core.call import MAX_INDEX
from xattn._text import describe

LAYOUTS = get_args(Layout)
IMPLEMENTATIONS = get_args(Implementation)
PRECISIONS = get_args(Precision)

# The least and the greatest normal number of each working precision.
_RANGES = {"float32": (2.0**-126, 3.4028234e38), "float64": (2.0**-1022, 1.7976931348623157e308)}

_BOOLS = (bool, np.bool_)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, _BOOLS)


def is_real(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, _BOOLS)


def check_name(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        choices = ", ".join(f'"{choice}"' for choice in allowed)
        raise ValueError(f"{name} must be one of {choices}; got {describe(value)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, _BOOLS):
        raise TypeError(f"{name} must be True or False; got {describe(value)}")


def check_window(window: Any, causal: bool) -> tuple[int | None, int | None]:
    """How far a query sees to each side, with ``causal`` folded in."""
    check_flag("causal", causal)
    if window is None:
        return None, 0 if causal else None
    expected = "window must be a pair (left, right), each an int >= 0 or None for an open side"
    if is_integer(window):
        size = window if window > 0 else 128
        raise TypeError(f"{expected}; got {window}. The last {size} tokens are ({size - 1}, 0)")
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"{expected}; got {describe(window)}")
    sides = []
    for side in window:
        if side is not None and not is_integer(side):
            raise TypeError(f"{expected}; got {describe(window)}")
        if side is not None and side < 0:
            raise ValueError(f"{expected}; got {describe(window)}")
        sides.append(None if side is None or side >= MAX_INDEX else int(side))
    return sides[0], 0 if causal else sides[1]


def check_scale(scale: Any, depth: int, work: str) -> float:
    if scale is None:
        return 1 / math.sqrt(depth) if depth else 1.0
    expected = "scale must be a finite number, or None for 1 / sqrt(D)"
    if isinstance(scale, _BOOLS):
        raise TypeError(f"{expected}; got {scale}. Unscaled is scale=1.0")
    if not is_real(scale):
        raise TypeError(f"{expected}; got {describe(scale)}")
    scale, (_, most) = _plain(scale), _RANGES[work]
    if not -most <= scale <= most:
        raise ValueError(f"{expected}; got {describe(scale)}. In {work} the limit is {most:.2g}")
    return float(scale)


def check_softcap(softcap: Any, scale: float, work: str) -> float | None:
    if softcap is None:
        return None
    expected = "softcap must be a finite number > 0, or None for no cap"
    if not is_real(softcap):
        raise TypeError(f"{expected}; got {describe(softcap)}")
    softcap, (tiny, most) = _plain(softcap), _RANGES[work]
    least = max(tiny, abs(scale) / most)  # scores are computed as q . k * (scale / softcap)
    if not least <= softcap <= most:
        limits = f"In {work} the limits are {least:.2g} and {most:.2g}"
        raise ValueError(f"{expected}; got {describe(softcap)}. {limits}")
    # Dividing by a cap this large would underflow, and it bends only scores that are as large.
    return None if softcap > most * 2.0**-28 else float(softcap)


def _plain(number: Any) -> Any:
    """NumPy compares its scalars in their own dtype, in which a limit may overflow."""
    return number.item() if isinstance(number, np.generic) else number


def check_dropout(dropout: Any) -> float:
    if not is_real(dropout):
        raise TypeError(f"dropout must be a number in [0, 1); got {describe(dropout)}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1); got {describe(_plain(dropout))}")
    return float(dropout)

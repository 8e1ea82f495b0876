"""Checks of the options that are Python numbers and names."""

import math
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np

Layout: TypeAlias = Literal["bhsd", "bshd"]
Implementation: TypeAlias = Literal["auto", "tiled", "dense", "fused"]
Window: TypeAlias = tuple[int | None, int | None]

LAYOUTS = ("bhsd", "bshd")
IMPLEMENTATIONS = ("auto", "tiled", "dense", "fused")

# Positions are int32, so an offset plus a window must fit in one.
MAX_OFFSET = 2**30
_OPEN_WINDOW = 2**29

_BOOLS = (bool, np.bool_)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, _BOOLS)


def is_real(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, _BOOLS)


def describe(value: Any) -> str:
    """A value as an error shows it: short, and never an array's contents."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        return f"{type_name(value)} of shape {tuple(value.shape)} and dtype {value.dtype}"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def type_name(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package in ("jax", "jaxlib"):
        return "jax.Array"
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"


def check_name(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        choices = ", ".join(f'"{choice}"' for choice in allowed)
        raise ValueError(f"{name} must be one of {choices}; got {describe(value)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, _BOOLS):
        raise TypeError(f"{name} must be True or False; got {describe(value)}")


def check_window(window: Any, causal: bool) -> Window:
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
        sides.append(None if side is None or side >= _OPEN_WINDOW else int(side))
    return sides[0], 0 if causal else sides[1]


def check_scale(scale: Any, depth: int) -> float:
    if scale is None:
        return 1 / math.sqrt(depth) if depth else 1.0
    expected = "scale must be a finite number, or None for 1 / sqrt(D)"
    if isinstance(scale, _BOOLS):
        raise TypeError(f"{expected}; got {scale}. Unscaled is scale=1.0")
    if not is_real(scale):
        raise TypeError(f"{expected}; got {describe(scale)}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"{expected}; got {scale}")
    return float(scale)


def check_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    expected = "softcap must be a finite number > 0, or None for no cap"
    if not is_real(softcap):
        raise TypeError(f"{expected}; got {describe(softcap)}")
    if not 0 < softcap < math.inf:
        raise ValueError(f"{expected}; got {softcap}")
    return float(softcap)


def check_dropout(dropout: Any) -> float:
    if not is_real(dropout):
        raise TypeError(f"dropout must be a number in [0, 1); got {describe(dropout)}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1); got {dropout}")
    return float(dropout)

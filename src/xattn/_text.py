"""Values as messages show them: short, and safe to print."""

from typing import Any

import numpy as np


def one_line(value: object, limit: int | None = None) -> str:
    """`str(value)` on one line of at most `limit` characters, with control characters escaped."""
    words = " ".join(str(value).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def describe_error(error: BaseException) -> str:
    """An exception as `TypeError: its message`, on one short line."""
    message = one_line(error, 240)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def describe(value: Any) -> str:
    """A value as an error shows it: short, and never an array's contents."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        return f"{type_name(value)} of shape {tuple(value.shape)} and dtype {value.dtype}"
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an int of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def type_name(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package in ("jax", "jaxlib"):
        return "jax.Array"
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"

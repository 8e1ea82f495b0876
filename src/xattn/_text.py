"""Making other people's text safe to print."""

from __future__ import annotations


def one_line(value: object, limit: int | None = None) -> str:
    """`str(value)` on one line of at most `limit` characters, with control characters escaped."""
    words = " ".join(str(value).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def describe_error(error: BaseException) -> str:
    """An exception as `TypeError: its message`, on one short line."""
    message = one_line(error, 240)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__

"""Saying where in an array a fault lies."""

import numpy as np

ROW_AXES = ("batch item", "head", "query")


def first(flags: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))


def worst(errors: np.ndarray) -> tuple[int, ...]:
    """The index of the largest error, NaN counting as largest."""
    return first(np.nan_to_num(errors, nan=np.inf))


def only_at(flags: np.ndarray, *nouns: str) -> str:
    """Where `flags` is true, naming only the axes that confine it: " (only at head 2)"."""
    parts = []
    for axis, noun in enumerate(nouns):
        hit = np.flatnonzero(flags.any(axis=tuple(a for a in range(flags.ndim) if a != axis)))
        if len(hit) in (0, flags.shape[axis]):
            continue
        if len(hit) <= 3:
            parts.append(f"{noun} {', '.join(map(str, hit))}")
        else:
            some = "" if hit[-1] - hit[0] + 1 == len(hit) else f" ({len(hit)} of them)"
            parts.append(f"{noun} {hit[0]} to {hit[-1]}{some}")
    return f" (only at {'; '.join(parts)})" if parts else ""

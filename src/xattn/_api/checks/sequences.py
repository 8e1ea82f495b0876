"""Checks of the arguments that cut packed arrays into sequences."""

from typing import Any, NamedTuple

import numpy as np

from xattn._api.checks.options import is_integer
from xattn._api.checks.shapes import Sizes
from xattn._core.call import MAX_OFFSET, Array
from xattn._frameworks.base import Framework
from xattn._text import describe


class Sequences(NamedTuple):
    """Integers of q's framework or of NumPy. Only those that could be read have been checked."""

    q_bounds: Array  # (n + 1,)
    k_bounds: Array  # (n + 1,)
    offsets: Array | None  # (n,) or ()
    lengths: Array | None  # the same


def check_sequences(
    framework: Framework, sizes: Sizes, given: Sequences, reads_positions: bool
) -> tuple[Sequences, bool]:
    """The arguments as arrays, and whether the bounds are known to be good."""
    q_bounds, queries = check_bounds(framework, "cu_seqlens_q", given.q_bounds, "q", sizes.queries)
    k_bounds, keys = check_bounds(framework, "cu_seqlens_k", given.k_bounds, "k", sizes.keys)
    if q_bounds.shape != k_bounds.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must mark the same number of sequences; "
            f"got {q_bounds.shape[0] - 1} and {k_bounds.shape[0] - 1}"
        )
    count, is_known = q_bounds.shape[0] - 1, queries is not None and keys is not None
    offsets = _per_sequence(framework, "q_offset", given.offsets, count, -MAX_OFFSET, MAX_OFFSET)
    most = sizes.keys if keys is None else keys
    lengths = _per_sequence(framework, "kv_lengths", given.lengths, count, 0, most)
    if lengths is not None and offsets is None and reads_positions:
        differ = np.any(queries != keys) if is_known else sizes.queries != sizes.keys
        if differ:
            raise ValueError(
                "q_offset is required with kv_lengths and causal, window, alibi or a function when "
                "a sequence has not as many queries as keys. If the queries are the newest tokens, "
                "pass kv_lengths minus each sequence's number of queries"
            )
    arrays = q_bounds, k_bounds, offsets, lengths
    return Sequences(*arrays), is_known


def check_integers(framework: Framework, name: str, value: Any) -> Array:
    x = framework.accept(name, value)
    if framework.kind(x) != "int" and 0 not in x.shape:
        raise TypeError(f"{name} must be integers; got {describe(x)}")
    return x


def check_bounds(
    framework: Framework, name: str, value: Any, of: str, total: int
) -> tuple[Array, np.ndarray | None]:
    """The array, and the length of each sequence if it can be read."""
    x = check_integers(framework, name, value)
    if x.ndim != 1 or x.shape[0] < (2 if total else 1):
        raise ValueError(
            f"{name} must have shape (sequences + 1,), as [0, 5, 7] has for lengths of 5 and 2; "
            f"got shape {tuple(x.shape)}"
        )
    known = framework.peek(x)
    if known is None:
        return x, None
    if known[0] != 0 or known[-1] != total:
        raise ValueError(
            f"{name} must run from 0 to {total}, the length of {of}; got {known[0]} to {known[-1]}."
            " It holds running sums of the lengths, and any padding is one more sequence"
        )
    falls = known[1:] < known[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"{name} must never decrease; got {known[at]} and then {known[at + 1]} at index {at}"
        )
    return x, (known[1:] - known[:-1]).astype(np.int64)


def _per_sequence(
    framework: Framework, name: str, value: Any, count: int, low: int, high: int | np.ndarray
) -> Array | None:
    if value is None:
        return None
    if is_integer(value) and abs(value) > MAX_OFFSET:
        raise ValueError(f"{name} must lie in [{low}, {MAX_OFFSET}]; got {describe(value)}")
    x = check_integers(framework, name, value)
    if tuple(x.shape) not in ((), (count,)):
        raise ValueError(
            f"{name} must be an int or have one for each sequence, shape ({count},); "
            f"got shape {tuple(x.shape)}"
        )
    known = framework.peek(x)
    if known is not None:
        known, most = np.broadcast_to(known, count), np.broadcast_to(high, count)
        for at in np.flatnonzero((known < low) | (known > most))[:1]:
            raise ValueError(
                f"{name} must lie in [{low}, {most[at]}] for sequence {at}; got {known[at]}"
            )
    return x

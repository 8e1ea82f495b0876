"""What a cache holds. Token ``t`` of an item lies in slot ``t % capacity`` of its buffers.

A compiled step cannot raise. Where an eager one would, the item fails instead: its length becomes
``limit + 1``, nothing more is stored, and its output is NaN until it is freed.
"""

from typing import NamedTuple

import numpy as np

from xattn._api.layout import swap_heads_and_length
from xattn._api.types import Layout
from xattn._core.call import MAX_OFFSET, Array
from xattn._frameworks.base import Framework

MOST_TOKENS = MAX_OFFSET - 1


class State(NamedTuple):
    keys: Array  # (..., Hkv, capacity, D) in either layout, so that attending transposes nothing
    values: Array  # (..., Hkv, capacity, Dv)
    lengths: Array  # (...) int32
    padding: Array  # (...) int32: the rows at the end of the last append that were not stored
    like: Array  # (...) of the user's dtype, which the buffers may widen
    dropped: Array | None = None  # (...) int32: a rolling cache's oldest tokens, now overwritten

    def capacity(self) -> int:
        return self.keys.shape[-2]

    def limit(self) -> int:
        """The greatest length."""
        return self.keys.shape[-2] if self.dropped is None else MOST_TOKENS

    def arrays(self) -> tuple[Array, ...]:
        return self[:-1] if self.dropped is None else (*self[:-1], self.dropped)


class Shared(NamedTuple):
    """The counts of a cache whose items are all alike and unpadded, so that no step reads them."""

    length: int
    dropped: int


def swap(x: Array, layout: Layout, framework: Framework) -> Array:
    """From the user's layout to the stored one, and back."""
    return swap_heads_and_length(x, framework.xp) if layout == "bshd" and x.ndim > 2 else x


def read(x: Array, framework: Framework) -> np.ndarray | None:
    """The values, unless they are traced."""
    if framework.storage.is_traced(x):
        return None
    return x if isinstance(x, np.ndarray) else framework.to_host(x)


def find_shared(framework: Framework, state: State) -> Shared | None:
    """None unless the items are alike, and that can be seen without waiting for a device."""
    numbers: list[int] = []
    for x in state.lengths, state.padding, state.dropped:
        known = np.zeros(1, np.int32) if x is None else framework.peek(x)
        found = set() if known is None else set(known.ravel().tolist())
        if len(found) != 1:
            return None
        numbers += found
    length, padding, dropped = numbers
    return None if padding or length > state.limit() else Shared(length, dropped)


def int32_within(framework: Framework, x: Array, low: int, high: int) -> Array:
    return framework.xp.astype(framework.clamp(x, low, high), framework.xp.int32)

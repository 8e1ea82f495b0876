"""How the probes' arrays, `(B, H, n, D)`, lie in the arguments and results of a function."""

from functools import cached_property

import numpy as np

from xattn.conformance._runner.arrays import without_missing_axes
from xattn.conformance._runner.sequences import Lengths
from xattn.conformance._runner.shape import Paging, Shape
from xattn.conformance._runner.tags import COMMON_PREFIX, IN_ORDER, SHARED


class Dense:
    """One array each for q, k and v, in a layout. The other storages override what differs.

    `store_*` turns a probe's array into the function's, and `load_*` turns one back.
    """

    def __init__(self, shape: Shape, layout: str = "bhsd") -> None:
        self.shape, self.layout = shape, layout

    def arguments(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, np.ndarray]:
        """The positional arguments, by name."""
        return {"q": self.store_rows(q), "k": self.store_rows(k), "v": self.store_rows(v)}

    def as_stored(self, x: np.ndarray) -> np.ndarray:
        """Keys or values as the function finds them, which differs where sequences share some."""
        return x

    def store_rows(self, x: np.ndarray) -> np.ndarray:
        """An array with a row for each query, such as q or d_out."""
        return x.swapaxes(1, 2) if self.layout == "bshd" else without_missing_axes(x, self.layout)

    def store_lse(self, x: np.ndarray) -> np.ndarray:
        return without_missing_axes(x, self.layout)

    def load_rows(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(1, 2) if self.layout == "bshd" else self.load_lse(x)

    def load_keys(self, x: np.ndarray) -> np.ndarray:
        return self.load_rows(x)

    def load_lse(self, x: np.ndarray) -> np.ndarray:
        """An array whose heads come before its queries in every layout: lse, or a bias."""
        return np.expand_dims(x, [n for n, axis in enumerate("bh") if axis not in self.layout])

    def lse_shape(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of lse, given that of q without its last axis."""
        return (rows[0], rows[2], rows[1]) if self.layout == "bshd" else rows


class Packed(Dense):
    """Sequences end to end, `(tokens, H, D)`. What lies past a length is loaded as zeros."""

    def __init__(self, shape: Shape, lengths: Lengths) -> None:
        super().__init__(shape, "(tokens, heads, D)")
        self.lengths = lengths
        self.has_query, self.has_key = lengths.has_query(shape), lengths.has_key(shape)

    def arguments(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "q": self.store_rows(q),
            "k": _pack(k, self.has_key),
            "v": _pack(v, self.has_key),
            "cu_seqlens_q": _bounds(self.lengths.queries),
            "cu_seqlens_k": _bounds(self.lengths.keys),
        }

    def store_rows(self, x: np.ndarray) -> np.ndarray:
        return _pack(x, self.has_query)

    def store_lse(self, x: np.ndarray) -> np.ndarray:
        return _pack(x, self.has_query).T

    def load_rows(self, x: np.ndarray) -> np.ndarray:
        return _unpack(x, self.has_query)

    def load_keys(self, x: np.ndarray) -> np.ndarray:
        return _unpack(x, self.has_key)

    def load_lse(self, x: np.ndarray) -> np.ndarray:
        return _unpack(x.T, self.has_query)

    def lse_shape(self, rows: tuple[int, ...]) -> tuple[int, ...]:
        return rows[::-1]


class Paged(Packed):
    """Packed queries, and keys in a pool of pages that a table lists for each sequence."""

    def __init__(
        self,
        shape: Shape,
        paging: Paging,
        lengths: Lengths,
        oldest: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """`oldest` is the first key of each sequence that is inside some query's window."""
        super().__init__(shape, lengths)
        self.paging = paging
        counts = -(-lengths.keys // paging.size)
        # Where all are equally long, the table has no entry after their last.
        width = max(counts.max(), 1) + (2 if shape.sequences else 0)
        self.needed = np.arange(width) < counts[:, None]
        self.pages = int(counts.sum()) + 3
        numbers = _page_numbers(self.pages, paging, rng)
        self.table = np.full(self.needed.shape, numbers[-1], dtype=np.int32)
        self.table[self.needed] = numbers[: counts.sum()]
        self._share(rng)
        if paging.frees_window:
            self.has_key = self.has_key & (np.arange(shape.keys) >= oldest[:, None])
            self.needed = self.needed & (np.arange(width) >= oldest[:, None] // paging.size)

    def _share(self, rng: np.random.Generator) -> None:
        """Give other sequences some of the longest one's pages, a partly used last one included."""
        owner = self.table[np.argmax(self.lengths.keys)].copy()
        counts = self.needed.sum(axis=1)
        if self.paging.placement == SHARED:
            borrowed = rng.random(self.needed.shape) < 0.6
        elif self.paging.placement == COMMON_PREFIX:
            # Equal sequences share all but a page, so that the prefix holds queries too.
            prefixes = rng.integers(counts // 2, counts + 1) if self.shape.sequences else counts - 1
            borrowed = np.arange(len(owner)) < np.maximum(prefixes, 1)[:, None]
        else:
            return
        self.table = np.where(borrowed & self.needed, owner, self.table)

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of each token, in the order of packing."""
        item, token = np.nonzero(self.has_key)
        return self.table[item, token // self.paging.size], token % self.paging.size

    def _pool(self, x: np.ndarray) -> np.ndarray:
        shape = self.pages, self.paging.size, x.shape[1], x.shape[3]
        pool = np.full(shape, self.paging.spare_slot)
        pool[self._slots] = _pack(x, self.has_key)
        return pool

    def arguments(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> dict[str, np.ndarray]:
        entry = self.paging.spare_entry
        table = self.table if entry is None else np.where(self.needed, self.table, np.int32(entry))
        return {
            "q": self.store_rows(q),
            "k_pages": self._pool(k),
            "v_pages": self._pool(v),
            "block_table": table,
            "kv_lengths": self.lengths.keys.astype(np.int32),
            "cu_seqlens_q": _bounds(self.lengths.queries),
        }

    def as_stored(self, x: np.ndarray) -> np.ndarray:
        if self.paging.placement not in (SHARED, COMMON_PREFIX):
            return x
        stored = self.load_keys(self._pool(x)[self._slots])
        return np.where(self.has_key[:, None, :, None], stored, x)


def _page_numbers(pages: int, paging: Paging, rng: np.random.Generator) -> np.ndarray:
    """The pages in the order of use. The last three stay spare, and are not the pool's ends."""
    if paging.placement == IN_ORDER or pages < 5:
        return np.arange(pages)
    inner = rng.permutation(np.arange(1, pages - 1))
    return np.concatenate([rng.permutation([0, pages - 1, *inner[3:]]), inner[:3]])


def _bounds(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)


def _pack(x: np.ndarray, present: np.ndarray) -> np.ndarray:
    return np.asarray(x.swapaxes(1, 2)[present])


def _unpack(x: np.ndarray, present: np.ndarray) -> np.ndarray:
    padded = np.zeros((*present.shape, *x.shape[1:]))
    padded[present] = x
    return padded.swapaxes(1, 2)

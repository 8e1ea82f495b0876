"""Random runs of every operation of `KVCache`, against one full call on each item's tokens.

The model is a list of tokens an item. Padding holds NaN, and so do some tokens that are truncated.
"""

import dataclasses
import pickle
from collections import Counter

import numpy as np
import pytest
from backends import assert_close

import xattn
from xattn import KVCache

ITEMS, HEADS, DEPTH = 3, 4, 4


def tilt(score, b, h, q_idx, kv_idx):
    return score + (q_idx % 3) * (kv_idx % 5) * 0.25


def skip_some(b, h, q_idx, kv_idx):
    return kv_idx % 4 != 1


OPTIONS = [
    {},
    {"window": (2, 0)},
    {"window": (3, 1), "causal": False},
    {"window": (5, 0), "sinks": [0.0, 1.0, -1.0, 2.0]},
    {"window": (3, 0), "alibi": [0.5, 0.25, 0.125, 1.0], "dropout": 0.3, "seed": 5},
    {"window": (1, 1), "causal": False, "score_mod": tilt, "mask_mod": skip_some},
    {"window": (3, 0), "mask": ..., "bias": ..., "segment_ids": ...},
]


@dataclasses.dataclass
class Item:
    tokens: np.ndarray  # (2, Hkv, length, D): keys and values
    dropped: int = 0

    def __len__(self):
        return self.tokens.shape[-2]


def edit(cache, method, *args, **options):
    return getattr(cache, method)(*args, **options)


class Machine:
    def __init__(self, backend, rolling, seed, implementation):
        self.backend, self.rolling, self.implementation = backend, rolling, implementation
        self.rng, self.capacity, self.seen = np.random.default_rng(seed), 6, Counter()
        self.items = [Item(np.zeros((2, 2, 0, DEPTH))) for _ in range(ITEMS)]
        self.is_ragged = seed % 2  # otherwise the items stay alike, which has a path of its own
        like = backend.array(np.zeros((ITEMS, 0, 2, DEPTH)))
        self.cache = KVCache.empty(like, like, capacity=6, layout="bshd", rolling=rolling)

    def per_item(self, low, highs):
        if self.is_ragged:
            return self.rng.integers(low, np.add(highs, 1), ITEMS)
        return np.full(ITEMS, self.rng.integers(np.max(low), np.min(highs) + 1))

    def apply(self, method, *args, refusal=None, **options):
        """Run an edit. A refused one must raise, and under jit is left out, since it cannot."""
        args, options = self.backend.arrays((args, options))
        if refusal is None:
            self.cache = self.backend.call(edit, self.cache, method, *args, **options)
        elif self.backend.name != "jax-jit":
            with pytest.raises(ValueError, match=refusal):
                edit(self.cache, method, *args, **options)
        self.seen[method if refusal is None else f"refused {method}"] += 1
        return refusal is None

    def append(self, poisoned=False):
        size = self.rng.choice([1, 1, 3, 8] if self.rolling else [1, 1, 3])
        counts = self.per_item(0, size) if self.is_ragged else np.full(ITEMS, size)
        new = self.rng.standard_normal((ITEMS, 2, 2, size, DEPTH)).astype(np.float32)
        for tokens, count in zip(new, counts, strict=True):
            tokens[..., 0 if poisoned else count :, :] = np.nan
        lengths = self.lengths()
        full = not self.rolling and np.any(lengths + counts > self.capacity)
        k, v = new.transpose(1, 0, 3, 2, 4)
        given = {"counts": counts} if self.is_ragged else {}
        if not self.apply("append", k, v, **given, refusal="overflows" if full else None):
            return
        for item, tokens, count in zip(self.items, new, counts, strict=True):
            item.tokens = np.concatenate([item.tokens, tokens[..., :count, :]], axis=-2)
            item.dropped = max(item.dropped, len(item) - self.capacity)
        if poisoned:
            self.truncate(np.where(lengths > [x.dropped for x in self.items], lengths, 0))
        else:
            self.attend(size, lengths)

    def draft_nan_and_take_it_back(self):
        self.append(poisoned=True)

    def truncate(self, wanted=None):
        lengths, dropped = self.lengths(), np.array([x.dropped for x in self.items])
        if wanted is None:
            wanted = self.per_item(0, lengths + 1)
        refusal = "has dropped" if np.any((wanted > 0) & (wanted <= dropped)) else None
        refusal = "between 0 and" if np.any(wanted > lengths) else refusal
        if self.apply("truncate", wanted if self.is_ragged else int(wanted[0]), refusal=refusal):
            self.items = [
                Item(x.tokens[..., :n, :], x.dropped if n else 0)
                for x, n in zip(self.items, wanted, strict=True)
            ]
        self.attend(1, self.lengths() - 1, after_append=False)

    def select(self):
        indices = self.rng.integers(-ITEMS, ITEMS + 1, ITEMS)
        if self.apply("select", indices, refusal="must lie in" if ITEMS in indices else None):
            self.items = [dataclasses.replace(self.items[n]) for n in indices]

    def resize(self):
        capacity = int(self.rng.choice([4, 6, 9]))
        too_small = any(len(x) - x.dropped > capacity for x in self.items)
        if self.apply("resize", capacity, refusal="cannot keep" if too_small else None):
            self.capacity = capacity

    def copy(self):
        is_plain = self.backend.name == "strict"  # its arrays cannot be pickled
        self.cache = self.cache.copy() if is_plain else pickle.loads(pickle.dumps(self.cache))

    def lengths(self):
        return np.array([len(x) for x in self.items])

    def attend(self, rows, positions, after_append=True):
        """`positions` are those of each item's first query."""
        if not after_append:  # a refused truncate keeps the padding, so clear it
            self.apply("truncate", self.lengths())
        options = {"causal": True} | OPTIONS[self.rng.integers(len(OPTIONS))]
        q = self.rng.standard_normal((ITEMS, HEADS, rows, DEPTH)).astype(np.float32)
        lengths, left = self.lengths(), options.get("window", [10**6])[0]
        longest = max(lengths.max(), 1)
        keys = np.full((2, ITEMS, 2, longest, DEPTH), np.nan, np.float32)
        for n, item in enumerate(self.items):
            keys[:, n, :, : len(item)] = item.tokens
        whole, own = self.with_columns(options, rows, longest)
        expected = xattn.attention(
            q, *keys, **whole, q_offset=positions, kv_lengths=lengths, implementation="dense"
        )
        p = positions[:, None] + np.arange(rows)
        is_real = p < lengths[:, None]
        lacks = is_real & (np.maximum(p - left, 0) < np.array([[x.dropped] for x in self.items]))

        q, own = self.backend.arrays((q.swapaxes(1, 2), own))
        own["implementation"] = self.implementation
        self.seen["refused attend" if lacks.any() else "attend"] += 1
        if lacks.any() and self.backend.name != "jax-jit":
            with pytest.raises(ValueError, match="has dropped"):
                self.cache.attend(q, **own)
            return
        out = self.backend.numpy(self.backend.call(edit, self.cache, "attend", q, **own))
        assert np.isnan(out[lacks]).all() and np.isfinite(out[~lacks]).all()
        assert_close(out[is_real & ~lacks], expected.swapaxes(1, 2)[is_real & ~lacks], "float32")

    def with_columns(self, options, rows, longest):
        """The options for the full call, and for the cache, whose key axis may be short."""
        if "mask" not in options:
            return options, dict(options)
        shortest = min(longest, self.capacity)
        count = self.rng.choice([shortest, self.capacity, longest if self.rolling else shortest])
        size, starts = max(count, longest), np.maximum(self.lengths() - count, 0)
        bias = self.rng.standard_normal((ITEMS, HEADS, rows, size)).astype(np.float32)
        q_ids, k_ids = (self.rng.random((ITEMS, n)) < 0.2 for n in (rows, size))

        def cut_by(cut):
            ids = q_ids.astype(np.int32), cut(k_ids).astype(np.int32)
            return options | {"mask": cut(bias[:, ::-1] < 1), "bias": cut(bias), "segment_ids": ids}

        def newest(x):
            return np.stack([y[..., at : at + count] for y, at in zip(x, starts, strict=True)])

        return cut_by(lambda x: x[..., :longest]), cut_by(newest)

    def check_buffers(self):
        assert self.backend.numpy(self.cache.lengths).tolist() == self.lengths().tolist()
        buffers = np.stack([self.backend.numpy(x) for x in (self.cache.keys, self.cache.values)])
        assert buffers.shape == (2, ITEMS, self.capacity, 2, DEPTH)
        for n, item in enumerate(self.items):
            held = np.arange(item.dropped, len(item))
            found = buffers[:, n, held % self.capacity].swapaxes(1, 2)
            np.testing.assert_array_equal(found, item.tokens[..., held, :])

    def run(self, steps):
        rare = self.draft_nan_and_take_it_back, self.truncate, self.select, self.resize, self.copy
        for _ in range(steps):
            self.rng.choice([*rare, *[self.append] * 4])()
            self.check_buffers()
        return self.seen


@pytest.mark.only(backend=("numpy", "strict", "torch", "torch-cuda"))
@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_any_run_equals_one_full_call(backend, rolling, seed):
    seen = Machine(backend, rolling, seed, "tiled").run(60 if backend.name == "strict" else 300)
    done = {"append", "attend", "truncate", "select", "resize"}
    refused = {f"refused {name}" for name in done - {"append" if rolling else "attend"}}
    assert seen.keys() == done | refused or (backend.name == "strict" and done <= seen.keys())


@pytest.mark.slow
@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("rolling", [False, True])
def test_a_run_on_the_compiled_kernel(backend, rolling):
    assert Machine(backend, rolling, 3, "llvm").run(300)["attend"] > 50


@pytest.mark.slow
@pytest.mark.only(backend=("jax", "jax-jit", "jax-gpu"))
@pytest.mark.parametrize("rolling", [False, True])
def test_a_run_on_jax(backend, quick_compiler, rolling):
    """It is short, since each new shape is a new program."""
    seed = int(backend.name != "jax") + 2 * rolling
    assert Machine(backend, rolling, seed, "dense").run(16)["attend"] > 3

"""Random paged caches, in which all that is unused is spoilt, and what they must give."""

import dataclasses
from functools import partial
from itertools import pairwise
from random import Random

import ml_dtypes
import numpy as np
from backends import numpy_dtype, rounded

import xattn
from xattn.conformance._reference import reference_attention

WILD = (-1, -(2**31), 2**31 - 1, 10**6)
EIGHT_BITS = {"int8": np.dtype("int8"), "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn)}


@dataclasses.dataclass
class Step:
    """The arguments of `paged_attention`, in NumPy and in their true dtypes."""

    q: np.ndarray
    k_pages: np.ndarray
    v_pages: np.ndarray
    table: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray
    scales: dict

    def call(self, convert=np.asarray, function=xattn.paged_attention, **options):
        arrays = self.q, self.k_pages, self.v_pages, self.table, self.lengths
        named = {"cu_seqlens_q": self.bounds, **self.scales}
        named = {name: convert(x) for name, x in named.items()}
        return function(*map(convert, arrays), **named, **options)

    def gathered(self, sequence, name):
        """One sequence's k or v, with zeros for the pages that a window has freed."""
        pool, scale = getattr(self, f"{name}_pages"), self.scales.get(f"{name}_scale")
        if scale is not None:
            with np.errstate(invalid="ignore"):  # in the unused slots
                pool = pool.astype(np.float64) * np.asarray(scale, np.float64)[..., None]
        t = np.arange(self.lengths[sequence])
        pages = self.table[sequence, t // pool.shape[1]]
        is_held = (pages >= 0) & (pages < len(pool))
        x = pool[np.where(is_held, pages, 0), t % pool.shape[1]]
        return np.where(is_held[:, None, None], x, np.zeros_like(x))

    def one_by_one(self, function, **options):
        """out and lse, joined from `function(q, k, v)` of each sequence. It gets its own `b`."""
        outs, lses = [], []
        for b, (start, stop) in enumerate(pairwise(self.bounds)):
            own = {n: x(b) if n.endswith("_mod") else x for n, x in options.items()}
            k, v = (self.gathered(b, name) for name in "kv")
            out, lse = function(self.q[start:stop], k, v, layout="bshd", **{"causal": True} | own)
            outs.append(out), lses.append(lse)
        return np.concatenate(outs), np.concatenate(lses, axis=1)

    def expected(self, **options):
        def reference(*qkv, **options):
            finite = [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in qkv]
            return reference_attention(*finite, **options)

        return self.one_by_one(reference, **options)


def make_step(
    sequences, dtype="float32", stored=None, page_size=4, heads=(4, 2), sizes=(16, 16), left=None,
    seed=0,
):  # fmt: skip
    """`sequences` holds `(queries, keys)`. Pages are shuffled, and first pages may be shared."""
    rng, (query_heads, kv_heads) = np.random.default_rng(seed), heads
    counts, lengths = np.array(sequences, np.int32).reshape(-1, 2).T
    needs = -(-lengths // page_size)
    pages, width = needs.sum() + 3, needs.max(initial=0) + rng.integers(3)
    table = rng.choice(WILD, (len(sequences), width)).astype(np.int32)
    free, is_used = list(rng.permutation(pages)), np.zeros((pages, page_size), bool)
    for b, (queries, keys) in enumerate(sequences):
        first = 0 if left is None else max(keys - queries - left, 0)
        for column in range(first // page_size, needs[b] if queries else 0):
            shares = b and column < 2 and table[b - 1, column] not in WILD and rng.random() < 0.5
            table[b, column] = table[b - 1, column] if shares else free.pop()
        t = np.arange(first, keys if queries else 0)
        is_used[table[b, t // page_size], t % page_size] = True

    pools, scales = [], {}
    for name, size in zip("kv", sizes, strict=True):
        x = rng.standard_normal((pages, page_size, kv_heads, size))
        if stored:
            scale = np.abs(x).max(-1, initial=1e-3) / (127 if stored == "int8" else 448)
            x = x / scale[..., None]
            scale[~is_used] = rng.choice([np.nan, np.inf, 1e38], scale[~is_used].shape)
            scales[f"{name}_scale"] = scale.astype(np.float32)
        if stored != "int8":
            x[~is_used] = rng.choice([np.nan, np.inf, -np.inf, 400], x[~is_used].shape)
        held = EIGHT_BITS[stored] if stored else numpy_dtype(dtype)
        pools.append((x.round() if stored == "int8" else x).astype(held))
    q = rounded(rng.standard_normal((counts.sum(), query_heads, sizes[0])), dtype)
    bounds = np.cumsum([0, *counts]).astype(np.int32)
    return Step(q.astype(numpy_dtype(dtype)), *pools, table, lengths.copy(), bounds, scales)


def draw_step(seed, dtype, stored=None, most_keys=300):
    """A step, and options that compile nothing on a CPU."""
    random = Random(f"{seed} {dtype} {stored}")
    sequences = []
    for _ in range(random.choice([1, 2, 3, 6])):
        keys = random.choice([0, 1, 5, 16, 33, random.randrange(most_keys), most_keys])
        sequences.append((random.choice([0, 1, 1, 1, 2, 5, 19, min(keys, 70)]), keys))
    left, kv_heads = random.choice([None, None, 0, 6, 40]), random.choice([1, 2, 3])
    step = make_step(
        sequences,
        dtype,
        stored,
        page_size=random.choice([1, 2, 3, 16, 16, 50, 256]),
        heads=(kv_heads * random.choice([1, 1, 3, 4, 8]), kv_heads),
        sizes=(random.choice([5, 16, 32, 64]), random.choice([3, 16, 32, 80])),
        left=left,
        seed=seed,
    )
    return step, {"causal": random.random() < 0.8, "window": (left, random.choice([None, 2]))}


def converter(backend):
    """Copies an array to the backend in the dtype that it has."""

    def convert(x):
        x = np.asarray(x)
        if backend.framework == "torch" and x.dtype == EIGHT_BITS["float8_e4m3fn"]:
            return backend.array(x.view(np.int8)).view(backend.module.float8_e4m3fn)
        return backend.array(x, x.dtype.name)

    return convert


def run(cell, step, **options):
    """out and lse in NumPy."""
    options |= {"return_lse": True, "implementation": cell.implementation}
    function = partial(cell.backend.call, xattn.paged_attention)
    out, lse = step.call(converter(cell.backend), function, **options)
    return cell.backend.read(out, cell.dtype), cell.backend.read(lse, cell.wide_dtype)

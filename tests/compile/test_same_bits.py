"""An item's output depends on that item alone, and its gradients repeat."""

import numpy as np
import pytest
from backends import Backend, assert_close, normal, numpy_dtype
from compile.jobs import assert_same_bits, both_passes, watch_jobs

import xattn

KEYS = 2300  # several stretches of tiles, and a ragged end
SCORED = {"softcap": 4.0, "alibi": [0.01, 0.02, 0.0, 0.001], "sinks": [0.5, -1.0, 0.0, 2.0]}
OPTIONS = {"causal": {"causal": True}, "window": {"window": (1200, 3)}, "scored": SCORED}
every_case = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def inputs(queries, batch=1, heads=(4, 2), depth=32, dtype="float32"):
    q, k = (batch, heads[0], queries, depth), (batch, heads[1], KEYS, depth)
    return [x.astype(numpy_dtype(dtype)) for x in normal(q, k, k, q)]


def attend(q, k, v, **options):
    """The output, with lse as one more column."""
    out, lse = xattn.attention(q, k, v, return_lse=True, implementation="llvm", **options)
    return np.concatenate([np.asarray(out, np.float32), np.asarray(lse)[..., None]], axis=-1)


@every_case
@pytest.mark.parametrize("queries", [1, 70])
def test_other_items_and_the_batch_size(options, queries):
    q, k, v, _ = inputs(queries, batch=5)
    q[0], k[1], v[3] = np.nan, 1e30, np.inf
    alone = attend(q[2:3], k[2:3], v[2:3], **options)
    assert np.isfinite(alone).all()
    assert_same_bits(attend(q, k, v, **options)[2:3], alone)


@every_case
@pytest.mark.parametrize("length", [5, 131, 1100])
@pytest.mark.parametrize("by", ["kv_lengths", "mask"])
def test_padded_beside_a_longer_neighbour(options, length, by):
    q, k, v, _ = inputs(150, batch=2)
    offset, lengths = max(length - 40, 0), np.array([length, KEYS])
    rows = slice(min(40, length))
    alone = attend(q[:1, :, rows], k[:1, :, :length], v[:1, :, :length], q_offset=offset, **options)
    k[0, :, length:] = v[0, :, length:] = np.nan
    padding = lengths if by == "kv_lengths" else np.arange(KEYS) < lengths[:, None, None, None]
    padded = attend(q, k, v, q_offset=[offset, KEYS - 150], **{by: padding}, **options)
    assert_same_bits(padded[:1, :, rows], alone)


@every_case
@pytest.mark.parametrize("queries", [1, 70])
def test_the_thread_count(options, queries):
    found, splits = [], set()
    for threads in 1, 2, 3, 7, 16:
        with watch_jobs(threads) as jobs:
            found.append(attend(*inputs(queries)[:3], **options))
        splits.add(jobs[0].splits)
        assert_same_bits(found[-1], found[0])
    assert len(splits) > 1


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.parametrize("case", ["causal", "scored"])
def test_the_framework(name, case):
    q, k, v, _ = inputs(70)
    expected = attend(q, k, v, **OPTIONS[case])
    assert_same_bits(attend(*Backend(name).arrays((q, k, v)), **OPTIONS[case]), expected)


def test_the_layout_and_the_strides():
    q, k, v, _ = inputs(2)
    expected = attend(q, k, v, causal=True)
    assert_same_bits(attend(*map(np.asfortranarray, (q, k, v)), causal=True), expected)
    swapped = [x.swapaxes(1, 2).copy() for x in (q, k, v)]
    out = xattn.attention(*swapped, causal=True, layout="bshd", implementation="llvm")
    assert_same_bits(out.swapaxes(1, 2), expected[..., :-1])


@pytest.mark.parametrize(
    ("heads", "depth", "precision", "options"),
    [
        ((1, 1), 64, "float32", {}),
        ((4, 1), 32, "float32", {"window": (1200, 0)}),
        ((6, 1), 20, "float32", {}),
        ((4, 2), 32, "float32", SCORED),
        ((3, 1), 32, "bfloat16", {}),
        ((7, 1), 48, "float32", {}),  # k and v are read twice
    ],
)
def test_a_decoded_row_equals_its_prefill_row(heads, depth, precision, options):
    q, k, v, _ = inputs(KEYS, heads=heads, depth=depth, dtype=precision)
    prefill = attend(q, k, v, causal=True, **options)
    for row in 0, 15, 127, 128, 1023, 1024, 1500, KEYS - 1:
        cache = xattn.KVCache.empty(k, v, capacity=2500)
        cache = cache.append(k[:, :, : row + 1], v[:, :, : row + 1])
        out = cache.attend(q[:, :, row : row + 1], implementation="llvm", **options)
        assert_same_bits(out.astype(np.float32), prefill[:, :, row : row + 1, :-1])


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("shared", [False, True], ids=["one-head", "shared-keys"])
def test_gradients_repeat_when_threads_share_the_work(threads, shared):
    q, k, v, d_out = inputs(500, batch=3 if shared else 1, heads=(1, 1))
    arrays = q, k[:1], v[:1], d_out
    with watch_jobs(1):
        alone = both_passes(*arrays, causal=True)
    with watch_jobs(threads) as jobs:
        first, *others = (both_passes(*arrays, causal=True) for _ in range(5))
    assert jobs[1].threads == jobs[1].splits == threads
    for name, x in first.items():
        assert_close(x, alone[name], "float32")
        for other in others:
            assert_same_bits(other[name], x)


def test_decoding_one_long_head_uses_every_thread():
    q, k = np.ones((1, 16), np.float32), np.ones((20_000, 16), np.float32)
    with watch_jobs(8) as jobs:
        assert (xattn.attention(q, k, k, implementation="llvm") == 1).all()
    assert jobs[0].tasks >= jobs[0].threads == 8


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("together", ["heads", "batch"])
def test_items_that_take_turns_at_a_tile_keep_their_bits(precision, together):
    """A token's heads lie together, or the keys are broadcast. Each item has its own reach."""
    batch, heads = (3, 10) if together == "heads" else (19, 3)
    shapes = (batch, 1, 2 * heads, 48), (batch if together == "heads" else 1, 1300, heads, 48)
    q, k = (x.astype(numpy_dtype(precision)) for x in normal(*shapes))
    rng = np.random.default_rng(0)
    starts = np.repeat(rng.integers(0, 900, (batch, heads, 1, 1)), 2, axis=1)
    options = {"mask": np.arange(1300) >= starts, "kv_lengths": rng.integers(900, 1300, batch)}
    with watch_jobs(1) as jobs:
        out = xattn.attention(q, k, k, layout="bshd", **options)
        apart = np.broadcast_to(k, (batch, *k.shape[1:])).swapaxes(1, 2).copy()
        assert_same_bits(
            out.swapaxes(1, 2), xattn.attention(q.swapaxes(1, 2), apart, apart, **options)
        )
    assert [job.panel_items for job in jobs] == [10, 1]

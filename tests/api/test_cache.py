"""`KVCache` on every backend: any split equals one causal call, and misuse is never silent."""

import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from backends import UNJITTED, assert_close, normal

from xattn import KVCache
from xattn.conformance._reference import reference_attention

TOKENS = 19
SHAPES = (2, 4, TOKENS, 8), (2, 2, TOKENS, 8), (2, 2, TOKENS, 8)
EVERYTHING = {
    "window": (5, 0),
    "alibi": [0.5, 0.25, 0.125, 0.0625],
    "sinks": [0.0, 1.0, -1.0, 2.0],
    "softcap": 4.0,
    "scale": 0.5,
}


def step(cache, q, k, v, counts=None, **options):
    cache = cache.append(k, v, counts=counts)
    return cache, cache.attend(q, **options)


def attend_causally(cache, q):
    return cache.attend(q)


def in_steps(backend, dtype, arrays, cuts, layout="bhsd", **options):
    """Return the joined outputs of one step for each span between the cuts."""

    def laid_out(x):
        return x.swapaxes(-2, -3) if layout == "bshd" and x.ndim > 2 else x

    likes = (backend.array(laid_out(x[..., :0, :]), dtype) for x in arrays[1:])
    cache, outs = KVCache.empty(*likes, capacity=cuts[-1] + 5, layout=layout), []
    for start, stop in itertools.pairwise(cuts):
        chunk = [backend.array(laid_out(x[..., start:stop, :]), dtype) for x in arrays]
        cache, out = backend.call(step, cache, *chunk, **options)
        outs.append(laid_out(backend.read(out, dtype)))
    return np.concatenate(outs, axis=-2)


def filled(backend, tokens=3, capacity=4):
    """Return a cache that holds some tokens, a query, a key to append, and the query's output."""
    q, k = backend.arrays(normal((2, 2, 1, 4), (2, 1, tokens, 4)))
    cache = KVCache.empty(k, k, capacity=capacity).append(k, k)
    return cache, q, k[..., :1, :], backend.numpy(cache.attend(q))


@pytest.mark.only(implementation="auto")
def test_a_prefill_and_single_steps_equal_one_call(cell):
    arrays = cell.normal(*SHAPES)
    out = in_steps(cell.backend, cell.dtype, arrays, [0, 16, 17, 18, 19])
    cell.assert_close(out, reference_attention(*arrays, causal=True)[0])


@pytest.mark.only(dtype="float32", implementation=("tiled", "dense"))
def test_options_read_the_positions_of_the_whole_sequence(cell, small_tiles):
    arrays = cell.normal(*SHAPES[:2], (2, 2, TOKENS, 3))
    options = EVERYTHING | {"implementation": cell.implementation}
    out = in_steps(cell.backend, "float32", arrays, [0, 9, 10, 19], "bshd", **options)
    cell.assert_close(out, reference_attention(*arrays, causal=True, **EVERYTHING)[0])


@pytest.mark.only(backend=("numpy", "torch", "torch-cuda"))
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("options", [{}, {"window": (3, 0)}, EVERYTHING], ids=len)
def test_any_split_equals_one_call(backend, layout, options):
    arrays, rng = normal(*SHAPES), np.random.default_rng(0)
    expected, _ = reference_attention(*arrays, causal=True, **options)
    for _ in range(8):
        cuts = [0, *sorted(rng.integers(0, TOKENS, 5).tolist()), TOKENS]  # empty chunks too
        out = in_steps(backend, "float32", arrays, cuts, layout, **options)
        assert_close(out, expected, "float32")


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.parametrize("lead", [(), (2,), (2, 3, 2)])
@pytest.mark.parametrize("counts", [None, 2])
def test_any_batch_shape(backend, lead, counts):
    arrays = normal(*[(*lead, 4, 5)] * 3)
    out = in_steps(backend, "float32", arrays, [0, 2, 4], "bshd", counts=counts)
    assert_close(out, reference_attention(*arrays, causal=True)[0], "float32")


def test_items_of_different_lengths(backend):
    arrays = normal((3, 4, 12, 8), (3, 2, 12, 8), (3, 2, 12, 8))
    expected, expected_lse = reference_attention(*arrays, causal=True, **EVERYTHING)
    cache, held = KVCache.empty(*backend.arrays(arrays[1:]), capacity=12), np.zeros(3, int)
    # The last chunk is wider than the room that is left, though its counts are not.
    for counts in np.array([[5, 2, 0], [1, 1, 1], [4, 0, 5], [2, 5, 3]]):
        chunk = [np.full((*x.shape[:2], 5, 8), np.nan) for x in arrays]
        spans = [slice(at, at + n) for at, n in zip(held, counts, strict=True)]
        for (part, x), item in itertools.product(zip(chunk, arrays, strict=True), range(3)):
            part[item, :, : counts[item]] = x[item, :, spans[item]]
        given = backend.arrays([*chunk, counts])
        cache, result = backend.call(step, cache, *given, return_lse=True, **EVERYTHING)
        out, lse = map(backend.numpy, result)
        for item, (span, n) in enumerate(zip(spans, counts, strict=True)):
            assert_close(out[item, :, :n], expected[item, :, span], "float32")
            assert_close(lse[item, :, :n], expected_lse[item, :, span], "float32")
        held += counts
        assert backend.numpy(cache.lengths).tolist() == held.tolist()


@pytest.mark.only(backend=UNJITTED)
def test_a_padded_append_may_be_wider_than_the_capacity(backend):
    q, k = normal((2, 1, 6, 4), (2, 1, 6, 4))
    x = backend.array(k)
    cache = KVCache.empty(x, x, capacity=3).append(x, x, counts=[3, 1])
    expected, _ = reference_attention(q, k, k, causal=True, kv_lengths=[3, 1])
    expected[0, :, 3:] = expected[1, :, 1:] = 0  # rows of padding see no key
    assert_close(backend.numpy(cache.attend(backend.array(q))), expected, "float32")


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.slow
def test_cross_attention_with_options_over_the_capacity(backend):
    q, k, bias = normal((2, 2, 7, 4), (2, 2, 3, 4), (7, 5))
    options = {
        "mask": np.arange(5)[None] != 1,
        "bias": bias,
        "segment_ids": (np.arange(7) % 2, np.arange(5) // 2),
    }
    x = backend.array(k)
    cache = KVCache.empty(x, x, capacity=5).append(x, x)
    out = cache.attend(backend.array(q), causal=False, **backend.arrays(options))
    k = np.pad(k, [(0, 0), (0, 0), (0, 2), (0, 0)])
    expected, _ = reference_attention(q, k, k, kv_lengths=3, **options)
    assert_close(backend.numpy(out), expected, "float32")


@pytest.mark.only(backend=("numpy", "torch"))
def test_seeded_dropout_does_not_depend_on_the_split(backend):
    arrays, options = normal(*SHAPES), {"dropout": 0.5, "seed": 3}
    whole = in_steps(backend, "float32", arrays, [0, TOKENS], **options)
    assert_close(in_steps(backend, "float32", arrays, [0, 4, 5, 19], **options), whole, "float32")
    assert np.abs(whole - reference_attention(*arrays, causal=True)[0]).max() > 0.1


def test_an_empty_cache_gives_zeros(backend):
    x = backend.array(np.ones((2, 2, 1, 4)))
    cache = KVCache.empty(x, x, capacity=4)
    assert (cache.capacity, cache.layout) == (4, "bhsd")
    assert not backend.numpy(backend.call(attend_causally, cache, x)).any()


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.parametrize("counts", [None, [0, 2]])
def test_overflow_raises_and_changes_nothing(backend, counts):
    cache, q, k, before = filled(backend)
    two = backend.array(np.ones((2, 1, 2, 4)))
    with pytest.raises(ValueError, match=r"holds \[3, 3\] tokens.*capacity of 4"):
        cache.append(two, two, counts=counts)
    np.testing.assert_array_equal(backend.numpy(cache.attend(q)), before)
    assert backend.numpy(cache.append(k, k).lengths).tolist() == [4, 4]


@pytest.mark.only(backend=UNJITTED)
def test_the_old_cache_is_used_up(backend):
    old, q, k, _ = filled(backend)
    old.append(k, k)
    uses = lambda: old.attend(q), lambda: old.append(k, k), lambda: old.lengths, old.copy
    for use in (*uses, lambda: pickle.dumps(old)):
        with pytest.raises(ValueError, match=r"used up.*cache = cache\.append"):
            use()
    assert "used up" in repr(old)


@pytest.mark.only(backend=("numpy", "torch", "jax"))
@pytest.mark.parametrize(
    "duplicate",
    [KVCache.copy, copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))],
    ids=["method", "copy", "deepcopy", "pickle"],
)
def test_a_copy_goes_its_own_way(backend, duplicate):
    cache, q, k, before = filled(backend)
    branch = duplicate(cache).append(k, k)
    first = backend.numpy(branch.attend(q))
    np.testing.assert_array_equal(backend.numpy(cache.attend(q)), before)
    other = cache.append(-k, -k)
    np.testing.assert_array_equal(backend.numpy(branch.attend(q)), first)
    assert not np.allclose(backend.numpy(other.attend(q)), first)


@pytest.mark.only(backend=("numpy", "torch"))
def test_changing_the_lengths_that_it_gave_leaves_the_cache_alone(backend):
    cache, *_ = filled(backend)
    cache.lengths[0] = 0
    assert cache.lengths.tolist() == [3, 3]


@pytest.mark.parametrize("counts", [None, [1, 0]])
@pytest.mark.parametrize("kind", [np.float32, np.float16])
def test_a_step_allocates_nothing_of_the_capacitys_size(counts, kind):
    x = np.ones((2, 1, 2, 64), kind)
    step(KVCache.empty(x, x, capacity=2**16, layout="bshd"), x, x, x, counts)  # to compile
    cache = KVCache.empty(x, x, capacity=2**16, layout="bshd")
    tracemalloc.start()
    try:
        step(cache, x, x, x, counts)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**16


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_bad_input_names_its_cause(backend):
    cache, q, k, before = filled(backend)
    half, wide, two = backend.array(np.ones(k.shape), "float16"), k[..., :3], q[:, :1][:, :, [0, 0]]
    cases = [
        (TypeError, "KVCache.empty", KVCache),
        (TypeError, "capacity must be an int", lambda: KVCache.empty(k, k, capacity=4.0)),
        (ValueError, "capacity must lie in", lambda: KVCache.empty(k, k, capacity=0)),
        (ValueError, "layout must be one of", lambda: KVCache.empty(k, k, capacity=4, layout="x")),
        (ValueError, "differ only in the last", lambda: KVCache.empty(k, q, capacity=4)),
        (TypeError, "v_like is list", lambda: KVCache.empty(k, [1.0], capacity=4)),
        (TypeError, "k is (torch.)?float16", lambda: cache.append(half, k)),
        (ValueError, r"k must have shape \(2, 1, T, 4\)", lambda: cache.append(q, k)),
        (ValueError, r"v must have shape \(2, 1, T, 4\)", lambda: cache.append(k, wide)),
        (ValueError, "same length", lambda: cache.append(k, two)),
        (TypeError, "counts must be an int", lambda: cache.append(k, k, counts=[0.5, 1.0])),
        (ValueError, r"batch shape \(2,\)", lambda: cache.append(k, k, counts=[1, 1, 1])),
        (ValueError, r"lie in \[0, 1\]", lambda: cache.append(k, k, counts=[-1, 0])),
        (ValueError, r"lie in \[0, 1\]", lambda: cache.append(k, k, counts=2)),
        (TypeError, "q is (torch.)?float16", lambda: cache.attend(half)),
        (ValueError, r"q must have shape \(2, a multiple of 1, L, 4\)", lambda: cache.attend(wide)),
        (ValueError, "Give it to KVCache.empty", lambda: cache.attend(q, layout="bshd")),
    ]
    for error, message, misuse in cases:
        with pytest.raises(error, match=message):
            misuse()
    np.testing.assert_array_equal(backend.numpy(cache.attend(q, layout="bhsd")), before)

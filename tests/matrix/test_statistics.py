"""`attention_stats` and the compiled `attention_weights`, against one tile of float64 weights."""

import math
from functools import partial

import numpy as np
import pytest
from backends import TORCH, UNJITTED, assert_close, map_leaves, normal, rounded
from mixes import every_option, for_mixes
from variants import FUNCTIONS, SHAPES, bind, make_tables

import xattn

pytestmark = [
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.only(implementation=("tiled", "dense", "llvm", "triton")),
    pytest.mark.on_jax(backend="jax-jit", dtype="float32", implementation=("tiled", "llvm")),
]


def expected_stats(q, k, **options):
    options |= {"implementation": "dense"}
    weights = xattn.attention_weights(q, k, **options)
    _, lse = xattn.attention(q, k, k, return_lse=True, **options)
    with np.errstate(divide="ignore"):
        max_score = lse + np.log(weights.max(axis=-1, initial=0))
    return lse, max_score, xattn.row_entropy(weights), weights.sum(-2)


def stats(cell, q, k, function=xattn.attention_stats, **options):
    found = cell.call(function, q, k, key_mass=True, **options)
    assert found._fields == ("lse", "max_score", "entropy", "key_mass")
    return found._make(cell.backend.read(x, cell.wide_dtype) for x in found)


def assert_stats(found, expected, dtype):
    """Whatever the input's dtype, nothing is rounded to less than float32."""
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, "float64" if dtype == "float64" else "float32")


def check(cell, q, k, **options):
    def as_held(x):
        return rounded(x, cell.dtype) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x

    expected = expected_stats(q, k, **map_leaves(as_held, options))
    assert_stats(stats(cell, q, k, **options), expected, cell.dtype)


@pytest.mark.slow
def test_mixes_of_options(cell, small_tiles):
    def check_mix(mix):
        # Without v, q has to carry the batch shape that the options were drawn for.
        q = np.broadcast_to(mix.q, (*mix.scores[:-3], *mix.q.shape[-3:]))
        options = {name: x for name, x in mix.options.items() if name not in ("dropout", "seed")}
        check(cell, q, mix.k, **options)

    examples = {"llvm": 2, "triton": 1}.get(cell.implementation, 10)  # each mix is compiled
    for_mixes(cell, check_mix, examples=examples, on_jax=1)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.only(dtype=("float32", "bfloat16"))
def test_every_option_at_once(cell, small_tiles):
    check(cell, *cell.normal((2, 4, 19, 8), (2, 2, 19, 8)), **every_option(cell.dtype))


def with_functions(function, q, k, tables, **options):
    return function(q, k, **{name: bind(x, tables) for name, x in FUNCTIONS.items()}, **options)


@pytest.mark.slow
@pytest.mark.only(dtype="float32")
def test_score_and_mask_functions(cell, small_tiles):
    (q, k), options = cell.normal(*SHAPES[:2]), {"tables": make_tables(), "alibi": np.ones(4) / 8}
    found = stats(cell, q, k, partial(with_functions, xattn.attention_stats), **options)
    assert_stats(found, with_functions(expected_stats, q, k, **options), cell.dtype)


@pytest.mark.slow
@pytest.mark.only(backend=UNJITTED, dtype="float32")
@pytest.mark.on_jax(backend="jax")
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (1, 1), (5, 1), (0, 5), (5, 0)])
def test_decoding_and_empty_lengths(cell, small_tiles, queries, keys):
    check(cell, *cell.normal((2, 4, queries, 8), (2, 2, keys, 8)), causal=True)


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32")
def test_key_mass_is_none_unless_asked_for(cell):
    q, k = cell.normal((3, 8), (5, 8))
    *rows, mass = cell.call(xattn.attention_stats, q, k)
    assert mass is None
    assert_stats(map(cell.backend.numpy, rows), expected_stats(q, k)[:3], cell.dtype)


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32")
def test_rows_that_see_no_key(cell):
    q, k = cell.normal((2, 3, 8), (2, 5, 8))
    sinks = np.array([0.5, -np.inf])
    lse, max_score, entropy, mass = stats(cell, q, k, kv_lengths=0, sinks=sinks)
    assert lse.tolist() == [[0.5] * 3, [-np.inf] * 3]
    assert (max_score == -np.inf).all() and not entropy.any() and not mass.any()


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32")
def test_a_sink_is_no_score(cell):
    q, k = cell.normal((2, 3, 8), (2, 5, 8))
    found = stats(cell, q, k, sinks=np.array([200.0, -200.0]))
    cell.assert_close(found.max_score, (q @ k.mT).max(-1) / math.sqrt(8))
    assert (found.lse[0] == 200).all() and found.entropy[0].max() < 1e-30


@pytest.mark.only(dtype="float32")
@pytest.mark.parametrize("common", [-1e6, 1e6])
def test_entropy_is_accurate_beside_a_large_common_score(cell, small_tiles, common):
    # float32 holds these scores exactly, but ``lse - mean(score)`` only to a sixteenth.
    scores = np.random.default_rng(0).integers(-24, 24, (19, 1)) / 8
    q, k = np.ones((19, 1)), scores + common
    _, max_score, entropy, mass = expected_stats(q, scores, causal=True)
    found = stats(cell, q, k, causal=True)
    cell.assert_close(found.entropy, entropy)
    cell.assert_close(found.key_mass, mass)
    np.testing.assert_allclose(found.max_score - common, max_score, atol=1e-9)


@pytest.mark.only(dtype="float32")
def test_scores_at_both_ends_of_the_range(cell, small_tiles):
    q, k = np.ones((19, 1)), np.where(np.arange(19) < 9, -3e38, 3e38)[:, None]
    counts = np.r_[1:10, 1:11]
    cell.assert_close(stats(cell, q, k, causal=True).entropy, np.log(counts))


@pytest.mark.slow
@pytest.mark.only(dtype=("float32", "bfloat16"))
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e15])
def test_hidden_keys_and_idle_queries_change_no_bit(cell, small_tiles, poison):
    q, k = cell.normal((2, 4, 19, 8), (2, 2, 19, 8))
    options = {"causal": True, "q_offset": -2, "kv_lengths": np.array([19, 11])}
    clean = stats(cell, q, k, **options)
    q[:, :, :2], k[0, :, 17:], k[1, :, 11:] = poison, poison, poison
    np.testing.assert_equal(tuple(stats(cell, q, k, **options)), tuple(clean))


@pytest.mark.only(dtype="float32")
def test_nan_shows_in_the_rows_that_see_it_and_the_keys_that_they_see(cell, small_tiles):
    q, k = cell.normal((19, 8), (19, 8))
    clean = stats(cell, q, k, window=(2, 0))
    k[9, 3] = np.nan
    rows, keys = np.isin(range(19), [9, 10, 11]), np.isin(range(19), range(7, 12))
    for x, y, bad in zip(stats(cell, q, k, window=(2, 0)), clean, [rows] * 3 + [keys], strict=True):
        np.testing.assert_array_equal(x, np.where(bad, np.nan, y))


@pytest.mark.slow
@pytest.mark.only(backend=("numpy", *TORCH, "jax", "jax-gpu"), implementation="auto")
@pytest.mark.only(dtype="float32")
@pytest.mark.on_jax(backend="jax", implementation="auto")
def test_entropy_at_32768_tokens_stays_level_when_scaled_and_collapses_when_not(cell):
    length, depth = 32_768, 64
    q, k = cell.normal((length, depth), (length, depth))
    found = stats(cell, q, k, causal=True)
    # Standard-normal scores over n keys have the entropy log(n) - 1/2.
    deficit = np.log(np.arange(1, length + 1)) - found.entropy
    assert deficit.min() > -1e-5
    assert deficit[1024:].reshape(-1, 1024).mean(-1) == pytest.approx([0.5] * 31, abs=0.03)
    assert found.key_mass.sum() == pytest.approx(length, rel=1e-5)

    last = expected_stats(q[-64:], k, causal=True)
    assert_stats([x[-64:] for x in found], [x[-64:] for x in last], cell.dtype)
    assert stats(cell, q[-2048:], k, causal=True, scale=1.0).entropy.mean() < 1.5


@pytest.mark.slow
@pytest.mark.only(backend="torch", dtype="float32", implementation="llvm")
@pytest.mark.parametrize("queries", [3, 700])
def test_threads_that_share_one_heads_keys(cell, queries):
    check(cell, *cell.normal((queries, 64), (9000, 64)), causal=True)


@pytest.mark.slow
@pytest.mark.only(implementation=("llvm", "triton"))
def test_compiled_weights_with_every_option(cell, small_tiles):
    q, k = cell.normal((2, 19, 4, 8), (2, 19, 2, 8))
    options = every_option(cell.dtype) | {"dropout": 0.25, "seed": 3, "layout": "bshd"}
    expected = xattn.attention_weights(q, k, implementation="dense", **options)
    found = cell.weights(q, k, **options)
    cell.assert_close(found, expected)
    np.testing.assert_array_equal(found == 0, expected == 0)


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32", implementation="auto")
def test_weights_are_contiguous_in_both_layouts(cell):
    weights = cell.call(xattn.attention_weights, *normal(*[(2, 5, 3, 8)] * 2), layout="bshd")
    is_numpy = cell.backend.name == "numpy"
    assert weights.flags.c_contiguous if is_numpy else weights.is_contiguous()

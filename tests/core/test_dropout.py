"""Dropout: its statistics, and a pattern that depends only on the seed and the coordinates."""

import itertools

import numpy as np
import pytest
from backends import JAX, TORCH, UNJITTED, assert_close, normal, tiles
from mixes import keep_pattern

import xattn

SCORES = (2, 4, 13, 19)
LARGE = (2, 3, 256, 256)

pytestmark = pytest.mark.usefixtures("quick_compiler")


def assert_rate(events, rate):
    """Independent events stay within five standard errors of their rate."""
    assert abs(events.mean() - rate) < 5 * np.sqrt(rate * (1 - rate) / events.size)


def pattern_of(cell, layout="bhsd", kv_heads=4, **options):
    """With equal scores and the identity for v, the output is the dropped weights."""
    batch, _, _, keys = SCORES
    q, k = np.zeros(SCORES), np.zeros((batch, kv_heads, keys, keys))
    inputs = q, k, k + np.eye(keys)
    if layout == "bshd":
        inputs = [x.swapaxes(1, 2) for x in inputs]
    out = cell.attention(*inputs, layout=layout, **options)
    return (out.swapaxes(1, 2) if layout == "bshd" else out) != 0


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_keep_rate(rate):
    assert_rate(keep_pattern(LARGE, rate, seed=0), 1 - rate)


def test_no_row_or_column_is_favoured():
    keep = keep_pattern(LARGE, 0.3, seed=1)
    for n in range(256):
        assert_rate(keep[..., n, :], 0.7)
        assert_rate(keep[..., n], 0.7)


def test_heads_items_and_seeds_are_independent():
    patterns = [keep_pattern(LARGE, 0.5, seed) for seed in (0, 1, 2, 256, -1, 2**31 - 1)]
    for a, b in itertools.combinations(np.reshape(patterns, (-1, 256, 256)), 2):
        assert_rate(a == b, 0.5)
        # A weak hash gives each one the same rows in another order.
        assert not {row.tobytes() for row in a} & {row.tobytes() for row in b}


def test_positions_are_independent():
    keep = keep_pattern(LARGE, 0.5, seed=3)
    for shift in [(0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0), (0, 64), (64, 0)]:
        assert_rate((keep == np.roll(keep, shift, axis=(-2, -1)))[..., :128, :128], 0.5)
    above = np.triu(np.ones((256, 256), bool), 1)
    assert_rate((keep == keep.mT)[..., above], 0.5)
    corners = (
        keep[..., ::2, ::2] ^ keep[..., 1::2, ::2] ^ keep[..., ::2, 1::2] ^ keep[..., 1::2, 1::2]
    )
    assert_rate(corners, 0.5)


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation="auto")
def test_the_mean_is_attention_without_dropout(cell):
    (q, k, v), draws = cell.normal(*[(1, 1, 6, 4)] * 3), 4000
    outs = cell.attention(np.repeat(q, draws, axis=0), k, v, causal=True, dropout=0.4, seed=0)
    error = outs.mean(axis=0) - cell.attention(q, k, v, causal=True)[0]
    assert (np.abs(error) < 5 * outs.std(axis=0) / np.sqrt(draws)).all()


@pytest.mark.only(dtype=("float32", "float64"))
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
@pytest.mark.uses("dropout", "D%8")
def test_the_pattern_is_the_same_in_every_cell(cell, small_tiles):
    options = {"dropout": 0.4, "seed": 12345}
    np.testing.assert_array_equal(pattern_of(cell, **options), keep_pattern(SCORES, **options))


@pytest.mark.only(backend=("numpy", *TORCH), implementation="tiled")
@pytest.mark.parametrize("size", [(3, 5), (16, 2), (64, 64)], ids=str)
@pytest.mark.parametrize(("layout", "kv_heads"), [("bhsd", 4), ("bshd", 2)])
def test_the_pattern_ignores_tile_size_layout_and_grouping(cell, size, layout, kv_heads):
    with tiles(*size):
        pattern = pattern_of(cell, layout, kv_heads, dropout=0.4, seed=7)
    np.testing.assert_array_equal(pattern, keep_pattern(SCORES, 0.4, seed=7))


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation="auto")
def test_the_pattern_at_default_tiles(cell):
    options = {"causal": True, "dropout": 0.2, "seed": 5}
    keep = keep_pattern((2, 2, 1103, 1103), **options)
    cell.check(*cell.normal(*[(2, 2, 1103, 8)] * 3), keep=keep, **options)


@pytest.mark.only(dtype="float32", implementation="tiled")
@pytest.mark.parametrize("seed", [9, -9, 2**31 - 1])
def test_a_seed_may_be_an_array(cell, seed):
    pattern = pattern_of(cell, dropout=0.5, seed=np.array(seed))
    np.testing.assert_array_equal(pattern, keep_pattern(SCORES, 0.5, seed))


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation="tiled")
@pytest.mark.parametrize("seed", [2**32 - 1, 2**63 + 5])
def test_a_seed_may_be_wider_than_int32(cell, seed):
    pattern = pattern_of(cell, dropout=0.5, seed=seed)
    np.testing.assert_array_equal(pattern, keep_pattern(SCORES, 0.5, seed))


def test_a_chunk_of_queries_gets_its_rows_of_the_pattern():
    whole = keep_pattern((2, 3, 19, 19), 0.5, seed=2)
    np.testing.assert_array_equal(keep_pattern((2, 3, 4, 19), 0.5, seed=2), whole[..., -4:, :])
    chunk = keep_pattern((2, 3, 4, 9), 0.5, seed=2, q_offset=5)
    np.testing.assert_array_equal(chunk, whole[..., 5:9, :9])


@pytest.mark.only(backend=("numpy", "strict", *TORCH), dtype="float32")
@pytest.mark.uses("dropout", "D%8")
def test_unseeded_calls_differ(cell):
    first, second = (pattern_of(cell, dropout=0.5) for _ in range(2))
    assert (first != second).mean() > 0.3


@pytest.mark.only(backend=TORCH, dtype="float32")
@pytest.mark.uses("dropout", "D%8")
def test_unseeded_pytorch_follows_its_global_generator(cell):
    def after(seed):
        with cell.backend.module.random.fork_rng():
            cell.backend.module.manual_seed(seed)
            return pattern_of(cell, dropout=0.5)

    np.testing.assert_array_equal(after(0), after(0))
    assert (after(0) != after(1)).any()


@pytest.mark.slow
def test_unseeded_numpy_leaves_the_global_generator_alone():
    before = repr(np.random.get_state())
    xattn.attention(*normal(*[(5, 4)] * 3), dropout=0.5)
    assert repr(np.random.get_state()) == before


@pytest.mark.only(backend=JAX)
def test_unseeded_jax_asks_for_a_seed(backend):
    with pytest.raises((TypeError, ValueError), match="seed"):
        backend.call(xattn.attention, *backend.arrays(normal(*[(5, 4)] * 3)), dropout=0.5)


@pytest.mark.only(dtype="float32", implementation=("tiled", "dense", "auto"))
@pytest.mark.on_jax(backend="jax-jit", implementation=("tiled", "dense", "llvm", "auto"))
def test_backward_uses_the_pattern_of_forward(cell, small_tiles):
    """With the identity for v and d_out, out is the dropped weights and dv their transpose."""
    q, k = cell.normal(*[(2, 2, 19, 19)] * 2)
    identity = np.zeros_like(q) + np.eye(19)
    for seed in (1,) if cell.backend.framework == "jax" else (1, None):
        out, _, _, dv = cell.vjp(q, k, identity, identity, dropout=0.5, seed=seed)
        cell.assert_close(dv, out.mT)


@pytest.mark.only(backend=TORCH, dtype="float32")
@pytest.mark.uses("dropout", "D%8")
def test_unseeded_autograd_uses_the_pattern_of_forward(cell, small_tiles):
    backend, torch = cell.backend, cell.backend.module
    q, k, v = backend.arrays([*normal(*[(1, 1, 19, 19)] * 2), np.eye(19)[None, None]])
    out = cell.call(xattn.attention, q, k, v.requires_grad_(), dropout=0.5)
    (dv,) = torch.autograd.grad(out, v, v.detach())
    assert_close(backend.numpy(dv), backend.numpy(out).mT, "float32")


@pytest.mark.only(backend=UNJITTED)
def test_a_rate_of_zero_changes_nothing(backend):
    inputs = backend.arrays(normal(*[(5, 4)] * 3))
    with_seed, plain = xattn.attention(*inputs, dropout=0.0, seed=3), xattn.attention(*inputs)
    assert_close(backend.numpy(with_seed), backend.numpy(plain), "float32")

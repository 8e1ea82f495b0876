"""Score and mask functions against the dense formula and its autodiff, and the promises."""

import math

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import Backend, Cell, assert_close, need, normal
from mixes import every_option, keep_pattern
from variants import (
    FUNCTIONS,
    SHAPES,
    assert_results,
    attend,
    bind,
    check,
    expected_results,
    make_tables,
    results,
    seen_pairs,
)

import xattn

pytestmark = [
    pytest.mark.uses("score_mod", "mask_mod"),
    pytest.mark.only(dtype="float32"),
    pytest.mark.on_jax(backend="jax-jit"),
    pytest.mark.usefixtures("quick_compiler", "small_tiles"),
]


@pytest.mark.slow
def test_results_and_gradients(cell):
    check(cell, cell.normal(*SHAPES), make_tables(), **FUNCTIONS)


@pytest.mark.only(backend=("torch", "torch-cuda"), dtype=("float64", "bfloat16"))
@pytest.mark.slow
def test_other_precisions(cell):
    check(cell, cell.normal(*SHAPES), make_tables(cell.dtype), **FUNCTIONS)


@pytest.mark.slow
@pytest.mark.on_jax(implementation="tiled")
def test_with_every_other_option(cell):
    options = every_option(cell.dtype) | {"dropout": 0.2, "seed": 3}
    qkv = cell.normal((2, 4, 19, 8), (2, 2, 19, 8), (2, 2, 19, 8))
    keep = keep_pattern((2, 4, 19, 19), **options)
    check(cell, qkv, make_tables(), keep=keep, **FUNCTIONS, **options)


@pytest.mark.only(backend=("numpy", "torch", "torch-cuda"))
@pytest.mark.parametrize(
    "options",
    [{"q_offset": -3}, {"q_offset": np.array([30, 2])}, {"window": (2, 0)}],
    ids=["before-the-keys", "for-each-item", "window"],
)
def test_indices_are_positions_in_the_whole_sequence(cell, options):
    check(cell, cell.normal((2, 4, 5, 8), *SHAPES[1:]), make_tables(), **FUNCTIONS, **options)


@pytest.mark.only(backend=("numpy", "strict", "torch", "torch-cuda"))
def test_b_is_the_flat_batch_index_and_h_the_query_head(cell):
    q, k = np.zeros((2, 3, 1, 4, 8)), np.zeros((1, 3, 24, 2, 8))
    v = np.broadcast_to(np.arange(24.0)[:, None, None], k.shape)
    out = cell.attention(q, k, v, layout="bshd", mask_mod=lambda b, h, i, j: j == 4 * b + h)
    cell.assert_close(out[..., 0].ravel(), np.arange(24))


def nan_where_hidden(score, b, h, q_idx, kv_idx, *, table):
    xp = array_namespace(score)
    return score * xp.sqrt(table[h, 0] ** 2 * (q_idx - kv_idx + 0.5)) / 4 + table[h, 1]


def finite_where_hidden(score, b, h, q_idx, kv_idx, *, table):
    return nan_where_hidden(score, b, h, q_idx.maximum(kv_idx), kv_idx, table=table)


def test_nan_on_a_hidden_pair_spoils_nothing(cell):
    qkv, tables = cell.normal(*SHAPES), {"table": make_tables()["table"]}
    found = results(cell, qkv, tables, score_mod=nan_where_hidden, causal=True)
    expected = expected_results(qkv, tables, cell.dtype, score_mod=finite_where_hidden, causal=True)
    assert_results(found, expected, cell.dtype)


def hide_by_score(score, b, h, q_idx, kv_idx, *, table):
    xp = array_namespace(score)
    return xp.where((kv_idx % 5 == 2) | (q_idx == 9), -math.inf, score * table[h, 0])


@pytest.mark.parametrize(
    "options",
    [
        {"score_mod": hide_by_score},
        {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx % 5 != 2) & (q_idx != 9)},
    ],
    ids=["minus-infinity", "mask"],
)
@pytest.mark.only(backend=("numpy", "torch", "torch-cuda", "jax-jit", "jax-gpu"))
@pytest.mark.on_jax(implementation="tiled")
@pytest.mark.slow
def test_hidden_keys_may_hold_nan_and_an_empty_row_is_zero(cell, options):
    (q, k, v), tables = cell.normal(*SHAPES), {"table": make_tables()["table"]}
    expected = expected_results([q, k, v], tables, cell.dtype, **options)
    k[..., 2::10, :], v[..., 2::5, :] = np.nan, np.nan
    found = results(cell, [q, k, v], tables, **options)
    assert_results(found, expected, cell.dtype)
    assert not found["out"][..., 2, :].any() and not found["v"][..., 2::5, :].any()


@pytest.mark.only(backend=("numpy", "torch", "torch-cuda"))
def test_a_visible_nan_shows_even_if_the_function_drops_the_score(cell):
    q, k, v = cell.normal(*SHAPES)
    k[..., 20, 0] = np.nan
    out = cell.attention(q, k, v, causal=True, score_mod=lambda score, b, h, i, j: 0.0)
    assert np.isnan(out[..., 13:, :]).all() and np.isfinite(out[..., :13, :]).all()


INDICES = np.array([0, 2, -1, -3, -4, 3, 4, 5, -5, 999, -999, 2**31 - 1, -(2**31)])


def read_anywhere(score, b, h, q_idx, kv_idx, *, before, table, after, at):
    return score + table[at[q_idx], at[kv_idx]] + 0 * (before[0] + after[0])


def read_inside(score, b, h, q_idx, kv_idx, *, table, at):
    i, j = (
        (at[index] + size * (at[index] < 0)).clamp(0, size - 1)
        for index, size in zip((q_idx, kv_idx), table.shape, strict=True)
    )
    return score + table[i, j]


def test_a_negative_index_counts_from_the_end_and_others_are_clamped(cell):
    *qkv, table = cell.normal(*[(1, 1, len(INDICES), 8)] * 3, (3, 4))
    tables = {"before": np.full(9, 64.0), "table": table, "after": np.full(9, 64.0), "at": INDICES}
    found = results(cell, qkv, tables, score_mod=read_anywhere)
    expected = expected_results(qkv, tables, cell.dtype, score_mod=read_inside)
    assert_results(found, expected, cell.dtype)


@pytest.mark.only(backend=("torch", "torch-cuda"))
def test_floats_that_only_a_mask_reads_get_a_zero_gradient(cell):
    def mask_mod(b, h, q_idx, kv_idx, *, gain):
        return (q_idx - kv_idx) * gain[b] < 1

    check(cell, cell.normal(*SHAPES), {"gain": np.array([0.25, -0.5])}, mask_mod=mask_mod)


@pytest.mark.only(backend=("numpy", "torch", "torch-cuda"))
def test_an_empty_array_reads_as_zero_and_booleans_as_booleans(cell):
    def mask_mod(b, h, q_idx, kv_idx, *, nothing, flags):
        return flags[kv_idx] & (nothing[q_idx, h] == 0) & ~flags[:0][kv_idx]

    tables = {"nothing": np.zeros((0, 3), np.int32), "flags": np.arange(9) % 2 == 0}
    assert (seen_pairs(cell, (1, 1, 9, 9), mask_mod, tables) == tables["flags"]).all()


@pytest.mark.only(backend=("numpy", "strict", "torch", "torch-cuda", "jax-jit"))
@pytest.mark.on_jax(implementation="llvm")
def test_steps_through_the_cache_equal_one_call(cell):
    arrays, tables = cell.normal((2, 4, 19, 8), (2, 2, 19, 8), (2, 2, 19, 8)), make_tables()

    def in_steps(q, k, v, tables, implementation):
        functions = {name: bind(f, tables) for name, f in FUNCTIONS.items()}
        cache, outs = xattn.KVCache.empty(k, v, capacity=24), []
        for span in (slice(0, 17), slice(17, 18), slice(18, 19)):
            cache = cache.append(k[..., span, :], v[..., span, :])
            outs.append(cache.attend(q[..., span, :], implementation=implementation, **functions))
        return array_namespace(q).concat(outs, axis=-2)

    expected = expected_results(arrays, tables, cell.dtype, causal=True, **FUNCTIONS)
    cell.assert_close(cell.backend.numpy(cell.call(in_steps, *arrays, tables)), expected["out"])


@pytest.mark.only(backend=("numpy", "torch"))
def test_the_siblings_take_functions(backend):
    (x,), tables = normal((2, 4, 19, 8)), make_tables()
    expected = expected_results([x, x, x], tables, "float32", **FUNCTIONS)["out"]
    functions = {name: bind(f, backend.arrays(tables)) for name, f in FUNCTIONS.items()}
    weights = xattn.attention_weights(*backend.arrays((x, x)), **functions)
    assert_close(backend.numpy(weights) @ x, expected, "float32")

    tokens, eye = backend.arrays((x.swapaxes(1, 2).reshape(2, 19, 32), np.eye(32)))
    out = xattn.self_attention(tokens, eye, eye, eye, causal=False, heads=4, **functions)
    assert_close(backend.numpy(out), expected.swapaxes(1, 2).reshape(2, 19, 32), "float32")


@pytest.mark.only(backend="torch")
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.slow
def test_flex_attention_agrees_on_the_same_functions(cell):
    from torch.nn.attention import flex_attention as flex

    def products_and_sums(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) * (q_idx // 4 == kv_idx // 4) + (kv_idx % 9 == h)

    (q, k, v), tables = cell.backend.arrays((cell.normal(*SHAPES), make_tables()))
    score_mod = bind(FUNCTIONS["score_mod"], tables)
    for mask_mod in (bind(FUNCTIONS["mask_mod"], tables), products_and_sums):
        blocks = flex.create_block_mask(flex.and_masks(mask_mod), *q.shape[:3], k.shape[2], "cpu")
        expected = flex.flex_attention(
            q, k, v, lambda s, b, h, i, j: score_mod(s, b, h, i, j), blocks, enable_gqa=True
        )
        out = cell.call(
            xattn.attention, q, k, v, score_mod=score_mod, mask_mod=mask_mod, q_offset=0
        )
        cell.assert_close(out, expected)


@pytest.mark.only(backend="numpy", implementation="llvm")
def test_same_bits_on_every_framework_and_beside_any_item(cell):
    need("jax")
    qkv, tables = cell.normal(*SHAPES), make_tables()
    expected = results(cell, qkv, tables, **FUNCTIONS)
    for name in ("numpy", "torch", "jax"):
        found = results(Cell(Backend(name), "float32", "llvm"), qkv, tables, **FUNCTIONS)
        for result in ("out", "lse", *"qkv") if name == "numpy" else ("out", "lse"):
            assert np.array_equal(found[result], expected[result])
    alone, _ = cell.call(attend, *(x[:1] for x in qkv), tables, **FUNCTIONS)
    assert np.array_equal(alone, expected["out"][:1])

"""No leak, no poison, no hiding: a row depends on all that it sees, and on nothing else."""

import numpy as np
import pytest
from backends import TORCH, UNJITTED, cases, numpy_dtype, rounded
from ml_dtypes import finfo

from xattn.conformance._reference import reference_weights

LENGTH = 19
SHAPES = (2, 4, LENGTH, 8), (2, 2, LENGTH, 8), (2, 2, LENGTH, 8)
SCATTERED = np.random.default_rng(0).random((2, 4, LENGTH, LENGTH)) < 0.6
RULES = {
    "causal": {"causal": True},
    "window": {"window": (3, 2)},
    "q_offset": {"causal": True, "q_offset": np.array([-3, 2])},
    "kv_lengths": {"kv_lengths": np.array([7, 16])},
    "segment_runs": {"segment_ids": np.repeat([0, 1, 2], [6, 2, 11])},
    "segments_shuffled": {"segment_ids": np.arange(LENGTH) % 3},
    "mask": {"mask": SCATTERED},
    "bias": {"bias": np.where(SCATTERED, 0.5, -np.inf)},
    "scored": {
        "causal": True,
        "softcap": 2.0,
        "alibi": np.array([0.5, 0.25, 0.125, 0.0625]),
        "sinks": np.ones(4),
        "bias": np.ones((LENGTH, 1)),
    },
}
# Inside a tile, the two sides of an edge, and the ragged last tile.
SPOILED_KEYS = ([5], [7], [8], [17, 18])
EAGER = ("numpy", "strict", *TORCH)

pytestmark = pytest.mark.usefixtures("small_tiles")


def sees(options):
    """Return which keys each row sees, (2, 4, L, S)."""
    return reference_weights(np.zeros(SHAPES[0]), np.zeros(SHAPES[1]), **options) > 0


def with_keys(x, keys, value):
    x = x.copy()
    x[..., keys, :] = value
    return x


def assert_unchanged(cell, actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual, expected)


def assert_no_leak(cell, options):
    q, k, v = cell.normal(*SHAPES)
    before = cell.attention(q, k, v, **options)
    largest = 65504 if cell.dtype == "float16" else 1e15
    blind_rows = 0
    for keys, value in zip(SPOILED_KEYS, [largest, -largest] * 2, strict=True):
        blind = ~sees(options)[..., keys].any(axis=-1)
        blind_rows += blind.sum()
        after = cell.attention(q, with_keys(k, keys, value), with_keys(v, keys, value), **options)
        np.testing.assert_array_equal(after[blind], before[blind])
        assert (after != before).any(axis=-1)[~blind].all()
    assert blind_rows


@pytest.mark.only(backend=EAGER, dtype="float32")
@pytest.mark.parametrize("rule", cases(RULES))
def test_no_leak(cell, rule):
    assert_no_leak(cell, RULES[rule])


@pytest.mark.only(backend=("numpy", *TORCH), dtype=("float64", "float16", "bfloat16"))
@pytest.mark.parametrize("rule", cases(RULES, ["window", "mask"]))
def test_no_leak_in_other_dtypes(cell, rule):
    assert_no_leak(cell, RULES[rule])


@pytest.mark.only(backend=("jax-jit", "jax-gpu"), dtype="float32", implementation="tiled")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_no_leak_in_staged_loops(cell, rule):
    assert_no_leak(cell, RULES[rule])


def assert_no_poison(cell, options):
    cell.need_the_nan_guard()
    q, k, v, d_out = cell.normal(*SHAPES, SHAPES[0])
    out, dq, _, _ = cell.vjp(q, k, v, d_out, **options)
    largest = float(finfo(numpy_dtype(cell.dtype)).max)
    for keys, value in zip(SPOILED_KEYS, (np.nan, np.inf, largest, -np.inf), strict=True):
        blind = ~sees(options)[..., keys].any(axis=-1)
        for spoiled in ((with_keys(k, keys, value), v), (k, with_keys(v, keys, value))):
            new_out, new_dq, _, _ = cell.vjp(q, *spoiled, d_out, **options)
            assert_unchanged(cell, new_out[blind], out[blind])
            assert_unchanged(cell, new_dq[blind], dq[blind])


@pytest.mark.only(
    backend=("numpy", *TORCH), dtype="float32", implementation=("tiled", "dense", "auto")
)
@pytest.mark.parametrize("rule", RULES)
def test_no_poison(cell, rule):
    assert_no_poison(cell, RULES[rule])


@pytest.mark.only(implementation="auto")
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("numpy", "float16"), ("torch", "bfloat16"), ("strict", "float64")],
    indirect=["backend"],
)
def test_no_poison_in_other_dtypes(cell):
    assert_no_poison(cell, RULES["window"])


@pytest.mark.only(
    backend=("jax-jit", "jax-gpu"), dtype="float32", implementation=("tiled", "dense")
)
@pytest.mark.parametrize("rule", ["window", "mask", "scored"])
@pytest.mark.slow
def test_no_poison_in_staged_loops(cell, rule):
    assert_no_poison(cell, RULES[rule])


@pytest.mark.only(backend=EAGER, dtype="float32", implementation=("tiled", "dense", "auto"))
@pytest.mark.parametrize("rule", RULES)
def test_no_poison_without_gradients(cell, rule):
    cell.need_the_nan_guard()
    (q, k, v), options = cell.normal(*SHAPES), RULES[rule]
    blind = ~sees(options)[..., 8]
    after = cell.attention(q, with_keys(k, 8, np.nan), with_keys(v, 8, np.inf), **options)
    assert_unchanged(cell, after[blind], cell.attention(q, k, v, **options)[blind])


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("tiled", "dense", "auto"))
@pytest.mark.parametrize(
    "options",
    [RULES["kv_lengths"], {"mask": np.arange(LENGTH) % 3 > 0, "softcap": 2.0}],
    ids=["kv_lengths", "mask"],
)
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
def test_keys_that_nobody_sees_get_no_gradient_and_change_none(cell, options):
    cell.need_the_nan_guard()
    q, k, v, d_out = cell.normal(*SHAPES, SHAPES[0])
    unseen = np.broadcast_to(~sees(options).any(axis=(1, 2))[:, None, :, None], k.shape)
    clean = cell.vjp(q, k, v, d_out, **options)
    for value in (np.nan, np.inf, 3e38):
        value = rounded(value, cell.dtype)
        results = cell.vjp(
            q, np.where(unseen, value, k), np.where(unseen, value, v), d_out, **options
        )
        for actual, expected in zip(results, clean, strict=True):
            assert_unchanged(cell, actual, expected)
        assert not results[2][unseen].any()
        assert not results[3][unseen].any()


@pytest.mark.only(backend=UNJITTED, dtype="float32")
@pytest.mark.parametrize("rule", cases(RULES, ["none", "causal", "mask"]))
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
def test_no_hiding(cell, rule):
    (q, k, v), options = cell.normal(*SHAPES), RULES.get(rule, {})
    seen = sees(options)

    def nan_rows(q, k, v):
        return np.isnan(cell.attention(q, k, v, **options)).any(axis=-1)

    def spoiled(x, row):
        x = x.copy()
        x[..., row, 2] = np.nan
        return x

    for row in (0, 9):
        assert nan_rows(spoiled(q, row), k, v)[..., row][seen[..., row, :].any(axis=-1)].all()
        assert nan_rows(q, spoiled(k, row), v)[seen[..., row]].all()
        assert nan_rows(q, k, spoiled(v, row))[seen[..., row]].all()


@pytest.mark.only(backend=EAGER, dtype=("float32", "bfloat16"))
@pytest.mark.parametrize("length", [1, 3, 7])
@pytest.mark.parametrize("spoiled", "qkv")
def test_no_hiding_in_short_inputs(cell, length, spoiled):
    inputs = cell.normal(*[(1, 1, length, 8)] * 3)
    inputs["qkv".index(spoiled)][...] = np.nan
    assert np.isnan(cell.attention(*inputs, causal=True)).all()


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("tiled", "dense", "auto"))
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
def test_a_nan_query_that_sees_nothing_gives_zeros(cell):
    cell.need_the_nan_guard()
    q, k, v = cell.normal(*SHAPES)
    q[..., 0, :] = np.nan
    assert not cell.attention(q, k, v, causal=True, q_offset=-1)[..., 0, :].any()


@pytest.mark.only(dtype="float32")
@pytest.mark.uses("D%8", "mask")
def test_an_empty_row_does_not_show_a_hidden_values_sign(cell):
    q, k, v = np.ones((40, 4)), np.ones((1, 4)), -np.ones((1, 4))
    out = cell.attention(q, k, v, mask=np.arange(40)[:, None] > 0)
    assert out[0, 0] == 0 and not np.signbit(out[0, 0])

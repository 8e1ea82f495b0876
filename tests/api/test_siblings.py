"""attention_weights, self_attention, merge and row_entropy."""

import math

import numpy as np
import pytest
from backends import UNJITTED, assert_close, normal, rounded
from mixes import for_mixes, keep_pattern

import xattn
from xattn.conformance._reference import reference_attention, reference_weights

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.slow
@pytest.mark.only(implementation=("dense", "llvm"))
@pytest.mark.on_jax(backend="jax-jit")
def test_weights_over_mixes_of_options(cell):
    def check(mix):
        # Without v, q has to carry the batch shape that the options were drawn for.
        q = np.broadcast_to(mix.q, (*mix.scores[:-3], *mix.q.shape[-3:]))
        expected = reference_weights(q, mix.k, keep=mix.keep, **mix.options)
        actual = cell.weights(q, mix.k, **mix.options)
        cell.assert_close(actual, expected)
        assert not actual[expected == 0].any()

    for_mixes(cell, check, examples=20 if cell.implementation == "dense" else 1, on_jax=1)


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation="auto")
def test_out_is_weights_times_values(cell):
    q, k, v = cell.normal(*[(2, 3, 9, 4)] * 3)
    options = {"causal": True, "sinks": np.ones(3), "dropout": 0.3, "seed": 4}
    cell.assert_close(cell.weights(q, k, **options) @ v, cell.attention(q, k, v, **options))


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("auto", "dense"))
def test_weights_ignore_hidden_nan_and_show_seen_nan(cell):
    q, k = cell.normal((5, 4), (5, 4))
    clean = cell.weights(q, k, causal=True)
    k[3] = np.nan
    weights = cell.weights(q, k, causal=True)
    np.testing.assert_array_equal(weights[:3], clean[:3])
    assert np.isnan(weights[3:]).any(axis=-1).all()


def projections(*widths, dtype="float32"):
    return [rounded(w / 4, dtype) for w in normal(*widths, seed=1)]


@pytest.mark.only(backend=UNJITTED, dtype=("float64", "float32"))
@pytest.mark.parametrize("causal", [True, False])
def test_self_attention_of_one_head(backend, dtype, causal):
    (x,), ws = normal((7, 6)), projections((6, 4), (6, 4), (6, 3))
    y, weights = xattn.self_attention(
        *backend.arrays((x, *ws), dtype), causal=causal, return_weights=True
    )
    expected = reference_weights(x @ ws[0], x @ ws[1], causal=causal)
    assert_close(backend.read(weights, dtype), expected, dtype)
    assert_close(backend.read(y, dtype), expected @ x @ ws[2], dtype)


@pytest.mark.parametrize(("batch", "kv_heads"), [((), 4), ((2, 3), 2)], ids=["plain", "grouped"])
@pytest.mark.on_jax(backend="jax-jit")
def test_self_attention_splits_and_joins_heads(backend, batch, kv_heads):
    (x,) = normal((*batch, 7, 10))
    wq, wk, wv, wo = projections((10, 4 * 3), (10, kv_heads * 3), (10, kv_heads * 5), (4 * 5, 6))
    q = (x @ wq).reshape(*batch, 7, 4, 3)
    k, v = ((x @ w).reshape(*batch, 7, kv_heads, -1) for w in (wk, wv))
    options = {"causal": True, "window": (3, 0), "sinks": [0.0, 1, 2, 3], "dropout": 0.2, "seed": 3}
    same = options | {"layout": "bshd", "keep": keep_pattern((*batch, 4, 7, 7), **options)}
    expected = reference_attention(q, k, v, **same)[0].reshape(*batch, 7, -1) @ wo

    inputs = backend.arrays((x, wq, wk, wv, wo))
    y = backend.call(xattn.self_attention, *inputs, heads=4, **options)
    assert_close(backend.read(y, "float32"), expected, "float32")
    y, weights = backend.call(
        xattn.self_attention, *inputs, heads=4, return_weights=True, **options
    )
    assert_close(backend.read(y, "float32"), expected, "float32")
    assert_close(backend.read(weights, "float32"), reference_weights(q, k, **same), "float32")


@pytest.mark.only(backend=("numpy", "torch"))
@pytest.mark.slow
def test_unseeded_self_attention_returns_the_weights_that_it_used(backend):
    x, *ws = backend.arrays(normal((9, 4), *[(4, 4)] * 3))
    y, weights = xattn.self_attention(x, *ws, causal=True, dropout=0.5, return_weights=True)
    assert_close(backend.numpy(y), backend.numpy(weights @ (x @ ws[2])), "float32")


@pytest.mark.only(backend=("numpy", "torch", "jax"), dtype=("float16", "bfloat16"))
def test_self_attention_keeps_16_bit_types(backend, dtype):
    (x,), identity = normal((5, 4), dtype=dtype), np.eye(4)
    y = xattn.self_attention(*backend.arrays((x, *[identity] * 4), dtype), causal=True)
    assert_close(backend.read(y, dtype), reference_attention(x, x, x, causal=True)[0], dtype)


def test_self_attention_of_no_tokens():
    assert xattn.self_attention(
        np.ones((2, 0, 4)), *[np.eye(4)] * 3, causal=True, heads=2
    ).shape == (2, 0, 4)


def test_self_attention_has_no_default_for_causal():
    with pytest.raises(TypeError, match="causal"):
        xattn.self_attention(*normal((3, 4), *[(4, 4)] * 3))


@pytest.mark.parametrize(
    ("widths", "heads", "word"),
    [
        ([(4, 6)] * 3, 4, "heads"),
        ([(4, 6)] * 3, 0, "heads"),
        ([(5, 6), (4, 6), (4, 6)], 1, "wq"),
        ([(4, 6), (4, 4), (4, 4)], 2, "wk"),
        ([(4, 6), (4, 6), (4, 5)], 2, "wv"),
        ([(4, 6), (4, 6), (4, 6), (5, 4)], 2, "wo"),
    ],
)
def test_self_attention_names_what_does_not_fit(widths, heads, word):
    with pytest.raises(ValueError, match=word):
        xattn.self_attention(*normal((3, 4), *widths), causal=True, heads=heads)


@pytest.mark.parametrize(
    ("layout", "shape"), [("bhsd", (2, 3, 11, 4)), ("bshd", (2, 11, 3, 4)), ("bhsd", (11, 4))]
)
@pytest.mark.on_jax(backend="jax-jit")
def test_merge_gives_attention_over_the_union(backend, dtype, layout, shape):
    q, k, v = normal(*[shape] * 3, dtype=dtype)
    wide = "float64" if dtype == "float64" else "float32"
    # Row 0 is empty in every part, and the next rows in some.
    options = {"causal": True, "q_offset": -1, "layout": layout}
    parts = [
        reference_attention(q, k, v, mask=np.arange(11) // 4 == part, **options)
        for part in (2, 0, 1)
    ]
    parts = [(backend.array(out, dtype), backend.array(lse, wide)) for out, lse in parts]
    out, lse = backend.call(xattn.merge, parts, layout=layout)
    expected_out, expected_lse = reference_attention(q, k, v, **options)
    assert_close(backend.read(out, dtype), expected_out, dtype)
    assert_close(backend.read(lse, wide), expected_lse, wide)


@pytest.mark.only(backend=UNJITTED)
def test_merge_of_far_apart_parts_and_of_one(backend):
    low, high = (backend.arrays((np.full((1, 2), x), np.full(1, x))) for x in (-1e30, 1e30))
    for parts in ([low, high], [high, low], [high]):
        for actual, expected in zip(xattn.merge(parts), high, strict=True):
            np.testing.assert_array_equal(backend.numpy(actual), backend.numpy(expected))


def test_merge_does_not_hide_nan():
    good, bad = (np.ones((1, 2)), np.zeros(1)), (np.full((1, 2), np.nan), np.full(1, np.nan))
    assert all(np.isnan(x).all() for x in xattn.merge([good, bad]))


@pytest.mark.parametrize(
    ("shapes", "word"),
    [
        ([], "merge"),
        ([((2, 3, 5, 4), (2, 5, 3))], "lse"),
        ([((2, 3, 5, 4), (2, 3, 5)), ((2, 3, 6, 4), (2, 3, 6))], r"\(2, 3, 6"),
    ],
)
def test_merge_names_what_does_not_fit(shapes, word):
    with pytest.raises(ValueError, match=word):
        xattn.merge([tuple(normal(*pair)) for pair in shapes])


def test_row_entropy(backend, dtype):
    weights = np.array([[[1, 0, 0, 0], [0.5, 0, 0.5, 0], [0.25] * 4, [0, 0, 0, 0]]])
    entropy = backend.call(xattn.row_entropy, backend.array(weights, dtype))
    assert_close(backend.numpy(entropy), [[0, math.log(2), math.log(4), 0]], dtype)


def test_row_entropy_does_not_hide_nan():
    assert np.isnan(xattn.row_entropy(np.array([[0.5, np.nan]]))).all()

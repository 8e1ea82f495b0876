"""Faults that people have met in other attention libraries, each cut down to a small input."""

import numpy as np
import pytest

pytestmark = [
    pytest.mark.only(dtype="float32"),
    pytest.mark.uses("D%8"),
    pytest.mark.usefixtures("quick_compiler"),
]
NAN, INF, T, F = np.nan, np.inf, True, False


def columns(*lists):
    """One head with D = 1, so the default scale is 1."""
    return [np.array(values, float).reshape(-1, 1) for values in lists]


def attend(cell, q, k, v, **options):
    return cell.attention(*columns(q, k, v), **options)[:, 0].tolist()


@pytest.mark.uses("mask", "return_lse")
def test_an_empty_row_is_zero(cell):
    inputs, mask = columns([1], [1, 1], [1, 3]), np.array([F, F])
    assert cell.attention(*inputs, mask=mask) == 0
    assert cell.attention(*inputs, mask=mask, return_lse=True) == (0, -INF)


@pytest.mark.uses("mask", "return_lse")
def test_an_empty_row_leaves_shared_gradients_alone(cell):
    q, k, v, d_out = columns([1, 1], [1, 2], [1, 3], [1, 0])
    _, dq, dk, dv = cell.vjp(q, k, v, d_out, mask=np.array([[T, F], [F, F]]))
    # Row 0 alone is v[0], whatever q and k are.
    for actual, expected in zip((dq, dk, dv), columns([0, 0], [0, 0], [1, 0]), strict=True):
        cell.assert_close(actual, expected)


@pytest.mark.uses("mask")
def test_a_left_padded_causal_row_does_not_read_the_future(cell):
    assert attend(cell, [0, 0], [0, 0], [1, 3], causal=True, mask=np.array([F, T])) == [0, 3]


@pytest.mark.only(implementation=("tiled", "dense", "auto"))
def test_nan_in_a_hidden_key(cell):
    cell.need_the_nan_guard()
    assert attend(cell, [1], [0, NAN], [1, 2], mask=np.array([T, F])) == [1]


@pytest.mark.only(implementation=("tiled", "dense", "auto"))
def test_nan_in_an_unwritten_cache_slot(cell):
    cell.need_the_nan_guard()
    assert attend(cell, [1], [0, 0], [1, NAN], kv_lengths=1) == [1]


def test_real_scores_below_a_mask_constant(cell):
    assert attend(cell, [1, 1], [-2e4, 0], [0, 1], causal=True) == [0, 1]


@pytest.mark.uses("q_offset")
def test_a_cached_query_is_the_newest_token(cell):
    assert attend(cell, [0], [0, 0], [1, 3], causal=True) == [2]


@pytest.mark.only(implementation="auto")
@pytest.mark.parametrize("options", [{}, {"dropout": 0.5, "seed": 0}], ids=["plain", "dropout"])
def test_weights_keep_the_mask(cell, options):
    weights = cell.weights(np.zeros((32, 1, 2, 1)), np.zeros((32, 1, 2, 1)), causal=True, **options)
    assert (weights[..., 0, 1] == 0).all()
    assert weights[..., 1, 1].any()


@pytest.mark.uses("dropout")
def test_dropout_keeps_the_mask(cell):
    zeros, identity = np.zeros((32, 1, 2, 2)), np.tile(np.eye(2), (32, 1, 1, 1))
    weights = cell.attention(zeros, zeros, identity, causal=True, dropout=0.5, seed=0)
    assert (weights[..., 0, 1] == 0).all()
    assert weights[..., 1, 1].any()


@pytest.mark.uses("window")
def test_a_window_is_not_one_too_wide(cell):
    assert attend(cell, [0, 0], [0, 0], [1, 3], window=(0, 0)) == [1, 3]


def test_key_heads_are_grouped_not_cycled(cell):
    v = np.array([0.0, 1.0]).reshape(2, 1, 1)
    out = cell.attention(np.zeros((4, 1, 1)), np.zeros((2, 1, 1)), v)
    assert out.ravel().tolist() == [0, 0, 1, 1]


def test_a_float_mask_is_an_error_that_names_the_fix(cell):
    with pytest.raises((TypeError, ValueError), match="mask != 0"):
        attend(cell, [0], [0, 0], [1, 3], mask=np.array([1.0, 0.0]))


@pytest.mark.uses("softcap")
def test_softcap_does_not_revive_hidden_keys(cell):
    assert attend(cell, [0, 0], [0, 0], [0, 1], causal=True, softcap=1) == [0, 0.5]


@pytest.mark.uses("empty", "return_lse")
def test_no_keys_at_all(cell):
    assert attend(cell, [1], [], []) == [0]
    assert cell.attention(*columns([1], [], []), return_lse=True) == (0, -INF)


def test_keys_and_values_of_different_lengths(cell):
    with pytest.raises(ValueError, match=r"\(1, 1\)[\s\S]*\(2, 1\)"):
        attend(cell, [1], [1], [1, 2])


@pytest.mark.only(dtype="float16")
def test_scores_are_not_kept_in_16_bits(cell):
    assert attend(cell, [256], [256], [1]) == [1]


@pytest.mark.only(dtype="float64")
def test_float64_does_not_go_through_float32(cell):
    assert attend(cell, [0], [0, 0, 0], [1, 0, 0]) == [pytest.approx(1 / 3, abs=1e-15, rel=0)]

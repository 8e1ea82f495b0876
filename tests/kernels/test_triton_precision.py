"""`precision="high"` in the Triton kernels: each float32 factor is a sum of two bfloat16s.

The interpreter runs the split and its three products as a GPU does, but for the order of sums.
"""

from dataclasses import replace

import numpy as np
import pytest
from backends import TORCH
from core import test_gradients as gradients
from matrix import test_isolation as isolation
from mixes import every_option

import xattn
from xattn._compile.triton import tiles as triton_tiles
from xattn.conformance._reference import reference_weights

pytestmark = [
    pytest.mark.only(backend=TORCH, dtype="float32", implementation="triton"),
    pytest.mark.usefixtures("small_tiles"),
    pytest.mark.slow,
]
HIGH = {"precision": "high"}
REAL_CONFIG = triton_tiles.choose_config
HOLES = np.random.default_rng(0).random((37, 37)) < 0.6


def check_high(cell, arrays, **options):
    """The output and the gradients are within 1e-4 of float64's. Returns them."""
    found = cell.vjp(*arrays, **options, **HIGH)
    exact = replace(cell, dtype="float64", implementation="dense").vjp(*arrays, **options)
    for x, y in zip(found, exact, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)
    return found


@pytest.mark.sampled
def test_both_passes_split_their_factors_and_stay_accurate(cell):
    arrays = cell.normal((2, 19, 32), (1, 19, 32), (1, 19, 32), (2, 19, 32))
    high, highest = check_high(cell, arrays, causal=True), cell.vjp(*arrays, causal=True)
    for x, y in zip(high, highest, strict=True):
        assert abs(x - y).max() > 3e-6  # more than float32's own rounding


def test_every_option_at_once(cell):
    arrays = cell.normal(*gradients.SHAPES)
    (d_out,) = cell.normal((*arrays[0].shape[:-1], arrays[2].shape[-1]), seed=1)
    check_high(cell, (*arrays, d_out), **every_option("float32"), dropout=0.2, seed=1)


def test_decoding(cell):
    arrays = cell.normal((2, 2, 1, 8), (2, 1, 140, 8), (2, 1, 140, 8), (2, 2, 1, 8))
    lengths = np.array([135, 20])
    out, *_ = check_high(cell, arrays, kv_lengths=lengths)
    assert abs(out - cell.attention(*arrays[:3], kv_lengths=lengths)).max() > 5e-7


def test_pages_and_statistics(cell):
    q, k, v = cell.normal((1, 1, 32), *[(3, 8, 1, 32)] * 2)
    table, lengths = np.array([[2, 0, 1]]), np.array([20])

    def results(**options):
        out = cell.call(xattn.paged_attention, q, k, v, table, lengths, **options)
        stats = cell.call(xattn.attention_stats, k[0, :, 0], v[0, :, 0], key_mass=True, **options)
        return [cell.backend.numpy(x) for x in (out, *stats)]

    for x, y in zip(results(**HIGH), results(), strict=True):
        assert 0 < abs(x - y).max() < 1e-4


@pytest.mark.parametrize(("depth", "width"), [(40, 64), (128, 96), (136, 70)])
def test_the_real_tiles_whole_and_in_parts(cell, monkeypatch, depth, width):
    monkeypatch.setattr(triton_tiles, "choose_config", REAL_CONFIG)
    arrays = cell.normal((2, 35, depth), (1, 40, depth), (1, 40, width), (2, 35, width))
    check_high(cell, arrays, causal=True)


def test_a_value_keeps_16_bits_and_its_range(cell):
    """One key has the weight 1, so the output is the sum of v's two terms."""
    large = 2.0**128 - 2.0**119  # as one bfloat16 it is inf
    kept = [1 + 2**-9 + 2**-16, large, -large, 2.0**-100, np.inf, -np.inf]
    v = np.zeros((16, 8))
    v[0, :7] = [*kept, 1 + 2**-9 + 2**-20]
    k = np.where(np.arange(16) == 0, 0.0, -1000.0)[:, None]
    out = cell.attention(np.ones((16, 1)), k, v, **HIGH)
    np.testing.assert_array_equal(out[0], [*kept, 1 + 2**-9, 0])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out", "q and k"])
def test_inf_and_nan_go_where_they_go_in_float32(cell, name, value):
    """Low terms of both signs, and of 0, meet the value."""
    arrays = dict(zip(("q", "k", "v", "d_out"), cell.normal(*[(16, 8)] * 4), strict=True))
    arrays["q"][::3] = 1.0
    for spoiled in name.split(" and "):
        arrays[spoiled][5, 2] = value if spoiled != "q" else -value
    high, highest = (cell.vjp(*arrays.values(), scale=0.5, **x) for x in (HIGH, {}))
    assert not all(np.isfinite(x).all() for x in highest)
    for x, y in zip(high, highest, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rule", [{"causal": True}, {"mask": HOLES}], ids=["causal", "mask"])
def test_no_leak_and_no_poison(cell, rule):
    options = rule | HIGH
    q, k, v, d_out = cell.normal(*[(1, 37, 8)] * 4)
    blind = ~(reference_weights(q, k, **rule)[..., 17:19] > 0).any(axis=-1)
    assert blind.any() and not blind.all()
    clean = cell.vjp(q, k, v, d_out, **options)
    most = float(np.finfo(np.float32).max)
    for in_k, in_v in ((most, -most), (np.nan, np.nan), (-np.inf, np.inf)):
        spoiled = isolation.with_keys(k, [17, 18], in_k), isolation.with_keys(v, [17, 18], in_v)
        out, dq, _, _ = cell.vjp(q, *spoiled, d_out, **options)
        isolation.assert_unchanged(cell, out[blind], clean[0][blind])
        isolation.assert_unchanged(cell, dq[blind], clean[1][blind])
        assert (out != clean[0]).any(axis=-1)[~blind].all()


def test_the_backward_kernels_find_the_forward_kernels_scores(cell):
    """At 1e9 a score that is rounded another way would change its weight by a factor of e^64."""
    q, k, v = cell.normal((20, 1), (1, 1), (1, 1))
    dv = cell.vjp(q * 1e5, k * 1e4, v, np.ones((20, 1)), **HIGH)[3]
    assert dv.item() == 20


@pytest.mark.only(dtype=("float32", "bfloat16"))
def test_only_the_option_and_only_for_float32_changes_a_bit(cell):
    torch, arrays = cell.backend.module, cell.normal(*[(19, 8)] * 3)
    before, setting = cell.attention(*arrays), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        np.testing.assert_array_equal(cell.attention(*arrays), before)
    finally:
        torch.set_float32_matmul_precision(setting)
    assert np.array_equal(cell.attention(*arrays, **HIGH), before) == (cell.dtype != "float32")

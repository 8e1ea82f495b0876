"""Every promise, on each matrix unit, at sizes that fill its panels and leave its groups ragged."""

import dataclasses
import sys
from random import Random

import numpy as np
import pytest
from backends import Backend, assert_close, need, normal, numpy_dtype
from compile import cpu_units, guarded
from compile.cpu_units import on_unit
from compile.jobs import assert_same_bits, both_passes, in_new_process, watch_jobs
from ml_dtypes import finfo
from paging import EIGHT_BITS, make_step

import xattn

pytestmark = pytest.mark.slow
CASES = [(name, "bfloat16") for name in cpu_units.EVERY] + [(x, "float32") for x in cpu_units.AMX]
WINDOW = {"window": (300, 0)}


class Unit:
    """NumPy calls in a dtype that goes to the matrix unit."""

    def __init__(self, dtype):
        self.dtype, self.tolerance = dtype, 2e-2 if dtype == "bfloat16" else 1e-4

    def normal(self, *shapes):
        return [x.astype(numpy_dtype(self.dtype)) for x in normal(*shapes)]

    def inputs(self, queries, keys, heads=(2, 1), depth=40, batch=1):
        q, k = (batch, heads[0], queries, depth), (batch, heads[1], keys, depth)
        return self.normal(q, k, k, q)

    def attend(self, q, k, v, **options):
        """The output before it is rounded, which would hide most differences, then lse."""
        out = self.passes(q, k, v, np.zeros_like(q), **options)["out"].reshape(q.shape)
        _, lse = xattn.attention(q, k, v, return_lse=True, precision="high", **options)
        return np.concatenate([out, lse[..., None]], axis=-1)

    def passes(self, *arrays, **options):
        return both_passes(*arrays, precision="high", **options)

    def check(self, *arrays, **options):
        found = self.passes(*arrays, **options)
        wide = [x.astype(np.float64) for x in arrays]
        for name, x in both_passes(*wide, "dense", **options).items():
            tolerance = self.tolerance * (1 if name == "out" else max(np.abs(x).max(), 1))
            np.testing.assert_allclose(found[name], x, self.tolerance, tolerance, err_msg=name)


@pytest.fixture(params=CASES, ids="-".join)
def unit(request):
    name, dtype = request.param
    with on_unit(name):
        x = np.ones((1, 1), numpy_dtype(dtype))
        assert xattn.explain(x, x, x, precision="high").unit == name.removeprefix("software-")
        yield Unit(dtype)


@pytest.mark.sampled
def test_any_head_size_and_length(unit):
    random = Random(0)
    for queries in 1, 2, 3, 5, 17, 33, 65, 290:
        keys, groups = random.choice([1, 15, 31, 33, 129, 1100]), random.choice([1, 1, 3])
        depth, width = random.choices([1, 7, 16, 32, 33, 64, 80, 200], k=2)
        rows = 2 * groups, queries
        arrays = unit.normal((*rows, depth), (2, keys, depth), (2, keys, width), (*rows, width))
        with watch_jobs(1):  # one thread gets the longest panels
            unit.check(*arrays, window=(random.choice([None, 70]), random.choice([None, 0])))


def test_every_option_at_once(unit):
    rng, (length, heads) = np.random.default_rng(0), (150, 2)
    with watch_jobs(1):
        unit.check(
            *unit.inputs(length, length),
            softcap=5.0,
            dropout=0.2,
            seed=1,
            mask=rng.random((length, length)) < 0.8,
            bias=rng.standard_normal((heads, length, length), np.float32),
            sinks=np.ones(heads),
            segment_ids=np.arange(length) // 83,
            mask_mod=lambda b, h, i, j: i - j < 60,
            score_mod=lambda score, b, h, i, j: score * 0.5 + (i - j) * 0.01,
        )


def test_no_leak_and_no_poison(unit):
    """Keys inside a group of 32, on each side of a group's and a tile's border, and the last."""
    q, k, v, d_out = unit.inputs(600, 600, heads=(1, 1))
    rows, largest = np.arange(600), finfo(q.dtype).max
    spoilers = {45: np.nan, 63: np.inf, 64: largest, 255: -largest, 256: -np.inf, 599: np.nan}
    with watch_jobs(1) as jobs:
        clean = unit.passes(q, k, v, d_out, **WINDOW)
        for key, value in spoilers.items():
            blind, is_key = (rows < key) | (rows > key + 300), (rows == key)[:, None]
            bad_k, bad_v = (np.where(is_key, q.dtype.type(value), x) for x in (k, v))
            for pair in (bad_k, v), (k, bad_v):
                found = unit.passes(q, *pair, d_out, **WINDOW)
                for name in "out", "q":
                    assert_same_bits(found[name][..., blind, :], clean[name][..., blind, :])
            assert (found["out"] != clean["out"]).any(-1)[..., ~blind].all()
    assert all(job.panel_rows > job.block_rows for job in jobs)


def test_a_bad_row_spoils_only_the_gradients_of_its_keys(unit):
    q, k, v, d_out = unit.inputs(600, 600, heads=(1, 1))
    keys = np.arange(600)
    unseen, is_row = (keys < 100) | (keys > 400), (keys == 400)[:, None]
    bad_q, bad_d_out = (np.where(is_row, q.dtype.type(np.nan), x) for x in (q, d_out))
    with watch_jobs(1):
        clean = unit.passes(q, k, v, d_out, **WINDOW)
        for arrays in (bad_q, k, v, d_out), (q, k, v, bad_d_out):
            found = unit.passes(*arrays, **WINDOW)
            for name in "k", "v":
                assert_same_bits(found[name][..., unseen, :], clean[name][..., unseen, :])
                assert np.isnan(found[name][..., ~unseen, :]).all()


def test_same_bits_whatever_the_batch_the_threads_and_the_strides(unit):
    q, k, v, _ = unit.inputs(150, 2300, batch=3)
    q[0], k[2, :, 7], v[2] = np.nan, 1e30, np.inf
    options, shapes = {"window": (1210, 3)}, set()
    alone = unit.attend(q[1:2], k[1:2], v[1:2], **options)
    assert np.isfinite(alone).all()
    for threads in 1, 3, 16:
        with watch_jobs(threads) as jobs:
            assert_same_bits(unit.attend(q, k, v, **options)[1:2], alone)
        shapes.add((jobs[0].panel_rows, jobs[0].splits > 1))
    assert len(shapes) >= 2 and any(is_split for _, is_split in shapes)
    assert_same_bits(unit.attend(*map(np.asfortranarray, (q, k, v)), **options)[1:2], alone)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_same_bits_in_each_framework(unit, name):
    backend, (*inputs, d_out) = Backend(name), unit.inputs(70, 300)
    options = {"causal": True, "precision": "high"}
    expected = xattn.attention_vjp(*inputs, **options)
    found = xattn.attention_vjp(*backend.arrays(inputs, unit.dtype), **options)
    assert_same_bits(backend.numpy(found[0]), expected[0].astype(np.float64))
    gradients = found[1](backend.array(d_out, unit.dtype))
    for x, y in zip(gradients, expected[1](d_out), strict=True):
        assert_close(backend.numpy(x), y, unit.dtype)


@pytest.mark.parametrize(
    ("heads", "depth", "options"),
    [
        ((1, 1), 64, {}),
        ((4, 1), 32, {"window": (1111, 0)}),
        ((6, 1), 20, WINDOW),
        ((3, 1), 48, WINDOW),  # half a group, and half a vector of words, are left over
        ((7, 1), 80, WINDOW),  # k and v are read twice
    ],
)
def test_a_decoded_row_equals_its_prefill_row(unit, heads, depth, options):
    q, k, v, _ = unit.inputs(1300, 1300, heads, depth)
    with watch_jobs(1):
        prefill = unit.attend(q, k, v, causal=True, **options)
    for row in 0, 15, 31, 32, 127, 128, 1024, 1200, 1299:
        keys = k[:, :, : row + 1], v[:, :, : row + 1]
        decoded = unit.attend(q[:, :, row : row + 1], *keys, causal=True, **options)
        assert_same_bits(decoded, prefill[:, :, row : row + 1])


@pytest.mark.parametrize("page_size", [1, 48])
def test_pages_give_the_bits_of_contiguous_keys(unit, page_size):
    """Entries behind the window are out of range, though they share a group with needed keys."""
    lengths, queries, width = [700, 333, 5], [1, 150, 5], -(-700 // page_size)
    options = {"window": (100, 0), "precision": "high", "return_lse": True}
    q, k, v = unit.normal((sum(queries), 2, 40), *[(3 * width, page_size, 1, 40)] * 2)
    table = np.random.default_rng(0).permutation(3 * width).reshape(3, width)
    ends, expected = np.cumsum([0, *queries]), []
    for pages, length, start, stop in zip(table, lengths, ends, ends[1:], strict=False):
        keys = (x[pages].reshape(1, -1, 1, 40)[:, :length] for x in (k, v))
        expected.append(xattn.attention(q[None, start:stop], *keys, layout="bshd", **options)[0][0])
        pages[: max(length - (stop - start) - 100, 0) // page_size] = 2**30
    with watch_jobs(1):
        out, _ = xattn.paged_attention(q, k, v, table, lengths, cu_seqlens_q=ends, **options)
    assert_same_bits(out, np.concatenate(expected))


def test_heads_that_take_turns_at_a_tile_pack_their_own_keys(unit):
    q, k, v, _ = unit.inputs(1, 500, heads=(6, 3))
    by_token = [x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v)]
    with watch_jobs(1) as jobs:
        found = unit.attend(q, *by_token, **WINDOW)
    assert jobs[0].panel_items == 3
    assert_same_bits(found, unit.attend(q, k, v, **WINDOW))


def test_gradients_repeat_when_threads_share_the_work(unit):
    arrays = unit.inputs(700, 700, heads=(1, 1))
    with watch_jobs(2) as jobs:
        unit.check(*arrays, causal=True)
        first, *others = (unit.passes(*arrays, causal=True) for _ in range(4))
    assert jobs[1].splits == 2
    for other in others:
        for name, x in first.items():
            assert_same_bits(other[name], x)


def test_one_key_with_all_the_weight_sends_its_scores_no_gradient(unit):
    """The two sums that cancel here are made in the same order, or k would magnify the rest."""
    q, k, v, d_out = unit.inputs(40, 40, depth=72)
    found = unit.passes((q * 1024).astype(q.dtype), (k * 1024).astype(k.dtype), v, d_out)
    assert not found["q"].any() and not found["k"].any() and found["v"].any()


@pytest.mark.parametrize("name", cpu_units.EVERY)
@pytest.mark.parametrize("depth", [64, 128])
def test_bfloat16_errors_beside_those_of_sdpa(name, depth):
    torch = need("torch")
    arrays = [torch.tensor(x) for x in normal(*[(1, 2, 512, depth)] * 4, dtype="bfloat16")]

    def results(attend, dtype):
        *inputs, d_out = (x.to(dtype).requires_grad_() for x in arrays)
        out = attend(*inputs)
        return [x.detach().double() for x in (out, *torch.autograd.grad(out, inputs, d_out))]

    def sdpa(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

    with on_unit(name):
        ours = results(lambda *inputs: xattn.attention(*inputs, causal=True), torch.bfloat16)
    peers = results(sdpa, torch.bfloat16), results(sdpa, torch.float64)
    for mine, theirs, exact in zip(ours, *peers, strict=True):
        assert (mine - exact).norm() <= 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize("name", cpu_units.AMX)
def test_inf_and_nan_survive_the_split_of_float32(name):
    """Low terms of each sign, and zero, meet each kind of number. Every row sees every key."""
    largest = np.finfo(np.float32).max
    q, k, v = (x.astype(np.float32) for x in normal((40, 8), (40, 8), (40, 8)))
    q[:, 0], q[0] = np.abs(q[:, 0]), 0.5
    k[3, 0] = -np.inf  # its weight is zero
    v[5, :5] = np.inf, -np.inf, np.nan, largest, -largest
    with on_unit(name):
        found = xattn.attention(q, k, v, precision="high")
        k[3, 0] = np.inf
        assert np.isnan(xattn.attention(q, k, v, precision="high")).all()
    k[3, 0] = -np.inf
    expected = xattn.attention(q, k, v)
    assert np.isinf(expected[:, :2]).all() and np.isfinite(expected[:, 3:]).all()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert (found != expected)[:, 3:].any()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's mmap and mprotect")
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_between_guard_pages(monkeypatch, name, dtype):
    monkeypatch.setenv("XATTN_CPU_UNIT", name)
    short, long = map(int, in_new_process(guarded.on_a_matrix_unit, dtype).split())
    assert short == long < 2**21


def test_statistics_and_weights(unit):
    q, k, _, _ = unit.inputs(333, 1100)
    k[..., :400, :] = np.nan  # behind every window

    def results(q, k, **options):
        stats = xattn.attention_stats(q, k, key_mass=True, **WINDOW, **options)
        return *stats, xattn.attention_weights(q, k, **WINDOW, **options)

    *stats, weights = results(q, k, precision="high")
    *wide_stats, wide_weights = results(q.astype(float), k.astype(float), implementation="dense")
    for x, y in zip(stats, wide_stats, strict=True):  # no weight is rounded on the way to these
        np.testing.assert_allclose(x, y, 1e-4, 1e-4, equal_nan=False)
    np.testing.assert_allclose(weights.astype(float), wide_weights, unit.tolerance, equal_nan=False)


@pytest.mark.parametrize("name", cpu_units.EVERY)
def test_scaled_pages(name):
    step = make_step([(1, 300), (40, 217)], "bfloat16", "int8", 5, left=150)
    with on_unit(name):
        out = step.call(window=(150, 0))
    assert_close(out, step.expected(window=(150, 0))[0], "bfloat16")


@pytest.mark.parametrize("name", cpu_units.EVERY)
@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_a_row_decoded_from_scaled_pages_equals_its_prefill_row(name, stored):
    """Heads of 80 fill one vector of words, and the rest is read number by number."""
    step = make_step([(40, 217)], "bfloat16", stored, 5, heads=(6, 2), sizes=(80, 48))
    last = dataclasses.replace(step, q=step.q[-1:], bounds=np.int32([0, 1]))
    with on_unit(name):
        (out, lse), (decoded, decoded_lse) = (x.call(return_lse=True) for x in (step, last))
    assert_same_bits(decoded, out[-1:])
    assert_same_bits(decoded_lse, lse[:, -1:])

"""The kernel is traced from the core, once for each mix of dtypes and arrays."""

from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import assert_close, normal
from compile.dumping import dumped
from compile.jobs import both_passes

import xattn
from xattn._compile.llvm import jit
from xattn._core import backward, forward, scores, visibility


@pytest.fixture
def compiled(monkeypatch):
    """The kernels of this process, none as yet. The disk cache stays, and must not be stale."""
    monkeypatch.setattr(jit, "_compiled", {})
    return jit._compiled


@pytest.mark.slow
def test_a_change_to_the_core_changes_the_kernel(compiled, monkeypatch):
    def doubled(*args, tile_scores=forward.tile_scores):
        found = tile_scores(*args)
        return found._replace(values=found.values * 2.0)

    q, k, v, d_out = (x.astype(np.float32) for x in normal(*[(2, 9, 4)] * 4))
    before, expected = (both_passes(q, k, v, d_out, scale=scale) for scale in (0.5, 1.0))
    compiled.clear()
    for module in forward, backward:
        monkeypatch.setattr(module, "tile_scores", doubled)
    after = both_passes(q, k, v, d_out, scale=0.5)
    for name in "out", "v":
        assert_close(after[name], expected[name], "float32")
        assert np.abs(after[name] - before[name]).max() > 0.1


@pytest.mark.slow
def test_new_sizes_strides_and_numbers_compile_nothing(compiled):
    rng = np.random.default_rng(0)
    for n, batch in enumerate([(), (3,), (2, 2), (1,)], start=1):
        q, k, v = (
            rng.standard_normal((*batch, heads, length, size), np.float32)[..., ::n]
            for heads, length, size in [(2 * n, 9 * n, 8 * n), (2, 40, 8 * n), (2, 40, 24)]
        )
        for options in [
            {},
            {"causal": True, "scale": 0.1 * n},
            {"window": (n, 2), "q_offset": -n, "kv_lengths": 30 + n},
            {"q_offset": rng.integers(9, size=batch), "kv_lengths": rng.integers(40, size=batch)},
            {"softcap": 1.5 * n, "dropout": 0.1 * n, "seed": n},
        ]:
            out, pullback = xattn.attention_vjp(q, k, v, implementation="llvm", **options)
            pullback(out)
            xattn.attention(q, k, v, return_lse=n > 2, implementation="llvm", **options)
        assert len(compiled) == 4  # forward and backward, without and with softcap and dropout


def emitted(folder, **options):
    """The files that show a forward pass, whose result is checked."""
    q, k, v = normal(*[(2, 70, 8)] * 3)
    with dumped(folder) as files:
        out = xattn.attention(*map(np.float32, (q, k, v)), implementation="llvm", **options)
    assert_close(out, xattn.attention(q, k, v, implementation="dense", **options), "float32")
    return files["forward"]


@pytest.mark.slow
def test_a_long_function_is_not_unrolled(tmp_path):
    """LLVM's time grows faster than the length of a loop."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return sum(array_namespace(score).tanh(score * (n / 30)) for n in range(120)) / 120

    copies = emitted(tmp_path, score_mod=score_mod)["kernel.ll"].count("@llvm.copysign") // 120
    assert copies == 2  # for a full tile, and for an edge


@pytest.mark.slow
def test_reading_one_number_of_an_array_takes_no_branch(tmp_path):
    few, many = (
        emitted(tmp_path / str(n), mask_mod=xattn.mods.global_window(list(range(n)), 1))
        for n in (3, 9)
    )
    assert few["kernel.ll"].count("br i1") == many["kernel.ll"].count("br i1")


@pytest.mark.slow
def test_the_many_columns_of_a_function_share_a_loop(tmp_path):
    def score_mod(score, b, h, q_idx, kv_idx, table):
        return score + table[q_idx] @ table[kv_idx]

    def loops(width):
        (table,) = normal((70, width), dtype="float32")
        files = emitted(tmp_path / str(width), score_mod=partial(score_mod, table=table / 4))
        return files["plan.txt"].count("Map, ")

    assert loops(12) == loops(20)


@pytest.fixture
def keys_visited(compiled, monkeypatch):
    """A function that counts each row's keys in the tiles that the kernel visits.

    With no pair hidden and every score 0, a row's denominator is that count.
    """

    def nothing_hidden(call, block, keys, ops, *_):
        return ops.indices(keys)[None, :] < 0

    for module in scores, visibility:
        monkeypatch.setattr(module, "hidden_pairs", nothing_hidden)

    def count(shape, keys, **options):
        q, k = np.zeros((*shape, 1), np.float32), np.zeros((*shape[:-1], keys, 1), np.float32)
        options |= {"return_lse": True, "implementation": "llvm"}
        (_, lse), pullback = xattn.attention_vjp(q, k, k, **options)
        # A row's weights sum to 1 only if the backward pass visits as many keys.
        assert pullback((q + 1, lse * 0))[2].sum() == pytest.approx(lse.size, rel=1e-4)
        return np.exp(lse).round()

    return count


@pytest.mark.slow
def test_decoding_costs_the_window_whatever_the_other_lengths(keys_visited):
    lengths = np.linspace(200, 8000, 16).astype(int)
    options = {"window": (127, 0), "kv_lengths": lengths, "q_offset": lengths - 1}
    assert (keys_visited((16, 2, 1), 8000, **options) == 128).all()


@pytest.mark.slow
def test_packed_documents_cost_in_proportion_to_their_number(keys_visited):
    short, long = (
        keys_visited((1, n), n, causal=True, segment_ids=np.arange(n) // 64)
        for n in (16_384, 163_840)
    )
    assert 32 < short.mean() == long.mean() <= 128


@pytest.mark.slow
def test_tiles_that_a_mask_hides_are_skipped(keys_visited):
    mask = np.arange(2048) // 512 == 2
    assert (keys_visited((1, 100), 2048, mask=mask) == 512).all()

"""`paged_attention` equals one `attention` call for each sequence, on its gathered keys."""

import dataclasses
import mmap
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from backends import need, tiles
from compile.jobs import assert_same_bits, watch_jobs
from mixes import EFFORT
from paging import EIGHT_BITS, converter, draw_step, make_step, run

import xattn
from xattn._core import forward

# Decoding steps, a chunk, a whole prompt, no query, no key, and more queries than keys.
MIXED = [(1, 37), (11, 26), (0, 9), (1, 1), (6, 6), (2, 0), (5, 3), (1, 20)]
GAINS = np.linspace(-0.25, 0.375, len(MIXED))
KERNELS = "tiled", "llvm", "triton"

pytestmark = pytest.mark.only(
    backend=("numpy", "torch", "torch-cuda", "jax", "jax-jit", "jax-gpu"), implementation=KERNELS
)


def check(cell, step, **options):
    expected = step.expected(**options)
    for actual, wanted in zip(run(cell, step, **options), expected, strict=True):
        cell.assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.only(backend=("numpy", "torch"), implementation=("tiled", "llvm"))
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float32", None),
        ("float64", None),
        ("bfloat16", None),
        ("bfloat16", "int8"),
        ("float16", "float8_e4m3fn"),
    ],
)
def test_seeded_mixes(cell, stored):
    for seed in range(25 * EFFORT):
        step, options = draw_step(seed, cell.dtype, stored)
        check(cell, step, **options)


@pytest.mark.slow
@pytest.mark.only(backend=("torch", "torch-cuda"), implementation="triton")
@pytest.mark.parametrize(
    ("dtype", "stored"), [("float32", None), ("bfloat16", "int8"), ("float16", "float8_e4m3fn")]
)
def test_seeded_mixes_in_triton(cell, stored):
    for seed in range(3 * EFFORT):
        step, options = draw_step(seed, cell.dtype, stored, most_keys=70)
        check(cell, step, **options)
    with tiles(16, 16):  # one long sequence, whose keys are split
        check(cell, make_step([(1, 150)], cell.dtype, stored, heads=(2, 1)))


@pytest.mark.slow
@pytest.mark.only(backend=("jax-jit", "jax-gpu"))
@pytest.mark.parametrize(
    ("dtype", "stored", "left"),
    [("float32", None, None), ("bfloat16", "int8", 6), ("float16", "float8_e4m3fn", None)],
)
def test_mixed_steps_on_jax(cell, small_tiles, quick_compiler, stored, left):
    check(cell, make_step(MIXED, cell.dtype, stored, 3, left=left), window=(left, 0))


def tilt(score, b, h, q_idx, kv_idx, *, gains):
    return score + gains[b] * (q_idx % 3) * (kv_idx % 5) + 0.125 * h


def stripes(b, h, q_idx, kv_idx):
    return (kv_idx < 2) | ((q_idx + kv_idx) % 3 != 0)


@pytest.mark.slow
@pytest.mark.only(backend=("torch", "torch-cuda", "jax-jit"), dtype="float32")
@pytest.mark.on_jax(implementation="tiled")
def test_every_option(cell, small_tiles, quick_compiler):
    step = make_step(MIXED, stored="int8", heads=(2, 1), left=20)
    options = {"window": (20, 0), "scale": 0.3, "softcap": 4.0, "precision": "highest"}
    options |= {"alibi": [0.5, 0.125], "sinks": [1.0, -1.0]}
    dense = partial(xattn.attention, implementation="dense", return_lse=True)
    expected = dataclasses.replace(step, q=step.q.astype(np.float64)).one_by_one(
        dense,
        score_mod=lambda b: partial(tilt, gains=GAINS[b : b + 1]),
        mask_mod=lambda b: stripes,
        **options,
    )
    found = run(cell, step, score_mod=partial(tilt, gains=GAINS), mask_mod=stripes, **options)
    for actual, wanted in zip(found, expected, strict=True):
        cell.assert_close(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("threads", [1, 5])
def test_a_row_has_the_bits_of_its_own_contiguous_call(precision, threads):
    alone = partial(xattn.attention, implementation="llvm", return_lse=True)
    for seed in range(12):
        step, options = draw_step(seed, precision, most_keys=2500)
        with watch_jobs(threads):
            found = step.call(return_lse=True, **options)
        for actual, expected in zip(found, step.one_by_one(alone, **options), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.slow
def test_a_scaled_row_has_the_same_bits_in_a_chunk_and_in_a_step():
    chunk = make_step([(1, 50), (40, 300)], "bfloat16", "int8", sizes=(64, 64))
    step = dataclasses.replace(
        chunk, q=chunk.q[20:21], table=chunk.table[1:], lengths=[280], bounds=[0, 1]
    )
    assert_same_bits(step.call()[0], chunk.call()[20])


@pytest.mark.slow
@pytest.mark.only(backend=("numpy", "torch"), dtype="float32")
def test_pools_are_views_of_any_strides(cell):
    """The pool is head-major, and v is a slice of k, as in DeepSeek's latent cache."""
    step = make_step(MIXED[:2], sizes=(24, 24))
    convert, options = converter(cell.backend), {"implementation": cell.implementation}
    for held, back in ((0, 2, 1, 3), (1, 2)), ((2, 1, 0, 3), (0, 2)), ((3, 1, 2, 0), (0, 3)):
        k = convert(np.ascontiguousarray(step.k_pages.transpose(held))).swapaxes(*back)
        rest = step.table.T.copy().T.astype(np.int64), step.lengths
        out = xattn.paged_attention(
            convert(step.q), k, k[..., 1:17], *rest, cu_seqlens_q=step.bounds, **options
        )
        expected, _ = dataclasses.replace(step, v_pages=step.k_pages[..., 1:17]).expected()
        cell.assert_close(cell.backend.numpy(out), expected)


@pytest.mark.slow
@pytest.mark.only(backend="torch", dtype="float16")
def test_scales_broadcast_and_may_be_tiny(cell):
    """Small weights times these scales would be zero in float16."""
    step = make_step([(1, 60), (3, 9)], "float16", "int8")
    pages, page_size, heads, _ = step.k_pages.shape
    rng = np.random.default_rng(0)
    for shape in (), (heads,), (pages, 1, 1), (page_size, 1):
        k_scale, v_scale = (np.float32(x * rng.uniform(0.5, 1, shape)) for x in (1e-2, 2e-6))
        step.scales = {"k_scale": k_scale, "v_scale": v_scale}
        cell.assert_close(run(cell, step)[0] * 1e4, step.expected()[0] * 1e4)


@pytest.mark.slow
@pytest.mark.only(backend="torch", dtype="float16")
def test_every_float8_is_read_exactly(cell):
    numbers = np.arange(256, dtype=np.uint8).view(EIGHT_BITS["float8_e4m3fn"])
    step = make_step([(1, 1)] * 16, "float16", "float8_e4m3fn", 1, heads=(1, 1))
    step.k_pages, step.v_pages = (
        np.zeros_like(numbers).reshape(16, 1, 1, 16),
        numbers.reshape(16, 1, 1, 16),
    )
    step.table, step.scales = np.arange(16)[:, None], dict.fromkeys(step.scales, np.float32(1))
    out, expected = run(cell, step)[0][:, 0], numbers.astype(np.float64).reshape(16, 16)
    has_nan = np.isnan(expected).any(-1)
    np.testing.assert_array_equal(out[~has_nan], expected[~has_nan])
    assert np.isnan(out[np.isnan(expected)]).all()


@pytest.mark.only(backend=("numpy", "torch", "jax"), dtype="float32", implementation="auto")
def test_one_query_a_sequence_is_the_default(cell):
    step = make_step([(1, 9), (1, 0), (1, 30)])
    arrays = map(converter(cell.backend), (step.q, step.k_pages, step.v_pages))
    out = xattn.paged_attention(*arrays, step.table.tolist(), step.lengths.tolist())
    cell.assert_close(cell.backend.read(out, "float32"), step.expected()[0])


@pytest.mark.slow
@pytest.mark.only(backend=("torch", "jax"), dtype="float32")
def test_nothing_at_all(cell):
    q, k = np.ones((2, 2, 4)), np.ones((3, 5, 1, 4))
    table, lengths = np.zeros((2, 1), int), np.zeros(2, int)
    for arguments in (q, k[:0], k[:0], table, lengths), (q, k, k, table[:, :0], lengths):
        assert not cell.backend.numpy(cell.call(xattn.paged_attention, *arguments)).any()
    assert cell.call(xattn.paged_attention, q[:0], k, k, table[:0], lengths[:0]).shape == (0, 2, 4)


@pytest.mark.only(backend=("numpy", "jax"))
@pytest.mark.slow
def test_no_row_meets_another_sequences_keys(backend, small_tiles, monkeypatch):
    pairs, original = [], forward.tile_scores

    def counted(call, block, keys, *rest):
        count = partial(pairs.append, block.rows.size * keys.size)
        backend.module.debug.callback(count) if backend.framework == "jax" else count()
        return original(call, block, keys, *rest)

    monkeypatch.setattr(forward, "tile_scores", counted)
    step = make_step([(1, 32), (1, 16), (8, 24), (1, 8)], heads=(1, 1))
    options = {"causal": False, "implementation": "tiled"}
    backend.numpy(step.call(converter(backend), **options))
    assert sum(pairs) == 32 + 16 + 8 * 24 + 8

    pairs.clear()
    q, k = backend.array(step.q), backend.array(np.ones((80, 1, 16)))
    backend.numpy(xattn.varlen_attention(q, k, k, step.bounds, [0, 32, 48, 72, 80], **options))
    assert sum(pairs) == 32 + 16 + 8 * 24 + 8


@pytest.mark.parametrize("name", ["tiled", "llvm"])
def test_a_step_copies_no_more_than_a_tile(name):
    pool = np.zeros((8, 4096, 16, 128), np.int8).transpose(1, 2, 0, 3)  # 64 MiB, head-major
    q, scale = np.ones((2, 8, 128), np.float32), np.ones((4096, 16, 8), np.float16)
    arguments = q, pool, pool, np.arange(1024).reshape(2, 512), [8192, 8000]
    step = partial(xattn.paged_attention, *arguments, k_scale=scale, v_scale=scale)
    step(implementation=name)
    tracemalloc.start()
    try:
        step(implementation=name)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it maps 8 GiB, and touches little of it")
@pytest.mark.only(backend="torch", dtype="float32")
def test_a_pool_whose_offsets_pass_32_bits(cell):
    torch, step, no_reserve = (
        cell.backend.module,
        make_step([(1, 9), (3, 6)], stored="int8"),
        0x4000,
    )
    memory = mmap.mmap(-1, 2**33, flags=mmap.MAP_PRIVATE | no_reserve)
    pool = torch.frombuffer(memory, dtype=torch.int8).view(-1, 2, *step.k_pages.shape[1:])
    places = torch.linspace(0, len(pool) - 1, len(step.k_pages), dtype=torch.float64).long()
    pool[places] = torch.tensor(np.stack([step.k_pages, step.v_pages], axis=1))
    step.scales = dict.fromkeys(step.scales, np.float32(0.01))
    table = places[torch.tensor(step.table).clamp(0, len(places) - 1)].int()
    out = xattn.paged_attention(
        torch.tensor(step.q), pool[:, 0], pool[:, 1], table, step.lengths, **step.scales,
        cu_seqlens_q=step.bounds, implementation=cell.implementation,
    )  # fmt: skip
    cell.assert_close(out, step.expected()[0])


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_bad_input_names_its_cause(backend):
    q, pool = backend.array(np.ones((2, 4, 8))), backend.array(np.ones((5, 3, 2, 8)))
    small = backend.array(np.ones((5, 3, 2, 8), np.int8))
    half = backend.array(np.ones((5, 3, 2, 8)), "float16")

    def call(q=q, k=pool, v=pool, table=((0, 1), (4, -1)), lengths=(6, 3), **options):
        return partial(xattn.paged_attention, q, k, v, table, lengths, **options)

    cases = [
        (ValueError, r"block_table\[1, 1\] .* 5 pages.* got -1", call(lengths=[6, 4])),
        (ValueError, r"block_table\[0, 0\] .* got 5", call(table=backend.array([[5, 1], [0, 0]]))),
        (ValueError, r"block_table\[0, 1\] .* got 4294967297", call(table=[[0, 2**32 + 1]] * 2)),
        (ValueError, r"block_table\[0, 0\]", call(table=[[-1, 1], [0, 0]], window=(3, 0))),
        (ValueError, r"\[0, 6\].* got 7 for sequence 0", call(lengths=[7, 3])),
        (ValueError, r"\[0, 6\].* got -1 for sequence 1", call(lengths=[6, -1])),
        (ValueError, r"shape \(2,\); got shape \(\)", call(lengths=3)),
        (ValueError, r"\(sequences, width\)", call(table=[0, 1])),
        (TypeError, "block_table must be integers", call(table=[[0.0, 1.0]] * 2)),
        (TypeError, "kv_lengths must be integers", call(lengths=None)),
        (ValueError, "without cu_seqlens_q", call(q=q[:1])),
        (ValueError, "mark the 2 sequences", call(cu_seqlens_q=[0, 2])),
        (ValueError, "from 0 to 2", call(cu_seqlens_q=[0, 1, 3])),
        (ValueError, "no batch axis", call(q=q[None])),
        (ValueError, r"\(pages, page_size, Hkv, D\)", call(k=pool[0])),
        (ValueError, "same pages", call(v=pool[:4])),
        (ValueError, "same head size", call(k=pool[..., :4])),
        (ValueError, "at least one token", call(k=pool[:, :0], v=pool[:, :0])),
        (ValueError, "swapped", call(k=pool.swapaxes(1, 2), v=pool.swapaxes(1, 2))),
        (TypeError, "k_pages must be an array", call(k=[1.0])),
        (TypeError, "v_pages must have q's dtype", call(v=half)),
        (ValueError, "k_scale is required", call(k=small, v_scale=1.0)),
        (ValueError, r"v_scale must broadcast to .* \(5, 3, 2\)", call(v_scale=np.ones((5, 3)))),
        (TypeError, "k_scale must be floats", call(k_scale=[1, 2])),
        (TypeError, "unexpected keyword argument 'dropout'", call(dropout=0.1)),
        (ValueError, "would gather every page", call(implementation="dense")),
    ]  # fmt: skip
    for error, message, misuse in cases:
        with pytest.raises(error, match=message):
            misuse()
    # The entry that a wider window needs, above.
    assert call(table=[[-1, 1], [0, 0]], window=(2, 0), implementation="tiled")().shape == (2, 4, 8)


@pytest.mark.slow
def test_tiled_reads_no_value_of_a_device_that_it_cannot_wait_for():
    torch, step = need("torch"), make_step([(1, 9), (2, 5)], stored="int8")
    out = step.call(lambda x: torch.tensor(x, device="meta"), implementation="tiled")
    assert out.is_meta and out.shape == (3, 4, 16)


def test_other_libraries_are_refused():
    xp = need("array_api_strict")
    pool = xp.ones((1, 1, 1, 4))
    with pytest.raises(TypeError, match="NumPy, PyTorch and JAX"):
        xattn.paged_attention(xp.ones((1, 1, 4)), pool, pool, [[0]], [1])

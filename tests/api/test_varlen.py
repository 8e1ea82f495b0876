"""`varlen_attention` equals one `attention` call for each sequence, and costs no more."""

from functools import partial

import numpy as np
import pytest
from backends import assert_close, need, normal, numpy_dtype
from compile.jobs import assert_same_bits, watch_jobs

import xattn
from xattn._core import forward

# Fewer queries than keys, as many, none, more, no keys, and one.
Q_BOUNDS, K_BOUNDS = np.cumsum([[0, 3, 11, 0, 5, 2, 1], [0, 21, 11, 4, 2, 0, 9]], axis=1)
SHAPES = (22, 4, 8), (47, 2, 8), (47, 2, 5)
BY_SEQUENCE = ("q_offset", "kv_lengths")


def tilt(score, b, h, q_idx, kv_idx, *, gains):
    return score + gains[b] * (q_idx % 3) * (kv_idx % 5)


def stripes(b, h, q_idx, kv_idx):
    return (kv_idx < 2) | ((q_idx + kv_idx) % 3 != 0)


GAINS = np.linspace(-0.25, 0.375, 6)
CASES = {
    "plain": {},
    "causal": {"causal": True},
    "placed": {
        "window": (4, 1),
        "q_offset": np.array([7, -2, 0, 0, 3, 40]),
        "kv_lengths": np.array([10, 11, 0, 1, 0, 9]),
    },
    "scored": {
        "alibi": [0.5, 0.25, 0.125, 1.0],
        "sinks": [0.0, 1.0, -1.0, 2.0],
        "softcap": 4.0,
        "dropout": 0.25,
        "seed": 3,
    },
    "functions": {"score_mod": partial(tilt, gains=GAINS), "mask_mod": stripes},
}


def one_by_one(q, k, v, d_out, **options):
    """Return out, lse, dq, dk and dv, joined from a call for each sequence."""
    parts = []
    for n in range(len(Q_BOUNDS) - 1):
        rows, keys = slice(*Q_BOUNDS[n : n + 2]), slice(*K_BOUNDS[n : n + 2])
        own = {name: x[n] if name in BY_SEQUENCE else x for name, x in options.items()}
        if "score_mod" in own:
            own["score_mod"] = partial(tilt, gains=GAINS[n : n + 1])
        own |= {"layout": "bshd", "implementation": "dense"}
        out, lse = xattn.attention(q[rows], k[keys], v[keys], return_lse=True, **own)
        _, pullback = xattn.attention_vjp(q[rows], k[keys], v[keys], **own)
        parts.append([out, lse.T, *pullback(d_out[rows])])
    return [np.concatenate(x) for x in zip(*parts, strict=True)]


def packed(q, k, v, **options):
    return xattn.varlen_attention(q, k, v, Q_BOUNDS, K_BOUNDS, **options)


@pytest.mark.only(dtype="float32", implementation=("tiled", "dense", "llvm"))
@pytest.mark.on_jax(backend="jax-jit", implementation=("tiled", "llvm"))
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_sequence_gets_its_own_call(cell, small_tiles, quick_compiler, case):
    *qkv, d_out = cell.normal(*SHAPES, (22, 4, 5))
    expected, expected_lse, *_ = one_by_one(*qkv, d_out, **CASES[case])
    bounds = Q_BOUNDS, K_BOUNDS
    out, lse = cell.call(xattn.varlen_attention, *qkv, *bounds, return_lse=True, **CASES[case])
    cell.assert_close(cell.backend.read(out, cell.dtype), expected)
    cell.assert_close(cell.backend.read(lse, cell.wide_dtype).T, expected_lse)


@pytest.mark.slow
@pytest.mark.only(backend=("torch", "torch-cuda", "jax-jit"), dtype="float32")
@pytest.mark.only(implementation=("tiled", "llvm"))
@pytest.mark.parametrize("case", ["placed", "scored", "functions"])
def test_gradients(cell, small_tiles, quick_compiler, case):
    arrays = cell.normal(*SHAPES, (22, 4, 5))
    *qkv, d_out = cell.backend.arrays(arrays)
    run = partial(packed, implementation=cell.implementation, **CASES[case])
    if cell.backend.framework == "jax":
        grads = cell.backend.jit(lambda *x: cell.backend.module.vjp(run, *x)[1](d_out))(*qkv)
    else:
        grads = cell.backend.module.autograd.grad(
            run(*[x.requires_grad_() for x in qkv]), qkv, d_out
        )
    for actual, expected in zip(grads, one_by_one(*arrays, **CASES[case])[2:], strict=True):
        cell.assert_close(cell.backend.numpy(actual), expected)


@pytest.mark.only(backend=("numpy", "torch"), dtype="float32", implementation=("tiled", "llvm"))
def test_nan_stays_in_its_sequence(cell, small_tiles):
    q, k, v = cell.normal(*SHAPES)
    clean = cell.backend.numpy(cell.call(packed, q, k, v))
    k[:21] = v[:21] = k[32:36] = v[32:36] = np.nan  # the first, and the one with no query
    out = cell.backend.numpy(cell.call(packed, q, k, v))
    assert np.isnan(out[:3]).all()
    np.testing.assert_array_equal(out[3:], clean[3:])


@pytest.mark.only(backend=("numpy", "torch", "jax"), dtype="float32", implementation="auto")
def test_one_query_in_all_and_none(cell):
    q, k = cell.normal((1, 2, 4), (7, 2, 4))
    out = cell.call(xattn.varlen_attention, q, k, k, [0, 0, 1, 1], [0, 3, 5, 7], causal=True)
    cell.assert_close(cell.backend.numpy(out), xattn.attention(q, k[3:5], k[3:5], layout="bshd"))
    assert cell.call(xattn.varlen_attention, q[:0], k[:0], k[:0], [0], [0]).shape == (0, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sequence_has_the_bits_that_it_has_alone(precision):
    q_bounds, k_bounds = np.cumsum([[0, 1, 70, 1, 3], [0, 37, 300, 2100, 50]], axis=1)
    q, k, v = (x.astype(numpy_dtype(precision)) for x in normal((75, 4, 32), *[(2487, 1, 32)] * 2))
    for threads in 1, 9:
        with watch_jobs(threads):
            out = xattn.varlen_attention(q, k, v, q_bounds, k_bounds, causal=True)
        for n in range(4):
            rows, keys = slice(*q_bounds[n : n + 2]), slice(*k_bounds[n : n + 2])
            alone = xattn.attention(q[rows], k[keys], v[keys], causal=True, layout="bshd")
            assert_same_bits(out[rows], alone)


def test_a_mask_spans_the_packed_axes():
    q, k, v = normal(*SHAPES)
    mask = np.random.default_rng(0).random((22, 47)) < 0.7
    ids = [np.repeat(np.arange(6), np.diff(x)) for x in (Q_BOUNDS, K_BOUNDS)]
    options = {"mask": mask, "implementation": "tiled"}
    expected = xattn.attention(q, k, v, layout="bshd", segment_ids=tuple(ids), **options)
    assert_close(packed(q, k, v, **options), expected, "float64")


@pytest.mark.only(backend=("numpy", "jax"))
@pytest.mark.parametrize("options", [{}, {"mask_mod": stripes}], ids=len)
@pytest.mark.slow
def test_the_tiles_are_linear_in_the_sequences(backend, small_tiles, monkeypatch, options):
    visits, original = [], forward.tile_scores

    def counted(call, block, keys, *rest):
        if backend.framework == "jax":
            backend.module.debug.callback(lambda: visits.append(keys.size))
        else:
            visits.append(keys.size)
        return original(call, block, keys, *rest)

    monkeypatch.setattr(forward, "tile_scores", counted)
    for count in (3, 12):
        visits.clear()
        x, bounds = backend.array(np.ones((16 * count, 1, 2))), np.arange(count + 1) * 16
        backend.numpy(
            xattn.varlen_attention(x, x, x, bounds, bounds, implementation="tiled", **options)
        )
        assert sum(visits) == count * 4 * 16  # each of a sequence's 4 blocks meets its 16 keys


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_bad_input_names_its_cause(backend):
    x, good = backend.array(np.ones((6, 2, 4))), [0, 2, 6]

    def call(q_bounds=good, k_bounds=good, q=x, **options):
        return partial(xattn.varlen_attention, q, x, x, q_bounds, k_bounds, **options)

    cases = [
        (ValueError, "no batch axis", call(q=x[None])),
        (TypeError, "cu_seqlens_q must be integers", call([0.0, 2.0, 6.0])),
        (TypeError, "cu_seqlens_k must be integers", call(k_bounds=None)),
        (ValueError, r"shape \(sequences \+ 1,\)", call([good])),
        (ValueError, r"shape \(sequences \+ 1,\)", call([])),
        (ValueError, "from 0 to 6, the length of q; got 2 to 4", call([2, 4])),
        (ValueError, "the length of k; got 0 to 7", call(k_bounds=backend.array([0, 2, 7]))),
        (ValueError, "never decrease; got 4 and then 2", call([0, 4, 2, 6])),
        (ValueError, "never decrease", call([0, 2**32 + 2, 6])),
        (ValueError, "same number of sequences; got 1 and 2", call([0, 6])),
        (ValueError, r"\[0, 2\] for sequence 0; got 3", call(kv_lengths=[3, 3])),
        (ValueError, r"shape \(2,\)", call(q_offset=[0, 0, 0])),
        (ValueError, "q_offset must lie in", call(q_offset=10**30)),
        (ValueError, "q_offset is required", call([0, 4, 6], kv_lengths=1, causal=True)),
    ]
    for error, message, misuse in cases:
        with pytest.raises(error, match=message):
            misuse()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_traced_bounds_compile_once_and_bad_ones_give_nan(framework):
    module, traces, arrays = need(framework), [], normal((9, 2, 4), (12, 2, 4), (12, 2, 4))
    run = partial(xattn.varlen_attention, causal=True)
    if framework == "jax":
        array, compiled = module.numpy.asarray, module.jit(lambda *x: traces.append(1) or run(*x))
    else:
        array = module.tensor
        compiled = module.compile(run, fullgraph=True, backend=lambda g, _: traces.append(1) or g)
    qkv = [array(x.astype(np.float32)) for x in arrays]
    for bounds in ([0, 2, 2, 9], [0, 5, 6, 12]), ([0, 7, 8, 9], [0, 7, 12, 12]):
        expected = run(*arrays, *bounds, implementation="dense")
        assert_close(compiled(*qkv, *map(array, bounds)), expected, "float32")
    for bad in [0, 5, 2, 12], [-(2**31), 0, 1, 12], [0, 2**31 - 1, 3, 12], [0, 1, 2, 10**9]:
        assert np.isnan(np.asarray(compiled(*qkv, array([0, 2, 2, 9]), array(bad)))).all()
        assert np.isnan(np.asarray(compiled(*qkv, array(bad), array([0, 5, 6, 12])))).all()
    assert len(traces) == 1

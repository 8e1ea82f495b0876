"""The Triton kernels' results: under the interpreter on a CPU, and compiled where there is a GPU.

The interpreter takes milliseconds for each tile, so these run the matrix's checks on small arrays.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import TORCH, cases, tiles
from core import test_functions_elementwise as functions
from core import test_gradients as gradients
from matrix import test_isolation as isolation
from matrix import test_probes as probes
from mixes import EFFORT, every_option, for_mixes, keep_pattern

import xattn
from xattn._compile.tracer import PRIMITIVES
from xattn._compile.triton import elementwise
from xattn._compile.triton import tiles as triton_tiles
from xattn.conformance._reference import reference_attention, reference_weights

pytestmark = [
    pytest.mark.only(backend=TORCH, dtype="float32", implementation="triton"),
    pytest.mark.usefixtures("small_tiles"),
]
every_dtype = pytest.mark.only(dtype=("float32", "float16", "bfloat16"))

REAL_CONFIG = triton_tiles.choose_config
# Small tiles are 16 by 16, so both axes have full tiles, edges, skipped tiles and a ragged end.
LENGTH = 37
SHAPES = (1, 2, LENGTH, 8), (1, 1, LENGTH, 8), (1, 1, LENGTH, 8)
HOLES = np.random.default_rng(0).random((2, LENGTH, LENGTH)) < 0.6
HOLES[:, :, :16] = True
RULES = {
    "causal": {"causal": True},
    "window": {"window": (3, 2)},
    "kv_lengths": {"kv_lengths": np.array([18]), "causal": True, "q_offset": -3},
    "documents": {"segment_ids": np.repeat([0, 1, 0], [16, 3, 18])},
    "mask": {"mask": HOLES},
    "scored": {
        "bias": np.where(HOLES, 0.5, -np.inf),
        "softcap": 2.0,
        "alibi": np.array([0.25, 0.125]),
        "sinks": np.ones(2),
        "dropout": 0.2,
        "seed": 1,
    },
}


@pytest.fixture
def torch(backend):
    return backend.module


@every_dtype
@pytest.mark.slow
def test_distribution_leak_and_scale(cell):
    shape = probes.CAUSAL.shape(1, 1, 19, 32)
    checks = probes.mask, probes.distribution, probes.leak, probes.scale
    probes.probe(cell, *(probes.Step(check, shape) for check in checks))


@pytest.mark.parametrize("rule", cases(RULES))
@pytest.mark.slow
def test_no_leak_no_poison_and_no_hiding(cell, rule):
    options = RULES[rule]
    q, k, v, d_out = cell.normal(*SHAPES, SHAPES[0])
    rules = {name: x for name, x in options.items() if name not in ("dropout", "seed")}
    sees = reference_weights(0 * q, 0 * k, **rules) > 0
    out, dq, _, _ = cell.vjp(q, k, v, d_out, **options)
    keep = keep_pattern(sees.shape, **options)
    cell.assert_close(out, reference_attention(q, k, v, keep=keep, **options)[0])
    blind = ~sees[..., 17:19].any(axis=-1)
    assert blind.any() and not blind.all()
    for in_k, in_v in ((1e15, -3e38), (np.nan, 0), (0, np.nan), (-np.inf, np.inf)):
        spoiled = isolation.with_keys(k, [17, 18], in_k), isolation.with_keys(v, [17, 18], in_v)
        new_out, new_dq, _, _ = cell.vjp(q, *spoiled, d_out, **options)
        isolation.assert_unchanged(cell, new_out[blind], out[blind])
        isolation.assert_unchanged(cell, new_dq[blind], dq[blind])
        assert (new_out != out).any(axis=-1)[~blind].all()
        if np.isnan(in_k + in_v):
            assert np.isnan(new_out[~blind]).all()


@every_dtype
@pytest.mark.slow
def test_what_nobody_sees_changes_no_bit_of_any_gradient(cell):
    """Rows 0 and 1 see no key, and no row sees every third key."""
    q, k, v, d_out = cell.normal(*SHAPES, SHAPES[0])
    options = {"causal": True, "q_offset": -2, "mask": np.arange(LENGTH) % 3 < 2, "softcap": 2.0}
    clean = cell.vjp(q, k, v, d_out, **options)
    q[..., :2, :] = d_out[..., :2, :] = k[..., 2::3, :] = np.nan
    v[..., 2::3, :] = np.inf
    out, dq, dk, dv = results = cell.vjp(q, k, v, d_out, **options)
    for actual, expected in zip(results, clean, strict=True):
        isolation.assert_unchanged(cell, actual, expected)
    assert not any(
        x.any() for x in (out[..., :2, :], dq[..., :2, :], dk[..., 2::3, :], dv[..., 2::3, :])
    )


def test_a_nan_query_spoils_its_own_row_alone(cell):
    q, k, v = cell.normal(*SHAPES)
    q[0, 1, 20, 3] = np.nan
    spoiled = np.isnan(cell.attention(q, k, v, causal=True)).any(axis=-1)
    assert np.argwhere(spoiled).tolist() == [[0, 1, 20]]


@every_dtype
@pytest.mark.slow
def test_mixes_of_options_and_their_gradients(cell):
    def check(mix):
        cell.check(*mix.qkv, keep=mix.keep, **mix.options)
        gradients.check_attention(cell, *mix.qkv, keep=mix.keep, **mix.options)

    for_mixes(cell, check, examples=5, on_jax=0, lse=True)


@pytest.mark.only(dtype=("float32", "bfloat16"))
@pytest.mark.slow
def test_mixes_of_options_in_decoding(cell):
    def check(mix):
        cell.check(*mix.qkv, keep=mix.keep, **mix.options)

    for_mixes(cell, check, examples=8, on_jax=0, lse=True, lengths=((1, 1, 2), (1, 16, 41, 133)))


@every_dtype
@pytest.mark.slow
def test_every_option_and_gradient_at_once(cell):
    options = every_option(cell.dtype) | {"dropout": 0.2, "seed": 1, "return_lse": True}
    keep = keep_pattern((2, 4, 19, 19), **options)
    gradients.check_attention(cell, *cell.normal(*gradients.SHAPES), keep=keep, **options)


@every_dtype
@pytest.mark.slow
def test_a_learnt_scale_of_either_sign(cell):
    def function(q, k, v, **options):
        return (xattn.attention(q, k, v, **options),)

    def reference(q, k, v, scale, **options):
        return reference_attention(q * scale, k, v, scale=1.0, **options)[:1]

    inputs = dict(zip("qkv", cell.normal(*SHAPES), strict=True))
    gradients.check_autodiff(cell, function, reference, inputs | {"scale": np.array(-0.25)})
    cell.check(*inputs.values(), scale=-0.25)


def wavy(score, b, h, q_idx, kv_idx, *, table):
    """It uses each elementwise function of the generator that the core does not."""
    xp, gap = array_namespace(score), q_idx - kv_idx
    bucket = xp.minimum(gap // -3, (gap % 5) << 1) >> 1
    wave = xp.sin(score) * xp.cos(table[h, bucket]) / xp.sqrt(xp.floor(xp.abs(table[0, b])) + 2)
    return xp.where(gap == 1, -xp.inf, xp.maximum(score, wave) + (gap / 4) % -1.5 + table[h, gap])


def test_the_generator_has_every_function_that_the_tracer_can_record():
    assert set(elementwise.FUNCTIONS) == set(PRIMITIVES) - {"astype"}


@pytest.mark.parametrize(
    "test",
    [
        functions.test_random_score_functions,
        functions.test_integers_follow_python_and_wrap_as_int32,
        functions.test_casts_and_rounding_at_the_edges,
    ],
    ids=["random", "integers", "casts"],
)
@pytest.mark.only(backend="torch")  # on a GPU the matrix runs them
@pytest.mark.slow
def test_expressions(cell, test):
    test(cell)


def striped(b, h, q_idx, kv_idx, *, prefix):
    return (kv_idx < prefix[b]) | ((kv_idx <= q_idx) & (kv_idx % 3 != h))


@pytest.mark.only(dtype=("float32", "bfloat16"))
@pytest.mark.slow
def test_score_and_mask_functions_and_the_gradient_of_their_arrays(cell):
    def function(q, k, v, table, prefix, implementation="dense"):
        mods = {
            "score_mod": partial(wavy, table=table),
            "mask_mod": partial(striped, prefix=prefix),
        }
        return (xattn.attention(q, k, v, **mods, implementation=implementation),)

    inputs = dict(zip(("q", "k", "v", "table"), cell.normal(*SHAPES, (2, 9)), strict=True))
    gradients.check_autodiff(cell, function, function, inputs, prefix=np.array([17]))


@pytest.mark.parametrize("seed", range(2 * EFFORT))
@pytest.mark.slow
def test_random_blocks_lose_no_pair_in_either_pass(cell, seed):
    rng = np.random.default_rng(seed)
    sizes, queries = rng.choice([5, 16, 23, 32], 2).tolist(), rng.choice([2, 20, 35])
    blocks = rng.random((20, 20)) < 0.3
    mask = blocks[np.arange(90 - queries, 90)[:, None] // sizes[0], np.arange(90) // sizes[1]]
    arrays = cell.normal((1, queries, 8), (1, 90, 8), (1, 90, 8), (1, queries, 8))
    found = cell.vjp(*arrays, mask_mod=xattn.mods.block_sparse(blocks, sizes))
    expected = replace(cell, implementation="dense").vjp(*arrays, mask=mask)
    for x, y in zip(found, expected, strict=True):
        cell.assert_close(x, y)


@pytest.mark.only(dtype="bfloat16")
@pytest.mark.parametrize(("depth", "width"), [(40, 40), (80, 96), (96, 20), (256, 256), (3, 129)])
def test_head_sizes(cell, depth, width):
    q, k, v = cell.normal((3, 7, depth), (1, 18, depth), (1, 18, width))
    gradients.check_vjp(cell, q, k, v, causal=True)


@pytest.mark.only(dtype=("float32", "bfloat16"))
@pytest.mark.parametrize("level", [-1e30, 1e9, 1e30])
def test_equal_scores_of_any_size_give_equal_weights(cell, level):
    q, k, v = np.ones((LENGTH, 1)), np.full((LENGTH, 1), level), np.arange(LENGTH)[:, None] / 8
    out, _, _, dv = cell.vjp(q, k, v, q, scale=0.3)
    cell.assert_close(out, q * v.mean())
    cell.assert_close(dv, q)


@pytest.mark.slow
def test_the_lowest_bias_on_a_whole_row_leaves_it_uniform(cell):
    gradients.test_a_huge_bias_on_a_whole_row_does_not_inflate_its_gradient(cell, None)


@pytest.mark.only(dtype="float16")
def test_a_large_softcap_does_not_overflow_the_gradients(cell):
    gradients.check_vjp(cell, *cell.normal(*SHAPES), causal=True, softcap=1e7)


@pytest.mark.only(dtype=("float32", "bfloat16"))
@pytest.mark.slow
def test_wide_heads_are_multiplied_in_parts(cell, monkeypatch):
    monkeypatch.setattr(triton_tiles, "choose_config", REAL_CONFIG)
    q, k, v, d_out = cell.normal((2, 35, 136), (1, 40, 136), (1, 40, 70), (2, 35, 70))
    options = {"causal": True, "softcap": 5.0, "mask": np.arange(40) != 33}
    clean = cell.vjp(q, k, v, d_out, **options)
    gradients.check_vjp(cell, q, k, v, **options)
    k[:, 33, -1] = v[:, 33, -1] = np.nan
    spoiled = cell.vjp(q, k, v, d_out, **options)
    for x, y in zip(spoiled, clean, strict=True):
        isolation.assert_unchanged(cell, x, y)


@pytest.mark.only(dtype="bfloat16")
@pytest.mark.slow
def test_the_real_tiles(cell, monkeypatch):
    monkeypatch.setattr(triton_tiles, "choose_config", REAL_CONFIG)
    q, k, v = cell.normal((3, 150, 64), (1, 333, 64), (1, 333, 64))
    gradients.check_vjp(cell, q, k, v, window=(250, 0))


@pytest.mark.only(backend=("torch-cuda", *["torch"] * (EFFORT > 1)), dtype="bfloat16")
@pytest.mark.parametrize("depth", [32, 64, 128, 256])
@pytest.mark.parametrize("rule", ["causal", "softcap", "documents", "mask"])
def test_the_real_tiles_of_each_head_size(cell, monkeypatch, depth, rule):
    """Only tiles of 64 rows and more reach Hopper's own tensor-core instructions."""
    monkeypatch.setattr(triton_tiles, "choose_config", REAL_CONFIG)
    options = {
        "softcap": {"softcap": 5.0},
        "documents": {"segment_ids": np.arange(270) // 200},
        "mask": {"mask": np.add.outer(np.arange(270), np.arange(270)) % 7 < 6},
    }
    arrays = cell.normal(*[(1, 270, depth)] * 3)
    gradients.check_vjp(cell, *arrays, causal=True, **options.get(rule, {}))


@pytest.mark.only(dtype=("float32", "bfloat16"))
def test_large_scores_that_the_passes_round_apart_give_weights_up_to_one(cell, monkeypatch):
    monkeypatch.setattr(triton_tiles, "choose_config", REAL_CONFIG)
    q, k, v = cell.normal((1, 33, 256), (1, 20, 256), (1, 20, 8))
    dv = cell.vjp(q * 2**13, k * 2**13, v, np.ones((1, 33, 8)), mask=np.arange(20) != 3)[3]
    assert 0 < dv.max() <= 33


@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 0, 5), (1, 5, 0), (1, 1, 1), (0, 3, 3)])
def test_empty_and_single_lengths(cell, batch, queries, keys):
    q, k, v = cell.normal((batch, 2, queries, 8), *[(batch, 1, keys, 8)] * 2)
    ids = np.zeros(queries, int), np.zeros(keys, int)
    gradients.check_vjp(cell, q, k, v, causal=True, segment_ids=ids)


@pytest.mark.parametrize("band", [1, 2, 3])
def test_items_take_their_tiles_in_bands_of_any_size(cell, monkeypatch, band):
    monkeypatch.setattr(triton_tiles, "items_in_band", lambda *_: band)
    gradients.check_vjp(cell, *cell.normal(*[(3, 1, 18, 8)] * 3), causal=True)


def test_views_that_are_strided_misaligned_or_broadcast(cell):
    (whole,) = cell.normal((2, 22, 22))

    def views(x):
        return x[:, 1:19, 1:9], x.mT[:1, :18, :8], x[:1, :18, :16:2], x[0].mT[:18, 2:20]

    *qkv, bias = views(cell.backend.array(whole))
    out = xattn.attention(*qkv, bias=bias, implementation="triton")
    expected, _ = reference_attention(*views(whole)[:3], bias=views(whole)[3])
    cell.assert_close(cell.backend.numpy(out), expected)


def test_a_kept_plan_serves_only_its_own_lengths_and_alignment(cell, launches):
    q, k, v = cell.normal((1, 2, 2, 8), (1, 20, 1, 16), (1, 20, 1, 16))
    mask = np.arange(20) != 3

    def views(q, k, v, mask, keys, first):
        return q, k[:, :keys, :, first : first + 8], v[:, :keys, :, first : first + 8], mask[:keys]

    tensors = cell.backend.arrays((q, k, v, mask))
    for keys, first in (9, 0), (19, 0), (19, 1), (9, 0):
        *qkv, seen = views(*tensors, keys, first)
        out = xattn.attention(*qkv, mask=seen, layout="bshd", implementation="triton")
        *qkv, seen = views(q, k, v, mask, keys, first)
        expected, _ = reference_attention(*(x.swapaxes(1, 2) for x in qkv), mask=seen)
        cell.assert_close(cell.backend.numpy(out), expected.swapaxes(1, 2))
    read = [x for launch in launches for x in launch.arguments if hasattr(x, "data_ptr")]
    assert all(x.data_ptr() % 16 == 0 for x in read)


@pytest.mark.slow
def test_packed_sequences(cell):
    def function(q, k, v, implementation="dense", **options):
        ends = [0, 20, 20, 25], [0, 33, 35, 37]
        return (xattn.varlen_attention(q, k, v, *ends, **options, implementation=implementation),)

    inputs = dict(zip("qkv", cell.normal((25, 2, 8), (37, 1, 8), (37, 1, 8)), strict=True))
    options = {"causal": True, "alibi": [0.5, 0.25], "dropout": 0.2, "seed": 1}
    gradients.check_autodiff(cell, function, function, inputs, **options)


def test_a_tensor_whose_memory_was_freed_is_refused(cell):
    q, k, v = cell.backend.arrays(cell.normal(*SHAPES))
    mask = cell.backend.array(HOLES[None]).clone()
    mask.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"no memory|storage of size 0"):
        xattn.attention(q, k, v, mask=mask, implementation="triton")


@pytest.fixture
def launches(cell, monkeypatch):
    from xattn._compile.triton import launch

    found, start = [], launch.Launch.start
    monkeypatch.setattr(launch.Launch, "start", lambda x, on: found.append(x) or start(x, on))
    return found


@every_dtype
def test_decoding_folds_the_groups_and_splits_the_keys(cell, launches):
    q, k, v = cell.normal((2, 4, 1, 8), (2, 1, 200, 8), (2, 1, 200, 8))
    lengths = np.array([190, 20])
    cell.check(q, k, v, kv_lengths=lengths, sinks=np.ones(4), return_lse=True)
    assert [launch.grid for launch in launches] == [(2, 3, 1), (2, 1, 1)]


def test_many_items_with_few_rows_are_not_split(cell, launches, monkeypatch):
    monkeypatch.setattr(triton_tiles, "_PROGRAMS_EACH", 1 / 132)  # so that two fill any card
    cell.check(*cell.normal((2, 1, 1, 8), *[(2, 1, 200, 8)] * 2))
    assert [launch.grid for launch in launches] == [(2, 1, 1)]


@pytest.mark.only(dtype="bfloat16")
def test_autograd_gets_gradients_that_the_kernels_have_rounded(cell, torch, launches):
    """They equal the rounded float32 ones of `attention_vjp`. A shared k is summed first."""
    arrays = cell.normal((2, 1, 18, 8), (1, 1, 18, 8), (2, 1, 18, 8), (2, 1, 18, 8))
    *qkv, d_out = cell.backend.arrays(arrays, cell.dtype)
    expected = xattn.attention_vjp(*qkv, implementation="triton")[1](d_out)
    launches.clear()
    out = xattn.attention(*(x.requires_grad_() for x in qkv), implementation="triton")
    dq, dk, dv = torch.autograd.grad(out, qkv, d_out)
    torch.testing.assert_close((dq, dk, dv), tuple(expected), rtol=0, atol=0)
    written = {x.data_ptr() for launch in launches for x in launch.arguments if torch.is_tensor(x)}
    assert [x.data_ptr() in written for x in (dq, dk, dv)] == [True, False, True]


def test_the_cache_decodes_with_one_set_of_kernels(cell, launches):
    arrays = cell.normal(*SHAPES)
    q, k, v = cell.backend.arrays(arrays)
    cache = xattn.KVCache.empty(k, v, capacity=64).append(k[..., :30, :], v[..., :30, :])
    expected, _ = reference_attention(*arrays, causal=True)
    for n in range(30, 34):
        cache = cache.append(k[..., n : n + 1, :], v[..., n : n + 1, :])
        out = cache.attend(q[..., n : n + 1, :], implementation="triton")
        cell.assert_close(cell.backend.numpy(out), expected[..., n : n + 1, :])
    assert len(launches) == 8 and len({id(launch.kernel) for launch in launches}) == 2


@pytest.mark.only(backend="torch")
@pytest.mark.parametrize(
    ("options", "visited"),
    [
        ({}, 16),
        ({"causal": True}, 10),
        ({"window": (1, 0)}, 7),
        ({"kv_lengths": np.array([20, 64])}, (8 + 16) / 2),
        ({"segment_ids": np.arange(64) // 16 % 2}, 8),
        ({"mask": np.arange(64) // 16 != 1}, 12),
        ({"bias": np.kron(np.where(np.eye(4), 0, -np.inf), np.ones((16, 16)))}, 4),
        ({"mask_mod": lambda b, h, i, j: (j < 16) | (i // 16 == j // 16)}, 7),
        ({"score_mod": lambda s, b, h, i, j: (i - j) / 64 + s}, 16),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_hidden_tiles_are_skipped_in_both_passes(cell, monkeypatch, options, visited):
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *x: products.append(0) or dot(*x))
    items = 2 if "kv_lengths" in options else 1
    arrays, dense = cell.normal(*[(items, 1, 64, 8)] * 4), replace(cell, implementation="dense")
    cell.assert_close(cell.vjp(*arrays, **options), dense.vjp(*arrays, **options))
    assert len(products) == items * visited * (2 + 3 + 4)  # forward; dq; dk and dv


def out_and_gradient(torch, function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    return out, *torch.autograd.grad(out.sin().sum(), x)


@pytest.mark.parametrize("mode", ["compile", "vmap", "save_on_cpu", "second derivative"])
@pytest.mark.slow
def test_pytorchs_modes(cell, torch, mode):
    (x,) = cell.backend.arrays(cell.normal((2, 1, 18, 8)))
    ids = cell.backend.array(np.arange(18) // 7)

    def run(implementation):
        def attend(x):
            return xattn.attention(x, x, x, segment_ids=ids, implementation=implementation)

        def offloaded(x):
            with torch.autograd.graph.save_on_cpu():
                return out_and_gradient(torch, attend, x)

        if mode == "save_on_cpu":
            return offloaded(x)
        function = {
            "compile": lambda: torch.compile(attend, fullgraph=True, backend="aot_eager"),
            "vmap": lambda: torch.vmap(attend),
            "second derivative": lambda: torch.func.grad(lambda x: attend(x).square().sum()),
        }[mode]()
        return out_and_gradient(torch, function, x)

    torch.compiler.reset()
    torch.testing.assert_close(run("triton"), run("dense"), atol=1e-4, rtol=1e-4)


@pytest.mark.only(backend="torch-cuda", dtype="bfloat16", implementation=("auto", "tiled"))
def test_a_step_is_captured_in_a_cuda_graph_and_replayed_with_other_lengths(cell, torch):
    arrays = cell.normal((2, 4, 1, 64), (2, 2, 300, 64), (2, 2, 300, 64))
    q, k, v = cell.backend.arrays(arrays, cell.dtype)
    lengths, mask = cell.backend.arrays((np.array([5, 9]), np.arange(300) != 2))

    def step():
        options = {"kv_lengths": lengths, "mask": mask, "implementation": cell.implementation}
        return xattn.attention(q, k, v, **options)

    with tiles(64, 64):
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
    lengths.copy_(torch.tensor([290, 77]))
    graph.replay()
    expected, _ = reference_attention(*arrays, kv_lengths=[290, 77], mask=np.arange(300) != 2)
    cell.assert_close(cell.backend.numpy(out), expected)


@pytest.mark.parametrize("rule", [{"causal": True}, {"window": (9, 2)}])
def test_decoding_items_of_different_lengths(cell, rule):
    lengths = np.array([33, 5])
    arrays = cell.normal((2, 2, 1, 8), (2, 1, LENGTH, 8), (2, 1, LENGTH, 8))
    cell.check(*arrays, kv_lengths=lengths, q_offset=lengths - 1, **rule)


@pytest.mark.only(dtype="float16")
def test_a_whole_tile_of_scores_may_be_minus_infinity(cell):
    q, k, v = cell.normal((1, 1, 2, 8), (1, 1, 96, 8), (1, 1, 96, 8))
    q, k[..., :64, 0] = abs(q) + 1, -np.inf
    out = xattn.attention(*cell.backend.arrays((q, k, v), "float16"), implementation="triton")
    expected, _ = reference_attention(q, k[..., 64:, :], v[..., 64:, :])
    cell.assert_close(cell.backend.numpy(out), expected)


def test_no_query_heads_give_the_keys_no_gradient(cell):
    q, k, v = cell.normal((1, 0, 3, 8), (1, 2, 9, 8), (1, 2, 9, 8))
    _, _, dk, dv = cell.vjp(q, k, v, q)
    assert dk.shape == k.shape and not dk.any() and not dv.any()

"""attention agrees with the float64 reference in value, dtype, shape, device and array type."""

import numpy as np
import pytest
from backends import TORCH, UNJITTED, assert_close, cases, normal
from mixes import every_option, for_mixes

import xattn
from xattn.conformance._reference import reference_attention

SHAPES = (2, 4, 19, 8), (2, 2, 19, 8), (2, 2, 19, 8)
LONG_CALLS = {
    "causal": {"causal": True},
    "window": {"window": (300, 17)},
    "documents": {"causal": True, "segment_ids": np.repeat([3, 1, 2, 3], [700, 1, 390, 200])},
    "decode": {"causal": True, "kv_lengths": np.array([1200, 513]), "q_offset": 1100},
}

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.slow
def test_mixes_of_options(cell, small_tiles):
    def check(mix):
        cell.check(*mix.qkv, keep=mix.keep, **mix.options)

    staged = (cell.backend.name, cell.implementation) == ("jax-jit", "tiled")
    for_mixes(cell, check, examples=15, on_jax=5 if staged else 1, lse=True)


@pytest.mark.only(implementation="tiled")
@pytest.mark.on_jax(backend="jax-jit")
def test_every_option_at_once(cell, small_tiles):
    cell.check(*cell.normal(*SHAPES), **every_option(cell.dtype), return_lse=True)


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("tiled", "auto"))
@pytest.mark.parametrize("case", cases(LONG_CALLS))
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
@pytest.mark.slow
def test_default_tiles(cell, case):
    queries, options = {"window": 1103, "decode": 1}.get(case, 1291), LONG_CALLS[case]
    cell.check(*cell.normal((2, 2, queries, 16), (2, 1, 1291, 16), (2, 1, 1291, 16)), **options)


@pytest.mark.only(backend=UNJITTED, implementation="auto")
def test_long_rows_keep_the_accuracy_of_each_dtype(cell):
    cell.check(*cell.normal((1, 2, 70, 64), (1, 2, 2309, 64), (1, 2, 2309, 64)), causal=True)


@pytest.mark.only(backend=UNJITTED, dtype="float32")
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(2, 0, 5), (2, 5, 0), (2, 0, 0), (2, 1, 1), (0, 3, 3)]
)
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
@pytest.mark.uses("empty", "q_offset", "return_lse")
def test_empty_and_single_lengths(cell, batch, queries, keys):
    q, k, v = cell.normal((batch, 4, queries, 8), *[(batch, 2, keys, 8)] * 2)
    cell.check(q, k, v, causal=True)
    cell.check(q, k, v, return_lse=True)


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32")
@pytest.mark.parametrize(
    "view",
    ["stepped"]
    + [
        pytest.param(x, marks=pytest.mark.uses("D%8"))
        for x in ("transposed", "reversed", "broadcast")
    ],
)
def test_views(cell, small_tiles, view):
    if view == "reversed" and cell.backend.framework == "torch":
        view = "offset"  # PyTorch has no negative strides
    cut = {
        "transposed": lambda x: x.mT[..., :13, :],
        "stepped": lambda x: x[:, :, ::2, ::3],
        "reversed": lambda x: x[::-1, :, ::-1, ::-1],
        "offset": lambda x: x[1:, :, 3:, 1:],
        "broadcast": lambda x: (
            np.broadcast_to(x[:, :, :1], x.shape)
            if isinstance(x, np.ndarray)
            else x[:, :, :1].expand(x.shape)
        ),
    }[view]
    whole = cell.normal(*[(2, 3, 22, 22)] * 3)
    views = [cut(x) for x in cell.backend.arrays(whole)]
    # The cell would copy NumPy arrays, and a copy is no longer a view.
    out = cell.call(lambda _, **options: xattn.attention(*views, **options), views[0], causal=True)
    expected, _ = reference_attention(*map(cut, whole), causal=True)
    cell.assert_close(cell.backend.read(out, cell.dtype), expected)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray], ids=["lists", "numpy"])
def test_small_options_may_be_lists_or_numpy_arrays(backend, convert):
    q, k, v = normal(*SHAPES)
    names = ("q_offset", "kv_lengths", "segment_ids", "alibi", "sinks")
    options = {name: convert(every_option("float32")[name]) for name in names}
    out = backend.call(xattn.attention, *backend.arrays((q, k, v)), causal=True, **options)
    expected, _ = reference_attention(q, k, v, causal=True, **options)
    assert_close(backend.read(out, "float32"), expected, "float32")


@pytest.mark.only(backend=UNJITTED)
def test_numpy_scalars_serve_as_numbers_and_do_not_widen_the_result(backend):
    q, k, v = normal(*SHAPES)
    options = {
        "scale": 1 / np.sqrt(8.0),
        "softcap": np.float64(5),
        "window": (np.int64(5), np.int32(1)),
        "q_offset": np.int64(2),
        "kv_lengths": np.int64(17),
    }
    out = xattn.attention(*backend.arrays((q, k, v)), **options)
    expected, _ = reference_attention(q, k, v, **options)
    assert_close(backend.read(out, "float32"), expected, "float32")


@pytest.mark.only(backend=("numpy", *TORCH, "jax"), dtype="bfloat16", implementation="auto")
@pytest.mark.slow
def test_float32_score_options_beside_16_bit_inputs(cell):
    q, k, v = cell.normal(*SHAPES)
    options = {name: every_option("float32")[name] for name in ("bias", "alibi", "sinks")}
    out = xattn.attention(
        *cell.backend.arrays((q, k, v), cell.dtype), **cell.backend.arrays(options, "float32")
    )
    expected, _ = reference_attention(q, k, v, **options)
    cell.assert_close(cell.backend.read(out, cell.dtype), expected)


@pytest.mark.only(backend=("numpy", *TORCH, "jax"), dtype="float32")
@pytest.mark.parametrize(
    "options",
    [
        {"window": (2**31 - 1, 2**31 - 1)},
        {"window": (2**40, 0)},
        {"causal": True, "q_offset": 2**30},
        {"causal": True, "q_offset": -(2**30)},
    ],
    ids=str,
)
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
@pytest.mark.uses("D%8", "window", "lookahead", "q_offset")
def test_huge_windows_and_offsets_do_not_overflow(cell, options):
    cell.check(*cell.normal((5, 4), (7, 4), (7, 4)), **options)


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("tiled", "auto"))
@pytest.mark.parametrize("level", [-1e30, -1e9, 1e9, 1e30])
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
def test_equal_scores_of_any_size_give_equal_weights(cell, small_tiles, level):
    q, k, v = np.ones((19, 1)), np.full((19, 1), level), np.arange(19.0)[:, None]
    cell.assert_close(cell.attention(q, k, v, causal=True), v / 2)


@pytest.mark.only(backend="torch", dtype="float32", implementation="llvm")
@pytest.mark.parametrize(
    "options",
    [
        {"window": (100, 0)},
        {"window": (0, 0), "sinks": [0.5, -1.0, 0.0, 2.0]},
        {"window": (37, 90), "q_offset": -200, "kv_lengths": 600},
    ],
    ids=["causal", "sinks", "both-sides"],
)
@pytest.mark.uses("window", "lookahead", "q_offset", "kv_lengths", "sinks", "return_lse")
def test_windows_over_many_tiles_with_shared_keys(cell, options):
    q, k, v = cell.normal((2, 4, 701, 8), (1, 2, 733, 8), (1, 2, 733, 8))
    cell.check(q, k, v, return_lse=True, **options)

"""`xattn.mods`, against masks that are written out, and against transformers' T5."""

import functools

import numpy as np
import pytest
from backends import assert_close, need, normal
from variants import assert_results, expected_results, results

import xattn
from xattn import mods

BATCH, HEADS, LENGTH = (2, 3), 2, 24
Q, KV = np.arange(LENGTH)[:, None], np.arange(LENGTH)
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(0, LENGTH, BATCH)
BLOCKS = RNG.random((*BATCH, HEADS, 5, 3)) < 0.5
FLAGS = RNG.random((*BATCH, LENGTH)) < 0.1


def near(shape, radii):
    places = np.stack(np.unravel_index(KV, shape), axis=-1)
    return (abs(places[:, None] - places) <= radii).all(axis=-1)


def prefixes(lengths):
    return (KV <= Q) | (np.asarray(lengths)[..., None, None, None] > KV)


def with_global(flags, left, right):
    flags = flags[..., None, None, :]
    return (Q - left <= KV) & (Q + right >= KV) | flags | flags.mT


def spread(blocks):
    return blocks[..., Q // 5, KV // 8]


# A function from a maker of arrays to a mask function, and the mask that it stands for.
MASKS = {
    "prefix-int": (lambda a: mods.prefix_lm(5), prefixes(5)),
    "prefix-list": (lambda a: mods.prefix_lm(LENGTHS.tolist()), prefixes(LENGTHS)),
    "prefix-column": (lambda a: mods.prefix_lm(a(LENGTHS[:, :1])), prefixes(LENGTHS[:, :1])),
    "prefix-row": (lambda a: mods.prefix_lm(a(LENGTHS[0])), prefixes(LENGTHS[0])),
    "line": (lambda a: mods.neighborhood([24], 2), near((24,), 2)),
    "image": (lambda a: mods.neighborhood((4, 6), 1), near((4, 6), 1)),
    "video": (lambda a: mods.neighborhood((3, 2, 4), (1, 0, 2)), near((3, 2, 4), (1, 0, 2))),
    "blocks": (lambda a: mods.block_sparse(a(BLOCKS[0, 0, 0]), (5, 8)), spread(BLOCKS[0, 0, 0])),
    "blocks-by-head": (lambda a: mods.block_sparse(a(BLOCKS[0, 0]), (5, 8)), spread(BLOCKS[0, 0])),
    "blocks-by-item": (lambda a: mods.block_sparse(a(BLOCKS), (5, 8)), spread(BLOCKS)),
    "global-count": (lambda a: mods.global_window(2, 3), with_global(KV < 2, 3, 3)),
    "global-list": (lambda a: mods.global_window([4, 15], (2, 0)), with_global(KV % 11 == 4, 2, 0)),
    "global-none": (lambda a: mods.global_window([], (None, 1)), KV <= Q + 1),
    "global-flags": (lambda a: mods.global_window(a(FLAGS), 1), with_global(FLAGS, 1, 1)),
    "nested": (
        lambda a: mods.any_of(
            mods.all_of(mods.prefix_lm(a(LENGTHS)), mods.neighborhood((4, 6), 1)),
            lambda b, h, q_idx, kv_idx: kv_idx == 9,
        ),
        prefixes(LENGTHS) & near((4, 6), 1) | (KV == 9),
    ),
    "all-of-none": (lambda a: mods.all_of(), True),
    "any-of-none": (lambda a: mods.any_of(), False),
}


def assert_mask(cell, make, expected):
    def attend(x, implementation):
        mask_mod = make(cell.backend.array)
        return xattn.attention(0 * x, x, x, mask_mod=mask_mod, implementation=implementation)

    x = np.broadcast_to(np.eye(LENGTH), (*BATCH, HEADS, LENGTH, LENGTH))
    assert ((cell.backend.numpy(cell.call(attend, x)) > 0) == expected).all()


@pytest.mark.only(backend=("numpy", "torch"), dtype="float32", implementation="tiled")
@pytest.mark.parametrize("case", MASKS)
def test_each_form_of_each_mask(cell, case):
    assert_mask(cell, *MASKS[case])


@pytest.mark.uses("mask_mod")
@pytest.mark.only(backend=("numpy", "torch", "torch-cuda", "jax-jit", "jax-gpu"), dtype="float32")
@pytest.mark.on_jax(backend="jax-jit", implementation=("tiled", "llvm"))
@pytest.mark.slow
def test_the_masks_together_on_each_kernel(cell, small_tiles, quick_compiler):
    (make_1, one), (make_2, two), (make_3, three) = (
        MASKS[case] for case in ("nested", "global-flags", "blocks-by-item")
    )
    assert_mask(
        cell,
        lambda a: mods.all_of(mods.any_of(make_1(a), make_2(a)), make_3(a)),
        (one | two) & three,
    )


def test_a_long_list_of_global_tokens():
    x, mask_mod = np.zeros((LENGTH, 1)), mods.global_window(list(range(20, 1020)), 0)
    seen = xattn.attention_weights(x, x, mask_mod=mask_mod, implementation="dense") > 0
    assert (seen == with_global(KV >= 20, 0, 0)).all()


def t5_buckets(distances, count, reach, bidirectional):
    need("transformers")
    from transformers.models.t5.modeling_t5 import T5Attention

    return T5Attention._relative_position_bucket(distances, bidirectional, count, reach)


@pytest.mark.slow
@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_bias_has_the_buckets_of_t5(bidirectional):
    distances, x = need("torch").arange(-1100, 1101), np.zeros((2201, 1))
    for count, reach in [(32, 128), (4, 5), (8, 20), (33, 100), (64, 256), (128, 1024), (320, 800)]:
        score_mod = mods.relative_bias(np.arange(count, dtype=float)[:, None], reach, bidirectional)
        options = {"score_mod": score_mod, "q_offset": -1100, "return_lse": True}
        _, lse = xattn.attention(x, x[:1], x[:1], implementation="tiled", **options)
        assert lse.tolist() == t5_buckets(-distances, count, reach, bidirectional).tolist()


@pytest.mark.uses("score_mod")
@pytest.mark.only(backend=("numpy", "torch", "torch-cuda", "jax-jit", "jax-gpu"), dtype="float32")
@pytest.mark.on_jax(implementation=("tiled", "llvm"))
@pytest.mark.slow
def test_relative_bias_learns_as_t5_does(cell, quick_compiler):
    def t5(score, b, h, q_idx, kv_idx, *, table):
        return score + table[t5_buckets(kv_idx - q_idx, 32, 128, True), h]

    *qkv, table = cell.normal(*[(1, 2, 333, 8)] * 3, (32, 2))
    expected = expected_results(qkv, {"table": table}, cell.dtype, score_mod=t5)
    # `results` puts the cell's own table in the place of this one.
    found = results(cell, qkv, {"table": table}, score_mod=mods.relative_bias(table))
    assert_results(found, expected, cell.dtype)


def test_a_table_is_read_at_each_call():
    x, table = normal((2, 9, 4), (8, 2), dtype="float64")
    score_mod = mods.relative_bias(table)
    table[:] = 0
    assert_close(
        xattn.attention_weights(x, x, score_mod=score_mod), xattn.attention_weights(x, x), "float64"
    )


@pytest.mark.only(backend=("numpy", "torch", "jax"))
@pytest.mark.parametrize("case", MASKS)
def test_plain_indices_give_the_mask(backend, case):
    make, expected = MASKS[case]
    if case in ("prefix-column", "prefix-row"):  # with no call, a table's shape is the batch's
        lengths = LENGTHS[:, :1] if case == "prefix-column" else LENGTHS[0]
        expected = prefixes(lengths.ravel()[np.arange(6).reshape(BATCH) % lengths.size])
    shape = (*BATCH, HEADS, LENGTH, LENGTH)
    items, *others = np.indices((6, *shape[2:])).reshape(4, *shape)
    items = items % lengths.size if case in ("prefix-column", "prefix-row") else items
    seen = make(backend.array)(*backend.arrays((items, *others)))
    assert (backend.numpy(seen) == expected).all()


def test_ints_serve_as_plain_indices():
    assert (mods.prefix_lm(3)(0, 0, Q, KV) == prefixes(3)).all()
    assert mods.prefix_lm(3)(0, 0, 0, 2) and not mods.prefix_lm(3)(0, 0, 0, 3)
    x, (table,) = np.zeros((HEADS, LENGTH, 1)), normal((8, HEADS), dtype="float64")
    score_mod = mods.relative_bias(table, 10)
    bias = score_mod(0.0, 0, np.arange(HEADS)[:, None, None], Q, KV)
    weights = (
        xattn.attention_weights(x, x, **o) for o in ({"bias": bias}, {"score_mod": score_mod})
    )
    assert_close(*weights, "float64")


def test_a_function_may_call_one_that_it_captured():
    x, inner = np.zeros((*BATCH, 1, LENGTH, 1)), mods.prefix_lm(LENGTHS)
    seen = xattn.attention_weights(x, x, mask_mod=lambda *indices: ~inner(*indices)) > 0
    assert (seen == ~prefixes(LENGTHS)).all()


@pytest.mark.only(backend="numpy", dtype="float32", implementation=("tiled", "llvm"))
@pytest.mark.slow
def test_hundreds_of_masks_are_joined(cell):
    masks = [lambda b, h, i, j, n=n: j == 5 * n for n in range(600)]
    expected = KV % 5 == 0
    assert_mask(cell, lambda a: mods.any_of(*masks), expected)
    assert_mask(cell, lambda a: functools.reduce(mods.any_of, masks), expected)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: mods.prefix_lm(1.5), TypeError, "lengths must hold ints"),
        (lambda: mods.prefix_lm([1, 2]), ValueError, r"lengths must broadcast to \(3,\)"),
        (lambda: mods.neighborhood((4, 0), 1), ValueError, "shape must be ints >= 1"),
        (lambda: mods.neighborhood((4, 4), (1, 1, 1)), ValueError, "one for each axis"),
        (lambda: mods.neighborhood((4, 4), 1.0), TypeError, "radius must be ints"),
        (lambda: mods.block_sparse([True], 4), ValueError, "blocks must have shape"),
        (lambda: mods.block_sparse([[1]], 4), TypeError, "blocks must hold bools"),
        (lambda: mods.block_sparse([[True]], 0), ValueError, "block_size"),
        (lambda: mods.block_sparse([[[True]]] * 3, 4), ValueError, "blocks must have 2 heads"),
        (lambda: mods.global_window([0.5], 1), TypeError, "global_tokens must hold"),
        (lambda: mods.global_window(1, -1), ValueError, "window"),
        (lambda: mods.all_of(np.ones(3, bool)), TypeError, "each mask must be a function"),
        (lambda: mods.relative_bias(np.ones(8)), ValueError, r"\(buckets, Hq\)"),
        (lambda: mods.relative_bias(np.ones((8, 4))), ValueError, "table must have 2 heads"),
        (lambda: mods.relative_bias(np.ones((8, 2), int)), TypeError, "table must hold floats"),
        (lambda: mods.relative_bias(np.ones((32, 2)), 8), ValueError, "max_distance.*>= 9"),
    ],
)
def test_bad_arguments(make, error, cause):
    x = np.ones((3, 2, 4, 8))
    with pytest.raises(error, match=cause):
        function = make()
        name = "score_mod" if "table" in getattr(function, "keywords", ()) else "mask_mod"
        xattn.attention(x, x, x, **{name: function})


def test_blocks_must_cover_the_positions_and_the_keys():
    q, k, blocks = np.zeros((2, 1)), np.zeros((8, 1)), np.eye(2, 4, dtype=bool)
    mask_mod = mods.block_sparse(blocks, (1, 2))
    for function, arrays in [
        (xattn.attention, (q, k, k)),
        (xattn.attention_vjp, (q, k, k)),
        (xattn.attention_weights, (q, k)),
    ]:
        with pytest.raises(ValueError, match=r"positions 0 to 1.*at 6 to 7.*q_offset=0"):
            function(*arrays, mask_mod=mask_mod)
    seen = xattn.attention_weights(q, k, mask_mod=mask_mod, q_offset=0) > 0
    assert (seen == blocks.repeat(2, axis=1)).all()
    with pytest.raises(ValueError, match=r"at -6 to 1.*q_offset"):
        xattn.attention(k, q, q, mask_mod=mods.block_sparse(blocks.T, (2, 1)))
    with pytest.raises(ValueError, match="blocks covers 4 keys, and the call has 8"):
        xattn.attention(q, k, k, mask_mod=mods.block_sparse(blocks, 1), q_offset=0)


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_a_table_need_cover_only_the_tokens_that_there_are(backend):
    x = backend.array(np.zeros((2, 1, 9, 1)))
    packed = backend.array(np.zeros((9, 1, 1)))
    options = {"mask_mod": mods.global_window(np.arange(5) == 1, 1), "implementation": "dense"}

    def calls(count):
        cache = xattn.KVCache.empty(x, x, capacity=16).append(*[x[..., :count, :]] * 2)
        bounds, q = [0, count, 9], x[..., :1, :]
        placed = {"kv_lengths": [2, count], "q_offset": [1, count - 1]}
        yield lambda: xattn.attention(q, x, x, **placed, **options)
        yield lambda: xattn.attention(q, x, x, causal=True, q_offset=count - 1, **options)
        yield lambda: xattn.varlen_attention(packed, packed, packed, bounds, bounds, **options)
        yield lambda: cache.attend(q, **options)

    for fits, too_long in zip(calls(5), calls(6), strict=True):
        assert not backend.numpy(fits()).any()
        with pytest.raises(ValueError, match="global_tokens covers"):
            too_long()

"""`xattn.mods`, against masks that are written out, and against transformers' T5."""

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
    seen = xattn.attention_weights(x, x, mask_mod=mask_mod) > 0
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


PREFIX = mods.prefix_lm(3)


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
        (lambda: lambda *indices: ~PREFIX(*indices), TypeError, "captured.*all_of"),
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

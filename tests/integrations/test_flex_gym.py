"""attention-gym's functions, unchanged, through the drop-in."""

from functools import partial

import pytest
from flex import assert_close, assert_same_gradients, dense, normal, torch
from gym_functions import (
    BATCH,
    HEADS,
    MASKS,
    SCORES,
    TILE_SIZES,
    TOKENS,
    TOP_TILES,
    make_mask,
    make_score,
    masks,
    mods,
    vsa,
)
from torch.nn.attention import flex_attention as theirs

from xattn.integrations.torch import _flex, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LENGTHS = [(TOKENS, TOKENS), (40, TOKENS), (TOKENS, 40)]
# Each function is a compilation for each pass, so the compiled kernels take those that between
# them use every kind of step. The portable kernel takes all.
COMPILED = {
    "llvm": (
        "generate_doc_mask_mod", "generate_morton_natten", "generate_vsa_mask_mod",
        "generate_alibi_bias", "generate_activation_score_mod", "generate_mla_rope_score_mod",
    ),
    "triton": ("generate_natten", "generate_graphormer_spatial_bias"),
}  # fmt: skip


def cases(names):
    slow = pytest.mark.slow
    return [
        *[("tiled", name) for name in names],
        *[pytest.param(k, n, marks=slow) for k in COMPILED for n in COMPILED[k] if n in names],
    ]


@pytest.fixture
def kernel(request, monkeypatch):
    """The drop-in has no argument for it. PyTorch's own runs without its compiler's front end."""
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(
        _flex, "check_call", partial(_flex.check_call, implementation=request.param)
    )
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    return request.param


def inputs(queries, keys, heads=(BATCH, HEADS)):
    return normal(*[(*heads, n, 8) for n in (queries, keys, keys)], learnt=True)


def test_the_lists_hold_every_function():
    published = {name for name in (*vars(masks), *vars(mods)) if name.startswith("generate_")}
    assert len(published) > 25 and published <= {*MASKS, *SCORES}


@pytest.mark.parametrize(("kernel", "name"), cases(MASKS), indirect=["kernel"])
def test_a_mask(kernel, name):
    mask_mod = make_mask(name)
    heads = (1, 1) if kernel == "triton" else (BATCH, HEADS)  # the interpreter is slow
    for lengths in LENGTHS[1:2] if kernel == "triton" else LENGTHS:
        qkv = inputs(*lengths, heads)
        blocks = theirs.create_block_mask(mask_mod, *heads, *lengths, "cpu", BLOCK_SIZE=16)
        ours = partial(flex_attention, block_mask=blocks)
        expected = theirs.flex_attention(*(x.detach() for x in qkv), block_mask=blocks)
        assert_close(ours(*qkv), expected)
        assert_same_gradients(ours, lambda *qkv: dense(*qkv, mask=mask_mod)[0], qkv)


@pytest.mark.parametrize(("kernel", "name"), cases(SCORES), indirect=["kernel"])
def test_a_score_function(kernel, name):
    def run(attention, q, k, v, *parameters):
        return attention(q, k, v, make_score(name, *parameters))

    for lengths in LENGTHS[1:2] if kernel == "triton" else LENGTHS:
        leaves = [*inputs(*lengths), *normal(*SCORES[name][0], seed=1, learnt=True)]
        expected = run(theirs.flex_attention, *(x.detach() for x in leaves))
        assert_close(run(flex_attention, *leaves), expected)
        reference = partial(run, lambda *arguments: dense(*arguments)[0])
        assert_same_gradients(partial(run, flex_attention), reference, leaves)


@pytest.mark.parametrize("kernel", ["tiled"], indirect=True)
@pytest.mark.parametrize("sizes", [None, TILE_SIZES], ids=["whole", "padded"])
def test_block_masks_that_are_made_from_lists(kernel, sizes):
    q, k, v = inputs(TOKENS, TOKENS)
    tiles = (TOP_TILES[..., :1] + torch.tensor([0, 2, 5])) % 8
    expected = dense(q, k, v, mask=vsa.generate_vsa_mask_mod(tiles, 8, sizes))[0]
    for blocks in (
        vsa.create_vsa_block_mask(tiles, 8, 8, sizes),
        vsa.create_vsa_flash_block_mask(tiles, 8, 8, 4, sizes),
    ):
        assert_close(flex_attention(q, k, v, block_mask=blocks), expected)

"""`flex_attention` has the arguments and the results of PyTorch's."""

import inspect
from functools import partial

import pytest
from flex import assert_close, assert_same_gradients, dense, normal, on_pairs, torch
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask

import xattn
from xattn.integrations.torch import _flex, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

SHAPES = (2, 4, 11, 8), (2, 2, 18, 8), (2, 2, 18, 6)
grouped = partial(flex_attention, enable_gqa=True)


@pytest.fixture(autouse=True)
def portable(request, monkeypatch):
    """Quick tests take the kernel that compiles nothing."""
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(_flex, "check_call", partial(_flex.check_call, implementation="tiled"))


def earlier(b, h, q_idx, kv_idx):
    """Row 0 sees no key."""
    return kv_idx < q_idx + h * (q_idx > 0)


def sloped(score, b, h, q_idx, kv_idx):
    return score + (kv_idx - q_idx) * (h + b) / 8


def blocks_of(mask_mod, lengths=(11, 18), size=4):
    return create_block_mask(mask_mod, 2, 4, *lengths, "cpu", BLOCK_SIZE=size)


def test_the_signature_is_pytorchs():
    ours, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (flex_attention, theirs.flex_attention)
    )
    assert ours == expected


@pytest.mark.parametrize("size", [4, (2, 8), 128])
def test_grouped_heads_a_scale_and_lse(size):
    arguments = *normal(*SHAPES), sloped, blocks_of(earlier, size=size), 0.3, True
    request = AuxRequest(lse=True)
    out, aux = flex_attention(*arguments, kernel_options={"BLOCK_M": 16}, return_aux=request)
    expected, expected_aux = theirs.flex_attention(*arguments, return_aux=request)
    assert type(aux) is theirs.AuxOutput and aux.max_scores is None
    assert_close((out, aux.lse), (expected, expected_aux.lse))
    assert_close(flex_attention(*arguments, True), (out, aux.lse))
    assert flex_attention(*arguments, return_aux=AuxRequest())[1] == (None, None)


@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_max_scores(transposed):
    """PyTorch has none on a CPU, so the reference is the formula."""
    qkv = normal(*SHAPES, learnt=True)
    if transposed:
        qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
    request = AuxRequest(lse=transposed, max_scores=True)
    out, aux = grouped(*qkv, sloped, blocks_of(earlier), return_aux=request)
    expected, lse, max_scores = dense(*qkv, sloped, earlier)
    assert_close((out, aux.max_scores), (expected, max_scores))
    assert out.requires_grad and not aux.max_scores.requires_grad
    assert aux.lse is None if not transposed else torch.allclose(aux.lse, lse, atol=1e-5)


def test_lse_has_a_gradient():
    def ours(*qkv):
        return grouped(*qkv, sloped, return_aux=AuxRequest(lse=True))[1].lse

    assert_same_gradients(ours, lambda *qkv: dense(*qkv, sloped)[1], normal(*SHAPES, learnt=True))


def test_the_output_lies_in_memory_as_the_query_does():
    q, k, v = (x.transpose(1, 2) for x in normal(*[(2, 7, 4, 8)] * 3))
    out, lse = flex_attention(q, k, v, sloped, return_lse=True)
    assert out.stride() == q.stride()
    assert_close((out, lse), dense(q, k, v, sloped)[:2])


def test_one_item_of_keys_serves_every_item_and_scores_may_be_integers():
    q, k, v = normal((2, 4, 11, 8), *[(1, 4, 18, 8)] * 2)
    arguments = q, k, v, lambda s, b, h, i, j: (i - j) % 3, blocks_of(earlier)
    assert_close(flex_attention(*arguments), theirs.flex_attention(*arguments))


def test_autocast_picks_the_dtype():
    arguments = *normal(*SHAPES), sloped, blocks_of(earlier), None, True
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = flex_attention(*arguments), theirs.flex_attention(*arguments)
    assert out.dtype == torch.bfloat16
    assert_close(out, expected, atol=3e-2)


# For the partial blocks and then the full ones, of 3 rows by 5 columns: the counts, the lists, and
# the blocks that they stand for. Entries beyond a row's count mean nothing.
LISTS = {
    "gaps": (
        (
            [2, 0, 1],
            [[4, 0, 1], [2, 9, -1], [2, 0, 0]],
            [[1, 0, 0, 0, 1], [0] * 5, [0, 0, 1, 0, 0]],
        ),
        ([0, 1, 2], [[3, 3], [1, 0], [4, 0]], [[0] * 5, [0, 1, 0, 0, 0], [1, 0, 0, 0, 1]]),
    ),
    "runs": (
        (
            [2, 0, 1],
            [[2, 1, 4], [2, 9, -1], [2, 0, 0]],
            [[0, 1, 1, 0, 0], [0] * 5, [0, 0, 1, 0, 0]],
        ),
        ([1, 0, 2], [[0, 3], [1, 0], [4, 3]], [[1, 0, 0, 0, 0], [0] * 5, [0, 0, 0, 1, 1]]),
    ),
}


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: (i + j + h) % 3 != 0])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("case", LISTS)
def test_the_lists_of_blocks_are_obeyed(mask_mod, full, case):
    *lists, partial_blocks = map(torch.tensor, LISTS[case][0])
    *full_lists, full_blocks = map(torch.tensor, LISTS[case][1])
    lists += full_lists if full else (None, None)
    blocks = BlockMask.from_kv_blocks(*lists, 4, mask_mod, (11, 18), compute_q_blocks=False)
    pairs = torch.arange(11)[:, None] // 4, torch.arange(18) // 4
    allowed = True if mask_mod is None else on_pairs(mask_mod, (2, 4, 11, 18))
    seen = (partial_blocks.bool()[pairs] & allowed) | (full_blocks.bool()[pairs] & full)
    qkv = normal(*SHAPES)
    assert_close(grouped(*qkv, block_mask=blocks), dense(*qkv, mask=seen)[0])


def test_a_row_of_blocks_decodes_one_token():
    q, k, v = normal(*[(2, 4, 18, 8)] * 3)
    whole, position = blocks_of(earlier, (18, 18)), torch.tensor(13)
    row = whole[:, :, 13 // 4]
    row.seq_lengths = 1, 18
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex_attention(q[:, :, 13:14], k, v, block_mask=row)
    row.mask_mod = lambda b, h, i, j: earlier(b, h, i + position, j)
    expected = flex_attention(q, k, v, block_mask=whole)[:, :, 13:14]
    assert_close(flex_attention(q[:, :, 13:14], k, v, block_mask=row), expected)


def test_xattns_ready_made_masks_build_a_block_mask():
    mask_mod, qkv = xattn.mods.prefix_lm(torch.tensor([3, 9])), normal(*SHAPES)
    blocks = blocks_of(lambda b, h, i, j: mask_mod(b, h, i, j))
    expected = xattn.attention(*qkv, mask_mod=mask_mod, q_offset=0, implementation="dense")
    assert_close(grouped(*qkv, block_mask=blocks), expected)


def test_an_index_that_would_need_int64_is_refused():
    qkv = normal(*SHAPES)
    with pytest.raises(ValueError, match=r"int64 values that may reach.*cast to int32"):
        grouped(*qkv, lambda s, b, h, i, j: s + (i * 1_000_000_007 + j) % 5)

    def wrapping(s, b, h, i, j):
        return s + (i.int() * 1_000_000_007 + j.int()) % 5

    assert_close(grouped(*qkv, wrapping), dense(*qkv, wrapping)[0])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"enable_gqa": False}, ValueError, "4 and 2 heads.*enable_gqa"),
        ({"query": torch.ones(4, 11, 8)}, ValueError, r"query must be .* \(B, H, length, D\)"),
        ({"value": None}, TypeError, "value must be a tensor"),
        ({"score_mod": torch.ones(3)}, TypeError, "score_mod must be a function"),
        ({"block_mask": earlier}, TypeError, "must be a BlockMask"),
        ({"block_mask": lambda: blocks_of(earlier, (11, 20))}, ValueError, r"\(11, 20\); got"),
        ({"block_mask": lambda: blocks_of(earlier)[:, :2]}, ValueError, "4 heads or 1"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "not both"),
    ],
)
def test_bad_arguments(change, error, cause):
    given = dict(zip(("query", "key", "value"), normal(*SHAPES), strict=True)) | change
    if error is ValueError and "block_mask" in change:
        given["block_mask"] = change["block_mask"]()
    with pytest.raises(error, match=cause):
        grouped(**given)


@pytest.fixture
def compile_whole():
    yield partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


@pytest.mark.slow
def test_torch_compile_gives_gradients_and_one_graph_for_any_window(compile_whole):
    compiled = compile_whole(flex_attention, dynamic=True)

    def run(attention, window, q, k, v, table):
        def score_mod(score, b, h, i, j):
            return torch.where(j == window, -score, score.tanh()) + table[h, (i - j).abs()][1]

        mask_mod = and_masks(earlier, lambda b, h, i, j: (i - j <= window) & True)
        if attention is dense:
            return dense(q, k, v, score_mod, mask_mod)[0]
        return attention(q, k, v, score_mod, blocks_of(mask_mod), enable_gqa=True)

    for seed, window in enumerate((5, 3, 7)):
        leaves = normal(*SHAPES, (4, 18, 2), seed=seed, learnt=True)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_same_gradients(
                partial(run, compiled, window), partial(run, dense, window), leaves
            )


@pytest.mark.slow
def test_torch_compile_follows_a_row_that_is_unpacked(compile_whole):
    *qkv, points = normal(*SHAPES, (18, 2))

    def unpacked(score, b, h, i, j):
        x, y = points[j]
        return score * x + y

    expected, *_ = dense(*qkv, lambda score, b, h, i, j: score * points[j, 0] + points[j, 1])
    assert_close(compile_whole(grouped)(*qkv, unpacked), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda table, h: table[h].T[0, 1], "transposes"),
        (lambda table, h: table[0, 0, : h + 1].sum(), "slices an array by an argument"),
    ],
    ids=["transposed", "sliced"],
)
def test_torch_compile_does_not_read_a_stand_in(compile_whole, read, cause):
    *qkv, table = normal(*SHAPES, (4, 3, 3))
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=cause):
        compile_whole(grouped)(*qkv, lambda score, b, h, i, j: score * read(table, h))


@pytest.mark.slow
def test_torch_compile_does_not_lose_a_custom_gradient(compile_whole):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    qkv = normal(*SHAPES, learnt=True)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        compile_whole(grouped)(*qkv, lambda score, *_: Reversed.apply(score))


@pytest.mark.slow
def test_torch_compile_says_what_cannot_be_traced(compile_whole):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="score_mod calls cumsum"):
        compile_whole(grouped)(*normal(*SHAPES), lambda score, *_: score.cumsum(0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_the_functions_and_the_blocks(strict):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(*normal((4, 18)))
            self.blocks = blocks_of(earlier)

        def score_mod(self, score, b, h, i, j):
            biased = 1 - score * self.table[0, j] + self.table[h][(i - j).abs()]
            return torch.where(~(i == j) & (j >> 1 < 7), biased, -score)

        def forward(self, q, k, v):
            return grouped(q, k, v, self.score_mod, self.blocks, return_lse=True)

    layer = Layer()
    program = torch.export.export(layer, tuple(normal(*SHAPES)), strict=strict).module()
    with torch.no_grad():
        layer.table *= 2  # the program shares it
    qkv = normal(*SHAPES, seed=1)
    assert_close(program(*qkv), dense(*qkv, layer.score_mod, earlier)[:2])

"""`scaled_dot_product_attention` against PyTorch's own, values and gradients."""

import itertools

import pytest
from backends import need

torch = need("torch")

from xattn.integrations.torch import scaled_dot_product_attention as ours  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention
L, S, D = 5, 7, 8


def randn(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def compare(*arrays, **options):
    def results(function):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in arrays]
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out.sin().sum(), [x for x in leaves if x.requires_grad])

    torch.testing.assert_close(results(ours), results(theirs), atol=1e-12, rtol=1e-12)


LEADING = [(), (1,), (4,), (2, 1), (1, 4), (2, 4), (3, 1, 1)]


@pytest.mark.parametrize("of_q", LEADING, ids=str)
def test_every_leading_axis_broadcasts(of_q):
    for of_k, of_v in itertools.product(LEADING, repeat=2):
        compare(*randn((*of_q, L, D), (*of_k, S, D), (*of_v, S, 3)), is_causal=True)


@pytest.mark.parametrize("heads", [(6, 6), (2, 2), (1, 1), (2, 3), (1, 6)], ids=str)
def test_grouped_heads(heads):
    compare(*randn((2, 6, L, D), *[(2, n, S, D) for n in heads]), enable_gqa=True, scale=0.7)


@pytest.mark.parametrize("shape", [(L, S), (1, S), (4, L, S), (2, 1, 1, S), (2, 4, L, 1)], ids=str)
def test_masks(shape):
    *qkv, mask = randn((2, 4, L, D), (2, 4, S, D), (2, 4, S, D), shape)
    compare(*qkv, mask > 0)  # some rows see no key
    compare(*qkv, mask)
    compare(*qkv, mask.masked_fill(mask < 0, -torch.inf))


@pytest.mark.parametrize(("queries", "keys"), [(L, S), (S, L), (1, S), (0, S), (L, 0)])
def test_the_first_query_stands_at_the_first_key(queries, keys):
    qkv = randn((2, 4, queries, D), *[(2, 4, keys, D)] * 2)
    torch.testing.assert_close(ours(*qkv, None, 0.0, True), theirs(*qkv, None, 0.0, True))


def test_a_mask_beside_is_causal():
    *qkv, mask = randn((2, 4, L, D), (2, 4, S, D), (2, 4, S, D), (L, S))
    both = (mask > 0) & torch.ones(L, S, dtype=torch.bool).tril()
    torch.testing.assert_close(ours(*qkv, mask > 0, is_causal=True), theirs(*qkv, both))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal_lower_right", "causal_upper_left"])
def test_causal_biases(name):
    from torch.nn.attention import bias

    compare(*randn((2, 4, L, D), *[(2, 4, S, D)] * 2), attn_mask=getattr(bias, name)(L, S))


def test_dropout_scales_what_it_keeps_and_follows_the_generator():
    q, v = torch.zeros(200, D), torch.eye(200)
    with torch.random.fork_rng():
        first, second = (torch.manual_seed(0) and ours(q, q, v, dropout_p=0.25) for _ in "ab")
    assert torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 1 / 150])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(ours(q, q, v, dropout_p=1.0), theirs(q, q, v, dropout_p=1.0))


@pytest.mark.slow
def test_autocast_and_a_float32_mask():
    arrays = randn((2, 4, L, D), (2, 4, S, D), (2, 4, S, D), (L, S), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(*arrays), theirs(*arrays), atol=2e-2, rtol=2e-2)


def test_the_result_has_the_same_order_in_memory():
    (x,) = randn((2, S, 4, D))
    for q in (x.transpose(1, 2), x.transpose(1, 2).contiguous()):
        compare(q, q, q)
        assert ours(q, q, q).stride() == theirs(q, q, q).stride()


def test_hidden_nan_has_no_effect():
    q, k, v = randn((4, L, D), (4, S, D), (4, S, D))
    expected = theirs(q, k, v, is_causal=True)
    k[:, L:] = v[:, L:] = torch.nan
    torch.testing.assert_close(ours(q, k, v, is_causal=True), expected)


@pytest.mark.parametrize(
    ("heads", "options", "words"),
    [
        (2, {}, "enable_gqa=True"),
        (3, {"enable_gqa": True}, "must be a multiple"),
        (4, {"attn_mask": torch.ones(L, S, dtype=torch.int64)}, "booleans or floats"),
        (4, {"attn_mask": torch.ones(S, L)}, "must broadcast"),
        (4, {"dropout_p": 1.5}, "dropout"),
    ],
)
def test_what_pytorch_refuses_is_refused(heads, options, words):
    qkv = randn((2, 4, L, D), *[(2, heads, S, D)] * 2, dtype=torch.float32)
    with pytest.raises(RuntimeError):
        theirs(*qkv, **options)
    with pytest.raises((TypeError, ValueError), match=words):
        ours(*qkv, **options)

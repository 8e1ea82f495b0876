"""`varlen_attn` has PyTorch's signature. Its kernel needs CUDA, so SDPA gives the results here."""

import inspect
from itertools import pairwise
from types import SimpleNamespace

import pytest
from backends import need

torch = need("torch")

from xattn.integrations.torch import varlen_attn  # noqa: E402

Q_BOUNDS, K_BOUNDS = torch.tensor([[0, 3, 4, 10], [0, 8, 16, 24]], dtype=torch.int32)
USED = torch.tensor([5, 8, 6], dtype=torch.int32)


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(n, h, 16, generator=generator) for n, h in ((10, 4), (24, 2), (24, 2))]


def by_sdpa(q, k, v, lengths, left, right, scale=None):
    """FlashAttention's window: the last query stands at the last key that is used."""
    parts = []
    for (start, stop), first, length in zip(pairwise(Q_BOUNDS), K_BOUNDS, lengths, strict=False):
        ahead = torch.arange(length) - torch.arange(length - (stop - start), length)[:, None]
        mask = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        own = q[start:stop], k[first : first + length], v[first : first + length]
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in own), mask, scale=scale, enable_gqa=True
        )
        parts.append(out.transpose(0, 1))
    return torch.cat(parts)


def test_the_signature_is_pytorchs():
    pytest.importorskip("torch", minversion="2.13")
    theirs = need("torch.nn.attention.varlen").varlen_attn
    signatures = [inspect.signature(f).parameters.values() for f in (varlen_attn, theirs)]
    ours, theirs = ([(x.name, x.kind, x.default) for x in found] for found in signatures)
    assert ours == theirs


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (2, 0), (1, 1)])
def test_packed_keys_and_their_gradients(window):
    qkv = [x.requires_grad_() for x in inputs()]
    out = varlen_attn(
        *qkv, Q_BOUNDS, K_BOUNDS, 6, 8, window_size=window, enable_gqa=True, scale=0.4
    )
    expected = by_sdpa(*qkv, [8, 8, 8], *window, scale=0.4)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (2, 0)])
def test_slots_and_pages(window):
    q, k, v = inputs()
    options = {"window_size": window, "enable_gqa": True, "seqused_k": USED, "num_splits": 1}
    options["return_aux"] = SimpleNamespace(lse=True)
    out, lse = varlen_attn(q, k, v, Q_BOUNDS, K_BOUNDS, 6, 8, **options)
    torch.testing.assert_close(out, by_sdpa(q, k, v, USED, *window))
    assert lse.shape == (4, 10)

    pools, table = [x.view(6, 4, 2, 16).flip(0) for x in (k, v)], 5 - torch.arange(6).view(3, 2)
    paged = varlen_attn(q, *pools, Q_BOUNDS, None, 6, 8, block_table=table.int(), **options)
    torch.testing.assert_close(paged, (out, lse))


def test_bad_input_names_its_cause():
    q, k, v = inputs()
    good = {"query": q, "key": k, "value": v, "cu_seq_q": Q_BOUNDS, "cu_seq_k": K_BOUNDS}
    good |= {"max_q": 6, "max_k": 8, "enable_gqa": True}
    paged = {"key": k[None], "value": v[None], "block_table": torch.zeros(3, 1).int()}
    for error, message, change in [
        (ValueError, "enable_gqa=True", {"enable_gqa": False}),
        (ValueError, "window_size must be two ints", {"window_size": (1, 2, 3)}),
        (ValueError, "only with a block_table", {"cu_seq_k": None}),
        (ValueError, "requires seqused_k", paged),
        (ValueError, r"seqused_k .* shape \(3,\)", {"seqused_k": USED[:2]}),
        (TypeError, "key must be a tensor of shape", {"key": k[None]}),
    ]:
        with pytest.raises(error, match=message):
            varlen_attn(**good | change)

"""The rows of docs/porting.md, read from the page and run against the peer."""

import numpy as np
import pytest
from backends import assert_close, normal
from scripts import read_table

import xattn

B, H, L, S, D = 2, 4, 6, 9, 8
NAMES = {
    "L": L,
    "S": S,
    "W": 3,
    "allowed": (np.random.default_rng(0).random((B, H, L, S)) < 0.5) | np.eye(L, S, dtype=bool),
    "additive": normal((1, H, L, S))[0],
    "lengths": np.array([6, 4], np.int32),
    "q_ids": np.tile(np.arange(L) // 3, (B, 1)),
    "k_ids": np.tile(np.arange(S) // 5, (B, 1)),
    "slopes": np.full(H, 0.5),
}


def rows(peer):
    table = [(row[peer], row["xattn"]) for row in read_table("porting.md", peer)]
    return pytest.mark.parametrize(("theirs", "ours"), table, ids=[theirs for theirs, _ in table])


def keywords(text, backend, **names):
    return eval(f"dict({text.strip('`')})", backend.arrays(NAMES) | names)


def inputs(backend, layout, kv_heads=H):
    arrays = normal((B, H, L, D), (B, kv_heads, S, D), (B, kv_heads, S, D))
    return backend.arrays([x.swapaxes(1, 2) if layout == "bshd" else x for x in arrays])


@pytest.mark.only(backend="torch")
@rows("PyTorch")
def test_pytorch_rows(backend, theirs, ours):
    from torch.nn.attention.bias import causal_lower_right

    torch = backend.module
    theirs = keywords(theirs, backend, torch=torch, causal_lower_right=causal_lower_right)
    q, k, v = inputs(backend, "bhsd", 2 if "enable_gqa" in theirs else H)
    if "dropout_p" in theirs:
        q, v = torch.zeros(B, H, 4096, D), torch.eye(S).expand(B, H, S, S)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, **theirs)
    actual = xattn.attention(q, k, v, **keywords(ours, backend))
    if "dropout_p" in theirs:  # the patterns differ: compare the rate, then the kept weight
        assert abs((actual == 0).float().mean() - (expected == 0).float().mean()) < 0.01
        actual, expected = actual.max(), expected.max()
    assert_close(actual, expected, "float32")


@pytest.mark.only(backend="jax-jit")
@rows("JAX")
def test_jax_rows(backend, quick_compiler, theirs, ours):
    jax, qkv = backend.module, inputs(backend, "bshd", kv_heads=2)
    theirs, ours = keywords(theirs, backend), keywords(ours, backend, jnp=jax.numpy)
    expected = backend.call(jax.nn.dot_product_attention, *qkv, **theirs)
    actual = backend.call(xattn.attention, *qkv, layout="bshd", **ours)
    if isinstance(expected, tuple):
        assert_close(actual[1].mT, expected[1], "float32")
        actual, expected = actual[0], expected[0]
    assert_close(actual, expected, "float32")


@pytest.mark.only(backend="numpy")
@rows("FlashAttention")
def test_flash_attention_rows_are_valid_calls(backend, theirs, ours):
    options = keywords(ours, backend) | {"return_lse": True}
    out, lse = xattn.attention(*inputs(backend, "bshd"), layout="bshd", **options)
    assert (out.shape, lse.shape) == ((B, L, H, D), (B, H, L))


@pytest.mark.only(backend=("torch", "jax"))
def test_what_changes(backend):
    """The page's claims about the peers; test_faults.py holds xattn's column."""

    def peer(values, mask):
        zeros = np.zeros((1, 2, 1, 1))
        q, k, v = backend.arrays([zeros[:, :1], zeros, np.reshape(values, zeros.shape)])
        mask = backend.array([mask])
        if backend.framework == "jax":
            return backend.module.nn.dot_product_attention(q, k, v, mask=mask).item()
        qkv = (x.transpose(1, 2) for x in (q, k, v))
        return backend.module.nn.functional.scaled_dot_product_attention(*qkv, mask).item()

    assert peer([1.0, 3.0], [False, False]) == {"torch": 0, "jax": 2}[backend.framework]
    assert np.isnan(peer([1.0, np.nan], [True, False]))
    if backend.framework == "jax":
        with pytest.raises(ValueError, match="bool"):
            peer([0.0, 1.0], [1.0, 0.0])
    else:
        assert peer([0.0, 1.0], [1.0, 0.0]) == pytest.approx(1 / (1 + np.e))

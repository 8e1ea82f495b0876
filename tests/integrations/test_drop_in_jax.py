"""`dot_product_attention` against JAX's own, values and gradients."""

import inspect

import numpy as np
import pytest
from backends import assert_close, need, normal

jax = need("jax")

from xattn.integrations.jax import dot_product_attention as ours  # noqa: E402

theirs = jax.nn.dot_product_attention
QUICK = {"xla_backend_optimization_level": 0}
B, L, S, H, D = 2, 5, 7, 4, 8
MASK = (normal((B, 1, L, S))[0] > 0) | (np.arange(S) == 0)
LENGTHS = {"query_seq_lengths": np.int32([3, 9]), "key_value_seq_lengths": np.int32([9, 2])}


def floats(*shapes):
    return [x.astype(np.float32) for x in normal(*shapes)]


def compare(*arrays, **options):
    def results(function):
        def total(arrays):
            found = function(*arrays, **options)
            return sum(jax.numpy.sin(x).sum() for x in jax.tree.leaves(found)), found

        return jax.tree.leaves(jax.grad(total, has_aux=True)(arrays))

    both = jax.jit(lambda: (results(ours), results(theirs)), compiler_options=QUICK)
    for x, y in zip(*both(), strict=True):
        assert x.dtype == y.dtype
        assert_close(x, y, "float32")


def test_the_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(ours) == parameters(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.7, "implementation": "xla", "return_residual": True},
        {"local_window_size": 1, "mask": MASK | np.eye(L, S, dtype=bool)},
        {"local_window_size": (2, 1), "is_causal": True},
        {"local_window_size": (-1, 2)},
        {"mask": MASK[0, 0], "is_causal": True, "return_residual": True, **LENGTHS},
    ],
    ids=["causal", "radius", "window", "ahead", "lengths"],
)
def test_options_with_grouped_heads(options):
    compare(*floats((B, L, H, D), *[(B, S, 2, D)] * 2), **options)


@pytest.mark.parametrize("shape", [(S,), (H, L, S), (B, 1, 1, S)], ids=str)
def test_a_bias_broadcasts(shape):
    compare(*floats((B, L, H, D), *[(B, S, 1, D)] * 2, shape))


def test_without_a_batch_axis():
    compare(*floats((L, H, D), *[(S, H, D)] * 2), return_residual=True)


@pytest.mark.slow
def test_empty_rows_are_zeros_and_hidden_nan_has_no_effect():
    q, k, v = floats((B, L, H, D), *[(B, S, H, D)] * 2)
    lengths = np.int32([0, 4])
    expected = theirs(q, k, v, key_value_seq_lengths=lengths)
    k[:, 4:] = v[:, 4:] = np.nan
    found = ours(q, k, v, key_value_seq_lengths=lengths)
    assert not found[0].any()
    assert_close(found[1], expected[1], "float32")


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, S, H, D), {}, "one batch size"),
        ((B, S, 3, D), {}, "multiple"),
        ((1, B, S, H, D), {}, "fewer axes"),
        ((B, S, H, D), {"mask": MASK * 1.0}, "boolean"),
        ((B, S, H, D), {"query_seq_lengths": np.int32([1])}, "query_seq_lengths"),
        ((B, S, H, D), {"implementation": "flash"}, "implementation"),
    ],
)
def test_what_jax_refuses_is_refused(shape, options, words):
    qkv = floats((B, L, H, D), shape, shape)
    with pytest.raises(ValueError):
        theirs(*qkv, **options)
    with pytest.raises((TypeError, ValueError), match=words):
        ours(*qkv, **options)

"""`attention_fn` gives what Flax's own attention does, in nnx and in linen."""

from functools import partial

import numpy as np
import pytest
from backends import assert_close, need, need_nnx, normal

jax, jnp = need("jax"), need("jax.numpy")
linen = need("flax.linen")

from xattn.integrations.flax import attention_fn  # noqa: E402

X, MEMORY = (jnp.asarray(x) for x in normal((2, 7, 16), (2, 9, 16)))
PADDING = linen.make_attention_mask(jnp.ones((2, 7)), np.arange(9) < np.array([[9], [4]]))


@pytest.fixture
def nnx():
    return need_nnx()


def nnx_pair(nnx, **settings):
    """Return Flax's layer and xattn's, with the same weights."""
    make = partial(nnx.MultiHeadAttention, 4, 16, **{"decode": False} | settings)
    return make(rngs=nnx.Rngs(0)), make(rngs=nnx.Rngs(0), attention_fn=attention_fn)


def linen_pair(**settings):
    make = partial(linen.MultiHeadDotProductAttention, 4, **settings)
    return make(), make(attention_fn=attention_fn)


def assert_trees_close(actual, expected, dtype="float32"):
    assert jax.tree.leaves(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        assert_close(a, b, dtype)


def out_and_gradients(function, *inputs):
    @jax.jit
    def run(*inputs):
        out, pullback = jax.vjp(function, *inputs)
        return out, pullback(jnp.cos(out))

    return run(*inputs)


@pytest.mark.parametrize(
    ("kv_heads", "call"),
    [(2, {"mask": PADDING}), (1, {"mask": PADDING, "is_causal": True})],
    ids=["grouped-padded", "causal-with-more-keys"],
)
@pytest.mark.slow
def test_nnx_outputs_and_gradients(nnx, kv_heads, call):
    def results(layer):
        graph, weights = nnx.split(layer)
        return out_and_gradients(lambda w, *x: nnx.merge(graph, w)(*x, **call), weights, X, MEMORY)

    expected, actual = map(results, nnx_pair(nnx, num_kv_heads=kv_heads))
    assert_trees_close(actual, expected)


@pytest.mark.slow
def test_linen_outputs_and_gradients_with_a_mask():
    layers, mask = linen_pair(force_fp32_for_softmax=True), linen.make_causal_mask(X[..., 0])
    weights = layers[0].init(jax.random.key(0), X)
    expected, actual = (out_and_gradients(partial(x.apply, mask=mask), weights, X) for x in layers)
    assert_trees_close(actual, expected)


@pytest.mark.slow
def test_nnx_decoding(nnx):
    built_in, ours = nnx_pair(nnx, num_kv_heads=2)
    ours.init_cache(X.shape)
    outs = [ours(X[:, t : t + 1], decode=True) for t in range(7)]
    assert_trees_close(jnp.concat(outs, axis=1), built_in(X, is_causal=True))


def test_linen_decoding_with_a_bound_window():
    windowed, band = partial(attention_fn, window=(2, 0)), np.tri(7) - np.tri(7, k=-3)
    ours = linen.MultiHeadDotProductAttention(4, attention_fn=windowed, decode=True)
    state, outs = ours.init(jax.random.key(0), X), []
    expected = linen_pair()[0].apply(state, X, mask=band)
    assert_trees_close(ours.clone(decode=False).apply(state, X), expected)
    for t in range(7):
        out, changed = ours.apply(state, X[:, t : t + 1], mutable=["cache"])
        state, outs = state | changed, [*outs, out]
    assert_trees_close(jnp.concat(outs, axis=1), expected)


@pytest.mark.filterwarnings("ignore:Using .Module.sow:DeprecationWarning")
@pytest.mark.slow
def test_nnx_sows_the_weights(nnx):
    layers = nnx_pair(nnx)
    for layer in layers:
        layer(X, MEMORY, mask=PADDING, sow_weights=True)
    expected, actual = (nnx.state(layer, nnx.Intermediate) for layer in layers)
    assert_trees_close(actual, expected)


@pytest.mark.slow
def test_linen_sows_the_weights():
    weights = linen_pair()[0].init(jax.random.key(0), X)
    expected, actual = (
        layer.apply(weights, X, sow_weights=True, mutable=["intermediates"])[1]
        for layer in linen_pair()
    )
    assert_trees_close(actual, expected)


@pytest.mark.slow
def test_bias_batch_axes_and_dtype():
    q, bias = (jnp.asarray(x) for x in normal((2, 3, 5, 2, 8), (2, 3, 2, 5, 5), dtype="bfloat16"))
    actual = attention_fn(q, q, q, bias, dtype=jnp.bfloat16)
    assert actual.dtype == jnp.bfloat16
    assert_close(actual, linen.dot_product_attention(q, q, q, bias), "bfloat16")


@pytest.mark.parametrize("shared", [True, False])
def test_dropout_follows_the_key_and_broadcast_dropout(shared):
    # With equal scores and the identity as values, the output is the weights.
    q, v = jnp.zeros((2, 32, 2, 32)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 2, 32))

    @jax.jit
    def weights(rng):
        return attention_fn(q, q, v, dropout_rng=rng, dropout_rate=0.25, broadcast_dropout=shared)

    first = np.asarray(weights(jax.random.key(0)))
    assert_close(first[first > 0].min(), 1 / 32 / 0.75, "float32")
    assert abs((first == 0).mean() - 0.25) < 0.05
    assert np.array_equal(first, weights(jax.random.PRNGKey(0)))
    assert not np.array_equal(first, weights(jax.random.key(1)))
    assert np.array_equal(first[0], first[1]) == shared
    assert np.array_equal(first[:, :, 0], first[:, :, 1]) == shared


def test_nnx_draws_dropout_from_its_rngs(nnx):
    built_in, ours = nnx_pair(nnx, dropout_rate=0.5)
    assert_trees_close(ours(X, deterministic=True), built_in(X, deterministic=True))
    assert not np.allclose(ours(X, deterministic=False), ours(X, deterministic=False))


def test_linen_draws_dropout_from_its_rngs():
    layer = linen_pair(dropout_rate=0.5, deterministic=False)[1]
    weights = layer.init(jax.random.key(0), X)
    a, b, c = (layer.apply(weights, X, rngs={"dropout": jax.random.key(n)}) for n in (1, 1, 2))
    assert np.array_equal(a, b) and not np.allclose(a, c)


def test_what_cannot_be_honoured_raises():
    q = jnp.ones((3, 2, 4))
    with pytest.raises(ValueError, match="needs dropout_rng"):
        attention_fn(q, q, q, dropout_rate=0.1)
    with pytest.raises(ValueError, match="cannot use qk_attn_weights_einsum"):
        linen_pair(qk_attn_weights_einsum_cls=lambda: jnp.einsum)[1].init(jax.random.key(0), X)

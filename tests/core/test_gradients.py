"""Gradients agree with finite differences, and with PyTorch's autodiff of the reference."""

import functools

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import JAX, TORCH, UNJITTED, Backend, assert_close, normal, tiles
from mixes import every_option, for_mixes, keep_pattern

import xattn
from xattn.conformance._reference import reference_attention, reference_weights

SHAPES = (2, 4, 19, 8), (2, 2, 19, 8), (2, 2, 19, 8)
LEARNED = ("bias", "alibi", "sinks")
AUTODIFF = (*TORCH, *JAX)

pytestmark = pytest.mark.usefixtures("quick_compiler")


def pull_back(backend, function, inputs, cotangents):
    """Return the gradients of a dict of inputs, where `function(**inputs)` gives a tuple."""
    if backend.framework == "jax":
        return backend.module.vjp(lambda inputs: function(**inputs), inputs)[1](cotangents)[0]
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    gradients = backend.module.autograd.grad(
        function(**inputs), [*inputs.values()], cotangents, materialize_grads=True
    )
    return dict(zip(inputs, gradients, strict=True))


def expected_gradients(function, inputs, dtype):
    """Return random cotangents for `function`'s results, and the gradients in float64."""
    torch = Backend("torch")
    inputs = torch.arrays(inputs, "float64")
    cotangents = tuple(normal(*(x.shape for x in function(**inputs)), dtype=dtype, seed=5))
    gradients = pull_back(torch, function, inputs, torch.arrays(cotangents, "float64"))
    return cotangents, {name: torch.numpy(x) for name, x in gradients.items()}


def assert_gradients(actual, expected, dtype):
    """A gradient is a sum of many terms, so its tolerance is relative to its largest entry."""
    for name, gradient in expected.items():
        assert_close(actual[name], gradient, dtype, factor=np.abs(gradient).max(initial=1))


def check_autodiff(cell, function, reference, inputs, **options):
    """Compare the framework's gradients of `function` with those of `reference`."""
    cotangents, expected = expected_gradients(
        functools.partial(reference, **options), inputs, cell.dtype
    )

    def gradients(inputs, cotangents, **options):
        def run(**inputs):
            # lse is wider than 16-bit inputs, and a cotangent has its result's dtype.
            results = function(**inputs, **options)
            xp = array_namespace(*results)
            return tuple(xp.astype(x, cotangents[0].dtype) for x in results)

        return pull_back(cell.backend, run, inputs, cotangents)

    actual = cell.call(gradients, inputs, cotangents, **options)
    actual = {name: cell.backend.read(x, cell.dtype) for name, x in actual.items()}
    assert_gradients(actual, expected, cell.dtype)


def check_attention(cell, q, k, v, keep=None, **options):
    inputs = {"q": q, "k": k, "v": v} | {n: options.pop(n) for n in LEARNED if n in options}
    results = 2 if options.get("return_lse") else 1

    def function(q, k, v, **options):
        result = xattn.attention(q, k, v, **options)
        return result if results == 2 else (result,)

    def reference(q, k, v, **options):
        return reference_attention(q, k, v, keep=keep, **options)[:results]

    check_autodiff(cell, function, reference, inputs, **options)


def check_vjp(cell, q, k, v, keep=None, **options):
    def reference(q, k, v):
        return reference_attention(q, k, v, keep=keep, **options)[:1]

    (d_out,), expected = expected_gradients(reference, {"q": q, "k": k, "v": v}, cell.dtype)
    out, *gradients = cell.vjp(q, k, v, d_out, **options)
    cell.assert_close(out, *reference(q, k, v))
    assert_gradients(dict(zip("qkv", gradients, strict=True)), expected, cell.dtype)


@pytest.mark.only(implementation=("tiled", "dense", "auto"), dtype=("float64", "float32"))
@pytest.mark.on_jax(backend="jax-jit", dtype="float32", implementation=("tiled", "llvm", "auto"))
@pytest.mark.slow
def test_attention_vjp_over_mixes_of_options(cell, small_tiles):
    def check(mix):
        check_vjp(cell, *mix.qkv, keep=mix.keep, **mix.options)

    for_mixes(cell, check, examples=10, on_jax=2)


@pytest.mark.only(backend=("numpy", *TORCH, "jax-jit", "jax-gpu"), dtype=("float16", "bfloat16"))
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
@pytest.mark.uses("return_lse")
def test_attention_vjp_in_16_bits(cell, small_tiles):
    check_vjp(cell, *cell.normal(*SHAPES), causal=True)


@pytest.mark.only(backend=AUTODIFF, dtype=("float64", "float32"))
@pytest.mark.on_jax(backend="jax-jit", implementation=("tiled", "dense", "llvm", "auto"))
@pytest.mark.slow
def test_autodiff_over_mixes_of_options(cell, small_tiles):
    def check(mix):
        check_attention(cell, *mix.qkv, keep=mix.keep, **mix.options)

    for_mixes(cell, check, examples=20, on_jax=4 if cell.implementation == "tiled" else 1, lse=True)


@pytest.mark.only(backend=(*TORCH, "jax-jit", "jax-gpu"), implementation="tiled")
@pytest.mark.on_jax(dtype=("float32", "bfloat16"))
def test_autodiff_of_every_option_at_once(cell, small_tiles):
    options = every_option(cell.dtype) | {"dropout": 0.2, "seed": 1, "return_lse": True}
    keep = keep_pattern((2, 4, 19, 19), **options)
    check_attention(cell, *cell.normal(*SHAPES), keep=keep, **options)


@pytest.mark.only(backend=(*TORCH, "jax-jit"), dtype="float64", implementation=("tiled", "auto"))
@pytest.mark.parametrize("shape", [(), (19,), (19, 1), (4, 1, 19), (2, 1, 19, 19)], ids=str)
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
def test_bias_is_summed_over_its_broadcast_axes(cell, small_tiles, shape):
    q, k, v, bias = cell.normal(*SHAPES, shape)
    check_attention(cell, q, k, v, bias=np.asarray(bias), causal=True, return_lse=True)


@pytest.mark.only(backend=("numpy", *AUTODIFF), dtype="float32", implementation="auto")
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "softcap": 5.0},
        {"window": (200, 0)},
        {"segment_ids": np.arange(1157) // 500},
    ],
    ids=["softcap", "window", "documents"],
)
@pytest.mark.on_jax(backend="jax-jit")
@pytest.mark.slow
def test_default_tiles(cell, options):
    check = check_attention if cell.backend.name in AUTODIFF else check_vjp
    check(cell, *cell.normal((1, 2, 1157, 16), *[(1, 1, 1157, 16)] * 2), **options)


@pytest.mark.only(backend=(*TORCH, "jax-jit"), dtype="float64", implementation=("tiled", "dense"))
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
@pytest.mark.slow
def test_against_finite_differences(cell):
    options = every_option("float64", length=6, heads=2) | {"dropout": 0.2, "seed": 1}
    qkv = cell.normal((2, 2, 6, 2), (2, 1, 6, 2), (2, 1, 6, 2))
    inputs = cell.backend.arrays([*qkv, *(options.pop(name) for name in LEARNED)], "float64")
    options = cell.backend.arrays(options) | {"implementation": cell.implementation}

    def function(q, k, v, *learned):
        learned = dict(zip(LEARNED, learned, strict=True))
        return xattn.attention(q, k, v, return_lse=True, **learned, **options)

    with tiles(4, 4):
        if cell.backend.framework == "torch":
            assert cell.backend.module.autograd.gradcheck(
                function, [x.requires_grad_() for x in inputs]
            )
        else:
            from jax.test_util import check_grads

            check_grads(cell.backend.module.jit(function), inputs, order=1, modes=("rev",))


@pytest.mark.only(backend=(*TORCH, "jax-jit"), dtype="float64")
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
@pytest.mark.uses("q_offset", "return_lse")
def test_gradients_flow_through_merge(cell, small_tiles):
    """Row 0 is empty in both halves, and rows up to 10 in the second."""

    def merged(q, k, v, **options):
        halves = [
            xattn.attention(
                q, k[..., keys, :], v[..., keys, :], q_offset=-1 - keys.start, **options
            )
            for keys in (slice(0, 10), slice(10, 19))
        ]
        return xattn.merge(halves)

    def reference(q, k, v, **options):
        return reference_attention(q, k, v, q_offset=-1, **options)

    inputs = dict(zip("qkv", cell.normal(*SHAPES), strict=True))
    check_autodiff(cell, merged, reference, inputs, causal=True, return_lse=True)


@pytest.mark.only(backend=(*TORCH, "jax-jit"), dtype="float64", implementation="auto")
def test_gradients_flow_through_weights_and_their_entropy(cell):
    def function(q, k, implementation, **options):
        weights = xattn.attention_weights(q, k, **options)
        return weights, xattn.row_entropy(weights)

    def reference(q, k, **options):
        weights = reference_weights(q, k, **options)
        return weights, -(weights * weights.where(weights > 0, 1).log()).sum(-1)

    options = every_option("float64")
    inputs = dict(zip("qk", cell.normal(*SHAPES[:2]), strict=True))
    inputs |= {name: options.pop(name) for name in LEARNED}
    check_autodiff(cell, function, reference, inputs, **options)


@pytest.mark.only(backend=(*TORCH, "jax-jit"), dtype="float64", implementation="auto")
def test_gradients_flow_through_self_attention(cell, small_tiles):
    def function(x, wq, wk, wv, wo, **options):
        return (xattn.self_attention(x, wq, wk, wv, wo, heads=2, **options),)

    def reference(x, wq, wk, wv, wo, **options):
        q, k, v = ((x @ w).reshape(2, 13, -1, 3) for w in (wq, wk, wv))
        return (reference_attention(q, k, v, layout="bshd", **options)[0].flatten(-2) @ wo,)

    shapes = {"x": (2, 13, 5), "wq": (5, 6), "wk": (5, 3), "wv": (5, 3), "wo": (6, 5)}
    inputs = dict(zip(shapes, cell.normal(*shapes.values()), strict=True))
    check_autodiff(cell, function, reference, inputs, causal=True)


@pytest.mark.only(
    backend=(*TORCH, "jax-jit"), dtype="float32", implementation=("tiled", "dense", "auto")
)
@pytest.mark.on_jax(implementation=("tiled", "dense", "llvm", "auto"))
def test_autodiff_keeps_the_promises_on_empty_rows_and_hidden_nan(cell, small_tiles):
    cell.need_the_nan_guard()
    q, k, v, d_out, bias, alibi = cell.normal(*SHAPES, SHAPES[0], (19, 19), (4,))

    def gradients(inputs, d_out, **options):
        def function(q, k, v, **learned):
            return (xattn.attention(q, k, v, **learned, **options),)

        return pull_back(cell.backend, function, inputs, (d_out,))

    def with_unseen(value, **learned):
        k[..., 14:, :] = v[..., 14:, :] = value
        options = {"causal": True, "q_offset": -2, "kv_lengths": 14}
        results = cell.call(gradients, {"q": q, "k": k, "v": v, **learned}, d_out, **options)
        return {name: cell.backend.numpy(x) for name, x in results.items()}

    for learned in ({}, {"bias": bias, "alibi": np.abs(alibi), "sinks": alibi}):
        clean, spoiled = with_unseen(0, **learned), with_unseen(np.nan, **learned)
        assert_gradients(spoiled, clean, cell.dtype)
        assert not spoiled["q"][..., :2, :].any()
        assert not spoiled["k"][..., 14:, :].any()
        assert not spoiled["v"][..., 14:, :].any()


@pytest.mark.only(backend=UNJITTED)
def test_a_pullback_can_be_used_again_and_checks_its_argument(backend):
    q, k, v, d_out, wrong = backend.arrays(normal(*SHAPES, SHAPES[0], SHAPES[1]))
    _, pullback = xattn.attention_vjp(q, k, v, causal=True)
    for first, second in zip(pullback(d_out), pullback(2 * d_out), strict=True):
        assert_close(backend.numpy(second), 2 * backend.numpy(first), "float32")
    with pytest.raises(ValueError, match="d_out"):
        pullback(wrong)


@pytest.mark.only(backend=UNJITTED)
def test_attention_vjp_pulls_back_from_lse_too(backend, small_tiles):
    inputs = dict(zip("qkv", normal(*SHAPES), strict=True))
    cotangents, expected = expected_gradients(
        lambda q, k, v: reference_attention(q, k, v, causal=True), inputs, "float32"
    )
    _, pullback = xattn.attention_vjp(
        *backend.arrays([*inputs.values()]), causal=True, return_lse=True
    )
    actual = map(backend.numpy, pullback(backend.arrays(cotangents)))
    assert_gradients(dict(zip("qkv", actual, strict=True)), expected, "float32")


@pytest.mark.only(backend=("numpy", "torch", "jax-jit"), dtype="float32")
@pytest.mark.uses("bias", "return_lse")
def test_a_huge_bias_on_a_whole_row_does_not_inflate_its_gradient(cell, small_tiles):
    """An additive mask that hides a whole row leaves it uniform, and rounds log(S) out of lse."""
    q, k, v = cell.normal(*SHAPES)
    bias = np.zeros((19, 19))
    bias[3] = np.finfo(np.float32).min
    d_out = np.zeros_like(q)
    d_out[..., 3, :] = 1
    *_, dv = cell.vjp(q, k, v, d_out, bias=bias)
    cell.assert_close(dv, np.full_like(v, 2 / 19))  # two query heads share each value

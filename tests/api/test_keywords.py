"""Shared options are real keywords of each function, and `precision` is one of them."""

import inspect

import numpy as np
import pytest
from backends import need

import xattn
from xattn._api.keywords import DEFAULTS, Options

X = np.random.default_rng(0).standard_normal((4, 4, 4)).astype(np.float32)
CALLS = {
    "attention": lambda **options: xattn.attention(X, X, X, **options),
    "attention_weights": lambda **options: xattn.attention_weights(X, X, **options),
    "attention_vjp": lambda **options: xattn.attention_vjp(X, X, X, **options)[0],
    "explain": lambda **options: len(xattn.explain(X, X, X, **options).kernel),
    "varlen_attention": lambda **options: xattn.varlen_attention(
        X, X, X, [0, 4], [0, 4], **options
    ),
    "self_attention": lambda **options: xattn.self_attention(X[0], *X[1:], causal=True, **options),
    "KVCache.attend": lambda **options: (
        xattn.KVCache.empty(X, X, capacity=4).append(X, X).attend(X, **options)
    ),
}


def test_every_option_has_a_default():
    assert DEFAULTS.keys() == {*Options.__annotations__, "return_lse"}


def test_whatever_takes_implementation_takes_precision():
    functions = [getattr(xattn, name) for name in xattn.__all__] + [xattn.KVCache.attend]
    keywords = [inspect.signature(x).parameters for x in functions if inspect.isfunction(x)]
    keywords = [x for x in keywords if "implementation" in x]
    assert len(keywords) > len(CALLS)
    assert all(x["precision"].default == "highest" and "options" not in x for x in keywords)


@pytest.mark.parametrize("name", CALLS)
def test_precision(name):
    np.testing.assert_allclose(CALLS[name](precision="high"), CALLS[name](), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match='precision must be one of "highest", "high"; got'):
        CALLS[name](precision="medium")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("keyword", ["is_causal", "scale_array"])
def test_an_unknown_keyword_is_refused_as_python_would(name, keyword):
    message = rf"{name}\(\) got an unexpected keyword argument '{keyword}'"
    with pytest.raises(TypeError, match=message):
        CALLS[name](**{keyword: True})


def test_a_keyword_of_another_function_is_refused():
    for name, keyword in ("varlen_attention", "layout"), ("KVCache.attend", "q_offset"):
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
            CALLS[name](**{keyword: DEFAULTS[keyword]})


def test_jax_takes_an_option_as_static():
    jax = need("jax")
    attend = jax.jit(xattn.attention, static_argnames=("causal", "implementation"))
    out = attend(X, X, X, causal=True, implementation="dense")
    np.testing.assert_allclose(out, xattn.attention(X, X, X, causal=True), atol=1e-5)

"""`check_causal`, on small sequence functions and on real models."""

import numpy as np
import pytest
from backends import need

from xattn.conformance import check_causal

X = np.random.default_rng(0).standard_normal((2, 40, 3))
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 40))
TABLE = np.random.default_rng(1).standard_normal((50, 4))


def running_sum(x):
    return np.cumsum(x, axis=1)


def peeking(position, source):
    def model(x):
        out = running_sum(x)
        out[1, position, 0] += 1e-9 * x[1, source, 0]
        return out

    return model


def test_a_causal_function_passes_and_its_input_is_kept():
    x = X.copy()
    report = check_causal(lambda x: np.cumsum(x, axis=1, out=x), x, axis=1)
    assert report.passed and report.first_leak is None
    assert np.array_equal(x, X)
    assert check_causal(lambda x: running_sum(np.log(x)), np.abs(X)).passed


@pytest.mark.parametrize(("position", "source"), [(0, 1), (17, 18), (5, 39), (38, 39)])
def test_the_first_leaking_position_is_named(position, source):
    model = peeking(position, source)
    for report in (check_causal(model, X), check_causal(lambda t: model(TABLE[t]), TOKENS)):
        assert not report.passed and report.first_leak == position
        assert f"position {position} sees position {source}:" in str(report)
    example = check_causal(model, X).failures[0].example
    assert (model(**example.inputs) != model(**example.changed))[1, position, 0]


def test_a_long_input_is_cut_at_tile_edges():
    x = np.random.default_rng(0).standard_normal((2, 3000, 1))
    assert check_causal(peeking(1023, 1024), x).first_leak == 1023


def test_the_output_may_have_its_own_axis_and_wrapping():
    assert check_causal(lambda x: (running_sum(x).T, None), X[..., 0], axis=1, out_axis=0).passed
    assert check_causal(lambda x: {"logits": running_sum(x)}, X).passed


def test_a_tolerance_can_be_given():
    assert check_causal(peeking(3, 4), X, atol=1e-6).passed


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: x * np.random.default_rng().random(), "not-repeatable"),
        (lambda x: x * np.nan, "not-finite"),
        (np.zeros_like, "ignores-input"),
    ],
)
def test_a_test_that_could_show_nothing_does_not_pass(model, cause):
    assert check_causal(model, X).failures[0].cause == cause


def test_jax_arrays():
    jnp = need("jax").numpy
    x = jnp.asarray(X[:, :6], jnp.bfloat16)
    assert check_causal(lambda x: jnp.cumsum(x, axis=1), x).passed
    assert check_causal(lambda x: x - x.mean(axis=1, keepdims=True), x).first_leak == 0


@pytest.mark.parametrize(
    ("model", "x", "arguments", "error", "message"),
    [
        (running_sum, [1, 2], {}, TypeError, "got list"),
        (running_sum, X > 0, {}, TypeError, "floats or integer tokens"),
        (running_sum, X, {"axis": 3}, ValueError, "axis must be below"),
        (running_sum, X[:, :1], {}, ValueError, "at least 2 positions"),
        (running_sum, 0 * TOKENS, {}, ValueError, "pass vocab_size"),
        (running_sum, TOKENS, {"vocab_size": 10}, ValueError, "at least 50"),
        (lambda x: x.sum(axis=1), X, {}, ValueError, "out_axis"),
        (lambda x: {"y": x}, X, {}, TypeError, "returned dict"),
    ],
)
def test_bad_input_is_an_error(model, x, arguments, error, message):
    with pytest.raises(error, match=message):
        check_causal(model, x, **arguments)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "first_leak"),
    [("openai-community/gpt2", None), ("distilbert/distilbert-base-uncased", 0)],
)
def test_gpt2_is_causal_and_distilbert_is_not(name, first_leak):
    torch, transformers = need("torch"), need("transformers")
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokens = torch.tensor([[1996, 4937, 2938, 2006, 1996, 13523, 1012, 2009]])
    report = check_causal(model, tokens, axis=1)
    assert report.passed is (first_leak is None) and report.first_leak == first_leak

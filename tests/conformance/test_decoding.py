"""`check_decoding`, on a small model with a KV cache and the usual faults of a generation loop."""

import numpy as np
import pytest
from backends import need

import xattn
from xattn.conformance import check_decoding

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 40, 8), dtype=np.float32)
POSITIONS = RNG.standard_normal((64, 8), dtype=np.float32)


def attend(q, keys, **options):
    q, keys = q[:, None], keys[:, None]
    return xattn.attention(q, keys, keys, causal=True, implementation="dense", **options)[:, 0]


def full(x):
    x = x + POSITIONS[: x.shape[1]]
    return attend(x, x)


def stepper(position=lambda start: start, keep=lambda keys: keys, **options):
    def step(x, state):
        start, keys = state or (0, x[:, :0])
        x = x + POSITIONS[position(start) :][: x.shape[1]]
        keys = np.concatenate([keep(keys), x], axis=1)
        chosen = options if x.shape[1] > 1 else {}
        return attend(x, keys, **chosen), (start + x.shape[1], keys)

    return step


def test_right_decoding_passes_on_every_kind_of_split_and_keeps_x():
    x, pieces = X.copy(), set()

    def step(x_new, state):
        pieces.add((state is None, min(x_new.shape[1], 2)))
        y, state = stepper()(x_new, state)
        x_new[...] = 0
        return y, state

    report = check_decoding(full, step, x)
    assert report.passed and report.first_mismatch is None and np.array_equal(x, X)
    assert pieces == {(True, 1), (True, 2), (False, 1), (False, 2)}
    assert str(report).splitlines()[-1] == "PASS; not checked: more than 40 positions"


@pytest.mark.parametrize(
    ("step", "position", "cause"),
    [
        (stepper(position=lambda start: start + (start >= 23)), 23, "single-step"),
        (stepper(position=lambda start: 0), 1, "single-step"),
        (stepper(position=lambda start: start + (start == 39)), 39, "single-step"),
        (stepper(keep=lambda keys: keys[:, -32:]), 33, "single-step"),
        (stepper(q_offset=0), 1, "chunk"),
        (stepper(scale=1.0), 1, "prefill"),
    ],
    ids=["skips", "restarts", "last", "evicts", "top-left chunks", "prefill"],
)
def test_the_first_wrong_position_is_named(step, position, cause):
    report = check_decoding(full, step, X)
    assert not report.passed and report.first_mismatch == position
    assert report.failures[0].cause == cause and f"position {position} is wrong" in str(report)
    assert report.to_dict()["first_mismatch"] == position


def test_a_step_that_raises_fails_with_its_split():
    def step(x, state):
        assert state is None or x.shape[1] == 1, "one at a time"
        return stepper()(x, state)

    (failure,) = check_decoding(full, step, X).failures
    assert failure.cause == "raises" and "in a chunk" in failure.message
    assert failure.example.description == "x in pieces of 1, 39"


def summing(x, total):
    y = x.cumsum(1) + (0 if total is None else total)
    return y, y[:, -1:]


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax.numpy"])
def test_tokens_in_every_framework(backend):
    tokens = need(backend).asarray(np.arange(1, 5)[None])
    assert check_decoding(lambda x: x.cumsum(1), summing, tokens).passed
    assert (
        check_decoding(lambda x: x.cumsum(1), lambda x, _: summing(x, None), tokens).first_mismatch
        == 1
    )


def test_the_tolerance_follows_the_dtype_and_can_be_given():
    def rough(x, state):
        return x * np.asarray(1.004, x.dtype), None

    assert not check_decoding(lambda x: x, rough, X).passed
    assert check_decoding(lambda x: x, rough, X.astype(np.float16)).passed
    assert check_decoding(lambda x: x, rough, X, tolerance=0.01).passed


@pytest.mark.parametrize(
    ("model", "cause"),
    [(lambda x: x * RNG.random(), "not-repeatable"), (lambda x: x * np.nan, "not-finite")],
)
def test_a_test_that_could_show_nothing_does_not_pass(model, cause):
    assert check_decoding(model, lambda x, _: (model(x), None), X).failures[0].cause == cause


@pytest.mark.parametrize(
    ("step", "x", "arguments", "error", "message"),
    [
        (None, X, {}, TypeError, "step must be a function"),
        (summing, [1, 2], {}, TypeError, "got list"),
        (summing, X[:, :1], {}, ValueError, "at least 2 positions"),
        (summing, X, {"axis": 3}, ValueError, "axis must be below"),
        (summing, X, {"tolerance": -1}, ValueError, "at least 0"),
        (lambda x, state: x, X, {}, TypeError, r"\(y_new, state\)"),
        (lambda x, state: (x[:, -1:], state), X, {}, ValueError, "every position"),
        (lambda x, state: (x[..., :1], state), X, {}, ValueError, "only along axis 1"),
    ],
)
def test_bad_input_is_an_error(step, x, arguments, error, message):
    with pytest.raises(error, match=message):
        check_decoding(full, step, x, **arguments)

"""The report: conventions, warnings, unsupported forms, fixed sizes and bad arguments."""

import functools
import itertools
import json
import sys

import numpy as np
import pytest
from backends import need
from conformance.functions import LISTED, correct, cycled, formula, guarded, softmax, widened

import xattn
from xattn.conformance import UnavailableError, assert_conforms, check

quick = functools.partial(check, backend="numpy", dtypes="float32", max_length=20)


def square_only(q, k, v):
    """As a tutorial writes it."""
    length = q.shape[-2]
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return softmax(np.where(np.tril(np.ones((length, length))), scores, -np.inf)) @ v


def checks(results):
    return {result.check for result in results}


@pytest.mark.slow
def test_conventions_are_reported():
    assert quick(functools.partial(xattn.attention, causal=True), strict=True).conventions == {
        "a query with no keys": "gives zeros",
        "batch invariance": "holds at 20 keys",
        "causal alignment": "bottom-right",
        "causal alignment of a lone query": "bottom-right",
        "head grouping": "grouped",
        "hidden NaN": "is blocked",
        "scale": "1/sqrt(D)",
        "softcap": "none",
        "visible NaN": "gives NaN",
        "window": "none up to length 20",
    }
    other = formula(
        lambda i, j: (j <= i) & (j >= i - 5),
        scores=lambda s: 30 * np.tanh(s / 30),
        share=cycled,
        top_left=True,
    )
    report = quick(other, window=(5, 0), softcap=30, grouping="cycled")
    assert report.passed
    expected = {"causal alignment": "top-left", "head grouping": "cycled", "softcap": "30"}
    assert report.conventions.items() >= (expected | {"window": "(5, 0)"}).items()


@pytest.mark.slow
def test_hidden_nan_is_a_warning_unless_strict():
    report = quick(correct)
    assert report.passed and [w.cause for w in report.warnings] == ["hidden-nan"]
    assert report.conventions["hidden NaN"] == "gets through from v"
    assert np.isnan(correct(**report.warnings[0].example.inputs)[:, :, 0]).all()
    assert [f.cause for f in quick(correct, strict=True).failures] == ["hidden-nan"]
    assert quick(guarded, strict=True, allow="top-left-query", heads=1, head_dim=8).passed


@pytest.mark.parametrize(
    ("fn", "dtype", "cause"),
    [
        (correct, "float16", "16-bit-scores"),
        (formula(weights=lambda w: w.astype(np.float32)), "float64", "float64-precision"),
        (square_only, "float32", "output-dtype"),
    ],
)
@pytest.mark.slow
def test_less_precision_than_the_best_is_a_warning(fn, dtype, cause):
    report = quick(fn, dtypes=dtype, heads=1, allow="overflow")
    assert report.passed and cause in [warning.cause for warning in report.warnings]
    assert cause not in [w.cause for w in quick(widened(correct), dtypes=dtype, heads=1).warnings]


@pytest.mark.slow
def test_rounding_that_varies_between_calls_is_a_warning_and_leaks_are_still_found():
    jitter = itertools.cycle([np.float32(1), np.float32(1 + 2**-22)])
    report = quick(lambda q, k, v: correct(q, k, v) * next(jitter))
    assert report.passed and "not-deterministic" in [w.cause for w in report.warnings]
    leaky = quick(lambda q, k, v: correct(q * (1 + 1e-3 * q.std()), k, v) * next(jitter))
    assert not leaky.passed


@pytest.mark.slow
def test_a_form_on_which_the_function_raises_is_unsupported():
    def no_float16(q, k, v):
        assert q.dtype != np.float16, "no halves"
        return square_only(q, k, v)

    report = quick(no_float16, dtypes=[np.float16, np.dtype("float32")])
    assert report.passed
    assert checks(report.unsupported) == {"call", "grouped heads", "L < S"}
    assert report.unsupported[0].dtype == "float16" and "no halves" in str(report)


def test_a_function_that_supports_nothing_never_passes():
    report = quick(lambda q, k, v: 1 / 0, dtypes=None)
    assert not report.passed and not report
    assert "ZeroDivisionError" in report.failures[0].message


def test_fixed_sizes_can_be_declared():
    def fixed(q, k, v):
        assert (q.shape[1], k.shape[1], q.shape[3]) == (4, 2, 8)
        assert q.shape[2] % 16 == 0 and k.shape[2] <= 48
        return correct(q, k, v)

    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 8, "max_length": 50, "length_multiple": 16}
    assert not quick(fixed).passed
    report = quick(fixed, **sizes)
    assert report.passed and not report.unsupported
    too_long = quick(fixed, **sizes | {"max_length": 64}).failures[0]
    assert too_long.cause == "raises" and "max_length" in too_long.message
    assert quick(LISTED["scaled twice"][0], **sizes).failures[0].cause == "scaled-twice"


@pytest.mark.parametrize(
    ("layout", "there", "back"),
    [
        ("bshd", lambda x: x.swapaxes(1, 2), lambda x: x.swapaxes(1, 2)),
        ("bsd", lambda x: x[:, None], lambda x: x[:, 0]),
        ("sd", lambda x: x[None, None], lambda x: x[0, 0]),
    ],
)
@pytest.mark.slow
def test_other_layouts(layout, there, back):
    def laid_out(fn):
        return lambda *qkv: back(fn(*map(there, qkv)))

    report = quick(laid_out(correct), layout=layout)
    assert report.passed and not report.unsupported
    bug = laid_out(LISTED["one ahead"][0])
    (failure,) = quick(bug, layout=layout).failures
    assert failure.cause == "mask-one-ahead"
    assert bug(*failure.example.inputs.values()).ndim == len(layout)


@pytest.mark.slow
def test_a_function_without_a_backward_pass():
    torch = need("torch")
    small = {"backend": "torch", "heads": 1, "head_dim": 8}

    def through_numpy(*qkv):
        return torch.from_numpy(correct(*(x.numpy() for x in qkv)))

    report = quick(through_numpy, **small)
    assert report.passed and checks(report.unsupported) == {"gradients"}
    report = quick(torch.no_grad()(correct), gradients=False, **small)
    assert report.passed and "gradients" not in checks(report.results)


@pytest.mark.slow
def test_a_seed_repeats_and_the_report_is_json():
    first, again, other = (quick(correct, seed=seed, heads=1).to_dict() for seed in (3, 3, 4))
    assert first == again and first["entropy"] != other["entropy"]
    assert json.loads(json.dumps(first, allow_nan=False))["passed"] is True
    nan = quick(lambda q, k, v: correct(q, k, v) / np.float32(v.max() < 1000))
    assert json.loads(json.dumps(nan.to_dict(), allow_nan=False))["passed"] is False


def test_assert_conforms_raises_with_the_report():
    with pytest.raises(AssertionError, match=r"(?s)FAIL.*query 0 sees key 1.*recovered.*seed 0"):
        assert_conforms(LISTED["one ahead"][0], backend="numpy")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tensorflow"}, "'numpy', 'torch' or 'jax'"),
        ({"device": "tpu"}, "'cpu', 'cuda' or 'cuda:N'"),
        ({"dtypes": "int8"}, "dtype must be one of"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"layout": "sbhd"}, "layout must be one of"),
        ({"window": 128}, r"\(127, 0\)"),
        ({"window": (-1, 0)}, "at least 0"),
        ({"scale": False}, "scale=1.0"),
        ({"softcap": float("nan")}, "positive, finite"),
        ({"heads": 4, "kv_heads": 3}, "multiple"),
        ({"layout": "sd", "heads": 2}, "one head"),
        ({"head_dim": 1}, "at least 2"),
        ({"length_multiple": 64}, "max_length must be at least"),
        ({"seed": -1}, "seed"),
    ],
)
def test_a_bad_argument_is_an_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        quick(correct, **arguments)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda q, k, v: (q, None), r"returned tuple.*fn\(q, k, v\)\[0\]"),
        (lambda q, k, v: None, "returned NoneType"),
        (lambda q, k, v: q.swapaxes(1, 2), r"shape \(2, 12, 3, 64\).*expected \(2, 3, 12, 64\)"),
    ],
)
def test_a_wrong_output_is_an_error(fn, message):
    with pytest.raises(ValueError, match=message):
        quick(fn)


def test_what_is_missing_is_an_error_and_never_a_run_on_the_cpu(monkeypatch):
    with pytest.raises(UnavailableError, match="CPU only"):
        quick(correct, device="cuda")
    for backend in ("torch", "jax"):
        need(backend)
        with pytest.raises(UnavailableError, match="cuda:99 is missing"):
            quick(correct, backend=backend, device="cuda:99")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(UnavailableError, match=r"pip install 'xattn\[jax\]'"):
        quick(correct, backend="jax")

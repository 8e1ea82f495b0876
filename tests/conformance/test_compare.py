"""`compare`, on a small network in each pair of frameworks, and the GPT-2 example."""

import dataclasses
import json

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import need
from scripts import ROOT, load_example

from xattn.conformance import compare

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 16), dtype=np.float32)
WEIGHTS = {"layers": list(RNG.standard_normal((3, 16, 16), dtype=np.float32) / 4)}
NUMPY = ("numpy", "numpy")


def network(weights, x, faulty_layer=None):
    xp, hidden = array_namespace(x), []
    for index, w in enumerate(weights["layers"]):
        x = xp.tanh(x @ w) * (1.001 if index == faulty_layer else 1)
        hidden.append(x)
    return {"hidden": tuple(hidden), "best": xp.argmax(x, axis=1), "cache": None}


@pytest.mark.parametrize("backends", [("numpy", "torch"), ("torch", "jax"), ("jax", "numpy")])
def test_a_port_passes_and_a_fault_is_located(backends):
    for backend in backends:
        need(backend)
    report = compare(network, network, WEIGHTS, X, backends=backends)
    assert report.passed and report.leaf is report.index is None
    report = compare(network, lambda w, x: network(w, x, 1), WEIGHTS, X, backends=backends)
    assert not report.passed and report.leaf == "result['hidden'][1]"
    assert json.loads(json.dumps(report.to_dict()))["leaf"] == report.leaf


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "bool"])
def test_each_function_gets_its_own_framework_and_the_inputs_dtype(backend, dtype):
    module, got = need(backend), []
    x = X.astype(dtype)
    assert compare(
        lambda x, n: x, lambda *a: got.extend(a) or a[0], x, 7, backends=("numpy", backend)
    )
    kind = getattr(module, {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}[backend])
    assert isinstance(got[0], kind) and str(got[0].dtype).endswith(dtype) and got[1] == 7


def changed(value):
    def fn(x):
        x[1, 5] = value(x[1, 5])
        return x

    return fn


@pytest.mark.parametrize("value", [lambda x: x + 0.01, lambda x: np.nan, lambda x: -np.inf])
def test_the_first_index_that_differs_is_named_and_the_input_is_kept(value):
    x = X.copy()
    report = compare(lambda x: x, changed(value), x, backends=NUMPY)
    assert (report.leaf, report.index) == ("result", (1, 5)) and np.array_equal(x, X)
    assert compare(changed(value), changed(value), x, backends=NUMPY).passed


def test_what_counts_as_rounding_follows_the_dtype():
    def passes(x, factor, **tolerance):
        return compare(lambda x: x, lambda x: x * factor, x, backends=NUMPY, **tolerance).passed

    assert passes(X, 1 + 1e-6) and not passes(X.astype(np.float64), 1 + 1e-6)
    assert passes(X.astype(np.float16), 1.004) and not passes(X, 1.004)
    assert passes(X, 1.004, tolerance=0.01)
    assert not compare(lambda x: x, lambda x: x + 1, np.array([10**7]), backends=NUMPY).passed


def test_a_masking_fill_does_not_hide_its_neighbours():
    x = np.where(np.arange(16) > 7, np.finfo(np.float32).min, X)
    assert compare(lambda x: x, changed(lambda x: x + 0.01), x, backends=NUMPY).index == (1, 5)


@dataclasses.dataclass
class Output:
    y: np.ndarray
    loss: float


def test_nests_are_matched_by_key_and_must_have_one_structure():
    def run(b):
        return compare(lambda x: Output(x, 2.0), b, X, backends=NUMPY)

    assert run(lambda x: {"loss": 2.0, "y": x}).passed
    assert run(lambda x: {"loss": 2.5, "y": x}).index == ()
    for b, leaf in ((lambda x: {"y": x}, "loss"), (lambda x: Output(x[:1], 2.0), "y")):
        assert (run(b).failures[0].cause, run(b).leaf) == ("structure", f"result['{leaf}']")


def test_results_of_nan_alone_do_not_pass():
    assert not compare(lambda x: x * np.nan, lambda x: x * np.nan, X, backends=NUMPY).passed


@pytest.mark.parametrize(
    ("fn", "backends", "error", "message"),
    [
        (3, NUMPY, TypeError, "a must be a function"),
        (abs, "torch", ValueError, "must be a pair"),
        (abs, ("numpy", "keras"), ValueError, "'numpy', 'torch' or 'jax'"),
        (lambda x: [], NUMPY, ValueError, "nothing to compare"),
        (lambda x: [x, "text"], NUMPY, TypeError, r"result\[1\] of <lambda> is str"),
    ],
)
def test_bad_input_is_an_error(fn, backends, error, message):
    with pytest.raises(error, match=message):
        compare(fn, fn, X, backends=backends)


@pytest.mark.slow
@pytest.mark.network
def test_the_gpt2_example_passes_right_code_and_locates_each_bug(monkeypatch):
    for package in ("torch", "transformers", "safetensors", "tokenizers"):
        need(package)
    monkeypatch.syspath_prepend(ROOT / "examples")
    reports = [report for _, report in load_example("check_gpt2").reports()]
    assert [report.passed for report in reports] == [True, False] * 3
    assert (reports[1].first_mismatch, reports[3].first_mismatch) == (9, 8)
    assert reports[5].leaf == "result['attention'][7]"

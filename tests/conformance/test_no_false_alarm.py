"""Correct code passes: in every dtype, however it is written, on any seed."""

import functools

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import need
from conformance.functions import CORRECT, formula
from conformance.libraries import LIBRARIES

import xattn
from xattn._backends.loading import load
from xattn.conformance import assert_conforms
from xattn.conformance._probes.gradients import gradients
from xattn.conformance._probes.precision import precision
from xattn.conformance._runner.session import Session
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.steps import Step, probes_for
from xattn.conformance._runner.tags import GRADIENTS, Form
from xattn.conformance._runner.target import Target

# Small fixed sizes keep these quick, and a function of its own below meets every size.
SMALL = {"heads": 2, "head_dim": 24, "max_length": 40}
# The others hold an unscaled q . k, or an undivided sum of values, in float16.
FLOAT16_SAFE = ("widened", "split scale", "online, widened")


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_common_ways_to_write_attention_pass(name, dtype):
    need("torch")
    overflows = dtype == "float16" and name not in FLOAT16_SAFE
    declared = SMALL | {"allow": ["overflow"] * overflows, "seed": len(name)}
    report = assert_conforms(CORRECT[name], backend="torch", dtypes=dtype, **declared)
    assert ("overflow" in [warning.cause for warning in report.warnings]) == overflows
    assert any(r.check == "gradients" and r.status == "pass" for r in report.results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name", "dtype", "length"),
    [("numpy", "formula", "float32", None), ("torch", "online", "bfloat16", 1091)],
)
def test_long_inputs_raise_no_alarm(backend, name, dtype, length):
    need(backend)
    report = assert_conforms(CORRECT[name], backend=backend, dtypes=dtype, max_length=length)
    assert report.conventions["window"] == f"none up to length {length or 4133}"


def capped(cap):
    return formula(scores=lambda s: cap * array_namespace(s).tanh(s / cap))


@pytest.mark.parametrize(
    ("fn", "declared"),
    [
        (formula(lambda i, j: i + j == j + i), {"causal": False}),
        (formula(lambda i, j: (j <= i) & (j >= i - 20)), {"window": (20, 0)}),
        (formula(lambda i, j: (j <= i + 3) & (j >= i - 2)), {"window": (2, 3), "causal": False}),
        (formula(lambda i, j: j >= i), {"window": (0, None), "causal": False}),
        (formula(lambda i, j: j == i), {"window": (0, 0)}),
        (formula(scale=lambda q: 1), {"scale": 1}),
        (formula(scale=lambda q: 0.03), {"scale": 0.03}),
        (capped(1), {"softcap": 1}),
        (capped(50), {"softcap": 50}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.slow
def test_what_is_declared_is_no_fault(fn, declared):
    need("torch")
    assert_conforms(fn, backend="torch", dtypes=["float32", "bfloat16"], **SMALL, **declared)


@pytest.mark.parametrize(
    "declared",
    [
        {"causal": True, "window": (5, 0)},
        {"causal": False, "window": (2, 3)},
        {"causal": False, "layout": "bshd", "softcap": 5.0},
    ],
    ids=str,
)
@pytest.mark.slow
def test_xattn_passes_strictly_with_every_feature(declared):
    need("torch")
    fn = functools.partial(xattn.attention, implementation="dense", **declared)
    report = assert_conforms(
        fn, backend="torch", dtypes="float32", features=FEATURES, strict=True, **declared, **SMALL
    )
    assert not report.unsupported


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*LIBRARIES, "a kernel"])
def test_libraries_pass_with_their_features_on_many_seeds(name, dtype):
    """A few forms, so that JAX compiles little. benchmarks/planted_bugs.py runs them all."""
    package, build = LIBRARIES.get(name) or ("torch", _kernel)
    need(package)
    fn, declared = build()
    framework, spec = load(declared.pop("backend")), Spec(**declared)
    pullbacks = {}  # Shared, so that JAX compiles them once for all seeds.
    for seed in range(1, 7):
        session = Session(Target(fn, framework, dtype, spec, pullbacks=pullbacks), seed)
        forms, steps = session.forms, []
        for form in (Form(), Form({"L < S", "grouped heads"}), Form(spec.features)):
            shape = forms.shape(form)
            steps += [Step(probe, shape, form) for probe in probes_for(shape, dtype)]
            steps += [Step(gradients, shape, form | {GRADIENTS})]
        with framework.context(dtype), np.errstate(all="ignore"):
            session.run(steps)
        results = session.results()
        assert not [r.message for r in results if r.status in ("fail", "unsupported")]
        assert {"gradients", "visibility", "accuracy"} <= {r.check for r in results}


@pytest.mark.parametrize(
    ("head_dim", "declared", "right"),
    [(20, 50, True), (128, 50, True), (128, 40, False), (256, 60, False)],
)
def test_a_softcap_that_is_rounded_to_16_bits_is_told_from_a_wrong_one(head_dim, declared, right):
    need("transformers")
    fn, _ = LIBRARIES["Gemma 2"][1]()
    spec = Spec(softcap=declared, head_dim=head_dim)
    session = Session(Target(fn, load("torch"), "bfloat16", spec))
    with np.errstate(all="ignore"):
        session.run([Step(precision, session.forms.shape(Form()))])
    results = session.results()
    assert [r.cause for r in results if r.status == "fail"] == ([] if right else ["softcap"])
    assert (session.conventions["softcap"] == str(declared)) == right


def _kernel():
    from conformance.planted.kernel import RIGHT

    return RIGHT, {"backend": "torch", "features": FEATURES}

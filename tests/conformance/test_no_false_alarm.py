"""Correct code passes: in every dtype, however it is written, on any seed."""

import functools

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import need
from conformance.functions import CORRECT, correct, formula

import xattn
from xattn._frameworks.loading import load
from xattn.conformance import assert_conforms
from xattn.conformance._runner.plan import Step, base_shape, brief_long_shape, plan
from xattn.conformance._runner.run import run_steps
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.subject import Subject
from xattn.conformance._runner.suite import peer

# Small fixed sizes keep these quick, and a function of its own below meets every size.
SMALL = {"heads": 2, "head_dim": 24, "max_length": 70}


@pytest.mark.parametrize("name", CORRECT)
def test_common_ways_to_write_attention_pass_in_every_dtype(name):
    need("torch")
    report = assert_conforms(CORRECT[name], backend="torch", seed=len(name), **SMALL)
    checked = {r.dtype for r in report.results if r.check == "gradients" and r.status == "pass"}
    assert len(checked) == 4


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
def test_what_is_declared_is_no_fault(fn, declared):
    need("torch")
    assert_conforms(fn, backend="torch", dtypes=["float32", "bfloat16"], **SMALL, **declared)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "who", ["torch peer", "jax peer", "torch", "jax", "numpy", "torch formula"]
)
def test_xattn_and_its_peers_pass_on_many_seeds(who, dtype):
    backend, _, kind = who.partition(" ")
    need(backend)
    framework, spec = load(backend), Spec()
    fn = correct if kind == "formula" else functools.partial(xattn.attention, causal=True)
    if kind == "peer":
        _, fn, spec = peer(framework)
    base = base_shape(spec)
    for seed in range(1, 9):
        subject = Subject(fn, framework, dtype, spec, seed)
        # One shape, so one compilation. These three probes draw nothing at random.
        steps = [
            Step(step.probe, base, step.form)
            for step in plan(subject, brief=True)
            if step.probe.__name__ not in ("magnitude", "scale", "mask")
            and (step.shape != brief_long_shape(spec) or step.form == "gradients")
        ]
        with framework.context(dtype), np.errstate(all="ignore"):
            results = run_steps(subject, steps)
        assert not [result.message for result in results if result.status == "fail"]
        # On the CPU, jax.nn has no float16 product.
        assert len(results) > 5 or (who, dtype) == ("jax peer", "float16")

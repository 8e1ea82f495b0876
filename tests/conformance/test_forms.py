"""Forms and passes: every pair is run, a refusal is never a pass, and the verdict says so."""

import functools
import re
import threading
from itertools import combinations, product

import numpy as np
import pytest
from backends import need
from conformance.functions import LISTED, correct, filled, formula, hide, online, softmax
from conformance.planted import BUGS
from conformance.planted.backward import backward
from conformance.planted.base import only, single
from conformance.with_features import featured
from scripts import ROOT

import xattn
from xattn._backends.loading import load
from xattn.conformance import check
from xattn.conformance._report import CAUSES
from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.plan import plan
from xattn.conformance._runner.scheduler import Scheduler
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.tags import HEAD_DIM, Size
from xattn.conformance._runner.target import Target

D_256 = Size(HEAD_DIM, 256)
quick = functools.partial(check, backend="numpy", dtypes="float32", max_length=20, head_dim=16)


def causes(results):
    return [result.cause for result in results]


def refusing(when, error=AssertionError, fn=correct):
    def attention(q, k, v, **options):
        if when(q, k, v, **options):
            raise error("not for me")
        return fn(q, k, v, **options)

    return attention


def traits(shape):
    """What a call is, read from its sizes and not from the plan's own tags."""
    return {
        "queries": "single"
        if shape.queries == 1 < shape.keys
        else np.sign(shape.queries - shape.keys),
        "heads": "equal" if shape.kv_heads == shape.heads else min(shape.kv_heads, 2),
        "values": np.sign(shape.value_dim - shape.head_dim),
        "head_dim": shape.head_dim,
        "keys": "short" if shape.keys <= 64 else "far" if shape.keys > 4096 else "between",
        "view": shape.view,
    } | dict.fromkeys(shape.features, True)


@pytest.mark.parametrize("refused", [set(), {D_256}, {Size(HEAD_DIM, 128), "gradients"}], ids=len)
@pytest.mark.parametrize("features", [(), FEATURES], ids=["plain", "features"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_every_pair_of_forms_meets_in_both_passes(framework, features, refused):
    need(framework)
    spec = Spec(features=features)
    target = Target(correct, load(framework), "float32", spec)
    forms, met = Forms(target), {"accuracy": set(), "gradients": set()}
    for step in plan(Scheduler(forms, prepare=lambda step: framework == "jax")):
        if refused and refused <= step.form:
            forms.refused.add(frozenset(refused))
            continue
        if step.covers:
            forms.checked.add(step.form)
        pairs = map(frozenset, combinations(traits(step.shape).items(), 2))
        met.get(step.probe.__name__, set()).update(pairs)

    for name, pairs in met.items():
        lost = {256} if D_256 in refused else {128} if refused and name in refused else set()
        values = {
            "queries": [0, -1, "single"],
            "heads": ["equal", 2, 1],
            "values": [0, -1, 1],
            "head_dim": {20, 40, 64, 128, 256} - lost,
            "keys": ["short", "between", "far"],
            "view": [None, "strides", "sliced strides", "column-major strides", "mixed strides"],
        } | {feature: [True] for feature in features}
        if framework == "jax":
            values |= {"head_dim": values["head_dim"] - {40}, "view": [None]}
        wanted = {
            frozenset({(a, x), (b, y)})
            for a, b in combinations(values, 2)
            for x, y in product(values[a], values[b])
        }
        assert not wanted - pairs, name


@pytest.mark.slow
def test_a_top_left_single_query_warns_even_when_it_is_consistent_or_declared():
    for declared in ({}, {"alignment": "top-left"}):
        report = quick(formula(top_left=True), **declared)
        assert report.passed and "top-left-query" in causes(report.warnings)
    assert "top-left-query" not in causes(quick(correct).warnings)


def test_top_left_chunks_beside_a_right_single_query_warn():
    report = quick(lambda *qkv: (correct if single(*qkv) else formula(top_left=True))(*qkv))
    assert report.passed and "top-left-chunks" in causes(report.warnings)


@pytest.mark.parametrize("fill", [-1e6, -1e9, -1e12])
@pytest.mark.slow
def test_a_large_fill_warns_and_the_run_goes_on(fill):
    added = formula(weigh=lambda s, visible: softmax(s + hide(0 * s, visible, fill)))
    for fn in (filled(fill), added):
        report = quick(fn)
        (warning,) = (w for w in report.warnings if w.cause == "finite-fill")
        assert report.passed and f"about {fill:g}" in warning.message
    hidden = quick(lambda *qkv: (formula(top_left=True) if single(*qkv) else filled(fill))(*qkv))
    assert causes(hidden.failures) == ["alignment"] and "finite-fill" in causes(hidden.warnings)
    assert "finite-fill" in causes(quick(filled(fill), strict=True).failures)


def test_a_running_maximum_that_starts_at_a_finite_number_warns():
    report = quick(online(start=-1e10), effort="quick", allow="alignment")
    (warning,) = (w for w in report.warnings if w.cause == "extreme-scores")
    assert "-1.7e+10" in warning.message
    assert "extreme-scores" not in causes(quick(online(), effort="quick").warnings)


def test_nan_past_a_length_has_its_own_cause():
    def zeroed(q, k, v, kv_lengths=None):
        if kv_lengths is None:
            return correct(q, k, v)
        real = np.arange(k.shape[2])[:, None] < kv_lengths[:, None, None, None]
        return featured()(q, k, np.where(real, v, 0), kv_lengths=kv_lengths)

    found = [causes(quick(fn, features="kv_lengths").warnings) for fn in (featured(), zeroed)]
    assert "padding-nan" in found[0] and found[1] == ["hidden-nan"]


def test_a_failing_report_holds_only_the_failure():
    report = quick(BUGS["the scale uses Dv"].fn, head_dim=None)
    assert report.warnings and report.conventions
    verdict, heading, evidence, cause, recipe, gaps = str(report).splitlines()
    assert (verdict[:4], heading[:11], cause) == ("FAIL", "fail: scale", "  cause: scale")
    assert "1/sqrt(Dv)" in evidence and "reproduce: seed 0" in recipe and "not checked" in gaps


def test_an_allowed_cause_warns_and_a_later_one_still_fails():
    assert causes(quick(filled(-1e4)).failures) == ["finite-fill"]
    report = quick(filled(-1e4), allow=["finite-fill", "hidden-nan"], strict=True)
    assert report.passed and set(causes(report.warnings)) == {"finite-fill", "hidden-nan"}
    both = quick(
        lambda *qkv: (formula(top_left=True) if single(*qkv) else filled(-1e4))(*qkv),
        allow="finite-fill",
    )
    assert causes(both.failures) == ["alignment"]


def test_the_headline_names_the_form_that_failed():
    report = quick(BUGS["chunks see every key"].fn)
    assert str(report).splitlines()[1] == "fail: mask with L < S [float32]"
    assert report.failures[0].form == "L < S" and "there is no mask" not in str(report)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_declared_feature_is_passed_alone_and_others_are_left_out(feature):
    seen = set()

    def attention(q, k, v, **options):
        seen.add(frozenset(options))
        return featured()(q, k, v, **options)

    keywords = {"lse": {"return_lse"}, "dropout": {"dropout", "seed"}}.get(feature, {feature})
    report = quick(attention, features=[feature])
    assert report.passed and seen == {frozenset(), frozenset(keywords)}
    assert not re.search(rf"features .*\b{feature}\b", str(report).splitlines()[-1])


def test_a_declared_feature_that_the_function_does_not_take_fails():
    (failure,) = quick(correct, features=["sinks"]).failures
    assert failure.cause == "raises" and "unexpected keyword argument 'sinks'" in failure.message
    (failure,) = quick(lambda q, k, v, **_: correct(q, k, v), features=["lse"]).failures
    assert failure.cause == "output-shape" and "(out, lse)" in failure.message


def test_the_example_of_a_feature_holds_its_keywords():
    bug = BUGS["lengths are inclusive"]
    example = quick(bug.fn, features=bug.features).failures[0].example
    length = example.options["kv_lengths"][0]
    assert bug.fn(**example.inputs, **example.options)[0, 0, -1, length] > 0
    assert featured()(**example.inputs, **example.options)[0, 0, -1, length] == 0


@pytest.mark.parametrize(
    ("fn", "found"),
    [
        (featured(), "end at each item's length"),
        (functools.partial(xattn.attention, causal=True, implementation="dense"), "need q_offset"),
        (
            lambda q, k, v, **o: xattn.attention(
                q, k, v, causal=True, q_offset=k.shape[2] - q.shape[2], implementation="dense", **o
            ),
            "stand as without it",
        ),
    ],
)
def test_queries_may_stand_in_either_place_beside_lengths(fn, found):
    report = quick(fn, features=["kv_lengths"])
    assert report.passed and not report.unsupported
    assert report.conventions["L != S queries with kv_lengths"] == found


@pytest.mark.slow
def test_a_query_with_no_keys_warns_unless_it_gives_zeros():
    def plain(q, k, v, mask=True):
        return formula(weigh=lambda s, causal: softmax(hide(s, causal & mask)))(q, k, v)

    report = quick(plain, features=["mask"])
    assert report.passed and "empty-rows" in causes(report.warnings)
    assert "empty-rows" not in causes(quick(featured(), features=["mask"]).warnings)


@pytest.mark.parametrize(
    ("name", "form", "when"),
    [
        ("grouped", "grouped heads", lambda q, k, v: 1 < k.shape[1] < q.shape[1]),
        ("decode", "L = 1", single),
        ("chunks", "L < S", lambda q, k, v: 1 < q.shape[2] < k.shape[2]),
        ("dv", "Dv != D", lambda q, k, v: v.shape[3] < q.shape[3]),
    ],
)
@pytest.mark.slow
def test_an_unsupported_form_is_named_in_the_verdict_and_fails_if_required(name, form, when):
    report = quick(refusing(when), head_dim=None)
    assert report.passed and [r.check for r in report.unsupported] == [form]
    assert form in report.to_dict()["not_checked"]
    assert re.match(rf"PASS; not checked: .*{form}", str(report).splitlines()[-1])
    (failure,) = quick(refusing(when), require=[name]).failures
    assert (failure.cause, failure.form) == ("raises", form)
    assert form not in quick(correct, require=[name]).not_checked


@pytest.mark.slow
def test_a_refused_pair_is_named_and_each_half_is_still_checked():
    fn = refusing(lambda q, k, v: single(q, k, v) and 1 < k.shape[1] < q.shape[1])
    report = quick(fn)
    assert report.passed and "L = 1 and grouped heads" in report.not_checked
    assert {"L = 1", "grouped heads"} <= {r.check for r in report.results if r.status == "pass"}
    assert not quick(fn, require=["decode", "grouped"]).passed


def test_a_required_form_that_the_declarations_rule_out_fails():
    for declared in ({"require": "gradients"}, {"require": "grouped", "heads": 2, "kv_heads": 2}):
        assert causes(quick(correct, **declared).failures) == ["unsupported"]


def undefined(gradient):
    raise NotImplementedError("there is no backward kernel")


@pytest.mark.slow
def test_only_a_derivative_that_is_not_defined_is_unsupported():
    torch = need("torch")

    class ForwardOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            return correct(*qkv)

    for fn in (ForwardOnly.apply, backward(undefined, 0)):
        report = quick(fn, backend="torch", heads=1)
        assert report.passed and "gradients" in report.not_checked
        assert not quick(fn, backend="torch", heads=1, require="gradients").passed


@pytest.mark.slow
def test_reentrant_checkpointing_is_differentiated():
    need("torch")
    from torch.utils.checkpoint import checkpoint

    def attention(*qkv):
        return (
            checkpoint(correct, *qkv, use_reentrant=True) if qkv[0].requires_grad else correct(*qkv)
        )

    assert quick(attention, backend="torch", heads=1, require="gradients").passed


@pytest.mark.slow
def test_jax_tells_a_missing_derivative_from_a_crash():
    jax = need("jax")

    def on_host(q, k, v):
        out = jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), q.dtype)
        return jax.pure_callback(lambda *qkv: correct(*map(np.asarray, qkv)), out, q, k, v)

    crashing = jax.custom_vjp(jax.jit(correct))
    crashing.defvjp(lambda *qkv: (correct(*qkv), None), lambda _, d_out: (d_out.missing,))
    small = {"backend": "jax", "heads": 1, "max_length": 12}
    report = quick(on_host, **small)
    assert report.passed and "gradients" in report.not_checked
    assert causes(quick(crashing, **small).failures) == ["backward-raises"]


@pytest.mark.slow
def test_jax_is_traced_on_the_callers_thread_and_a_late_backward_fault_is_found():
    jax, threads = need("jax"), set()

    @jax.jit
    def attention(q, k, v):
        threads.add(threading.current_thread())
        return correct(q, jax.lax.stop_gradient(k) if q.shape[1] == 9 else k, v)

    (failure,) = quick(attention, backend="jax").failures
    assert (failure.cause, failure.form) == ("gradient", "many heads")
    assert threads == {threading.current_thread()}
    assert not jax.config.values["jax_disable_most_optimizations"]


@pytest.mark.slow
def test_a_kernel_that_takes_only_one_query_is_checked():
    def decoding(fn):
        return refusing(lambda q, k, v: q.shape[2] > 1, fn=fn)

    report = quick(decoding(correct), require="decode", max_length=300)
    assert report.passed and "more than one query" in report.not_checked
    assert causes(quick(decoding(LISTED["no scale"][0])).failures) == ["no-scale"]
    late = only(lambda q, k, v: k.shape[2] > 256, formula(lambda i, j: j > i - 256))
    assert not quick(decoding(late), max_length=300).passed
    assert not quick(decoding(correct), require="chunks").passed


def test_a_module_of_one_input_is_pointed_to_check_causal():
    torch = need("torch")
    for model in (torch.nn.Linear(16, 16), lambda x, cache=None: x):
        (failure,) = quick(model, backend="torch").failures
        assert "check_causal" in failure.message and "heads" not in failure.message


def test_a_failed_run_says_that_it_stopped():
    last = str(quick(LISTED["no mask"][0])).splitlines()[-1]
    assert last.startswith("FAIL; not checked: whatever comes after the first failure")


def test_the_docs_list_every_cause():
    page = (ROOT / "docs" / "conformance.md").read_text(encoding="utf-8")
    assert not [cause for cause in CAUSES if f"`{cause}`" not in page]
    assert {bug.cause for bug in BUGS.values()} <= set(CAUSES)

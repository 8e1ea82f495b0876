"""Running a plan on one function, and turning what the probes find into a report."""

from __future__ import annotations

import contextlib
import inspect
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from xattn import __version__
from xattn._backends.loading import LoadedFramework
from xattn.conformance._probes.purity import call
from xattn.conformance._report import Example, Report, Result, merge_gaps
from xattn.conformance._runner.diagnose import Finding, diagnose, least_form, perform
from xattn.conformance._runner.forms import REQUIRED, Form, Forms, is_length, label
from xattn.conformance._runner.gaps import gaps
from xattn.conformance._runner.plan import Step, brief_plan, full_plan
from xattn.conformance._runner.spec import FEATURES, Spec
from xattn.conformance._runner.subject import CallError, Failure, OutputError, Subject

Progress = Callable[[str], None]

_FIXED_SIZES = "If its sizes are fixed, declare heads, head_dim, max_length or length_multiple"
WHOLE_MODELS = "To check a layer or model that maps x to y, use check_causal and check_decoding"


def run(
    fn: Callable[..., Any],
    framework: LoadedFramework,
    spec: Spec,
    dtypes: Sequence[str],
    *,
    name: str,
    seed: int = 0,
    strict: bool = False,
    extent: Literal["full", "full once", "brief", "brief with entropy"] = "full",
    references: dict[Any, Any] | None = None,
    refusal: str | None = None,
    also_checked: Sequence[str] = (),
    progress: Progress = lambda text: None,
) -> Report:
    """Probe `fn` in each dtype, up to the first failure there.

    The extent "full once" is the full plan in the first dtype, and the brief one in the others.
    If `refusal` is given, only an error with that text in it makes a form unsupported.
    `also_checked` are the dtypes that other runs cover.
    """
    results: list[Result] = []
    subjects, unchecked = [], {}
    for dtype in dtypes:
        subject = Subject(fn, framework, dtype, spec, seed, references, refusal)
        # The longest square call and the search for a smaller input are costly: each happens once.
        is_first = all(result.status == "unsupported" for result in results)
        shrink = all(result.status != "fail" for result in results)
        brief = extent.startswith("brief") or (extent == "full once" and not is_first)
        compiling = framework.compiling_quickly() if refusal is None else contextlib.nullcontext()
        with framework.context(dtype), compiling, np.errstate(all="ignore"):
            forms = _find_base(subject)
            if isinstance(forms, Result):
                results.append(forms)
                continue
            steps = (
                brief_plan(subject, forms, entropies=extent.endswith("entropy"))
                if brief
                else full_plan(subject, forms, far=is_first)
            )
            found = run_steps(
                subject, steps, forms, strict=strict, shrink=shrink, progress=progress
            )
        results += found
        subjects.append(subject)
        unchecked[dtype] = gaps(subject, forms, brief=brief)
    if not subjects and refusal is None:
        advice = f"{_FIXED_SIZES}; check the layout too"
        message = f"nothing is supported: {results[0].message}. {advice}"
        if takes_one_input(fn):
            message = f"the function takes one input, not q, k and v. {WHOLE_MODELS}"
        results.append(Result("call", dtypes[0], "fail", message, cause="unsupported"))

    conventions: dict[str, str] = {}
    for subject in subjects:
        conventions = subject.conventions | conventions
    covered = {*unchecked, *also_checked} - ({*dtypes} - {*unchecked})
    other_dtypes = ", ".join(dtype for dtype in framework.dtypes if dtype not in covered)
    return Report(
        name=name,
        backend=framework.name,
        device=framework.device,
        hardware=framework.hardware,
        seed=seed,
        results=tuple(results),
        conventions=dict(sorted(conventions.items(), key=lambda item: item[0].lower())),
        entropy=next((dict(sorted(s.entropy.items())) for s in subjects if s.entropy), {}),
        versions=versions([framework]),
        not_checked=(*merge_gaps(unchecked), *[other_dtypes] * bool(other_dtypes)),
    )


def versions(frameworks: Iterable[LoadedFramework]) -> dict[str, str]:
    basics = {"xattn": __version__, "python": platform.python_version(), "numpy": np.__version__}
    return basics | {framework.name: framework.version for framework in frameworks}


def takes_one_input(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is a layer or a model: it needs one argument, or takes tokens."""
    try:
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
    except ValueError:
        return False  # A built-in function may have no signature to read.
    needed = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    names = {p.name for p in parameters}
    return (
        len(needed) == 1 and needed[0].kind is not needed[0].VAR_POSITIONAL
    ) or "input_ids" in names


def _find_base(subject: Subject) -> Forms | Result:
    """The forms around the first call that works: a square one, or else a single query."""
    faults = []
    for single_query in (False, True):
        forms = Forms(subject, single_query=single_query)
        shape = forms.shape(Form())
        if (fault := perform(subject, Step(call, shape))) is None:
            return forms
        faults.append((shape, fault))
        if subject.refusal is not None:
            break
    shape, fault = faults[0]
    if isinstance(fault, OutputError):
        raise fault
    message = f"at {shape}, it raises {fault}"
    if subject.refusal is None or subject.refusal in message:
        return Result("call", subject.dtype, "unsupported", message)
    return Result("call", subject.dtype, "fail", message, cause="raises")


def run_steps(
    subject: Subject,
    steps: Iterable[Step],
    forms: Forms | None = None,
    *,
    strict: bool = False,
    shrink: bool = True,
    progress: Progress = lambda text: None,
) -> list[Result]:
    """One result for each probe, tag, refused form and warning, up to the first failure."""
    dtype, allowed, forms = subject.dtype, subject.spec.allow, forms or Forms(subject)
    margins: dict[str, list[tuple[float, float]]] = {}
    refusals: list[Result] = []
    failed: tuple[str, Failure] | None = None
    for step in steps:
        if forms.is_refused(step.form):
            continue
        progress(f"{dtype}, {_name(step)}")
        subject.measured = []
        fault = perform(subject, step)
        if fault is None or isinstance(fault, Failure):
            forms.checked.add(step.form)
            margins.setdefault(_name(step), []).extend(subject.measured)
        if fault is None:
            continue
        if not isinstance(fault, Failure):
            found = least_form(subject, forms, Finding(step, fault))
            forms.refused.add(found.step.form)
            outcome = _judge_refusal(subject, forms, found)
            if isinstance(outcome, Result):
                refusals.append(outcome)
                continue
            found = Finding(found.step, outcome)
        elif fault.cause in allowed and fault.cause in subject.warnings:
            continue
        else:
            found = diagnose(subject, forms, Finding(step, fault), shrink=shrink)
        assert isinstance(found.fault, Failure)
        if found.fault.cause not in allowed:
            failed = _name(found.step), found.fault
            break
        subject.warn(_name(found.step), found.fault)
    else:
        forms.finished = True
        failed = _missing_requirement(subject, forms)

    findings = [
        (name, "fail" if strict and finding.cause not in allowed else "warn", finding)
        for name, finding in subject.warnings.values()
    ] + ([(failed[0], "fail", failed[1])] if failed else [])
    taken = [form for form in forms.checked if not forms.is_refused(form)]
    tags = [] if failed else sorted({tag for form in taken for tag in form if not is_length(tag)})
    passed = dict.fromkeys([*margins, *(label(Form({tag})) for tag in tags)])
    results = [Result(n, dtype, "pass") for n in passed if all(n != f[0] for f in findings)]
    results += refusals + [_result(subject, *finding) for finding in findings]
    return [_with_margin(result, margins.get(result.check, [])) for result in results]


def _name(step: Step) -> str:
    return step.probe.__name__.replace("_", " ").replace("nan", "NaN")


def _judge_refusal(subject: Subject, forms: Forms, found: Finding) -> Result | Failure:
    """The function raised on this least form: that is either unsupported, or a failure."""
    form, raises = found.step.form, isinstance(found.fault, CallError)
    message = f"at {found.step.shape}, {'it raises ' * raises}{found.fault}"
    if forms.may_refuse(form) if subject.refusal is None else form and subject.refusal in message:
        return Result(label(form), subject.dtype, "unsupported", message)
    if form:
        message = f"with {label(form)}, {message}"
    if not form.isdisjoint(FEATURES):
        message += ". It must take the keywords of its declared features"
    elif not form.isdisjoint(REQUIRED.values()):
        message += ". That form is required"
    else:
        message += f". {_FIXED_SIZES}"
    perform(subject, found.step)  # Its input becomes the example.
    failure = subject.failure("raises" if raises else "output-shape", message, "the probe's input")
    return replace(failure, form=label(form) or None)


def _missing_requirement(subject: Subject, forms: Forms) -> tuple[str, Failure] | None:
    """A required form that was never run, because the declarations or the backend rule it out."""
    had = forms.tags_checked() | {tag for form in forms.refused for tag in form}
    for name in subject.spec.require:
        if REQUIRED[name] not in had:
            message = (
                f"{name!r} is required, but cannot be checked: the {subject.framework.name} "
                "backend, the declarations or the only call that the function takes rule it out"
            )
            failure = Failure("unsupported", message, (), "")
            if "unsupported" not in subject.spec.allow:
                return REQUIRED[name], failure
            subject.warn(REQUIRED[name], failure)
    return None


def _with_margin(result: Result, margins: list[tuple[float, float]]) -> Result:
    """With the error and tolerance of the measurement that came closest to failing."""
    error, tolerance = max(margins, key=lambda m: m[0] / m[1], default=(None, None))
    return (
        result
        if result.status == "unsupported"
        else replace(result, error=error, tolerance=tolerance)
    )


def _result(subject: Subject, name: str, status: str, failure: Failure) -> Result:
    def laid_out(arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        names = ("q", "k", "v", "d_out")
        return {
            n: np.ascontiguousarray(subject.to_layout(x))
            for n, x in zip(names, arrays, strict=False)
        }

    changed = laid_out(failure.changed) if failure.changed else None
    options = failure.options.in_layout(subject.spec.layout) if failure.options else {}
    example = Example(subject.seed, failure.recipe, laid_out(failure.inputs), changed, options)
    return Result(
        name,
        subject.dtype,
        status,
        failure.message,
        cause=failure.cause,
        picture=failure.picture,
        example=example if failure.inputs else None,
        form=failure.form,
    )

"""Running a plan on one function, and turning what the probes find into a report."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from xattn import __version__
from xattn._frameworks.loading import LoadedFramework
from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._report import Example, Report, Result
from xattn.conformance._runner.plan import SHORT, Step, base_shape, plan
from xattn.conformance._runner.spec import Shape, Spec
from xattn.conformance._runner.subject import CallError, Failure, OutputError, Subject

_FIXED_SIZES = "If its sizes are fixed, declare heads, head_dim, max_length or length_multiple"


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
    progress: Callable[[str], None] = lambda text: None,
) -> Report:
    """Probe `fn` in each dtype, up to the first failure there.

    The extent "full once" is the full plan in the first dtype, and the brief one in the others.
    """
    results: list[Result] = []
    subjects = []
    for dtype in dtypes:
        subject = Subject(fn, framework, dtype, spec, seed, references)
        subjects.append(subject)
        # The longest input and the search for a smaller one are costly, so each happens once.
        far = all(result.status == "unsupported" for result in results)
        shrink = all(result.status != "fail" for result in results)
        with framework.context(dtype), np.errstate(all="ignore"):
            brief = extent.startswith("brief") or (extent == "full once" and not far)
            steps = plan(subject, brief=brief, entropies=extent.endswith("entropy"), far=far)
            results += run_steps(subject, steps, strict=strict, shrink=shrink, progress=progress)
    if all(result.status == "unsupported" for result in results):
        message = (
            f"nothing is supported: {results[0].message}. {_FIXED_SIZES}; check the layout too"
        )
        results.append(Result("call", dtypes[0], "fail", message, cause="unsupported"))

    conventions: dict[str, str] = {}
    for subject in subjects:
        conventions = subject.conventions | conventions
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
    )


def versions(frameworks: Iterable[LoadedFramework]) -> dict[str, str]:
    basics = {"xattn": __version__, "python": platform.python_version(), "numpy": np.__version__}
    return basics | {framework.name: framework.version for framework in frameworks}


def run_steps(
    subject: Subject,
    steps: Iterable[Step],
    *,
    strict: bool = False,
    shrink: bool = True,
    progress: Callable[[str], None] = lambda text: None,
) -> list[Result]:
    """One result for each probe, each optional form and each warning."""
    dtype = subject.dtype
    probes: dict[str, Result] = {}
    forms: dict[str, Result] = {}
    margins: dict[str, list[tuple[float, float]]] = {}
    for index, step in enumerate(steps):
        if step.form in subject.unsupported:
            continue
        name, failure = step.probe.__name__.replace("_", " ").replace("nan", "NaN"), None
        progress(f"{dtype}, {name}")
        subject.measured = margins.setdefault(name, [])
        try:
            step.probe(subject, step.shape)
        except Failure as found:
            failure = _refine(subject, step, found) if shrink or step.shape.keys <= SHORT else found
        except (CallError, OutputError) as error:
            message = (
                f"at {step.shape}, " + "it raises " * isinstance(error, CallError) + str(error)
            )
            if index == 0 and isinstance(error, OutputError):
                raise
            if index == 0:
                return [Result("call", dtype, "unsupported", message)]
            if step.form:
                subject.unsupported.add(step.form)
                forms[step.form] = Result(step.form, dtype, "unsupported", message)
                continue
            cause = "raises" if isinstance(error, CallError) else "output-shape"
            failure = subject.failure(cause, f"{message}. {_FIXED_SIZES}", "the probe's input")

        error_, tolerance = max(margins[name], key=lambda m: m[0] / m[1], default=(None, None))
        result = _result(subject, name, "fail", failure) if failure else Result(name, dtype, "pass")
        probes[name] = replace(result, error=error_, tolerance=tolerance)
        if failure:
            forms.pop(step.form or "", None)
            break
        if step.form:
            forms[step.form] = Result(step.form, dtype, "pass")

    results = probes | {form: r for form, r in forms.items() if form not in probes}
    for cause, warning in subject.warnings.items():
        name = _WARNING_CHECKS[cause]
        if name not in results or results[name].status != "fail":
            results[name] = _result(subject, name, "fail" if strict else "warn", warning)
    return list(results.values())


_WARNING_CHECKS = {
    "hidden-nan": "hidden NaN",
    "16-bit-scores": "precision",
    "float64-precision": "precision",
    "not-deterministic": "repeatability",
    "output-dtype": "output dtype",
}


def _result(subject: Subject, name: str, status: str, failure: Failure) -> Result:
    def laid_out(arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        names = ("q", "k", "v", "d_out")
        return {
            n: np.ascontiguousarray(subject.to_layout(x))
            for n, x in zip(names, arrays, strict=False)
        }

    changed = laid_out(failure.changed) if failure.changed else None
    example = Example(subject.seed, failure.recipe, laid_out(failure.inputs), changed)
    return Result(
        name,
        subject.dtype,
        status,
        failure.message,
        cause=failure.cause,
        picture=failure.picture,
        example=example,
    )


def _attempt(subject: Subject, step: Step) -> Failure | None:
    """Run a step on a copy of the subject, so that it leaves nothing on record."""
    copy = replace(subject, measured=[], warnings={}, conventions=dict(subject.conventions))
    try:
        step.probe(copy, step.shape)
    except Failure as failure:
        return failure
    return None


def _refine(subject: Subject, step: Step, failure: Failure) -> Failure:
    """Look for a plainer cause, or else for a smaller input with the same one."""
    spec, shape = subject.spec, step.shape
    if shape == base_shape(spec):
        return _wrong_layout(subject, shape, failure) or failure
    if shape.queries != shape.keys or shape.kv_heads != shape.heads:
        return failure

    def shrinks_to(smaller: Shape) -> bool:
        nonlocal failure, shape
        with contextlib.suppress(CallError, OutputError):
            found = _attempt(subject, replace(step, shape=smaller))
            if (
                found
                and found.cause == failure.cause
                and found.inputs[0].size < failure.inputs[0].size
            ):
                failure, shape = found, smaller
                return True
        return False

    shrinks_to(replace(shape, batch=1))
    if not spec.heads:
        shrinks_to(replace(shape, heads=1, kv_heads=1))
    passing = SHORT - 1
    # Near the shortest length, a fault touches so few rows that little can be said of it.
    while shape.keys - passing > max(8, spec.length_multiple):
        length = spec.shape(1, 1, (passing + shape.keys) // 2, shape.depth).keys
        if not shrinks_to(replace(shape, queries=length, keys=length)):
            passing = length
    return failure


def _wrong_layout(subject: Subject, shape: Shape, failure: Failure) -> Failure | None:
    declared = subject.spec.layout
    other = {"bhsd": "bshd", "bshd": "bhsd"}.get(declared)
    if other is None or failure.cause not in ("heads-mixed", "mask", "no-mask"):
        return None
    swapped = replace(subject, spec=replace(subject.spec, layout=other))
    with contextlib.suppress(CallError, OutputError):
        if _attempt(swapped, Step(accuracy, shape)) is None:
            message = f"the function is right in layout {other!r}, not {declared!r}: declare that"
            return replace(failure, cause="layout", message=message, picture=None)
    return None

"""Checking one function in each of its dtypes, and making the report."""

from __future__ import annotations

import contextlib
import inspect
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xattn import __version__
from xattn._backends.loading import LoadedFramework
from xattn.conformance._probes.purity import call
from xattn.conformance._report import Report, Result, merge_gaps
from xattn.conformance._runner.call import OutputError
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.forms import Form, Forms
from xattn.conformance._runner.gaps import gaps
from xattn.conformance._runner.plan import Plan
from xattn.conformance._runner.scheduler import Scheduler
from xattn.conformance._runner.session import FIXED_SIZES, Session
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.steps import Step, attempt
from xattn.conformance._runner.target import Function, Target, Watcher

WHOLE_MODELS = "To check a layer or model that maps x to y, use check_causal and check_decoding"


@dataclass(frozen=True)
class Settings:
    """How a run goes, apart from what the function is declared to be."""

    seed: int = 0
    strict: bool = False
    effort: str = "normal"
    watcher: Watcher = field(default_factory=Watcher)
    # The rest is for xattn's own kernels and its peers. `Target` and `Plan` explain theirs.
    later_effort: str | None = None  # That of the dtypes after the first, if it is another
    also_checked: Sequence[str] = ()  # The dtypes that other runs cover
    entropies: bool = False
    refusal: str | None = None
    references: dict[object, object] | None = None


def run(
    fn: Function,
    framework: LoadedFramework,
    spec: Spec,
    dtypes: Sequence[str],
    name: str,
    settings: Settings,
) -> Report:
    """Probe `fn` in each dtype, up to the first failure there."""
    place = (framework.name, framework.device, framework.hardware)
    report = Report(name, *place, settings.seed, (), versions=versions([framework]))
    unchecked: dict[str, list[str]] = {}
    for dtype in dtypes:
        settings.watcher.so_far(report)
        target = Target(
            fn, framework, dtype, spec, settings.refusal, settings.watcher, settings.references
        )
        effort = (settings.later_effort if unchecked else None) or settings.effort
        # The longest square call and the search for a smaller input are costly: each happens once.
        found = _run_dtype(target, settings, effort, not unchecked, small=not report.failures)
        if isinstance(found, Result):
            report = replace(report, results=(*report.results, found))
            continue
        unchecked[dtype] = gaps(found, effort)
        conventions = found.conventions | report.conventions
        report = replace(
            report,
            results=(*report.results, *found.results(strict=settings.strict)),
            conventions=dict(sorted(conventions.items(), key=lambda item: item[0].lower())),
            entropy=report.entropy or dict(sorted(found.notes.entropy.items())),
        )
    if not unchecked and settings.refusal is None:
        report = replace(report, results=(*report.results, _nothing_works(fn, spec, report)))
    covered = {*unchecked, *settings.also_checked} - ({*dtypes} - {*unchecked})
    other_dtypes = ", ".join(dtype for dtype in framework.dtypes if dtype not in covered)
    report = replace(report, not_checked=(*merge_gaps(unchecked), *filter(None, [other_dtypes])))
    settings.watcher.so_far(report)
    return report


def _run_dtype(
    target: Target, settings: Settings, effort: str, is_first: bool, *, small: bool
) -> Session | Result:
    framework, is_ours = target.framework, settings.refusal is not None
    compiling = contextlib.nullcontext() if is_ours else framework.compiling_quickly()
    with framework.context(target.dtype), compiling, np.errstate(all="ignore"):
        forms = _find_base(target, settings.seed)
        if isinstance(forms, Result):
            return forms
        session = Session(target, settings.seed, forms, small=small)
        steps = Scheduler(forms, target.dtype, session.prepare)
        session.run(Plan(steps, effort, is_first, settings.entropies))
    return session


def _find_base(target: Target, seed: int) -> Forms | Result:
    """The forms around the first call that works: a square one, or else a single query."""
    target.watcher.starts(target.dtype, "call")
    outcomes = []
    for single_query in (False, True) if target.refusal is None else (False,):
        forms = Forms(target, single_query=single_query)
        shape = forms.shape(Form())
        outcomes.append(attempt(Step(call, shape), Case(target, shape, seed)))
        if outcomes[-1].fault is None:
            return forms
    fault = outcomes[0].fault
    if isinstance(fault, OutputError):
        raise fault
    message = f"at {outcomes[0].step.shape}, it raises {fault}"
    if target.refusal is None or target.refusal in str(fault):
        return Result("call", target.dtype, "unsupported", message)
    return Result("call", target.dtype, "fail", message, cause="raises")


def _nothing_works(fn: Function, spec: Spec, report: Report) -> Result:
    first = report.results[0]
    hint = {"dense": "check the layout too", "paged": "so too for page_size"}.get(spec.storage)
    advice = "; ".join(filter(None, [FIXED_SIZES, hint]))
    message = f"nothing is supported: {first.message}. {advice}"
    if takes_one_input(fn):
        message = f"the function takes one input, not q, k and v. {WHOLE_MODELS}"
    return Result("call", first.dtype, "fail", message, cause="unsupported")


def versions(frameworks: Iterable[LoadedFramework]) -> dict[str, str]:
    basics = {"xattn": __version__, "python": platform.python_version(), "numpy": np.__version__}
    return basics | {framework.name: framework.version for framework in frameworks}


def takes_one_input(fn: Function) -> bool:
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

"""Checking one function in each of its dtypes, and making the report."""

import contextlib
import inspect
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from xattn import __version__
from xattn._backends.loading import LoadedFramework
from xattn.conformance._report import Report, Result, merge_gaps
from xattn.conformance._runner.call import OutputError, Refusal
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.gaps import gaps
from xattn.conformance._runner.plan import plan
from xattn.conformance._runner.scheduler import Scheduler
from xattn.conformance._runner.session import FIXED_SIZES, Session
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.tags import Form
from xattn.conformance._runner.target import Function, Target, Watcher

WHOLE_MODELS = "To check a layer or model that maps x to y, use check_causal and check_decoding"


@dataclass(frozen=True)
class Settings:
    """How a run goes, apart from what the function is declared to be."""

    seed: int = 0
    strict: bool = False
    effort: str = "normal"
    watcher: Watcher = field(default_factory=Watcher)
    # The rest is for xattn's own kernels and its peers. `Target` and `plan` explain theirs.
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
    report = Report(
        name=name,
        backend=framework.name,
        device=framework.device,
        hardware=framework.hardware,
        seed=settings.seed,
        results=(),
        versions=versions([framework]),
    )
    gaps_by_dtype: dict[str, list[str]] = {}  # Of the dtypes that the function takes
    for dtype in dtypes:
        settings.watcher.so_far(report)
        target = Target(
            fn, framework, dtype, spec, settings.refusal, settings.watcher, settings.references
        )
        # The longest square call and the search for a smaller input are costly: each happens once.
        is_first = not gaps_by_dtype
        effort = settings.effort if is_first else settings.later_effort or settings.effort
        with _conditions(target):
            forms = _find_base(target, settings.seed)
            if isinstance(forms, Result):
                report = replace(report, results=(*report.results, forms))
                continue
            session = Session(target, settings.seed, forms, shrinks=not report.failures)
            steps = Scheduler(forms, session.prepare)
            session.run(plan(steps, effort, is_first=is_first, entropies=settings.entropies))
        gaps_by_dtype[dtype] = gaps(session, effort)
        report = _with_findings(report, session, settings.strict)

    if not gaps_by_dtype and settings.refusal is None:
        report = replace(report, results=(*report.results, _nothing_works(fn, spec, report)))
    not_checked = merge_gaps(gaps_by_dtype)
    covered = set(settings.also_checked).difference(dtypes).union(gaps_by_dtype)
    if others := [dtype for dtype in framework.dtypes if dtype not in covered]:
        not_checked += (", ".join(others),)
    report = replace(report, not_checked=not_checked)
    settings.watcher.so_far(report)
    return report


@contextlib.contextmanager
def _conditions(target: Target) -> Iterator[None]:
    """xattn's own kernels are compiled as users get them, and others as quickly as can be."""
    framework, is_ours = target.framework, target.refusal is not None
    compiling = contextlib.nullcontext() if is_ours else framework.compiling_quickly()
    with framework.context(target.dtype), compiling, np.errstate(all="ignore"):
        yield


def _with_findings(report: Report, session: Session, strict: bool) -> Report:
    conventions = session.conventions | report.conventions
    return replace(
        report,
        results=(*report.results, *session.results(strict=strict)),
        conventions={topic: conventions[topic] for topic in sorted(conventions, key=str.lower)},
        entropy=report.entropy or dict(sorted(session.notes.entropy.items())),
    )


def _find_base(target: Target, seed: int) -> Forms | Result:
    """The forms around the first call that works: a square one, or else a single query."""
    target.watcher.starts(target.dtype, "call")
    faults: list[Refusal] = []
    for single_query in (False, True) if target.refusal is None else (False,):
        forms = Forms(target, single_query=single_query)
        case = Case(target, forms.shape(Form()), seed)
        try:
            case(*case.normal("call"))
            return forms
        except Refusal as refusal:
            faults.append(refusal)
    fault = faults[0]
    if isinstance(fault, OutputError):
        raise fault
    message = f"at {fault.call.storage.shape}, it raises {fault}"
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
    needs_one = len(needed) == 1 and needed[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return needs_one or any(p.name == "input_ids" for p in parameters)
